"""What release 0.1.0 saved opens whole, and goes on working. `format_1_runs.py` made the files."""

import gzip
from pathlib import Path

import numpy as np
import pytest
from format_1_runs import BUFFERS, SAMPLERS, drive
from saved_run import assert_is_the_run, episodes_as_text

import episodic as ep

# The episodes, the step ids in order with their episode ids and timesteps, and the last ids.
# fmt: off
SAVED = {
    "single, half full": (
        ["0 1 2T > 3", "53 > 4"], [0, 1, 2, 3], [0, 0, 0, 1], [0, 1, 2, 0], 3),
    "single, wrapped": (
        ["5 6 > 7", "57 8 > 9"], [5, 6, 7, 8], [1, 1, 2, 2], [2, 3, 0, 1], 8),
    "single, ended": (
        ["1 2 3 4T > 5"], [1, 2, 3, 4], [0, 0, 0, 0], [1, 2, 3, 4], 4),
    "next_step, half full": (
        ["0 1T > 2", "100 101 102 > 103", "3 > 4"],
        [0, 1, 2, 3, 4, 5], [0, 1, 0, 1, 2, 1], [0, 0, 1, 1, 0, 2], [4, -1]),
    "next_step, wrapped": (
        ["104 105 106T > 107", "4 5 > 6", "7 8 > 9", "108 > 109"],
        [6, 8, 9, 10, 11, 12, 13, 15], [2, 2, 1, 3, 1, 3, 1, 4], [1, 2, 4, 0, 5, 1, 6, 0],
        [12, 15]),
    "same_step, half full": (
        ["0 1T > -2", "100 101 102 > -103", "2 3 > 4", "103 > 104"],
        [*range(8)], [0, 1, 0, 1, 2, 1, 2, 3], [0, 0, 1, 1, 0, 2, 1, 0], [6, 7]),
    "same_step, wrapped": (
        ["105 106T > -107", "5 > -6", "6 7 8 > 9", "107 108 > 109"],
        [*range(10, 18)], [2, 1, 3, 1, 3, 4, 3, 4], [3, 5, 0, 6, 1, 0, 2, 1], [16, 17]),
    "disabled, half full": (
        ["0 1T > 2", "100 101 102 > 103", "52 3 > 4", "153 > 104"],
        [*range(8)], [0, 1, 0, 1, 2, 1, 2, 3], [0, 0, 1, 1, 0, 2, 1, 0], [6, 7]),
    "disabled, wrapped": (
        ["105 106T > 107", "5 > 6", "56 7 8 > 9", "157 108 > 109"],
        [*range(10, 18)], [2, 1, 3, 1, 3, 4, 3, 4], [3, 5, 0, 6, 1, 0, 2, 1], [16, 17]),
    "unknown finals": (
        ["0 1 > ?", "100 101 102T > ?", "2 > 3"],
        [0, 1, 2, 3, 4, 5], [0, 1, 0, 1, 2, 1], [0, 0, 1, 1, 0, 2], [4, 5]),
    "reset row due": (
        ["0 1 2T > 3", "100 101 102 > 103"],
        [0, 1, 2, 3, 4, 5], [0, 1, 0, 1, 0, 1], [0, 0, 1, 1, 2, 2], [4, 5]),
    "cleared, then fed": (
        ["103 104 > 105", "3 > -4", "4 > 5"], [6, 7, 8, 9], [2, 1, 3, 1], [1, 3, 0, 4], [8, 9]),
    "extended": (
        ["10 11T 12 > -12", "13 14 > ?", "15 16T > -16"],
        [0, 1, 2, 3, 4, 5, 7], [0, 1, 0, 1, 0, 2, 2], [0, 0, 1, 1, 2, 0, 1], [-1, -1]),
    "extended, wrapped": (
        ["11T 12 > -12", "13 14 > ?", "15 16T > -16"],
        [1, 2, 3, 4, 5, 6], [0, 0, 1, 1, 2, 2], [1, 2, 0, 1, 0, 1], -1),
    "never started": ([], [], [], [], [-1, -1]),
    "started": ([], [], [], [], [-1, -1]),
    "one started": ([], [], [], [], [-1, -1]),
    "cleared": ([], [], [], [], [6, 9]),
}

# The environments to start, and then after two more adds: the episodes, and the last ids with
# their episode ids and timesteps.
CONTINUED = {
    "single, half full": ([], ["0 1 2T > 3", "53 4 20T > 21"], 5, 1, 2),
    "single, wrapped": ([], ["57 8 9 20T > 21"], 10, 2, 3),
    "single, ended": ([0], ["3 4T > 5", "0 20T > 21"], 6, 1, 1),
    "next_step, half full": (
        [], ["0 1T > 2", "100 101 102 > 103", "3 4 20T > 21", "104 120T > 121"],
        [8, 9], [2, 3], [2, 1]),
    "next_step, wrapped": (
        [], ["106T > 107", "7 8 9 20T > 21", "108 109 120T > 121"], [16, 19], [3, 4], [3, 2]),
    "same_step, half full": (
        [], ["0 1T > -2", "100 101 102 > -103", "2 3 4 20T > -21", "103 104 120T > -121"],
        [10, 11], [2, 3], [3, 2]),
    "same_step, wrapped": (
        [], ["7 8 9 20T > -21", "107 108 109 120T > -121"], [20, 21], [3, 4], [4, 3]),
    "disabled, half full": (
        [], ["0 1T > 2", "100 101 102 > 103", "52 3 4 20T > 21", "153 104 120T > 121"],
        [10, 11], [2, 3], [3, 2]),
    "disabled, wrapped": (
        [], ["7 8 9 20T > 21", "157 108 109 120T > 121"], [20, 21], [3, 4], [4, 3]),
    "unknown finals": (
        [], ["1 > ?", "101 102T > ?", "2 3 20T > -21", "103 120T > -121"], [8, 9], [2, 3], [2, 1]),
    "reset row due": (
        [], ["0 1 2T > 3", "101 102 103 120T > 121", "20T > 21"], [6, 9], [2, 1], [0, 4]),
    "cleared, then fed": (
        [], ["103 104 105 120T > -121", "3 > -4", "4 5 20T > -21"], [12, 13], [3, 1], [2, 6]),
    "extended": (
        [0, 1], ["10 11T 12 > -12", "13 14 > ?", "15 16T > -16", "0 20T > 21", "100 120T > 121"],
        [8, 11], [3, 4], [1, 1]),
    "extended, wrapped": ([0], ["13 14 > ?", "15 16T > -16", "0 20T > 21"], 8, 3, 1),
    "never started": ([0, 1], ["0 20T > 21", "100 120T > 121"], [2, 3], [0, 1], [1, 1]),
    "started": ([], ["0 20T > 21", "100 120T > 121"], [2, 3], [0, 1], [1, 1]),
    "one started": ([0], ["100 120T > 121", "0 20T > 21"], [2, 3], [1, 0], [1, 1]),
    "cleared": ([], ["5 20T > 21", "120T > 121"], [10, 11], [2, 3], [3, 0]),
}
# fmt: on


def unpacked(packed, folder):
    path = folder / packed.stem
    path.write_bytes(gzip.decompress(packed.read_bytes()))
    return path


@pytest.fixture(params=["as 0.1.0 saved it", "saved again"])
def opened(request, tmp_path):
    def load(packed):
        path = unpacked(packed, tmp_path)
        if request.param == "saved again":
            ep.save(path, ep.load(path))
        return ep.load(path)

    return load


def priorities_of(sampler):
    """The priority of each anchor that is drawn, over the smallest."""
    batch = sampler.sample(1000)
    return dict(zip(batch["id"].tolist(), (1 / batch["weight"]).round(3).tolist()))


def test_buffers_hold_their_steps(opened):
    buffers = opened(BUFFERS)
    for name, expected in SAVED.items():
        buffer = buffers[name]
        ids = ep.Sampler(buffer, ep.Windows(1)).ids()
        places = [part.tolist() for part in buffer.locate(ids)]
        found = (episodes_as_text(buffer), ids.tolist(), *places, buffer.last_ids.tolist())
        assert found == expected, name
    batch = ep.Sampler(buffers["same_step, wrapped"], ep.Transitions()).get([10, 13, 17])
    assert batch["action"].tolist() == [6, 7, 9] and batch["reward"].tolist() == [3, 103.5, 104.5]
    assert batch["next_obs"].tolist() == [-6, -107, 109]
    assert batch["truncated"].tolist() == [True, False, False]
    assert buffers["reset row due"].current_obs().tolist() == [3, 103]
    assert buffers["single, wrapped"].current_obs(3).tolist() == [57, 8, 9]


def test_buffers_take_more_steps(opened):
    buffers = opened(BUFFERS)
    for name, (to_start, *expected) in CONTINUED.items():
        buffer = buffers[name]
        if to_start and buffer.num_envs is None:
            buffer.start(0)
        elif to_start:
            buffer.start(100 * np.array(to_start), envs=to_start)
        drive(buffer, *[".T"] * (buffer.num_envs or 1), tick=20)
        places = [part.tolist() for part in buffer.locate(buffer.last_ids)]
        assert [episodes_as_text(buffer), buffer.last_ids.tolist(), *places] == expected, name
    assert buffers["never started"].episodes()["action"].values.dtype == np.int8


def test_nests_keep_their_form_and_dtypes(opened):
    buffer = opened(BUFFERS)["nested"]
    batch = ep.Sampler(buffer, ep.Transitions()).get([3, 4, 5])
    assert batch["obs"]["image"][:, 0, 0].tolist() == [3, 40, 5]
    halves, odd = batch["next_obs"]["pair"]
    assert halves.dtype == np.float16 and halves.tolist() == [2, 2.5, 3]
    assert odd.tolist() == [False, True, False]
    assert batch["infos"]["cost"].tolist() == [[4, -4], [5, -5], [6, -6]]


def test_priorities_are_kept_also_for_steps_that_are_no_anchors_yet(opened):
    saved = opened(SAMPLERS)
    parked, other = saved["parked"], saved["same buffer"]
    assert parked.source is other.source
    assert priorities_of(parked) == {5: 1, 6: 2, 7: 4, 8: 8, 9: 1}
    assert priorities_of(other) == {4: 1, 5: 1, 6: 2, 7: 2, 8: 4, 9: 4, 10: 1, 11: 1}
    drive(parked.source, ".", ".", tick=7)
    assert priorities_of(parked) == {6: 2, 7: 4, 8: 8, 9: 1, 10: 2, 11: 4}
    assert other.update([4, 6], [1, 8]) == 1
    assert priorities_of(other) == {6: 8, 7: 2, 8: 4, 9: 4, 10: 1, 11: 1, 12: 4, 13: 4}


def test_steps_added_after_the_last_draw_have_the_largest_priority(opened):
    assert priorities_of(opened(SAMPLERS)["not caught up"]) == {1: 1, 2: 2, 3: 4, 4: 4}


def test_fresh_steps_are_still_handed_out_once_each(opened):
    saved = opened(SAMPLERS)
    drive(saved["fresh"].source, "..", tick=6)
    assert saved["fresh"].sample(5)["id"].tolist() == [1, 2, 3, 4, 5]
    saved["never started"].source.start(0)
    for sampler in (saved["never started"], saved["started"]):
        drive(sampler.source, "...")
        assert sampler.sample(3)["id"].tolist() == [0, 1, 2]


def test_a_dataset_keeps_its_priorities_and_labels(opened):
    sampler = opened(SAMPLERS)["offline"]
    assert priorities_of(sampler) == {0: 1, 1: 2, 2: 4, 3: 8, 5: 2, 6: 4}
    data = sampler.source
    assert episodes_as_text(data) == ["10 11T 12 > -12", "13 14 > ?", "15 16T > -16"]
    assert data.metadata == {"task": "toy"} and data.per_episode["seed"].tolist() == [5, 6, 7]


def test_statistics_go_on_counting(opened):
    stats = opened(SAMPLERS)["stats"]
    names = ["average_return", "average_cost", "environment_steps", "number_of_episodes"]
    assert [stats.result()[name] for name in names] == [4, 6, 9, 2]
    stats.update([1, 1], [True, False], [False, False], cost=[1, 2])
    assert [stats.result()[name] for name in names] == [6, 5, 10, 3]


def test_generators_go_on_and_spawn_different_children(opened):
    generators = opened(SAMPLERS)["generators"]
    assert [rng.integers(1000) for rng in generators] == [473, 837]
    assert len({rng.spawn(1)[0].random() for rng in generators}) == 2


def test_a_whole_run_opens():
    assert_is_the_run(ep.load(Path(__file__).with_name("format_1.h5")))


@pytest.mark.parametrize("mmap", [False, True])
def test_damage_is_refused(tmp_path, mmap):
    path = unpacked(SAMPLERS, tmp_path)
    whole = path.read_bytes()
    assert ep.load(path, mmap=mmap, verify=True)["offline"].source.num_steps == 7
    for values, name in (([105, 106], "parked/source/steps/obs"), ([15, 16], "source/steps/obs")):
        path.write_bytes(whole.replace(np.array(values, "<i8").tobytes()[:9], bytes(9), 1))
        with pytest.raises(ep.FormatError, match=f"{name}: its checksum"):
            ep.load(path, mmap=mmap, verify=True)
