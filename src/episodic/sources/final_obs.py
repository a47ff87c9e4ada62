"""Where `same_step` environments leave the final observation: in `info`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index
from episodic.primitives.checks import as_array
from episodic.primitives.nest import Path

_KEYS = ("final_obs", "final_observation", "terminal_observation")


def require_absent(info: Any, rows: Index) -> None:
    """Refuse an `info` that looks as a `same_step` environment's does when these rows end."""
    for entry in [info[row] for row in rows] if isinstance(info, list) else [info]:
        if entry is not None and isinstance(entry, Mapping) and any(map(entry.__contains__, _KEYS)):
            raise ValueError(
                "info holds a final observation, so this environment has already reset, which "
                "contradicts autoreset='next_step'; use autoreset='same_step'"
            )


def final_observations(info: Any, rows: Index, lead: tuple[int, ...]) -> dict[Path, Any] | None:
    """The leaves [K, ...] for the batch rows [K] that ended; None if they are declared unknown."""
    if isinstance(info, list | tuple):
        if (len(info),) != lead:
            raise ValueError(f"info is a list of {len(info)}; give one entry for each environment")
        return _stacked([_entry(info[row]) for row in rows.tolist()])
    finals = _entry(info)
    if finals is None:
        return None
    if not lead:
        return _stacked([finals])
    if isinstance(finals, list) or getattr(finals, "dtype", None) == np.dtype(object):
        entries = list(_rows_of(finals, lead))
        if all(entry is None for entry in entries):
            return None
        return _stacked([entries[row] for row in rows.tolist()], required=True)
    leaves = nest.flatten(finals, ("obs",))
    return {
        path: _rows_of(as_array("final_obs", leaf), lead).take(rows, 0)
        for path, leaf in leaves.items()
    }


def with_time_limits(info: Any, rows: Index, terminated: Array) -> Array:
    """`terminated` [K] of the rows that ended, corrected by Stable-Baselines3's time limits."""
    if not isinstance(info, list | tuple):
        return terminated
    pairs = zip(rows.tolist(), terminated.tolist())
    return np.array([not info[row].get("TimeLimit.truncated", not flag) for row, flag in pairs])


def _entry(info: Any) -> Any:
    for key in _KEYS if isinstance(info, Mapping) else ():
        if key in info:
            return info[key]
    raise _missing()


def _missing() -> ValueError:
    return ValueError(
        "an episode ended under autoreset='same_step', but info has no final_obs for it; pass the "
        'environment\'s info, or info={"final_obs": None} if it is unknown, or check the mode'
    )


def _rows_of(finals: Any, lead: tuple[int, ...]) -> Any:
    if getattr(finals, "ndim", 1) == 0 or len(finals) != lead[0]:
        raise ValueError(f"final_obs must have one entry for each of the {lead[0]} environments")
    return finals


def _stacked(entries: list[Any], required: bool = False) -> dict[Path, Any] | None:
    absent = [entry is None for entry in entries]
    if all(absent) and not required:
        return None
    if any(absent):
        raise _missing()
    paths = nest.flatten(entries[0])
    if () in paths:
        return {("obs",): entries}
    try:
        return {
            ("obs", *path): [functools.reduce(operator.getitem, path, entry) for entry in entries]
            for path in paths
        }
    except (LookupError, TypeError) as error:
        raise ValueError(f"the entries of final_obs differ in their fields: {error!r}") from None
