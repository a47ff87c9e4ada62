"""Our batches beside the real lerobot's, on local folders only.

It needs an environment of its own, which `make compare-lerobot` sets up.
"""

# ruff: noqa: E402
import os
import tempfile

os.environ["HF_HUB_OFFLINE"] = "1"
HOME = tempfile.TemporaryDirectory()
os.environ["HF_HOME"] = HOME.name

import numpy as np
import pytest
import torch
from lerobot.configs import RGBEncoderConfig
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot_samples import numbered, write_dataset
from support import sample_file

import episodic as ep
from episodic.formats.layouts.lerobot.info import field_paths
from episodic.primitives import nest


def assert_batches_agree(root):
    """Every row, with the step before it for each observation and eight actions from it on."""
    data = ep.load(root)
    features, fps = data.metadata["features"], data.metadata["fps"]
    paths = field_paths(features)
    steps = {key: [-1, 0] for key, path in paths.items() if path[0] == "obs"} | {"action": range(8)}
    theirs = LeRobotDataset(
        "local/data",
        root,
        delta_timestamps={key: [t / fps for t in at] for key, at in steps.items()},
        video_backend="pyav",
        depth_output_unit="m",
    )
    assert len(theirs) == data.num_steps
    expected = torch.utils.data.default_collate([theirs[row] for row in range(len(theirs))])
    view = ep.Offsets({nest.name_of(paths[key]): at for key, at in steps.items()})
    batch = ep.Sampler(data, view).get(np.arange(data.num_steps))
    for key in steps:
        ours = nest.flatten(batch)[paths[key]]
        if features[key]["dtype"] in ("image", "video"):
            scale = {"uint8": 255, "uint16": 1000, "float32": 1}[ours.dtype.name]
            ours = np.moveaxis(ours, -1, -3) / scale
        np.testing.assert_allclose(ours, expected[key], atol=1e-5, err_msg=key)
        is_real = batch["mask"][nest.name_of(paths[key])]
        np.testing.assert_array_equal(~is_real, expected[f"{key}_is_pad"])
    for key in features.keys() - steps.keys():
        if (name := nest.name_of(paths[key])) in data:
            ours = data[name].values  # lerobot gives every float as float32
            ours = ours.astype(np.float32) if ours.dtype.kind == "f" else ours
            np.testing.assert_array_equal(ours, expected[key], err_msg=key)
    assert data["task"].values.tolist() == expected["task"]
    return theirs


def test_the_sample_that_lerobot_wrote():
    assert_batches_agree(sample_file("robots/lerobot_v30_made"))


@pytest.mark.parametrize(
    ("kind", "codec"),
    [("video", "libsvtav1"), ("video", "h264"), ("video", "hevc"), ("image", "h264")],
)
def test_what_lerobot_records_and_our_copy_of_it(tmp_path, kind, codec):
    axes, depth = ["height", "width", "channels"], {"is_depth_map": True}
    features = {
        "action": {"dtype": "float32", "shape": (2,), "names": None},
        "observation.images.top": {"dtype": kind, "shape": (64, 96, 3), "names": axes},
        "observation.images.near": {
            "dtype": kind,
            "shape": (64, 96, 1),
            "names": axes,
            "info": {**depth},
        },
        "observation.images.far": {
            "dtype": kind,
            "shape": (64, 96, 1),
            "names": axes,
            "info": {**depth},
        },
    }
    recorder = LeRobotDataset.create(
        "local/data", 30, features, root=tmp_path / "theirs", rgb_encoder=RGBEncoderConfig(codec)
    )
    rng = np.random.default_rng(0)
    for episode, length in enumerate([9, 14, 6]):
        for frame in numbered(100 * episode + np.arange(length)):
            frame[32:] = rng.integers(0, 256, 3)
            recorder.add_frame(
                {
                    "action": rng.normal(size=2).astype(np.float32),
                    "observation.images.top": frame,
                    "observation.images.near": rng.integers(20, 900, (64, 96, 1), np.uint16),
                    "observation.images.far": 9 * rng.random((64, 96, 1), np.float32),
                    "task": f"task {episode % 2}",
                }
            )
        recorder.save_episode(parallel_encoding=False)
    recorder.finalize()
    assert_batches_agree(tmp_path / "theirs")
    ep.save(tmp_path / "ours", ep.load(tmp_path / "theirs", episodes=[2, 0]), format="lerobot")
    copy = assert_batches_agree(tmp_path / "ours")
    assert {copy.features[key]["dtype"] for key in copy.meta.camera_keys} == {kind}


@pytest.mark.parametrize("video", [None, "av1", "h264"])
def test_lerobot_reads_what_we_write(tmp_path, video):
    rng = np.random.default_rng(0)
    obs = {"state": rng.normal(size=(20, 3)).astype("f4"), "grid": rng.integers(9, size=(20, 2, 3))}
    obs["images"] = {"top": numbered(range(20)), "grey": numbered(range(20))[..., :1]}
    columns = {"obs": obs, "action": rng.normal(size=(20, 2)), "reward": np.arange(20, dtype="f4")}
    columns |= {"note": np.arange(20).astype("U2"), "terminated": np.arange(20) == 6}
    data = ep.Episodes(columns, [0, 7, 8, 20]).with_per_episode(task=["a", "à gauche", "a"])
    ep.save(tmp_path / "ours", data, format="lerobot", fps=30, video=video)
    theirs = assert_batches_agree(tmp_path / "ours")
    np.testing.assert_allclose(theirs.meta.stats["action"]["std"], columns["action"].std(0))
    assert theirs.meta.stats["observation.images.top"]["mean"].shape == (3, 1, 1)
    assert len(LeRobotDataset("local/data", tmp_path / "ours", episodes=[2])) == 12


@pytest.mark.filterwarnings("ignore:the camera")
@pytest.mark.parametrize("name", [None, "lerobot_v20_groot", "lerobot_v21_made"])
def test_lerobot_reads_an_old_version_that_we_convert(tmp_path, name):
    old = sample_file(f"robots/{name}") if name else write_dataset(tmp_path / "old", "v2.0")
    ep.save(tmp_path / "ours", ep.load(old), format="lerobot")
    assert_batches_agree(tmp_path / "ours")
