"""Which steps a view can serve. In every episode they form one interval, with a stride.

The interval is worked out for the episodes that were drawn, so an add leaves nothing to rebuild.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, constant, has_false, ranges
from episodic.storage import marks, reading
from episodic.storage.gaps import Gaps
from episodic.storage.store import Store
from episodic.storage.stream import stream_extent

_EVERYTHING = 1 << 48  # more steps than any episode has


@dataclass(frozen=True)
class Eligibility:
    """The rule that says which steps are anchors that a view can serve."""

    behind: int = 0  # the steps before an anchor that must be stored
    padded: bool = False  # whether they may lie before the episode's start
    ahead: int = 0  # the steps after an anchor that must be stored
    overhang: int = 0  # how many of them may lie past a finished episode's end
    stride: int = 1
    reads_next: bool = False  # an episode with a lost final observation ends one step sooner
    needs_later_obs: bool = False  # a known observation must come after the anchor
    finished_only: bool = False
    whole: bool = False  # only the first step, so only episodes that are stored from their start
    crosses: bool = False  # `behind`, `ahead` and `stride` count places in the stream instead
    breaks: Gaps | None = None  # where its windows may not go on, besides the store's own gaps
    also: tuple[Eligibility, ...] = ()  # the rules of the views that are listed after this one

    def span(self, store: Store, slots: Index) -> tuple[Index, Index]:
        """The position of each episode's first anchor, and its number of anchors (maybe <= 0)."""
        first, stop = self._interval(store, slots)
        for other in self.also:
            other_first, other_stop = other._interval(store, slots)
            first, stop = np.maximum(first, other_first), np.minimum(stop, other_stop)
        if self.stride == 1:
            stop -= first
            return first, stop
        if self.crosses:
            origin = -store.finals_before[slots]
        else:
            origin = store.start[slots] + (0 if self.padded else self.behind)
        first += (origin - first) % self.stride
        return first, (stop - first + (self.stride - 1)) // self.stride

    def _interval(self, store: Store, slots: Index) -> tuple[Index, Index]:
        """The positions `[first, stop)` that this rule allows, apart from its stride."""
        first, stop = store.extent(slots)
        trim = self._trim
        stop -= trim.take(store.end[slots]) if trim.ndim else trim
        if self.whole:
            stop = np.minimum(stop, store.start[slots] + 1)
        elif self.crosses:
            low, high = stream_extent(store, slots, self.finished_only)
            shift = store.finals_before[slots]
            if self.breaks is not None:
                low, high = self.breaks.narrowed(store.lanes_of(slots), first + shift, low, high)
            first = np.maximum(first, low + self.behind - shift)
            stop = np.minimum(stop, high - self.ahead - shift)
        elif self.behind:
            first += self.behind * (first != store.start[slots]) if self.padded else self.behind
        if self.needs_later_obs and has_false(store.known[slots]):
            stop = np.minimum(stop, store.stop[slots] - ~store.known[slots])
        return first, stop

    @functools.cached_property
    def _trim(self) -> Index:
        """How many of an episode's last steps are not anchors. It is a table by the episode's end
        mark, or one number if that makes no difference."""
        ahead = 0 if self.crosses else self.ahead

        def by_end(end: Array) -> Array:
            trim = np.full(len(end), max(ahead - self.overhang, 0), INT)
            trim[~marks.has_next_obs(end)] += self.reads_next
            trim[marks.is_open(end)] = _EVERYTHING if self.finished_only else ahead
            return trim

        table = marks.table_of(by_end, INT)
        return constant(table[0]) if (table == table[0]).all() else table

    @functools.cached_property
    def reach(self) -> tuple[int, int]:
        """The most steps before and after an anchor that decide whether it is eligible."""
        rules = (self, *self.also)
        return max(rule.behind for rule in rules), max(rule.ahead for rule in rules)

    @functools.cached_property
    def by_marks(self) -> bool:
        """Whether the marks around an anchor nearly always decide, with no episode looked up."""
        if self.finished_only or self.also or self.breaks or self.stride > 1:
            return False
        return self.crosses or (not self.ahead and (self.padded or not self.behind))

    def eligible_mask(self, store: Store, rows: Index) -> Array | None:
        """The mask of the rows that are eligible anchors, or None if all are."""
        row_marks = store.marks[rows]
        if self.by_marks and (not (self.behind or self.ahead) or self._far_from_gaps(store, rows)):
            if self.reads_next:
                return None if marks.all_have_next_obs(row_marks) else marks.has_next_obs(row_marks)
            return None if marks.all_stored(row_marks) else marks.stored(row_marks)
        slots, positions = store.slots_and_positions(rows)
        first, count = self.span(store, slots)
        steps = positions - first
        stop = count if self.stride == 1 else count * self.stride
        eligible: Array = (steps >= 0) & (steps < stop) & marks.stored(row_marks)
        if self.stride > 1:
            eligible &= steps % self.stride == 0
        return eligible if has_false(eligible) else None

    def _far_from_gaps(self, store: Store, rows: Index) -> bool:
        if not store.live and not self.crosses:  # padding covers the starts of whole episodes
            return store.gaps is None
        return reading.all_stored_around(store, rows, self.behind, self.ahead)

    def table(self, store: Store, slots: Index | None = None) -> tuple[Index, Index, Index]:
        """The slots (among `slots`, if given) that hold an anchor, and their spans."""
        slots = store.slots_in_order() if slots is None else slots
        if not len(slots):
            return slots, slots, slots
        first, count = self.span(store, slots)
        some = (count > 0).nonzero()[0]
        return slots[some], first[some], count[some]

    def rows(self, store: Store, slots: Index | None = None) -> Index:
        """The row of every anchor, in all episodes or in `slots`."""
        slots, first, count = self.table(store, slots)
        if self.stride == 1:
            positions = ranges(first, count)
        else:
            positions = first.repeat(count) + ranges(np.zeros_like(first), count) * self.stride
        return store.rows_at(slots.repeat(count), positions)

    def why_nothing(self, store: Store) -> str:
        """The message for a store that has no eligible anchor: the cause, and the fix."""
        first, stop = store.extent(np.arange(len(store.start), dtype=INT))
        lengths = stop - first
        longest = int(lengths.max(initial=0))
        if longest == 0:
            return "the source holds no steps"
        finished = ~marks.is_open(store.end) & (lengths > 0)
        if self.finished_only and not finished.any():
            return "no episode has finished yet, and this sampler reads only finished ones"
        if self.whole and not (finished & (first == store.start)).any():
            return "no finished episode is stored from its start; raise the capacity"
        length = sum(self.reach) + 1
        if self.crosses:
            return f"no environment's stream holds a window of {length} rows yet; shorten it"
        if length == 1 and self.stride > 1:
            return f"no stored step falls on the stride of {self.stride}; lower it"
        if length == 1 and self.needs_later_obs:
            return "no step is followed by a known observation, which a future goal needs"
        if length == 1:
            return "no step has a known next_obs; pass fields= without it"
        if self.finished_only:
            longest = int(lengths[finished].max())
        rules = [rule for rule in (self, *self.also) if rule.behind or rule.ahead]
        fix = "add more steps" if all(rule.padded for rule in rules) else 'pass pad="zero"'
        lost = self.reads_next and not marks.has_next_obs(store.end).all()
        episode = "finished episode" if self.finished_only else "episode"
        less = ", less one if its final observation is unknown" if lost else ""
        return (
            f"no {episode} holds a window of {length} steps (the longest has {longest}{less}); "
            f"shorten it or {fix}"
        )
