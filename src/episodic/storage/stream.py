"""A lane's stream: its steps in order, each known final observation being a row of its own.

A step's *place* in the stream is its position plus its episode's `finals_before`.
"""

from __future__ import annotations

import numpy as np

from episodic.primitives.arrays import INT, Array, Index
from episodic.storage import marks, reading
from episodic.storage.rows import Ends, Rows, ends_at
from episodic.storage.store import Store

_FEW_ENDS = 12  # up to which one slice for each beats laying out every row
_NO_ENDS: Ends = ()
_TERMINATED = marks.table_of(marks.terminated, bool)


def stream_extent(store: Store, slots: Index, finished_only: bool) -> tuple[Index, Index]:
    """The places `[first, stop)` of the unbroken stream that each episode is in."""
    lanes, tails = np.arange(store.num_lanes), store.tails()
    last = store.frontier(finished_only) - 1
    oldest, newest = (store.slots[store.lane_rows(lanes, at)] for at in (tails, last))
    first = tails + store.finals_before[oldest]
    stop = last + store.finals_before[newest] + marks.STREAM_ROWS.take(store.end[newest])
    lanes, gaps = store.lanes_of(slots), store.gaps
    if gaps is None:
        return first[lanes], stop[lanes]
    places = store.extent(slots)[0] + store.finals_before[slots]
    return gaps.narrowed(lanes, places, first[lanes], stop[lanes])


class StreamWindows:
    """Lays out windows of the stream, of `length` places from `before` places before an anchor."""

    def __init__(self, store: Store, length: int, before: int) -> None:
        self.store, self.length, self.before = store, length, before
        self.around = np.arange(-before, length - before, dtype=INT)

    def lay_out(self, anchors: Index) -> tuple[Rows, Ends, tuple[Array, Array, Array]]:
        """The step at each place [B, T], the places of final observations, and the flags
        `is_first`, `is_last` and `is_terminal`.

        The place of a final observation repeats its episode's last step, without its flags.
        """
        store = self.store
        index = anchors[:, None] + self.around
        row_marks = store.marks.take(index, None, None, "clip")
        if not marks.all_stored(row_marks):  # some go round a ring's end
            index = store.rows_after(anchors, self.around)
            row_marks = store.marks[index]
        rows, ends = Rows(store, index, row_marks), _NO_ENDS
        if not rows.plain:
            last_steps = marks.has_final_row(row_marks).ravel().nonzero()[0]
            if self.before or len(last_steps) > _FEW_ENDS:
                index, ends = self._spread(index, row_marks)
            else:
                ends = self._shift(index, last_steps.tolist())
            rows = Rows(store, index)
        return rows, ends, self._flags(rows, ends)

    def _spread(self, nearby: Index, nearby_marks: Array) -> tuple[Index, Ends]:
        """Lay every nearby step out as its one or two places, and cut out each window."""
        widths = marks.STREAM_ROWS.take(nearby_marks.ravel())
        firsts = widths.cumsum() - widths
        places = firsts[self.before :: self.length, None] + self.around
        steps = np.arange(len(widths)).repeat(widths)[places]
        index, is_final = nearby.ravel()[steps], firsts[steps] != places
        return index, ends_at(self.store, index, is_final.ravel().nonzero()[0])

    def _shift(self, index: Index, last_steps: list[int]) -> Ends:
        """`_spread` in place, for windows that begin at their anchors and hold few ends."""
        ends, previous, shift = [], -1, 0
        for flat in last_steps:
            window, at = divmod(flat, self.length)
            previous, shift = window, shift + 1 if window == previous else 1
            at += shift
            if at < self.length:
                rows = index[window]
                rows[at:] = rows[at - 1 : -1]
                ends.append(((window, at), self.store.slots.item(rows.item(at))))
        return ends

    def _flags(self, rows: Rows, ends: Ends) -> tuple[Array, Array, Array]:
        """As in RLDS, a terminal flag belongs to the observation after its step."""
        row_marks = rows.marks
        is_last, is_terminal = marks.is_last(row_marks), marks.after_terminal(row_marks)
        is_first = np.empty_like(is_last)
        for at, _ in ends:
            is_last[at], is_terminal[at] = True, _TERMINATED[row_marks[at]]
            row_marks[at] = marks.PLAIN
        is_first.ravel()[1:] = is_last.ravel()[:-1]
        is_first[:, 0] = reading.is_first(self.store, rows.index[:, 0])
        if self.before:  # then a window may begin with a final observation
            for at, _ in ends:
                is_first[at] = False
        return is_first, is_last, is_terminal
