import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, everything, model_of, nested

import episodic as ep


@given(st.lists(st.tuples(st.booleans(), st.booleans(), st.booleans()), min_size=1, max_size=12))
def test_from_steps_ends_at_flags_and_never_changes_a_pair(rows):
    terminated, truncated, broken = np.array(rows).T
    obs = np.arange(len(rows))
    steps = {
        "obs": obs,
        "next_obs": obs + 1 + 100 * broken,
        "terminated": terminated,
        "truncated": truncated,
    }
    data = ep.Episodes.from_steps(steps)
    ends = terminated | truncated | broken | (obs == obs[-1])
    assert data.offsets.tolist() == [0, *(np.flatnonzero(ends) + 1)]
    batch = everything(data, ep.Transitions())
    assert_same(batch, steps | {"truncated": ends & ~terminated, "id": obs})


def test_nan_and_float_width_break_no_pair():
    obs = np.array([0.1, np.nan, 0.3, 0.4])
    assert (
        len(ep.Episodes.from_steps({"obs": obs[:-1].astype(np.float32), "next_obs": obs[1:]})) == 1
    )


def test_nests_survive_and_paths_reach_into_them():
    data = ep.Episodes.from_list([nested(3), nested(2, 10)])
    assert data["infos/deep/x"][1].tolist() == [10, 11]
    assert data["obs"]["pair"][1][0].tolist() == [0, 0.5, 1]
    assert data["obs/pair/0"].lengths.tolist() == [3, 2]
    assert data[-1]["final_obs"]["pair"] == (12, 6)
    assert data[[1, 1]][1]["final_obs"]["image"].shape == (2, 2)
    assert_same(pickle.loads(pickle.dumps(data)), data)
    with pytest.raises(KeyError, match="no field 'infos/y'; the fields are obs/image"):
        data["infos/y"]


def test_final_observations_may_be_given_or_unknown():
    step = {"obs": [0, 1], "reward": [1, 1]}
    data = ep.Episodes.from_list([step | {"final_obs": 2, "terminated": True}, step])
    assert [episode["final_obs"] for episode in data] == [2, None]
    assert data["terminated"].values.tolist() == [False, True, False, False]
    assert data["truncated"].values.tolist() == [False, False, False, True]
    assert_same(ep.Episodes.from_list(data), data)


def test_inputs_are_copied_and_storage_is_read_only():
    values = np.arange(4.0)
    made = [ep.Episodes.from_list([{"x": values}]), ep.Episodes.from_steps({"x": values})]
    made.append(made[0].with_fields(x=values))
    values[:] = -1
    for data in made:
        assert data["x"].values.tolist() == [0, 1, 2, 3]
        for array in (data["x"].values, data[0]["x"], data.offsets):
            with pytest.raises(ValueError, match="read-only"):
                array[0] = 9


def test_selection_split_and_concatenation():
    data = model_of(range(1, 21), ["terminated", "truncated?"]).as_episodes()
    assert data[data.lengths > 18].lengths.tolist() == [19, 20]
    assert_same(ep.Episodes.concatenate([data[:7], data[:0], data[7:]]), data)
    rest, tenth = data.split(0.1, seed=0)
    assert len(tenth) == 2 and sorted([*rest.lengths, *tenth.lengths]) == list(range(1, 21))
    assert_same(tenth, data.split(0.1, seed=0)[1])
    assert len(data[:3].split(0.01)[1]) == 1
    assert np.array(data.locate([[0, 2], [-1, 5]])).tolist() == [
        [[0, 1], [-1, 2]],
        [[0, 1], [-1, 2]],
    ]
    with pytest.raises(ValueError, match="never issued"):
        data.locate(data.num_steps)


def test_with_fields_shares_columns_and_map_obs_reaches_final_observations():
    data = ep.Episodes.from_list([nested(3)], metadata={"task": "toy"})
    more = data.with_fields(rtg=data["reward"].to_go(1.0), infos=None)
    assert more["rtg"][0].tolist() == [3, 2, 1] and "infos" not in more
    assert np.shares_memory(more["obs/image"].values, data["obs/image"].values)
    assert data.returns(0.5).tolist() == [1.75] and more.metadata == {"task": "toy"}
    assert data.map_obs(lambda obs: obs["pair"][0] * 10)[0]["final_obs"] == 30
    with pytest.raises(ValueError, match="map_obs"):
        data.with_fields(obs=np.zeros(3))
    with pytest.raises(ValueError, match="x has 4"):
        data.with_fields(x=np.zeros(4))


@pytest.mark.parametrize(
    ("episodes", "cause"),
    [
        ([{"obs": [0] * 5, "reward": [1] * 3}], "episode 0.*obs has 5, reward has 3"),
        ([{"action": [0], "reward": [1, 1]}], "action has 1, reward has 2"),
        ([{"x": [0]}, {"y": [0]}], "episode 1 lacks x and has the new field y"),
        ([{"x": [[0]]}, {"x": [[0, 1]]}], r"x has rows of shape \(2,\) in episode 1"),
        ([{"x": []}], "no steps"),
        ([{"x": [None]}], "Python objects"),
        ([{"x": [0, 0], "truncated": [True, False]}], "truncated is set before the last step"),
        ([{"x": [0], "terminated": [0.5]}], "only booleans"),
        ([{"obs": [0], "final_obs": 0.5}], "final_obs is float64"),
        ([{"obs": [0], "final_obs": [1, 2]}], "final_obs has shape"),
    ],
)
def test_bad_episodes_are_refused_by_name(episodes, cause):
    with pytest.raises(ValueError, match=cause):
        ep.Episodes.from_list(episodes)


@pytest.mark.parametrize("name", ["done", "dones", "terminals", "timeouts", "is_last", "is_first"])
def test_an_end_under_another_name_is_refused_unless_the_flags_say_it_too(name):
    ends = np.array([0, 1, 0, 0], bool)
    steps = {"obs": np.arange(4), name: np.roll(ends, 1) if name == "is_first" else ends}
    for build in (ep.Episodes.from_steps, lambda steps: ep.Episodes.from_list([steps])):
        for flags in ({}, {"terminated": np.zeros(4)}, {"truncated": np.zeros(4)}):
            with pytest.raises(ValueError, match=f"{name} is set in row"):
                build(steps | flags)
    for flags in ({"terminated": ends}, {"terminated": ends & False, "truncated": ends}):
        assert ep.Episodes.from_steps(steps | flags).lengths.tolist() == [2, 2]


def test_a_done_on_the_last_step_is_not_taken_for_a_time_limit():
    with pytest.raises(ValueError, match="done is set in row 1"):
        ep.Episodes.from_list([{"obs": [0, 1], "done": [False, True]}])


def test_from_list_takes_final_observations_from_next_obs_and_refuses_a_reset_inside():
    data = ep.Episodes.from_list(
        [{"obs": [0, 1], "next_obs": [1, 2]}, {"obs": [7], "next_obs": [8]}]
    )
    assert [episode["final_obs"] for episode in data] == [2, 8] and "next_obs" not in data
    with pytest.raises(ValueError, match="episode 0: next_obs of step 1 .*from_steps"):
        ep.Episodes.from_list([{"obs": [0, 1, 7], "next_obs": [1, 2, 8]}])
    with pytest.raises(ValueError, match="only one of them"):
        ep.Episodes.from_list([{"obs": [0], "next_obs": [1], "final_obs": 2}])


def test_each_episode_of_a_list_may_have_its_own_form():
    data = ep.Episodes.from_list(
        [
            {"obs": np.arange(3), "x": np.ones(2, int), "terminated": np.array([[0], [1]])},
            {"obs": np.arange(1), "x": np.array([0.5]), "terminated": True, "final_obs": 9},
            {"obs": np.arange(2), "x": np.ones(2), "truncated": [False, True]},
        ]
    )
    assert data["terminated"].values.tolist() == [False, True, True, False, False]
    assert [episode["final_obs"] for episode in data] == [2, 9, None]
    assert data["x"].values.tolist() == [1, 1, 0.5, 1, 1]


def test_from_rollout_cuts_a_block_and_leaves_out_its_reset_rows():
    next_obs = np.array([[1, 11], [2, 12], [5, 13], [6, 14]])
    ended, zeros = next_obs == 2, np.zeros((4, 2))
    data = ep.Episodes.from_rollout(
        [0, 10], zeros, next_obs, zeros, ended, ended & False, autoreset="next_step", x=-next_obs
    )
    next_obs[:] = 0
    assert [row.tolist() for row in data["obs"]] == [[0, 1], [10, 11, 12, 13], [5]]
    assert [episode["final_obs"] for episode in data] == [2, 14, 6]
    assert data[0]["terminated"][-1] and data[2]["x"].tolist() == [-6]


def test_a_large_list_is_joined_in_order():
    values = np.arange(10**6)
    data = ep.Episodes.from_list({"x": part} for part in np.array_split(values, 7))
    np.testing.assert_array_equal(data["x"].values, values)


def test_the_constructor_takes_names_paths_and_nests():
    data = ep.Episodes(
        {"action": [1, 2], "obs": {"a": [0, 1]}, ("infos", "x"): [3, 4]},
        [0, 2],
        {"obs": {"a": [2]}},
    )
    assert data.fields == ["action", "obs/a", "infos/x", "terminated", "truncated"]
    assert data[0]["final_obs"] == {"a": 2}


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        ({"discount": np.array([1, np.nan])}, "discount is nan in row 1"),
        ({"discount": np.array([-0.5, 1])}, "discount is -0.5 in row 0"),
        ({"x": np.ma.array([1, 2], mask=[0, 1])}, "masked array"),
    ],
)
def test_a_bad_discount_or_a_masked_array_is_refused_at_every_door(field, cause):
    data = ep.Episodes.from_steps({"y": [0, 0]})
    for build in (
        lambda: ep.Episodes.from_steps(field),
        lambda: ep.Episodes.from_list([field]),
        lambda: ep.Episodes(field, [0, 2]),
        lambda: data.with_fields(**field),
    ):
        with pytest.raises(ValueError, match=cause):
            build()


def test_values_of_whole_episodes_follow_them_and_are_read_only(tmp_path):
    data = ep.Episodes.from_list(
        [{"x": [0]}, {"x": [1]}], per_episode={"task": ["open", "shut it"]}
    )
    data = data.with_per_episode(goal={"name": np.array(["a", "b"], object)})
    other = data[:1].with_per_episode(task=["a longer task"])
    ep.save(tmp_path / "data.h5", ep.Episodes.concatenate([data[::-1], other]))
    loaded = ep.load(tmp_path / "data.h5")
    assert loaded.per_episode["task"].tolist() == ["shut it", "open", "a longer task"]
    assert loaded.store.per_episode["goal", "name"].tolist() == ["b", "a", "a"]
    assert list(data.with_per_episode(goal=None).per_episode) == ["task"]
    for target in (data.per_episode, data.per_episode["goal"]):
        with pytest.raises(TypeError, match="with_per_episode"):
            target["task"] = [1, 2]
    with pytest.raises(AttributeError, match="with_per_episode"):
        data.per_episode = {}
    with pytest.raises(ValueError, match=r"2 episodes, but task has shape \(\)"):
        data.with_per_episode(task="one for all")
    with pytest.raises(ValueError, match="x is a field of every step"):
        data.with_per_episode(x=[1, 2])


def test_first_timesteps_follow_their_episodes(tmp_path):
    data = ep.Episodes({"x": [0, 1, 2]}, [0, 2, 3], first_timesteps=[5, 0], after_terminal=[1, 0])
    ep.save(tmp_path / "data.h5", ep.Episodes.concatenate([data[::-1], data[:1].select(["x"])]))
    loaded = ep.load(tmp_path / "data.h5")
    assert loaded.after_terminal.tolist() == [False, True, True]
    assert loaded.locate(np.arange(5))[1].tolist() == [0, 5, 6, 5, 6]
    with pytest.raises(ValueError, match="must not be negative"):
        ep.Episodes({"x": [0]}, [0, 1], first_timesteps=[-1])


def numpy_stats(values, axis=0):
    values = values.astype(float)
    stats = {name: getattr(values, name)(axis) for name in ("mean", "std", "min", "max")}
    return stats | {"q01": np.quantile(values, 0.01, axis), "q99": np.quantile(values, 0.99, axis)}


@pytest.mark.parametrize("count", [1, 2, 150, 200_000])
def test_stats_are_those_of_numpy(count):
    rng = np.random.default_rng(0)
    fields = {"obs": {"a": rng.normal(1e6, 1, (count, 3)), "b": np.arange(count)}}
    fields["obs"]["a"][-1, 0] = np.nan
    stats = ep.Episodes.from_steps(fields).stats(["obs"])
    for name, values in fields["obs"].items():
        for key, expected in numpy_stats(values).items():
            np.testing.assert_allclose(stats[f"obs/{name}"][key], expected, 1e-9)
            assert stats[f"obs/{name}"][key].shape == values.shape[1:]


@pytest.mark.parametrize(
    ("shape", "dtype", "axes"),
    [
        ((16, 20, 3), np.uint8, (0, 1, 2)),
        ((3, 16, 20), np.float32, (0, 2, 3)),
        ((2, 16, 20, 3), np.uint8, (0, 1, 2, 3)),
        ((16, 20), np.uint8, None),
        ((2, 3, 3), np.float32, 0),
    ],
)
def test_stats_of_images_are_by_channel(shape, dtype, axes):
    images = np.random.default_rng(0).uniform(0, 255, (30, *shape)).astype(dtype)
    stats = ep.Episodes.from_steps({"image": images}).stats()["image"]
    for key, expected in numpy_stats(images, axes).items():
        np.testing.assert_allclose(stats[key], expected, 1e-5)
        assert stats[key].shape == np.atleast_1d(expected).shape
