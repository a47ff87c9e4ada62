"""Placing a block whose steps are given as [T, K] arrays.

Every cell is written, in order of time. So a step overwrites the reset that went to its row, and
in a block that is longer than the ring, the later steps overwrite the earlier ones.
"""

from __future__ import annotations

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, as_records, ranges, true_before
from episodic.primitives.journal import Write, calling
from episodic.storage.blocks import Rollout
from episodic.storage.placement.parts import Parts, moving_heads
from episodic.storage.ring_store import RingStore

_MANY_CELLS = 4096  # from which finding the lanes that can take one copy each is worth it


def place_grid(ring: RingStore, rollout: Rollout, parts: Parts | None) -> list[Write]:
    """The writes that store a rollout. Call `Parts.enter` first, if it has parts."""
    lanes, resets = rollout.lanes, rollout.resets
    cells, heads = _Cells(ring, rollout), ring.heads.copy()
    heads[lanes] += len(rollout.ids) if resets is None else np.count_nonzero(~resets, 0)
    writes = [
        calling(cells.fill, ring.marks, ring.cursor.all_plain[lanes]),
        calling(cells.fill, ring.slots, ring.episodes.latest.slots[lanes]),
        calling(cells.copy, ring.ids, rollout.ids, False),
        *(
            calling(cells.copy, column, rollout.values[path], path in ring.obs_paths)
            for path, column in ring.columns.items()
        ),
    ]
    if parts is not None:
        part_lanes, new = parts.block.lanes, parts.new
        counts = parts.stops[new] - parts.first_kept[new]
        rows = ring.lane_rows(part_lanes[new].repeat(counts), ranges(parts.first_kept[new], counts))
        ends = (parts.block.ends & parts.kept).nonzero()[0]
        last_rows = ring.lane_rows(part_lanes[ends], parts.stops[ends] - 1)
        writes.append((ring.slots, rows, parts.slots[new].astype(np.int32).repeat(counts)))
        writes.append((ring.marks, last_rows, parts.end_marks[ends]))
    return writes + moving_heads(ring, lanes, heads)


class _Cells:
    """The row of each cell. A lane that has no reset and does not wrap around takes its column as
    one run of rows, which is three times as fast as scattering it."""

    def __init__(self, ring: RingStore, rollout: Rollout) -> None:
        cursor, lanes, resets = ring.cursor, rollout.lanes, rollout.resets
        self._length = length = len(rollout.ids)
        self._in_runs: Index | slice | None = None  # the columns
        self._scattered: Index | slice | None = slice(None)
        if rollout.ids.size >= _MANY_CELLS:
            is_run = cursor.head_rows[lanes] + length <= cursor.last_rows[lanes]
            if resets is not None:
                is_run &= ~resets.any(0)
            if is_run.all():
                self._in_runs, self._scattered = slice(None), None
            elif 2 * np.count_nonzero(is_run) > len(lanes):
                self._in_runs, self._scattered = is_run.nonzero()[0], (~is_run).nonzero()[0]
        if self._in_runs is not None:
            self._first_rows = cursor.head_rows[lanes[self._in_runs]]
        if self._scattered is not None:
            lanes = lanes[self._scattered]
            if resets is None:
                steps_before = np.arange(length + 1, dtype=INT)[:, None]
            else:
                steps_before = true_before(~_columns(resets, self._scattered))
            self._rows = ring.lane_rows(lanes, ring.heads[lanes] + steps_before)  # [T + 1, K]

    def fill(self, column: Array, by_lane: Array) -> None:
        """Write one value [K] to all the cells of each lane."""
        if self._in_runs is not None:
            self._runs_of(column)[self._first_rows] = by_lane[self._in_runs, None]
        if self._scattered is not None:
            column[self._rows[:-1]] = by_lane[self._scattered]

    def copy(self, column: Array, values: Array, is_next: bool) -> None:
        """Write values [T, K, ...] to their cells' rows, or observations to the rows after."""
        if not values.size:
            return
        if column.ndim > 1:
            flat = np.ascontiguousarray(values).reshape(-1, *column.shape[1:])
            column, values = as_records(column), as_records(flat).reshape(values.shape[:2])
        if self._in_runs is not None:
            self._runs_of(column)[self._first_rows + is_next] = _columns(values, self._in_runs).T
        if self._scattered is not None:
            rows = self._rows[1:] if is_next else self._rows[:-1]
            column[rows.ravel()] = _columns(values, self._scattered).ravel()

    def _runs_of(self, column: Array) -> Array:
        """A view [R, T] of a flat column, in which row r is the T rows from r on."""
        shape = (len(column) - self._length + 1, self._length)
        return np.ndarray(shape, column.dtype, column, 0, (column.itemsize, column.itemsize))


def _columns(values: Array, which: Index | slice) -> Array:
    return values if isinstance(which, slice) else values.take(which, 1)
