"""Policies on ridge regression: `A = ridge * I + sum(x x')`, `theta = inv(A) sum(r x)`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from episodic.bandits.contextual import padded_arms
from episodic.bandits.policies import Policy
from episodic.primitives.arrays import Array, Index, has_false
from episodic.primitives.checks import conform, finite, real_number, whole_number
from episodic.primitives.nest import Nest
from episodic.primitives.ragged import Ragged


class _Ridge(Policy):
    """One model for each arm, on contexts [E, dim]; or, with `per_arm`, one model for all arms,
    on the observations of `PerArm`. `alpha` scales the exploration."""

    _progress = Policy._progress | {
        "gram": "_gram",
        "root_of_inverse_gram": "_root",
        "moment": "_moment",
        "theta": "theta",
    }

    def __init__(
        self,
        num_arms: int,
        dim: int,
        num_envs: int = 1,
        seed: Any = None,
        shared: bool = False,
        *,
        alpha: float = 1.0,
        ridge: float = 1.0,
        per_arm: bool = False,
    ) -> None:
        super().__init__(num_arms, num_envs, seed, shared)
        self.dim, self.per_arm = whole_number("dim", dim), per_arm
        self.alpha, ridge = real_number("alpha", alpha), real_number("ridge", ridge, least=1e-12)
        models = (self._num_learners, 1 if per_arm else num_arms)
        self._gram = np.tile(np.eye(dim) * ridge, (*models, 1, 1))
        self._root = np.tile(np.eye(dim) / ridge**0.5, (*models, 1, 1))  # inv(A) = root' root
        self._moment, self.theta = np.zeros((2, *models, dim))

    def _argument(self, name: str) -> Any:
        return 1.0 if name == "ridge" else super()._argument(name)  # the Gram matrix includes it

    def _exploration(self, spread: Array) -> Array:
        """[E, arms], from `root @ x` [E, arms, dim], whose length is the standard deviation."""
        raise NotImplementedError

    def _features(self, obs: Nest) -> tuple[Array, Array | None]:
        """[E, 1 or arms, dim], and which arms exist."""
        if self.per_arm != isinstance(obs, Ragged | Mapping):
            raise ValueError(
                "features for each arm need per_arm=True, and one context needs it False"
            )
        mask = None
        shape: tuple[int, ...] = (self.num_envs, self.dim)
        if self.per_arm:
            shape = (self.num_envs, self.num_arms, self.dim)
            padded = padded_arms(obs, self.num_arms) if isinstance(obs, Ragged) else obs
            obs, mask = padded["features"], padded["mask"]
        features = finite("obs", conform("obs", obs, self.theta.dtype, shape))
        return features.reshape(self.num_envs, -1, self.dim), mask

    def scores(self, obs: Nest) -> Array:
        features, mask = self._features(obs)
        means = np.einsum("...d,...d", features, self.theta)
        if self.per_arm:
            spread = features @ self._root[:, 0].swapaxes(1, 2)
        else:  # all the arms' matrices as one, for one product in each environment
            stacked = self._root.reshape(self._num_learners, -1, self.dim).swapaxes(1, 2)
            rows = features.reshape(self._num_learners, -1, self.dim)
            spread = (rows @ stacked).reshape(self.num_envs, self.num_arms, self.dim)
        scores: Array = means + self.alpha * self._exploration(spread)
        return scores if mask is None else np.where(mask, scores, -np.inf)

    def _learn(self, obs: Nest, action: Index, reward: Array) -> None:
        features, mask = self._features(obs)
        envs = np.arange(self.num_envs)
        if mask is not None and has_false(mask[envs, action]):
            raise ValueError("action holds an arm that its context lacks")
        x = features[envs, action if self.per_arm else 0]
        model = self._learners * self.theta.shape[1] + (0 if self.per_arm else action)
        order = model.argsort(kind="stable")
        touched, firsts = np.unique(model[order], return_index=True)
        x, at = x[order], np.divmod(touched, self.theta.shape[1])
        self._gram[at] += np.add.reduceat(x[:, :, None] * x[:, None, :], firsts)
        self._moment[at] += np.add.reduceat(x * reward[order, None], firsts)
        root = self._root[at] = np.linalg.inv(np.linalg.cholesky(self._gram[at]))
        self.theta[at] = (root.swapaxes(1, 2) @ (root @ self._moment[at][:, :, None]))[:, :, 0]


class LinUCB(_Ridge):
    """`x' theta + alpha * sqrt(x' inv(A) x)` (Li et al., 2010)."""

    def _exploration(self, spread: Array) -> Array:
        widths: Array = np.sqrt(np.einsum("...d,...d", spread, spread))
        return widths


class LinearThompson(_Ridge):
    """`x' w`, with w drawn from N(theta, alpha ** 2 * inv(A)) (Agrawal and Goyal, 2013)."""

    def _exploration(self, spread: Array) -> Array:
        noise = self.rng.standard_normal((self.num_envs, self.theta.shape[1], self.dim))
        offsets: Array = np.einsum("...d,...d", spread, noise)
        return offsets
