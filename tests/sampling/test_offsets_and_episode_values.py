"""Offsets, values of whole episodes, and ragged batches. The model checks what they read."""

import pickle

import numpy as np
import pytest
from support import as_kind, assert_same, everything, feed, model_of, nested, source_of

import episodic as ep


def with_tasks(*tasks):
    data = ep.Episodes.from_list({"obs": np.arange(2 + n) + 10 * n} for n in range(len(tasks)))
    return data.with_per_episode(task=list(tasks), scene={"size": np.arange(len(tasks))})


def test_offsets_read_just_the_named_fields_with_a_mask_for_each_name(kind):
    source = as_kind(ep.Episodes.from_list([nested(3)]), kind)
    batch = everything(source, ep.Offsets({"obs/image": [-1, 0], "action": range(3)}))
    assert set(batch) == {"obs", "action", "mask", "id"} and set(batch["obs"]) == {"image"}
    assert batch["obs"]["image"][:, :, 0, 0].tolist() == [[0, 0], [0, 1], [1, 2]]
    assert batch["action"].tolist() == [[0, 1, 2], [1, 2, 2], [2, 2, 2]]
    assert batch["mask"]["obs/image"][:, 0].tolist() == [False, True, True]
    assert batch["mask"]["action"].sum(1).tolist() == [3, 2, 1]


def test_a_chunk_of_actions_follows_a_transition_and_waits_for_its_steps():
    buffer = feed(ep.Buffer(9), range(5))
    views = [ep.Transitions(3, 0.5), ep.Offsets({"obs": range(3)}, prefix="chunk_")]
    sampler = ep.Sampler(buffer, views, ep.Prioritized(), seed=0)
    assert set(sampler.sample(50)["id"]) == {0, 1}
    buffer.add(0, 5, 1.0, True, False)
    batch = pickle.loads(pickle.dumps(sampler)).sample((5, 40))
    assert set(batch["id"].ravel()) == {0, 1, 2, 3, 4}
    assert batch["chunk_obs"].shape == batch["chunk_mask"]["obs"].shape == (5, 40, 3)
    assert (batch["chunk_obs"][..., 0] == batch["obs"]).all()


def test_offsets_and_ragged_views_are_saved(tmp_path):
    data = model_of([4, 6]).as_episodes()
    views = [ep.WholeEpisodes(ragged=True), ep.Offsets({"obs": np.array([2, 0])}, None, "x")]
    sampler = ep.Sampler(data, views, seed=0)
    ep.save(tmp_path / "sampler.h5", sampler)
    assert_same(ep.load(tmp_path / "sampler.h5").sample(9), sampler.sample(9))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (({},), "dict from field to steps"),
        ((["obs"],), "dict from field to steps"),
        (({"obs": []},), "list of 1 to"),
        (({"obs": 3},), "list of 1 to"),
        (({"obs": range(10**12)},), "list of 1 to"),
        (({"obs": [0.5]},), "integers"),
        (({"obs": [-(2**62)]},), "within"),
        (({"obs": [0], "obs/image": [1]},), "twice"),
        (({"obs": [0]}, "wrap"), "pad"),
        (({"obs": [0]}, None, None), "prefix"),
    ],
)
def test_bad_offsets_are_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        ep.Offsets(*arguments)


@pytest.mark.parametrize(
    "make",
    [
        lambda fields: ep.Transitions(fields=fields),
        lambda fields: ep.Windows(2, fields=fields),
        lambda fields: ep.Windows(4, "zero", 1, fields=fields),
        lambda fields: ep.Windows(3, fields=fields, cross_episodes=True),
        lambda fields: ep.WholeEpisodes(fields),
        lambda fields: ep.WholeEpisodes(fields, ragged=True),
    ],
)
def test_values_of_episodes_come_once_for_each_anchor_when_named(make):
    data = with_tasks("open", "close the drawer")
    batch = everything(data, make(["obs", "task", "scene"]))
    episodes = data.locate(batch["id"])[0]
    assert batch["task"].tolist() == [["open", "close the drawer"][at] for at in episodes]
    assert batch["scene"]["size"].tolist() == episodes.tolist()
    assert "task" not in everything(data, make(None))


@pytest.mark.parametrize("ragged", [False, True])
def test_mix_joins_text_and_whole_episodes(ragged):
    view = ep.WholeEpisodes(["obs", "task"], ragged)
    first, second = with_tasks("a"), with_tasks("b", "longer")[1:]
    batch = ep.Mix([ep.Sampler(first, view), ep.Sampler(second, view)]).sample(4)
    assert batch["task"].tolist() == ["a", "longer"] * 2
    assert [row.tolist() for row in batch["obs"]] == [[0, 1] + [0] * (not ragged), [10, 11, 12]] * 2


def test_mix_pads_only_time_and_refuses_goals_of_different_widths():
    def sampler(width, length):
        data = ep.Episodes.from_list([{"obs": np.ones((length + 1, width)), "x": np.ones(length)}])
        return ep.Sampler(data, [ep.WholeEpisodes(["x"]), ep.Goals()])

    assert ep.Mix([sampler(2, 3), sampler(2, 5)]).sample(2)["goal"].shape == (2, 2)
    with pytest.raises(ValueError, match="goal the shapes"):
        ep.Mix([sampler(2, 3), sampler(3, 3)]).sample(2)


def test_mix_does_not_turn_numbers_into_text():
    view = ep.Transitions(fields=["task"])
    with pytest.raises(ValueError, match="numbers and as text"):
        ep.Mix([ep.Sampler(with_tasks("a"), view), ep.Sampler(with_tasks(1), view)]).sample(2)


def test_ragged_episodes_have_no_padding_and_one_batch_axis(kind):
    sampler = ep.Sampler(source_of(model_of([200, 1, 100]), kind), ep.WholeEpisodes(ragged=True))
    batch = sampler.get(sampler.ids())
    assert batch["obs"].values.shape == (301,) and "mask" not in batch
    assert batch["truncated"].sum().tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="one axis"):
        sampler.sample((2, 3))
