"""Holding single steps back, since summing hundreds at once costs little more than one."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from episodic.primitives.arrays import Array

MOST_ROWS = 2048
_NUMBERS = (float, int, np.float64, np.float32)


class Staging:
    """The first `len(ends)` rows of `signals` [S, T, N] are steps.

    A step is written to the next row, and then committed by appending its ends [N] as bytes.
    """

    __slots__ = ("_lead", "_rewards", "ends", "signals")

    def __init__(self, signals: Array, lead: tuple[int, ...], rewards: Any) -> None:
        self.signals, self._lead, self._rewards = signals, lead, rewards
        self.ends: list[bytes] = []

    @classmethod
    def allocate(cls, num_signals: int, lead: tuple[int, ...], takes_plain_steps: bool) -> Staging:
        """A plain step is one number as the reward of each environment, and no extra signal."""
        num_envs = math.prod(lead)
        num_rows = min(MOST_ROWS, max(24, 262144 // num_envs))  # two megabytes for each signal
        signals = np.zeros((num_signals, num_rows, num_envs))
        rewards = signals[0, : num_rows if takes_plain_steps else 0]
        # A list of rows, or a memoryview of numbers, is much faster to index than an array.
        return cls(signals, lead, list(rewards) if lead else rewards.ravel().data)

    def emptied(self) -> Staging:
        """Another with no steps, on the same memory."""
        return Staging(self.signals, self._lead, self._rewards)

    @property
    def is_full(self) -> bool:
        return len(self.ends) == int(self.signals.shape[1])

    def put_reward(self, reward: Any) -> bool:
        """Write a plain step's finite floats to the next row. False: it needs a closer look."""
        try:
            if not self._lead:
                number = reward if type(reward) in _NUMBERS else math.nan
                self._rewards[len(self.ends)] = number
                return math.isfinite(number)
            row = self._rewards[len(self.ends)]
        except IndexError:  # it is full, or takes no plain steps
            return False
        if type(reward) is not np.ndarray or reward.shape != self._lead or reward.dtype.kind != "f":
            return False
        row[...] = reward
        return math.isfinite(row.dot(row))

    def rollout(self, start: int, stop: int) -> tuple[Array, Array]:
        """The signals [S, T, N] and the ends [T, N] of these rows."""
        ends = np.frombuffer(b"".join(self.ends[start:stop]), bool)
        return self.signals[:, start:stop], ends.reshape(stop - start, -1)
