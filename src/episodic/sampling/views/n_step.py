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
from episodic.storage import marks, reading
from episodic.storage.rows import Rows
from episodic.storage.store import Store

MapReward: TypeAlias = "Callable[[Array], Array] | None"

_FEW_STEPS = 32  # up to which n steps are read without asking how many there are
_PIECE = 1 << 18  # the most rows that are read at a time for longer returns


class NStep:
    """Gives the sums of `rewards`, `discount`, and the last step of each return."""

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

    def __call__(self, anchors: Index, map_reward: MapReward) -> tuple[FlatBatch, Rows]:
        if self.n <= _FEW_STEPS:
            return self._sum(anchors, self._horizon, map_reward)
        # Memory follows the steps that there are, and not `n`.
        slots, positions = self.store.place(anchors)
        most = (self.store.extent(slots)[1] - positions).max(initial=1)
        horizon = _Horizon(min(self.n, int(most)), self.gamma)
        count = max(_PIECE // len(horizon.steps), 1)
        sums, lasts = [], []
        for at in range(0, len(anchors) or 1, count):
            piece, last = self._sum(anchors[at : at + count], horizon, map_reward)
            sums.append(piece)
            lasts.append(last.index.copy())  # as a view, it would keep all the piece's rows
        batch = {key: np.concatenate([piece[key] for piece in sums]) for key in sums[0]}
        return batch, Rows(self.store, np.concatenate(lasts))

    def _sum(
        self, anchors: Index, horizon: _Horizon, map_reward: MapReward
    ) -> tuple[FlatBatch, Rows]:
        store, n = self.store, len(horizon.steps)
        rows, row_marks, counted = reading.steps_ahead(
            store, anchors, horizon.steps, self.reads_next
        )
        if counted is None:
            last = Rows(store, rows[-1], row_marks[-1])
            discount = horizon.bootstrap[-1:].repeat(len(anchors))
        else:
            further = np.add.reduce(counted[1:].astype(INT))
            last = Rows(store, rows[further, np.arange(len(anchors))])
            discount = horizon.bootstrap[further]
            discount[marks.terminated(last.marks)] = 0

        weights: Any = None
        if self.discounts is not None:
            stored = _gathered(self.discounts, rows, counted, 1).cumprod(0, np.float64)
            discount = (discount * stored[-1]).astype(np.float32)
            weights = np.concatenate([np.ones_like(stored[:1]), stored[:-1]])
        batch: FlatBatch = {"discount": discount}
        for key, column in self.rewards:
            rewards = _gathered(column, rows, counted, 0)
            if map_reward is not None:
                rewards = np.array(map_reward(rewards))
                if counted is not None:
                    rewards[~counted] = 0
            if weights is not None:
                rewards = rewards * along_rows(weights, rewards.ndim)
            total = horizon.powers.dot(rewards.reshape(n, rewards.size // n))
            batch[key] = total.reshape(rewards.shape[1:]).astype(
                column.dtype if column.dtype.kind in "fc" else np.float32
            )
        return batch, last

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


def _gathered(column: Array, rows: Index, counted: Array | None, neutral: int) -> Array:
    values = column.take(rows, 0, None, "clip")
    if counted is not None:
        values[~counted] = neutral
    return values
