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
from episodic.primitives.checks import as_array, as_integers, real_number
from episodic.primitives.state import Lanes, State
from episodic.primitives.sum_tree import SumTree
from episodic.sampling.eligibility import Eligibility, rows_between
from episodic.sampling.selection import Selection, Uniform
from episodic.sampling.views.base import Settings
from episodic.sources.store import Store

_LARGEST_MASS = 1e290  # so that no sum overflows


@dataclass(frozen=True)
class Prioritized(Settings):
    """Draw anchors in proportion to `(priority + epsilon) ** alpha`, and add "weight" [B].

    New steps get the largest priority seen so far, 1 at first. If all masses are zero, the draw
    is uniform. `fresh_first` hands out each new anchor once, oldest first and with weight 1,
    before any draw by priority.
    """

    alpha: float = 0.6
    beta: float = 0.4
    epsilon: float = 1e-6
    fresh_first: bool = False

    def __post_init__(self) -> None:
        for name in ("alpha", "beta", "epsilon"):
            self._settle(name, real_number)


class Priorities(Selection):
    """The masses of one sampler. They catch up with the buffer when they are next used.

    The tree holds the masses of eligible anchors only. Steps that cannot be served are never
    updated and so keep the largest priority; left in the tree, they would crowd out the others.
    """

    def __init__(self, store: Store, rule: Eligibility, settings: Prioritized) -> None:
        super().__init__(store, rule)
        self.settings = settings
        self._uniform = Uniform(store, rule)
        self._alpha = constant(settings.alpha, np.float64)
        self._epsilon = constant(settings.epsilon, np.float64)
        self._top_priority = 1.0
        self._allocate()

    def _allocate(self) -> None:
        store = self.store
        self._mass = np.zeros(len(store.marks))
        self._eligible = np.zeros(len(store.marks), bool)
        self._tree = SumTree(len(store.marks))
        self._fresh: list[Index] = []  # ids, oldest first
        self._num_fresh = 0
        self._drawn: tuple[int, bytes, Index] = (-1, b"", np.zeros(0, INT))
        self._seen_version, self._seen_clears = -1, -1
        self._seen_heads = np.zeros(store.num_lanes, INT)
        self._seen_frontier = self._seen_heads

    # Following the buffer

    def _catch_up(self) -> None:
        store, rule = self.store, self.rule
        if len(self._mass) != len(store.marks):  # a buffer has no rows before its first start
            self._allocate()
        if not len(store.start):
            return
        heads, frontier = store.heads.copy(), store.frontier(rule.finished_only)
        new = rows_between(store, self._seen_heads, heads) if store.live else slice(None)
        self._mass[new] = self._mass_of(self._top_priority)
        self._eligible[new] = False
        if store.clears != self._seen_clears:
            self._review_all()
        elif rule.finished_only:
            self._review(rows_between(store, self._seen_frontier - rule.ahead, frontier))
            self._review(rows_between(store, self._seen_heads, heads + (2 + rule.behind)))
        else:
            # Anchors appear just behind the head, and in a ring they vanish just ahead of it.
            self._review(rows_between(store, self._seen_heads - rule.ahead, heads + (2 + rule.behind)))
        self._seen_version, self._seen_clears = store.version, store.clears
        self._seen_heads, self._seen_frontier = heads, frontier

    def _review(self, rows: Index) -> None:
        eligible = self.rule.refusals(self.store, rows)
        if eligible is None:
            eligible = np.ones(len(rows), bool)
        if self.settings.fresh_first:
            self._queue(rows[eligible & ~self._eligible[rows]])
        self._eligible[rows] = eligible
        self._publish(rows)

    def _review_all(self) -> None:
        rows = self.rule.rows(self.store)
        if self.settings.fresh_first:
            self._queue(rows[~self._eligible[rows]])
        self._eligible[:] = False
        self._eligible[rows] = True
        self._publish_all()

    def _publish(self, rows: Index) -> None:
        self._tree.leaves[rows] = self._mass[rows] * self._eligible[rows]
        self._tree.touch(rows)

    def _publish_all(self) -> None:
        np.multiply(self._mass, self._eligible, out=self._tree.leaves[: len(self._mass)])
        self._tree.touch()

    def _mass_of(self, priority: float) -> float:
        try:
            return math.pow(priority + self.settings.epsilon, self.settings.alpha)
        except OverflowError:
            return math.inf

    # Steps that were never handed out

    def _queue(self, rows: Index) -> None:
        self._fresh.append(np.sort(self.store.ids_of(rows)))
        self._num_fresh += len(rows) + 16
        if self._num_fresh > 2 * len(self._mass) + 64:  # nobody is sampling, so drop the evicted
            ids = np.concatenate(self._fresh)
            self._fresh = [ids[self._servable(ids)[1]]]
            self._num_fresh = len(self._fresh[0])

    def _servable(self, ids: Index) -> tuple[Index, Array]:
        rows, stored = self.store.find(ids)
        return rows, stored & self._eligible[rows]

    def _take_fresh(self, size: int) -> Index:
        taken, reach = np.zeros(0, INT), size
        while self._fresh and len(taken) < size:
            ids = self._fresh[0]
            rows, servable = self._servable(ids[:reach])
            kept = servable.nonzero()[0][: size - len(taken)]
            taken = np.concatenate([taken, rows[kept]])
            rest = ids[kept[-1] + 1 if len(taken) == size else reach :]
            self._fresh[:1] = [rest] if len(rest) else []
            self._num_fresh -= len(ids) - len(rest)
            reach *= 2
        if not self._fresh:
            self._num_fresh = 0
        return taken

    # What the sampler calls

    def draw_weighted(self, rng: np.random.Generator, shape: tuple[int, ...], beta: float | None) -> tuple[Index, Array]:
        """The rows and the importance weights, both flat, of batches of this shape."""
        beta = self.settings.beta if beta is None else real_number("beta", beta)
        if self._seen_version != self.store.version:
            self._catch_up()
        size = math.prod(shape)
        fresh = self._take_fresh(size) if self._fresh else None
        wanted = size if fresh is None else size - len(fresh)
        if wanted and self._tree.total() > 0:
            rows, mass = self._tree.draw(rng, wanted)
        else:
            rows, mass = self._uniform.draw(rng, wanted), np.ones(wanted)
        if fresh is not None:
            rows, mass = np.concatenate([fresh, rows]), np.append(np.full(len(fresh), np.inf), mass)
        weights = _importance(mass, shape, beta, size - wanted)
        self._drawn = (self.store.version, self.store.ids_of(rows).tobytes(), rows.copy())
        return rows, weights

    def update(self, step_ids: Any, priorities: Any) -> int:
        ids = as_integers("ids", step_ids)
        values = _checked_priorities(priorities, ids.shape)
        version, drawn_ids, rows = self._drawn
        if version != self.store.version or ids.tobytes() != drawn_ids:  # not the latest batch
            rows, stored = self.store.find(ids.ravel())
            if has_false(stored):
                rows, values = rows[stored], values[stored]
        if not len(rows):
            return 0
        top = largest(values)
        if self._mass_of(top) > _LARGEST_MASS:
            raise ValueError(f"the priority {top:g} is too large: its power alpha must stay below {_LARGEST_MASS:g}")
        if self._seen_version != self.store.version:
            self._catch_up()
        mass = (values + self._epsilon) ** self._alpha
        if self.settings.alpha == self.settings.epsilon == 0:
            mass *= values > 0  # 0 ** 0 is 1, but a zero priority is never drawn
        self._mass[rows] = mass
        if self._mass[rows].tobytes() != mass.tobytes():  # duplicates with different priorities
            np.maximum.at(self._mass, rows, mass)
        self._publish(rows)
        self._top_priority = max(self._top_priority, top)
        return len(rows)

    # Saving

    def state(self) -> State:
        if self._seen_version != self.store.version:
            self._catch_up()
        lanes, used = self.store.num_lanes, largest(self.store.heads) + 2
        return {
            "mass": Lanes.of(self._mass, lanes, used),
            "eligible": Lanes.of(self._eligible, lanes, used),
            "top_priority": self._top_priority,
            "fresh": np.concatenate([np.zeros(0, INT), *self._fresh]),
            "seen": [self._seen_version, self._seen_clears, self._seen_heads, self._seen_frontier],
        }

    def restore(self, state: State) -> None:
        self._mass, self._eligible = state["mass"], state["eligible"]
        self._top_priority, self._num_fresh = state["top_priority"], len(state["fresh"])
        self._fresh = [state["fresh"]] if self._num_fresh else []
        self._seen_version, self._seen_clears, self._seen_heads, self._seen_frontier = state["seen"]
        self._publish_all()


def _checked_priorities(priorities: Any, shape: tuple[int, ...]) -> Array:
    if hasattr(priorities, "detach"):  # PyTorch, perhaps in bfloat16, which NumPy lacks
        priorities = priorities.detach().double()
    values = as_array("priorities", priorities)
    if values.shape != shape and values.shape != (*shape, 1):
        raise ValueError(f"priorities has shape {values.shape}, but ids has {shape}; give one for each id")
    if values.dtype.kind not in "biuf" and not np.can_cast(values.dtype, np.float64):
        raise ValueError(f"priorities must be real numbers, not {values.dtype}")
    values = values.astype(np.float64, copy=False).ravel()
    if len(values) and not (smallest(values) >= 0 and largest(values) < math.inf):
        bad = values[~(np.isfinite(values) & (values >= 0))][0]
        raise ValueError(f"priorities holds {bad}; they must be finite and not negative, such as abs(td_error)")
    return values


def _importance(mass: Array, shape: tuple[int, ...], beta: float, fresh: int) -> Array:
    """Weights from masses, batch by batch. The first `fresh` have infinite mass, and weight 1."""
    if len(shape) == 1:
        least = constant(smallest(mass), np.float64)
    else:
        least = mass.reshape(-1, shape[-1]).min(1).repeat(shape[-1])
    if fresh:
        ratios = np.divide(least, mass, out=np.ones(len(mass)), where=mass < np.inf)
    else:
        ratios = least / mass
    weights: Array = (ratios ** constant(beta, np.float64)).astype(np.float32)
    return weights
