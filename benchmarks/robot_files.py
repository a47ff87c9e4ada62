"""Robot datasets, from the page cache. `make bench-tf` runs the RLDS rows."""

import contextlib
import functools
import json
import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import episodic as ep
from benchmarks.harness import FLOOR, Job

WINDOW, PAD_BEFORE, PAD_AFTER = 16, 1, 7  # Diffusion Policy's settings for PushT
STATE_FIELDS = ["obs/state", "action"]
IMAGE_FIELDS = ["obs/img", *STATE_FIELDS]


def moving_square(count, side, rng):
    """uint8 [count, side, side, 3]: a gray square that wanders over white, much as in PushT."""
    images = np.full((count, side, side, 3), 255, np.uint8)
    corners = np.abs(rng.integers(-2, 3, (count, 2)).cumsum(0)) % (side - 20)
    for image, (y, x) in zip(images, corners):
        image[y : y + 20, x : x + 20] = rng.integers(60, 70, (20, 1, 3))
    return images


@functools.cache
def pusht(num_episodes=40):
    """The arrays of a fifth of PushT, and its episodes' ends."""
    rng = np.random.default_rng(0)
    ends = rng.integers(100, 150, num_episodes).cumsum()
    arrays = {"state": rng.random((ends[-1], 5)), "action": rng.random((ends[-1], 2))}
    arrays["img"] = moving_square(ends[-1], 96, rng)
    return {key: values.astype(np.float32) for key, values in arrays.items()}, ends


def write_pusht(folder):
    """With the chunks and the codec of the published store."""
    from numcodecs import Blosc

    if folder.exists():
        return folder
    arrays, ends = pusht()
    codec, length = Blosc("zstd", 5, Blosc.BITSHUFFLE), 161
    named = {f"data/{key}": values for key, values in arrays.items()} | {"meta/episode_ends": ends}
    for name, values in named.items():
        (folder / name).mkdir(parents=True)
        header = {"shape": values.shape, "chunks": [length, *values.shape[1:]]}
        header |= {"dtype": values.dtype.str, "compressor": codec.get_config()}
        (folder / name / ".zarray").write_text(json.dumps(header))
        for number, start in enumerate(range(0, len(values), length)):
            chunk = np.resize(values[start : start + length], header["chunks"])
            (folder / name / f"{number}{'.0' * (values.ndim - 1)}").write_bytes(codec.encode(chunk))
    return folder


def pasted_windows(fields, batch_size):
    """Diffusion Policy's way, with all in memory: a table of the windows, a slice for each sample,
    a copy only where the edge must be repeated, and the stacking of a `DataLoader`."""
    arrays, ends = pusht()
    arrays = {name: arrays[name.removeprefix("obs/")] for name in fields}
    table = []
    for first, stop in zip([0, *ends[:-1]], ends):
        for start in range(first - PAD_BEFORE, stop - WINDOW + PAD_AFTER + 1):
            low, high = max(start, first), min(start + WINDOW, stop)
            table.append((low, high, low - start, high - start))
    table, rng = np.array(table), np.random.default_rng(0)

    def sample(index):
        low, high, begin, end = table[index]
        window = {}
        for name, array in arrays.items():
            window[name] = rows = array[low:high]
            if end - begin < WINDOW:
                window[name] = padded = np.empty((WINDOW, *array.shape[1:]), array.dtype)
                padded[:begin], padded[begin:end], padded[end:] = rows[0], rows, rows[-1]
        return window

    def batch():
        samples = [sample(index) for index in rng.integers(len(table), size=batch_size).tolist()]
        return {name: np.stack([each[name] for each in samples]) for name in arrays}

    return batch


def bare_windows(fields, batch_size):
    arrays, rng = pusht()[0], np.random.default_rng(0)
    columns = [arrays[name.removeprefix("obs/")] for name in fields]

    def batch():
        rows = rng.integers(len(columns[0]) - WINDOW, size=(batch_size, 1)) + np.arange(WINDOW)
        return [column.take(rows, 0) for column in columns]

    return batch


def our_windows(folder, fields, batch_size, as_bytes=False):
    data = ep.load(write_pusht(folder), fields=fields)
    if as_bytes:
        data = data.map_obs(lambda obs: obs | {"img": np.asarray(obs["img"]).astype(np.uint8)})
    view = ep.Windows(WINDOW, pad="edge", before=PAD_BEFORE, after=PAD_AFTER, fields=fields)
    sampler = ep.Sampler(data, view, seed=0)
    for _ in data:  # as after the first epoch, when each frame has been read once
        pass
    return partial(sampler.sample, batch_size)


def tensorflow_datasets():
    """It is kept from looking for cloud storage."""
    os.environ["NO_GCE_CHECK"] = "true"
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
    tfds.disable_progress_bar()
    return tfds


def rlds_steps(length, rng, pictures):
    last = np.arange(length) == length - 1
    images = {"image": [pictures[at] for at in rng.permutation(length)]} if pictures else {}
    return {
        "observation": {"state": rng.random((length, 17), np.float32), **images},
        "action": rng.random((length, 6), np.float32) * ~last[:, None],
        "reward": (~last).astype(np.float32),
        "discount": np.ones(length, np.float32),
        "is_first": last[::-1],
        "is_last": last,
        "is_terminal": last,
    }


def write_rlds(folder, num_episodes, mean_length, with_images):
    """TensorFlow Datasets writes it, with episodes of up to a quarter more or fewer steps."""
    tfds, rng, pictures = tensorflow_datasets(), np.random.default_rng(0), []
    if not folder.exists():
        features = tfds.core.utils.map_nested(
            lambda values: tfds.features.Tensor(shape=values.shape[1:], dtype=values.dtype),
            rlds_steps(2, rng, pictures),
        )
        if with_images:
            import tensorflow as tf

            images = moving_square(2 * mean_length, 128, rng)
            images -= rng.integers(20, size=(*images.shape[:3], 1), dtype=np.uint8)
            pictures = [tf.io.encode_jpeg(image, quality=80).numpy() for image in images]
            features["observation"]["image"] = tfds.features.Image(shape=images.shape[1:])
        extra = rng.integers(mean_length // 4, size=num_episodes // 2)
        lengths = rng.permutation([*(mean_length + extra), *(mean_length - extra)])
        episodes = ({"steps": rlds_steps(length, rng, pictures)} for length in lengths)
        with contextlib.redirect_stdout(None):
            tfds.dataset_builders.store_as_tfds_dataset(
                name="toy",
                version="1.0.0",
                features=tfds.features.FeaturesDict({"steps": tfds.features.Sequence(features)}),
                split_datasets={"train": enumerate(episodes)},
                data_dir=folder,
                download_config=tfds.download.DownloadConfig(num_shards=4, try_download_gcs=False),
            )
    return folder / "toy" / "1.0.0"


def tuned_tf_data(folder):
    """Many episodes are parsed at a time and joined into arrays. The frames stay encoded."""
    import tensorflow as tf

    features = tensorflow_datasets().builder_from_directory(folder).info.features
    infos = tensorflow_datasets().core.utils.flatten_nest_dict(features.get_serialized_info())
    types = {"f": tf.float32, "b": tf.int64, "O": tf.string}
    lists = {key: tf.io.RaggedFeature(types[np.dtype(i.np_dtype).kind]) for key, i in infos.items()}

    def parse(records):
        parsed = tf.io.parse_example(records, lists)
        return {key: tf.reshape(parsed[key].values, [-1, *infos[key].shape[1:]]) for key in infos}

    files = sorted(map(str, folder.glob("*.tfrecord*")))
    records = tf.data.TFRecordDataset(files, buffer_size=1 << 20).batch(50)
    dataset = records.map(parse, num_parallel_calls=tf.data.AUTOTUNE)

    def load():
        batches = list(dataset.as_numpy_iterator())
        return {key: np.concatenate([batch[key] for batch in batches]) for key in infos}

    return load


def as_tfds_gives_it(folder):
    """The builder's own dataset of whole episodes, with the frames left encoded."""
    tfds = tensorflow_datasets()
    builder = tfds.builder_from_directory(folder)
    images = {"image"} & builder.info.features["steps"]["observation"].keys()
    skipped = {"steps": {"observation": dict.fromkeys(images, tfds.decode.SkipDecoding())}}
    config = tfds.ReadConfig(try_autocache=False)
    dataset = builder.as_dataset(split="train", decoders=skipped, read_config=config)
    return lambda: list(dataset.as_numpy_iterator())


def read_and_verify(folder):
    import google_crc32c

    def run():
        for path in folder.glob("*.tfrecord*"):
            with open(path, "rb", buffering=0) as file:
                while piece := file.read(1 << 19):
                    google_crc32c.value(piece)

    return run


def pusht_job(folder, what, fields, batch_size, target):
    return Job(
        f"PushT, {batch_size} windows of {WINDOW} steps, {what}",
        {"": partial(our_windows, folder, fields, batch_size, "uint8" in what)},
        {"pasted": partial(pasted_windows, fields, batch_size)},
        target,
        floors={} if "uint8" in what else {FLOOR: partial(bare_windows, fields, batch_size)},
        floor_target=0.9,
        rounds=7,
        on_page=True,
    )


def rlds_job(name, written):
    return Job(
        name,
        {"": lambda: partial(ep.load, written())},
        {
            "tuned tf.data": lambda: tuned_tf_data(written()),
            "TensorFlow Datasets": lambda: as_tfds_gives_it(written()),
        },
        target=3,
        on_page=True,
        floors={"read and checksum": lambda: read_and_verify(written())},
        rounds=7,
    )


def jobs():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        yield pusht_job(folder / "pusht", "state", STATE_FIELDS, 256, 10)
        yield pusht_job(folder / "pusht", "with float32 frames", IMAGE_FIELDS, 64, 4)
        yield pusht_job(folder / "pusht", "with our frames as uint8", IMAGE_FIELDS, 64, 4)
        pusht.cache_clear()
        yield rlds_job(
            "RLDS, load 100,000 state steps in 500 episodes",
            partial(write_rlds, folder / "state", 500, 200, False),
        )
        yield rlds_job(
            "RLDS, index 10,000 image steps in 200 episodes",
            partial(write_rlds, folder / "images", 200, 50, True),
        )
