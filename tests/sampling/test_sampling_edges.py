"""What is served at the edges: missing steps, clashing keys, held-out data and huge requests."""

import tracemalloc

import numpy as np
import pytest
from support import assert_frequencies, assert_same, everything, feed, model_of, source_of

import episodic as ep


def test_an_empty_get_before_the_first_add_leaves_later_batches_whole():
    buffer = ep.Buffer(9)
    sampler = ep.Sampler(buffer, ep.Transitions())
    buffer.start(0.0)
    assert sampler.get(sampler.ids())["id"].shape == (0,)
    buffer.add(1, 1.0, 2.0, False, False)
    assert {"obs", "action", "reward", "next_obs"} <= set(sampler.sample(1))


def test_a_sampler_made_before_its_buffer_has_fields_is_like_one_made_after():
    buffer = ep.Buffer(9)
    early = ep.Sampler(buffer, ep.Transitions(), ep.Prioritized())
    buffer.extend(ep.Episodes.from_list([{"x": [1, 2, 3]}]))
    assert set(early.sample(99)["id"]) == set(ep.Sampler(buffer, ep.Transitions()).ids())


@pytest.mark.parametrize(
    "views",
    [
        [ep.Transitions(), ep.Goals("next_obs")],
        [ep.Transitions(gamma=0.9), ep.Goals("discount")],
        [ep.Transitions(), ep.Goals("obs")],
        [ep.Transitions(), ep.Goals("id")],
        [ep.Transitions(fields=["timestep"]), ep.Goals("timestep")],
        [ep.Transitions(), ep.Goals("a"), ep.Goals("a_offset")],
        [ep.Windows(1, cross_episodes=True), ep.Goals("is_first")],
        [ep.Transitions(), ep.Offsets({"action": [0]})],
        [ep.Transitions(), ep.Offsets({"obs": [0]}, prefix="next_")],
        [ep.Windows(1, "zero", fields=["obs"]), ep.Offsets({"action": [0]})],
        [ep.Offsets({"obs": [0]}), ep.Goals("mask")],
    ],
)
def test_no_key_is_overwritten(kind, views):
    with pytest.raises(ValueError, match="twice"):
        ep.Sampler(source_of(model_of([3]), kind), views)


@pytest.mark.parametrize("gamma", [None, 0.5])
def test_a_future_goal_is_never_the_anchor(kind, gamma):
    source = source_of(model_of([3, 1], ["terminated?"]), kind)
    batch = ep.Sampler(source, [ep.Transitions(), ep.Goals(gamma=gamma)], seed=0).sample(500)
    assert set(batch["goal_offset"]) == {1, 2} and set(batch["id"]) == {0, 1}


def test_is_terminal_stays_when_the_step_before_is_evicted():
    buffer = ep.Buffer(4)
    buffer.extend(model_of([4], ["flagged"]).as_episodes())
    sampler = ep.Sampler(buffer, ep.Windows(2, cross_episodes=True))
    assert sampler.get(1)["is_terminal"].tolist() == [True, False]
    feed(buffer, [7, 8])
    assert sampler.ids()[0] == 1 and sampler.get(1)["is_terminal"].tolist() == [True, False]


def test_a_stride_counts_along_the_stream(kind):
    source = source_of(model_of([50, 7, 45, 60]), kind)
    stream = everything(source, ep.Windows(166, cross_episodes=True))["obs"]
    tiles = everything(source, ep.Windows(32, stride=32, cross_episodes=True))["obs"]
    assert tiles.ravel().tolist() == stream[0, :160].tolist()


def test_episodes_of_weight_zero_are_in_no_epoch_and_give_no_goal():
    views = [ep.Transitions(), ep.Goals(future=0, random=1)]
    sampler = ep.Sampler(model_of([2, 3, 1]).as_episodes(), views, [1, 0, 5], seed=0)
    assert sorted(np.concatenate([batch["id"] for batch in sampler.epoch(2)])) == [0, 1, 5]
    assert sampler.epoch_ids(shuffle=False).tolist() == [0, 1, 5]
    assert_frequencies(sampler.sample(9000)["goal"], dict.fromkeys([0, 1, 2000], 1 / 3))


def test_no_stream_runs_on_into_an_episode_of_weight_zero():
    view = ep.Windows(3, before=1, cross_episodes=True)
    sampler = ep.Sampler(model_of([2, 2, 5, 3]).as_episodes(), view, [1, 1, 0, 1], seed=0)
    assert set(sampler.sample(500)["obs"].ravel() // 1000) == {0, 1, 3}
    assert sampler.epoch_ids(shuffle=False).tolist() == [1, 2, 3, 10, 11]


def test_nothing_relies_on_the_default_integer_having_64_bits(monkeypatch):
    """On Windows, NumPy 1 makes int32 arrays of Python's integers."""

    def narrowing(function):
        def narrowed(*arguments, **options):
            made = function(*arguments, **options)
            given = [*arguments, *options.values()]
            has_dtype = any(isinstance(each, np.dtype | type | np.ndarray) for each in given)
            return made.astype(np.int32) if made.dtype == np.int64 and not has_dtype else made

        return narrowed

    buffer = feed(feed(ep.Buffer(9), range(4), "truncated"), range(3))
    names = ["obs", "timestep", "step_id"]
    views = [
        ep.Windows(2, fields=names),
        ep.Windows(2, "zero", fields=names),
        ep.Windows(2, fields=names, cross_episodes=True),
        ep.WholeEpisodes(names),
        [ep.Transitions(2, 0.5, 2, names), ep.Goals(final=1)],
    ]
    expected = [everything(buffer, view, completed_only=True, seed=0) for view in views]
    for name in ("full", "array", "arange"):
        monkeypatch.setattr(np, name, narrowing(getattr(np, name)))
    found = [everything(buffer, view, completed_only=True, seed=0) for view in views]
    monkeypatch.undo()
    assert_same(tuple(found), tuple(expected))


@pytest.mark.parametrize(
    ("kind_of", "names"),
    [
        (ep.Prioritized, ["alpha", "beta", "epsilon", "fresh_first"]),
        (ep.Transitions, ["n_step"]),
        (ep.WholeEpisodes, ["ragged"]),
        (ep.Goals, ["name", "anchor", "future", "final", "random"]),
        (lambda length=2, **more: ep.Windows(length, **more), ["length", "before", "stride"]),
    ],
)
def test_none_is_refused_at_once_where_it_has_no_meaning(kind_of, names):
    for name in names:
        with pytest.raises(ValueError, match=f"{name} must be"):
            kind_of(**{name: None})


@pytest.mark.parametrize("lengths", [[10] * 50, [20_000]])
@pytest.mark.parametrize("n_step", [10**6, 10**12])
def test_a_huge_n_step_takes_memory_in_step_with_the_data(kind, lengths, n_step):
    data = ep.Episodes.from_list({"obs": np.arange(n + 1), "reward": np.ones(n)} for n in lengths)
    source = data if kind == "episodes" else ep.Buffer(data.num_steps)
    if kind == "buffer":
        source.extend(data)
    tracemalloc.start()
    batch = ep.Sampler(source, ep.Transitions(n_step, 1.0), seed=0).sample(256)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (1 << 20 if len(lengths) > 1 else 1 << 24)
    assert (batch["next_obs"] == lengths[0]).all()
    assert (batch["reward"] == lengths[0] - batch["obs"]).all()


@pytest.mark.parametrize(
    ("view", "size"),
    [
        (ep.Transitions(), 10**13),
        (ep.Transitions(), 10**400),
        (ep.Transitions(), (10**7, 10**7)),
        (ep.Transitions(stack=10**12), 1),
        (ep.Windows(10**12, pad="zero"), 1),
        (ep.Windows(10**6, pad="zero"), 10**7),
        (ep.WholeEpisodes(), 10**6),
        (ep.WholeEpisodes(ragged=True), 10**6),
    ],
)
def test_a_batch_that_cannot_fit_is_refused(view, size):
    data = ep.Episodes.from_list([{"obs": np.zeros(10**6)}])
    with pytest.raises(ValueError, match="smaller batch"):
        ep.Sampler(data, view).sample(size)
    with pytest.raises(ValueError, match="smaller batch"):
        ep.Mix([ep.Sampler(data, view)]).sample(10**13)


@pytest.mark.parametrize(("n_step", "rewards"), [(1, [2, 3, 3]), (3, [4.25, 4.5, 3])])
def test_rewards_are_mapped_before_they_are_summed(kind, n_step, rewards):
    sampler = ep.Sampler(source_of(model_of([3]), kind), ep.Transitions(n_step, 0.5), seed=0)
    batch = sampler.sample(30, map_reward=lambda reward: np.minimum(reward + 1, 3))
    assert batch["reward"].tolist() == [rewards[at] for at in batch["id"]]


@pytest.mark.parametrize("by", ["length", "uniform", "episode"])
def test_masses_over_the_total_are_the_chances(kind, by):
    model, view = model_of([1, 9, 4]), ep.Windows(3)
    sampler, chances = ep.Sampler(source_of(model, kind), view, by), model.probabilities(view, by)
    batch, masses = sampler.sample_with_masses(50)
    assert sampler.total_mass() == {"length": 13, "uniform": 9, "episode": 2}[by]
    np.testing.assert_allclose(masses / sampler.total_mass(), [chances[at] for at in batch["id"]])
    assert ep.Sampler(ep.Buffer(5), view, by).total_mass() == 0


def test_a_mix_refuses_a_seed_in_place_of_a_generator():
    sampler = ep.Sampler(ep.Episodes.from_list([{"x": [0, 1]}]), ep.Windows(1))
    with pytest.raises(TypeError, match="rng must be a"):
        ep.Mix([sampler, sampler]).sample(3, rng=1)
