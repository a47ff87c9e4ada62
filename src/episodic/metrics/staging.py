"""Single steps waiting in a rollout, as summing hundreds of them costs little more than one."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic.primitives.arrays import Array, Index, has_false

REWARD, LENGTH = 0, 1  # the first two signals; a length is the sum of ones
_NUMBERS = (float, int, np.float64, np.float32)


class Staging:
    """The first `count` rows of `signals` [S, T, E], `ends` and `resets` [T, E] are steps."""

    def __init__(self, num_signals: int, lead: tuple[int, ...]) -> None:
        width = math.prod(lead)
        self.room, self.count, self._lead = max(24, min(512, 65536 // width)), 0, lead
        self.signals = np.ones((num_signals, self.room, width))
        self.ends, self.resets = np.zeros((2, self.room, width), bool)
        self._rewards = list(self.signals[REWARD])

    def put_reward(self, reward: Any) -> bool:
        """Put one step's finite floats in the next row. False: they need a closer look."""
        row = self._rewards[self.count]
        if not self._lead:
            row[0] = number = reward if type(reward) in _NUMBERS else math.nan
            return math.isfinite(number)
        if type(reward) is not np.ndarray or reward.shape != self._lead or reward.dtype.kind != "f":
            return False
        row[...] = reward
        return math.isfinite(row.dot(row))

    def just_ended(self, lanes: Index | slice) -> bool:
        return not has_false(self.ends[self.count - 1, lanes])

    @contextlib.contextmanager
    def drained(self) -> Iterator[tuple[Array, Array]]:
        """The signals and the ends. Reset rows are no steps, so they are zero, lengths too."""
        count, self.count = self.count, 0
        flat = self.signals.reshape(len(self.signals), -1)
        resets = self.resets[:count].ravel().nonzero()[0]
        flat[:, resets] = 0
        try:
            yield self.signals[:, :count], self.ends[:count]
        finally:
            flat[LENGTH, resets] = 1
            self.ends[:count] = self.resets[:count] = False
