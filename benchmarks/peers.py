"""The peers' buffers, filled with a workload, each at its best settings, and the floors."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks import workload
from benchmarks.streams import GAMMA


def joined(fields):
    """The fields, with each part of a dict observation under a name such as `obs_part0`."""
    columns = {}
    for name, field in fields.items():
        if isinstance(field, dict):
            columns |= {f"{name}_{part}": values for part, values in field.items()}
        else:
            columns[name] = field
    return columns


def flat_steps(load):
    """With one `done`, and nested observations under joined names."""
    steps = dict(workload.steps(load))
    steps["done"] = steps.pop("terminated") | steps.pop("truncated")
    return joined(steps)


def without_next(columns):
    return {name: column for name, column in columns.items() if not name.startswith("next_")}


def pasted_windows(load, batch, length):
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


def pasted_transitions(load, batch):
    columns, rng = flat_steps(load), np.random.default_rng(0)

    def sample():
        rows = rng.integers(0, load.steps, batch)
        return {name: column[rows] for name, column in columns.items()}

    return sample


def pasted_n_step(load, batch, n_step):
    columns, rng = flat_steps(load), np.random.default_rng(0)

    def sample():
        first = last = rng.integers(0, load.steps - n_step, batch)
        reward, goes_on = columns["reward"][first], ~columns["done"][first]
        for step in range(1, n_step):
            last = last + goes_on
            reward += GAMMA**step * columns["reward"][last] * goes_on
            goes_on = ~columns["done"][last]
        obs, action = columns["obs"][first], columns["action"][first]
        return obs, action, reward, columns["next_obs"][last], GAMMA**n_step * goes_on

    return sample


def draw(rng, count, batch):
    """Rows below `count`. For small batches this is quicker than `rng.integers`."""
    return (rng.random(batch) * count).astype(np.intp)


def runs(column, length):
    """A view with one opaque item for each run of rows, so that a run is read as one copy. It is
    a `sliding_window_view`, but NumPy indexes it faster."""
    row_bytes = column.strides[0]
    return np.ndarray(len(column) - length + 1, f"V{row_bytes * length}", column, 0, (row_bytes,))


def floor_windows(load, batch, length):
    views = [runs(column, length) for column in without_next(flat_steps(load)).values()]
    rng = np.random.default_rng(0)

    def sample():
        rows = draw(rng, len(views[0]), batch)
        return [view[rows] for view in views]

    return sample


def floor_transitions(load, batch):
    columns, rng = without_next(flat_steps(load)), np.random.default_rng(0)
    wanted = list(columns.values())
    wanted += [column[1:] for name, column in columns.items() if name.startswith("obs")]

    def sample():
        rows = draw(rng, load.steps - 1, batch)
        return [column.take(rows, 0) for column in wanted]

    return sample


def filled_cpprb(kind, capacity, columns, n_step=1, **options):
    """Where an option looks along an episode, the episodes are added one at a time."""
    layout = {name: {"shape": c.shape[1:] or 1, "dtype": c.dtype} for name, c in columns.items()}
    if n_step > 1:
        options["Nstep"] = {"size": n_step, "gamma": GAMMA, "rew": "reward", "next": "next_obs"}
        layout["done"]["dtype"] = np.float32
    if "next_of" in options:
        del layout["next_obs"]
    buffer = kind(capacity, layout, **options)
    by_episode = n_step > 1 or "next_of" in options
    ends = np.flatnonzero(columns["done"][:-1]) + 1 if by_episode else []
    for start, stop in zip([0, *ends], [*ends, None]):
        buffer.add(**{name: column[start:stop] for name, column in columns.items()})
        buffer.on_episode_end()
    return buffer


def cpprb_buffer(load, kind="ReplayBuffer", **options):
    import cpprb

    return filled_cpprb(getattr(cpprb, kind), load.steps * load.room, flat_steps(load), **options)


shared_cpprb = workload.cached(cpprb_buffer)


def cpprb_transitions(load, batch, n_step=1):
    """Its n-step sums are made as steps are added, so they cost a batch nothing."""
    return functools.partial(shared_cpprb(load, n_step=n_step).sample, batch)


@workload.cached
def cpprb_frames(load, batch, stack):
    import cpprb

    columns = without_next(flat_steps(load))
    frames = sliding_window_view(columns.pop("obs"), stack, 0)
    layout = {name: {"shape": c.shape[1:] or 1, "dtype": c.dtype} for name, c in columns.items()}
    layout["obs"] = {"shape": frames.shape[1:], "dtype": frames.dtype}
    buffer = cpprb.ReplayBuffer(len(frames) - 1, layout, next_of="obs")
    for at in range(0, len(frames) - 1, 1000):
        rows = slice(at, min(at + 1000, len(frames) - 1))
        others = {name: column[rows] for name, column in columns.items()}
        buffer.add(obs=frames[rows], next_obs=frames[1:][rows], **others)
    return functools.partial(buffer.sample, batch)


def filled_tianshou(kind, batch, **options):
    import tianshou.data

    buffer = getattr(tianshou.data, kind)(len(batch), **options)
    buffer.set_batch(batch)
    buffer._size = len(batch)  # as its own `from_data` does
    for number, part in enumerate(getattr(buffer, "buffers", ())):  # one for each environment
        part._size = buffer._lengths[number] = part.maxsize
    return buffer


def tianshou_n_step(buffer, rows, n_step):
    """The reward, next observation and discount, by following `next` as its algorithms do."""
    reward = buffer.rew[rows]
    for step in range(1, n_step):
        previous, rows = rows, buffer.next(rows)
        reward += GAMMA**step * buffer.rew[rows] * (rows != previous)
    return reward, buffer.obs_next[rows], GAMMA**n_step * ~buffer.terminated[rows]


def tianshou_buffer(load, kind="ReplayBuffer", **options):
    import tianshou.data

    steps = workload.steps(load)
    names = {"action": "act", "reward": "rew", "next_obs": "obs_next"}
    batch = tianshou.data.Batch({names.get(name, name): field for name, field in steps.items()})
    batch.done = batch.terminated | batch.truncated
    return filled_tianshou(kind, batch, **options)


@workload.cached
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
        columns = joined(steps)
        for path, array in joined(arrays).items():
            array[...] = columns[path][: array.shape[0] * num_envs].reshape(array.shape)
        buffer.full = True
    return buffer


def giving_arrays(buffer):
    """Spares a Stable-Baselines3 buffer its conversion to tensors, as our batches are arrays."""
    buffer.to_torch = lambda array: array


@workload.cached
def sb3_transitions(load, batch, n_step=1, tensors=False):
    options = {"kind": "NStepReplayBuffer", "n_steps": n_step} if n_step > 1 else {}
    buffer = sb3_buffer(load, **options)
    if not tensors:
        giving_arrays(buffer)
    return functools.partial(buffer.sample, batch)


@workload.cached
def flashbax_sampler(load, batch, length=None):
    """Jitted, with the key split inside the same call. Without `length`, transitions."""
    import flashbax
    import jax

    columns = without_next(flat_steps(load))
    if length is None:
        buffer = flashbax.make_flat_buffer(
            load.steps, 2, batch, add_sequences=True, add_batch_size=1
        )
    else:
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


@workload.cached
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
