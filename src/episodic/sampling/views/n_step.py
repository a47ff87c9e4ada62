"""Multi-step returns (Sutton and Barto, 2018, section 7.1), with stored discounts d:

reward   = sum over j < m of  gamma**j * d[0] * ... * d[j - 1] * r[j]
discount = gamma**m * d[0] * ... * d[m - 1],  or 0 if the last of the m steps terminated
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, along_rows
from episodic.sampling.views.base import FlatBatch, Leaf
from episodic.storage import marks
from episodic.storage.rows import Rows, steps_ahead
from episodic.storage.store import Store

MapReward: TypeAlias = "Callable[[Array], Array] | None"

_FEW_STEPS = 32  # up to which n steps are read without asking how many there are
_PIECE = 1 << 18  # the most rows that are read at a time for longer returns


class NStep:
    """Sums the leaves `rewards`. With `reads_next`, a return stops before a step that has none."""

    def __init__(
        self, store: Store, n: int, gamma: float, rewards: list[Leaf], reads_next: bool
    ) -> None:
        self.store, self.n, self.gamma, self.reads_next = store, n, gamma, reads_next
        self.rewards = [(key, store.columns[column.path or ()]) for key, column, _ in rewards]
        self.discounts = store.columns.get(("discount",))
        if self.discounts is not None:
            if self.discounts.size != len(self.discounts):
                raise ValueError(
                    "discount must be one number for each step, not shape "
                    f"{self.discounts.shape[1:]}"
                )
            self.discounts = self.discounts.ravel()
        self._horizon = _Horizon(min(n, _FEW_STEPS), gamma)
        self._by_mark = marks.table_of(lambda mark: gamma * ~marks.terminated(mark), np.float32)

    def add_to(self, batch: FlatBatch, anchors: Index, map_reward: MapReward) -> Rows:
        """Put the sums and `discount` into the batch, and return the last step of each return."""
        if self.n <= _FEW_STEPS:
            return self._sum(batch, anchors, self._horizon, map_reward)
        # Memory follows the steps that there are, and not `n`.
        slots, positions = self.store.slots_and_positions(anchors)
        most = (self.store.extent(slots)[1] - positions).max(initial=1)
        horizon = _Horizon(min(self.n, int(most)), self.gamma)
        count = max(_PIECE // len(horizon.steps), 1)
        pieces: list[FlatBatch] = []
        last = np.empty_like(anchors)
        for at in range(0, len(anchors) or 1, count):
            part = slice(at, at + count)
            pieces.append({})
            last[part] = self._sum(pieces[-1], anchors[part], horizon, map_reward).index
        batch.update({key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]})
        return Rows(self.store, last)

    def _sum(
        self, batch: FlatBatch, anchors: Index, horizon: _Horizon, map_reward: MapReward
    ) -> Rows:
        n = len(horizon.steps)
        rows, beyond, further, last = steps_ahead(
            self.store, anchors, horizon.steps, self.reads_next
        )
        if beyond is None:
            discount = horizon.full_bootstrap.repeat(len(anchors))
        else:
            discount = horizon.bootstrap[further]
            discount[marks.terminated(last.marks)] = 0

        weights: Any = None
        if self.discounts is not None:
            stored = _gathered(self.discounts, rows, beyond, 1).cumprod(0, np.float64)
            discount = (discount * stored[-1]).astype(np.float32)
            weights = np.concatenate([np.ones_like(stored[:1]), stored[:-1]])
        batch["discount"] = discount
        for key, column in self.rewards:
            rewards = _gathered(column, rows, beyond, 0)
            if map_reward is not None:
                rewards = np.array(map_reward(rewards))
                if beyond is not None:
                    rewards[beyond] = 0
            if weights is not None:
                rewards = rewards * along_rows(weights, rewards.ndim)
            total = horizon.powers.dot(rewards.reshape(n, rewards.size // n))
            batch[key] = total.reshape(rewards.shape[1:]).astype(
                column.dtype if column.dtype.kind in "fc" else np.float32
            )
        return last

    def one_step_discount(self, rows: Rows) -> Array:
        """The `discount` of returns of one step, which their marks decide."""
        discount = self._by_mark.take(rows.marks)
        if self.discounts is None:
            return discount
        return (discount * self.discounts[rows.index].astype(np.float64)).astype(np.float32)


class _Horizon:
    """What returns of up to `n` steps have in common."""

    def __init__(self, n: int, gamma: float) -> None:
        self.steps = np.arange(n, dtype=INT)[:, None]
        powers = gamma ** np.arange(n + 1.0)
        self.powers = powers[:-1]
        self.bootstrap = powers[1:].astype(np.float32)  # gamma**m, by m - 1
        self.full_bootstrap = self.bootstrap[-1:]


def _gathered(column: Array, rows: Index, beyond: Array | None, neutral: int) -> Array:
    values = column.take(rows, 0, None, "clip")
    if beyond is not None:
        values[beyond] = neutral
    return values
