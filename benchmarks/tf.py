"""Beside TF-Agents and TensorFlow Datasets, in their own environment, with NumPy 1.26."""

import itertools
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import episodic as ep
from benchmarks import files, metrics, workload
from benchmarks.harness import Job, environments
from benchmarks.workload import STANDARD


def their_statistics(num_envs):
    """One metric, the average return, where ours keeps six."""
    from tf_agents.metrics import py_metrics
    from tf_agents.trajectories.trajectory import Trajectory

    rows = workload.env_outputs(STANDARD, num_envs)
    kinds = [
        np.where(row[3], 2, np.where(before[3], 0, 1))
        for before, row in zip(rows[-1:] + rows, rows)
    ]
    steps = [
        Trajectory(kind, (), (), (), after, row[2], np.ones(num_envs))
        for kind, after, row in zip(kinds[-1:] + kinds, kinds, rows)
    ]
    metric, upcoming = (
        py_metrics.AverageReturnMetric(buffer_size=100, batch_size=num_envs),
        itertools.cycle(steps),
    )
    return lambda: metric(next(upcoming))


def their_bandit(num_envs):
    from tf_agents.bandits.environments import stationary_stochastic_py_environment as stationary

    rng = np.random.default_rng(0)
    arms = [lambda x, w=w: w.dot(x) + 0.1 * rng.standard_normal() for w in rng.random((10, 16))]
    env = stationary.StationaryStochasticPyEnvironment(
        lambda: rng.random((num_envs, 16), np.float32) * 2 - 1, arms, batch_size=num_envs
    )
    env.reset()
    return partial(env.step, np.arange(num_envs) % 10)


def their_loader(path):
    from tensorflow_datasets.d4rl.dataset_utils import generate_examples

    files.write_d4rl(path)
    return lambda: list(generate_examples(str(path)))


def jobs():
    for count in (1, 64, 4096):
        yield Job(
            f"episode statistics, {environments(count)}",
            {"": partial(metrics.our_statistics, count)},
            {
                "TF-Agents": partial(their_statistics, count),
                "pasted": partial(metrics.pasted_statistics, count),
            },
        )
    for count in (1, 1024, 4096):
        yield Job(
            f"linear bandit step, {environments(count)}",
            {"": partial(metrics.our_bandit, count)},
            {
                "TF-Agents": partial(their_bandit, count),
                "pasted": partial(metrics.pasted_bandit, count),
            },
        )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "d4rl.hdf5")
        yield Job(
            "load a gzip D4RL file",
            {"": lambda: partial(ep.load, files.write_d4rl(path))},
            {
                "TensorFlow Datasets": partial(their_loader, path),
                "h5py": lambda: partial(files.h5py_alone, files.write_d4rl(path)),
            },
            rounds=5,
        )
