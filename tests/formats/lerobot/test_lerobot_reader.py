"""LeRobot datasets of every version, and their quirks."""

import io
import multiprocessing
import pickle
import shutil

import numpy as np
import PIL.Image
import pyarrow as pa
import pytest
from lerobot_samples import (
    CAMERA,
    TASKS,
    TOP,
    add_feature,
    edit_info,
    edit_table,
    number_shown,
    numbered,
    numbers_of,
    write_dataset,
    write_video,
)
from support import sample_file

import episodic as ep
from episodic.cli import main

LENGTHS = (5, 9, 3, 7)


@pytest.fixture(params=["v2.0", "v3.0"])
def root(request, tmp_path):
    return write_dataset(tmp_path / "data", request.param, LENGTHS, "h264 with B-frames")


def assert_holds(data, episodes):
    numbers = numbers_of(LENGTHS, episodes)
    assert data.lengths.tolist() == [LENGTHS[episode] for episode in episodes]
    np.testing.assert_array_equal(data["obs/state"].values[:, 0], numbers)
    np.testing.assert_array_equal(data["action"].values, -numbers)
    np.testing.assert_array_equal(number_shown(data[TOP].values), numbers)
    assert data["task"].values.tolist() == [TASKS[int(n % 100 >= 4)] for n in numbers]


@pytest.mark.parametrize("episodes", [None, [3, 0], [1, 1, 2], slice(1, None), [-1]])
def test_episodes_are_those_of_indexing(root, episodes):
    chosen = np.arange(4)[slice(None) if episodes is None else episodes]
    assert_holds(ep.load(root, episodes=episodes), chosen)


def test_no_episodes_still_have_their_fields(root):
    assert len(ep.load(root, episodes=[])) == 0 and TOP in ep.load(root, episodes=[])


def test_episodes_count_within_a_split(root):
    assert_holds(ep.load(root, split="val"), [2, 3])
    assert_holds(ep.load(root, split="val", episodes=[1]), [3])
    with pytest.raises(ValueError, match="train, val"):
        ep.load(root, split="test")


def test_only_the_files_that_are_asked_for_are_needed(root):
    max(root.glob("data/*/*")).unlink()
    max(root.glob("videos/*/*")).unlink()
    assert_holds(ep.load(root, episodes=range(2)), [0, 1])
    shutil.rmtree(root / "videos")
    next(root.glob("meta/tasks.*")).unlink()
    data = ep.load(root, episodes=range(3), fields=["action"])
    assert data.fields == ["action", "terminated", "truncated"]


def test_a_camera_alone_is_read(root):
    assert (number_shown(ep.load(root, fields=[TOP])[TOP].values) == numbers_of(LENGTHS)).all()


def test_json_from_windows_loads_the_same(root):
    for path in root.glob("meta/*.json*"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert_holds(ep.load(root), range(4))


def test_numbers_stored_as_float64_get_their_declared_dtypes(root):
    for path in root.glob("data/*/*"):
        floats = {"episode_index": pa.float64(), "task_index": pa.float64()}
        floats["observation.state"] = pa.list_(pa.float64())
        edit_table(
            path, {k: lambda t, k=k, kind=kind: t[k].cast(kind) for k, kind in floats.items()}
        )
    edit_info(root, {"action": {"dtype": "float32", "shape": [1.0]}}, chunks_size=3.0)
    data = ep.load(root)
    assert_holds(data, range(4))
    assert (data["obs/state"].values.dtype, data["task_index"].values.dtype) == ("f4", "i8")


def test_a_key_may_be_the_start_of_another(root):
    for key in ("observation.state.speed", "action.gripper", "next.reward", "reward"):
        add_feature(root, key, {"dtype": "int64", "shape": [1]}, lambda n, key=key: n + len(key))
    first = ep.load(root)[0]
    assert first["obs"]["state.speed"][0] == 23 and first["action.gripper"][0] == 14
    assert first["reward"][0] == 11 and first["lerobot.reward"][0] == 6


def test_done_is_a_termination_only_beside_truncated(root):
    flag = {"dtype": "bool", "shape": [1]}
    add_feature(root, "next.done", flag, lambda n: np.isin(n, [4, 108, 202, 306]))
    data = ep.load(root)
    assert not data["terminated"].values.any()
    advised = data.with_fields(terminated=data["next.done"], truncated=None)
    assert advised["terminated"].values.sum() == 4
    add_feature(root, "next.truncated", flag, lambda n: n == 108)
    data = ep.load(root, fields=["action"])
    assert [episode["terminated"][-1] for episode in data] == [True, False, True, True]


def encoded(picture, kind):
    file = io.BytesIO()
    PIL.Image.fromarray(picture).save(file, kind)
    return file.getvalue()


@pytest.mark.parametrize("in_struct", [True, False])
@pytest.mark.parametrize(
    ("kind", "shape", "dtype"),
    [
        ("PNG", (4, 6, 3), "u1"),
        ("JPEG", (8, 8), "u1"),
        ("TIFF", (4, 6), "u2"),
        ("TIFF", (4, 6), "f4"),
    ],
)
def test_images_in_the_rows_stay_encoded(tmp_path, kind, shape, dtype, in_struct):
    def images(numbers):
        files = [encoded(np.full(shape, number // 2, dtype), kind) for number in numbers]
        return [{"bytes": file, "path": "x.png"} for file in files] if in_struct else files

    root = write_dataset(tmp_path, encoding=None)
    add_feature(root, "observation.image", {"dtype": "image", "shape": [3, 4, 6]}, images)
    column = ep.load(root, episodes=[3, 1])["obs/image"].values
    assert (column.shape[1:], column.dtype) == ((*shape, 1)[:3], dtype)
    assert column.store.count == 9  # a repeated image is held once
    np.testing.assert_array_equal(column[:, 0, 0, 0], numbers_of(LENGTHS, [3, 1]) // 2)


@pytest.mark.parametrize("use_log", [True, False])
def test_depth_video_is_in_metres(tmp_path, use_log):
    root = write_dataset(tmp_path, "v2.1", [6], None)
    codes = np.random.default_rng(0).integers(0, 4096, (6, 64, 80), np.uint16)
    lossless = ("libx265", {"x265-params": "lossless=1:keyint=2:log-level=none"})
    write_video(root / "videos/observation.depth/0.mp4", codes, lossless, pixels="gray12le")
    details = {"video.is_depth_map": True, "video.depth_max": 4.0, "video.use_log": use_log}
    edit_info(
        root, {"observation.depth": {"dtype": "video", "shape": [64, 80, 1], "info": details}}
    )
    expected = 0.01 + codes / 4095 * 3.99
    if use_log:
        expected = 3.51 * (7.5 / 3.51) ** (codes / 4095) - 3.5
    data = ep.load(root)
    ep.save(tmp_path / "copy", data, format="lerobot")
    for each in (data, ep.load(tmp_path / "copy"), pickle.loads(pickle.dumps(data))):
        np.testing.assert_allclose(each["obs/depth"].values, expected[..., None], 1e-6)


@pytest.mark.parametrize("as_stored", [str, lambda number: [str(number)]])
def test_text_is_read_bare_or_in_lists_of_one(root, as_stored):
    add_feature(root, "note", {"dtype": "string", "shape": [1]}, lambda n: [*map(as_stored, n)])
    notes = ep.load(root, episodes=[2, 0])["note"].values
    assert notes.tolist() == [*map(str, numbers_of(LENGTHS, [2, 0]))]


def test_long_text_is_not_repeated_for_each_row(root, monkeypatch):
    monkeypatch.setattr("episodic.formats.reading.new_columns.LARGEST_TEXT_ARRAY", 100)
    data = ep.load(root)
    assert_holds(data, range(4))
    assert data.sizes()["task"][0] < data.sizes()["task"][1] / 4
    assert ep.Sampler(data, ep.Offsets({"task": [0]})).get(4)["task"].tolist() == [TASKS[1]]


def test_a_feature_with_no_fixed_shape_is_left_out_with_a_warning(root):
    edit_info(root, {"language_events": {"dtype": "language", "shape": [1]}})
    with pytest.warns(UserWarning, match="language_events") as caught:
        assert_holds(ep.load(root), range(4))
    assert caught[0].filename == __file__


def test_spare_frames_at_the_end_of_a_video_are_noted(tmp_path, capsys):
    root = write_dataset(tmp_path / "data", "v2.1")
    write_video(root / f"videos/{CAMERA}/0.mp4", numbered(range(7)))
    assert_holds(ep.load(root), range(4))
    main(["check", str(root)])
    assert "more video frames than rows" in capsys.readouterr().out


def test_a_snapshot_of_the_hugging_face_cache_is_read(tmp_path):
    root = write_dataset(tmp_path / "datasets--a--b/snapshots/0123")
    (blobs := tmp_path / "datasets--a--b/blobs").mkdir()
    for number, path in enumerate([path for path in root.rglob("*") if path.is_file()]):
        path.rename(blobs / str(number))
        path.symlink_to(blobs / str(number))
    assert_holds(ep.load(root), range(4))


@pytest.mark.parametrize("mmap", [False, True])
def test_a_saved_file_holds_its_video_still_encoded(root, tmp_path, mmap):
    data = ep.Episodes.concatenate([ep.load(root)[[3, 1]], ep.load(root, episodes=[0])])
    ep.save(tmp_path / "saved.h5", data)
    shutil.rmtree(root)
    assert (tmp_path / "saved.h5").stat().st_size < data[TOP].values.nbytes / 5
    assert_holds(ep.load(tmp_path / "saved.h5", mmap=mmap), [3, 1, 0])


def shown_and_stated(data):
    """Under each view, the numbers that the frames show, and those of the states beside them."""
    views = [
        ep.Windows(4, pad="edge"),
        ep.Windows(3, pad="zero"),
        ep.Transitions(n_step=2, gamma=0.9, stack=3),
        ep.WholeEpisodes(),
        ep.Offsets({"obs": [-2, 0, 5]}),
        [ep.Transitions(), ep.Goals()],
    ]
    batches = [ep.Sampler(data, view, seed=0).sample(8) for view in views]
    nests = [part for batch in batches for part in batch.values() if isinstance(part, dict)]
    return [(number_shown(n["images"]["top"]), n["state"][..., 0]) for n in nests if "state" in n]


@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_frames_come_back_in_their_rows_under_every_view(tmp_path, start):
    data = ep.load(write_dataset(tmp_path, encoding="h264 with B-frames"))
    data = data.with_fields(reward=np.ones(data.num_steps))
    pairs = shown_and_stated(data)  # so that a forked child inherits decoders
    if start:
        with multiprocessing.get_context(start).Pool(1) as pool:
            pairs = pool.apply_async(shown_and_stated, [data]).get(60)
    assert len(pairs) >= 9
    for shown, stated in pairs:
        np.testing.assert_array_equal(shown, stated)


def test_the_commands_take_a_folder(root, tmp_path, capsys):
    assert main(["info", str(root)]) == main(["check", str(root)]) == 0
    assert "(lerobot)" in capsys.readouterr().out
    assert main(["plot", str(root), "-o", str(tmp_path / "plot.png")]) == 0
    assert main(["convert", str(root), str(tmp_path / "ours.h5")]) == 0
    assert (
        main(["convert", str(tmp_path / "ours.h5"), str(tmp_path / "v3"), "--to", "lerobot"]) == 0
    )
    assert_holds(ep.load(tmp_path / "v3"), range(4))


def test_the_groot_sample():
    with pytest.warns(UserWarning, match="observation.images.egoview is declared but has no video"):
        (episode,) = ep.load(sample_file("robots/lerobot_v20_groot"))
    assert set(episode["task"]) == {"pick the pear from the counter and place it in the plate"}
    assert episode["obs"]["state"][0, :2].tolist() == [-0.01147082911843003, 0.1220796682445753]
    assert episode["action"].sum() == pytest.approx(-2976.02696)
    assert np.flatnonzero(episode["reward"]).tolist() == [415]
    means = episode["obs"]["images"]["ego_view"][[0, 249, 250, 415]].mean((1, 2, 3))
    np.testing.assert_allclose(means, [97.594, 101.583, 101.568, 98.071], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "top", "wrist"),
    [
        ("lerobot_v30_made", [96.638, 82.954, 91.525], [96.561, 66.969, 67.603]),
        ("lerobot_v21_made", [96.589, 82.879, 91.354], [96.673, 66.953, 67.525]),
    ],
)
def test_the_samples_that_lerobot_wrote(name, top, wrist):
    data = ep.load(sample_file(f"robots/{name}"))
    assert data.lengths.tolist() == [23, 31, 8, 40] and data.returns().tolist() == [1, 0, 1, 0]
    e, t = data.locate(np.arange(102))
    state = (100 * e + t)[:, None] + np.arange(6) / 8
    np.testing.assert_array_equal(data["obs/grid"].values, state.reshape(-1, 2, 3))
    np.testing.assert_array_equal(data["action"].values, -state)
    assert data["note"].values.tolist() == [f"e{a}t{b}" for a, b in zip(e, t)]
    is_pear = (e % 2 == 0) | ((e == 3) & (t >= 20))
    np.testing.assert_array_equal(data["task"].values, np.where(is_pear, *TASKS))
    bits = data[TOP].values[:, 4, 6::12, 0] > 127
    np.testing.assert_array_equal(bits @ (1 << np.arange(8)), 64 * e + t)
    for camera, means in {"top": top, "wrist": wrist, "thumb": [96.938, 67.366, 67.905]}.items():
        frames = data[f"obs/images/{camera}"].values[[0, 30, 101]]
        np.testing.assert_allclose(frames.mean((1, 2, 3)), means, atol=1e-3)


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("command", ["info", "check", "convert"])
def test_a_command_names_a_left_out_feature_once(root, tmp_path, capsys, command):
    edit_info(root, {"language_events": {"dtype": "language", "shape": [1]}})
    output = [str(tmp_path / "ours.h5")] if command == "convert" else []
    assert main([command, str(root), *output]) == 0
    assert "".join(capsys.readouterr()).count("language_events is of the kind") == 1
