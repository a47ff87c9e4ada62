"""ALOHA, ManiSkill and d3rlpy 2."""

import h5py
import numpy as np
import pytest
import robot_writers as write
from support import assert_same, sample_file, write_hdf5

import episodic as ep

CAMERA = "observations/images/top"


def values(data, name):
    return np.asarray(data[name].values)


def replace(path, name, **options):
    with h5py.File(path, "r+") as file:
        if name in file:
            del file[name]
        if options:
            file.create_dataset(name, **options)


@pytest.mark.parametrize(
    ("storage", "stays"),
    [
        ({}, True),
        ({"chunks": None}, True),
        ({"compression": "gzip"}, True),
        ({"compression": "lzf"}, False),
        ({"chunks": (2, 5, 5, 3)}, False),
    ],
)
def test_aloha_frames_are_right_and_stay_in_their_files_where_they_can(tmp_path, storage, stays):
    data = ep.load(write.write_aloha(tmp_path, **storage))
    assert data.lengths.tolist() == [5, 3, 4, 6] and not data.final_obs_known.any()
    assert data.per_episode["name"][2] == "episode_10.hdf5"
    assert_same(data[2]["obs"]["images"]["top"][:], write.frames(2, 4))
    if stays:
        assert len(ep.load(tmp_path, max_bytes=2000)) == 4
    else:
        with pytest.raises(ep.FormatError, match="declares"):
            ep.load(tmp_path, max_bytes=2000)


def test_aloha_jpegs_have_the_channels_that_opencv_was_given(tmp_path):
    data = ep.load(write.write_aloha(tmp_path, jpeg=True))
    assert abs(data[3]["obs"]["images"]["top"][:].astype(int) - write.frames(3, 6)).max() <= 2


def test_aloha_jpegs_of_varying_length_are_read(tmp_path):
    files = np.empty(5, object)
    files[:] = [np.frombuffer(write.picture_file(f, "JPEG"), np.uint8) for f in write.frames(0, 5)]
    write.write_aloha(tmp_path, rows=[5])
    replace(tmp_path / "episode_0.hdf5", CAMERA, data=files, dtype=h5py.vlen_dtype(np.uint8))
    assert values(ep.load(tmp_path), "obs/images/top")[4, 0, 0] == pytest.approx([200, 4, 0], abs=2)


def test_one_aloha_file_is_one_episode(tmp_path):
    write.write_aloha(tmp_path)
    replace(tmp_path / "episode_5.hdf5", "language", data="fold the towel")
    data = ep.load(tmp_path / "episode_5.hdf5")
    assert data.lengths.tolist() == [3] and data.per_episode["language"][0] == "fold the towel"


@pytest.mark.parametrize("rows_written", [0, 2])
def test_aloha_frames_that_were_never_written_are_not_zeros(tmp_path, rows_written):
    path = write.write_aloha(tmp_path) / "episode_5.hdf5"
    replace(path, CAMERA, shape=(3, 20, 20, 3), dtype="u1", chunks=(1, 20, 20, 3))
    with h5py.File(path, "r+") as file:
        file[CAMERA][:rows_written] = 1
    with pytest.raises(ep.FormatError, match=r"episode_5\.hdf5.*never written"):
        ep.load(tmp_path)


@pytest.mark.parametrize("name", ["episode_0.hdf5", "episode_5.hdf5"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(write.LFS_POINTER), "git lfs pull"),
        (lambda path: path.write_bytes(path.read_bytes()[:-50]), "incomplete"),
        (lambda path: replace(path, "action", data=np.ones((9, 1))), "same number of rows"),
    ],
)
def test_a_damaged_aloha_file_is_named(tmp_path, name, damage, message):
    damage(write.write_aloha(tmp_path) / name)
    with pytest.raises(ep.FormatError, match=f"{name}.*{message}"):
        ep.load(tmp_path)


def test_an_aloha_file_that_lacks_a_camera_is_named(tmp_path):
    replace(write.write_aloha(tmp_path) / "episode_10.hdf5", CAMERA)
    with pytest.raises(ep.FormatError, match=r"episode_10\.hdf5.*lacks obs/images/top"):
        ep.load(tmp_path)


def test_files_that_only_look_like_alohas_are_refused(tmp_path):
    write_hdf5(tmp_path / "episode_0.hdf5", {"obs": np.ones(3), "action": np.ones(3)})
    with pytest.raises(ep.FormatError, match="observations/qpos"):
        ep.load(tmp_path)
    steps = {"observations/qpos": np.ones(4), "action": np.ones(4), "done": [0, 1, 0, 1]}
    with pytest.raises(ep.FormatError, match='format="aloha"'):
        ep.load(write_hdf5(tmp_path / "episode_0.hdf5", steps))


def test_maniskill_keeps_its_final_rows_and_flags_on_each_step(tmp_path):
    path = write.write_maniskill(tmp_path / "demos.h5")
    data = ep.load(path)
    assert data.lengths.tolist() == [5, 3, 4, 6] and data[2]["final_obs"]["state"] == 2004
    assert data[3]["terminated"].tolist() == [1, 0] * 3
    assert data[3]["truncated"].tolist() == [0] * 5 + [1]
    assert data.per_episode["episode_seed"].tolist() == [0, 1, 2, 3]
    assert data.per_episode["final"]["env_states"]["actors"]["cube"][1] == 1003
    assert data.metadata["env_info"] == {"env_id": "Toy-v1"}
    for other in (path.with_suffix(".json"), tmp_path):
        assert_same(ep.load(other), data)
    path.with_suffix(".json").unlink()
    assert_same(ep.load(path)[0], data[0])


def test_maniskill_without_observations_loads(tmp_path):
    with h5py.File(write.write_maniskill(tmp_path / "demos.h5"), "r+") as file:
        for group in file.values():
            del group["obs"]
            group.create_group("obs")
    assert "obs" not in ep.load(tmp_path / "demos.h5")


def test_files_that_only_look_like_maniskills_are_refused(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"traj_0/obs": np.ones(3), "traj_0/actions": np.ones(3)})
    with pytest.raises(ep.FormatError, match='format="maniskill"'):
        ep.load(path)
    with pytest.raises(ep.FormatError, match="one row more"):
        ep.load(path, "maniskill")


@pytest.mark.parametrize("tuples", [False, True])
def test_d3rlpy_has_a_step_on_every_row(tmp_path, tuples):
    data = ep.load(write.write_d3rlpy(tmp_path / "d3.h5", rows=[2] * 11 + [3], tuples=tuples))
    obs = (write.numbers(11, 3), write.frames(11, 3)) if tuples else write.numbers(11, 3)
    assert_same(data[11]["obs"], obs)
    assert values(data, "reward").shape == (25,) and not data.final_obs_known.any()
    assert data[10]["terminated"].tolist() == [0, 1] and data[11]["truncated"].tolist() == [0, 0, 1]


def test_an_incomplete_d3rlpy_file_is_named(tmp_path):
    path = write.write_d3rlpy(tmp_path / "d3.h5")
    replace(path, "actions_2")
    with pytest.raises(ep.FormatError, match="actions_2 is missing"):
        ep.load(path)
    replace(path, "num_episodes", data=10**15)
    with pytest.raises(ep.FormatError, match="incomplete"):
        ep.load(path)


@pytest.mark.parametrize(("kind", "pixel"), [("raw", [200, 30, 30]), ("jpeg", [199, 29, 27])])
def test_the_samples_of_aloha_have_their_true_values(kind, pixel):
    data = ep.load(sample_file(f"robots/aloha_made/{kind}"))
    assert data.lengths.tolist() == [6, 4, 5]
    assert data[2]["obs"]["qpos"][3, 0] == -data[2]["action"][3, 0] == 1003
    assert values(data, "obs/images/cam_left_wrist")[-1, 9, 9].tolist() == pixel


def test_the_sample_of_maniskill_has_its_true_values():
    data = ep.load(sample_file("robots/maniskill_rlboilerplate/trajectory.h5"))
    assert data.lengths.tolist() == [50, 50] and not values(data, "terminated").any()
    assert data.returns() == pytest.approx([1.1488127, 1.0320275])
    found = [data[0]["obs"][0, 0], data[0]["final_obs"][0], data[0]["action"][0, 0]]
    assert found == pytest.approx([0.03528105, -1.1513842, -0.6028115])


def test_a_maniskill_folder_names_its_git_lfs_pointer(tmp_path):
    write.write_maniskill(tmp_path / "demos.h5").write_bytes(write.LFS_POINTER)
    with pytest.raises(ep.FormatError, match=r"demos.h5: .*git lfs pull"):
        ep.load(tmp_path)


def test_deep_json_beside_maniskill_data_is_refused(tmp_path):
    path = write.write_maniskill(tmp_path / "demos.h5")
    path.with_suffix(".json").write_text('{"a":' * 40 + "1" + "}" * 40)
    with pytest.raises(ep.FormatError, match=r"demos.json: it is nested more than 32"):
        ep.load(path)
