"""Statistics and bandits beside pasted NumPy. The suite `tf` adds TF-Agents."""

import collections
import itertools
from functools import partial

import numpy as np

import episodic as ep
from benchmarks import workload
from benchmarks.harness import Job, environments
from benchmarks.workload import STANDARD


def our_statistics(num_envs):
    stats = ep.EpisodeStats(100, num_envs, "next_step")
    upcoming = itertools.cycle([row[2:] for row in workload.env_outputs(STANDARD, num_envs)])
    return lambda: stats.update(*next(upcoming))


def pasted_statistics(num_envs):
    returns, lengths = np.zeros((2, num_envs))
    recent = collections.deque(maxlen=100)
    upcoming = itertools.cycle(workload.env_outputs(STANDARD, num_envs))

    def update():
        _, _, reward, terminated, truncated = next(upcoming)
        returns[:] += reward
        lengths[:] += 1
        for env in np.flatnonzero(terminated | truncated):
            recent.append((returns[env], lengths[env]))
            returns[env] = lengths[env] = 0

    return update


def our_bandit(num_envs):
    env = ep.bandits.Linear(10, 16, num_envs, seed=0)
    return partial(env.step, np.arange(num_envs) % 10)


def pasted_bandit(num_envs):
    rng, action, envs = np.random.default_rng(0), np.arange(num_envs) % 10, np.arange(num_envs)
    weights = rng.standard_normal((16, 10))

    def step():
        obs = rng.uniform(-1, 1, (num_envs, 16)).astype(np.float32)
        means = obs @ weights
        return (
            obs,
            means[envs, action] + rng.normal(0, 0.1, num_envs),
            means.max(1) - means[envs, action],
        )

    return step


def linucb():
    env = ep.bandits.Linear(10, 16, 256, seed=0)
    obs, action = env.obs, np.arange(256) % 10
    reward = env.step(action)[1]

    def ours():
        policy = ep.bandits.LinUCB(10, 16, 256, shared=True)
        return lambda: (policy.act(obs), policy.update(obs, action, reward))

    def mabwiser():
        from mabwiser.mab import MAB, LearningPolicy

        policy = MAB(list(range(10)), LearningPolicy.LinUCB())
        policy.fit(action, reward, obs)
        return lambda: (policy.predict(obs), policy.partial_fit(action, reward, obs))

    return Job("LinUCB, act and update, 256", {"": ours}, {"MABWiser": mabwiser}, 2)


def moments():
    obs = workload.env_outputs(STANDARD, 64)[0][1]

    def gymnasium():
        from gymnasium.wrappers.utils import RunningMeanStd

        return partial(RunningMeanStd(shape=(17,)).update, obs)

    return Job(
        "running mean and variance, 64 x 17",
        {"": lambda: partial(ep.metrics.RunningMeanVar(17).update, obs)},
        {"Gymnasium": gymnasium},
    )


def jobs():
    for count in (1, 64, 4096):
        yield Job(
            f"episode statistics, {environments(count)}",
            {"": partial(our_statistics, count)},
            {"pasted": partial(pasted_statistics, count)},
            on_page=count == 64,
        )
    for count in (1, 1024, 4096):
        yield Job(
            f"linear bandit step, {environments(count)}",
            {"": partial(our_bandit, count)},
            {"pasted": partial(pasted_bandit, count)},
        )
    yield linucb()
    yield moments()
