"""Bandits whose best arm depends on a context."""

from __future__ import annotations

from typing import Any

import numpy as np

from episodic.bandits.base import KnownMeans, checked_table
from episodic.primitives.arrays import Array, constant
from episodic.primitives.checks import as_array, as_integers, real_number, whole_number, with_shape
from episodic.primitives.nest import Nest
from episodic.primitives.ragged import Ragged

_ONE = constant(1, np.float32)


def _features(rng: np.random.Generator, count: int, dim: int) -> Array:
    features = rng.random((count, dim), np.float32)
    features += features
    features -= _ONE
    return features


def _random_weights(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Rows of about unit length."""
    weights: Array = rng.standard_normal(shape) / shape[-1] ** 0.5
    return weights


class Linear(KnownMeans):
    """Arm `a` pays `weights[a] @ context` plus noise. Contexts are uniform in [-1, 1] ** dim.

    `weights` [arms, dim] is random by default, and the same for every environment.
    """

    def __init__(
        self,
        num_arms: int,
        dim: int,
        num_envs: int = 1,
        seed: Any = None,
        *,
        noise: float = 0.1,
        weights: Any = None,
    ) -> None:
        super().__init__(num_arms, noise, num_envs, seed)
        self.dim = whole_number("dim", dim)
        if weights is None:
            weights = _random_weights(self.rng, (num_arms, dim))
        self.weights = with_shape(
            "weights", checked_table("weights", weights, (2,)), (num_arms, dim)
        )

    def _draw(self) -> tuple[Array, Array]:
        contexts = _features(self.rng, self.num_envs, self.dim)
        by_arm = self.weights.dot(contexts.astype(np.float64).T)  # so each arm is contiguous
        return contexts, by_arm.T


class DriftingLinear(Linear):
    """A linear bandit whose weights wander, and keep their scale. A reset brings them back.

    After each step, `weights = sqrt(1 - drift ** 2) * weights + drift * random weights`.
    """

    _progress = Linear._progress | {"current_weights": "weights"}

    def __init__(
        self,
        num_arms: int,
        dim: int,
        num_envs: int = 1,
        seed: Any = None,
        *,
        drift: float = 0.01,
        noise: float = 0.1,
        weights: Any = None,
    ) -> None:
        super().__init__(num_arms, dim, num_envs, seed, noise=noise, weights=weights)
        self.drift, self._initial = real_number("drift", drift, most=1), self.weights

    def _argument(self, name: str) -> Any:
        return self._initial if name == "weights" else super()._argument(name)

    def _draw(self) -> tuple[Array, Array]:
        if self.time == 0:
            self.weights = self._initial
        else:
            push = self.drift * _random_weights(self.rng, self.weights.shape)
            self.weights = (1 - self.drift**2) ** 0.5 * self.weights + push
        return super()._draw()


class Wheel(KnownMeans):
    """The wheel bandit (Riquelme et al., 2018), which is harder to explore as `delta` nears 1.

    Contexts are uniform in the unit disc. Arm 0 pays `safe` and arms 1 to 4 pay `low`, except
    that beyond the radius `delta`, the arm of the quadrant (++, +-, -+, --) pays `high`.
    """

    def __init__(
        self,
        delta: float = 0.5,
        num_envs: int = 1,
        seed: Any = None,
        *,
        safe: float = 1.2,
        low: float = 1.0,
        high: float = 50.0,
        noise: float = 0.01,
    ) -> None:
        super().__init__(5, noise, num_envs, seed)
        self.delta = real_number("delta", delta, most=1)
        safe, low, high = checked_table("safe, low and high", [safe, low, high], (1,))
        self._payouts = np.full((5, 5), low)  # by region: the hub, then the quadrants
        np.fill_diagonal(self._payouts, high)
        self._payouts[:, 0] = safe

    def _argument(self, name: str) -> Any:
        payouts = dict(zip(("safe", "high", "low"), self._payouts[1].tolist()))
        return payouts[name] if name in payouts else super()._argument(name)

    def _draw(self) -> tuple[Array, Array]:
        area, turn = self.rng.random((2, self.num_envs), np.float32)
        radius, angle = np.sqrt(area), turn * np.float32(2 * np.pi)
        x, y = radius * np.cos(angle), radius * np.sin(angle)
        region = (1 + 2 * (x < 0) + (y < 0)) * (radius > self.delta)
        return np.stack([x, y], 1), self._payouts.take(region, 0)


class Classification(KnownMeans):
    """A data set as a bandit: the context is a random example, and its label's arm pays 1."""

    def __init__(self, features: Any, labels: Any, num_envs: int = 1, seed: Any = None) -> None:
        self.features = as_array("features", features)
        self.labels = with_shape("labels", as_integers("labels", labels), self.features.shape[:1])
        if self.labels.ndim == 0 or not len(self.labels) or self.labels.min() < 0:
            raise ValueError("labels must be at least one integer, counting the classes from 0")
        super().__init__(int(self.labels.max()) + 1, 0.0, num_envs, seed)

    def _draw(self) -> tuple[Array, Array]:
        rows = self.rng.integers(len(self.labels), size=self.num_envs)
        means = np.zeros((self.num_envs, self.num_arms))
        means[self._envs, self.labels[rows]] = 1
        return self.features.take(rows, 0), means


class PerArm(KnownMeans):
    """Each context offers from `min_arms` to `max_arms` arms, and each pays `weights @ features`.

    The observation is a Ragged of features, with a row [arms, dim] for each environment. With
    `padded`, as a `Buffer` needs, it is {"features": [E, max_arms, dim], "mask": [E, max_arms]}.
    """

    _progress = KnownMeans._progress | {"weights": "weights"}

    def __init__(
        self,
        max_arms: int,
        dim: int,
        num_envs: int = 1,
        seed: Any = None,
        *,
        min_arms: int = 1,
        noise: float = 0.1,
        padded: bool = False,
    ) -> None:
        self.min_arms, self.dim = whole_number("min_arms", min_arms), whole_number("dim", dim)
        super().__init__(whole_number("max_arms", max_arms, least=min_arms), noise, num_envs, seed)
        self.weights, self.padded = _random_weights(self.rng, (dim,)), padded

    def _argument(self, name: str) -> Any:
        return self.num_arms if name == "max_arms" else super()._argument(name)

    def _draw(self) -> tuple[Nest, Array]:
        counts = self.rng.integers(self.min_arms, self.num_arms + 1, self.num_envs)
        arms = Ragged.from_lengths(_features(self.rng, counts.sum(), self.dim), counts)
        means = np.full((self.num_envs, self.num_arms), -np.inf)
        means[np.arange(self.num_arms) < counts[:, None]] = arms.values.dot(self.weights)
        return padded_arms(arms, self.num_arms) if self.padded else arms, means


def padded_arms(arms: Ragged, width: int | None = None) -> dict[str, Array]:
    return dict(zip(("features", "mask"), arms.pad(length=width)))
