"""RLDS folders, as the real TensorFlow Datasets writes and reads them. It needs an environment of
its own, which `make compare-tfds` sets up."""

import os

os.environ["NO_GCE_CHECK"] = "true"

import numpy as np
import pytest

gcs_utils = pytest.importorskip("tensorflow_datasets.core.utils.gcs_utils")
gcs_utils._is_gcs_disabled = True

import tensorflow as tf  # noqa: E402
import tensorflow_datasets as tfds  # noqa: E402

import episodic as ep  # noqa: E402
from episodic.primitives import nest  # noqa: E402

SAMPLES = os.path.join(os.path.dirname(__file__), *[os.pardir] * 3, "shared", "data", "robots")
OUR_NAMES = {"observation": "obs", "is_terminal": "terminated", "language_instruction": "task"}
F = tfds.features


def step_features():
    numbers = [np.bool_, np.int8, np.uint8, np.int32, np.int64, np.uint64, np.float16, np.float64]
    observation = {
        f"{np.dtype(dtype)}_{encoding}": F.Tensor(shape=(2, 3), dtype=dtype, encoding=encoding)
        for dtype in numbers
        for encoding in ("none", "bytes", "zlib")
    }
    observation |= {
        "arm/pose": F.Tensor(shape=(7,), dtype=np.float32),
        "jpeg": F.Image(shape=(24, 32, 3), encoding_format="jpeg"),
        "gray_jpeg": F.Image(shape=(24, 32, 1), encoding_format="jpeg"),
        "png": F.Image(shape=(None, None, 3)),
        "rgba": F.Image(shape=(24, 32, 4), encoding_format="png"),
        "depth16": F.Image(shape=(24, 32, 1), dtype=np.uint16, encoding_format="png"),
        "depth32": F.Image(shape=(24, 32, 1), dtype=np.float32),
        "words": F.Tensor(shape=(2,), dtype=np.str_),
        "label": F.ClassLabel(num_classes=9),
        "box": F.BBoxFeature(),
        "objects": F.Sequence(F.Text()),
        "paths": F.Sequence(F.Sequence(np.int64)),
        "points": F.Tensor(shape=(None, 3), dtype=np.float32, encoding="bytes"),
        "mask": F.Tensor(shape=(None, None), dtype=np.uint8, encoding="zlib"),
    }
    flags = dict.fromkeys(["is_first", "is_last", "is_terminal"], np.bool_)
    others = {"action": F.Tensor(shape=(2,), dtype=np.float32), "reward": np.float32}
    return {"observation": observation, "language_instruction": F.Text(), **others, **flags}


def random_step(rng, row, rows):
    def array(shape, dtype):
        return rng.integers(-(2**63), 2**63, shape).astype(dtype)

    observation = {}
    for name, feature in step_features()["observation"].items():
        if isinstance(feature, F.Image | F.Tensor) and np.dtype(feature.np_dtype).kind != "O":
            shape = [size or (20 if name == "png" else 1 + row) for size in feature.shape]
            is_float = np.dtype(feature.np_dtype).kind == "f"
            values = rng.normal(size=shape) if is_float else array(shape, feature.np_dtype)
            observation[name] = np.asarray(values, feature.np_dtype)
    observation |= {
        "words": ["à gauche", str(row)],
        "label": row,
        "box": F.BBox(0.1, 0.2, 0.3, 0.4),
        "objects": ["cup"] * (row % 3),
        "paths": [list(range(1 + at)) for at in range(1 + row % 3)],
    }
    is_last = row == rows - 1
    return {
        "observation": observation,
        "language_instruction": f"task {rows}",
        "action": rng.random(2, np.float32) * (not is_last),
        "reward": float(not is_last),
        "is_first": row == 0,
        "is_last": is_last,
        "is_terminal": is_last and rows % 2 == 0,
    }


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    rng = np.random.default_rng(0)
    features = {
        "steps": F.Dataset(step_features()),
        "episode_metadata": {"id": np.int32, "path": F.Text(), "tags": F.Sequence(np.int64)},
        "goal": F.Image(shape=(8, 8, 3)),
        "score": F.Tensor(shape=(), dtype=np.float32, optional=True),
    }
    episodes = [
        {
            "steps": [random_step(rng, row, rows) for row in range(rows)],
            "episode_metadata": {"id": rows, "path": f"/é/{rows}", "tags": list(range(rows))},
            "goal": rng.integers(256, size=(8, 8, 3), dtype=np.uint8),
            "score": 0.5 if rows % 2 else None,
        }
        for rows in range(2, 9)
    ]
    builder = tfds.dataset_builders.store_as_tfds_dataset(
        name="toy",
        version="1.0.0",
        features=F.FeaturesDict(features),
        split_datasets={"train": list(enumerate(episodes)), "val": list(enumerate(episodes[4:]))},
        data_dir=tmp_path_factory.mktemp("tfds"),
        download_config=tfds.download.DownloadConfig(num_shards=3, try_download_gcs=False),
        disable_shuffling=True,
    )
    return builder.data_dir


def their_episodes(folder, split):
    in_order = tfds.ReadConfig(interleave_cycle_length=1)
    return tfds.builder_from_directory(folder).as_dataset(split=split, read_config=in_order)


def plain(tensor):
    dense = tensor.to_tensor() if isinstance(tensor, tf.RaggedTensor) else tensor
    if dense.shape.num_elements() == 0:
        return np.zeros(dense.shape, str if dense.dtype == tf.string else dense.numpy().dtype)
    if dense.dtype != tf.string:
        return dense.numpy()
    return np.char.decode(np.array(dense.numpy(), bytes), "utf-8")


def assert_in_corner(ours, theirs, name):
    """Ours is theirs, padded with zeros."""
    padded = np.zeros_like(ours)
    padded[tuple(map(slice, theirs.shape))] = theirs
    assert ours.dtype == theirs.dtype or ours.dtype.kind == theirs.dtype.kind == "U", name
    np.testing.assert_array_equal(ours, padded, name)


def assert_agree(folder, split):
    data = ep.load(folder, split=split, last_row="step")
    labels = nest.flatten(data.per_episode)
    for index, (ours, theirs) in enumerate(zip(data, their_episodes(folder, split), strict=True)):
        steps, columns = list(theirs.pop("steps")), nest.flatten(ours)
        assert len(steps) == data.lengths[index]
        for row, step in enumerate(steps):
            for (key, *rest), value in nest.flatten(step).items():
                if key not in ("is_first", "is_last"):
                    column = columns[(OUR_NAMES.get(key, key), *rest)]
                    assert_in_corner(np.asarray(column[row]), plain(value), str((key, *rest)))
        for path, value in nest.flatten(theirs).items():
            assert_in_corner(np.asarray(labels[path][index]), plain(value), str(path))


@pytest.mark.parametrize("split", ["train", "val"])
def test_every_kind_of_feature_agrees(written, split):
    assert_agree(written, split)


@pytest.mark.parametrize("name", ["rlds_made", "rlds_octo_bridge"])
def test_the_samples_agree(name):
    folder = os.path.join(SAMPLES, name, "1.0.0")
    if not os.path.isdir(folder):
        pytest.skip(f"the public data {name} is not beside the project")
    assert_agree(folder, "train")


def test_batches_of_windows_agree(written):
    def windows(episode):
        def needed(step):
            return step["observation"]["jpeg"], step["action"]

        overlapping = episode["steps"].map(needed).window(3, shift=1, drop_remainder=True)
        return overlapping.flat_map(lambda *fields: tf.data.Dataset.zip(fields).batch(3))

    [(images, actions)] = their_episodes(written, "train").flat_map(windows).batch(1000)
    view = ep.Windows(3, fields=["obs/jpeg", "action"])
    sampler = ep.Sampler(ep.load(written, last_row="step"), view)
    batch = sampler.get(sampler.ids())
    np.testing.assert_array_equal(batch["obs"]["jpeg"], images, strict=True)
    np.testing.assert_array_equal(batch["action"], actions, strict=True)


def test_a_standard_dataset_ends_in_its_final_observations(written):
    for ours, theirs in zip(ep.load(written), their_episodes(written, "train"), strict=True):
        *steps, last = theirs["steps"]
        assert len(ours["action"]) == len(steps) and ours["terminated"][-1] == last["is_terminal"]
        np.testing.assert_array_equal(ours["final_obs"]["png"], last["observation"]["png"])
