"""Minari's Arrow and Parquet storage, and its JPEG frames in all three storages."""

import json
import shutil
import tracemalloc
import warnings

import minari
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from robot_writers import LFS_POINTER, frames, numbers
from support import assert_same, everything, sample_file

import episodic as ep
from episodic.storage.frames.column import FrameColumn

OBSERVATIONS = spaces.Dict(
    camera=spaces.Box(0, 255, (32, 32, 3), np.uint8),
    gray=spaces.Box(0, 255, (32, 32), np.uint8),
    grid=spaces.Box(0, 1e4, (1, 1)),
    mission=spaces.Text(20),
)
ACTIONS = spaces.Tuple([spaces.Discrete(9), spaces.MultiDiscrete([[9], [9]]), spaces.Text(9)])
tables = pytest.mark.parametrize("storage", ["arrow", "parquet"])


def episode(number, steps):
    images = frames(10 * number, steps + 1, side=32) + np.eye(32, dtype=np.uint8)[:, :, None] * 50
    return EpisodeBuffer(
        seed=7 + number,
        observations={
            "camera": images,
            "gray": images[..., 1].copy(),
            "grid": numbers(number, steps + 1)[:, None],
            "mission": ["go" * (1 + number)] * (steps + 1),
        },
        actions=(np.arange(steps), np.ones((steps, 2, 1), int), ["push"] * steps),
        rewards=np.arange(steps) + 0.5,
        terminations=(np.arange(steps) == steps - 1) & (number % 2 == 0),
        truncations=(np.arange(steps) == steps - 1) & (number % 2 == 1),
        infos={"q": np.ones((steps + 1, 2, 2)), "deep": {"t": np.arange(steps + 1)}},
    )


def write(folder, storage, jpeg_encoding=True):
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        patch.setenv("MINARI_DATASETS_PATH", str(folder))
        minari.create_dataset_from_buffers(
            f"{storage}-v0",
            [episode(number, 1 + number % 4) for number in range(11)],
            observation_space=OBSERVATIONS,
            action_space=ACTIONS,
            data_format=storage,
            **{} if jpeg_encoding else {"jpeg_encoding": False},
        )
    return folder / f"{storage}-v0"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minari")
    return {storage: write(folder, storage) for storage in ("hdf5", "arrow", "parquet")}


def test_jpeg_frames_stay_encoded_and_have_minaris_pixels(written):
    data = ep.load(written["hdf5"])
    assert isinstance(data["obs/camera"].values, FrameColumn)
    for ours, theirs in zip(data, minari.MinariDataset(written["hdf5"] / "data"), strict=True):
        for key in ("camera", "gray"):
            assert_same(ours["obs"][key][:], theirs.observations[key][:-1])
            assert_same(ours["final_obs"][key], theirs.observations[key][-1])


@tables
def test_tables_hold_the_same_as_hdf5(written, storage):
    expected = ep.load(written["hdf5"])
    for path in ("", "data", "data/metadata.json"):
        data = ep.load(written[storage] / path)
        assert_same(tuple(data), tuple(expected))
        assert_same(dict(data.per_episode), dict(expected.per_episode))
    assert_same(everything(data, ep.Transitions()), everything(expected, ep.Transitions()))


@tables
@pytest.mark.skipif(minari.__version__ == "0.5.3", reason="it has no jpeg_encoding option")
def test_images_that_are_not_jpeg_are_exact(tmp_path, storage):
    data = ep.load(write(tmp_path, storage, jpeg_encoding=False))
    assert_same(data[2]["obs"]["camera"], episode(2, 3).observations["camera"][:-1])


@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
def test_some_episodes_and_fields_are_read_and_saved(tmp_path, written, storage):
    folder = shutil.copytree(written[storage], tmp_path / "copy")
    expected = ep.load(written[storage])[[10, 2]].select(["obs/camera", "reward"])
    ep.save(tmp_path / "s.h5", ep.load(folder, episodes=[10, 2], fields=["obs/camera", "reward"]))
    shutil.rmtree(folder)
    assert_same(tuple(ep.load(tmp_path / "s.h5")), tuple(expected))


@tables
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda part: part.unlink(), "episode 3: its part-0 file is missing"),
        (lambda part: part.write_bytes(LFS_POINTER), "episode 3: part-0.*git lfs pull"),
        (lambda part: part.write_bytes(part.read_bytes()[:-20]), "episode 3: part-0"),
        (lambda part: shutil.copy(part, part.with_stem("part-1")), "episode 3: it has 10 rows"),
        (lambda part: shutil.rmtree(part.parent), "counts 11 episodes, but it holds 10"),
    ],
)
def test_a_damaged_episode_is_named(tmp_path, written, storage, damage, message):
    folder = shutil.copytree(written[storage], tmp_path / "copy")
    damage(folder / f"data/3/part-0.{storage}")
    with pytest.raises(ep.FormatError, match=message):
        ep.load(folder)


def test_json_from_windows_loads_the_same(tmp_path, written):
    folder = shutil.copytree(written["arrow"], tmp_path / "copy")
    for file in folder.rglob("*.json"):
        text = json.dumps(json.loads(file.read_text()), indent=1)
        file.write_text(text, "utf-8-sig", newline="\r\n")
    assert_same(tuple(ep.load(folder)), tuple(ep.load(written["arrow"])))


def test_another_folder_with_a_metadata_file_is_not_minaris(tmp_path):
    (tmp_path / "0").mkdir()
    (tmp_path / "metadata.json").write_text("{}")
    with pytest.raises(ep.FormatError, match="layout is unknown"):
        ep.load(tmp_path)


@tables
def test_the_samples_have_their_true_values(storage):
    data = ep.load(sample_file(f"robots/minari_made/{storage}-v0"))
    assert data.lengths.tolist() == [4, 6, 1] and data.returns().tolist() == [10, 21, 1]
    assert [episode["terminated"][-1] for episode in data] == [True, False, True]
    assert data.per_episode["seed"].tolist() == [7, 8, 9]
    obs, action = data[1]["obs"], data[1]["action"]
    assert obs["pos"][2].tolist() == [[102] * 3] * 2 and obs["mission"][2] == "go left"
    assert obs["image"][2].mean() == 60 and data[1]["final_obs"]["image"].mean() == 100
    assert (action[0][2], action[1][2].tolist()) == (3, [-102, -102])


@pytest.mark.parametrize(
    ("key", "value"), [("mission", "a" * 10**5), ("camera", bytes(10**5))], ids=["text", "bytes"]
)
def test_a_value_repeated_in_every_row_counts_towards_max_bytes(tmp_path, written, key, value):
    folder, rows = shutil.copytree(written["parquet"], tmp_path / "copy"), 2000
    repeated = pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), [value])
    table = pq.read_table(folder / "data/0/part-0.parquet").take(np.zeros(rows, int))
    at = table.column_names.index("observations")
    table = table.set_column(at, "observations", pa.StructArray.from_arrays([repeated], [key]))
    pq.write_table(table, folder / "data/0/part-0.parquet", store_schema=False)
    (folder / "data/0/metadata.json").write_text(json.dumps({"total_steps": rows - 1}))
    tracemalloc.start()
    with pytest.raises(ep.FormatError, match=f"obs/{key}: it declares.*max_bytes"):
        ep.load(folder, episodes=[0], max_bytes=10**7)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7
