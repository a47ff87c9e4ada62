"""Finding the episodes in a flat run of steps."""

from __future__ import annotations

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, pieces, ranges
from episodic.primitives.nest import Path, name_of, require_same_paths

# Other libraries' names for the flags.
_MAY_TERMINATE = {"done", "dones", "is_done", "terminal", "terminals", "is_terminal"}
_MAY_TERMINATE |= {"termination", "terminations", "terminateds"}
_ENDS = {"timeout", "timeouts", "truncation", "truncations", "truncateds", "is_last"}
_STARTS = {"is_first", "episode_start", "episode_starts"}


def offsets_from_ends(ends: Array, max_length: int | None = None) -> Index:
    """Offsets that cut after each true row and after the last, then every `max_length` rows.

    >>> offsets_from_ends(np.array([0, 1, 0, 0, 0], bool), max_length=2)
    array([0, 2, 4, 5])
    """
    if len(ends) == 0:
        return np.zeros(1, INT)
    starts = np.append(0, np.flatnonzero(ends[:-1]) + 1)
    if max_length is not None:
        parts = -(-np.diff(starts, append=len(ends)) // max_length)
        starts = starts.repeat(parts) + ranges(np.zeros_like(parts), parts) * max_length
    return np.append(starts, len(ends)).astype(INT, copy=False)


def broken_pairs(obs: dict[Path, Array], next_obs: dict[Path, Array], count: int) -> Array:
    """The rows [N] whose `next_obs` is not the next row's `obs`. NaN equals NaN.

    Floats of two widths are compared in the narrower, which is all that both can say.
    """
    require_same_paths(obs, next_obs, "next_obs, read as obs,")
    broken = np.zeros(count, bool)
    for path, column in obs.items():
        following = next_obs[path]
        if following.shape != column.shape:
            raise ValueError(
                f"{name_of(path)} has shape {column.shape}, "
                f"but next_{name_of(path)} has shape {following.shape}"
            )
        for rows in pieces(column[1:], 1 << 19):
            broken[differing_rows(column[1:][rows], following[rows]) + rows.start] = True
    return broken


def differing_rows(a: Array, b: Array) -> Index:
    """The rows in which two arrays differ, once for each value that does."""
    if a.dtype.kind == b.dtype.kind == "f":
        narrower = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
        a, b = a.astype(narrower, copy=False), b.astype(narrower, copy=False)
    at = np.flatnonzero(a != b)
    left, right = a.ravel()[at], b.ravel()[at]
    rows: Index = at[(left == left) | (right == right)] // max(1, a[:1].size)
    return rows


def require_no_hidden_ends(columns: dict[Path, Array], offsets: Index) -> None:
    """Refuse a field such as `done` that says what the flags and the episodes' bounds do not.

    Whether it means a termination or a time limit cannot be told. Both flags together settle it.
    """
    terminated = columns.get(("terminated",))
    if terminated is not None and ("truncated",) in columns:
        return
    for path, column in columns.items():
        name = name_of(path).lower()
        if name not in _MAY_TERMINATE | _ENDS | _STARTS or column.dtype.kind not in "biuf":
            continue
        rows = np.nonzero(column)[0]
        if name in _STARTS:
            rows = np.setdiff1d(rows, offsets)
        elif name in _ENDS or terminated is not None:
            rows = np.setdiff1d(rows, offsets - 1)
            rows = rows if terminated is None else rows[~terminated[rows].astype(bool).ravel()]
        if len(rows):
            raise ValueError(
                f"{name_of(path)} is set in row {rows[0]}, but only terminated and truncated end "
                "an episode. Give real ends as terminated and time limits as truncated, and let "
                f"Episodes.from_steps cut there; with both, {name_of(path)} is an ordinary field"
            )
