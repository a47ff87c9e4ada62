"""A `replay_buffer_class` for Stable-Baselines3, which stores each observation once."""

from __future__ import annotations

from typing import Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import Array, has_true
from episodic.primitives.extras import needing
from episodic.primitives.nest import Nest
from episodic.sampling.sampler import Sampler
from episodic.sampling.views.transitions import Transitions
from episodic.sources.buffer import Buffer
from episodic.sources.schema import Spec, declared_specs

with needing("sb3"):
    from stable_baselines3.common import buffers
    from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

    from episodic.integrations.torch import to_torch


class ReplayBuffer(buffers.ReplayBuffer):
    """`DQN(..., replay_buffer_class=ReplayBuffer)`, for array or dict observations.

    For n-step returns, pass `replay_buffer_kwargs={"n_steps": 3, "gamma": 0.99}`: the algorithm's
    own `n_steps` does not reach a custom class. `buffer` is the `episodic.Buffer` inside.
    """

    pos: int
    full: bool

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float | None = None,
    ) -> None:
        if optimize_memory_usage:
            raise ValueError(
                "this buffer already stores each observation once; leave optimize_memory_usage "
                "False"
            )
        specs = declared_specs({"obs": observation_space, "action": action_space})
        share = max(buffer_size // n_envs, 1)
        buffers.BaseBuffer.__init__(self, share, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        specs["action",] = Spec(
            (self.action_dim,), np.dtype(self._maybe_cast_dtype(action_space.dtype))
        )
        self.buffer = Buffer(share * n_envs, n_envs, "disabled", nest.unflatten(specs))
        self._view = Transitions(
            n_steps,
            gamma if n_steps > 1 else None,
            fields=["obs", "action", "reward", "next_obs", "terminated"],
        )
        seed = np.random.randint(2**31)  # SB3 seeds NumPy's global generator
        self._sampler = Sampler(self.buffer, self._view, seed=seed)
        self._expected: list[bytes] | None = None  # the next add's `obs`, unless there is a reset
        self._never = np.zeros(n_envs, bool)

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: Array,
        reward: Array,
        done: Array,
        infos: list[dict[str, Any]],
    ) -> None:
        if _bytes_of(obs) != self._expected:
            self._start(obs)
        terminated, truncated = np.asarray(done, bool), self._never
        ends = has_true(terminated)
        if ends and self.handle_timeout_termination:
            truncated = terminated & [bool(info.get("TimeLimit.truncated")) for info in infos]
            terminated = terminated & ~truncated
        self.buffer.add(action.reshape(self.n_envs, -1), next_obs, reward, terminated, truncated)
        self._expected = None if ends else _bytes_of(next_obs)
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def _start(self, obs: Nest) -> None:
        """Begin an episode wherever one ended, or `learn` has reset the environment."""
        ring = self.buffer.store
        fresh = ~ring.running
        for path, leaf in nest.flatten(obs, ("obs",)).items() if ring.columns else ():
            current = ring.columns[path].take(ring.rows, 0)
            differs = current != np.asarray(leaf, current.dtype).reshape(current.shape)
            fresh |= differs.reshape(self.n_envs, -1).any(1)
        self.buffer.start(obs, fresh)

    def reset(self) -> None:
        super().reset()
        self.buffer.clear()

    def sample(self, batch_size: int, env: Any = None) -> Any:
        batch = self._sampler.sample(batch_size)
        if env is not None and self._view.n_step > 1:
            reward = self._normalized_sum(batch["id"], env)
        else:
            reward = self._normalize_reward(batch["reward"], env)
        obs, next_obs = (
            self._normalize_obs(nest.map_leaves(_with_row_axis, batch[key]), env)
            for key in ("obs", "next_obs")
        )
        discounts = batch.get("discount")
        fields = (
            obs,
            batch["action"],
            next_obs,
            batch["terminated"].astype(np.float32)[:, None],
            reward[:, None],
        )
        tensors = to_torch(
            fields if discounts is None else (*fields, discounts[:, None]),
            None if self.device.type == "cpu" else self.device,
        )
        return (DictReplayBufferSamples if isinstance(obs, dict) else ReplayBufferSamples)(*tensors)

    def _normalized_sum(self, ids: Array, env: Any) -> Array:
        """VecNormalize clips each reward, so they are normalized before they are summed."""
        ring, steps = self.buffer.store, np.arange(self._view.n_step)
        slots, first = ring.place(ring.find(ids)[0])
        positions = first[:, None] + steps
        rewards = self._normalize_reward(
            ring.columns["reward",][ring.rows_at(slots[:, None], positions)], env
        )
        counted = positions < ring.extent(slots)[1][:, None]
        sums: Array = (rewards * counted).dot(np.float64(self._view.gamma) ** steps)
        return sums.astype(np.float32)


def _bytes_of(obs: Nest) -> list[bytes]:
    return [obs[key].tobytes() for key in sorted(obs)] if isinstance(obs, dict) else [obs.tobytes()]


def _with_row_axis(leaf: Array) -> Array:
    """Stable-Baselines3 gives a Discrete observation the shape [B, 1]."""
    return leaf[:, None] if leaf.ndim == 1 else leaf
