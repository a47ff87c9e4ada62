"""Real published files, with figures that were computed with h5py and NumPy alone."""

import h5py
import numpy as np
import pytest
from support import assert_same, sample_file

import episodic as ep

FIGURES = {
    "d4rl/hopper_medium-v2.hdf5": (2, 911, 2877.914450, [470, 441]),
    "d4rl/halfcheetah_medium-v2.hdf5": (2, 2000, 9549.504969, [1000, 1000]),
    "d4rl/hopper_medium_replay-v1.hdf5": (2, 49, 48.245945, [40, 9]),
    "d4rl/hopper_medium.hdf5": (2, 524, 1720.025106, [211, 313]),
    "d4rl/antmaze-medium-diverse-v0.hdf5": (3, 67, 3, [65, 1, 1]),
    "d4rl/antmaze-large-play-v0.hdf5": (2, 1998, 0, [999, 999]),
    "d4rl/door-human-v1.hdf5": (2, 600, 750.571138, [300, 300]),
    "d4rl/maze2d-umaze-v1-sparse.hdf5": (137, 10000, 815, [1, 63, 130]),
    "d4rl/empty_traj.hdf5": (0, 0, 0, []),
    "robomimic/lift_low_dim.hdf5": (2, 117, 10, [59, 58]),
    "minari/door-human-v2": (25, 6729, 20070.330800, [300] * 5 + [293, 284]),
    "dreamer": (1, 500, 845.754989, [500]),
}


@pytest.mark.parametrize("name", FIGURES)
def test_every_file_gives_its_figures_and_survives_our_format(name, tmp_path):
    data, (episodes, steps, reward, lengths) = ep.load(sample_file(name)), FIGURES[name]
    assert (len(data), data.num_steps) == (episodes, steps)
    assert data.returns().sum() == pytest.approx(reward, abs=1e-6)
    assert data.lengths[: len(lengths)].tolist() == lengths
    rewards = ep.load(sample_file(name), fields=["reward"])
    assert set(rewards.fields) == {"reward", "terminated", "truncated"}
    assert_same(rewards.state()["steps"], data.select(["reward"]).state()["steps"])
    ep.save(tmp_path / "copy.h5", data)
    assert_same(ep.load(tmp_path / "copy.h5"), data)


@pytest.mark.parametrize(
    "name", [name for name in FIGURES if "d4rl" in name and "empty" not in name]
)
def test_every_pair_is_the_files_own(name):
    sampler = ep.Sampler(ep.load(sample_file(name)), ep.Transitions())
    batch = sampler.get(sampler.ids())
    with h5py.File(sample_file(name)) as file:
        obs, rows = file["observations"][()], batch["id"]
        assert_same(batch["obs"], obs[rows])
        if "next_observations" in file:
            assert_same(batch["next_obs"], file["next_observations"][()])
        else:  # a terminal step repeats its observation, and a timeout's step is left out
            assert_same(batch["next_obs"], obs[rows + ~batch["terminated"]])
            assert not batch["truncated"].any()


def test_hopper_has_its_metadata_scores_and_rlds_steps():
    data = ep.load(sample_file("d4rl/hopper_medium-v2.hdf5"))
    assert data.metadata["algorithm"] == "SAC" and data.metadata["iteration"] == 400
    assert data.metadata["policy"]["fc1"]["weight"].shape == (256, 256)
    np.testing.assert_allclose(
        ep.normalized_score("hopper_medium-v2.hdf5", data.returns()).mean(), 44.8363, atol=1e-3
    )
    episode = next(data.to_rlds())
    np.testing.assert_allclose(
        episode["steps"]["observation"][-1, :3], [0.6904, 0.0726, -1.3275], atol=1e-4
    )
    assert episode["steps"]["infos"]["qpos"].shape == (471, 6) and episode["algorithm"] == "SAC"


def test_antmaze_can_be_split_rightly():
    data = ep.load(sample_file("d4rl/antmaze-medium-diverse-v0.hdf5"), split="timeouts")
    assert data.lengths.tolist() == [67] and data["terminated"].sum().tolist() == [3]
    data = ep.load(sample_file("d4rl/antmaze-large-play-v0.hdf5"), split=np.arange(1998) == 1000)
    assert data.lengths.tolist() == [1001, 997]


@pytest.mark.parametrize("part", ["", "data", "data/main_data.hdf5", "data/metadata.json"])
def test_minari_opens_by_any_path_and_agrees_with_d4rl(part):
    data = ep.load(sample_file("minari/door-human-v2") / part)
    flat = ep.load(sample_file("d4rl/door-human-v1.hdf5"))
    assert_same(data[:2]["action"].values, flat["action"].values)
    assert ep.normalized_score(data.metadata, 2940.578369140625) == 100
    assert data.per_episode["seed"][0] == 8186877464689992278


def test_robomimic_keeps_trailing_dones_masks_and_final_observations():
    path = sample_file("robomimic/lift_low_dim.hdf5")
    data = ep.load(path)
    assert data["terminated"].sum().tolist() == [5, 5]
    with h5py.File(path) as file:
        assert_same(data[1]["final_obs"]["object"], file["data/demo_1/next_obs/object"][-1])
        for mask, names in file["mask"].items():
            wanted = [name for name in ("demo_0", "demo_1") if name.encode() in names[()]]
            assert data[data.per_episode["mask"][mask]].per_episode["name"].tolist() == wanted
            assert len(ep.load(path, mask=mask)) == len(wanted)


def test_dreamer_rows_are_realigned():
    episode = ep.load(sample_file("dreamer"))[0]
    with np.load(next(sample_file("dreamer").glob("*.npz"))) as file:
        assert_same(
            (episode["obs"], episode["final_obs"]),
            (file["observation"][:-1], file["observation"][-1]),
        )
        assert_same(
            (episode["action"], episode["reward"]), (file["action"][1:], file["reward"][1:, 0])
        )
