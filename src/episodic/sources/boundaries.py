"""Finding the episodes in a flat run of steps."""

from __future__ import annotations

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, pieces, ranges
from episodic.primitives.nest import Path, name_of, require_same_paths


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
            broken[_differing(column[1:][rows], following[rows]) + rows.start] = True
    return broken


def _differing(a: Array, b: Array) -> Index:
    if a.dtype.kind == b.dtype.kind == "f":
        narrower = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
        a, b = a.astype(narrower, copy=False), b.astype(narrower, copy=False)
    at = np.flatnonzero(a != b)
    left, right = a.ravel()[at], b.ravel()[at]
    rows: Index = at[(left == left) | (right == right)] // max(1, a[0].size)
    return rows
