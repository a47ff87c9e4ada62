"""A folder of episodes that are appended one by one, against a folder of npz files."""

import itertools
import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import episodic as ep
from benchmarks import workload
from benchmarks.harness import Job

FILES, LENGTH, BATCH = 1000, 20, 256
NPZ = "pasted npz files"


def episode():
    rng = np.random.default_rng(0)
    return {
        "obs": rng.integers(0, 256, (LENGTH + 1, 32, 32, 3), np.uint8),
        "action": rng.random((LENGTH, 6), np.float32),
        "reward": rng.random(LENGTH, np.float32),
    }


def npz_appender(folder):
    """As safe as `append`: a file has its name only once it is whole and on the disk."""
    numbers = itertools.count()

    def append(arrays):
        with open(folder / ".new", "wb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        os.rename(folder / ".new", folder / f"{next(numbers):09}.npz")
        descriptor = os.open(folder, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)

    return append


@workload.cached
def recorded(kind, use):
    """A full folder, the call that appends to it, and the object that keeps it on the disk."""
    keeper = tempfile.TemporaryDirectory(prefix=f"episodic-{use}-")
    folder = Path(keeper.name)
    append = partial(npz_appender(folder) if kind == NPZ else partial(ep.append, folder), episode())
    for _ in range(FILES):
        append()
    return folder, append, keeper


def our_data():
    return partial(ep.load, recorded("ours", "read")[0], mmap=True)


def npz_index():
    folder = recorded(NPZ, "read")[0]

    def index():
        paths, lengths = sorted(folder.glob("*.npz")), []
        for path in paths:
            with np.load(path) as file:
                lengths.append(len(file["reward"]))
        return paths, np.cumsum([0, *lengths])

    return index


def npz_batches():
    (paths, offsets), rng = npz_index()(), np.random.default_rng(0)

    def sample():
        steps, rows = [], rng.integers(0, offsets[-1], BATCH)
        for row, number in zip(rows, offsets.searchsorted(rows, "right") - 1):
            with np.load(paths[number]) as file:
                at = row - offsets[number]
                steps.append((*file["obs"][at : at + 2], file["action"][at], file["reward"][at]))
        return [np.stack(field) for field in zip(*steps)]

    return sample


def jobs():
    yield Job(
        f"append an episode to a folder of {FILES:,}",
        {"": lambda: recorded("ours", "write")[1]},
        {NPZ: lambda: recorded(NPZ, "write")[1]},
        rounds=5,
    )
    yield Job(f"open a folder of {FILES:,} files", {"": our_data}, {NPZ: npz_index}, rounds=3)
    yield Job(
        f"{BATCH} transitions from a folder of {FILES:,} files",
        {"": lambda: partial(ep.Sampler(our_data()(), ep.Transitions(), seed=0).sample, BATCH)},
        {NPZ: npz_batches},
        rounds=5,
        on_page=True,
    )
