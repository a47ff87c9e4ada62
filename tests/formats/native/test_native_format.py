import json
import pickle
import shutil
import struct
import sys
import threading
import tracemalloc
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from saved_run import advance, make_run
from support import assert_same, everything, feed, flat_arrays, model_of, run_python, write_hdf5

import episodic as ep

FORMAT_1 = Path(__file__).with_name("format_1.h5")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")


def test_a_loaded_run_goes_on_as_an_unbroken_one(tmp_path):
    run = make_run()
    for _ in range(4):
        ep.save(tmp_path / "run.h5", run)
        run = ep.load(tmp_path / "run.h5")
        advance(run, 5)
    unbroken = make_run()
    advance(unbroken, 20)
    assert run["sampler"].source is run["goals"].source
    assert_same(advance(run, 30), advance(unbroken, 30))


def test_format_1_opens_whole():
    saved, made = ep.load(FORMAT_1), make_run()
    assert_same(saved["nested"], made["nested"])
    assert_same(saved["mix"].samplers[0].source, made["mix"].samplers[0].source)
    assert saved["plain"][0][0].tolist() == ["é"] and saved["plain"][1].dtype == np.float32
    assert_same(advance(saved, 30), advance(made, 30))


DTYPES = st.sampled_from(["?", "u1", "i8", ">i2", "f2", "f8", "c8", "S3", "U2"])
LEAVES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.binary()
    | arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
)


@settings(max_examples=80)
@given(
    st.recursive(
        LEAVES,
        lambda inner: st.dictionaries(st.text(max_size=3), inner) | st.tuples(inner, inner),
        max_leaves=6,
    )
)
def test_any_plain_value_survives(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "value.h5"
    ep.save(path, value)
    assert_same(ep.load(path), value)


def test_buffers_survive_at_every_stage_and_store_only_what_they_use(tmp_path):
    buffer = ep.Buffer(10**6, spec={"action": ep.Spec((), np.int8)})
    for stage in (
        lambda b: b.start(np.zeros(9)),
        lambda b: b.add(1, np.ones(9), 1, False, False),
        lambda b: b.clear(),
        lambda b: b.add(2, np.ones(9), 1, True, False),
        len,
    ):
        ep.save(tmp_path / "buffer.h5", ep.Sampler(buffer, ep.Transitions(), ep.Prioritized()))
        buffer = ep.load(tmp_path / "buffer.h5").source
        stage(buffer)
    assert_same(buffer.episodes(partial=True)["action"].values, np.array([2], np.int8))
    assert (tmp_path / "buffer.h5").stat().st_size < 50_000


def test_h5py_alone_reads_the_file(tmp_path):
    data = model_of([2, 3]).as_episodes()
    ep.save(tmp_path / "data.h5", {"my/data": data})
    with h5py.File(tmp_path / "data.h5") as file:
        assert json.loads(file[".manifest"][()])["objects"][0]["class"] == "Episodes"
        group = file["my%2Fdata"]
        assert group["offsets"][()].tolist() == [0, 2, 5] and group["final/obs"][()].tolist() == [
            2,
            1003,
        ]
        assert_same(group["steps/truncated"][()], data["truncated"].values)


def test_every_flipped_byte_and_every_cut_is_noticed(tmp_path):
    path = tmp_path / "small.h5"
    ep.save(path, {"x": np.arange(600), "y": "text"})
    whole = path.read_bytes()
    damaged = [
        whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in range(len(whole))
    ]
    for content in [*damaged, *(whole[:at] for at in range(0, len(whole), 37)), whole + b"\0"]:
        path.write_bytes(content)
        with pytest.raises(ep.FormatError, match="small.h5"):
            ep.load(path)


def test_the_cause_is_named(tmp_path):
    whole, path = FORMAT_1.read_bytes(), tmp_path / "run.h5"
    for content, cause in (
        (whole[:8] + struct.pack("<I", 3) + whole[12:], "version 3, newer.*upgrade"),
        (whole[:-9], "incomplete"),
    ):
        path.write_bytes(content)
        with pytest.raises(ep.FormatError, match=cause):
            ep.load(path)
    with pytest.raises(ep.FormatError, match="max_bytes"):
        ep.load(FORMAT_1, max_bytes=100)
    with pytest.raises(FileNotFoundError):
        ep.load(tmp_path / "absent.h5")


@pytest.mark.parametrize("value", [{"net": object()}, {object(): 2}, np.array([None])])
def test_nothing_is_pickled(tmp_path, value):
    with pytest.raises(TypeError, match="cannot be saved"):
        ep.save(tmp_path / "x.h5", value)
    assert not list(tmp_path.iterdir())


def test_a_mapped_dataset_is_sampled_and_pickled_without_a_copy(tmp_path):
    path, data = (
        tmp_path / "data.h5",
        ep.Episodes.from_steps({"obs": np.arange(800_000).reshape(-1, 8), "x": np.ones(10**5)}),
    )
    ep.save(path, data)
    mapped = ep.load(path, mmap=True, fields=["obs"])
    sent = ForkingPickler.dumps(ep.Sampler(mapped.with_fields(), ep.Windows(4), seed=0))
    assert len(sent) < data.nbytes / 20 and "x" not in mapped
    assert_same(
        pickle.loads(sent).sample(9),
        ep.Sampler(data.select(["obs"]), ep.Windows(4), seed=0).sample(9),
    )

    ep.save(path, mapped[:0])
    assert mapped[0]["obs"][-1, -1] == 799_999  # the old file lives on for those who mapped it
    with pytest.raises(ValueError, match="has changed since it was mapped"):
        pickle.loads(sent)


def test_verify_checks_a_mapped_file(tmp_path):
    path = tmp_path / "data.h5"
    ep.save(path, ep.Episodes.from_steps({"x": np.full(9, 7777)}))
    path.write_bytes(path.read_bytes().replace(np.int64(7777).tobytes(), bytes(8), 1))
    with pytest.raises(ep.FormatError, match="/steps/x: its checksum"):
        ep.load(path, mmap=True, verify=True)


@on_linux
def test_a_dataset_larger_than_memory_is_converted_and_sampled(tmp_path):
    source = write_hdf5(
        tmp_path / "big.hdf5", flat_arrays(3000) | {"observations": None, "next_observations": None}
    )
    with h5py.File(source, "a") as file:
        file.create_dataset("observations", (3000, 100_000), np.uint8, fillvalue=3)
    printed = run_python(
        """
        import resource, sys
        import h5py, numpy.random, episodic as ep
        from episodic.cli import main
        used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (used + 100_000_000,) * 2)
        assert main(["info", sys.argv[1]]) == 2
        assert main(["convert", *sys.argv[1:]]) == 0
        print(ep.Sampler(ep.load(sys.argv[2], mmap=True), ep.Windows(4)).sample(8)["obs"].mean())
        """,
        source,
        tmp_path / "big.h5",
    )
    assert printed.endswith("3.0\n") and (tmp_path / "big.h5").stat().st_size > 300_000_000
    shutil.rmtree(tmp_path)


def test_saving_and_loading_need_little_extra_memory(tmp_path):
    buffer = feed(ep.Buffer(1000), [np.ones(50_000, np.uint8)] * 900)
    ep.save(tmp_path / "warm.h5", 1)
    tracemalloc.start()
    ep.save(tmp_path / "buffer.h5", buffer)
    saving = tracemalloc.get_traced_memory()[1]
    ep.load(tmp_path / "buffer.h5")
    loading = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert saving < 0.1 * buffer.nbytes and loading < 1.1 * buffer.nbytes


def test_a_save_during_adds_is_consistent(tmp_path):
    buffer, stop = feed(ep.Buffer(500), [np.full(500, t) for t in range(9)]), threading.Event()

    def keep_adding():
        t = 9
        while not stop.is_set():
            buffer.add(0, np.full(500, t), 0, False, False)
            t += 1

    thread = threading.Thread(target=keep_adding)
    thread.start()
    try:
        for _ in range(5):
            ep.save(tmp_path / "live.h5", buffer)
            for copy in (ep.load(tmp_path / "live.h5"), pickle.loads(pickle.dumps(buffer))):
                batch = everything(copy, ep.Transitions())
                assert (batch["obs"] == batch["id"][:, None]).all() and (
                    batch["next_obs"] == batch["obs"] + 1
                ).all()
    finally:
        stop.set()
        thread.join()
