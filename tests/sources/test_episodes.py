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
