"""What we write as LeRobot v3.0 comes back exactly, or is refused by name."""

import json
import tracemalloc

import numpy as np
import pyarrow.parquet as pq
import pytest
from lerobot_samples import (
    CAMERA,
    TOP,
    decoded_by_ffmpeg,
    number_shown,
    numbered,
    numbers_of,
    write_dataset,
)

import episodic as ep
from episodic.formats.layouts.lerobot import stats, writer

OFFSETS = np.array([0, 4, 5, 12])


def dataset(**columns):
    rng = np.random.default_rng(0)
    return ep.Episodes({"action": rng.normal(size=(12, 2)).astype("f4"), **columns}, OFFSETS)


def saved(path, data, **options):
    ep.save(path, data, format="lerobot", **{"fps": 30} | options)
    return ep.load(path)


def features_of(root):
    return json.loads((root / "meta/info.json").read_text())["features"]


@pytest.mark.parametrize(
    ("shape", "dtype", "written_as"),
    [
        ((), "uint64", "uint64"),
        ((3,), "bool", "bool"),
        ((2, 3, 4), "float64", "float64"),
        ((7, 7, 3), "uint8", "uint8"),
        ((), "U3", "string"),
        ((17, 19, 3), "uint8", "image"),
        ((17, 19, 1), "uint8", "image"),
        ((17, 19, 1), "uint16", "image"),
        ((17, 19, 1), "float32", "image"),
    ],
)
def test_a_field_comes_back_exactly(tmp_path, shape, dtype, written_as):
    values = (np.random.default_rng(0).random((12, *shape)) * 255).astype(dtype)
    back = saved(tmp_path / "out", dataset(obs={"a": {"b": values}}))
    assert features_of(tmp_path / "out")["observation.a.b"]["dtype"] == written_as
    np.testing.assert_array_equal(np.asarray(back["obs/a/b"].values), values, strict=True)
    assert back.offsets.tolist() == OFFSETS.tolist() and back.metadata["fps"] == 30


def test_rewards_flags_and_tasks_come_back(tmp_path):
    data = dataset(reward=np.arange(12.0), terminated=np.isin(np.arange(12), [1, 4]))
    back = saved(tmp_path / "out", data.with_per_episode(task=["b", "à", "b"]))
    for name in ("reward", "terminated", "truncated"):
        np.testing.assert_array_equal(back[name].values, data[name].values)
    assert back["task"].values.tolist() == [*"bbbbàbbbbbbb"]
    tasks = pq.ParquetFile(tmp_path / "out/meta/tasks.parquet").read()
    assert tasks.to_pydict() == {"task_index": [0, 1], "task": ["b", "à"]}
    assert tasks.schema.pandas_metadata["index_columns"] == ["task"]


def test_pictures_with_their_channels_first_are_turned(tmp_path):
    frames = numbered(range(12))
    back = saved(tmp_path / "out", dataset(obs=frames.transpose(0, 3, 1, 2)))
    np.testing.assert_array_equal(back["obs/image"].values, frames)


def test_jpeg_frames_are_not_encoded_again(tmp_path):
    data = dataset(obs=numbered(range(12))).with_frames({"obs": ep.Frames("jpeg")})
    back = saved(tmp_path / "out", data)
    assert back["obs/image"].values.store.codec.tag == "jpeg"
    np.testing.assert_array_equal(back["obs/image"].values, data["obs"].values)


def test_video_is_copied_and_episodes_are_numbered_anew(tmp_path):
    first = ep.load(write_dataset(tmp_path / "a", "v2.1", encoding="h264 with B-frames"))
    second = ep.load(write_dataset(tmp_path / "b", "v2.1", encoding="av1"))
    data = ep.Episodes.concatenate([first[[3, 1]], second[[0]]])
    back = saved(tmp_path / "out", data)
    files = sorted((tmp_path / "out/videos" / CAMERA).glob("*/*.mp4"))
    assert len(files) == 2  # one for each codec
    np.testing.assert_array_equal(
        np.concatenate([*map(decoded_by_ffmpeg, files)]), data[TOP].values
    )
    np.testing.assert_array_equal(back[TOP].values, data[TOP].values)
    assert back["episode_index"].values.tolist() == [0] * 7 + [1] * 9 + [2] * 5
    assert back["index"].values.tolist() == list(range(21))
    assert back["task"].values.tolist() == data["task"].values.tolist()


def test_episodes_that_start_between_key_frames_become_exact_images(tmp_path):
    data = ep.load(write_dataset(tmp_path / "a", encoding="h264 with B-frames"))
    np.testing.assert_array_equal(saved(tmp_path / "out", data)[TOP].values, data[TOP].values)
    assert features_of(tmp_path / "out")[CAMERA]["dtype"] == "image"


@pytest.mark.parametrize("codec", ["av1", "h264"])
def test_pictures_are_compressed_to_video_on_request(tmp_path, codec):
    data = dataset(obs={"top": numbered(range(12)), "odd": numbered(range(12), height=65)})
    saved(tmp_path / "out", data, video=codec)
    features = features_of(tmp_path / "out")
    assert features["observation.top"]["info"]["video.codec"] == codec
    assert features["observation.odd"]["dtype"] == "image"
    assert number_shown(ep.load(tmp_path / "out")["obs/top"].values).tolist() == list(range(12))
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["data", "meta", "videos"]


def test_full_files_are_followed_by_new_ones(tmp_path, monkeypatch):
    for name in ("DATA_FILE_MB", "VIDEO_FILE_MB"):
        monkeypatch.setattr(writer, name, 1e-4)
    monkeypatch.setattr(writer, "_FILES_IN_A_CHUNK", 3)
    back = saved(tmp_path / "out", ep.load(write_dataset(tmp_path / "a", "v2.1")))
    assert len(list((tmp_path / "out").rglob("chunk-001/file-000.*"))) == 2
    np.testing.assert_array_equal(number_shown(back[TOP].values), numbers_of((5, 9, 3, 7)))


def test_timestamps_off_the_grid_are_kept_by_another_name(tmp_path):
    back = saved(tmp_path / "out", dataset(timestamp=np.arange(12) + 1e9), fps=2.5)
    np.testing.assert_array_equal(back["recorded_timestamp"].values, np.arange(12) + 1e9)
    np.testing.assert_allclose(back[0]["timestamp"], [0, 0.4, 0.8, 1.2], 1e-6)


def test_statistics_have_lerobots_shapes_and_scale(tmp_path, monkeypatch):
    monkeypatch.setattr(stats, "_MOST_VALUES", 1)
    monkeypatch.setattr(stats, "_FEWEST_ROWS", 8)
    data = dataset(obs=np.full((12, 16, 16, 3), [0, 51, 255], np.uint8), reward=np.arange(12))
    saved(tmp_path / "out", data)
    written = json.loads((tmp_path / "out/meta/stats.json").read_text())
    assert list(written["action"]) == [
        "min",
        "max",
        "mean",
        "std",
        "q01",
        "q10",
        "q50",
        "q90",
        "q99",
        "count",
    ]
    np.testing.assert_allclose(written["action"]["std"], data["action"].values.std(0), 1e-6)
    np.testing.assert_allclose(written["observation.image"]["mean"], [[[0]], [[0.2]], [[1]]])
    assert (written["next.reward"]["mean"], written["next.reward"]["count"]) == ([5.5], [12])


def test_what_it_cannot_hold_is_refused_unless_lossy(tmp_path):
    episode = {"obs": np.arange(4.0), "action": [1, 2, 3], "phase": [1j] * 3}
    data = ep.Episodes.from_list([episode], {"env": "x"}, per_episode={"seed": [7]})
    losses = "field phase.*final observations.*values seed.*metadata env"
    with pytest.raises(ValueError, match=losses):
        saved(tmp_path / "out", data)
    assert not list(tmp_path.iterdir())
    with pytest.warns(UserWarning, match=losses) as caught:
        assert saved(tmp_path / "out", data, lossy=True)[0]["obs"]["state"].tolist() == [0, 1, 2]
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("data", "fps", "message"),
    [
        (dataset(), None, "fps="),
        (dataset(), 0, "fps"),
        (dataset()[:0], 30, "no episodes"),
        (dataset(task=np.arange(12)), 30, "task as one text"),
        (dataset(index=np.ones((12, 2))), 30, "the name 'index'"),
        (dataset(**{"a.b": np.ones(12), "a": {"b": np.ones(12)}}), 30, "the name 'a.b'"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, data, fps, message):
    with pytest.raises(ValueError, match=message):
        saved(tmp_path / "out", data, fps=fps)


def test_an_interrupted_save_leaves_nothing(tmp_path):
    data, calls = ep.load(write_dataset(tmp_path / "a", "v2.1")), []
    saved(tmp_path / "whole", data, progress=lambda *call: calls.append(call))
    assert sum(done for done, _ in calls) == calls[0][1]
    for allowed in range(len(calls)):
        remaining = iter(range(allowed))

        def interrupt(done, total, remaining=remaining):
            if next(remaining, None) is None:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            saved(tmp_path / "out", data, progress=interrupt)
        assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "whole"]


def test_a_long_episode_of_frames_is_never_decoded_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_ROW_GROUP", 1 << 19)
    data = ep.Episodes({"obs": np.zeros((60, 256, 256, 3), np.uint8)}, [0, 60])
    data = data.with_frames({"obs": ep.Frames("zstd")})
    saved(tmp_path / "first", data[:1].select([]))  # so that imports are not counted
    monkeypatch.setattr(stats, "_MOST_PICTURES", 4)
    tracemalloc.start()
    ep.save(tmp_path / "out", data, format="lerobot", fps=30)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data["obs"].values.nbytes / 3
