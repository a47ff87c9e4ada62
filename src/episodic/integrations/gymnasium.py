"""Recording Gymnasium environments, and bandits as Gymnasium vector environments."""

from __future__ import annotations

from typing import Any

import numpy as np

from episodic.bandits import BanditEnv
from episodic.metrics import EpisodeStats
from episodic.primitives import nest
from episodic.primitives.autoreset import Autoreset
from episodic.primitives.checks import range_of
from episodic.primitives.environments import autoreset_of
from episodic.primitives.extras import needing
from episodic.sources.buffer import Buffer
from episodic.sources.schema import Spec, declared_specs

with needing("gymnasium"):
    import gymnasium
    from gymnasium import spaces
    from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
    from gymnasium.vector.utils import batch_space


def record(env: Any, buffer: Buffer | int | None = None, stats: EpisodeStats | None = None) -> Any:
    """`env`, single or vector, wrapped so that every reset and step reaches `.buffer` and `.stats`.

    `buffer` is a Buffer, a capacity, or None for statistics alone. `step(action, **extras)`
    stores extra fields.
    """
    declared = Autoreset(*autoreset_of(env))
    if buffer is not None:
        made = Buffer.for_env(env, buffer.capacity if isinstance(buffer, Buffer) else buffer)
        buffer = buffer if isinstance(buffer, Buffer) else made  # making one checks the spaces
    stats = EpisodeStats.for_env(env) if stats is None else stats
    num_envs, mode = declared.num_envs, declared.mode
    for name, sink in (("buffer", buffer), ("stats", stats)):
        if sink is not None and (sink.num_envs, sink.autoreset) != (num_envs, mode):
            raise ValueError(
                f"the {name} has num_envs={sink.num_envs} and autoreset={sink.autoreset!r}, but "
                f"the environment has {num_envs} and {mode!r}; make it with for_env"
            )
    wrapper = _VectorRecorder(env) if isinstance(env, VectorEnv) else _SingleRecorder(env)
    wrapper.buffer, wrapper.stats = buffer, stats
    return wrapper


class _Recording:
    env: Any
    buffer: Buffer | None
    stats: EpisodeStats

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        which = (options or {}).get("reset_mask") if self.stats.num_envs else None
        obs, info = self.env.reset(seed=seed, options=options)
        if self.buffer is not None:
            self.buffer.start(obs, which)
        self.stats.start(which)
        return obs, info

    def step(self, action: Any, **extras: Any) -> Any:
        obs, reward, terminated, truncated, info = result = self.env.step(action)
        if self.buffer is not None:
            self.buffer.add(action, obs, reward, terminated, truncated, info, **extras)
        self.stats.update(reward, terminated, truncated)
        return result


class _SingleRecorder(_Recording, gymnasium.Wrapper):
    pass


class _VectorRecorder(_Recording, VectorWrapper):
    pass


class BanditVectorEnv(VectorEnv):
    """A bandit as a `same_step` vector environment. `bandit` is the bandit itself."""

    def __init__(self, bandit: BanditEnv) -> None:
        self.bandit, self.num_envs, self.reward_spec = bandit, bandit.num_envs, bandit.reward_spec
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        boxes = {
            path: _box(spec)
            for path, spec in declared_specs({"obs": bandit.observation_spec}).items()
        }
        self.single_observation_space = _space(nest.unflatten(boxes)["obs"])
        arms = bandit.num_arms
        self.single_action_space = spaces.Discrete(arms) if arms else _box(bandit.action_spec)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        return self.bandit.reset(seed=seed)

    def step(self, actions: Any) -> Any:
        obs, reward, terminated, truncated, info = self.bandit.step(actions)
        # Gymnasium pairs each entry with a mask of the environments that have it.
        info |= {f"_{key}": np.full(self.num_envs, key != "final_obs") for key in info}
        info["final_obs"] = np.full(self.num_envs, None)
        return obs, reward, terminated, truncated, info


def _box(spec: Spec) -> spaces.Box:
    dtype = np.dtype(spec.dtype)
    return spaces.Box(*range_of(dtype), spec.shape, dtype.type)


def _space(boxes: Any) -> spaces.Space[Any]:
    if isinstance(boxes, dict):
        return spaces.Dict({key: _space(child) for key, child in boxes.items()})
    return spaces.Tuple(map(_space, boxes)) if isinstance(boxes, tuple) else boxes
