"""A `replay_buffer_class` for Stable-Baselines3, which stores each observation once."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import Array
from episodic.primitives.extras import needing
from episodic.primitives.memory import TooLargeError
from episodic.primitives.nest import Nest
from episodic.sampling.sampler import Sampler
from episodic.sampling.views.transitions import Transitions
from episodic.sources.buffer import Buffer
from episodic.sources.schema import Spec, declared_specs

if TYPE_CHECKING:
    from episodic.storage.frames.settings import Frames

with needing("sb3"):
    from stable_baselines3.common import buffers
    from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

    from episodic.integrations.torch import to_torch

_FIELDS = ("obs", "action", "reward", "next_obs", "terminated")


class ReplayBuffer(buffers.ReplayBuffer):
    """`DQN(..., replay_buffer_class=ReplayBuffer)`, for array or dict observations.

    For n-step returns, pass `replay_buffer_kwargs={"n_steps": 3, "gamma": 0.99}`: the algorithm's
    own `n_steps` does not reach a custom class. `frames` and `folder` go there too, and are those
    of `buffer`, the `episodic.Buffer` inside. Batches are drawn with NumPy's global random state,
    which `set_random_seed` sets.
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
        frames: Mapping[str, Frames] | None = None,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        if optimize_memory_usage:
            raise ValueError(
                "this buffer already stores each observation once; leave optimize_memory_usage "
                "False"
            )
        specs = declared_specs({"obs": observation_space, "action": action_space})
        steps_per_env = max(buffer_size // n_envs, 1)
        buffers.BaseBuffer.__init__(
            self, steps_per_env, observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        specs["action",] = Spec(
            (self.action_dim,), np.dtype(self._maybe_cast_dtype(action_space.dtype))
        )
        num_envs = None if n_envs == 1 else n_envs  # adds are faster with no batch axis
        self.buffer = Buffer(
            steps_per_env * n_envs,
            num_envs,
            "disabled",
            nest.unflatten(specs),
            frames=frames,
            folder=folder,
        )
        self._view = Transitions(n_steps, gamma if n_steps > 1 else None, fields=_FIELDS)
        self._derive_attributes()

    def _derive_attributes(self) -> None:
        self._sampler = Sampler(self.buffer, self._view)
        self._is_batched = self.buffer.num_envs is not None
        self._obs_specs = declared_specs({"obs": self.observation_space})
        self._obs_dtype = self.observation_space.dtype  # None for a dict
        self._no_ends = bytes(self.n_envs)

    # The latest add's `next_obs` and `done`, as bytes; or None if every episode is to begin anew.
    _latest: tuple[list[bytes], bytes] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_sampler"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._derive_attributes()

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: Array,
        reward: Array,
        done: Array,
        infos: list[dict[str, Any]],
    ) -> None:
        if self._latest != (self._bytes_of(obs), self._no_ends):
            self._start(obs)
        done = np.asarray(done, bool)
        ends, self._latest = done.tobytes(), None  # None, in case the add is interrupted
        if self._is_batched:
            flags = (done, done) if ends == self._no_ends else self._flags(done, infos)
            self.buffer.add(action.reshape(self.n_envs, -1), next_obs, reward, *flags)
        else:
            terminated = truncated = False
            if ends != self._no_ends:
                terminated, truncated = (flag.item() for flag in self._flags(done, infos))
            only = _only_row(next_obs)
            self.buffer.add(action.ravel(), only, reward.item(), terminated, truncated)
        self._latest = (self._bytes_of(next_obs), ends)
        self.pos += 1
        if self.pos == self.buffer_size:
            self.pos, self.full = 0, True

    def _flags(self, done: Array, infos: list[dict[str, Any]]) -> tuple[Array, Array]:
        """`terminated` and `truncated`."""
        timeouts = [bool(info.get("TimeLimit.truncated")) for info in infos]
        truncated = done & (timeouts if self.handle_timeout_termination else False)
        return done & ~truncated, truncated

    def _bytes_of(self, obs: Any) -> list[bytes]:
        """Unlike numbers, bytes equal themselves even if they are NaN."""
        if self._obs_dtype is not None:
            return [np.asarray(obs, self._obs_dtype).tobytes()]
        specs = self._obs_specs.items()
        return [np.asarray(obs[path[1]], spec.dtype).tobytes() for path, spec in specs]

    def _start(self, obs: Nest) -> None:
        """Begin an episode wherever one ended, or `learn` has reset the environment."""
        is_new = np.ones(self.n_envs, bool)
        if self._latest is not None:
            expected, ends = self._latest
            is_new = np.frombuffer(ends, bool).copy()
            for before, now in zip(expected, self._bytes_of(obs)):
                size = len(before) // self.n_envs
                rows = (slice(env * size, (env + 1) * size) for env in range(self.n_envs))
                is_new |= [before[row] != now[row] for row in rows]
        try:
            if self._is_batched:
                self.buffer.start(obs, is_new)
            else:
                self.buffer.start(_only_row(obs))
        except TooLargeError as error:
            need = str(error).split(";")[0]
            raise TooLargeError(f"{need}; {self._ways_to_fit()}") from None

    def _ways_to_fit(self) -> str:
        # VecFrameStack stacks images along their channels, which are their shortest axis.
        images = [
            f'"{nest.name_of(path)}": episodic.Frames("zstd", stack_axis={np.argmin(shape)})'
            for path, (shape, _) in self._obs_specs.items()
            if len(shape) == 3
        ]
        compress = f"compress images with replay_buffer_kwargs=dict(frames={{{', '.join(images)}}})"
        on_disk = 'keep the steps on disk with replay_buffer_kwargs=dict(folder="scratch")'
        return "; or ".join([*([compress] if images else []), on_disk, "lower buffer_size"])

    def reset(self) -> None:
        super().reset()
        self.buffer.clear()

    def sample(self, batch_size: int, env: Any = None) -> Any:
        # VecNormalize clips each reward, so they are normalized before n of them are summed.
        normalize = None if env is None else functools.partial(self._normalize_reward, env=env)
        rng = _generator_on(np.random.mtrand.get_bit_generator())
        batch = self._sampler.sample(batch_size, rng=rng, map_reward=normalize)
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
            batch["reward"][:, None],
        )
        tensors = to_torch(
            fields if discounts is None else (*fields, discounts[:, None]),
            None if self.device.type == "cpu" else self.device,
        )
        return (DictReplayBufferSamples if isinstance(obs, dict) else ReplayBufferSamples)(*tensors)


@functools.lru_cache(1)
def _generator_on(bits: np.random.BitGenerator) -> np.random.Generator:
    return np.random.Generator(bits)


def _only_row(obs: Nest) -> Nest:
    return {key: leaf[0] for key, leaf in obs.items()} if isinstance(obs, dict) else obs[0]


def _with_row_axis(leaf: Array) -> Array:
    """Stable-Baselines3 gives a Discrete observation the shape [B, 1]."""
    return leaf[:, None] if leaf.ndim == 1 else leaf
