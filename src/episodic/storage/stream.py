"""A lane's stream: its steps in order, each known final observation being a row of its own.

A step's *place* in the stream is its position plus its episode's `finals_before`.
"""

from __future__ import annotations

import numpy as np

from episodic.primitives.arrays import INT, Array, Index
from episodic.storage import marks, reading
from episodic.storage.fixed import FixedStore
from episodic.storage.rows import Ends, Rows, ends_at
from episodic.storage.store import Store

_FEW_ENDS = 12  # up to which one slice for each beats laying out every row


def stream_extent(store: Store, slots: Index, finished_only: bool) -> tuple[Index, Index]:
    """The places `[first, stop)` of the unbroken stream that each episode is in."""
    if isinstance(store, FixedStore):
        return store.stream_extent(slots)
    lanes, tails = np.arange(store.num_lanes), store.tails()
    last = store.frontier(finished_only) - 1
    oldest, newest = (store.slots[store.lane_rows(lanes, at)] for at in (tails, last))
    first = tails + store.finals_before[oldest]
    stop = last + store.finals_before[newest] + marks.STREAM_ROWS.take(store.end[newest])
    lanes = store.lanes_of(slots)
    return first[lanes], stop[lanes]


class StreamWindows:
    """Lays out windows of the stream, of `length` places from `before` places before an anchor."""

    def __init__(self, store: Store, length: int, before: int) -> None:
        self.store, self.length, self.before = store, length, before
        self.around = np.arange(-before, length - before, dtype=INT)

    def rows(self, anchors: Index) -> tuple[Rows, Ends]:
        """The step at each place [B * T], and the places of final observations. At those, the
        episode's last step is repeated."""
        store = self.store
        nearby = (anchors[:, None] + self.around).ravel()
        rows = Rows(store, nearby, store.marks.take(nearby, None, None, "clip"))
        if self.before or not marks.all_stored(rows.marks):
            nearby = store.rows_after(anchors, self.around).ravel()
            rows = Rows(store, nearby, store.marks.take(nearby, None, None, "clip"))
        if rows.plain:
            return rows, ()
        last_steps = marks.has_final_row(rows.marks).nonzero()[0]
        if self.before or len(last_steps) > _FEW_ENDS:
            index, places = self._spread(nearby, rows.marks)
        else:
            index, places = nearby, self._shift(nearby, last_steps.tolist())
        return Rows(store, index), ends_at(store, index, places)

    def _spread(self, nearby: Index, nearby_marks: Array) -> tuple[Index, Index]:
        """Lay every nearby step out as its one or two places, and cut out each window."""
        widths = marks.STREAM_ROWS.take(nearby_marks)
        firsts = widths.cumsum() - widths
        places = (firsts[self.before :: self.length, None] + self.around).ravel()
        steps = np.arange(len(widths)).repeat(widths)[places]
        return nearby[steps], (firsts[steps] != places).nonzero()[0]

    def _shift(self, rows: Index, last_steps: list[int]) -> Index:
        """`_spread` in place, for windows that begin at their anchors and hold few ends."""
        places, stop, shift = [], 0, 0
        for at in last_steps:
            if at >= stop:  # the first end in its window
                stop, shift = at - at % self.length + self.length, 0
            shift += 1
            if at + shift < stop:
                places.append(at + shift)
                rows[at + shift : stop] = rows[at + shift - 1 : stop - 1]
        return np.array(places, INT)

    def flags(self, rows: Rows, ends: Ends) -> tuple[Array, Array, Array]:
        """`is_first`, `is_last` and `is_terminal` [B * T]. As in RLDS, a terminal flag belongs to
        the observation after its step."""
        is_first = np.zeros(len(rows.index), bool)
        if rows.plain:
            is_last, is_terminal = is_first.copy(), is_first.copy()
        else:
            is_last, is_terminal = marks.is_last(rows.marks), marks.after_terminal(rows.marks)
            for at, _ in ends:
                is_last[at], is_terminal[at] = True, _TERMINATED[rows.marks[at]]
            is_first[1:] = is_last[:-1]
        starts = rows.index[:: self.length]
        is_first[:: self.length] = reading.timesteps(self.store, starts) == 0
        if self.before:  # then a window may begin with a final observation
            for at, _ in ends:
                is_first[at] = False
        return is_first, is_last, is_terminal


_TERMINATED = marks.table_of(marks.terminated, bool)
