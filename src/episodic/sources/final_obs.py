"""Where `same_step` environments leave the final observation: in `info`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index
from episodic.primitives.checks import as_array
from episodic.primitives.nest import Path

_KEYS = ("final_obs", "final_observation", "terminal_observation")


class MissingFinalObsError(ValueError):
    """An episode ended in `same_step` mode, and `info` says nothing of its final observation."""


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
        return _stacked([_finals_in(info[row]) for row in rows.tolist()])
    finals = _finals_in(info)
    if finals is None:
        return None
    if not lead:
        return _stacked([finals])
    if type(finals) is np.ndarray and not finals.dtype.hasobject:
        return {("obs",): _rows_of(finals, lead).take(rows, 0)}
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
    """`terminated` [K] of the rows that ended, corrected by Stable-Baselines3's time limits.

    Where a row's `info` has "TimeLimit.truncated", the row terminated just if that is false.
    """
    if not isinstance(info, list | tuple):
        return terminated
    pairs = zip(rows.tolist(), terminated.tolist())
    return np.array([not info[row].get("TimeLimit.truncated", not flag) for row, flag in pairs])


class Endings(NamedTuple):
    """What the `info` of a rollout says about K ends."""

    terminated: Array  # [K]
    known: Array  # [K]
    leaves: dict[Path, Any]  # the final observations of those that are known


def require_absent_in_rollout(
    info: Any, rows: Index, columns: Index, shape: tuple[int, ...]
) -> None:
    """`require_absent`, for the ends at these cells of a rollout of this shape."""
    if isinstance(info, list | tuple):
        _require_one_for_each_row(info, shape)
        for row in np.unique(rows).tolist():
            require_absent(info[row], columns[rows == row])
    elif isinstance(info, Mapping):
        require_absent(info, columns)


def in_rollout(
    info: Any, rows: Index, columns: Index, shape: tuple[int, ...], terminated: Array
) -> Endings:
    """For the ends at these cells of a rollout of this shape, [T, N] or [T]. Its `info` has
    final observations with the same leading axes, or is a list of what `add` takes."""
    if isinstance(info, list | tuple):
        return _row_by_row(info, rows, columns, shape, terminated)
    finals = _finals_in(info, f" in row {rows.min()}")
    if finals is None:
        return Endings(terminated, np.zeros(len(rows), bool), {})
    if getattr(finals, "dtype", None) == np.dtype(object):
        return _row_by_row([{"final_obs": row} for row in finals], rows, columns, shape, terminated)
    leaves = {}
    for path, leaf in nest.flatten(finals, ("obs",)).items():
        array = as_array("final_obs", leaf)
        if array.shape[: len(shape)] != shape:
            raise ValueError(
                f"final_{nest.name_of(path)} has shape {array.shape}, which does not begin with "
                f"{shape}; give one for every row, of which only those at ends are read"
            )
        leaves[path] = array[(rows, columns)[: len(shape)]]
    return Endings(terminated, np.ones(len(rows), bool), leaves)


def _require_one_for_each_row(infos: Any, shape: tuple[int, ...]) -> None:
    if len(infos) != shape[0]:
        raise ValueError(
            f"info is a list of {len(infos)}; give one entry for each of {shape[0]} rows"
        )


def _row_by_row(
    infos: Any, rows: Index, columns: Index, shape: tuple[int, ...], terminated: Array
) -> Endings:
    """`in_rollout`, for a list that holds the `info` of each row."""
    _require_one_for_each_row(infos, shape)
    terminated, finals = terminated.copy(), [None] * len(rows)
    for row in np.unique(rows).tolist():
        ends = (rows == row).nonzero()[0]
        try:
            leaves = final_observations(infos[row], columns[ends], shape[1:])
        except ValueError as error:
            raise ValueError(f"in row {row}, {error}") from None
        terminated[ends] = with_time_limits(infos[row], columns[ends], terminated[ends])
        if leaves:
            for number, end in enumerate(ends.tolist()):
                entry = {path: leaf[number] for path, leaf in leaves.items()}
                finals[end] = nest.unflatten(entry)["obs"]
    known = np.array([final is not None for final in finals])
    return Endings(terminated, known, _stacked([f for f in finals if f is not None]) or {})


def _finals_in(info: Any, where: str = "") -> Any:
    for key in _KEYS if type(info) is dict or isinstance(info, Mapping) else ():
        if key in info:
            return info[key]
    raise _missing(where)


def _missing(where: str = "") -> MissingFinalObsError:
    return MissingFinalObsError(
        f"an episode ended{where} under autoreset='same_step', but info has no final_obs for it; "
        'pass the environment\'s info, or info={"final_obs": None} if it is unknown, or check '
        "the mode"
    )


def _rows_of(finals: Any, lead: tuple[int, ...]) -> Any:
    if getattr(finals, "ndim", 1) == 0 or len(finals) != lead[0]:
        raise ValueError(f"final_obs must have one entry for each of the {lead[0]} environments")
    return finals


def _stacked(entries: list[Any], required: bool = False) -> dict[Path, Any] | None:
    """One list for each leaf of these observations. None if all are None and not `required`."""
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
