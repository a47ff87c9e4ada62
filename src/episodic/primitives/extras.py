"""Optional dependencies."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needing(extra: str) -> Iterator[None]:
    """Around the imports of an extra, to say how it is installed if it is missing."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {error.name}, from the {extra!r} extra; "
            f'run pip install ".[{extra}]" in a clone of episodic',
            name=error.name,
        ) from error
