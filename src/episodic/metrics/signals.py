"""What `EpisodeStats` sums over each episode, and the checks on it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import DOUBLE, Array, Index, has_false
from episodic.primitives.checks import as_array, conform, finite


class Signals(NamedTuple):
    """The reward, with one signal for each of its objectives, and then the extra signals."""

    reward_shape: tuple[int, ...] = ()
    extras: tuple[str, ...] = ()

    @classmethod
    def of(cls, reward: Any, extras: Mapping[str, Any], shape: tuple[int, ...]) -> Signals:
        """As the first update shows them. `shape` is that of its flags."""
        for name in extras:
            if name in ("return", "episode_length"):
                raise ValueError(
                    f"average_{name} is a result already; give the signal another name"
                )
        return cls(as_array("reward", reward).shape[len(shape) :], tuple(extras))

    @property
    def num_objectives(self) -> int:
        return math.prod(self.reward_shape)

    @property
    def num_signals(self) -> int:
        return self.num_objectives + len(self.extras)

    def stacked(
        self,
        reward: Any,
        extras: Mapping[str, Any],
        shape: tuple[int, ...],
        columns: Index | None = None,
    ) -> Array:
        """[S, *shape] in float64. With `columns`, only those of the last axis are read."""
        if extras.keys() != set(self.extras):
            expected = [(name,) for name in ("reward", *self.extras)]
            given = [(name,) for name in ("reward", *extras)]
            nest.require_same_paths(expected, given, "the update")
        reward = conform("reward", reward, DOUBLE, shape + self.reward_shape)
        objectives = reward.reshape(*shape, self.num_objectives)
        named = [("reward", objectives[..., number]) for number in range(objectives.shape[-1])]
        for name in self.extras:
            named.append((name, conform(name, extras[name], DOUBLE, shape)))
        if columns is not None:
            named = [(name, values.take(columns, -1)) for name, values in named]
        stacked = np.array([values for _, values in named])
        if has_false(np.isfinite(stacked)):
            for name, values in named:
                finite(name, values)
        return stacked


def shape_of_update(terminated: Any, lead: tuple[int, ...], is_rollout: bool) -> tuple[int, ...]:
    """The shape of the flags: `lead` for one step, with a time axis before it for a rollout."""
    shape: tuple[int, ...] = as_array("terminated", terminated).shape
    if shape == lead and not is_rollout:
        return shape
    if shape and shape[1:] == lead and (lead or is_rollout):
        return shape
    if shape and not lead and not is_rollout:
        raise ValueError(
            f"terminated has shape {shape}, but this EpisodeStats has no num_envs. If these are "
            f"{shape[-1]} environments, make it with EpisodeStats(num_envs={shape[-1]}, "
            f"autoreset=...) or EpisodeStats.for_env(envs). If they are {shape[0]} steps of one "
            "environment, call update_rollout"
        )
    rollout = f"a rollout [T, {lead[0]}]" if lead else "a rollout [T]"
    wanted = rollout if is_rollout else f"one step [{lead[0]}] or {rollout}"
    raise ValueError(f"terminated has shape {shape}; give {wanted}")
