"""What a load takes: memory, and threads."""

import json
import tracemalloc

import h5py
import numpy as np
import pytest
from layout_writers import LAYOUTS, make_episodes, write_layout
from support import flat_arrays, relative_peak_of_loading, run_python, write_hdf5

import episodic as ep


def with_peak(path, **options):
    ep.load(path, **options | {"episodes": [0]})  # so that imports are not counted
    tracemalloc.start()
    try:
        return ep.load(path, **options), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_many_minari_episodes_take_little_memory_beyond_their_arrays(tmp_path):
    path = write_layout(tmp_path, LAYOUTS["minari"](make_episodes([200])))
    with h5py.File(path, "a") as file:
        for number in range(1, 2000):
            file.copy("episode_0", f"episode_{number}")
    assert relative_peak_of_loading(path) < 1.3


@pytest.mark.parametrize("declared", [5, 4, 6, None, "5"])
def test_minaris_count_of_steps_is_only_a_hint(tmp_path, declared):
    path = write_layout(tmp_path, LAYOUTS["minari"](make_episodes([2, 3])))
    path.rename(tmp_path / "main_data.hdf5")
    (tmp_path / "metadata.json").write_text(json.dumps({"total_steps": declared}))
    assert ep.load(tmp_path).lengths.tolist() == [2, 3]


@pytest.mark.parametrize("container", ["plain", "gzip", "npz", "fortran"])
def test_a_few_episodes_of_a_flat_file_take_little_memory(tmp_path, container):
    obs = np.arange(40_000 * 32, dtype=np.float32).reshape(-1, 32)
    arrays = flat_arrays(40_000) | {"observations": obs, "timeouts": np.arange(40_000) % 5000 == 0}
    del arrays["next_observations"]
    path = tmp_path / "data.npz"
    if container in ("npz", "fortran"):
        np.savez(path, **arrays | {"observations": obs if container == "npz" else obs.copy("F")})
    else:
        write_hdf5(path, arrays, **{"compression": 1} if container == "gzip" else {})
    data, peak = with_peak(path, episodes=[8, 0])
    np.testing.assert_array_equal(data["obs"].values, obs[[*range(30_001, 35_001), 0]])
    assert peak < obs.nbytes * 0.7 or container == "fortran"


LATE = """
    import atexit, sys, threading
    import episodic as ep

    def load():
        print(ep.load(sys.argv[1])["obs"].values.sum(dtype=float), len(ep.load(sys.argv[2])))

    def outlive():
        threading.main_thread().join()
        load()

    threading.Thread(target=outlive).start()
    atexit.register(load)
"""


def test_compressed_files_load_at_exit_and_after_the_main_thread(tmp_path):
    arrays = flat_arrays(4000) | {"observations": np.ones((4000, 64)), "next_observations": None}
    path = write_hdf5(tmp_path / "big.hdf5", arrays, compression="gzip")
    folder = write_layout(tmp_path, LAYOUTS["dreamer"](make_episodes([2, 3])))
    assert run_python(LATE, path, folder).splitlines() == ["256000.0 2"] * 2


def test_a_damaged_chunk_is_refused_whichever_thread_finds_it(tmp_path):
    arrays = flat_arrays(4000) | {"observations": np.ones((4000, 64)), "next_observations": None}
    for row in (0, 3500):
        path = write_hdf5(tmp_path / "big.hdf5", arrays | {"observations": None})
        with h5py.File(path, "a") as file:
            stored = file.create_dataset(
                "observations", data=arrays["observations"], chunks=(500, 64), compression=1
            )
            stored.id.write_direct_chunk((row, 0), b"not deflated")
        with pytest.raises(ep.FormatError, match="observations"):
            ep.load(path)


def test_listing_many_episodes_holds_no_string_for_each(tmp_path):
    path = write_layout(tmp_path, LAYOUTS["minari"](make_episodes([3])))
    with h5py.File(path, "a") as file:
        for number in range(1, 10_000):
            file.id.links.create_hard(b"episode_%d" % number, file.id, b"episode_0")
    assert with_peak(path, episodes=[0])[1] < 10_000 * 80
