"""The peers' side of a replay loop. Each function fills a buffer, and returns `add` and `learn`.

Every `learn` gives NumPy arrays, or tensors where those cost the peer less, and a discount.
"""

import itertools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks import peers, streams
from benchmarks.streams import ALPHA, ATARI, BETA, GAMMA, STACK


def discount(done, n_step=1):
    return np.float32(GAMMA**n_step) * (done == 0)


def ring_writer(arrays, cycle):
    """Writes the next step to the next row of arrays `[rows, width, ...]`."""
    upcoming, rows = itertools.cycle(cycle), itertools.cycle(range(len(arrays["done"])))

    def add():
        step, row = next(upcoming), next(rows)
        for key, array in arrays.items():
            array[row] = step[key]

    return add


def pasted(loop):
    """An array for each field, and `column[rows]`. Its windows ignore the write head."""
    cycle, rng = streams.steps(loop), np.random.default_rng(0)
    arrays = streams.columns(loop, streams.without_next_obs(cycle) if loop.window else cycle)
    columns, onward = streams.flat(arrays), np.arange(loop.window or 1) * loop.width

    def transitions():
        rows = rng.integers(0, loop.capacity, loop.batch)
        batch = {key: column[rows] for key, column in columns.items()}
        return batch, discount(batch["done"])

    def windows():
        rows = rng.integers(0, loop.capacity - onward[-1], loop.batch)[:, None] + onward
        return {key: column[rows] for key, column in columns.items()}

    return ring_writer(arrays, cycle), windows if loop.window else transitions


def floor(loop):
    """Each observation is stored once and read by `take` or as a run. There are no checks, no
    episodes, no priorities and no n-step sums."""
    cycle, rng = streams.steps(loop), np.random.default_rng(0)
    cycle = streams.newest_frames(cycle) if loop.load == ATARI else cycle
    arrays = streams.columns(loop, streams.without_next_obs(cycle))
    if loop.window:  # each environment's steps lie together, so that a window is one copy
        lanes = {key: array.swapaxes(0, 1).copy() for key, array in arrays.items()}
        arrays = {key: array.swapaxes(0, 1) for key, array in lanes.items()}
        runs = [peers.runs(column, loop.window) for column in streams.flat(lanes).values()]

        def windows():
            rows = peers.draw(rng, len(runs[0]), loop.batch)
            return [run[rows] for run in runs]

        return ring_writer(arrays, cycle), windows

    columns = streams.flat(arrays)
    obs = columns.pop("obs")
    stacks = sliding_window_view(np.arange(len(obs)), STACK)

    def transitions():
        rows = peers.draw(rng, len(stacks) - loop.width, loop.batch)
        batch = {key: column.take(rows, 0) for key, column in columns.items()}
        rows = stacks[rows] if loop.load == ATARI else rows
        return batch, obs.take(rows, 0), obs[loop.width :].take(rows, 0), discount(batch["done"])

    return ring_writer(arrays, cycle), transitions


def cpprb(loop, stack_compress=False):
    import cpprb

    cycle, options = streams.steps(loop), {}
    if stack_compress:  # it needs the frames on the last axis
        options |= {"next_of": "obs", "stack_compress": "obs"}
        cycle = [
            step | {key: np.moveaxis(step[key], 0, -1).copy() for key in ("obs", "next_obs")}
            for step in cycle
        ]
    if loop.prioritized:
        options["alpha"] = ALPHA
    kind = cpprb.PrioritizedReplayBuffer if loop.prioritized else cpprb.ReplayBuffer
    columns = streams.flat(streams.columns(loop, cycle))
    buffer = peers.filled_cpprb(kind, loop.capacity, columns, loop.n_step, **options)
    upcoming = itertools.cycle(cycle)

    def add():
        step = next(upcoming)
        buffer.add(**step)
        if step["done"] is True:
            buffer.on_episode_end()

    def sample():
        batch = buffer.sample(loop.batch)
        return batch, discount(batch["done"], loop.n_step)

    if not loop.prioritized:
        return add, sample
    first, later = streams.priorities(loop)
    stored, later = buffer.get_stored_size(), itertools.cycle(later)
    buffer.update_priorities(np.arange(stored), first[:stored])

    def sample_and_update():
        batch = buffer.sample(loop.batch, BETA)
        buffer.update_priorities(batch["indexes"], next(later))
        return batch, discount(batch["done"], loop.n_step)

    return add, sample_and_update


def sb3(loop):
    from gymnasium.spaces import Box, Discrete
    from stable_baselines3.common.buffers import ReplayBuffer

    cycle, load = streams.steps(loop), loop.load
    spaces = Box(0, 255, load.obs_shape, load.obs_dtype), Box(-1, 1, (6,))
    if load == ATARI:
        spaces = spaces[0], Discrete(9)
    buffer = ReplayBuffer(
        loop.capacity, *spaces, "cpu", loop.width, handle_timeout_termination=False
    )
    arrays = buffer.observations, buffer.actions, buffer.next_observations
    for array, column in zip(
        (*arrays, buffer.rewards, buffer.dones), streams.columns(loop, cycle).values()
    ):
        array[...] = column.reshape(array.shape)
    buffer.full = True
    peers.giving_arrays(buffer)
    order = ("obs", "next_obs", "action", "reward", "done")
    upcoming = itertools.cycle([[np.asarray(step[key]) for key in order] for step in cycle])

    def learn():
        batch = buffer.sample(loop.batch)
        return batch, discount(batch.dones)

    return lambda: buffer.add(*next(upcoming), ()), learn


def tianshou(loop):
    """On Atari it stores each frame once, and stacks them as it reads."""
    from tianshou.data import Batch

    def as_batch(step):
        flags = {
            "terminated": step["done"],
            "truncated": step["done"] & False,
            "done": step["done"],
        }
        following = {"obs_next": step["next_obs"]} if "next_obs" in step else {}
        return Batch(obs=step["obs"], act=step["action"], rew=step["reward"], **flags, **following)

    cycle, kind, options = streams.steps(loop), "ReplayBuffer", {}
    if loop.load == ATARI:
        cycle = streams.without_next_obs(streams.newest_frames(cycle))
        options = {"stack_num": STACK, "ignore_obs_next": True}
    if loop.prioritized:
        kind, options = "PrioritizedReplayBuffer", {"alpha": ALPHA, "beta": BETA}
    if loop.num_envs:
        kind, options = "VectorReplayBuffer", {"buffer_num": loop.num_envs}
    stored = as_batch(streams.flat(streams.columns(loop, cycle)))
    buffer = peers.filled_tianshou(kind, stored, **options)
    upcoming = itertools.cycle([as_batch(step) for step in cycle])
    if loop.prioritized:
        first, later = streams.priorities(loop)
        buffer.update_weight(np.arange(loop.capacity), first)
        later = itertools.cycle(later)

    def learn():
        batch, rows = buffer.sample(loop.batch)
        if loop.prioritized:
            buffer.update_weight(rows, next(later))
        if loop.n_step > 1:
            return batch, peers.tianshou_n_step(buffer, rows, loop.n_step)
        return batch, discount(batch.terminated)

    return lambda: buffer.add(next(upcoming)), learn


def flashbax(loop):
    """The add and the draw are one jitted call that updates its state in place, so `add` only
    picks the step. The batch is left as JAX arrays."""
    import flashbax
    import jax

    cycle, length = streams.steps(loop), loop.window or loop.n_step + 1
    if loop.load == ATARI:  # a run of frames holds both stacks
        cycle, length = streams.newest_frames(cycle), STACK + 1
    cycle = streams.without_next_obs(cycle)
    sizes = {"add_batch_size": loop.width, "max_length_time_axis": loop.rows, "period": 1}
    sizes |= {"sample_batch_size": loop.batch, "sample_sequence_length": length}
    if loop.prioritized:
        make, sizes["priority_exponent"] = flashbax.make_prioritised_trajectory_buffer, ALPHA
    else:
        make = flashbax.make_trajectory_buffer
    buffer = make(min_length_time_axis=length, **sizes)
    lanes = {key: array.swapaxes(0, 1) for key, array in streams.columns(loop, cycle).items()}
    shapes = {key: (loop.width, 1, *array.shape[2:]) for key, array in lanes.items()}
    state = buffer.init({key: array[0, 0] for key, array in lanes.items()})
    state, key = jax.jit(buffer.add, donate_argnums=0)(state, lanes), jax.random.key(0)
    upcoming = itertools.cycle(
        [
            {name: np.asarray(step[name], lanes[name].dtype).reshape(shapes[name]) for name in step}
            for step in cycle
        ]
    )
    later, added = itertools.cycle(streams.priorities(loop)[1] if loop.prioritized else [()]), []
    update = jax.jit(buffer.set_priorities, donate_argnums=0) if loop.prioritized else None

    def add_and_draw(state, key, steps):
        for step in steps:
            state = buffer.add(state, step)
        key, use = jax.random.split(key)
        batch = buffer.sample(state, use)
        if loop.window:
            return state, key, batch, ()
        reward, discounts = 0.0, 1.0
        for step in range(-1 - loop.n_step, -1):
            reward += discounts * batch.experience["reward"][:, step]
            discounts *= GAMMA * ~batch.experience["done"][:, step]
        return state, key, batch, (reward, discounts)

    add_and_draw = jax.jit(add_and_draw, donate_argnums=0)

    def learn():
        nonlocal state, key
        state, key, batch, targets = add_and_draw(state, key, added)
        added.clear()
        if update:
            state = update(state, batch.indices, next(later))
        return jax.block_until_ready((state, batch, targets))[1:]

    return lambda: added.append(next(upcoming)), learn


def torchrl(loop):
    import torch
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, ReplayBuffer

    def as_tensors(arrays):
        tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
        return TensorDict(tensors, [len(arrays["obs"])])

    arrays = streams.columns(loop, streams.steps(loop))
    buffer = ReplayBuffer(storage=LazyTensorStorage(loop.capacity))
    buffer.extend(as_tensors(streams.flat(arrays)))
    upcoming = itertools.cycle(
        [as_tensors({key: array[row] for key, array in arrays.items()}) for row in range(256)]
    )

    def learn():
        batch = buffer.sample(loop.batch)
        return batch, GAMMA * ~batch["done"]

    return lambda: buffer.extend(next(upcoming)), learn
