"""The data that every contender is given, and our sources filled with it."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np

import episodic as ep


@dataclass(frozen=True)
class Workload:
    steps: int = 1_000_000
    obs_shape: tuple = (17,)
    obs_dtype: str = "float32"
    shortest: int = 50
    longest: int = 1000
    obs_parts: int = 0  # if not 0, the observation is a dict of this many arrays
    room: int = 1  # a buffer's capacity, in multiples of `steps`


STANDARD = Workload()
FRAMES = Workload(100_000, (84, 84), "uint8")


CACHES = []


def cached(function):
    """Keeps the function's results until `forget`."""
    CACHES.append(functools.cache(function))
    return CACHES[-1]


def forget():
    for function in CACHES:
        function.cache_clear()


def map_parts(function, obs):
    """Applies the function to an observation, or to each part of a dict of them."""
    if isinstance(obs, dict):
        return {name: function(part) for name, part in obs.items()}
    return function(obs)


def observations(load, count, rng):
    def one():
        if load.obs_dtype == "uint8":
            return rng.integers(0, 256, (count, *load.obs_shape), np.uint8)
        return rng.standard_normal((count, *load.obs_shape), np.float32)

    return {f"part{number}": one() for number in range(load.obs_parts)} or one()


@cached
def steps(load):
    """Flat steps with `next_obs`, as D4RL has them. Episodes terminate and time out in turn."""
    rng = np.random.default_rng(0)
    ends = rng.integers(load.shortest, load.longest + 1, load.steps // load.shortest + 1).cumsum()
    ends = np.append(ends[ends < load.steps], load.steps) - 1
    terminated, truncated = np.zeros((2, load.steps), bool)
    terminated[ends[::2]] = truncated[ends[1::2]] = True
    obs = observations(load, load.steps, rng)

    def following(leaf):
        shifted = np.roll(leaf, -1, 0)
        shifted[ends] = leaf[ends] + 1
        return shifted

    return {
        "obs": obs,
        "next_obs": map_parts(following, obs),
        "action": rng.standard_normal((load.steps, 6), np.float32),
        "reward": rng.standard_normal(load.steps, np.float32),
        "terminated": terminated,
        "truncated": truncated,
    }


@cached
def episodes(load):
    return ep.Episodes.from_steps(steps(load))


@cached
def env_outputs(load, num_envs):
    """A cycle of `(action, next_obs, reward, terminated, truncated)` for an environment, with
    Python scalars, or for `num_envs` of them. No end directly follows another."""
    rng, width = np.random.default_rng(1), num_envs or 1
    count = max(64, min(4096, 2**22 // (width * int(np.prod(load.obs_shape)))))
    ended = rng.random((count, width)) < 2 / (load.shortest + load.longest)
    ended[count // 2, 0] |= not ended.any()
    ended &= ~np.roll(ended, 1, 0)
    rows = []
    for ends in ended:
        obs, action = observations(load, width, rng), rng.standard_normal((width, 6), np.float32)
        row = (action, obs, rng.standard_normal(width, np.float32), ends, np.zeros(width, bool))
        if num_envs is None:
            obs = map_parts(lambda leaf: leaf[0], obs)
            row = (action[0], obs, float(row[2][0]), bool(ends[0]), False)
        rows.append(row)
    return rows


def adder(buffer, load):
    """Starts the buffer, and returns a function that adds the next step."""
    rows = env_outputs(load, buffer.num_envs)
    buffer.start(rows[0][1])
    upcoming = itertools.cycle(rows)

    def add_many():
        buffer.add(*next(upcoming))

    def add_one():
        action, obs, reward, terminated, truncated = next(upcoming)
        buffer.add(action, obs, reward, terminated, truncated)
        if terminated:
            buffer.start(obs)

    return add_many if buffer.num_envs else add_one


def filled_buffer(load, num_envs):
    """Full and wrapped, unless the workload leaves room."""
    buffer = ep.Buffer(load.steps * load.room, num_envs, "next_step" if num_envs else None)
    data = episodes(load)
    if load.room == 1:
        buffer.extend(data[: len(data) * 3 // 7])
    buffer.extend(data)
    return buffer


shared_buffer = cached(filled_buffer)
