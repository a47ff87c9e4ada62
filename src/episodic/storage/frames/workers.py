"""Worker processes get an object as it is, with its files by name. A pickle gets its state."""

from __future__ import annotations

from typing import Any

import numpy as np

from episodic.primitives.mapped import by_reference


def send_as_it_is(kind: type) -> None:
    """Have `multiprocessing` call `for_worker` of this class in place of `__reduce__`."""
    from multiprocessing.reduction import ForkingPickler  # here, since it is slow to import

    ForkingPickler.register(kind, lambda value: value.for_worker())


def with_references(value: Any) -> Any:
    """A value in which mapped arrays, also in lists and dicts, stand for their places in files."""
    if type(value) is dict:
        return {key: with_references(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(with_references, value))
    return by_reference(value) if isinstance(value, np.ndarray) else value


def with_attributes(kind: type, attributes: dict[str, Any]) -> Any:
    made: Any = object.__new__(kind)
    vars(made).update(attributes)
    send_as_it_is(kind)
    return made
