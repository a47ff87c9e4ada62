"""Writers on Ray, the rate limiter, and the documentation's program."""

import copy
import socket

import numpy as np
import pages
import pytest
from actors import SPEC, act, act_and_close, assert_real
from support import ROOT, assert_same, everything

import episodic as ep
from benchmarks.local_ray import local_ray


def test_ray_is_not_started_where_there_is_a_network(monkeypatch):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    with pytest.raises(RuntimeError, match="here are also eth0"), local_ray():
        pass


def test_wrong_arguments_are_refused_before_any_actor_starts(ray, make, monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    for options, message in [
        ({"shards": 3, "writers": 2}, "at most writers=2"),
        ({"spec": {"obs": SPEC["obs"]}}, "lacks action"),
        ({"num_envs": 2}, "autoreset is required"),
        ({"capacity": 1, "writers": 2}, "capacity"),
        ({"samples_per_insert": 0}, "above 0"),
        ({"frames": {"obs": ep.Frames("jpeg")}}, "does not fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            make(**options)
    with pytest.raises(RuntimeError, match=r"call ray\.init"):
        make()


def test_vector_environments_with_nests_and_frames_arrive_as_they_were(ray, make, tmp_path):
    spec = {"obs": {"image": ep.Spec((2, 30), np.uint8), "t": ep.Spec((), int)}}
    spec |= {"action": SPEC["action"]}
    frames = {"obs/image": ep.Frames("zstd", stack_axis=0)}
    options = {"num_envs": 2, "autoreset": "next_step", "frames": frames, "block_steps": 16}
    sharded = make(200, 1, 2, spec, checkpoint=tmp_path, **options)

    def feed(target, seed, **envs):
        rng = np.random.default_rng(seed)
        screens = rng.integers(0, 255, (82, 2, 30), np.uint8)
        images = np.stack([screens[:-1], screens[1:]], 2)
        obs = [{"image": images[t], "t": np.array([t, t])} for t in range(81)]
        ends = np.arange(81)[:, None] % [7, 11] == 5
        target.start(obs[0], **envs)
        for t in range(1, 41):
            target.add([t, t], obs[t], [1, 2], ends[t], [False, False], **envs)
        rest = {"image": images[41:], "t": np.arange(41, 81)[:, None].repeat(2, 1)}
        target.add_rollout(rest["t"], rest, rest["t"], ends[41:] & False, ends[41:], **envs)

    direct = ep.Buffer(200, 4, "next_step", spec)
    for index in range(2):
        task = ray.remote(lambda writer, seed: (feed(writer, seed), writer.close()))
        ray.get(task.remote(sharded.writer(index), index))
        feed(direct, index, envs=[2 * index, 2 * index + 1])
    sharded.save()
    stored = ep.load(tmp_path / "shard-0.h5")["buffer"]
    for view in ep.Transitions(3, 0.5, stack=2), ep.Windows(4, cross_episodes=True):
        assert_same(everything(stored, view), everything(direct, view))
    assert sharded.sampler(ep.Transitions()).sample(5)["obs"]["image"].shape == (5, 2, 30)


def test_a_writers_life_from_a_bad_step_to_its_successor_and_the_end(make):
    sharded = make(min_steps=12)
    sampler, old = sharded.sampler(ep.Transitions(), prefetch=0), sharded.writer(0)
    act(old, 0, 10)
    with pytest.raises(ValueError, match="reward"):
        old.add(3, np.array([0, 1, 4]), np.inf, False, False)
    old.flush()
    assert len(sharded) == 10 and not sampler.can_sample()
    new = copy.copy(sharded).writer(0)
    with pytest.raises(BrokenPipeError, match="successor"):
        act(old, 0, 2), old.flush()
    act(new, 1, 2), new.flush()
    batch = sampler.sample(1000)
    assert_real(batch)
    assert np.unique(batch["obs"][batch["truncated"]], axis=0).tolist() == [[0, 1, 2]]
    assert len(sharded) == 12
    sharded.close()
    for call in (new.flush, lambda: sampler.sample(1), sharded.status):
        with pytest.raises(BrokenPipeError, match="is closed"):
            for _ in range(1000):  # Ray ends an actor a moment after it is told to
                call()


def test_new_steps_get_the_largest_priority_of_all_shards_or_their_own(make):
    sharded = make(shards=2, spec=SPEC | {"error": ep.Spec((), float)})
    largest = sharded.sampler(ep.Transitions(), ep.Prioritized(1, 1, 0), prefetch=0)
    own = sharded.sampler(ep.Transitions(), ep.Prioritized(1, 1, 0, initial="error"), prefetch=0)

    def add(actor, error):
        with sharded.writer(actor) as writer:
            writer.start(np.array([actor, 0, 0]))
            writer.add(0, np.array([actor, 0, 1]), 1.0, True, False, error=error)

    add(0, 1.0)
    largest.update(largest.sample(1)["id"], [50.0])
    add(1, 4.0)
    batch = largest.sample(200)
    assert set(batch["obs"][:, 0]) == {0, 1} and (batch["weight"] == 1).all()
    batch = own.sample(200)
    np.testing.assert_array_equal(batch["weight"], 1 / batch["error"])


@pytest.mark.parametrize(("ratio", "steps"), [(0.5, 70_000), (8, 45_000)])
def test_the_samples_per_insert_are_within_a_hundredth(ray, make, ratio, steps):
    sharded = make(shards=2, samples_per_insert=ratio, min_steps=1000)
    sampler = sharded.sampler(ep.Transitions())

    @ray.remote(num_cpus=0)
    def learn(sampler, batches):
        for _ in range(batches):
            sampler.sample(50)

    task = ray.remote(num_cpus=0, max_retries=0)(act)
    actors = [task.remote(sharded.writer(index), index) for index in range(2)]
    samples = int(ratio * steps)
    ray.get([learn.remote(sampler, samples // 100) for _ in range(2)])
    inserts = sum(status.steps_added for status in sharded.status()) - 1000
    assert samples / inserts == pytest.approx(ratio, rel=0.01)
    sharded.close()
    for actor in actors:
        with pytest.raises(BrokenPipeError):
            ray.get(actor, timeout=60)


def test_each_side_of_the_limiter_times_out_alone_and_they_never_wait_for_each_other(make):
    sharded = make(samples_per_insert=1, tolerance=0, block_steps=10, timeout=3)
    writer, sampler = sharded.writer(0), sharded.sampler(ep.WholeEpisodes())
    act(writer, 0, 10, 15), writer.flush()
    for timestep in range(10, 15):
        writer.add(timestep, np.array([0, 0, timestep + 1]), 1.0, timestep == 14, False)
    with pytest.raises(TimeoutError, match="the learners to sample"):
        writer.flush()
    assert not sampler.can_sample()  # which lets a block pass
    writer.flush()
    assert sampler.can_sample() and sampler.sample(16)["length"].tolist() == [15] * 16
    assert not sampler.can_sample()
    with pytest.raises(TimeoutError, match="more steps"):
        sampler.sample(16, timeout=1)


def test_many_writers_share_the_shards_and_the_capacity(make):
    sharded = make(capacity=50, shards=2, writers=5)
    for index in range(5):
        act_and_close(sharded.writer(index), index, 25)
    assert [status[:2] for status in sharded.status()] == [(30, 75), (20, 50)]


def test_the_scaling_page_runs_on_ray(ray, tmp_path, monkeypatch):
    blocks = pages.blocks_for_ray((ROOT / "docs/scaling.md").read_text("utf-8"))
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks), {"__name__": "__main__"})
    assert blocks and list(tmp_path.glob("*/shard-0.h5"))
