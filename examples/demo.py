"""Load a D4RL-format file, summarize it, and sample windows. With no file, it writes a toy one."""

import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

import episodic as ep
from episodic.cli import main as command_line


def write_toy_file(path, episodes=500, limit=60):
    """A point walks noisily towards the origin, until it arrives or time runs out."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(episodes):
        position = rng.uniform(0.3, 1, 2) * rng.choice([-1, 1], 2)
        for t in range(1, limit + 1):
            action = -0.05 * position + rng.normal(0, 0.02, 2)
            distance = np.linalg.norm(position + action)
            arrived = distance < 0.05
            rows.append((position, action, -distance, position + action, arrived, t == limit))
            position = position + action
            if arrived:
                break
    keys = ["observations", "actions", "rewards", "next_observations", "terminals", "timeouts"]
    with h5py.File(path, "w") as file:
        for key, column in zip(keys, map(np.array, zip(*rows))):
            file[key] = column if column.dtype == bool else column.astype(np.float32)


def show(path):
    if command_line(["info", str(path)]):
        sys.exit(2)
    data = ep.load(path)
    if not len(data):
        return
    length = min(32, int(data.lengths.max()))
    sampler = ep.Sampler(data, ep.Windows(length), seed=0)

    batch = sampler.sample(256)
    print(f"\nA batch of 256 windows of {length} steps:")
    for name, values in batch.items():
        shown = f"{values.dtype}{list(values.shape)}" if hasattr(values, "shape") else list(values)
        print(f"  {name!a:<14}{shown}")
    episode, timestep = data.locate(batch["id"][0])
    print(f"The first starts at timestep {timestep} of episode {episode}.")

    began, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < 0.25:
        count += len(sampler.sample(256)["id"])
    print(f"\nSampling rate: {count / elapsed:,.0f} windows a second.")


if len(sys.argv) > 1:
    show(sys.argv[1])
else:
    with tempfile.TemporaryDirectory() as folder:
        write_toy_file(Path(folder, "toy.hdf5"))
        show(Path(folder, "toy.hdf5"))
