import copy
import multiprocessing
import pickle

import numpy as np
import pytest
from support import assert_frequencies, assert_same, feed, model_of, source_of

import episodic as ep


@pytest.mark.parametrize(
    ("by", "chance"), [(None, 10 / 110), ("uniform", 1 / 92), ("episode", 1 / 2)]
)
def test_which_episodes_are_drawn(kind, by, chance):
    sampler = ep.Sampler(source_of(model_of([10, 100]), kind), ep.Windows(10), by, seed=0)
    assert_frequencies(sampler.sample(100_000)["id"] == 0, {True: chance, False: 1 - chance})


@pytest.mark.parametrize("by", ["length", "uniform", "episode"])
@pytest.mark.parametrize(
    "view",
    [
        ep.Windows(3),
        ep.Windows(4, "zero", 1, 1, stride=2),
        ep.Transitions(),
        ep.WholeEpisodes(),
        ep.Windows(5, cross_episodes=True),
    ],
)
@pytest.mark.parametrize("lengths", [[1, 9, 4, 2, 6], [1] * 60 + [5, 3]], ids=["most", "few"])
def test_frequencies_match_exact_probabilities(kind, lengths, view, by):
    model = model_of(lengths, ["truncated?", "terminated"])
    sampler = ep.Sampler(source_of(model, kind), view, by, seed=0)
    small = [sampler.sample(3)["id"] for _ in range(200)]
    for drawn in (sampler.sample(40_000)["id"], np.concatenate(small)):
        assert_frequencies(drawn, model.probabilities(view, by))


@pytest.mark.parametrize("steps", [3, 11, 40])
@pytest.mark.parametrize("by", ["length", "uniform", "episode"])
def test_uneven_environments_are_drawn_fairly(steps, by):
    buffer = ep.Buffer(30, num_envs=3, autoreset="disabled")
    buffer.start(np.zeros(3))
    for t in range(steps):
        envs = [0, 2] if t % 4 == 0 else [2]
        buffer.add(*[np.zeros(len(envs), int)] * 5, envs=envs)
    sampler = ep.Sampler(buffer, ep.Transitions(), by, seed=0)
    ids = sampler.ids()
    sizes = np.bincount(ids % 3)[ids % 3]
    chances = 0.5 / sizes if by == "episode" else np.full(len(ids), 1 / len(ids))
    assert_frequencies(sampler.sample(40_000)["id"], dict(zip(ids.tolist(), chances)))


def test_weights_choose_episodes():
    model, weights = model_of([3, 1, 5, 4]), [1, 50, 0, 3]
    sampler = ep.Sampler(model.as_episodes(), ep.Windows(2), weights, seed=0)
    assert_frequencies(sampler.sample(20_000)["id"], model.probabilities(ep.Windows(2), weights))
    for bad in ([1, 1], [1, -1, 1, 1], [0] * 4, [np.nan] * 4):
        with pytest.raises(ValueError, match="weight"):
            ep.Sampler(sampler.source, ep.Windows(2), bad)
    with pytest.raises(ValueError, match="has weight 0"):
        ep.Sampler(sampler.source, ep.Windows(2), [0, 1, 0, 0]).sample(1)
    with pytest.raises(ValueError, match="Prioritized"):
        ep.Sampler(ep.Buffer(9), ep.Windows(2), weights)


def test_the_only_long_episode_is_found_without_looking_at_the_others_again(monkeypatch):
    buffer = ep.Buffer(400_000)
    lengths = np.array([3] * 50_000 + [64] + [3] * 50_000)
    zeros = np.zeros(lengths.sum())
    ends = np.isin(np.arange(len(zeros)), lengths.cumsum() - 1)
    buffer.extend(
        ep.Episodes.from_steps({"obs": zeros, "action": zeros, "reward": zeros, "terminated": ends})
    )
    sampler = ep.Sampler(buffer, ep.Windows(64), seed=0)
    assert set(sampler.sample(32)["id"]) == {150_000}

    looked, extent = [], buffer.store.extent
    feed(buffer, [0.0] * 65, "terminated")
    monkeypatch.setattr(
        buffer.store, "extent", lambda slots: looked.append(len(slots)) or extent(slots)
    )
    assert set(sampler.sample(32)["id"]) == {150_000, len(zeros)}
    assert sum(looked) < 5000


def test_the_generator_decides_the_batch(kind):
    source = source_of(model_of([30, 40]), kind)
    a, b = (ep.Sampler(source, ep.Windows(3), seed=1) for _ in range(2))
    assert_same(*(one.sample(9, rng=np.random.default_rng(5)) for one in (a, a)))
    assert_same(a.sample(9), b.sample(9))
    for twin in (pickle.loads(pickle.dumps(b)), copy.deepcopy(b)):
        assert_same(twin.sample(9), copy.deepcopy(a).sample(9))


def send_ids(sampler, queue):
    queue.put(tuple(sampler.sample(20)["id"]))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    "method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods()))
)
def test_workers_never_repeat_each_other(method):
    sampler = ep.Sampler(model_of([100]).as_episodes(), ep.Transitions(), seed=0)
    context = multiprocessing.get_context(method)
    queue = context.Queue()
    workers = [context.Process(target=send_ids, args=(sampler, queue)) for _ in range(2)]
    for worker in workers:
        worker.start()
    streams = {queue.get(timeout=60) for _ in workers} | {tuple(sampler.sample(20)["id"])}
    for worker in workers:
        worker.join()
    assert len(streams) == 3


def large_batch_is_right(sampler):
    batch = sampler.sample(5000)
    parts = [sampler.get(ids) for ids in batch["id"].reshape(50, 100)]
    assert_same(batch, {key: np.concatenate([part[key] for part in parts]) for key in batch})


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_batch_shared_with_the_helper_thread_is_the_same_also_after_a_fork(kind):
    sampler = ep.Sampler(source_of(model_of([10, 100]), kind), ep.Transitions(2, 0.5), seed=0)
    large_batch_is_right(sampler)
    child = multiprocessing.get_context("fork").Process(target=large_batch_is_right, args=[sampler])
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize(
    "view",
    [
        ep.Transitions(),
        ep.Transitions(stack=3),
        ep.Windows(4),
        ep.Windows(4, fields=["obs", "next_obs"]),
        ep.Windows(12, pad="zero"),
        ep.Windows(4, cross_episodes=True),
    ],
)
def test_megabytes_of_frames_are_read_as_a_few_are(view):
    frames = np.random.default_rng(0).integers(0, 256, (48, 100, 100), np.uint8)
    buffer = ep.Buffer(30)
    buffer.start(frames[0])
    for t, frame in enumerate(frames[1:], 1):
        buffer.add(t, frame, 0.0, t % 10 == 0, False)
        if t % 10 == 0:
            buffer.start(~frame)
    for source in (buffer, buffer.episodes(partial=True)):
        sampler = ep.Sampler(source, view, seed=0)
        batch = sampler.sample(400)
        for at in range(0, 400, 4):
            part = {key: values[at : at + 4] for key, values in batch.items()}
            assert_same(sampler.get(part["id"]), part)


def test_an_epoch_skips_what_is_evicted_meanwhile_and_fills_its_batches():
    buffer = feed(ep.Buffer(10), range(11))
    sampler = ep.Sampler(buffer, ep.Transitions())
    assert [len(batch["id"]) for batch in sampler.epoch(4, drop_last=True)] == [4, 4]
    epoch = sampler.epoch(3, shuffle=False)
    assert next(epoch)["id"].tolist() == [0, 1, 2]
    for obs in range(5):
        buffer.add(0, obs, 0, False, False)
    assert [batch["id"].tolist() for batch in epoch] == [[5, 6, 7], [8, 9]]


@pytest.mark.parametrize("size", [0, -1, 2.0, True, (), (2, 0)])
def test_bad_batch_sizes_are_refused(size):
    with pytest.raises(ValueError, match="batch_size"):
        ep.Sampler(model_of([3]).as_episodes(), ep.Transitions()).sample(size)


def test_an_empty_source_says_so():
    for source in (ep.Buffer(5), ep.Episodes.from_list([]), feed(ep.Buffer(5), [0])):
        for by in (None, "episode", ep.Prioritized()):
            sampler = ep.Sampler(source, ep.Transitions(), by)
            assert not sampler.can_sample() and not list(sampler.epoch(1))
            with pytest.raises(ValueError, match="holds no steps"):
                sampler.sample(1)


def mix_of(weights, view=None):
    sources = (model_of([4]).as_episodes(), feed(ep.Buffer(9), [50, 51, 52], "truncated"))
    return ep.Mix(
        [ep.Sampler(source, view or ep.Transitions(), seed=0) for source in sources], weights
    )


def test_mix_gives_exact_interleaved_shares():
    assert mix_of(None).sample(6)["source"].tolist() == [0, 1] * 3
    batch = mix_of([3, 1]).sample((5, 8))
    assert (batch["source"].reshape(10, 4).sum(1) == 1).all()
    assert ((batch["obs"] >= 50) == batch["source"]).all()
    assert not mix_of([1, 0]).sample(4)["source"].any()


def test_mix_does_not_starve_a_share_below_one_row():
    counts = mix_of([0.99, 0.01]).sample((4000, 32))["source"].sum(1)
    assert_frequencies(counts, {0: 0.68, 1: 0.32})


def test_mix_pads_whole_episodes_alike():
    batch = mix_of(None, ep.WholeEpisodes()).sample(2)
    assert batch["obs"].tolist() == [[0, 1, 2, 3], [50, 51, 0, 0]] and batch["mask"].sum() == 6


def test_mix_refuses_what_cannot_be_joined():
    data = model_of([4]).as_episodes()
    plain = ep.Sampler(data, ep.Windows(2))
    with pytest.raises(ValueError, match="prioritized"):
        ep.Mix([plain, ep.Sampler(data, ep.Windows(2), ep.Prioritized())])
    with pytest.raises(ValueError, match="lacks action"):
        ep.Mix([plain, ep.Sampler(data, ep.Windows(2, fields=["obs"]))]).sample(2)
    with pytest.raises(ValueError, match="shapes"):
        ep.Mix([plain, ep.Sampler(data, ep.Windows(1))]).sample(2)
