"""Placing a block whose steps are given part by part."""

from __future__ import annotations

import numpy as np

from episodic.primitives.arrays import (
    INT,
    Index,
    copy_rows,
    offsets_of,
    ranges,
)
from episodic.primitives.journal import Write, calling
from episodic.primitives.runs import Runs
from episodic.storage import marks
from episodic.storage.placement.parts import Parts, moving_heads
from episodic.storage.ring_store import RingStore


def place_runs(ring: RingStore, parts: Parts) -> list[Write]:
    """The writes that store a block, after `Parts.enter`. Steps that later ones would evict are
    never written."""
    block, lanes, lengths = parts.block, parts.block.lanes, parts.block.lengths
    offsets, filled = offsets_of(lengths), lengths > 0
    row_marks = marks.of_steps(
        np.zeros(offsets[-1], bool) if block.terminals is None else block.terminals,
        np.append(offsets[:-1][filled], offsets[-1]),
        parts.end_marks[filled],
        None if block.after_terminal is None else block.after_terminal[filled],
    )
    ids = ranges(parts.positions * ring.num_lanes + lanes, lengths, ring.num_lanes)

    def runs_from(sources: Index) -> Runs:
        first, counts = parts.first_kept, parts.stops - parts.first_kept
        rows, sources, counts = ring.unbroken(lanes, first, counts, sources + lengths - counts)
        return Runs(sources, rows, counts)

    from_values = in_order = runs_from(offsets[:-1])
    if not np.array_equal(block.sources, offsets[:-1]):
        from_values = runs_from(block.sources)
    last_parts = np.full(ring.num_lanes, -1, INT)
    last_parts[lanes] = np.arange(len(lanes))  # of a lane that is listed twice, the later counts
    used = (last_parts >= 0).nonzero()[0]
    head_rows, latest = ring.lane_rows(used, parts.heads[used]), parts.slots[last_parts[used]]
    return [
        calling(in_order.copy, row_marks, ring.marks),
        calling(in_order.copy, ids, ring.ids),
        calling(in_order.copy, parts.slots.astype(np.int32).repeat(lengths), ring.slots),
        *(
            calling(from_values.copy, block.values[path], column)
            for path, column in ring.columns.items()
        ),
        *(
            calling(copy_rows, ring.columns[path], head_rows, table, latest)
            for path, table in ring.finals.items()
        ),
        *moving_heads(ring, used, parts.heads),
    ]
