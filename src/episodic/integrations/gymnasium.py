"""Recording Gymnasium environments, and bandits as Gymnasium vector environments."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from episodic.bandits import BanditEnv
from episodic.integrations.recorder import Recorder
from episodic.metrics import EpisodeStats
from episodic.primitives import nest
from episodic.primitives.autoreset import Autoreset
from episodic.primitives.checks import range_of
from episodic.primitives.environments import declared_autoreset, spaces_of
from episodic.primitives.extras import needing
from episodic.sources.buffer import Buffer
from episodic.sources.inbox.writer import Writer
from episodic.sources.schema import Spec, declared_specs
from episodic.storage.frames.settings import Frames

with needing("gymnasium"):
    import gymnasium
    from gymnasium import spaces
    from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
    from gymnasium.vector.utils import batch_space


def record(
    env: Any,
    buffer: Buffer | Writer | int | None = None,
    stats: EpisodeStats | None = None,
    *,
    autoreset: Any = None,
    final_obs_known: bool = True,
    spec: Mapping[str, Any] | None = None,
    frames: Mapping[str, Frames] | None = None,
    folder: str | os.PathLike[str] | None = None,
) -> Any:
    """`env`, single or vector, wrapped so that every reset and step reaches `.buffer` and `.stats`.

    `buffer` is a Buffer, a writer, a capacity, or None for statistics alone.
    `step(action, **extras)` stores extra fields. `autoreset` replaces the mode that the environment
    declares. Pass `final_obs_known=False` for a "same_step" environment that gives no final
    observations. The other options are `Buffer`'s, for the one that is made from a capacity.
    """
    env = BanditVectorEnv(env) if isinstance(env, BanditEnv) else env
    if not isinstance(env, gymnasium.Env | VectorEnv):
        raise TypeError(
            f"record needs a Gymnasium environment, not a {type(env).__name__}; feed a Buffer "
            "with start and add instead"
        )
    num_envs, mode = declared_autoreset(env)
    mode = Autoreset(num_envs, mode if autoreset is None else autoreset).mode
    if not final_obs_known and mode != "same_step":
        raise ValueError(f"final_obs_known=False needs autoreset='same_step', not {mode!r}")

    if buffer is not None and not isinstance(buffer, Buffer | Writer):
        spec = spaces_of(env) | dict(spec or {})
        buffer = Buffer(buffer, num_envs, mode, spec, frames=frames, folder=folder)
    elif (spec, frames, folder) != (None, None, None):
        raise ValueError(
            "spec, frames and folder are for the buffer that record makes; give a capacity as "
            "the buffer, or pass them to your own Buffer"
        )
    elif buffer is not None:
        declared_specs(spaces_of(env))  # refuses spaces that no buffer can hold
    stats = EpisodeStats(num_envs=num_envs, autoreset=mode) if stats is None else stats
    for name, sink in (("buffer", buffer), ("stats", stats)):
        if sink is not None and (sink.num_envs, sink.autoreset) != (num_envs, mode):
            raise ValueError(
                f"the {name} has num_envs={sink.num_envs} and autoreset={sink.autoreset!r}, but "
                f"the environment has {num_envs} and {mode!r}; make it with for_env"
            )
    wrapper = _VectorRecorder if isinstance(env, VectorEnv) else _SingleRecorder
    return wrapper(env, buffer, stats, final_obs_known)


class _SingleRecorder(Recorder, gymnasium.Wrapper):
    @property
    def spec(self) -> Any:
        """The environment's own, so `gym.make(env.spec)` makes one that is not recorded."""
        return self.env.spec


class _VectorRecorder(Recorder, VectorWrapper):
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
        info |= {f"_{key}": np.ones(self.num_envs, bool) for key in info}
        info["final_obs"] = np.full(self.num_envs, None)  # they are unknown
        return obs, reward, terminated, truncated, info


def _box(spec: Spec) -> spaces.Box:
    dtype = np.dtype(spec.dtype)
    return spaces.Box(*range_of(dtype), spec.shape, dtype.type)


def _space(boxes: Any) -> spaces.Space[Any]:
    if isinstance(boxes, dict):
        return spaces.Dict({key: _space(child) for key, child in boxes.items()})
    return spaces.Tuple(map(_space, boxes)) if isinstance(boxes, tuple) else boxes
