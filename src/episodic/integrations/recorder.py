"""Passing an environment's resets and steps on to a buffer and to statistics."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from episodic.bandits import BanditEnv
from episodic.integrations.ale import LifeLosses
from episodic.metrics import EpisodeStats
from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index, has_true
from episodic.primitives.checks import as_array, as_flags
from episodic.primitives.nest import Nest
from episodic.sources.buffer import Buffer
from episodic.sources.final_obs import MissingFinalObsError
from episodic.sources.inbox.writer import Writer

_UNKNOWN_FINAL_OBS = {"final_obs": None}


class Recorder:
    """The methods of `record`'s wrappers. It comes before a Gymnasium wrapper among their bases."""

    env: Any

    def __init__(
        self, env: Any, buffer: Buffer | Writer | None, stats: EpisodeStats, final_obs_known: bool
    ) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self.buffer, self.stats, self._final_obs_known = buffer, stats, final_obs_known
        self._is_batched = stats.num_envs is not None
        self._obs: Nest = None  # a copy of a batch's latest observations
        self._missed_a_step = False
        base = env.unwrapped
        self._life_losses = LifeLosses() if self._is_batched and hasattr(base, "ale") else None
        # When one environment of a batch raises, those before it have already stepped.
        is_bandit = isinstance(getattr(base, "bandit", None), BanditEnv)
        self._steps_all_or_none = is_bandit or not self._is_batched

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        mask = (options or {}).get("reset_mask") if self._is_batched else None
        if mask is not None:
            self._require_every_step()
            mask = as_flags("reset_mask", _copied(mask), (self.stats.num_envs or 1,))
        obs, info = result = self.env.reset(seed=seed, options=options)
        self._missed_a_step = True
        obs, envs = _copied(obs), None
        if mask is not None and self._obs is not None:
            obs, envs = self._after_masked_reset(obs, info, mask)
        self._start(obs, envs)
        if self._life_losses:
            self._life_losses.note_reset(info)
        self._obs, self._missed_a_step = obs, False
        return result

    def _after_masked_reset(self, obs: Nest, info: Any, mask: Array) -> tuple[Nest, Array | None]:
        """Every environment's observation, and those that began anew: None for all."""
        before, after = nest.flatten({"obs": self._obs}), nest.flatten({"obs": obs})
        arrays = [path for path, leaf in after.items() if isinstance(leaf, np.ndarray)]
        if any(len(after[path]) < len(mask) for path in arrays):  # EnvPool gives only those reset
            envs: Index = info["env_id"] if "env_id" in info else mask.nonzero()[0]
            for path in arrays:
                before[path][envs] = after[path]
            return self._obs, mask
        # If an environment outside the mask has changed, the mask was ignored and all were reset,
        # including any that happen to look as they did.
        for path in arrays:
            kept = before[path][~mask].astype(after[path].dtype)
            if kept.tobytes() != after[path][~mask].tobytes():
                return obs, None
        return obs, mask

    def _start(self, obs: Nest, envs: Array | None) -> None:
        if self.buffer is not None:
            self.buffer.start(obs, envs)
        self.stats.start(envs)

    def step(self, action: Any, **extras: Any) -> Any:
        if self._missed_a_step:
            self._require_every_step()
        # An environment or a wrapper may change the action in place.
        given, extras = _copied(action), _copied(extras) if extras else extras
        self._missed_a_step = True
        try:
            obs, reward, terminated, truncated, info = result = self.env.step(action)
        except Exception:
            self._missed_a_step = not self._steps_all_or_none
            raise
        if hasattr(reward, "cpu"):
            obs, reward, terminated, truncated = _copied((obs, reward, terminated, truncated))
        if self._life_losses:
            info = self._with_life_losses(obs, terminated, info)
        update_stats = self.stats.prepare(reward, terminated, truncated)
        if self.buffer is not None:
            info = info if self._final_obs_known else _UNKNOWN_FINAL_OBS
            try:
                self.buffer.add(given, obs, reward, terminated, truncated, info, **extras)
            except MissingFinalObsError as error:
                raise ValueError(
                    "an episode ended under autoreset='same_step', but info has no final_obs; if "
                    "the environment gives none, call record with final_obs_known=False"
                ) from error
        update_stats()
        if self._is_batched:
            self._obs = _copied(obs)
        self._missed_a_step = False
        return result

    def _with_life_losses(self, obs: Nest, terminated: Array, info: Any) -> Any:
        """Make each life an episode, where ALE ends one without a reset. Returns the info."""
        assert self._life_losses
        ended_before, ended_now = self._life_losses.without_reset(terminated, info)
        if self.stats.autoreset == "next_step" and has_true(ended_before):
            self._start(self._obs, ended_before)
        if self.stats.autoreset == "same_step" and has_true(ended_now):
            return LifeLosses.with_final_obs(info, obs, ended_now)
        return info

    def _require_every_step(self) -> None:
        if self._missed_a_step:
            raise ValueError(
                "the last step or reset failed before it was recorded, so the next step would "
                "not follow on from what is stored; call reset(), with no reset_mask"
            )


def _copied(value: Nest) -> Nest:
    """A nest that shares no memory with this one. Tensors become NumPy arrays."""
    if type(value) is np.ndarray:
        return value.copy()
    if isinstance(value, int | float | np.generic):
        return value
    return nest.map_leaves(_copied_leaf, value)


def _copied_leaf(leaf: Any) -> Any:
    if hasattr(leaf, "__dlpack__"):
        return as_array("a tensor", leaf.cpu() if hasattr(leaf, "cpu") else leaf).copy()
    return copy.deepcopy(leaf)
