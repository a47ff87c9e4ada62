"""Which steps a view can serve. In every episode they form one interval, with a stride.

The interval is worked out for the episodes that were drawn, so an add leaves nothing to rebuild.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, constant, has_false, ranges
from episodic.storage.marks import LOST, PLAIN, STREAM_ROWS, UNSTORED
from episodic.storage.store import Store

_EVERYTHING = 1 << 40


@dataclass(frozen=True)
class Eligibility:
    behind: int = 0  # the steps before an anchor that must be stored
    padded: bool = False  # whether they may lie before the episode's start
    ahead: int = 0  # the steps after an anchor that must be stored
    overhang: int = 0  # how many of them may lie past a finished episode's end
    stride: int = 1
    reads_next: bool = False  # an episode with a lost final observation ends one step sooner
    finished_only: bool = False
    whole: bool = False  # only the first step, so only episodes that are stored from their start
    crosses: bool = False  # `behind` and `ahead` count rows of the lane's stream instead

    @functools.cached_property
    def _trim(self) -> Index:
        """The steps at an episode's end that are no anchors: by its end mark, or one for all."""
        ahead = 0 if self.crosses else self.ahead
        trim = np.full(UNSTORED, max(ahead - self.overhang, 0))
        trim[PLAIN] = _EVERYTHING if self.finished_only else ahead
        trim[LOST] += self.reads_next
        return constant(trim[0]) if (trim == trim[0]).all() else trim

    def span(self, store: Store, slots: Index) -> tuple[Index, Index]:
        """The position of each episode's first anchor, and its number of anchors (maybe <= 0)."""
        first, stop = store.extent(slots)
        trim = self._trim
        stop -= trim.take(store.end[slots]) if trim.ndim else trim
        if self.whole:
            return first, ((first == store.start[slots]) & (first < stop)).astype(INT)
        if self.crosses:
            low, high = self._stream_bounds(store, slots)
            first, stop = np.maximum(first, low), np.minimum(stop, high)
        elif self.behind:
            first += self.behind * (first != store.start[slots]) if self.padded else self.behind
        if self.stride == 1:
            stop -= first
            return first, stop
        origin = store.start[slots] + (0 if self.padded or self.crosses else self.behind)
        first += (origin - first) % self.stride
        return first, (stop - first + (self.stride - 1)) // self.stride

    def _stream_bounds(self, store: Store, slots: Index) -> tuple[Index, Index]:
        """The positions whose windows fit in the stream, in which final observations are rows."""
        lanes, tails = np.arange(store.num_lanes), store.tails()
        frontier = store.frontier(self.finished_only)
        last = frontier - 1
        oldest, newest = (store.slots[store.lane_rows(lanes, at)] for at in (tails, last))
        begin = tails + store.finals_before.take(oldest)
        end = last + store.finals_before.take(newest) + STREAM_ROWS.take(store.end.take(newest))
        lanes, shift = store.lanes_of(slots), store.finals_before[slots]
        return begin[lanes] + self.behind - shift, end[lanes] - self.ahead - shift

    @functools.cached_property
    def by_marks(self) -> bool:
        """Whether an anchor's own mark nearly always decides, so that no episode is looked up."""
        further = self.ahead or self.finished_only or self.whole or self.crosses
        return not further and self.stride == 1 and (self.padded or not self.behind)

    def eligible_mask(self, store: Store, rows: Index) -> Array | None:
        """None if every row is an eligible anchor, else the mask of those that are."""
        row_marks = store.marks[rows]
        if self.by_marks and not (self.behind and self._near_eviction(store, rows)):
            found = row_marks.tobytes()
            if UNSTORED in found or (self.reads_next and LOST in found):
                return row_marks < (LOST if self.reads_next else UNSTORED)
            return None
        slots, positions = store.place(rows)
        first, count = self.span(store, slots)
        steps = positions - first
        eligible: Array = (steps >= 0) & (steps < count * self.stride) & (row_marks != UNSTORED)
        if self.stride > 1:
            eligible &= steps % self.stride == 0
        return eligible if has_false(eligible) else None

    def _near_eviction(self, store: Store, rows: Index) -> bool:
        if not store.live:
            return False
        return UNSTORED in store.marks.take(rows - self._steps_back, mode="wrap").tobytes()

    @functools.cached_property
    def _steps_back(self) -> Index:
        return np.arange(1, self.behind + 1)[:, None]

    def table(self, store: Store, slots: Index | None = None) -> tuple[Index, Index, Index]:
        """The slots (among `slots`, if given) that hold an anchor, and their spans."""
        slots = np.arange(len(store.start)) if slots is None else slots
        if not len(slots):
            return slots, slots, slots
        first, count = self.span(store, slots)
        some = (count > 0).nonzero()[0]
        return slots[some], first[some], count[some]

    def rows(self, store: Store) -> Index:
        """The row of every anchor."""
        slots, first, count = self.table(store)
        if self.stride == 1:
            positions = ranges(first, count)
        else:
            positions = first.repeat(count) + ranges(np.zeros_like(first), count) * self.stride
        return store.rows_at(slots.repeat(count), positions)

    def why_nothing(self, store: Store) -> str:
        first, stop = store.extent(np.arange(len(store.start)))
        lengths = stop - first
        longest = int(lengths.max(initial=0))
        if longest == 0:
            return "the source holds no steps"
        finished = (store.end != PLAIN) & (lengths > 0)
        if self.finished_only and not finished.any():
            return "no episode has finished yet, and this sampler reads only finished ones"
        if self.whole and not (finished & (first == store.start)).any():
            return "no finished episode is stored from its start; raise the capacity"
        length = self.behind + 1 + self.ahead
        if self.crosses:
            return f"no environment's stream holds a window of {length} rows yet; shorten it"
        if length == 1:
            return "no step has a known next_obs; pass fields= without it"
        if self.finished_only:
            longest = int(lengths[finished].max())
        fix = "add more steps" if self.padded else 'pass pad="zero"'
        lost = self.reads_next and LOST in store.end.tobytes()
        return (
            f"no {'finished ' * self.finished_only}episode holds a window of {length} steps (the "
            f"longest has {longest}{', less one if its final observation is unknown' * lost}); "
            f"shorten it or {fix}"
        )
