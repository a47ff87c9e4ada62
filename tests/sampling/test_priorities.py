import pickle
import tracemalloc

import numpy as np
import pytest
from support import as_kind, assert_frequencies, assert_same, feed, model_of, source_of

import episodic as ep
from episodic.primitives.sum_tree import SumTree


def prioritized(source, view=None, **settings):
    return ep.Sampler(source, view or ep.Transitions(), ep.Prioritized(**settings), seed=0)


def steps(count):
    return ep.Episodes.from_steps({"x": np.zeros(count, np.uint8)})


@pytest.mark.parametrize(
    "view", [ep.Transitions(3, 0.9, stack=2), ep.Windows(4, stride=2), ep.WholeEpisodes()]
)
def test_frequencies_and_weights_follow_the_formulas(kind, view):
    model = model_of([3, 9, 6], ["truncated?", "terminated"])
    sampler = prioritized(source_of(model, kind), view, alpha=0.7, epsilon=0.5)
    priorities = np.arange(18.0) % 7
    sampler.update(np.arange(18), priorities[:, None])
    mass = (priorities + 0.5) ** 0.7
    ids = list(model.samples(view))
    batch = sampler.sample((400, 100), beta=0.9)
    assert_frequencies(batch["id"], dict(zip(ids, mass[ids] / mass[ids].sum())))
    weights = mass[batch["id"]] ** -0.9
    np.testing.assert_allclose(batch["weight"], weights / weights.max(1, keepdims=True), rtol=1e-5)
    assert batch["weight"].dtype == np.float32


@pytest.mark.parametrize("count", [50, 5000, 100_000])
def test_nothing_drifts_over_millions_of_updates(count):
    sampler, rng = prioritized(steps(count), alpha=1, epsilon=0), np.random.default_rng(0)
    priorities = np.ones(count)
    for _ in range(1000):
        ids = rng.integers(count, size=2000)
        values = 10 ** rng.uniform(-8, 8, 2000) * (rng.random(2000) > 0.1)
        sampler.update(ids, values)
        priorities[ids] = 0
        np.maximum.at(priorities, ids, values)
        assert priorities[sampler.sample(8)["id"]].all()
    for _ in range(2):  # then with the large ones gone, which leaves residue in a drifting tree
        batch = sampler.sample(200_000)
        shares = np.bincount(np.arange(count) % 37, priorities) / priorities.sum()
        assert_frequencies(batch["id"] % 37, dict(enumerate(shares)))
        drawn = priorities[batch["id"]]
        np.testing.assert_allclose(batch["weight"], (drawn.min() / drawn) ** 0.4, rtol=1e-4)
        large = np.flatnonzero(priorities > 1e-6)
        priorities[large] = 1e-8 * (large % 3)
        sampler.update(large, priorities[large])


def test_one_huge_priority_comes_and_goes():
    sampler = prioritized(steps(100_000))
    sampler.update([7], [1e30])
    batch = sampler.sample(50)
    assert (batch["id"] == 7).all()
    sampler.update(batch["id"], np.ones(50))
    assert_frequencies(sampler.sample(50_000)["id"] // 10_000, dict.fromkeys(range(10), 0.1))


def test_a_late_update_changes_nothing():
    buffer = feed(ep.Buffer(4), range(5))
    sampler = prioritized(buffer)
    ids = sampler.sample(4)["id"]
    feed(buffer, range(5))
    assert sampler.update(ids, [1e6] * 4) == 0
    buffer.add(0, 0, 0, False, False)
    assert (sampler.sample(100)["weight"] == 1).all()


@pytest.mark.parametrize(
    ("ids", "priorities", "cause"),
    [
        ([0, 1], [5, np.nan], "holds nan"),
        ([0, 1], [5, np.inf], "holds inf"),
        ([0, 1], [5, -1], "holds -1"),
        ([0, 1], [5, 1e300], "too large"),
        ([0, 1], [5], "shape"),
        ([0, 1], 5, "shape"),
        ([0, 9], [5, 5], "9 was never issued"),
        ([0.0, 1.0], [5, 5], "integers"),
    ],
)
def test_a_bad_update_applies_nothing(kind, ids, priorities, cause):
    sampler = prioritized(as_kind(steps(3), kind))
    with pytest.raises(ValueError, match=cause):
        sampler.update(ids, priorities)
    assert (sampler.sample(100)["weight"] == 1).all()


def test_the_exponent_is_applied_once():
    buffer = feed(ep.Buffer(9), range(3))
    sampler = prioritized(buffer, alpha=0.5, beta=1, epsilon=0)
    sampler.update([0, 1], [100, 1])
    buffer.add(0, 3, 0, False, False)
    assert_frequencies(sampler.sample(50_000)["id"], {0: 10 / 21, 1: 1 / 21, 2: 10 / 21})


@pytest.mark.parametrize("alpha", [0, 0.6])
def test_zero_priorities_are_never_drawn_unless_all_are_zero(kind, alpha):
    sampler = prioritized(as_kind(steps(3), kind), alpha=alpha, epsilon=0)
    sampler.update([0, 1, 2], [0, 1e-200, 0])
    assert (sampler.sample(100)["id"] == 1).all()
    sampler.update([1], [0])
    batch = sampler.sample(3000)
    assert_frequencies(batch["id"], dict.fromkeys(range(3), 1 / 3))
    assert (batch["weight"] == 1).all()


def test_fresh_steps_fill_the_batch_first():
    buffer = feed(ep.Buffer(50), range(6))
    sampler = prioritized(buffer, fresh_first=True)
    sampler.update([0], [1e12])
    assert sampler.sample(3)["id"].tolist() == [0, 1, 2]
    buffer.add(0, 0, 0, False, False)
    sampler.update(buffer.last_ids, 1e-3)
    batch = sampler.sample(5)
    assert batch["id"].tolist() == [3, 4, 5, 0, 0] and (batch["weight"] == 1).all()


def test_samplers_on_one_buffer_have_priorities_of_their_own_from_actors():
    buffer = ep.Buffer(50)
    a, b = (prioritized(buffer, ep.Windows(2), epsilon=0) for _ in range(2))
    buffer.start(0)
    for t in range(4):  # each is set before its window is complete
        buffer.add(0, 0, 0, False, False)
        a.update(buffer.last_ids, float(t == 1))
        b.update(buffer.last_ids, float(t == 2))
    assert set(a.sample(50)["id"]) == {1} and set(b.sample(50)["id"]) == {2}


def test_a_copy_draws_the_same_batches_from_a_deep_tree():
    sampler, rng = prioritized(steps(200_000)), np.random.default_rng(0)
    for _ in range(50):
        sampler.update(sampler.sample(301)["id"], rng.lognormal(0, 2, 301))
    assert_same(pickle.loads(pickle.dumps(sampler)).sample(100_000), sampler.sample(100_000))


@pytest.mark.parametrize("spread", [3, 1000])  # near enough for rejection, and too far
def test_a_deep_tree_is_exact_however_it_draws(spread):
    sampler, kinds = prioritized(steps(90_000), alpha=1, epsilon=0), np.arange(90_000) % 300
    priorities = np.select([kinds == 0, kinds < 100, kinds < 290], [spread, 2, 1], 0)
    sampler.update(np.arange(90_000), priorities)
    drawn = np.concatenate([sampler.sample(size)["id"] for size in [7] * 500 + [200_000]])
    masses = {spread: spread, 2: 2 * 99, 1: 190}
    chances = {priority: mass / sum(masses.values()) for priority, mass in masses.items()}
    assert_frequencies(priorities[drawn], chances)


def test_a_tree_is_exact_when_its_probes_mislead():
    tree = SumTree(100_000)
    tree.set(tree._probes, np.arange(256) % 2 + 1)
    assert_frequencies(tree.draw(np.random.default_rng(0), 30_000, 2)[1], {1: 1 / 3, 2: 2 / 3})


def test_priorities_take_at_most_16_bytes_a_step():
    buffer = as_kind(steps(200_000), "buffer")
    prioritized(steps(9)).sample(1)
    tracemalloc.start()
    sampler = prioritized(buffer)
    sampler.sample(1)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 16 * 200_000
