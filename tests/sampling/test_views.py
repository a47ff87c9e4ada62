"""One suite of view tests, over both sources and every way in which they hold their fields."""

import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    as_kind,
    assert_batch,
    assert_frequencies,
    everything,
    model_of,
    nested,
    source_of,
    view_lists,
)

import episodic as ep
from episodic.primitives import nest

ENDINGS = ["terminated", "truncated", "terminated?", "truncated?", "flagged"]


@pytest.fixture(
    params=["episodes", "buffer", "episodes of frames", "buffer of frames", "buffer in a folder"],
    scope="module",
)
def kind(request):
    return request.param


@settings(max_examples=settings().max_examples // 2)
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=5),
    st.lists(st.sampled_from(ENDINGS), min_size=1),
    st.booleans(),
    view_lists(),
)
def test_every_view_reads_what_the_model_does(kind, lengths, endings, discounts, view):
    model = model_of(lengths, endings, discounts)
    sampler, expected = ep.Sampler(source_of(model, kind), view, seed=0), model.samples(view)
    assert sampler.ids().tolist() == list(expected)
    assert sampler.can_sample() == bool(expected)
    assert_batch(sampler.get(list(expected)), expected)
    for step_id in expected:
        assert_batch(sampler.get([step_id]), expected)
    if expected:
        assert_batch(sampler.sample(20), expected)
        visited = np.concatenate([batch["id"] for batch in sampler.epoch(3)])
        assert sorted(visited) == list(expected)


@pytest.mark.parametrize("kind", ["episodes", "buffer"])
@settings(max_examples=settings().max_examples // 2)
@given(
    st.lists(st.tuples(st.integers(1, 7), st.integers(0, 4)), min_size=1, max_size=4),
    st.lists(st.sampled_from(ENDINGS), min_size=1),
    view_lists(),
)
def test_missing_first_steps_are_never_taken_for_an_episodes_start(kind, sizes, endings, view):
    if getattr(view[0], "cross_episodes", False):  # the model's stream counts the missing steps
        view[0] = dataclasses.replace(view[0], stride=1)
    model = model_of([stored + missing for stored, missing in sizes], endings)
    parts, ids = [], itertools.count()
    for episode, (_, missing) in zip(model.episodes, sizes):
        whole = ep.Buffer(len(episode.steps))
        whole.extend(ep.Episodes.from_list([episode.as_dict(False)]))
        if missing:  # evicts them
            whole.extend(model_of([missing]).as_episodes())
        parts.append(whole.episodes(partial=True)[:1])
        episode.evicted = missing
        for t, step in enumerate(episode.steps):
            step["id"] = next(ids) if t >= missing else None
    sampler = ep.Sampler(as_kind(ep.Episodes.concatenate(parts), kind), view, seed=0)
    expected = model.samples(view)
    assert sampler.ids().tolist() == list(expected)
    for step_id in expected:
        assert_batch(sampler.get([step_id]), expected)
    if expected:
        assert_batch(sampler.sample(20), expected)


@pytest.mark.parametrize("by", ["length", "uniform", "episode", ep.Prioritized()])
def test_no_window_crosses_episodes(kind, by):
    data = ep.Episodes.from_list([{"x": [0, 1, 2]}, {"x": [100, 101, 102]}])
    sampler = ep.Sampler(as_kind(data, kind), ep.Windows(2), by=by, seed=0)
    if isinstance(by, ep.Prioritized):
        sampler.update([2], [1e9])
    for batch in (sampler.sample(500), next(sampler.epoch(9))):
        assert set(map(tuple, batch["x"].tolist())) == {(0, 1), (1, 2), (100, 101), (101, 102)}


def test_nothing_long_enough_names_both_numbers(kind):
    sampler = ep.Sampler(source_of(model_of([3, 5]), kind), ep.Windows(6))
    with pytest.raises(ValueError, match=r"window of 6 steps \(the longest has 5\)"):
        sampler.sample(1)
    with pytest.raises(ValueError, match="not an anchor"):
        sampler.get([0])
    if kind == "episodes":
        with pytest.raises(ValueError, match="window of 6"):
            sampler.epoch(1)


@pytest.mark.parametrize(("terminated", "discount"), [(False, 0.25), (True, 0)])
def test_n_step_stops_at_an_end(kind, terminated, discount):
    episode = {"obs": [0, 1, 2], "reward": [1, 1], "terminated": terminated}
    source = as_kind(ep.Episodes.from_list([episode, episode]), kind)
    first = ep.Sampler(source, ep.Transitions(3, gamma=0.5)).get(0)
    assert (first["reward"], first["next_obs"], first["discount"]) == (1.5, 2, discount)
    assert first["discount"].dtype == first["reward"].dtype == np.float32


def test_n_step_sums_vector_rewards_and_keeps_a_nan_in_its_episode():
    rewards = [np.ones((2, 3)), np.full((1, 3), np.nan)]
    data = ep.Episodes.from_list({"reward": reward} for reward in rewards)
    assert everything(data, ep.Transitions(3, gamma=0.5))["reward"][:2].tolist() == [
        [1.5] * 3,
        [1] * 3,
    ]


@pytest.mark.parametrize(
    ("view", "shape"),
    [
        (ep.Transitions(), ()),
        (ep.Transitions(stack=2), (2,)),
        (ep.Windows(3, pad="edge"), (3,)),
        (ep.WholeEpisodes(), (4,)),
        (ep.Windows(6, cross_episodes=True), (6,)),
    ],
)
def test_stacked_batches_keep_nests_and_dtypes(kind, view, shape):
    source = as_kind(ep.Episodes.from_list([nested(4), nested(4, 10)]), kind)
    batch = ep.Sampler(source, view, seed=0).sample((5, 7))
    assert batch["obs"]["image"].shape == (5, 7, *shape, 2, 2)
    assert batch["obs"]["image"].dtype == np.uint8 and batch["id"].shape == (5, 7)
    assert (batch["obs"]["pair"][0] == 2 * batch["obs"]["pair"][1]).all()
    assert all(leaf.flags.c_contiguous for leaf in nest.flatten(batch).values())


def test_paths_may_have_lengths_of_their_own(kind):
    view = ep.Windows(
        3, fields={"obs/image": 1, "obs/pair": 4, "infos/deep": 2, "next_obs/image": 3}
    )
    batch = everything(as_kind(ep.Episodes.from_list([nested(3)]), kind), view)
    assert batch["obs"]["image"].shape == (1, 1, 2, 2)
    assert batch["obs"]["pair"][0].tolist() == [[0, 1, 2, 3]]
    assert batch["infos"]["deep"]["x"].tolist() == [[0, 1]]
    assert batch["next_obs"]["image"][0, :, 0, 0].tolist() == [1, 2, 3]


def test_text_and_empty_fields_are_sampled():
    data = ep.Episodes.from_list([{"words": ["a", "bc", "d"], "nothing": np.zeros((3, 0))}])
    batch = everything(data, ep.Windows(2, pad="zero"))
    assert batch["words"].tolist() == [["a", "bc"], ["bc", "d"], ["d", ""]]
    assert batch["nothing"].shape == (3, 2, 0)


@pytest.mark.parametrize(
    ("name", "view", "by"),
    [
        ("id", ep.Windows(1), None),
        ("mask", ep.Windows(1, pad="zero"), None),
        ("next_obs", ep.Transitions(), None),
        ("length", ep.WholeEpisodes(), None),
        ("weight", ep.Transitions(), ep.Prioritized()),
    ],
)
def test_a_field_named_like_an_added_key_is_refused(kind, name, view, by):
    source = as_kind(
        ep.Episodes.from_list([{"obs": [0, 1], "x": [7]}]).with_fields(**{name: [7]}), kind
    )
    with pytest.raises(ValueError, match=f"stored field '{name}'"):
        ep.Sampler(source, view, by)
    without = type(view)(**view.state() | {"fields": ["obs"]})
    assert not ep.Sampler(source, without, by).sample(1)["obs"].any()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ep.Windows(0), "length"),
        (lambda: ep.Windows(2.0), "length"),
        (lambda: ep.Windows(2, pad="wrap"), "pad"),
        (lambda: ep.Windows(2, before=2), "before"),
        (lambda: ep.Windows(2, after=1), "pad"),
        (lambda: ep.Windows(2, fields="obs"), "list of names"),
        (lambda: ep.Windows(2, fields={"action": 3}), "at most 2"),
        (lambda: ep.Windows(2, pad="zero", cross_episodes=True), "cross_episodes"),
        (lambda: ep.Transitions(3), "needs gamma"),
        (lambda: ep.Transitions(gamma=1.5), "gamma"),
        (lambda: ep.Goals(future=0), "above 0"),
        (lambda: ep.Prioritized(alpha=-1), "alpha"),
    ],
)
def test_bad_arguments_are_refused_by_name(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


def goals_of(model, kind, view=None, **options):
    views = [view or ep.Transitions(), ep.Goals(**options)]
    return ep.Sampler(source_of(model, kind), views, seed=0).sample(30_000)


def test_future_goals_reach_the_final_observation(kind):
    batch = goals_of(model_of([3]), kind)
    chances = {10 * t + goal: 1 / 3 / (3 - t) for t in range(3) for goal in range(t + 1, 4)}
    assert_frequencies(10 * batch["obs"] + batch["goal"], chances)
    assert (batch["goal_offset"] == batch["goal"] - batch["obs"]).all()


def test_goals_come_in_their_proportions(kind):
    batch = goals_of(model_of([4, 2]), kind, anchor=1, future=2, final=3, random=4, gamma=0.5)
    first = batch["obs"] == 0
    chances = {-1: 0.4, 0: 0.1, 1: 0.1, 2: 0.05, 3: 0.025, 4: 0.325}
    assert_frequencies(batch["goal_offset"][first], chances)
    anywhere = batch["goal_offset"] == -1
    assert_frequencies(batch["goal"][anywhere], dict.fromkeys([0, 1, 2, 3, 1000, 1001], 1 / 6))
    assert (batch["goal"] == batch["obs"] + batch["goal_offset"])[~anywhere].all()


def test_goals_follow_stacks_and_are_never_an_unknown_observation(kind):
    batch = goals_of(model_of([3], ["truncated?"]), kind, ep.Transitions(stack=3))
    assert set(map(tuple, batch["goal"].tolist())) == {(0, 0, 1), (0, 1, 2)}


def test_several_goals_may_take_parts_of_the_observation(kind):
    source = as_kind(ep.Episodes.from_list([nested(3)]), kind)
    batch = everything(
        source, [ep.Windows(2), ep.Goals("a", "pair", future=0, final=1), ep.Goals("b")]
    )
    assert batch["a"][0].tolist() == [3, 3] and batch["b"]["image"].shape == (2, 2, 2)
