"""`pickle`, `copy` and `multiprocessing` give whole objects that work."""

import copy
import multiprocessing
import operator
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from format_1_runs import drive, started
from saved_run import advance, episodes_as_text, make_run, repeating
from support import assert_same

import episodic as ep

PLAIN = ep.Prioritized(alpha=1, beta=1, epsilon=0)


@pytest.fixture
def mapped(tmp_path):
    data = ep.Episodes.from_steps({"obs": np.arange(800_000).reshape(-1, 8), "x": np.ones(10**5)})
    ep.save(tmp_path / "data.h5", data)
    return ep.load(tmp_path / "data.h5", mmap=True)


def last_value(data):
    return data["obs"].values[-1, -1]


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_buffer_goes_its_own_way(copied):
    buffer = drive(started(4), ".T.")
    other = copied(buffer)
    drive(other, "..", tick=4), drive(buffer, "T", tick=9)
    assert episodes_as_text(other) == ["1T > 2", "52 3 4 > 5"]
    assert episodes_as_text(buffer) == ["0 1T > 2", "52 3T > 9"]


def test_a_copy_of_a_sampler_shares_only_its_source():
    sampler = ep.Sampler(drive(started(8), "...."), ep.Transitions(), PLAIN, seed=0)
    other = copy.copy(sampler)
    assert other.source is sampler.source
    assert_same(other.sample(9), sampler.sample(9))
    other.update([0, 1, 2], [0, 0, 0])
    assert set(other.sample(99)["id"]) == {3} and set(sampler.sample(99)["id"]) == {0, 1, 2, 3}


def test_objects_unpickled_from_read_only_memory_go_on_working():
    run, buffers = make_run(), []
    sent = pickle.dumps(run, protocol=5, buffer_callback=buffers.append)
    received = pickle.loads(sent, buffers=[buffer.raw().tobytes() for buffer in buffers])
    assert buffers
    assert_same(advance(received, 20), advance(run, 20))


class AddsWhenPickled:
    """Does between two entries of a pickle what another thread might."""

    def __init__(self, buffer, script):
        self.buffer, self.script = buffer, script

    def __reduce__(self):
        drive(self.buffer, self.script, tick=int(self.buffer.last_ids) + 2)
        return int, ()


@pytest.mark.parametrize("script", ["..", "." * 9])
def test_priorities_fit_the_buffer_that_was_pickled_a_moment_earlier(script):
    buffer = drive(started(4), "....")
    sampler = ep.Sampler(buffer, ep.Transitions(), PLAIN)
    sampler.update([0, 1, 2, 3], [1, 1, 2, 4])
    sent = pickle.dumps([buffer, AddsWhenPickled(buffer, script), sampler])
    batch = pickle.loads(sent)[2].sample(500)
    priorities = dict(zip(batch["id"].tolist(), (1 / batch["weight"]).tolist()))
    assert set(priorities) == {0, 1, 2, 3} and (batch["next_obs"] == batch["id"] + 1).all()
    assert priorities[3] / priorities[2] == (2 if script == ".." else 1)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0), (2, 0, 1)])
def test_a_pickle_taken_while_a_thread_adds_is_consistent(order):
    buffer = drive(started(50), "." * 9)
    fresh_first = ep.Prioritized(fresh_first=True)
    run = [buffer, *(ep.Sampler(buffer, ep.Transitions(), by) for by in (PLAIN, fresh_first))]

    def step(n):
        buffer.add(0, 10 + n, 0, False, False)
        run[1].update(buffer.last_ids, 1 + buffer.last_ids % 2)

    with repeating(step):
        pickles = [pickle.dumps({n: run[n] for n in order}) for _ in range(8)]
    for received in map(pickle.loads, pickles):
        for sampler in (received[1], received[2]):
            batch = sampler.sample(99)
            assert sampler.source is received[0] and np.isin(batch["id"], sampler.ids()).all()
            assert (batch["obs"] == batch["id"]).all()
            assert (batch["next_obs"] == batch["id"] + 1).all()


def test_a_plain_pickle_of_mapped_episodes_holds_their_data(mapped, tmp_path):
    kept = pickle.dumps(mapped)
    (tmp_path / "data.h5").unlink()
    assert last_value(pickle.loads(kept)) == 799_999


def test_workers_get_a_reference_to_mapped_episodes(mapped, tmp_path):
    (tmp_path / "data.h5").touch()
    sampler = ep.Sampler(mapped.select(["obs"]), ep.Windows(2))
    assert len(ForkingPickler.dumps(sampler)) < mapped.nbytes / 20
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        batch = pool.apply(operator.methodcaller("get", [99_998]), [sampler])
    assert batch["obs"][0, -1, -1] == 799_999


def test_a_replaced_file_is_never_read_in_place_of_the_mapped_one(mapped, tmp_path):
    sent_before = ForkingPickler.dumps(mapped)
    ep.save(tmp_path / "data.h5", mapped.map_obs(np.negative))
    assert last_value(mapped) == last_value(pickle.loads(ForkingPickler.dumps(mapped))) == 799_999
    with pytest.raises(ValueError, match="has changed since it was mapped"):
        pickle.loads(sent_before)


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy])
def test_a_copy_of_mapped_episodes_is_still_mapped(mapped, copied):
    assert np.shares_memory(copied(mapped)["obs"].values, mapped["obs"].values)
