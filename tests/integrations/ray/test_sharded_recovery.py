"""Shards that die or stall, and runs that resume."""

import os
import signal
import time
import warnings

import numpy as np
import pytest
from actors import act, act_and_close, act_slowly, assert_real
from support import everything

import episodic as ep

PROPORTIONAL = ep.Prioritized(1, 1, 0)
pytestmark = pytest.mark.filterwarnings("ignore:shard . is:RuntimeWarning")


def process_of(ray, actor):
    """The process of an actor that this test has started."""
    return ray.get(actor.__ray_call__.remote(lambda _: os.getpid()))


def restart(ray, sharded, number):
    os.kill(process_of(ray, sharded._cluster.shards[number]), signal.SIGKILL)
    sharded.status()  # which waits for it


def test_sampling_goes_on_while_a_shard_that_was_killed_under_load_comes_back(ray, make, tmp_path):
    sharded = make(shards=2, checkpoint=tmp_path, block_steps=20)
    task = ray.remote(num_cpus=0, max_retries=0)(act_slowly)
    actors = [task.remote(sharded.writer(index), index) for index in range(2)]
    sampler = sharded.sampler(ep.Transitions(), ep.Prioritized(), seed=0)
    deadline = time.monotonic() + 120

    def learn_until(condition):
        while True:
            assert time.monotonic() < deadline
            batch = sampler.sample(200)
            assert_real(batch, length=0)
            sampler.update(batch["id"], np.ones(200))
            if condition(batch):
                return

    learn_until(lambda _: min(status.steps for status in sharded.status()) > 100)
    sharded.save()
    saved = sharded.status()[0].steps
    learn_until(lambda _: sharded.status()[0].steps > saved + 400)
    os.kill(process_of(ray, sharded._cluster.shards[0]), signal.SIGKILL)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        learn_until(lambda batch: (batch["obs"][:, 0] == 1).all() and caught)
        assert ["is dead" in str(warning.message) for warning in caught] == [True]
        learn_until(
            lambda batch: batch["obs"][batch["obs"][:, 0] == 0, 2].max(initial=0) > saved + 400
        )
    assert "shard 0 is back" in str(caught[1].message) and len(caught) == 2
    assert sharded.status()[0].steps_lost > 200

    sharded.save(), sharded.close(), ray.get(actors)
    buffer = ep.load(tmp_path / "shard-0.h5")["buffer"]
    batch = everything(buffer, ep.Transitions())
    assert_real(batch, length=0)
    assert (np.diff(batch["action"]) > 0).all() and buffer.num_episodes == 2


def test_no_late_update_reaches_another_step_and_no_block_is_stored_twice(ray, make, tmp_path):
    sharded = make(checkpoint=tmp_path)
    sampler = sharded.sampler(ep.Transitions(), PROPORTIONAL, prefetch=0)
    writer = sharded.writer(0)
    act(writer, 0, 5)
    message, _ = writer._outbox.next_message()
    writer.flush(), sharded.save()

    restart(ray, sharded, 0)  # which loses nothing, so the episode goes on
    writer._channel._send(1, message)  # as Ray does when the answer was lost with the shard
    writer.add(5, np.array([0, 0, 6]), 1.0, False, False), writer.flush()
    assert len(sharded) == 6 and sharded.sampler(ep.Windows(6)).can_sample()

    act(writer, 1, 14), writer.flush()
    old_ids = np.unique(sampler.sample(2000)["id"])
    restart(ray, sharded, 0)
    assert sharded.status() == [(5, 5, 15, 2)]
    act(writer, 2, 15), writer.close()  # these take the places of the lost steps
    sampler.update(old_ids, 1.0 + np.arange(20))
    batch = sampler.sample(2000)
    assert (batch["weight"] == 1).all() and len(set(batch["id"]) - set(old_ids)) == 20


def test_a_slow_shard_is_waited_for_and_a_new_coordinator_carries_on(ray, make):
    sharded = make(shards=2, samples_per_insert=100, tolerance=10**6)
    for index in range(2):
        act_and_close(sharded.writer(index), index, 7)
    sampler = sharded.sampler(ep.Transitions(), prefetch=0)
    process = process_of(ray, sharded._cluster.shards[1])
    os.kill(process, signal.SIGSTOP)
    try:
        with pytest.raises(TimeoutError, match="shard 1"):
            sampler.sample(200, timeout=1)
    finally:
        os.kill(process, signal.SIGCONT)
    os.kill(process_of(ray, sharded._cluster.coordinator), signal.SIGKILL)
    assert set(sampler.sample(200)["obs"][:, 0]) == {0, 1}
    restart(ray, sharded, 1)
    assert set(sampler.sample(200)["obs"][:, 0]) == {0}


def test_a_whole_run_resumes_with_its_priorities(make, tmp_path):
    options = {"shards": 2, "checkpoint": tmp_path / "run", "samples_per_insert": 1000}
    sharded = make(min_steps=20, **options)
    sampler = sharded.sampler(ep.Transitions(), PROPORTIONAL)
    for index in range(2):
        act_and_close(sharded.writer(index), index, 10)
    batch = sampler.sample(1000)
    sampler.update(batch["id"], 1.0 + batch["action"])
    sharded.save(), sharded.close()

    resumed = make(min_steps=20, **options)
    batch = resumed.sampler(ep.Transitions(), PROPORTIONAL).sample(1000)
    assert_real(batch)
    np.testing.assert_allclose(batch["weight"], 1 / (1 + batch["action"]), rtol=1e-6)
    act_and_close(resumed.writer(0), 2, 7)
    lengths = resumed.sampler(ep.WholeEpisodes()).sample(200)["length"]
    assert len(resumed) == 27 and set(lengths) == {3, 7}

    with pytest.raises(ValueError, match="saved with shards=2, not 1"):
        make(checkpoint=tmp_path / "run")
    (tmp_path / "run/shard-0.h5").write_bytes(b"not a checkpoint")
    with pytest.raises(ep.FormatError, match="shard-0.h5"):
        make(**options)
