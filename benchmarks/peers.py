"""The peers' buffers, filled with a workload, each set up in the fastest way that we know."""

import functools
import itertools

import numpy as np

from benchmarks import workload
from episodic.primitives import nest


def flat_steps(load):
    """With one `done`, and nested observations under joined names."""
    steps = dict(workload.steps(load))
    steps["done"] = steps.pop("terminated") | steps.pop("truncated")
    return {"_".join(path): leaf for path, leaf in nest.flatten(steps).items()}


def without_next(columns):
    return {name: column for name, column in columns.items() if not name.startswith("next_")}


def numpy_windows(load, batch, length):
    """Plain indexing, which is blind to episodes."""
    columns, rng, steps = (
        without_next(flat_steps(load)),
        np.random.default_rng(0),
        np.arange(length),
    )

    def sample():
        rows = rng.integers(0, load.steps - length, batch)[:, None] + steps
        return {name: column[rows] for name, column in columns.items()}

    return sample


def numpy_transitions(load, batch):
    columns, rng = flat_steps(load), np.random.default_rng(0)

    def sample():
        rows = rng.integers(0, load.steps, batch)
        return {name: column[rows] for name, column in columns.items()}

    return sample


def bare_gather(load, batch, length=1, next_obs=True):
    """The same bytes from rows that were drawn beforehand: no drawing, no episodes, no checks."""
    columns = without_next(flat_steps(load))
    wanted = list(columns.values())
    if next_obs:
        wanted += [column[1:] for name, column in columns.items() if name.startswith("obs")]
    count = load.steps - length
    if length > 1:  # overlapping items, so that each window is one copy
        wanted = [
            np.ndarray(count, f"V{c.strides[0] * length}", c, 0, c.strides[:1]) for c in wanted
        ]
    draws = np.random.default_rng(0).integers(0, count, (max(8, 2**20 // batch // length), batch))
    upcoming = itertools.cycle(list(draws[:20000]))

    def gather():
        rows = next(upcoming)
        return [column[rows] if column.ndim == 1 else column.take(rows, 0) for column in wanted]

    return gather


def cpprb_buffer(load, kind="ReplayBuffer", **options):
    import cpprb

    columns = flat_steps(load)
    layout = {name: {"shape": c.shape[1:] or 1, "dtype": c.dtype} for name, c in columns.items()}
    buffer = getattr(cpprb, kind)(load.steps * load.room, layout, **options)
    buffer.add(**columns)
    return buffer


shared_cpprb = functools.cache(cpprb_buffer)


def cpprb_transitions(load, batch):
    return functools.partial(shared_cpprb(load).sample, batch)


def cpprb_frames(load, batch, stack):
    import cpprb

    columns = without_next(flat_steps(load))
    frames = np.lib.stride_tricks.sliding_window_view(columns.pop("obs"), stack, 0)
    layout = {name: {"shape": c.shape[1:] or 1, "dtype": c.dtype} for name, c in columns.items()}
    layout["obs"] = {"shape": frames.shape[1:], "dtype": frames.dtype}
    buffer = cpprb.ReplayBuffer(len(frames) - 1, layout, next_of="obs")
    for at in range(0, len(frames) - 1, 1000):
        rows = slice(at, min(at + 1000, len(frames) - 1))
        others = {name: column[rows] for name, column in columns.items()}
        buffer.add(obs=frames[rows], next_obs=frames[1:][rows], **others)
    return functools.partial(buffer.sample, batch)


def tianshou_buffer(load, kind="ReplayBuffer", **options):
    import tianshou.data

    steps = workload.steps(load)
    names = {"action": "act", "reward": "rew", "next_obs": "obs_next"}
    batch = tianshou.data.Batch({names.get(name, name): field for name, field in steps.items()})
    batch.done = batch.terminated | batch.truncated
    buffer = getattr(tianshou.data, kind)(load.steps, **options)
    buffer.set_batch(batch)
    buffer._size = load.steps  # as its own `from_data` does
    return buffer


def tianshou_transitions(load, batch):
    return functools.partial(tianshou_buffer(load).sample, batch)


def sb3_buffer(load, num_envs=1, kind="ReplayBuffer", fill=True, **options):
    from gymnasium.spaces import Box, Dict
    from stable_baselines3.common import buffers

    space = Box(0, 255, load.obs_shape, load.obs_dtype)
    if load.obs_parts:
        space, kind = Dict({f"part{n}": space for n in range(load.obs_parts)}), "DictReplayBuffer"
    buffer = getattr(buffers, kind)(load.steps, space, Box(-1, 1, (6,)), "cpu", num_envs, **options)
    if fill:
        steps = dict(workload.steps(load))
        steps["done"] = steps["terminated"] | steps["truncated"]
        arrays = {"obs": buffer.observations, "next_obs": buffer.next_observations}
        arrays |= {"action": buffer.actions, "reward": buffer.rewards}
        arrays |= {"done": buffer.dones, "truncated": buffer.timeouts}
        columns = nest.flatten(steps)
        for path, array in nest.flatten(arrays).items():
            array[...] = columns[path][: array.shape[0] * num_envs].reshape(array.shape)
        buffer.full = True
    return buffer


def sb3_transitions(load, batch, n_step=1):
    options = {"kind": "NStepReplayBuffer", "n_steps": n_step} if n_step > 1 else {}
    return functools.partial(sb3_buffer(load, **options).sample, batch)


def flashbax_sampler(load, batch, length=None):
    """Jitted, with the key split inside the same call. Without `length`, transitions."""
    import flashbax
    import jax

    if length is None:
        columns = without_next(flat_steps(load))
        buffer = flashbax.make_flat_buffer(
            load.steps, 2, batch, add_sequences=True, add_batch_size=1
        )
    else:
        columns = without_next(flat_steps(load))
        buffer = flashbax.make_trajectory_buffer(
            1, batch, length, 1, length, max_length_time_axis=load.steps
        )
    state = buffer.init({name: column[0] for name, column in columns.items()})
    state = jax.jit(buffer.add, donate_argnums=0)(
        state, {name: c[None] for name, c in columns.items()}
    )
    key = jax.random.key(0)

    @jax.jit
    def step(state, key):
        key, use = jax.random.split(key)
        return key, buffer.sample(state, use)

    def sample():
        nonlocal key
        key, result = step(state, key)
        return jax.block_until_ready(result)

    return sample


def torchrl_windows(load, batch, length):
    import torch
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler

    columns = {name: torch.from_numpy(c) for name, c in without_next(flat_steps(load)).items()}
    columns["done"] = columns["done"][:, None]
    sampler = SliceSampler(slice_len=length, end_key="done", cache_values=True, truncated_key=None)
    buffer = ReplayBuffer(storage=LazyTensorStorage(load.steps), sampler=sampler)
    buffer.extend(TensorDict(columns, [load.steps]))
    return functools.partial(buffer.sample, batch * length)


def forget():
    shared_cpprb.cache_clear()
