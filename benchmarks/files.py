"""Loading and saving, from the page cache. Saves include the same sync to disk on both sides."""

import functools
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import h5py
import numpy as np

import episodic as ep
from benchmarks import workload
from benchmarks.harness import Job
from benchmarks.workload import STANDARD, Workload

D4RL_KEYS = {
    "obs": "observations",
    "next_obs": "next_observations",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminals",
    "truncated": "timeouts",
}


def write_d4rl(path):
    """Compressed with h5py's automatic chunks, as the published files are."""
    if not path.exists():
        with h5py.File(path, "w") as file:
            for name, values in workload.steps(STANDARD).items():
                file.create_dataset(D4RL_KEYS[name], data=values, compression="gzip")
    return path


def write_minari(path):
    import minari
    from gymnasium.spaces import Box
    from minari.data_collector import EpisodeBuffer

    if not path.exists():
        os.environ["MINARI_DATASETS_PATH"] = str(path.parent)
        episodes = [
            EpisodeBuffer(
                seed=0,
                observations=np.vstack([e["obs"], e["final_obs"]]),
                actions=e["action"],
                rewards=e["reward"],
                terminations=e["terminated"],
                truncations=e["truncated"],
                infos={},
            )
            for e in workload.episodes(STANDARD)
        ]
        minari.create_dataset_from_buffers(
            path.name, episodes, observation_space=Box(-9, 9, (17,)), action_space=Box(-9, 9, (6,))
        )
    return path


def write_robomimic(path):
    if not path.exists():
        with h5py.File(path, "w") as file:
            for number, e in enumerate(workload.episodes(STANDARD)[:300]):
                arrays = {"actions": e["action"], "rewards": e["reward"], "dones": e["terminated"]}
                arrays |= {
                    f"{key}/part{n}": e["obs"] for key in ("obs", "next_obs") for n in range(4)
                }
                for key, values in arrays.items():
                    file[f"data/demo_{number}/{key}"] = values
    return path


def write_ogbench(path):
    if not path.exists():
        steps = workload.steps(Workload(999 * 1001, shortest=1001, longest=1001))
        ends = steps["terminated"] | steps["truncated"]
        np.savez_compressed(
            path, observations=steps["obs"], actions=steps["action"], terminals=ends
        )
    return path


def write_dreamer(path):
    if not path.exists():
        path.mkdir()
        rng = np.random.default_rng(0)
        for number in range(40):
            frames = rng.integers(0, 4, (201, 16, 16, 3), np.uint8).repeat(4, 1).repeat(4, 2)
            np.savez_compressed(
                path / f"{number}.npz",
                image=frames,
                action=np.zeros((201, 6)),
                reward=np.zeros(201),
            )
    return path


def h5py_alone(path):
    arrays = {}
    with h5py.File(path) as file:
        file.visititems(
            lambda name, node: (
                arrays.update({name: node[()]}) if isinstance(node, h5py.Dataset) else None
            )
        )
    return arrays


def minari_alone(path):
    import minari

    return list(minari.MinariDataset(path / "data").iterate_episodes())


def bare_reads(path):
    """Just opening the four arrays of each episode, asking for their shapes, types and layouts,
    and reading them, by h5py's quickest calls."""
    room, kind = np.empty(10**5), h5py.h5t.NATIVE_FLOAT
    with h5py.File(path / "data" / "main_data.hdf5", rdcc_nslots=31) as file:
        for name in file.id:
            for key in (b"observations", b"actions", b"rewards", b"terminations"):
                array = h5py.h5d.open(file.id, name + b"/" + key)
                array.get_type(), array.get_create_plist()
                array.read(h5py.h5s.ALL, h5py.h5s.ALL, room[: np.prod(array.shape)], kind)


def ogbench_alone(path):
    arrays = dict(np.load(path))
    return {key: values[~arrays["terminals"]] for key, values in arrays.items()}


def dreamer_alone(path):
    episodes = [dict(np.load(file)) for file in sorted(path.iterdir())]
    return {key: np.concatenate([each[key] for each in episodes]) for key in episodes[0]}


def reading(name, write, path, peer, read, target=1):
    return Job(
        f"load {name}",
        {"": lambda: partial(ep.load, write(path))},
        {peer: lambda: partial(read, write(path))},
        target,
        rounds=5,
    )


def two_gigabytes(folder):
    @functools.cache
    def buffer():
        made = ep.Buffer(200_000, 4, "disabled")
        for _ in range(21):
            made.extend(workload.episodes(Workload(10_000, (10_000,), "uint8")))
        return made

    def save_numpy():
        with open(folder / "new.npy", "wb") as file:
            for column in buffer().store.columns.values():
                np.save(file, column)
            file.flush()
            os.fsync(file.fileno())
        os.replace(folder / "new.npy", folder / "buffer.npy")

    def load_numpy():
        with open(folder / "buffer.npy", "rb") as file:
            return [np.load(file) for _ in buffer().store.columns]

    def save():
        ep.save(folder / "buffer.h5", buffer())

    def after(prepare, call):
        prepare()
        return call

    load = partial(ep.load, folder / "buffer.h5")
    yield Job(
        "save a 2 GB buffer",
        {"": lambda: save},
        {"np.save": lambda: save_numpy},
        1 / 1.5,
        rounds=3,
        memory=True,
    )
    yield Job(
        "load a 2 GB buffer",
        {"": partial(after, save, load)},
        {"np.load": partial(after, save_numpy, load_numpy)},
        1 / 1.5,
        rounds=5,
        memory=True,
    )


def python(code, *arguments):
    """A new process, with compiled modules cached as they are after any install."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    return partial(
        subprocess.run, [sys.executable, "-c", code, *arguments], check=True, capture_output=True
    )


UNDER_A_CAP = """
import resource, sys, numpy.random, h5py, episodic as ep
if sys.argv[2] == "capped":
    used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + 40_000_000,) * 2)
sampler = ep.Sampler(ep.load(sys.argv[1], mmap=sys.argv[2] == "capped"), ep.Windows(32))
for _ in range(2000):
    sampler.sample(256)
"""
SUMMARY = """
import sys, h5py, numpy as np
with h5py.File(sys.argv[1]) as file:
    arrays = {key: file[key][()] for key in file}
ends = np.flatnonzero(arrays["terminals"] | arrays["timeouts"])[:-1] + 1
print(np.mean([part.sum() for part in np.split(arrays["rewards"], ends)]))
print([np.isfinite(values).all() for values in arrays.values()])
"""
CONVERT = """
import os, sys, h5py
with h5py.File(sys.argv[1]) as old, open(sys.argv[2], "w+b") as file:
    with h5py.File(file, "w") as new:
        for key in old:
            new[key] = old[key][()]
    os.fsync(file.fileno())
"""
COMMAND = "from episodic.cli import main; raise SystemExit(main())"


def jobs():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flat, native, out = folder / "d4rl.hdf5", folder / "native.h5", folder / "out.h5"
        job = reading("a gzip D4RL file", write_d4rl, flat, "h5py alone", h5py_alone)
        job.memory = job.on_page = True
        yield job
        job = reading("Minari", write_minari, folder / "walk-v0", "minari", minari_alone, 2)
        job.on_page = True
        job.floors = {"bare HDF5 calls": lambda: partial(bare_reads, folder / "walk-v0")}
        yield job
        yield reading("robomimic", write_robomimic, folder / "demos.hdf5", "h5py alone", h5py_alone)
        yield reading("OGBench", write_ogbench, folder / "goals.npz", "np.load", ogbench_alone)
        yield reading(
            "a Dreamer folder", write_dreamer, folder / "episodes", "np.load", dreamer_alone
        )

        def command(name, ours, theirs):
            return Job(
                name,
                {"": lambda: python(COMMAND, *ours)},
                {"h5py script": lambda: write_d4rl(flat) and python(*theirs)},
                rounds=3,
            )

        yield command("episodic info", ["info", flat], [SUMMARY, flat])
        yield command("episodic check", ["check", flat], [SUMMARY, flat])
        yield command("episodic convert", ["convert", flat, out, "--force"], [CONVERT, flat, out])
        yield Job(
            "import episodic",
            {"": lambda: python("import episodic")},
            {"import numpy": lambda: python("import numpy")},
            allowance=0.030,
            rounds=21,
        )
        if sys.platform == "linux":
            ep.save(native, workload.episodes(STANDARD))
            yield Job(
                "open a 98 MB file mapped, with 40 MB of memory, and draw 2,000 batches",
                {"": lambda: python(UNDER_A_CAP, native, "capped")},
                {"ourselves, in memory": lambda: python(UNDER_A_CAP, native, "free")},
                1 / 1.5,
                rounds=5,
            )
        yield from two_gigabytes(folder)
