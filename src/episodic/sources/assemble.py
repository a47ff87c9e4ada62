"""Checked columns, offsets and final observations from the forms that users have."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index
from episodic.primitives.checks import as_array, as_flags
from episodic.primitives.nest import Path
from episodic.sources.boundaries import broken_pairs, offsets_from_ends
from episodic.storage.marks import FLAGS


class Parts(NamedTuple):
    """The arguments of the `Episodes` constructor."""

    columns: dict[Path, Array]
    offsets: Index
    finals: dict[Path, Array] | None = None
    known: Array | None = None


def as_columns(fields: Any, prefix: Path = ()) -> dict[Path, Array]:
    """The leaves of a nest as arrays, which may share memory with it."""
    leaves = nest.flatten(fields, prefix)
    for path, leaf in leaves.items():
        if type(leaf) is not np.ndarray or leaf.dtype.hasobject:
            leaves[path] = as_array(nest.name_of(path), leaf)
    return leaves


def common_length(columns: Mapping[Path, Array], where: str = "the fields") -> int:
    """The number of rows, which every column must have."""
    lengths = {path: len(column) if column.ndim else None for path, column in columns.items()}
    distinct = set(lengths.values())
    if len(distinct) > 1 or None in distinct:
        listed = (
            f"{nest.name_of(path)} {'is a scalar' if length is None else f'has {length}'}"
            for path, length in lengths.items()
        )
        raise ValueError(f"{where} must have one row for each step, but {', '.join(listed)}")
    return (distinct.pop() or 0) if distinct else 0


def flag_column(name: str, column: Array) -> Array:
    """Flags [N] from booleans or zeros and ones, of shape [N] or [N, 1]."""
    return as_flags(name, column[:, 0] if column.shape[1:] == (1,) else column, column.shape[:1])


def from_steps(
    columns: dict[Path, Array], ends: Array | None = None, max_length: int | None = None
) -> Parts:
    """Cut flat steps at `ends` (by default, at either flag) and at each broken pair."""
    count = common_length(columns)
    flags = {path: flag_column(str(path[0]), columns[path]) for path in FLAGS if path in columns}
    if ends is None:
        ends = np.logical_or.reduce([np.zeros(count, bool), *flags.values()])
    kept = columns | flags
    next_obs = take_next_obs(kept)
    kept.pop(("truncated",), None)
    if not next_obs:
        return Parts(kept, offsets_from_ends(ends, max_length))
    ends = ends | broken_pairs(nest.under(kept, "obs"), next_obs, count)
    offsets = offsets_from_ends(ends, max_length)
    return Parts(kept, offsets, {path: c.take(offsets[1:] - 1, 0) for path, c in next_obs.items()})


def take_next_obs(columns: dict[Path, Array]) -> dict[Path, Array]:
    """Remove the leaves of `next_obs`, and return them under the paths of `obs`."""
    return {("obs", *path[1:]): columns.pop(path) for path in nest.under(columns, "next_obs")}


def shared_metadata(every: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The entries on which all agree."""
    return {
        key: value
        for key, value in every[0].items()
        if all(key in metadata and _equal(value, metadata[key]) for metadata in every)
    }


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    return np.array_equal(a, b)
