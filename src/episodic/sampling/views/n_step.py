"""Multi-step returns (Sutton and Barto, 2018, section 7.1), with stored discounts d:

reward   = sum over j < m of  gamma**j * d[0] * ... * d[j - 1] * r[j]
discount = gamma**m * d[0] * ... * d[m - 1],  or 0 if the last of the m steps terminated
"""

from __future__ import annotations

from typing import Any

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, along_rows, constant
from episodic.sampling.views.base import FlatBatch, Pick
from episodic.storage import marks
from episodic.storage.marks import LOST, PLAIN, UNSTORED
from episodic.storage.store import Store

_PLAIN = constant(PLAIN, np.uint8)


class NStep:
    def __init__(
        self, store: Store, n: int, gamma: float, rewards: list[Pick], reads_next: bool
    ) -> None:
        self.store, self.n = store, n
        self.steps = np.arange(n)[:, None]
        self.powers = gamma ** np.arange(n + 1.0)
        self.rewards = [(pick.key, store.columns[pick.path]) for pick in rewards]
        self.unusable = constant(LOST if reads_next else UNSTORED, np.uint8)
        self.discounts = store.columns.get(("discount",))
        if self.discounts is not None:
            if self.discounts.size != len(self.discounts):
                raise ValueError(
                    "discount must be one number for each step, not shape "
                    f"{self.discounts.shape[1:]}"
                )
            self.discounts = self.discounts.ravel()
        self.bootstrap = self.powers[1:].astype(np.float32)  # gamma**m, by m - 1

    def __call__(self, anchors: Index, batch: FlatBatch) -> Index:
        """Put `reward` and `discount` into the batch, and return the row of each last step."""
        store = self.store
        rows = anchors + self.steps  # [n, B]
        row_marks = store.marks.take(rows, None, None, "clip")
        counted = None
        if marks.all_plain(row_marks):
            last: Index = rows[-1]
            discount = self.bootstrap[-1:].repeat(len(anchors))
        else:
            wrapped = UNSTORED in row_marks.tobytes()  # perhaps the ring's end, and not its head
            if wrapped:
                slots, positions = store.place(anchors)
                rows = store.rows_at(slots, positions + self.steps)
                row_marks = store.marks[rows]
            counted = self._counted(row_marks)
            further = np.add.reduce(counted[1:].astype(INT))
            last = rows[further, np.arange(len(anchors))] if wrapped else anchors + further
            discount = self.bootstrap[further]
            discount[marks.terminated(store.marks[last])] = 0

        weights: Any = None
        if self.discounts is not None:
            stored = self._gathered(self.discounts, rows, counted, 1).cumprod(0, np.float64)
            discount = (discount * stored[-1]).astype(np.float32)
            weights = np.concatenate([np.ones_like(stored[:1]), stored[:-1]])
        for key, column in self.rewards:
            rewards = self._gathered(column, rows, counted, 0)
            if weights is not None:
                rewards = rewards * along_rows(weights, rewards.ndim)
            total = self.powers[:-1].dot(rewards.reshape(self.n, rewards.size // self.n))
            batch[key] = total.reshape(rewards.shape[1:]).astype(
                column.dtype if column.dtype.kind in "fc" else np.float32
            )
        batch["discount"] = discount
        return last

    def _counted(self, row_marks: Array) -> Array:
        """Which of the steps [n, B] belong to their anchor's return."""
        counted = row_marks < self.unusable
        counted[1:] &= row_marks[:-1] == _PLAIN
        if self.n > 8:
            return np.logical_and.accumulate(counted)
        for step in range(2, self.n):  # for a small n, faster than accumulating down the columns
            counted[step] &= counted[step - 1]
        return counted

    @staticmethod
    def _gathered(column: Array, rows: Index, counted: Array | None, neutral: int) -> Array:
        values = column.take(rows, 0, None, "clip")
        if counted is not None:
            values[~counted] = neutral
        return values
