"""Proportional prioritized replay (Schaul et al., 2016).

P(i) = mass[i] / sum(mass),   mass = (priority + epsilon) ** alpha
weight[i] = (N * P(i)) ** -beta, over the largest in its batch
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, constant, has_false, largest, smallest
from episodic.primitives.checks import as_array, as_integers, conform, real_number
from episodic.primitives.state import Lanes, State
from episodic.primitives.sum_tree import HEAVIEST, LIGHTEST, WEIGHT, SumTree
from episodic.sampling.eligibility import Eligibility
from episodic.sampling.fresh import FreshQueue
from episodic.sampling.selection import Uniform
from episodic.sampling.views.base import Settings
from episodic.storage.store import Store

_DOUBLE = np.dtype(np.float64)


@dataclass(frozen=True)
class Prioritized(Settings):
    """Draw anchors in proportion to `(priority + epsilon) ** alpha`, and add "weight" [B].

    New steps get the largest priority seen so far, 1 at first. If all masses are zero, the draw
    is uniform. `fresh_first` hands out each new anchor once, oldest first and with weight 1,
    before any draw by priority. A mass above 1e30 is refused, and one below 1e-30 counts as that.
    """

    alpha: float = 0.6
    beta: float = 0.4
    epsilon: float = 1e-6
    fresh_first: bool = False

    def __post_init__(self) -> None:
        for name in ("alpha", "beta", "epsilon"):
            self._settle(name, real_number)
        if self.alpha * math.log1p(self.epsilon) > math.log(HEAVIEST):
            raise ValueError(f"(1 + epsilon) ** alpha must not pass {HEAVIEST:g}")


class Priorities:
    """The masses of one sampler. They catch up with the buffer when they are next used.

    The tree holds the masses of eligible anchors, and the others are parked outside it. Steps
    that cannot be served are never updated and so keep the largest priority; in the tree, they
    would soon crowd out the rest.
    """

    def __init__(self, store: Store, rule: Eligibility, settings: Prioritized) -> None:
        self.store, self.rule, self.settings = store, rule, settings
        self._uniform = Uniform(store, rule)
        self._alpha = constant(settings.alpha, _DOUBLE)
        self._epsilon = constant(settings.epsilon, _DOUBLE)
        self._may_be_tiny = self._mass_of(0) <= LIGHTEST or settings.epsilon == 0
        self._raise_top(1.0)
        self._allocate()

    def _allocate(self) -> None:
        size = len(self.store.marks)
        self._tree = SumTree(size)
        self._parked, self._eligible = np.zeros(size, WEIGHT), np.zeros(size, bool)
        self._fresh = FreshQueue(size)
        self._drawn: tuple[int, bytes, Index] = (-1, b"", np.zeros(0, INT))
        self._seen_version = self._seen_clears = -1
        self._seen_heads = self._seen_frontier = np.zeros(self.store.num_lanes, INT)

    def _mass_of(self, priority: float) -> float:
        try:
            return max(math.pow(priority + self.settings.epsilon, self.settings.alpha), LIGHTEST)
        except OverflowError:
            return math.inf

    def _raise_top(self, priority: float) -> None:
        self._top_priority, self._top_mass = priority, self._mass_of(priority)

    # Following the buffer

    def _catch_up(self) -> None:
        store, rule = self.store, self.rule
        if len(self._parked) != len(store.marks):  # a buffer has no rows before its first start
            self._allocate()
        if not len(store.start):
            return
        heads, frontier = store.heads.copy(), store.frontier(rule.finished_only)
        new = store.rows_between(self._seen_heads, heads)
        self._parked[new], self._tree.leaves[new] = self._top_mass, 0
        self._eligible[new] = False
        # Anchors appear just behind the frontier. In a ring, they vanish just ahead of the head.
        if store.clears != self._seen_clears:
            self._review_all()
        elif rule.finished_only:
            self._review(store.rows_between(self._seen_frontier, frontier, rule.ahead))
            self._review(store.rows_between(self._seen_heads, heads, 0, 2 + rule.behind))
        else:
            self._review(store.rows_between(self._seen_heads, heads, rule.ahead, 2 + rule.behind))
        self._seen_version, self._seen_clears = store.version, store.clears
        self._seen_heads, self._seen_frontier = heads, frontier

    def _review(self, rows: Index) -> None:
        eligible = self.rule.refusals(self.store, rows)
        self._sort_out(rows, np.ones(len(rows), bool) if eligible is None else eligible)
        self._tree.touch(rows)

    def _review_all(self) -> None:
        eligible = np.zeros(len(self._parked), bool)
        eligible[self.rule.rows(self.store)] = True
        rows = np.flatnonzero(eligible != self._eligible)
        self._sort_out(rows, eligible[rows])
        self._tree.touch()

    def _sort_out(self, rows: Index, eligible: Array) -> None:
        """Move masses into the tree or out of it."""
        arrivals = rows[eligible & ~self._eligible[rows]] if self.settings.fresh_first else None
        self._eligible[rows] = eligible
        mass = self._parked[rows] + self._tree.leaves[rows]
        self._tree.leaves[rows] = in_tree = mass * eligible
        self._parked[rows] = mass - in_tree
        if arrivals is not None:
            self._fresh.push(np.sort(self.store.ids_of(arrivals)), self._servable)

    def _servable(self, ids: Index) -> tuple[Index, Array]:
        rows, stored = self.store.find(ids)
        return rows, stored & self._eligible[rows]

    # What the sampler calls

    def draw(
        self, rng: np.random.Generator, shape: tuple[int, ...], beta: float | None
    ) -> tuple[Index, Array]:
        """The rows and the importance weights, both flat, of batches of this shape."""
        beta = self.settings.beta if beta is None else real_number("beta", beta)
        if self._seen_version != self.store.version:
            self._catch_up()
        size = math.prod(shape)
        fresh = self._fresh.take(size, self._servable) if self._fresh.runs else None
        wanted = size if fresh is None else size - len(fresh)
        rows, mass = self._tree.draw(rng, wanted, self._top_mass)
        if len(rows) < wanted:
            rows, mass = self._uniform.draw(rng, wanted), np.ones(wanted, WEIGHT)
        if fresh is not None:
            rows = np.concatenate([fresh, rows])
            mass = np.concatenate([np.full(len(fresh), np.inf, WEIGHT), mass])
        return rows, _importance(mass, shape, beta, wanted < size)

    def remember(self, rows: Index, ids: Index) -> None:
        """The next update is nearly always for this batch, whose rows then need no search."""
        self._drawn = (self.store.version, ids.tobytes(), rows.copy())

    def update(self, step_ids: Any, priorities: Any) -> int:
        ids = as_integers("ids", step_ids)
        values, top = _checked_priorities(priorities, ids.shape)
        if top > self._top_priority and self._mass_of(top) > HEAVIEST:
            raise ValueError(
                f"the priority {top:g} is too large: its power alpha must not pass {HEAVIEST:g}"
            )
        version, drawn_ids, rows = self._drawn
        just_drawn = version == self.store.version and ids.tobytes() == drawn_ids
        if not just_drawn:
            rows, stored = self.store.find(ids.ravel())
            if has_false(stored):
                rows, values = rows[stored], values[stored]
                top = float(values.max(initial=0))
            if self._seen_version != self.store.version:
                self._catch_up()

        shifted = values + self._epsilon
        exact = shifted**self._alpha
        if self._may_be_tiny:
            exact = np.maximum(exact, LIGHTEST) * (shifted > 0)
        mass = exact.astype(WEIGHT)
        if not just_drawn:  # then some may not be eligible
            parked = mass * ~self._eligible[rows]
            _set_largest(self._parked, rows, parked)
            mass -= parked
        _set_largest(self._tree.leaves, rows, mass)
        self._tree.touch(rows)
        if top > self._top_priority:
            self._raise_top(top)
        return len(rows)

    # Saving

    def state(self) -> State:
        if self._seen_version != self.store.version:
            self._catch_up()
        lanes, used = self.store.num_lanes, largest(self.store.heads) + 2
        return {
            "mass": Lanes.of(self._tree.leaves[: len(self._parked)], lanes, used),
            "parked": Lanes.of(self._parked, lanes, used),
            "eligible": Lanes.of(self._eligible, lanes, used),
            "top_priority": self._top_priority,
            "fresh": self._fresh.ids(),
            "seen": [self._seen_version, self._seen_clears, self._seen_heads, self._seen_frontier],
        }

    def restore(self, state: State) -> None:
        self._parked, self._eligible = state["parked"], state["eligible"]
        self._tree.leaves[: len(self._parked)] = state["mass"]
        self._tree.touch()
        self._raise_top(state["top_priority"])
        if len(state["fresh"]):
            self._fresh.runs.append(state["fresh"])
        self._seen_version, self._seen_clears, self._seen_heads, self._seen_frontier = state["seen"]


def _set_largest(array: Array, rows: Index, values: Array) -> None:
    """`array[rows] = values`, where the largest value wins a row that is listed twice."""
    array[rows] = values
    if array[rows].tobytes() != values.tobytes():
        np.maximum.at(array, rows, values)


def _checked_priorities(priorities: Any, shape: tuple[int, ...]) -> tuple[Array, float]:
    """Flat float64 priorities, and the largest."""
    if hasattr(priorities, "detach"):  # PyTorch, perhaps in bfloat16, which NumPy lacks
        priorities = priorities.detach().double()
    values = as_array("priorities", priorities)
    if values.shape != shape and values.shape != (*shape, 1):
        raise ValueError(
            f"priorities has shape {values.shape}, but ids has {shape}; give one for each id"
        )
    if values.dtype is not _DOUBLE:
        values = conform("priorities", values, _DOUBLE, values.shape)
    values = values.ravel()
    top = largest(values) if len(values) else 0.0
    if not top < math.inf or (len(values) and smallest(values) < 0):
        bad = values[~(np.isfinite(values) & (values >= 0))][0]
        raise ValueError(
            f"priorities holds {bad}; they must be finite and not negative, such as abs(td_error)"
        )
    return values, top


def _importance(mass: Array, shape: tuple[int, ...], beta: float, some_fresh: bool) -> Array:
    """Weights from masses, batch by batch. A fresh step has infinite mass here, and weight 1."""
    if len(shape) == 1:
        least = mass[mass.argmin(), ...]
    else:
        least = mass.reshape(-1, shape[-1]).min(1).repeat(shape[-1])
    if some_fresh:
        ratios: Array = np.divide(least, mass, out=np.ones_like(mass), where=mass < np.inf)
    else:
        ratios = least / mass
    ratios **= beta
    return ratios
