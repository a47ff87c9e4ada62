"""The base of views and of `Prioritized`: arguments that are checked once and then saved."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from episodic.primitives.checks import whole_number
from episodic.primitives.state import Saveable, State

MOST_STEPS = 1 << 40  # more than any source holds, and far from overflowing an int64


class Settings(Saveable):
    """A frozen dataclass of arguments, which is saved as those arguments."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def state(self) -> State:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __setstate__(self, state: State) -> None:
        type(self).__init__(self, **state)

    def _check(self, name: str, check: Callable[..., Any], **limits: Any) -> None:
        """Replace an argument by its checked form."""
        object.__setattr__(self, name, check(name, getattr(self, name), **limits))

    def _check_if_given(self, name: str, check: Callable[..., Any], **limits: Any) -> None:
        if getattr(self, name) is not None:
            self._check(name, check, **limits)


def checked_steps(name: str, value: Any, least: int = 1) -> int:
    """A number of steps."""
    steps = whole_number(name, value, least)
    if steps > MOST_STEPS:
        raise ValueError(f"{name} must be at most {MOST_STEPS:,} steps, not {steps:,}")
    return steps


def checked_flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def checked_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string, not {value!r}")
    return value


def checked_pad(name: str, value: Any) -> str | None:
    if value is not None and not (isinstance(value, str) and value in ("zero", "edge")):
        raise ValueError(f'{name} must be None, "zero" or "edge", not {value!r}')
    return value
