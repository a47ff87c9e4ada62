"""Working out the writes that put a block into a ring. Nothing that readers see is changed here."""

from __future__ import annotations

import numpy as np

from episodic.primitives.arrays import (
    INT,
    Array,
    Index,
    claim,
    copy_rows,
    offsets_of,
    ranges,
    singly,
)
from episodic.primitives.journal import Write, calling
from episodic.primitives.runs import Runs
from episodic.storage import marks
from episodic.storage.blocks import Block, OneStep
from episodic.storage.episode_index import NUM_BEGUN, EpisodeChange, Some
from episodic.storage.marks import LOST, PLAIN, TRUNCATED, UNSTORED
from episodic.storage.ring_store import RingStore

# By whether the final observation is known, and then by whether the episode terminated.
_END_MARKS = [marks.end_marks(np.array([False, True]), known).tolist() for known in (False, True)]


def fit(ring: RingStore, block: Block) -> tuple[Index, Array, Index]:
    """The position of each part's first step; the mask of the parts that are not evicted at once
    by later ones; and the steps that each lane takes."""
    heads = ring.heads.copy()
    positions = claim(heads, block.lanes, block.lengths)
    kept = positions + block.lengths > heads[block.lanes] - ring.lane_capacity
    return positions, kept, heads - ring.heads


def place_block(
    ring: RingStore,
    block: Block,
    change: EpisodeChange,
    positions: Index,
    kept: Array,
    steps: Index,
) -> list[Write]:
    cursor, lanes = ring.cursor, block.lanes
    end_marks = marks.end_marks(block.terminated, block.known)
    end_marks[~block.ends] = PLAIN
    finals_added = ring.episodes.latest.finals_added.copy()
    writes = truncate(ring, _interrupted(ring, block), change, finals_added)
    slots = _begin_and_end(ring, block, change, positions, kept, end_marks, finals_added)
    last_parts = np.full(ring.num_lanes, -1, INT)
    last_parts[lanes] = np.arange(len(lanes))  # of a lane that is listed twice, the later counts
    used = (last_parts >= 0).nonzero()[0]
    last_parts = last_parts[used]
    change.note_lanes(used, finals_added[used], ~block.ends[last_parts])
    parts = kept.nonzero()[0]
    to_table = Runs(parts, slots[parts], np.ones(len(parts), INT))
    for path, table in ring.finals.items():  # it is not read while an episode is open
        to_table.copy(block.last_obs[path], table)

    writes += _steps(ring, block, positions, slots, end_marks, ring.heads + steps)
    writes += cursor.moving(steps, ring.marks)
    head_rows, first_rows = (
        cursor.rows_of(used, (ring.heads + steps)[used]),
        cursor.first_rows[used],
    )
    writes.append((ring.marks, head_rows, UNSTORED))
    for path, table in ring.finals.items():
        column = ring.columns[path]
        writes.append(calling(copy_rows, column, head_rows, table, slots[last_parts]))
        writes.append(calling(copy_rows, column, first_rows + cursor.cycle, column, first_rows))
    return writes


def _interrupted(ring: RingStore, block: Block) -> Index:
    """The lanes whose open episode the block does not go on with."""
    has_parts = np.zeros(ring.num_lanes, bool)
    has_parts[block.lanes] = True
    has_parts[block.lanes[~block.begins]] = False
    lanes: Index = (has_parts & ring.episodes.latest.is_open).nonzero()[0]
    return lanes


def _begin_and_end(
    ring: RingStore,
    block: Block,
    change: EpisodeChange,
    positions: Index,
    kept: Array,
    end_marks: Array,
    finals_added: Index,
) -> Index:
    """Enter the parts' episodes, and return their slots. An evicted new one is only counted."""
    lanes, slots = block.lanes, ring.episodes.latest.slots[block.lanes].astype(INT)
    finals_before = claim(finals_added, lanes, (block.ends & (end_marks != LOST)).astype(INT))
    ids, next_id = block.episode_ids, change.counts[NUM_BEGUN]
    if ids is None:
        ids = block.begins.cumsum(dtype=INT) + (next_id - 1)
    change.counts[NUM_BEGUN] = int(ids[block.begins].max(initial=next_id - 1)) + 1

    new = (block.begins & kept).nonzero()[0]
    new = new[ids[new].argsort(kind="stable")]
    timesteps = None if block.first_timesteps is None else block.first_timesteps[new]
    slots[new] = change.begin(lanes[new], positions[new], finals_before[new], ids[new], timesteps)
    ending = (block.ends & (kept | ~block.begins)).nonzero()[0]
    stops = (positions + block.lengths)[ending]
    change.end(slots[ending], stops, end_marks[ending], block.known[ending])
    return slots


def _steps(
    ring: RingStore, block: Block, positions: Index, slots: Index, end_marks: Array, heads: Index
) -> list[Write]:
    """The writes of the steps that are still stored once the lanes' heads are at `heads`."""
    lanes, lengths, stride = block.lanes, block.lengths, block.stride
    offsets, filled = offsets_of(lengths), lengths > 0
    row_marks = marks.of_steps(
        np.zeros(offsets[-1], bool) if block.terminals is None else block.terminals,
        np.append(offsets[:-1][filled], offsets[-1]),
        end_marks[filled],
        None if block.after_terminal is None else block.after_terminal[filled],
    )
    ids = ranges(positions * ring.num_lanes + lanes, lengths, ring.num_lanes)
    evicted = np.minimum(np.maximum(heads[lanes] - ring.lane_capacity - positions, 0), lengths)

    def runs(sources: Index, skipped: Index, stride: int) -> Runs:
        rows, sources, counts = ring.unbroken(
            lanes, positions + skipped, lengths - skipped, sources + skipped * stride, stride
        )
        return Runs(sources, rows, counts, stride)

    in_order, of_values = runs(offsets[:-1], evicted, 1), runs(block.sources, evicted, stride)
    of_obs = of_values
    if block.obs_follows:
        is_current = filled & (block.sources < stride)  # that observation is in place already
        of_obs = runs(block.sources - stride, np.maximum(evicted, is_current), stride)
    return [
        calling(in_order.copy, row_marks, ring.marks),
        calling(in_order.copy, ids, ring.ids),
        calling(in_order.copy, slots.astype(np.int32).repeat(lengths), ring.slots),
        *(
            calling((of_obs if path[0] == "obs" else of_values).copy, block.values[path], column)
            for path, column in ring.columns.items()
        ),
    ]


def truncate(
    ring: RingStore, lanes: Index, change: EpisodeChange, finals_added: Index
) -> list[Write]:
    """End the open episodes of these lanes at their current observations, and count those in the
    caller's copy of `finals_added`."""
    if not len(lanes):
        return []
    slots, heads = ring.episodes.latest.slots[lanes].astype(INT), ring.heads[lanes]
    for path, table in ring.finals.items():
        copy_rows(table, slots, ring.columns[path], ring.cursor.head_rows[lanes])
    has_steps = ring.episodes.floor[slots] < heads  # otherwise it leaves nothing in the stream
    change.end(slots, heads, np.where(has_steps, TRUNCATED, LOST), True)
    finals_added[lanes] += has_steps
    change.note_lanes(lanes, finals_added[lanes], False)
    return [(ring.marks, ring.cursor.rows_of(lanes, heads - 1)[has_steps], TRUNCATED)]


def place_step(ring: RingStore, step: OneStep, change: EpisodeChange) -> list[Write]:
    """`place_block` for the block of one add, whose fields are in place. The few episodes that
    begin or end are entered one at a time, which takes a fifth of the time."""
    cursor, latest = ring.cursor, ring.episodes.latest
    rows, row_marks = cursor.head_rows.copy(), cursor.all_plain.copy()
    ring.ids[rows], ring.slots[rows] = cursor.next_ids, latest.slots
    for lanes in singly(step.idle) if len(step.idle) else ():
        row_marks[lanes] = UNSTORED
    if cursor.is_near_end(1):
        _wrap_observations(ring, row_marks)
    for number, lanes in enumerate(singly(step.ending)) if len(step.ending) else ():
        row_marks[lanes] = _end(ring, step, change, lanes, number)
    for lanes in singly(step.resetting) if len(step.resetting) else ():
        change.begin(lanes, ring.heads[lanes], latest.finals_added[lanes])
    return [(ring.marks, rows, row_marks), *cursor.moving_one(step.idle, ring.marks)]


def _end(ring: RingStore, step: OneStep, change: EpisodeChange, lanes: Some, number: int) -> Some:
    """End the episodes of all ending lanes, or of the one with this number. Returns their marks."""
    latest = ring.episodes.latest
    if type(lanes) is int:
        picks: Some = number
        end_marks = _END_MARKS[step.known][step.terminated.item(number)]
        slots, rows = latest.slots.item(lanes), ring.cursor.head_rows.item(lanes)
        stops, finals_added = ring.heads.item(lanes) + 1, latest.finals_added.item(lanes)
    else:
        picks, end_marks = np.arange(len(lanes)), marks.end_marks(step.terminated, step.known)
        slots, rows = latest.slots[lanes].astype(INT), ring.cursor.head_rows[lanes]
        stops, finals_added = ring.heads[lanes] + 1, latest.finals_added[lanes]
    for path, table in ring.finals.items():
        if step.final_obs is not None:
            copy_rows(table, slots, step.final_obs[path], picks)
        else:  # an unknown one is stood in for by the last step's own observation
            copy_rows(table, slots, ring.columns[path], rows + step.known)
    finals_added += end_marks != LOST
    change.end(slots, stops, end_marks, step.known)
    change.note_lanes(lanes, finals_added, False)
    if step.ends_begin:
        change.begin(lanes, stops, finals_added)
    return end_marks


def _wrap_observations(ring: RingStore, row_marks: Array) -> None:
    """A next observation that was written to a mirror row belongs in the lane's first row too."""
    cursor = ring.cursor
    lanes = (cursor.head_rows == cursor.last_rows).nonzero()[0]
    first_rows = cursor.first_rows[lanes[row_marks[lanes] != UNSTORED]]
    for path in ring.finals if len(first_rows) else ():
        column = ring.columns[path]
        copy_rows(column, first_rows, column, first_rows + cursor.cycle)
