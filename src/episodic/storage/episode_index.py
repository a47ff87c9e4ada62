"""The episodes of a ring: a table with one slot for each, and the latest one of each lane.

An episode needs no attention when it is evicted. Slots are collected when the table runs out.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, has_true
from episodic.primitives.journal import Write, setting
from episodic.primitives.nest import Path
from episodic.storage.marks import LOST, PLAIN

Some: TypeAlias = Any  # one value as a number, which is ten times as fast, or an array of several

NEVER = np.iinfo(np.int64).max // 2  # the `stop` of an open episode
_NOTHING = -1  # the `stop` of a free slot, before every position
_DTYPES = dict.fromkeys(("start", "stop", "first_added", "lane", "ids", "finals_before"), INT) | {
    "end": np.dtype(np.uint8),
    "known": np.dtype(bool),
}
SLOT_BYTES = sum(dtype.itemsize for dtype in _DTYPES.values()) + 2 * INT.itemsize


NUM_OPEN, NUM_BEGUN, NUM_TAKEN = range(3)
_ALL = slice(None)


class Latest:
    """Each lane's latest episode, and the counts of open episodes, of ids and of slots taken."""

    def __init__(self, num_lanes: int, num_taken: int) -> None:
        self.slots: Array = np.zeros(num_lanes, np.int32)
        self.is_open: Array = np.zeros(num_lanes, bool)
        self.finals_added = np.zeros(num_lanes, INT)  # the final observations in its stream so far
        self.counts = [0, 0, num_taken]

    @property
    def num_begun(self) -> int:
        return self.counts[NUM_BEGUN]

    @property
    def num_taken(self) -> int:
        return self.counts[NUM_TAKEN]


class EpisodeIndex:
    """The episode table: arrays with one entry for each slot. `Store` describes most of them."""

    start: Index
    stop: Index
    first_added: Index  # the position of its first step that was added and has not been cleared
    lane: Index
    ids: Index
    finals_before: Index
    end: Array
    known: Array

    def __init__(self, num_lanes: int, size: int) -> None:
        """Slot 0 stands for no episode, so that every lane has a latest one. A ring that has no
        rows yet has no slots either."""
        for name, dtype in _DTYPES.items():
            setattr(self, name, np.zeros(size, dtype))
        self.stop[:], self.end[:], self.ids[:] = _NOTHING, LOST, -1
        self.finals: dict[Path, Array] = {}
        # The first `latest.num_taken` slots here are in order of their ids. The others are free.
        self.order, self.ordered_ids = np.arange(size, dtype=INT), self.ids.copy()
        self.latest: Latest = Latest(num_lanes, size)

    @property
    def nbytes(self) -> int:
        return len(self.start) * SLOT_BYTES + sum(table.nbytes for table in self.finals.values())

    def collecting(
        self, is_stored: Array, needed: int, most: int, grown_finals: Callable[[int], Any]
    ) -> list[Write]:
        """The writes that free the slots of evicted episodes, and that grow the table if that
        leaves too few. At most `most` episodes can be in use at once.

        `grown_finals(size)` gives a copy of `finals` with that many slots.
        """
        latest, size = self.latest, len(self.start)
        in_use = is_stored.copy()
        in_use[latest.slots] = in_use[0] = True
        taken, free = self.order[in_use[self.order]], np.flatnonzero(~in_use)
        ids = self.ids[taken]
        if has_true(ids[1:] < ids[:-1]):
            by_id = ids.argsort(kind="stable")
            taken, ids = taken[by_id], ids[by_id]
        writes: list[Write] = [(self.stop, free, _NOTHING)]
        if needed and len(free) < needed + size // 8:  # collecting again soon would cost too much
            new_size = max(min(size, most) * 5 // 4, size) + needed + 8
            grown = {name: np.zeros(new_size, dtype) for name, dtype in _DTYPES.items()}
            for name, array in grown.items():
                array[:size] = getattr(self, name)
            free = np.append(free, np.arange(size, new_size))
            grown["stop"][free], grown["end"][size:] = _NOTHING, LOST
            writes = [setting(self, name, array) for name, array in grown.items()]
            writes.append(setting(self, "finals", grown_finals(new_size)))
        return [
            *writes,
            setting(self, "order", np.append(taken, free)),
            setting(self, "ordered_ids", np.append(ids, np.zeros_like(free))),
            (latest.counts, NUM_TAKEN, len(taken)),
        ]

    def slots_of(self, ids: Index) -> Index:
        """The slots of episodes by their ids; 0 for one that has none any more."""
        listed = self.ordered_ids[: self.latest.num_taken]
        places = ids + (len(listed) - 1 - listed.item(-1))  # right if no later id is missing
        misses = (listed.take(places, None, None, "clip") != ids).nonzero()[0]
        if len(misses):
            found = listed.searchsorted(ids[misses])
            places[misses] = found * (listed.take(found, None, None, "clip") == ids[misses])
        slots: Index = self.order.take(places, None, None, "clip")
        return slots


class EpisodeChange:
    """Episodes beginning and ending, in order of time. Readers see nothing until its writes are
    committed, because whatever is written at once goes to free slots."""

    __slots__ = ("_index", "counts", "writes")

    def __init__(self, index: EpisodeIndex) -> None:
        self._index, self.counts = index, index.latest.counts.copy()
        self.writes: list[Write] = [(index.latest.counts, _ALL, self.counts)]

    def begin(
        self,
        lanes: Some,
        positions: Some,
        finals_before: Some,
        ids: Index | None = None,
        first_timesteps: Index | None = None,
    ) -> Some:
        """Open episodes whose first steps will have these positions, and return their slots.

        A caller that gives `ids` gives them in order, and counts them itself.
        """
        index, counts = self._index, self.counts
        _, next_id, taken = counts
        slots: Some
        if type(lanes) is int:
            count, slots = 1, index.order.item(taken)
            index.ordered_ids[taken] = index.ids[slots] = next_id
        else:
            count, slots = len(lanes), index.order[taken : taken + len(lanes)]
            new_ids = np.arange(next_id, next_id + count) if ids is None else ids
            index.ordered_ids[taken : taken + count] = index.ids[slots] = new_ids
        counts[NUM_OPEN] += count
        counts[NUM_TAKEN] += count
        if ids is None:
            counts[NUM_BEGUN] += count
        index.start[slots] = positions if first_timesteps is None else positions - first_timesteps
        index.first_added[slots], index.lane[slots], index.end[slots] = positions, lanes, PLAIN
        index.finals_before[slots], index.known[slots] = finals_before, True
        self.writes += (
            (index.stop, slots, NEVER),
            (index.latest.slots, lanes, slots),
            (index.latest.is_open, lanes, True),
        )
        return slots

    def end(self, slots: Some, stops: Some, marks: Some, known: Some) -> None:
        """Close episodes, whose final observations are in the table already."""
        index = self._index
        self.counts[NUM_OPEN] -= 1 if type(slots) is int else len(slots)
        self.writes += ((index.stop, slots, stops), (index.end, slots, marks))
        if known is not True:
            self.writes.append((index.known, slots, known))

    def note_lanes(self, lanes: Some, finals_added: Some, is_open: Some) -> None:
        """After `end`, set `finals_added` and `is_open` of these lanes."""
        latest = self._index.latest
        self.writes += (
            (latest.finals_added, lanes, finals_added),
            (latest.is_open, lanes, is_open),
        )
