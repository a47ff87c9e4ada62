"""Whole episodes into a ring and out of it."""

from __future__ import annotations

import heapq

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, claim, copy_rows, offsets_of, ranges
from episodic.primitives.nest import Path
from episodic.sources.assemble import Parts
from episodic.storage import marks, reading
from episodic.storage.marks import LOST, PLAIN, UNSTORED
from episodic.storage.ring import Ring
from episodic.storage.store import Store


def stored_episodes(ring: Ring, partial: bool) -> tuple[Index, Index, Index]:
    """The slots, first positions and lengths of episodes, oldest first."""
    first, stop = ring.extent(np.arange(len(ring.start)))
    wanted = first < stop
    if not partial:
        wanted &= (first == ring.start) & (ring.end != PLAIN)
    slots = np.flatnonzero(wanted)
    slots = slots[ring.serial[slots].argsort()]
    return slots, first[slots], (stop - first)[slots]


def copy_out(ring: Ring, partial: bool) -> Parts:
    slots, first, lengths = stored_episodes(ring, partial)
    offsets = offsets_of(lengths)
    runs = ring.runs(slots, first, lengths, offsets[:-1])
    columns = {path: runs.gather(column, offsets[-1]) for path, column in ring.columns.items()}
    columns["terminated",] = marks.terminated(runs.gather(ring.marks, offsets[-1]))
    after = (first + lengths)[:, None]
    finals = {path: reading.observations(ring, path, slots, after)[:, 0] for path in ring.finals}
    return Parts(columns, offsets, finals, ring.known[slots])


def lanes_for(ring: Ring, lengths: Index) -> Index:
    """For each new episode in turn, the idle lane that has had the fewest steps."""
    idle = np.flatnonzero(~ring.running)
    if not len(idle):
        raise ValueError(
            "extend needs an environment with no open episode; "
            "call it before start, or after an episode ends"
        )
    if lengths.max() > ring.share:
        raise ValueError(
            f"an episode of {lengths.max()} steps is longer than the {ring.share} that one "
            "environment keeps; raise the capacity"
        )
    if len(idle) == 1:
        return idle.repeat(len(lengths))
    queue = sorted(zip((ring.heads - ring.floors)[idle].tolist(), idle.tolist()))
    lanes = []
    for length in lengths.tolist():
        steps, lane = queue[0]
        heapq.heapreplace(queue, (steps + length, lane))
        lanes.append(lane)
    return np.array(lanes, INT)


def copy_in(
    ring: Ring, lanes: Index, source: Store, columns: dict[Path, Array], finals: dict[Path, Array]
) -> Index:
    """Put each episode of `source` at the head of its lane [E], and return the step ids.

    `columns` and `finals` are the source's, in the ring's dtypes.
    """
    lengths = source.stop - source.start
    starts = claim(ring.heads, lanes, lengths)
    finals_before = claim(ring.lane_finals, lanes, (source.end != LOST).astype(INT))
    ring.seek()
    ring.version += 1

    kept = np.flatnonzero(starts + lengths > ring.tails()[lanes])  # the others are evicted at once
    slots = ring.new_slots(lanes[kept])
    ring.start[slots] = ring.floor[slots] = starts[kept]
    ring.stop[slots] = (starts + lengths)[kept]
    ring.end[slots], ring.known[slots] = source.end[kept], source.known[kept]
    ring.finals_before[slots] = finals_before[kept]
    for path, table in ring.finals.items():
        copy_rows(table, slots, finals[path], kept)

    ids = ranges(starts, lengths)
    ids *= ring.num_lanes
    ids += lanes.repeat(lengths)
    every_slot = np.zeros(len(lengths), ring.slots.dtype)
    every_slot[kept] = slots
    first, stop = ring.extent(slots)
    runs = ring.runs(slots, first, stop - first, source.stop[kept] - (stop - first)).reversed()
    runs.copy(ids, ring.ids)
    runs.copy(every_slot.repeat(lengths), ring.slots)
    runs.copy(source.marks, ring.marks)
    for path, column in ring.columns.items():
        runs.copy(columns[path], column)

    used = np.unique(lanes)
    ring.marks[ring.lane_rows(used, ring.heads[used] + [[0], [1]])] = UNSTORED
    for path in ring.finals:  # the mirror rows
        column, bases = ring.columns[path], ring.bases[used]
        copy_rows(column, bases + ring.size, column, bases)
    return ids
