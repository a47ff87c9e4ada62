"""The episodes of a ring: a table with one slot for each, and the latest one of each lane.

An episode needs no attention when it is evicted. Slots are collected when the table runs out.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from episodic.primitives.arrays import INT, Array, Index
from episodic.primitives.journal import Write, setting
from episodic.primitives.nest import Path
from episodic.storage.marks import LOST, PLAIN

Some: TypeAlias = Any  # one value as a number, which is ten times as fast, or an array of several

NEVER = np.iinfo(np.int64).max // 2  # the `stop` of an open episode
_NOTHING = -1  # the `stop` of a free slot, before every position
_DTYPES = dict.fromkeys(("start", "stop", "floor", "lane", "ids", "finals_before"), INT) | {
    "end": np.dtype(np.uint8),
    "known": np.dtype(bool),
}
SLOT_BYTES = sum(dtype.itemsize for dtype in _DTYPES.values()) + 2 * INT.itemsize


class Latest:
    """Each lane's latest episode, and the counts. It is replaced whole, and never changed."""

    __slots__ = (
        "all_open",
        "finals_added",
        "first_slot",
        "is_open",
        "num_begun",
        "num_open",
        "num_taken",
        "slots",
    )

    def __init__(
        self, slots: Array, is_open: Array, finals_added: Index, num_begun: int, num_taken: int
    ) -> None:
        self.slots, self.is_open = slots, is_open
        self.finals_added = finals_added  # the final observations so far in each lane's stream
        self.num_begun, self.num_taken = num_begun, num_taken
        self.num_open = (
            is_open.tobytes().count(1) if len(slots) < 256 else np.count_nonzero(is_open)
        )
        self.all_open, self.first_slot = self.num_open == len(slots), slots.item(0)


class EpisodeIndex:
    """`Store` describes most of the table."""

    start: Index
    stop: Index
    floor: Index  # the position of the episode's first step that was added and not cleared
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
        slots, finals_added = np.zeros(num_lanes, np.int32), np.zeros(num_lanes, INT)
        self.latest = Latest(slots, np.zeros(num_lanes, bool), finals_added, 0, size)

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
        taken = taken[self.ids[taken].argsort(kind="stable")]
        writes: list[Write] = [(self.stop, free, _NOTHING)]
        if needed and len(free) < needed + size // 8:  # collecting again soon would cost too much
            new_size = max(min(size * 5 // 4, most * 8 // 7), size) + needed + 8
            grown = {name: np.zeros(new_size, dtype) for name, dtype in _DTYPES.items()}
            for name, array in grown.items():
                array[:size] = getattr(self, name)
            free = np.append(free, np.arange(size, new_size))
            grown["stop"][free], grown["end"][size:] = _NOTHING, LOST
            writes = [setting(self, name, array) for name, array in grown.items()]
            writes.append(setting(self, "finals", grown_finals(new_size)))
        counts = (latest.num_begun, len(taken))
        return [
            *writes,
            setting(self, "order", np.append(taken, free)),
            setting(self, "ordered_ids", np.append(self.ids[taken], np.zeros_like(free))),
            setting(
                self, "latest", Latest(latest.slots, latest.is_open, latest.finals_added, *counts)
            ),
        ]

    def slots_of(self, ids: Index) -> Index:
        """The slots of episodes by their ids; 0 for one that has none any more."""
        known = self.ordered_ids[: self.latest.num_taken]
        places = ids + (len(known) - 1 - known.item(-1))  # right if no later id is missing
        misses = (known.take(places, None, None, "clip") != ids).nonzero()[0]
        if len(misses):
            found = known.searchsorted(ids[misses])
            places[misses] = found * (known.take(found, None, None, "clip") == ids[misses])
        slots: Index = self.order.take(places, None, None, "clip")
        return slots


class EpisodeChange:
    """Episodes beginning and ending, in order of time. Readers see nothing until `writes` is
    committed, because all else goes to free slots or to a copy of `Latest`."""

    __slots__ = ("_index", "_writes", "finals_added", "is_open", "num_begun", "num_taken", "slots")

    def __init__(self, index: EpisodeIndex) -> None:
        latest, self._index = index.latest, index
        self.slots, self.is_open = latest.slots.copy(), latest.is_open.copy()
        self.finals_added = latest.finals_added.copy()
        self.num_begun, self.num_taken = latest.num_begun, latest.num_taken
        self._writes: list[Write] = []

    def begin(
        self,
        lanes: Some,
        positions: Some,
        ids: Some = None,
        first_timesteps: Some = 0,
        finals_ahead: Some = None,
    ) -> Some:
        """Open episodes whose first steps will have these positions, and return their slots.

        A caller that gives `ids`, in order, also sets `num_begun`. `finals_ahead` counts the final
        observations that a later `end` will put before them.
        """
        index, count = self._index, 1 if type(lanes) is int else len(lanes)
        taken = (
            self.num_taken if type(lanes) is int else slice(self.num_taken, self.num_taken + count)
        )
        slots: Some = index.order.item(taken) if type(taken) is int else index.order[taken]
        self.num_taken += count
        if ids is None:
            first = self.num_begun
            ids = first if type(lanes) is int else np.arange(first, first + count)
            self.num_begun += count
        index.ordered_ids[taken], before = ids, self.finals_added[lanes]
        index.finals_before[slots] = before if finals_ahead is None else before + finals_ahead
        index.start[slots], index.floor[slots] = positions - first_timesteps, positions
        index.lane[slots], index.ids[slots], index.known[slots] = lanes, ids, True
        self._writes += [(index.stop, slots, NEVER), (index.end, slots, PLAIN)]
        self.slots[lanes], self.is_open[lanes] = slots, True
        return slots

    def end(self, lanes: Some, slots: Some, stops: Some, marks: Some, known: Some) -> None:
        """Close episodes. Their final observations must be in the table already."""
        index = self._index
        self._writes += [(index.stop, slots, stops), (index.end, slots, marks)]
        if known is not True:
            self._writes.append((index.known, slots, known))
        if type(lanes) is int:
            self.finals_added[lanes] = self.finals_added.item(lanes) + (marks != LOST)
            self.is_open[lanes] = False
        else:  # a lane may be listed several times, and may have begun another episode since
            np.add.at(self.finals_added, lanes, (marks != LOST).astype(INT))
            self.is_open[lanes[self.slots[lanes] == slots]] = False

    def writes(self) -> list[Write]:
        latest = Latest(self.slots, self.is_open, self.finals_added, self.num_begun, self.num_taken)
        return [*self._writes, setting(self._index, "latest", latest)]
