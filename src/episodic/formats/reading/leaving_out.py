"""Saying that part of a dataset was not read, where the rest is still of use."""

from __future__ import annotations

import inspect
import warnings

from episodic.formats.errors import printable
from episodic.formats.options import LoadOptions


class LeftOutWarning(UserWarning):
    """It repeats one of the load's notes, so whoever shows those can ignore it."""


def warn_left_out(kind: str, what: str, advice: str, options: LoadOptions) -> None:
    options.note(kind, what, advice)
    warnings.warn(printable(f"{what}. {advice}"), LeftOutWarning, _level_of_user())


def _level_of_user() -> int:
    """The `stacklevel`, for this function's caller, of the nearest code that is not ours."""
    frame, level = inspect.currentframe(), 0
    while frame is not None and frame.f_globals.get("__name__", "").startswith("episodic."):
        frame, level = frame.f_back, level + 1
    return level
