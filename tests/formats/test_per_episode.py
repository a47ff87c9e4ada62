"""Arrays and attributes that belong to a whole episode."""

import json

import h5py
import numpy as np
import pytest
from layout_writers import LAYOUTS, make_episodes, write_layout

import episodic as ep

GROUPS = {"robomimic": "data/demo_{}", "minari": "episode_{}"}


def written(folder, layout, lengths=(1, 3, 2), arrays=lambda number: {}, attributes=()):
    groups = LAYOUTS[layout](make_episodes(lengths))
    for number, each in enumerate(groups.values()):
        each.update(arrays(number))
    path = write_layout(folder, groups)
    for number, values in enumerate(attributes):
        with h5py.File(path, "a") as file:
            file[GROUPS[layout].format(number)].attrs.update(values)
    return path


@pytest.mark.parametrize("lengths", [(1, 3, 2), (1, 1, 1)])
@pytest.mark.parametrize("fields", [None, ["obs", "action"]])
def test_isaac_labs_initial_states_belong_to_their_episodes(tmp_path, lengths, fields):
    def initial(number):
        return {"initial_state/articulation/robot/joint_position": np.full((1, 9), number)}

    data = ep.load(written(tmp_path, "robomimic", lengths, initial), fields=fields)
    positions = data.per_episode["initial_state"]["articulation"]["robot"]["joint_position"]
    assert positions.tolist() == [[number] * 9 for number in range(3)]
    assert "initial_state" not in data and data.lengths.tolist() == list(lengths)


@pytest.mark.parametrize("layout", ["robomimic", "minari", "dreamer"])
def test_scalars_and_arrays_of_one_shape_belong_to_their_episodes(tmp_path, layout):
    path = written(tmp_path, layout, arrays=lambda n: {"level": n, "goal": np.full(7, n)})
    data = ep.load(path)
    assert (
        data.per_episode["level"].tolist() == data.per_episode["goal"][:, 6].tolist() == [0, 1, 2]
    )


@pytest.mark.parametrize("empty", [np.zeros(0), np.zeros((0, 5)), h5py.Empty("f")], ids=repr)
def test_empty_states_are_left_out(tmp_path, empty):
    data = ep.load(written(tmp_path, "robomimic", arrays=lambda number: {"states": empty}))
    assert data.num_steps == 6 and "states" not in data and "states" not in data.per_episode


def test_states_of_another_length_matter_only_if_they_are_chosen(tmp_path):
    path = written(tmp_path, "robomimic", arrays=lambda number: {"states": np.ones((9, 2))})
    with pytest.raises(ep.FormatError, match="states has shape .* leave it out with fields="):
        ep.load(path)
    assert ep.load(path, fields=["obs", "action", "reward"]).num_steps == 6


@pytest.mark.parametrize("layout", GROUPS)
def test_attributes_follow_their_episodes(tmp_path, layout):
    attributes = [
        {"success": number == 1, "ep_meta": json.dumps({"lang": "é" * number}), "a/b": [number, 1]}
        for number in range(3)
    ]
    data = ep.load(written(tmp_path, layout, attributes=attributes))[[2, 1]]
    assert data.per_episode["success"].tolist() == [False, True]
    assert [json.loads(text)["lang"] for text in data.per_episode["ep_meta"]] == ["éé", "é"]
    assert data.per_episode["a"]["b"].tolist() == [[2, 1], [1, 1]]


@pytest.mark.parametrize("layout", GROUPS)
def test_irregular_attributes_never_stop_a_load_or_change_a_value(tmp_path, layout):
    attributes = [
        {"score": 1, "note": "a", "size": [1], "id64": 1, "kind": 1, "rare": 2**60 + 1},
        {"score": 0.5, "size": [1, 2], "id64": np.uint64(2**63 + 1), "kind": "one"},
        {"size": [1], "id64": 3, "kind": 1},
    ]
    labels = ep.load(written(tmp_path, layout, attributes=attributes)).per_episode
    np.testing.assert_array_equal(labels["score"], [1, 0.5, np.nan])
    assert labels["note"].tolist() == ["a", "", ""]
    assert labels["id64"].tolist() == [1, 2**63 + 1, 3]
    assert not {"size", "kind", "rare"} & labels.keys()
