"""What every bandit environment does, whatever its contexts and rewards."""

from __future__ import annotations

import abc
from typing import Any

import numpy as np

from episodic.bandits.saving import Resumable
from episodic.primitives import nest
from episodic.primitives.arrays import DOUBLE, INT, Array, Index, has_true, largest, smallest
from episodic.primitives.checks import (
    FLOAT,
    as_array,
    as_integers,
    conform,
    finite,
    real_number,
    whole_number,
    with_shape,
)
from episodic.primitives.nest import Nest
from episodic.primitives.ragged import Ragged
from episodic.sources.schema import Spec


class BanditEnv(Resumable, abc.ABC):
    """A subclass writes `_observe` and `_apply_action`, and for regret, `expected_rewards`.

    It is a `same_step` vector environment whose episodes are one step long, with unknown final
    observations. `rng` is its own generator, and `time` counts its steps since the last reset.
    Rewards are float32 scalars unless `reward_spec` says otherwise. Without `num_arms`, actions
    are whatever `action_spec` says.

    >>> class Coin(BanditEnv):
    ...     def _observe(self):
    ...         return self.rng.integers(2, size=self.num_envs)
    ...     def _apply_action(self, action):
    ...         return action == self.obs
    >>> env = Coin(num_arms=2, num_envs=3, seed=0)
    >>> env.step(env.obs)[1]
    array([1., 1., 1.], dtype=float32)
    """

    autoreset_mode = "same_step"

    def __init__(
        self,
        num_arms: int | None = None,
        num_envs: int = 1,
        seed: Any = None,
        *,
        name: str | None = None,
        observation_spec: Nest = None,
        action_spec: Any = None,
        reward_spec: Any = None,
    ) -> None:
        if num_arms is None and action_spec is None:
            raise ValueError(
                "a bandit needs num_arms, or an action_spec for actions that are not arms"
            )
        self.num_arms = 0 if num_arms is None else whole_number("num_arms", num_arms)
        self.num_envs = whole_number("num_envs", num_envs)
        self.name = name or type(self).__name__
        self.action_spec = action_spec or Spec((), INT)
        self.reward_spec = reward_spec or Spec((), FLOAT)
        self.rng = np.random.default_rng(seed)
        self.time = 0
        self._observation_spec = observation_spec
        self._envs = np.arange(self.num_envs)
        self._obs: Nest = None

    @abc.abstractmethod
    def _observe(self) -> Nest:
        """A new context for each environment: an array [E, ...], a Ragged, or a nest of them."""

    @abc.abstractmethod
    def _apply_action(self, action: Array) -> Any:
        """The rewards [E, ...] for checked actions on the contexts `self.obs`."""

    def expected_rewards(self) -> Array:
        """[E, arms] for the current contexts; -inf for an arm that a context lacks."""
        raise NotImplementedError(f"{self.name} does not know its expected rewards")

    @property
    def obs(self) -> Nest:
        """The current contexts. Reading them before any reset resets."""
        return self.reset()[0] if self._obs is None else self._obs

    @property
    def observation_spec(self) -> Nest:
        """As declared, or else as the contexts show it. For a Ragged, it is the class `Ragged`."""
        if self._observation_spec is None:
            self._observation_spec = nest.map_leaves(
                lambda leaf: (
                    Ragged if isinstance(leaf, Ragged) else Spec(leaf.shape[1:], leaf.dtype)
                ),
                self.obs,
            )
        return self._observation_spec

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Nest, dict[str, Any]]:
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.time = 0
        self._obs = self._checked_obs()
        return self._obs, {}

    def step(self, action: Any) -> tuple[Nest, Array, Array, Array, dict[str, Any]]:
        """Pay for the current contexts, and show new ones.

        If the expected rewards are known, `info` has the expected "regret" [E] of these actions.
        """
        if self.num_arms:
            action = checked_arms(action, self.num_envs, self.num_arms)
        else:
            shape = (self.num_envs, *self.action_spec.shape)
            action = conform("action", action, np.dtype(self.action_spec.dtype), shape)
        if self._obs is None:
            self.reset()
        reward, info = self._play(action)
        self.time += 1
        self._obs = self._checked_obs()
        terminated, truncated = np.empty(self.num_envs, bool), np.zeros(self.num_envs, bool)
        terminated.fill(True)
        return self._obs, reward, terminated, truncated, info

    def _play(self, action: Array) -> tuple[Array, dict[str, Any]]:
        """The rewards and the info for checked actions."""
        info = {"final_obs": None} | self._regret(action)
        before = self.rng.bit_generator.state
        dtype, shape = np.dtype(self.reward_spec.dtype), (self.num_envs, *self.reward_spec.shape)
        try:
            reward = finite("reward", conform("reward", self._apply_action(action), dtype, shape))
        except ValueError:
            self.rng.bit_generator.state = before
            raise
        return reward, info

    def _regret(self, action: Index) -> dict[str, Any]:
        if (
            type(self).expected_rewards is BanditEnv.expected_rewards
            or self.reward_spec.shape
            or not self.num_arms
        ):
            return {}
        means = with_shape(
            "expected_rewards()",
            np.asarray(self.expected_rewards()),
            (self.num_envs, self.num_arms),
        )
        regret = np.maximum.reduce(means, 1) - means[self._envs, action]
        if has_true(np.isinf(regret)):
            env = np.isinf(regret).argmax()
            raise ValueError(f"action {action[env]} is not an arm of environment {env}'s context")
        return {"regret": regret}

    def _checked_obs(self) -> Nest:
        return nest.map_leaves(self._checked_leaf, self._observe())

    def _checked_leaf(self, leaf: Any) -> Any:
        leaf = leaf if isinstance(leaf, Ragged) else as_array("the observation", leaf)
        if getattr(leaf, "ndim", 1) == 0 or len(leaf) != self.num_envs:
            raise ValueError(
                f"_observe must give one row for each of num_envs={self.num_envs} environments"
            )
        return leaf


class KnownMeans(BanditEnv):
    """A bandit that draws each context with its arms' means, and pays them with Gaussian noise."""

    _progress = Resumable._progress | {
        "name": "name",
        "time": "time",
        "obs": "_obs",
        "expected_rewards": "_means",
    }

    def __init__(self, num_arms: int, noise: float, num_envs: int, seed: Any) -> None:
        super().__init__(num_arms, num_envs, seed)
        self.noise = real_number("noise", noise)
        self._means: Array = np.zeros((0, num_arms))  # until there is a context

    @abc.abstractmethod
    def _draw(self) -> tuple[Nest, Array]:
        """New contexts, and the means [E, arms] for them."""

    def _observe(self) -> Nest:
        obs, self._means = self._draw()
        return obs

    def _apply_action(self, action: Index) -> Array:
        reward: Array = self._means[self._envs, action]
        return (
            reward + self.noise * self.rng.standard_normal(self.num_envs) if self.noise else reward
        )

    def _pay_one(self, mean: float) -> float:
        """As `_apply_action`, for one environment whose arm has this mean."""
        return mean + self.noise * self.rng.standard_normal() if self.noise else mean

    def _play(self, action: Index) -> tuple[Array, dict[str, Any]]:
        # For one environment, Python's floats are four times as fast as arrays. A user's subclass
        # may pay differently, and a reward that could overflow needs the checks.
        if self.num_envs == 1 and type(self).__module__.startswith("episodic."):
            means = self._means.tolist()[0] if self.num_arms <= 64 else None
            if means and abs(mean := means[action.item()]) + self.noise < 1e30:
                reward = np.array([self._pay_one(mean)], FLOAT)
                return reward, {"final_obs": None, "regret": np.array([max(means) - mean])}
        return super()._play(action)

    def expected_rewards(self) -> Array:
        if self._obs is None:
            self.reset()
        return self._means.copy("K")


def checked_arms(action: Any, count: int, num_arms: int) -> Index:
    arms = with_shape("action", as_integers("action", action), (count,))
    for extreme in arms.tolist() if count <= 8 else (smallest(arms), largest(arms)):
        if not 0 <= extreme < num_arms:
            raise ValueError(f"action holds {extreme}, but the arms are 0 to {num_arms - 1}")
    return arms


def checked_table(name: str, values: Any, axes: tuple[int, ...]) -> Array:
    """A finite, non-empty float64 copy with one of these numbers of axes."""
    array = as_array(name, values)
    if array.ndim not in axes or not array.size:
        raise ValueError(
            f"{name} has shape {array.shape}; give a non-empty array of "
            f"{' or '.join(map(str, axes))} axes"
        )
    return finite(name, conform(name, array, DOUBLE, array.shape)).copy()
