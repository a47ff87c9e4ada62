"""Drawing eligible anchors: by length, uniformly, by episode, or by weights.

A selection proposes anchors cheaply and keeps the eligible ones. When few survive, the rest are
drawn from an exact table of the episodes. Both follow the same distribution, and which is used
depends only on the data and the generator. So does every draw: a buffer that was saved and loaded
has its episodes in other slots, and must give the same batches.
"""

from __future__ import annotations

import dataclasses
from math import isqrt
from typing import Any

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, smallest
from episodic.primitives.checks import as_weights
from episodic.sampling.eligibility import Eligibility
from episodic.storage import marks
from episodic.storage.gaps import Gaps
from episodic.storage.store import Store


class Selection:
    """A subclass gives the weight of each episode, and may propose anchors in the same way."""

    def __init__(self, store: Store, rule: Eligibility) -> None:
        self.store, self.rule = store, rule
        self._rarely_refused_below = 0  # nearly all smaller batches have no row that is refused
        self._version = -1
        self._frontier = store.heads.copy()
        self._table: tuple[Index, Index, Index] | None = None
        self._sums: Array | None = None
        self._last_eligible_slot = np.zeros(0, INT)
        self._all_spans: tuple[Index, Index] | None = None

    def use_rule(self, rule: Eligibility) -> None:
        """Take the rule that holds for a buffer, now that it has its rows and its fields."""
        store, self.rule = self.store, rule
        if rule.by_marks:
            # Even a full buffer has rows that hold no step, and steps too near a lane's ends.
            refused = len(store.marks) - store.capacity + sum(rule.reach) * store.num_lanes
            self._rarely_refused_below = len(store.marks) // (16 * refused)

    def _spans(self, slots: Index) -> tuple[Index, Index]:
        """`Eligibility.span`. A dataset's spans never change, so they are worked out once."""
        if self.store.live:
            return self.rule.span(self.store, slots)
        if self._all_spans is None:
            self._all_spans = self.rule.span(self.store, self.store.slots_in_order())
        return self._all_spans[0][slots], self._all_spans[1][slots]

    def weights(self, slots: Index, count: Index) -> Array:
        """The weights of episodes that hold `count` anchors."""
        raise NotImplementedError

    def propose(self, rng: np.random.Generator, size: int) -> Index:
        """About `size` candidates' rows, without those that are not eligible."""
        return self._from_table(rng, size)

    def draw(self, rng: np.random.Generator, size: int) -> Index:
        """The rows of `size` anchors. The store must have its fields."""
        # A few spare candidates cost less than a second round, unless that is very unlikely.
        tried = size if size < self._rarely_refused_below else size + 2 + 2 * isqrt(size)
        rows = self.propose(rng, tried)
        if len(rows) >= size:
            return rows if len(rows) == size else rows[:size]
        # A dataset's table is built once. A buffer's is renewed after an add, so it waits longer.
        worth_trying = min(64 * size, len(self.store) // 16) if self.store.live else 0
        budget = max(4 * size, worth_trying) + 256
        parts, kept = [rows], len(rows)
        while kept < size:
            more = int((size - kept) * (tried + 1) / (kept + 1) * 1.25) + 8
            tried += more
            exact = tried > budget
            parts.append(self._from_table(rng, size - kept) if exact else self.propose(rng, more))
            kept += len(parts[-1])
        return np.concatenate(parts)[:size]

    def total_mass(self) -> float:
        """The sum of all episodes' weights."""
        sums = self._running_sums()
        return float(sums[-1]) if len(sums) else 0.0

    def masses(self, rows: Index) -> Array:
        """Each anchor's part of its episode's weight. Over `total_mass`, that is its chance."""
        slots = self.store.slots_and_positions(rows)[0]
        count = self._spans(slots)[1]
        masses: Array = self.weights(slots, count) / count
        return masses

    def epoch_rows(self) -> Index:
        """The anchors that it can draw."""
        return self.rule.rows(self.store)

    def uniform_over(self, rule: Eligibility) -> Selection:
        """A uniform selection by another rule, from the episodes that this one may draw."""
        return Uniform(self.store, rule)

    def can_draw(self) -> bool:
        # One episode that held an anchor last time nearly always still does.
        if len(self.rule.table(self.store, self._last_eligible_slot)[0]):
            return True
        self._last_eligible_slot = self._eligible_episodes()[0][-1:]
        return len(self._last_eligible_slot) > 0

    def find(self, ids: Any) -> tuple[Index, Array]:
        """The flat rows of ids, and which of them are eligible anchors."""
        rows, stored = self.store.find(ids)
        if rows.ndim != 1:
            rows, stored = rows.ravel(), stored.ravel()
        eligible = self.rule.eligible_mask(self.store, rows) if len(self.store.start) else None
        return rows, stored if eligible is None else stored & eligible

    def nothing_to_draw(self) -> ValueError:
        return ValueError(self.rule.why_nothing(self.store))

    def _eligible_episodes(self) -> tuple[Index, Index, Index]:
        """The table: their slots in order of id, their first anchors, and their counts."""
        store = self.store
        if self._table is None or self._version != store.version:
            frontier = store.frontier(self.rule.finished_only)
            candidates, ahead = None, self.rule.reach[1] + 1
            new = (frontier - self._frontier).sum() + ahead * store.num_lanes
            if self._table is not None and new + len(self._table[0]) < len(store.start) // 4:
                # Only episodes near the newest steps can have gained an anchor.
                rows = store.rows_between(self._frontier, frontier, ahead)
                candidates = np.union1d(self._table[0], store.slots[rows])
                candidates = candidates[store.episode_ids(candidates).argsort()]
            self._sums = None
            self._table = self.rule.table(store, candidates)
            self._frontier = frontier
            self._version = store.version
        return self._table

    def _running_sums(self) -> Array:
        """The cumulative weights of the eligible episodes."""
        slots, _, count = self._eligible_episodes()
        if self._sums is None:
            self._sums = self.weights(slots, count).cumsum(dtype=np.float64)
        return self._sums

    def _from_table(self, rng: np.random.Generator, size: int) -> Index:
        """The rows of exactly `size` anchors, by a search among all eligible episodes."""
        sums = self._running_sums()
        if not len(sums) or not sums[-1]:
            raise self.nothing_to_draw()
        uniform = rng.random(2 * size)
        chosen = sums.searchsorted(uniform[:size] * sums[-1], "right")
        slots, first, count = self._eligible_episodes()
        return self._anchors(slots[chosen], first[chosen], count[chosen], uniform[size:])

    def _anchors(self, slots: Index, first: Index, count: Index, uniform: Array) -> Index:
        """One anchor, uniformly, from each episode that has any."""
        if smallest(count) <= 0:
            some = (count > 0).nonzero()[0]
            slots, first, count, uniform = slots[some], first[some], count[some], uniform[some]
        steps = (uniform * count).astype(INT)
        if self.rule.stride > 1:
            steps *= self.rule.stride
        steps += first
        return self.store.rows_at(slots, steps)


class ByLength(Selection):
    """An episode in proportion to its stored steps, and then one of its anchors."""

    def weights(self, slots: Index, count: Index) -> Array:
        first, stop = self.store.extent(slots)
        return stop - first

    def propose(self, rng: np.random.Generator, size: int) -> Index:
        # The episode of a random step is an episode drawn by length, with no search.
        store, uniform = self.store, rng.random(2 * size)
        rows = store.random_rows(uniform[:size])
        if size < 4 * self._rarely_refused_below and self.rule.eligible_mask(store, rows) is None:
            return rows  # given their episodes, they are already uniform among the anchors
        slots = store.slots[rows].astype(INT)
        first, count = self._spans(slots)
        if store.live and not marks.all_stored(store.marks[rows]):
            count *= marks.stored(store.marks[rows])
        return self._anchors(slots, first, count, uniform[size:])


class Uniform(Selection):
    """Every eligible anchor is as likely as any other."""

    def __init__(self, store: Store, rule: Eligibility) -> None:
        super().__init__(store, rule)
        self._all_rows_are_eligible = (
            not store.live and 0 < len(store) == rule.table(store)[2].sum()
        )

    def draw(self, rng: np.random.Generator, size: int) -> Index:
        if self._all_rows_are_eligible:
            return self.store.random_rows(rng.random(size))
        return Selection.draw(self, rng, size)

    def weights(self, slots: Index, count: Index) -> Array:
        return count

    def propose(self, rng: np.random.Generator, size: int) -> Index:
        if not self.rule.by_marks:
            size += size // 8
        rows = self.store.random_rows(rng.random(size))
        eligible = self.rule.eligible_mask(self.store, rows)
        return rows if eligible is None else rows[eligible]


class ByEpisode(Selection):
    """Every episode that has an anchor is as likely, and then each of its anchors."""

    def weights(self, slots: Index, count: Index) -> Array:
        return np.ones(len(slots))

    def propose(self, rng: np.random.Generator, size: int) -> Index:
        if self.store.live:
            size += size // 8  # some of a buffer's episodes are evicted before older ones
        uniform = rng.random(2 * size)
        slots = self.store.random_slots(uniform[:size])
        return self._anchors(slots, *self._spans(slots), uniform[size:])


class ByWeights(Selection):
    """One weight for each episode of a dataset. Episodes of weight 0 are left out of everything."""

    def __init__(self, store: Store, rule: Eligibility, weights: Any) -> None:
        super().__init__(store, rule)
        if store.live:
            raise ValueError(
                "a Buffer's episodes come and go, so by= takes no weights; use Prioritized"
            )
        self._weights = as_weights("by (one weight for each episode)", weights, len(store.start))
        changes = np.flatnonzero(np.diff(self._weights > 0)) + 1
        if rule.crosses and len(changes):
            places = store.extent(changes)[0] + store.finals_before[changes]
            self.rule = dataclasses.replace(rule, breaks=Gaps(store.lanes_of(changes), places))

    def weights(self, slots: Index, count: Index) -> Array:
        return self._weights[slots]

    def epoch_rows(self) -> Index:
        return self.rule.rows(self.store, np.flatnonzero(self._weights))

    def uniform_over(self, rule: Eligibility) -> Selection:
        if self._weights.all():
            return super().uniform_over(rule)
        slots, _, count = rule.table(self.store, np.flatnonzero(self._weights))
        if not len(slots):  # then the sampler has no anchor either
            return self
        return ByWeights(self.store, rule, np.bincount(slots, count, len(self._weights)))

    def can_draw(self) -> bool:
        return bool(self._weights[self._eligible_episodes()[0]].any())

    def nothing_to_draw(self) -> ValueError:
        if len(self._eligible_episodes()[0]):
            return ValueError("every episode that this view can serve has weight 0")
        return super().nothing_to_draw()


def selection_for(by: Any, store: Store, rule: Eligibility) -> Selection:
    if not isinstance(by, str):
        return ByWeights(store, rule, by)
    # With one anchor in each episode, uniform and by episode are the same.
    kinds = {
        "length": ByLength,
        "uniform": ByEpisode if rule.whole else Uniform,
        "episode": ByEpisode,
    }
    if by not in kinds:
        raise ValueError(f"by must be one of {list(kinds)}, weights or Prioritized(), not {by!r}")
    return kinds[by](store, rule)
