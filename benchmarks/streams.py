"""A training loop's settings, and the cycle of steps that all its contenders are fed."""

from dataclasses import dataclass

import numpy as np

from benchmarks import workload
from benchmarks.workload import STANDARD, Workload

GAMMA, ALPHA, BETA = 0.99, 0.6, 0.4
STACK = 4
ATARI = Workload(20_000, (STACK, 84, 84), "uint8")


@dataclass(frozen=True)
class Loop:
    """One turn is `adds` adds, one batch and, if it is prioritized, one update."""

    batch: int
    num_envs: int | None = None
    adds: int = 1
    prioritized: bool = False
    n_step: int = 1
    window: int | None = None  # the batch holds runs of this many steps, not transitions
    load: Workload = STANDARD

    @property
    def width(self):
        return self.num_envs or 1

    @property
    def rows(self):
        """The steps that are stored for each environment."""
        return self.load.steps // self.width

    @property
    def capacity(self):
        return self.rows * self.width


@workload.cached
def atari_steps():
    """About 2,000 steps of random play in Ms. Pac-Man, in whole episodes, as DQN sees them."""
    import ale_py
    import gymnasium as gym

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = gym.wrappers.AtariPreprocessing(gym.make("ALE/MsPacman-v5", frameskip=1))
    env, rng = gym.wrappers.FrameStackObservation(env, STACK), np.random.default_rng(0)
    played = []
    while len(played) < 2000:
        obs, done = env.reset(seed=len(played))[0], False
        while not done:
            action = rng.integers(env.action_space.n)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            done = bool(terminated or truncated)
            played.append(as_step(obs, action, next_obs, float(reward), done))
            obs = next_obs
    env.close()
    return played


def as_step(obs, action, next_obs, reward, done):
    return {"obs": obs, "action": action, "next_obs": next_obs, "reward": reward, "done": done}


def steps(loop):
    """The cycle, with the keys of `as_step`. Without `num_envs`, there is no batch axis."""
    if loop.load == ATARI:
        return atari_steps()
    outputs = workload.env_outputs(loop.load, loop.num_envs)
    return [as_step(last[1], *now[:4]) for last, now in zip(outputs[-1:] + outputs, outputs)]


def newest_frames(cycle):
    """The same steps with one frame in place of each stack."""
    return [step | {key: step[key][-1] for key in ("obs", "next_obs")} for step in cycle]


def without_next_obs(cycle):
    return [{key: value for key, value in step.items() if key != "next_obs"} for step in cycle]


def columns(loop, cycle):
    """New arrays `[rows, width, ...]`, filled by repeating the cycle."""
    filled = {}
    for key in cycle[0]:
        column = np.array([step[key] for step in cycle], np.float32 if key == "reward" else None)
        column = column if loop.num_envs else column[:, None]
        filled[key] = column.take(np.arange(loop.rows), 0, mode="wrap")
    return filled


def flat(arrays):
    """Views with the first two axes joined."""
    return {key: array.reshape(-1, *array.shape[2:]) for key, array in arrays.items()}


def priorities(loop):
    """A first priority for each stored step, and a list of new ones for the batches."""
    rng = np.random.default_rng(2)
    return rng.exponential(1, loop.capacity), list(rng.exponential(1, (2000, loop.batch)))
