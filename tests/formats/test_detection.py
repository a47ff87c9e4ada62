"""Files that look like one layout and are another. No row is shifted or dropped on a guess."""

import re

import numpy as np
import pytest
from layout_writers import LAYOUTS, d4rl_rows, make_episodes, ogbench_rows, write_layout
from support import assert_same, sample_file, write_hdf5

import episodic as ep

ROWS = np.arange(4.0)
DONE = np.array([0, 1, 0, 1], bool)


@pytest.fixture
def npz(tmp_path):
    def write(name="data.npz", **arrays):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.savez(tmp_path / name, **arrays)
        return tmp_path / name

    return write


def following_advice(path, **options):
    """The file is refused; this loads it with the last `keys=` that the refusal shows."""
    with pytest.raises(ep.FormatError, match="keys=") as refusal:
        ep.load(path, **options)
    return ep.load(path, keys=eval(re.findall(r"keys=(\{.*?\})", str(refusal.value))[-1]))


def test_transitions_with_dreamers_keys_are_refused_with_the_call_that_reads_them(npz):
    path = npz(obs=ROWS, action=ROWS, reward=ROWS, next_obs=ROWS + 1, done=DONE)
    with pytest.raises(ep.FormatError, match="its keys are: obs, action, reward, next_obs, done"):
        ep.load(path)
    data = following_advice(path)
    assert data.lengths.tolist() == [2, 2] and data["action"].values.tolist() == [0, 1, 2, 3]
    assert [episode["final_obs"] for episode in data] == [2, 4]


@pytest.mark.parametrize("flags", [{"done": [0, 0, 1]}, {}])
def test_a_folder_of_episodes_keeps_each_action_on_its_own_row(npz, flags):
    for name in ("0", "1"):
        path = npz(f"runs/{name}.npz", obs=ROWS[:3], action=[1, 2, 4], reward=[0, 0, 1], **flags)
    with pytest.raises(ep.FormatError, match='format="dreamer".*(keys=|format="steps")'):
        ep.load(path.parent)
    data = following_advice(path.parent) if flags else ep.load(path.parent, "steps")
    assert [episode["action"].tolist() for episode in data] == [[1, 2, 4]] * 2
    assert ep.load(path.parent, "dreamer")[0]["action"].tolist() == [2, 4]


@pytest.mark.parametrize(
    "more",
    [
        {"image": ROWS},
        {"image": ROWS, "is_terminal": ROWS == 3},
        {"obs": ROWS, "discount": [1, 1, 1, 0.0]},
        {"observation": ROWS, "is_first": ROWS == 0, "is_last": ROWS == 3},
    ],
)
def test_action_0_with_no_reward_is_not_taken_for_a_dummy(npz, more):
    arrays = {"action": [0, 1, 1, 0], "reward": [0, 0, 0, 1.0]} | more
    with pytest.raises(ep.FormatError, match='format="dreamer"'):
        ep.load(npz(**arrays))
    assert ep.load(npz("20240504T040956-d7ee-4.npz", **arrays)).num_steps == 3


def test_every_file_of_a_dreamer_folder_must_have_a_dummy_row(npz):
    npz("runs/0.npz", image=ROWS, action=ROWS, reward=ROWS)
    path = npz("runs/1.npz", image=ROWS, action=ROWS + 1, reward=ROWS)
    for fields in (None, ["obs"]):
        with pytest.raises(ep.FormatError, match="1.npz, unlike the first file, has no dummy"):
            ep.load(path.parent, fields=fields)


@pytest.mark.parametrize(
    ("name", "timeouts", "terminated"),
    [("dones", [0, 1, 0, 0], [3]), ("dones", [1, 1, 0, 0], [1, 3]), ("terminals", DONE, [1, 3])],
)
def test_a_done_that_includes_the_time_limits_does_not_terminate_them(
    npz, name, timeouts, terminated
):
    data = following_advice(npz(obs=ROWS, action=ROWS, timeouts=timeouts, **{name: DONE}))
    assert np.flatnonzero(data["terminated"].values).tolist() == terminated
    assert data.lengths.tolist() == ([1, 1, 2] if timeouts[0] else [2, 2])


def test_pairs_without_rewards_keep_every_step(npz):
    data = ep.load(npz(observations=ROWS, next_observations=ROWS + 1, actions=ROWS, terminals=DONE))
    assert data.lengths.tolist() == [2, 2] and data[1]["final_obs"] == 4


@pytest.mark.parametrize(
    "more", [{"rews": ROWS}, {"dones": DONE}, {"terminals": [0, 1, 0, 0]}, {"next_obs": ROWS}]
)
def test_ogbench_is_not_assumed_against_the_evidence(npz, more):
    path = npz(**{"observations": ROWS, "actions": ROWS, "terminals": DONE} | more)
    with pytest.raises(ep.FormatError, match='format="d4rl".*format="ogbench"'):
        ep.load(path)
    assert ep.load(path, "ogbench").num_steps == 2


def bare_rows(lengths):
    ends = np.isin(np.arange(sum(lengths)), np.cumsum(lengths) - 1)
    return {"observations": np.arange(len(ends)), "actions": ends + 1, "terminals": ends * 1}


@pytest.mark.parametrize("lengths", [[2, 2], [5, 3], [200, 200], [101, 201], [7]])
def test_demonstrations_without_rewards_are_not_taken_for_ogbench(npz, lengths):
    path = npz(**bare_rows(lengths))
    with pytest.raises(ep.FormatError, match='format="d4rl".*format="ogbench"'):
        ep.load(path)
    assert ep.load(path, "d4rl").lengths.tolist() == lengths
    assert ep.load(path, "ogbench").num_steps == sum(lengths) - len(lengths)


@pytest.mark.parametrize(
    ("name", "rows"),
    [("renamed.npz", 1001), ("powderworld-easy-play-v0.npz", 4), ("cube-noisy-v0-val.npz", 4)],
)
def test_ogbench_files_without_qpos_are_told_by_their_lengths_or_names(npz, name, rows):
    assert ep.load(npz(name, **bare_rows([rows] * 2))).lengths.tolist() == [rows - 1] * 2


def test_ogbenchs_compact_form_gives_the_same_episodes(npz):
    arrays = ogbench_rows(make_episodes([3, 2]))
    ends = arrays["terminals"]
    compact = arrays | {"valids": 1.0 - ends, "terminals": ends | np.roll(ends, -1)}
    assert_same(ep.load(npz("compact.npz", **compact)), ep.load(npz(**arrays)))


def test_d3rlpy_before_1_has_the_reward_that_led_to_each_row(tmp_path):
    arrays = {"observations": ROWS[:3], "actions": ROWS[:3], "rewards": [0, 5, 7.0]}
    arrays |= {"terminals": [0, 0, 1.0], "episode_terminals": [0, 0, 1.0], "discrete_action": False}
    (episode,) = ep.load(write_hdf5(tmp_path / "old.h5", arrays | {"create_mask": False}))
    assert episode["reward"].tolist() == [5, 7] and episode["action"].tolist() == [0, 1]
    assert episode["terminated"].tolist() == [False, True] and episode["final_obs"] == 2
    newer = ep.load(write_hdf5(tmp_path / "new.h5", arrays | {"version": "1.0"}))
    assert newer["reward"].values.tolist() == [0, 5, 7]
    with pytest.raises(ep.FormatError, match='format="d4rl".*format="d3rlpy"'):
        ep.load(write_hdf5(tmp_path / "either.h5", arrays))


@pytest.mark.parametrize("key", ["truncations", "dones", "episode_starts", "masks"])
def test_d4rls_keys_beside_another_writers_flags_are_refused(npz, key):
    arrays = d4rl_rows(make_episodes([2, 3]))
    ends = arrays.pop("timeouts")
    del arrays["next_observations"]
    other = {"episode_starts": np.roll(ends, 1), "masks": 1.0 - ends}.get(key, ends)
    path = npz(**arrays, **{key: other})
    with pytest.raises(ep.FormatError, match=f"{key} does not agree with terminals"):
        ep.load(path)
    assert ep.load(path, "d4rl").lengths.tolist() == [5]
    if key != "masks":
        assert following_advice(path).lengths.tolist() == [2, 3]


def test_a_file_that_fits_two_formats_is_refused_until_one_is_named(tmp_path):
    groups = LAYOUTS["minari"](make_episodes([2])) | LAYOUTS["robomimic"](make_episodes([3]))
    path = write_layout(tmp_path, groups)
    with pytest.raises(ep.FormatError, match='data, episode_0.*"minari" or format="robomimic"'):
        ep.load(path)
    assert [ep.load(path, name).num_steps for name in ("minari", "robomimic")] == [2, 3]


def test_keys_may_name_groups_and_leave_other_arrays_their_names(tmp_path):
    arrays = {"seen/a": ROWS, "seen/b": ROWS, "log/u": -ROWS, "over": DONE, "cost": ROWS}
    path = write_hdf5(tmp_path / "mine.h5", arrays | {"level": [7, 8], "version": 3})
    data = ep.load(path, keys={"obs": "seen", "action": "log/u", "truncated": "over"})
    assert data.fields == ["obs/a", "obs/b", "action", "cost", "terminated", "truncated"]
    assert data.per_episode["level"].tolist() == [7, 8] and data.metadata == {"version": 3}
    assert not data["terminated"].values.any()


def test_with_is_first_a_terminal_flag_ends_no_episode(npz):
    path = npz(obs=ROWS, action=ROWS, start=[1, 0, 0, 1], lost=DONE)
    data = ep.load(path, keys={"is_first": "start", "terminated": "lost"})
    assert data.lengths.tolist() == [3, 1] and data["terminated"].values.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"acts": "action"}, "maps our names to the file's, and 'acts' is none"),
        ({"action": "act"}, "no field 'act'; the fields are obs, acts, dones"),
        ({"terminated": "dones"}, 'no action.*"action": "acts"'),
        ({"action": "acts"}, 'dones ends episodes.*"terminated": "dones"'),
        (["acts"], "keys must be a dict"),
    ],
)
def test_wrong_keys_are_refused_with_the_fix(npz, keys, cause):
    with pytest.raises(ep.FormatError, match=cause):
        ep.load(npz(obs=ROWS, acts=ROWS, dones=DONE), keys=keys)


def test_a_key_that_only_looks_like_a_flag_can_be_kept_as_a_field(npz):
    data = ep.load(npz(obs=ROWS, action=ROWS, dones=DONE), keys={"truncated": None})
    assert data.lengths.tolist() == [4] and "dones" in data


def test_stable_baselines_expert_data_loads_with_its_own_returns():
    path = sample_file("steps/sb_expert_pendulum.npz")
    data = following_advice(path)
    assert data.lengths.tolist() == [200] * 100
    np.testing.assert_allclose(data.returns(), data.per_episode["episode_returns"])
    keys = {"action": "actions", "reward": "rewards", "is_first": "episode_starts"}
    assert_same(ep.load(path, keys=keys, episodes=[70, 3]), data[[70, 3]])
