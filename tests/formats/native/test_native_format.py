"""Our objects in our format: what comes back, what the file shows, and what memory it takes."""

import json
import shutil
import sys
import tracemalloc
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest
from format_1_runs import drive, started
from saved_run import advance, assert_is_the_run, episodes_as_text, make_run
from support import (
    assert_same,
    feed,
    flat_arrays,
    model_of,
    nested,
    run_python,
    write_hdf5,
)

import episodic as ep
from episodic.formats.native import classes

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


def test_a_run_that_was_saved_in_format_2_opens_whole():
    assert_is_the_run(ep.load(Path(__file__).with_name("format_2.h5")))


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
    buffer = feed(ep.Buffer(1000), [np.ones(250_000, np.uint8)] * 900)
    ep.save(tmp_path / "warm.h5", np.random.default_rng(0))  # so that imports are not counted
    tracemalloc.start()
    ep.save(tmp_path / "buffer.h5", buffer)
    saving = tracemalloc.get_traced_memory()[1]
    ep.load(tmp_path / "buffer.h5")
    loading = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert saving < 0.1 * buffer.nbytes and loading < 1.1 * buffer.nbytes


def test_a_table_row_is_the_place_and_plain_crc_of_an_array(tmp_path):
    values = np.random.default_rng(0).random(700_001)  # enough for several threads
    ep.save(tmp_path / "x.h5", values)
    with h5py.File(tmp_path / "x.h5") as file:
        wanted = [file["value"].id.get_offset(), values.nbytes, zlib.crc32(values)]
        assert file[".table"][()].tolist() == [wanted]
    assert_same(ep.load(tmp_path / "x.h5"), values)


def test_a_file_holds_what_a_run_means_and_nothing_of_how_it_is_stored(tmp_path):
    buffer = drive(started(6, 2, "next_step"), ".T..X", ".....")
    by = ep.Prioritized(alpha=1, epsilon=0, fresh_first=True)
    sampler = ep.Sampler(buffer, ep.Windows(2), by)
    sampler.update(sampler.sample(1)["id"], [4])
    ep.save(tmp_path / "run.h5", sampler)

    arrays = {}
    with h5py.File(tmp_path / "run.h5") as file:
        manifest = json.loads(file[".manifest"][()])
        for array in manifest["arrays"]:
            arrays[array["name"]] = file[array["name"]][()].tolist()
    assert arrays == {
        "/source/steps_rolled_out": [0, 0],
        "/source/last_ids": [6, 9],
        "/source/steps/obs": [1, 3, 4, 102, 103, 104],
        "/source/steps/action": [2, 4, 5, 3, 4, 5],
        "/source/steps/reward": [1, 2, 2.5, 101.5, 102, 102.5],
        "/source/steps/terminated": [True, False, False, False, False, False],
        "/source/steps/truncated": [False, False, True, False, False, False],
        "/source/offsets": [0, 1, 3, 6],
        "/source/final/obs": [2, 5, 105],
        "/source/final_known": [True, True, True],
        "/source/episodes/env": [0, 0, 1],
        "/source/episodes/id": [0, 2, 1],
        "/source/episodes/first_timestep": [1, 0, 2],
        "/source/episodes/after_terminal": [False, False, False],
        "/source/episodes/is_open": [False, False, True],
        "/source/envs/steps_added": [4, 5],
        "/source/envs/finals_added": [2, 0],
        "/source/envs/resetting": [True, False],
        "/source/envs/is_open": [False, True],
        "/source/envs/episode_id": [2, 1],
        "/source/envs/timestep": [2, 5],
        "/source/recent/obs": [5, 105],
        "/source/recent_offsets": [0, 1, 2],
        "/priorities/mass": [1, 4, 1, 1, 1, 1],
        "/priorities/fresh": [5, 7],
        "/priorities/not_yet_fresh": [2, 6, 9],
    }
    states = {entry["class"]: entry["state"] for entry in manifest["objects"]}
    assert set(states) == {"Sampler", "Buffer", "Windows", "Prioritized", "Generator"}
    assert {k: v for k, v in states["Buffer"].items() if not isinstance(v, dict)} == {
        "capacity": 6,
        "num_envs": 2,
        "autoreset": "next_step",
        "has_fields": True,
        "episodes_begun": 3,
    }
    assert '"_' not in json.dumps(manifest) and "episodic" not in json.dumps(manifest)


def test_every_tag_leads_to_a_class_that_is_saved_under_it():
    assert all(classes.tag_of(classes.class_of(tag)) == tag for tag in classes.SAVED_CLASSES)


def test_samplers_that_share_a_generator_still_do(tmp_path):
    data, rng = model_of([50]).as_episodes(), np.random.default_rng(0)
    run = [ep.Sampler(data, ep.Transitions(), seed=rng) for _ in range(2)]
    ep.save(tmp_path / "run.h5", [*run, rng])
    *loaded, loaded_rng = ep.load(tmp_path / "run.h5")
    for saved, unbroken in zip(loaded * 2, run * 2):
        assert_same(saved.sample(8), unbroken.sample(8))
    assert loaded_rng.random() == rng.random()


@pytest.mark.parametrize("chosen", [range(1, 3), [2, 0, 2], slice(0), [True, False, True]])
def test_episodes_and_fields_are_chosen_as_from_the_whole(tmp_path, chosen):
    data = ep.Episodes.from_list([nested(2), nested(3, 10), nested(1, 20)])
    ep.save(tmp_path / "data.h5", data)
    fields = ["obs/pair/1", "reward"]
    some = ep.load(tmp_path / "data.h5", episodes=chosen, fields=fields)
    mapped = ep.load(tmp_path / "data.h5", episodes=chosen, mmap=True)
    assert_same(tuple(mapped), tuple(data[chosen]))
    with open(tmp_path / "data.h5", "r+b") as file:  # what was not mapped is our own
        file.write(bytes((tmp_path / "data.h5").stat().st_size))
    assert some.fields == ["obs/pair/0", "reward", "terminated", "truncated"]
    assert_same(some["obs/pair/0"].values, data[chosen]["obs/pair/1"].values)


def test_only_the_chosen_episodes_count_against_the_limit(tmp_path):
    ep.save(tmp_path / "data.h5", ep.Episodes.from_list([{"x": np.ones((10, 1000))}] * 10))
    assert ep.load(tmp_path / "data.h5", episodes=[3], max_bytes=100_000).num_steps == 10
    with pytest.raises(ep.FormatError, match="max_bytes"):
        ep.load(tmp_path / "data.h5", episodes=[3, 4], max_bytes=100_000)


def test_options_that_do_not_fit_the_content_are_refused(tmp_path):
    buffer, data = drive(started(4), ".T"), model_of([2]).as_episodes()
    for value, option, message in (
        (buffer, {"mmap": True}, "cannot be mapped; pass folder="),
        ({"run": ep.Sampler(buffer, ep.Transitions())}, {"mmap": True}, "cannot be mapped"),
        (buffer, {"fields": ["obs"]}, "one Episodes"),
        ([data], {"episodes": [0]}, "one Episodes"),
        (data, {"folder": tmp_path}, "holds a Buffer"),
    ):
        ep.save(tmp_path / "x.h5", value)
        with pytest.raises(ValueError, match=message):
            ep.load(tmp_path / "x.h5", **option)


def test_a_buffer_beside_a_mapped_dataset_takes_more_steps(tmp_path):
    ep.save(tmp_path / "run.h5", [drive(started(4), ".."), model_of([2]).as_episodes()])
    buffer, data = ep.load(tmp_path / "run.h5", mmap=True)
    assert episodes_as_text(drive(buffer, "T", tick=3)) == ["0 1 2T > 3"] and len(data) == 1
