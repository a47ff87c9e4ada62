"""Reference policies that ignore the context, and what all policies share."""

from __future__ import annotations

import abc
from typing import Any

import numpy as np

from episodic.bandits.base import checked_arms
from episodic.bandits.saving import Resumable
from episodic.primitives.arrays import DOUBLE, INT, Array, Index
from episodic.primitives.checks import conform, finite, real_number, whole_number
from episodic.primitives.nest import Nest


class Policy(Resumable, abc.ABC):
    """Pulls the arm with the highest score in each of `num_envs` environments.

    Each environment has a learner of its own, so a batch is so many independent runs. With
    `shared`, one learner serves them all, and learns from the whole batch at each step.
    """

    def __init__(
        self, num_arms: int, num_envs: int = 1, seed: Any = None, shared: bool = False
    ) -> None:
        self.num_arms = whole_number("num_arms", num_arms)
        self.num_envs = whole_number("num_envs", num_envs)
        self.rng = np.random.default_rng(seed)
        self._num_learners = 1 if shared else num_envs
        self._learners = np.zeros(num_envs, INT) if shared else np.arange(num_envs)

    def _argument(self, name: str) -> Any:
        return self._num_learners == 1 if name == "shared" else super()._argument(name)

    @abc.abstractmethod
    def scores(self, obs: Nest) -> Array:
        """The score [E, arms] of each arm in each environment."""

    @abc.abstractmethod
    def _learn(self, obs: Nest, action: Index, reward: Array) -> None: ...

    def act(self, obs: Nest) -> Index:
        action: Index = self.scores(obs).argmax(1)
        return action

    def update(self, obs: Nest, action: Any, reward: Any) -> None:
        action = checked_arms(action, self.num_envs, self.num_arms)
        reward = conform("reward", reward, DOUBLE, (self.num_envs,))
        self._learn(obs, action, finite("reward", reward))


class _Counting(Policy):
    _progress = Policy._progress | {"pulls": "pulls", "reward_sums": "sums"}

    def __init__(
        self, num_arms: int, num_envs: int = 1, seed: Any = None, shared: bool = False
    ) -> None:
        super().__init__(num_arms, num_envs, seed, shared)
        self.pulls, self.sums = np.zeros((2, self._num_learners, num_arms))

    def _learn(self, obs: Nest, action: Index, reward: Array) -> None:
        places = self._learners * self.num_arms + action
        np.add.at(self.pulls.ravel(), places, 1.0)
        np.add.at(self.sums.ravel(), places, reward)

    def _means_plus(self, bonus: Array | float) -> Array:
        """[E, arms]; infinite for an arm that was never pulled."""
        scores = self.sums / np.maximum(self.pulls, 1) + bonus
        return np.where(self.pulls > 0, scores, np.inf)[self._learners]


class EpsilonGreedy(_Counting):
    """A random arm with chance `epsilon`; otherwise an untried arm, or the best so far."""

    def __init__(
        self,
        num_arms: int,
        num_envs: int = 1,
        seed: Any = None,
        shared: bool = False,
        *,
        epsilon: float = 0.1,
    ) -> None:
        super().__init__(num_arms, num_envs, seed, shared)
        self.epsilon = real_number("epsilon", epsilon, most=1)

    def scores(self, obs: Nest = None) -> Array:
        return self._means_plus(0.0)

    def act(self, obs: Nest = None) -> Index:
        explores = self.rng.random(self.num_envs) < self.epsilon
        return np.where(
            explores, self.rng.integers(self.num_arms, size=self.num_envs), super().act(obs)
        )


class UCB1(_Counting):
    """`mean + sqrt(2 ln t / pulls)` (Auer et al., 2002), for rewards from 0 to 1."""

    def scores(self, obs: Nest = None) -> Array:
        steps = np.maximum(self.pulls.sum(1, keepdims=True), 1)
        return self._means_plus(np.sqrt(2 * np.log(steps) / np.maximum(self.pulls, 1)))


class Thompson(_Counting):
    """Bernoulli Thompson sampling: a draw from each arm's Beta(1 + wins, 1 + losses)."""

    def scores(self, obs: Nest = None) -> Array:
        return self.rng.beta(
            1 + self.sums, 1 + self.pulls - self.sums, (self.num_envs, self.num_arms)
        )

    def _learn(self, obs: Nest, action: Index, reward: Array) -> None:
        if reward.min() < 0 or reward.max() > 1:
            raise ValueError("reward must lie from 0 to 1 for Bernoulli Thompson sampling")
        super()._learn(obs, action, reward)
