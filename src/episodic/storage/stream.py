"""A lane's stream: its steps in order, each known final observation being a row of its own.

A step's *place* in the stream is its position plus its episode's `finals_before`.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from episodic.primitives.arrays import INT, Array, Index
from episodic.storage import marks, reading
from episodic.storage.rows import Ends, EqualRuns, Rows, ends_at
from episodic.storage.sliding import Sliding
from episodic.storage.store import Store

Flags: TypeAlias = tuple[Array, Array, Array]  # is_first, is_last and is_terminal, each [B, T]

_FEW_ENDS = 8  # up to which one slice for each beats laying out every row
_BYTE = np.dtype(np.uint8)
_HAS_FINAL_ROW = marks.table_of(marks.has_final_row, bool).tolist()
_TERMINATED = marks.table_of(marks.terminated, bool)


def stream_extent(store: Store, slots: Index, finished_only: bool) -> tuple[Index, Index]:
    """The places `[first, stop)` of the unbroken stream that each episode is in."""
    lanes = store.lanes_of(slots)
    tails, last = store.tails()[lanes], store.frontier(finished_only)[lanes] - 1
    oldest, newest = (store.slots[store.lane_rows(lanes, at)] for at in (tails, last))
    first = tails + store.finals_before[oldest]
    stop = last + store.finals_before[newest] + marks.STREAM_ROWS.take(store.end[newest])
    if (gaps := store.gaps) is None:
        return first, stop
    return gaps.narrowed(lanes, store.extent(slots)[0] + store.finals_before[slots], first, stop)


class StreamWindows:
    """Lays out windows of the stream, of `length` places from `before` places before an anchor.

    The place of a final observation repeats its episode's last step, without that step's flags.
    """

    def __init__(self, store: Store, length: int, before: int) -> None:
        self.store, self.length, self.before = store, length, before
        self.around = np.arange(-before, length - before, dtype=INT)
        self._marks = Sliding(store.marks, length)

    def as_rows(self, anchors: Index) -> tuple[Rows, Ends, Flags]:
        """The step at each place [B, T], the places of final observations, and the flags."""
        store = self.store
        nearby = store.rows_after(anchors, self.around).ravel()
        widths = marks.STREAM_ROWS.take(store.marks.take(nearby, None, None, "clip"))
        # Lay every nearby step out as its one or two places, then cut out each window.
        firsts = widths.cumsum() - widths
        places = firsts[self.before :: self.length, None] + self.around
        steps = np.arange(len(widths)).repeat(widths)[places]
        rows = Rows(store, nearby[steps])
        ends = ends_at(store, rows.index, (firsts[steps] != places).ravel().nonzero()[0])
        return rows, ends, self._flags(rows.index[:, 0], rows.marks, ends)

    def as_runs(self, anchors: Index) -> tuple[EqualRuns, Ends, Flags] | None:
        """The shortcut for windows that begin at their anchors and hold few ends: plain runs, of
        which whatever is read must then go through `make_room`. None if it does not apply."""
        if self.before or len(anchors) > self._marks.most_runs:
            return None
        try:
            run_marks = self._marks.read(anchors)
        except IndexError:  # some pass the last row
            return None
        plain, ends = marks.all_plain(run_marks), []
        if not plain:
            last_steps = marks.ends(run_marks).ravel().nonzero()[0].tolist()
            if len(last_steps) > _FEW_ENDS or not marks.all_stored(run_marks):
                return None
            previous, shift = -1, 0
            for flat in last_steps:
                if not _HAS_FINAL_ROW[run_marks.item(flat)]:
                    continue
                window, at = divmod(flat, self.length)
                previous, shift = window, shift + 1 if window == previous else 1
                if at + shift < self.length:
                    slot = self.store.slots.item(anchors.item(window) + at)
                    ends.append(((window, at + shift), slot))
            self.make_room(run_marks, ends)
        runs = EqualRuns(anchors, anchors, run_marks, plain)
        return runs, ends, self._flags(anchors, run_marks, ends)

    def make_room(self, values: Array, ends: Ends) -> None:
        """Move what follows each end of a run on by one place."""
        if ends and values.size:
            # NumPy would copy overlapping slices twice, in five times as long as a memoryview.
            data, step = values.ravel().view(_BYTE).data, values.strides[1]
            for (window, at), _ in ends:
                first, stop = (window * self.length + at) * step, (window + 1) * self.length * step
                data[first:stop] = data[first - step : stop - step]

    def _flags(self, first_rows: Index, row_marks: Array, ends: Ends) -> Flags:
        """As in RLDS, a terminal flag belongs to the observation after its step."""
        is_last, is_terminal = marks.is_last(row_marks), marks.after_terminal(row_marks)
        is_first = np.empty_like(is_last)
        for at, _ in ends:
            is_last[at], is_terminal[at] = True, _TERMINATED[row_marks[at]]
            row_marks[at] = marks.PLAIN
        is_first.ravel()[1:] = is_last.ravel()[:-1]
        is_first[:, 0] = reading.is_first(self.store, first_rows)
        if self.before:  # then a window may begin with a final observation
            for at, _ in ends:
                is_first[at] = False
        return is_first, is_last, is_terminal
