"""Bandits with nothing to observe. Their context is the constant [1.0]."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np

from episodic.bandits.base import KnownMeans, checked_table
from episodic.primitives.arrays import Array, Index
from episodic.primitives.checks import whole_number


class Gaussian(KnownMeans):
    """Each arm pays its mean plus Gaussian noise. `means` is [arms], or [num_envs, arms]."""

    def __init__(self, means: Any, noise: float = 1.0, num_envs: int = 1, seed: Any = None) -> None:
        self.means = checked_table("means", means, (1, 2))
        super().__init__(self.means.shape[-1], noise, num_envs, seed)
        if self.means.shape[:-1] not in ((), (num_envs,)):
            raise ValueError(f"means has shape {self.means.shape}, but num_envs is {num_envs}")

    def _draw(self) -> tuple[Array, Array]:
        means = np.empty((self.num_envs, self.num_arms), order="F")
        means[...] = self.means
        return np.ones((self.num_envs, 1), np.float32), means


class Bernoulli(Gaussian):
    """Each arm pays 1 with the chance in `means`, else 0."""

    def __init__(self, means: Any, num_envs: int = 1, seed: Any = None) -> None:
        super().__init__(means, 0.0, num_envs, seed)
        if self.means.min() < 0 or self.means.max() > 1:
            raise ValueError("means are chances, so they must lie from 0 to 1")

    def _apply_action(self, action: Index) -> Array:
        return self.rng.random(self.num_envs) < super()._apply_action(action)

    def _pay_one(self, mean: float) -> float:
        return self.rng.random() < mean


class Piecewise(Gaussian):
    """Piecewise stationary: the rows of `means` [phases, arms] take turns, round and round.

    `durations` is the number of steps in every phase, or in each.
    """

    _progress = Gaussian._progress | {"current_means": "means"}

    def __init__(
        self,
        means: Any,
        durations: int | Sequence[int],
        noise: float = 1.0,
        num_envs: int = 1,
        seed: Any = None,
    ) -> None:
        self.phases = checked_table("means", means, (2,))
        listed = (
            [durations] * len(self.phases)
            if np.ndim(durations) == 0
            else list(np.asarray(durations))
        )
        if len(listed) != len(self.phases):
            raise ValueError(f"there are {len(listed)} durations for {len(self.phases)} phases")
        self._changes = np.cumsum([whole_number("a duration", steps) for steps in listed]).tolist()
        super().__init__(self.phases[0], noise, num_envs, seed)

    def _argument(self, name: str) -> Any:
        own = {"means": self.phases, "durations": np.diff([0, *self._changes])}
        return own[name] if name in own else super()._argument(name)

    def _draw(self) -> tuple[Array, Array]:
        self.means = self.phases[bisect.bisect(self._changes, self.time % self._changes[-1])]
        return super()._draw()
