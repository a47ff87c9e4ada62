"""Files that are damaged, or that ask for more than a dataset should. All are made here."""

import io
import sys
import zipfile

import h5py
import numpy as np
import pytest
from support import flat_arrays, nested, run_python, write_hdf5

import episodic as ep

ROWS = np.arange(3.0)
EPISODE = {
    "observations": ROWS,
    "actions": ROWS[1:],
    "rewards": ROWS[1:],
    "terminations": [False, True],
    "truncations": [False, False],
}
LAYOUTS = {
    "actions": flat_arrays(),
    "episode_0/actions": {f"episode_0/{key}": value for key, value in EPISODE.items()},
    "data/demo_0/actions": {"data/demo_0/actions": ROWS},
}


def external_link(file, key, other):
    file[key] = h5py.ExternalLink(str(other), "/actions")


def soft_link_through_one(file, key, other):
    file["zz"] = h5py.ExternalLink(str(other), "/")
    file[key] = h5py.SoftLink("/zz/actions")


def external_storage(file, key, other):
    file.create_dataset(key, (6,), np.uint8, external=[(str(other), 0, 6)])


def virtual_dataset(file, key, other):
    layout = h5py.VirtualLayout((6, 1), np.float32)
    layout[:] = h5py.VirtualSource(other, "actions", (6, 1))
    file.create_virtual_dataset(key, layout)


@pytest.mark.parametrize("key", LAYOUTS)
@pytest.mark.parametrize(
    "reach", [external_link, soft_link_through_one, external_storage, virtual_dataset]
)
def test_nothing_is_read_from_outside_the_file(tmp_path, key, reach):
    path = write_hdf5(tmp_path / "data.hdf5", LAYOUTS[key] | {key: None})
    with h5py.File(path, "a") as file:
        reach(file, key, write_hdf5(tmp_path / "other.hdf5", flat_arrays()))
    with pytest.raises(ep.FormatError, match="reaches outside the file"):
        ep.load(path)


@pytest.mark.parametrize("reach", [external_storage, virtual_dataset])
@pytest.mark.parametrize(
    ("key", "beside"), [("episode_0/actions", "notes"), ("data/demo_0/actions", "data/notes")]
)
def test_an_array_beside_the_episodes_may_not_reach_outside_either(tmp_path, key, beside, reach):
    path = write_hdf5(tmp_path / "data.hdf5", LAYOUTS[key])
    with h5py.File(path, "a") as file:
        reach(file, beside, write_hdf5(tmp_path / "other.hdf5", flat_arrays()))
    with pytest.raises(ep.FormatError, match="reaches outside the file"):
        ep.load(path)


def test_a_loop_of_links_is_refused_and_a_link_to_an_array_is_read(tmp_path):
    path = write_hdf5(tmp_path / "data.hdf5", flat_arrays() | {"infos/x": np.ones(6)})
    with h5py.File(path, "a") as file:
        file["costs"] = h5py.SoftLink("/rewards")
    assert "costs" in ep.load(path)
    with h5py.File(path, "a") as file:
        file["infos/again"] = file["infos"]
    with pytest.raises(ep.FormatError, match="second link to a group"):
        ep.load(path)


@pytest.mark.parametrize("key", LAYOUTS)
def test_a_declared_size_beyond_memory_is_refused(tmp_path, key):
    path = write_hdf5(tmp_path / "data.hdf5", LAYOUTS[key])
    with pytest.raises(ep.FormatError, match="raise max_bytes="):
        ep.load(path, max_bytes=10)
    with h5py.File(path, "a") as file:
        shape = (len(file.pop(key)), 2**40)
        file.create_dataset(key, shape, np.float32, chunks=(1, 1024))
    with pytest.raises(ep.FormatError, match=f"it declares .* most of all in {key}"):
        ep.load(path)


@pytest.mark.parametrize(
    "keys",
    [
        ["observations", "actions", "terminals"],
        ["observations", "actions", "rewards", "terminals"],
        ["action", "reward"],
    ],
)
@pytest.mark.parametrize(("shape", "cause"), [((2**40,), "it declares"), ((99,), "not its size")])
def test_an_npz_header_is_not_trusted(tmp_path, keys, shape, cause):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
        for key in keys:
            archive.writestr(f"{key}.npy", header.getvalue())
    with pytest.raises(ep.FormatError, match=cause):
        ep.load(tmp_path / "data.npz")


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("key", ["infos", "metadata/x", "terminals"])
def test_a_pickle_is_never_loaded(tmp_path, key):
    np.savez(
        tmp_path / "data.npz", **flat_arrays() | {key: np.array([Touch(tmp_path / "ran")] * 6)}
    )
    with pytest.raises(ep.FormatError, match="pickled"):
        ep.load(tmp_path / "data.npz")
    assert not (tmp_path / "ran").exists()


def test_cut_short_and_foreign_files_say_what_they_are(tmp_path):
    np.savez(tmp_path / "whole.npz", **flat_arrays())
    for content, cause in (
        (write_hdf5(tmp_path / "whole", flat_arrays()).read_bytes()[:-10], "incomplete"),
        ((tmp_path / "whole.npz").read_bytes()[:-30], "incomplete"),
        (
            write_hdf5(tmp_path / "weights", {"layer": ROWS}).read_bytes(),
            "layout is unknown.*layer",
        ),
        (b"<!DOCTYPE html>", "neither HDF5 nor npz.*DOCTYPE"),
        (b"", "empty"),
    ):
        (tmp_path / "data").write_bytes(content)
        with pytest.raises(ep.FormatError, match=cause):
            ep.load(tmp_path / "data")


MUTATE = """
    import pathlib, resource, signal, sys
    import numpy as np, episodic as ep
    path = pathlib.Path(sys.argv[1])
    ep.load(path)
    used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + 2**30,) * 2)
    whole, refused = np.frombuffer(path.read_bytes(), np.uint8), 0
    busy = np.flatnonzero(np.convolve(whole != 0, np.ones(5), "same"))
    for seed in range(int(sys.argv[2])):
        rng, mutated = np.random.default_rng(seed), whole.copy()
        mutated[rng.choice(busy, 1 + seed % 3)] = rng.integers(256, size=1 + seed % 3)
        path.write_bytes(mutated.tobytes())
        print("seed", seed, flush=True)
        signal.alarm(10)
        try:
            data = ep.load(path, max_bytes=2**26)
            assert sum(len(episode["terminated"]) for episode in data) == data.num_steps
        except ep.FormatError:
            refused += 1
    print(refused)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
@pytest.mark.parametrize("layout", ["episodic", "d4rl", "minari", "robomimic", "npz", "dreamer"])
def test_mutated_files_load_cleanly_or_are_refused(tmp_path, layout):
    path = tmp_path / ("data-v0" if layout == "minari" else "data.npz")
    if layout in ("episodic", "minari"):
        ep.save(path, ep.Episodes.from_list([nested(2), nested(3)]), layout)
        path = path / "data" / "main_data.hdf5" if layout == "minari" else path
    elif layout == "d4rl":
        write_hdf5(
            path, flat_arrays() | {"metadata/name": "SAC", "notes": ["a"] * 6}, compression="gzip"
        )
    elif layout == "robomimic":
        write_hdf5(
            path,
            {
                f"data/demo_{n}/{key}": ROWS
                for n in (0, 1)
                for key in ("actions", "obs/x", "next_obs/x")
            },
        )
        with h5py.File(path, "a") as file:
            file["data"].attrs["env_args"] = "{}"
    else:
        np.savez_compressed(
            path,
            **flat_arrays()
            if layout == "npz"
            else dict.fromkeys(["image", "action", "reward"], ROWS),
        )
    assert int(run_python(MUTATE, path, 200).split()[-1]) > 10
