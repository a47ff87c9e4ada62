"""What is drawn from three unequal shards, against one buffer that holds the same steps."""

import copy
import itertools

import numpy as np
import pytest
from actors import SPEC, VIEWS, act, act_and_close
from support import assert_frequencies, assert_same, everything

import episodic as ep
from episodic.primitives import nest

RUNS = [(12, 4), (45, 9), (120, 20)]  # the steps of each shard, and the length of its episodes
KEY = np.array([10_000, 100, 1])  # makes one number of an observation


@pytest.fixture(scope="module")
def sharded(ray):
    from episodic.integrations.ray import ShardedBuffer

    with ShardedBuffer(3000, shards=3, writers=3, spec=SPEC) as sharded:
        for actor, run in enumerate(RUNS):
            act_and_close(sharded.writer(actor), actor, *run)
        yield sharded


@pytest.fixture(scope="module")
def whole():
    buffer = ep.Buffer(1000, spec=SPEC)
    for actor, run in enumerate(RUNS):
        act(buffer, actor, *run)
    return buffer


def keys_of(batch):
    return batch["obs"].reshape(len(batch["obs"]), -1)[:, :3] @ KEY


def drawn(sampler, batches=300, size=100):
    return np.concatenate([keys_of(sampler.sample(size)) for _ in range(batches)])


def chances(keys, masses):
    return dict(zip(keys.tolist(), masses / np.sum(masses)))


def every_step(sampler):
    """The key and the id of each step, while all have some chance."""
    batch = sampler.sample(20_000)
    keys, rows = np.unique(keys_of(batch), return_index=True)
    assert len(keys) == sum(steps for steps, _ in RUNS)
    return keys, batch["id"][rows]


@pytest.mark.parametrize("by", ["uniform", "length", "episode"])
def test_each_selection_has_its_exact_frequencies(sharded, whole, by):
    keys = keys_of(everything(whole, ep.Windows(4)))
    lengths = np.array([length for _, length in RUNS])[keys // KEY[0]]
    anchors = lengths - 3
    of_episode = {"uniform": anchors, "length": lengths, "episode": 1}[by]
    sampler = sharded.sampler(ep.Windows(4), by, seed=0)
    assert_frequencies(drawn(sampler), chances(keys, of_episode / anchors))


def test_priorities_and_weights_are_exact_also_right_after_one_shard_jumps(sharded):
    sampler = sharded.sampler(ep.Transitions(), ep.Prioritized(1, 0.5, 0), seed=0)
    keys, ids = every_step(sampler)
    priorities = 1.0 + keys % 5
    for factor in (1, 20, 1 / 20):
        priorities = priorities * np.where(keys >= 2 * KEY[0], factor, 1)
        sampler.update(ids, priorities)
        for _ in range(2):  # each of these is a fetch
            sampler.sample(20_000)
        batch = sampler.sample(20_000)  # asked for with the total from before the jump
        assert_frequencies(keys_of(batch), chances(keys, priorities))
        masses = priorities[keys.searchsorted(keys_of(batch))]
        np.testing.assert_allclose(batch["weight"], (masses.min() / masses) ** 0.5, rtol=1e-5)
        assert batch["weight"].dtype == np.float32


def test_a_stale_total_changes_nothing_but_the_number_of_rows(sharded):
    sampler = sharded.sampler(ep.Transitions(), ep.Prioritized(1, 1, 0), seed=0, prefetch=0)
    other = copy.copy(sampler)
    keys, ids = every_step(sampler)
    for factor in (20, 400, 1):
        priorities = np.where(keys // KEY[0] == 1, factor, 1.0)
        other.update(ids, priorities)
        assert_frequencies(drawn(sampler, 1, 30_000), chances(keys, priorities))


def test_an_update_shows_within_the_stated_lag(sharded):
    sampler = sharded.sampler(ep.Transitions(), ep.Prioritized(1, 1, 0), seed=0, prefetch=4)
    keys, ids = every_step(sampler)
    sampler.flush()
    for chosen in range(0, len(keys), 13):
        sampler.update(ids, np.ones(len(ids)))  # the later update replaces this one
        sampler.update(ids, np.arange(len(ids)) == chosen)
        drawn(sampler, sampler.lag, 8)
        assert set(drawn(sampler, 1 + chosen % 5, 8)) == {keys[chosen]}


def test_zero_priorities_count_only_when_all_are_zero(sharded):
    sampler = sharded.sampler(ep.Transitions(), ep.Prioritized(1, 1, 0), seed=0, prefetch=0)
    keys, ids = every_step(sampler)
    sampler.update(ids, np.zeros(len(ids)))
    assert_frequencies(drawn(sampler, 1, 20_000), chances(keys, np.ones(len(keys))))
    sampler.update(ids[:1], [1e-3])
    assert set(drawn(sampler, 3)) == {keys[0]}


def comparable_rows(batch):
    """Each row as text, without its ids and its padding to the batch's longest episode."""
    leaves = {p: x for p, x in nest.flatten(batch).items() if p[0] not in ("id", "step_id")}
    for row in range(len(batch["id"])):
        cut = slice(batch["length"][row]) if "length" in batch else ...
        yield str(
            {
                p: (x[row] if p == ("length",) else x[row][cut]).tolist()
                for p, x in sorted(leaves.items())
            }
        )


@pytest.mark.parametrize("view", [*VIEWS, ep.WholeEpisodes(ragged=True)], ids=repr)
def test_every_view_gives_the_rows_of_one_buffer(sharded, whole, view):
    expected, sampler = everything(whole, view), sharded.sampler(view, seed=0)
    batches = [sampler.sample(size) for size in (1, 3, 3, 200, 3)]
    assert {row for b in batches for row in comparable_rows(b)} <= set(comparable_rows(expected))
    arrays = []
    for batch in batches:
        for path, leaf in nest.flatten(batch).items():
            arrays.append(leaf.values if isinstance(leaf, ep.Ragged) else leaf)
            assert leaf[0].dtype == nest.flatten(expected)[path][0].dtype
        if "mask" in batch and "length" in batch:
            assert batch["mask"].shape[1] == batch["length"].max()
    assert all(array.flags.writeable and array.flags.c_contiguous for array in arrays)
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))


def test_the_step_ids_of_a_window_can_be_updated(sharded):
    view = ep.Windows(6, pad="zero", fields=["obs", "step_id"])
    sampler = sharded.sampler(view, ep.Prioritized(1, 1, 0), seed=0, prefetch=0)
    batch = sampler.sample((2, 500))
    np.testing.assert_array_equal(batch["step_id"][..., 0], batch["id"])
    np.testing.assert_array_equal(batch["step_id"] == -1, ~batch["mask"])
    window = batch["step_id"][0, batch["mask"][0].sum(1).argmin()]
    sampler.update(window, np.full(6, 1e12))
    assert set(sampler.sample(200)["id"]) == set(window) - {-1}


def test_learners_share_priorities_and_draw_different_rows(ray, sharded):
    sampler = sharded.sampler(ep.Transitions(), ep.Prioritized(1, 1, 0), seed=0)
    _, ids = every_step(sampler)
    ray.get(ray.remote(lambda own: own.update(ids, np.arange(len(ids)) % 9 == 0)).remote(sampler))
    draw = ray.remote(lambda own: own.sample(50)["id"].tolist())
    first, second = ray.get([draw.remote(sampler), draw.remote(sampler)])
    assert first != second and set(first + second) <= set(ids[::9].tolist())


def test_a_seed_repeats_the_batches(sharded):
    first, second = (sharded.sampler(ep.Transitions(), seed=3) for _ in range(2))
    for _ in range(40):
        assert_same(first.sample(16), second.sample(16))


def test_wrong_arguments_are_refused_in_the_learner(sharded):
    with pytest.raises(ValueError, match="fresh_first"):
        sharded.sampler(ep.Transitions(), ep.Prioritized(fresh_first=True))
    with pytest.raises(ValueError, match="random goal"):
        sharded.sampler([ep.Transitions(), ep.Goals(random=1)])
    with pytest.raises(ValueError, match="no weights"):
        sharded.sampler(ep.Transitions(), [1, 2])
    with pytest.raises(ValueError, match="no field 'value'"):
        sharded.sampler(ep.Transitions(fields=["value"]))
    with pytest.raises(ValueError, match="needs a sampler made with by=Prioritized"):
        sharded.sampler(ep.Transitions()).update([0], [1])
    with pytest.raises(ValueError, match="checkpoint="):
        sharded.save()
    sampler = sharded.sampler(ep.Transitions(), ep.Prioritized())
    ids = sampler.sample(4)["id"]
    with pytest.raises(ValueError, match="keep them as int64"):
        sampler.update(ids.astype(np.int32), np.ones(4))
    with pytest.raises(ValueError, match="finite"):
        sampler.update(ids, np.full(4, np.nan))
    with pytest.raises(ValueError, match="smaller batch"):
        sampler.sample(10**13)
    assert len(sampler.sample(4)["id"]) == 4


def test_a_view_with_no_anchor_times_out(sharded):
    sampler = sharded.sampler(ep.Windows(21))
    assert not sampler.can_sample()
    with pytest.raises(TimeoutError, match="something to draw"):
        sampler.sample(1, timeout=1)
