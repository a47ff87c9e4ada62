"""Reading consecutive steps of every lane side by side, as [T, N] arrays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import INT, Array, Index, erase, has_false, largest
from episodic.primitives.nest import Path
from episodic.storage import marks, reading
from episodic.storage.columns import Column, ColumnGroup, NextObsColumn, StoredColumn
from episodic.storage.ring import Ring
from episodic.storage.rows import Rows

_ADDED = ("next_obs", "step_id", "is_first", "mask", "bootstrap")
_FOR_ADVANTAGES = ("reward", "discount")


def read_rollout(
    ring: Ring, first: Index, length: int, stack: int | None, fields: Sequence[str] | None
) -> tuple[dict[Path, Array], Index]:
    """Up to `length` steps of each lane, from the positions `first` on; and how many each has."""
    paths = _chosen(ring, fields)
    _require_stored(ring, first, stack or 1)
    counts = np.minimum(ring.heads - first, length)
    times, lanes = np.arange(length, dtype=INT)[:, None], np.arange(ring.num_lanes, dtype=INT)
    is_step, positions = times < counts, first + times
    rows = ring.lane_rows(lanes, positions)
    row_marks, slots = ring.marks[rows], ring.slots[rows].astype(INT)
    row_marks[~is_step] = marks.PLAIN

    columns: list[tuple[Path, Column, int]] = []
    for path in paths:
        if path not in ring.obs_paths or stack is None:
            columns.append((path, StoredColumn(ring.columns[path]), 0))
        if path in ring.obs_paths and stack is None:
            columns.append((("next_obs", *path[1:]), NextObsColumn(ring, path), 0))
    flat = ColumnGroup(columns).take(Rows(ring, rows.ravel(), row_marks.ravel()))
    leaves = {path: leaf.reshape(rows.shape + leaf.shape[1:]) for path, leaf in flat.items()}
    if stack is not None:
        for name, step in (("obs", 0), ("next_obs", 1)):
            stacks = ring.history.stacks(slots[is_step], positions[is_step] + step, stack)
            for path in stacks.keys() & paths:
                whole = np.zeros(rows.shape + stacks[path].shape[1:], stacks[path].dtype)
                whole[is_step] = stacks[path]
                leaves[(name, *path[1:])] = whole
    if has_false(is_step):
        for values in leaves.values():
            erase(values, ~is_step)
    for path in ring.decoders.keys() & paths:
        keys = [path, ("next_obs", *path[1:])] if path in ring.obs_paths else [path]
        leaves.update(zip(keys, reading.decoded(ring, path, [leaves[key] for key in keys])))

    terminated, truncated = marks.terminated(row_marks), marks.truncated(row_marks)
    mask = is_step & marks.has_next_obs(row_marks)
    leaves["terminated",], leaves["truncated",] = np.array(terminated), truncated
    leaves["step_id",] = np.where(is_step, positions * ring.num_lanes + lanes, -1)
    leaves["is_first",] = is_step & (positions == ring.start[slots])
    leaves["mask",] = mask
    leaves["bootstrap",] = mask & ~terminated & (truncated | (times == counts - 1))
    return leaves, counts


def _chosen(ring: Ring, fields: Sequence[str] | None) -> list[Path]:
    """The columns that `fields` names, and those that advantages are made from."""
    if not ring.has_fields:
        raise ValueError("the buffer has taken no step yet; add some before asking for a rollout")
    paths = list(ring.columns)
    if fields is not None:
        always = [(name,) for name in _ADDED[1:]] + list(marks.FLAGS)
        names = [
            name.removeprefix("next_") if name.split("/")[0] == "next_obs" else name
            for name in fields
        ]
        named = {path for name in names for path in nest.matching([*paths, *always], name)}
        paths = [path for path in paths if path in named or path[0] in _FOR_ADVANTAGES]
    for path in paths:
        if path[0] in _ADDED:
            raise ValueError(
                f"the stored field {path[0]!r} has the name of a key that a rollout adds; "
                "rename it, or pass fields= without it"
            )
    return paths


def _require_stored(ring: Ring, first: Index, stack: int) -> None:
    if largest(ring.tails() - first) > 0:
        waiting = largest(ring.heads - first)
        needed = (waiting + stack - 1) * ring.num_lanes
        raise ValueError(
            f"steps were evicted before a rollout took them: {waiting:,} waited in one "
            f"environment, so the capacity must be at least {needed:,}; clear() gives them up"
        )
