"""The zarr stores of Diffusion Policy and UMI."""

import json
import shutil
import tracemalloc
import zipfile

import av
import numcodecs
import numpy as np
import pytest
import robot_writers as write
from support import assert_same, sample_file

import episodic as ep
from episodic.storage.frames import chunk_store
from episodic.storage.frames.foreign_codecs import Blosc

IMAGES = np.concatenate([write.frames(*each) for each in enumerate((5, 3, 4, 6))])


def values(data, name):
    return np.asarray(data[name].values)


def zipped(folder, compression=zipfile.ZIP_STORED, prefix=""):
    with zipfile.ZipFile(folder.with_suffix(".zip"), "w", compression) as archive:
        for file in folder.rglob("*"):
            archive.write(file, prefix + file.relative_to(folder).as_posix())
    return folder.with_suffix(".zip")


def edit_header(array, **changes):
    header = array / ".zarray"
    header.write_text(json.dumps(json.loads(header.read_text()) | changes))


@pytest.mark.parametrize("codec", write.COMPRESS)
@pytest.mark.parametrize("frames_in_chunk", [1, 4, 100])
def test_every_codec_gives_the_same_rows(tmp_path, codec, frames_in_chunk):
    data = ep.load(write.write_zarr(tmp_path, codec=codec, frames_in_chunk=frames_in_chunk))
    assert data.lengths.tolist() == [5, 3, 4, 6] and not data.final_obs_known.any()
    assert data[1]["action"].tolist() == [[1000.5], [1001.5], [1002.5]]
    for _ in range(2):  # the second time, they are remembered
        assert_same(values(data, "obs/image"), IMAGES.astype(np.float32))


@pytest.mark.parametrize(
    "how", [{}, {"compression": zipfile.ZIP_DEFLATED}, {"prefix": "pusht/replay.zarr/"}]
)
def test_a_zip_holds_the_same_as_its_folder(tmp_path, how):
    folder = write.write_zarr(tmp_path / "store")
    data = ep.load(zipped(folder, **how), episodes=[3, 1])
    assert_same(data[0], ep.load(folder)[3])


@pytest.mark.parametrize(
    "how", [{"chunks": (5, 7, 20, 2)}, {"order": "F"}, {"separator": "/"}, {"codec": None}]
)
@pytest.mark.parametrize("dtype", [">u2", "<f2", "|b1"])
def test_other_layouts_of_chunks_are_read(tmp_path, how, dtype):
    given = np.random.default_rng(0).integers(3, size=IMAGES.shape).astype(dtype)
    write.write_zarr_array(write.write_zarr(tmp_path) / "data/more/depth", given, **how)
    data = ep.load(tmp_path, episodes=[2, 0])
    assert values(data, "obs/more/depth").tolist() == given[np.r_[8:12, 0:5]].tolist()


@pytest.mark.parametrize("compressor", ["lz4", "zstd", "zlib", "blosclz"])
@pytest.mark.parametrize("shuffle", [0, 1, 2])
@pytest.mark.parametrize(("level", "count"), [(5, 100_003), (5, 1 << 17), (5, 50), (0, 9000)])
def test_a_part_of_a_blosc_chunk_is_that_part_of_the_whole(compressor, shuffle, level, count):
    rng = np.random.default_rng(0)
    whole = rng.integers(4, size=count).astype(np.float32)
    blob = numcodecs.Blosc(compressor, level, shuffle, 4096).encode(whole)
    size = whole.nbytes
    for start, stop in [
        (0, size),
        (0, 1),
        (size - 1, size),
        *np.sort(rng.choice(size, (5, 2), False)),
    ]:
        part = Blosc().decode_part(blob, size, int(start), int(stop))
        assert part.tobytes() == whole.tobytes()[start:stop]


@pytest.mark.parametrize("odd", [0.5, -0.0, np.nan, 256.0, -1.0])
def test_remembered_frames_are_exact(tmp_path, odd):
    given = IMAGES.astype(np.float32)
    given[3, 1, 1, 1] = odd
    write.write_zarr_array(write.write_zarr(tmp_path) / "data/image", given)
    data = ep.load(tmp_path)
    assert [values(data, "obs/image").tobytes() for _ in range(2)] == [given.tobytes()] * 2


@pytest.mark.parametrize(("limit", "most"), [(1 << 30, 0.4), (1000, 0.1)])
def test_frames_take_little_memory_when_opened_and_when_read(tmp_path, monkeypatch, limit, most):
    monkeypatch.setattr(chunk_store, "MOST_REMEMBERED", limit)
    ep.load(write.write_zarr(tmp_path, rows=[200] * 10, frames_in_chunk=100))
    tracemalloc.start()
    images = ep.load(tmp_path)["obs/image"].values
    opening = tracemalloc.get_traced_memory()[1]
    np.asarray(images)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert opening < 0.1 * images.nbytes and kept < most * images.nbytes


@pytest.mark.parametrize("chunk", ["data/image/4.0.0.0", "data/state/4.0"])
@pytest.mark.parametrize("content", [None, b"", write.LFS_POINTER])
def test_an_absent_chunk_is_named_unless_it_is_not_needed(tmp_path, chunk, content):
    file = write.write_zarr(tmp_path / "store") / chunk
    file.unlink() if content is None else file.write_bytes(content)
    for path in (tmp_path / "store", zipped(tmp_path / "store")):
        with pytest.raises(ep.FormatError, match=f"{chunk}.*(copy the store again|git lfs pull)"):
            ep.load(path)
        assert len(ep.load(path, episodes=range(3))) == 3
        assert ep.load(path, fields=["action"]).num_steps == 18


@pytest.mark.parametrize("codec", write.COMPRESS)
def test_a_cut_chunk_never_reads_as_zeros(tmp_path, codec):
    file = write.write_zarr(tmp_path, codec=codec) / "data/image/4.0.0.0"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ep.FormatError, match=r"obs/image .. episode 3.* step 4|image/4.0.0.0"):
        values(ep.load(tmp_path), "obs/image")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"compressor": {"id": "pickle"}}, "codec 'pickle' is not one of"),
        ({"filters": [{"id": "pickle"}]}, r"filters \['pickle'\]"),
        ({"dtype": "|O"}, "not numbers or text"),
        ({"chunks": [2**40, 1]}, "more than 1 GiB"),
        ({"chunks": [0, 1]}, "is no shape"),
        ({"shape": [18, 2**40]}, "declares"),
        ({"shape": [17, 1]}, "ends at row 18"),
    ],
)
def test_what_an_array_declares_is_checked(tmp_path, changes, message):
    edit_header(write.write_zarr(tmp_path) / "data/state", **changes)
    with pytest.raises(ep.FormatError, match=message):
        ep.load(tmp_path)
    assert ep.load(tmp_path, fields=["obs/image"]).num_steps == 18


def test_ends_that_do_not_increase_are_refused(tmp_path):
    write.write_zarr_array(write.write_zarr(tmp_path) / "meta/episode_ends", np.array([5, 5, 18]))
    with pytest.raises(ep.FormatError, match="episode 1 has no steps"):
        ep.load(tmp_path)


def test_a_copy_without_hidden_files_is_named(tmp_path):
    (write.write_zarr(tmp_path) / "data/state/.zarray").unlink()
    with pytest.raises(ep.FormatError, match=r"data/state/\.zarray is missing"):
        ep.load(tmp_path)


def test_other_zarr_stores_are_refused(tmp_path):
    ends = write.write_zarr(tmp_path) / "meta/episode_ends"
    (ends / ".zarray").rename(ends / "zarr.json")
    with pytest.raises(ep.FormatError, match="format 3"):
        ep.load(tmp_path)
    shutil.rmtree(ends)
    with pytest.raises(ep.FormatError, match="layout is unknown"):
        ep.load(tmp_path)


def test_other_arrays_of_meta_follow_their_episodes(tmp_path):
    write.write_zarr(tmp_path)
    write.write_zarr_array(tmp_path / "meta/scene", np.arange(4))
    write.write_zarr_array(tmp_path / "meta/limits", np.arange(2))
    (tmp_path / ".zattrs").write_text('{"robot": "ur5"}')
    data = ep.load(tmp_path, episodes=[2])
    assert data.per_episode["scene"].tolist() == [2]
    assert data.metadata["robot"] == "ur5" and data.metadata["limits"].tolist() == [0, 1]


def test_the_sample_of_pusht_has_its_true_values():
    data = ep.load(sample_file("robots/dp_pusht_4ep.zarr"))
    actions, first = values(data, "action"), data["obs/img"].values[0]
    assert data.offsets.tolist() == [0, 161, 279, 420, 579]
    assert values(data, "obs/state")[0] == pytest.approx([222, 97, 222.99382, 381.59903, 3.0079994])
    assert actions[[0, -1]].tolist() == [[233, 71], [270, 251]] and actions.sum() == 286518
    assert (first.dtype, first.min(), first.mean()) == (np.float32, 65, pytest.approx(249.05118))


def test_the_sample_of_umi_has_its_true_values():
    data = ep.load(sample_file("robots/umi_made.zarr.zip"))
    assert data.lengths.tolist() == [7, 5] and "action" not in data
    assert values(data, "obs/robot0_eef_pos")[[6, 7], 0].tolist() == [6, 100]
    for camera, means in (("camera0_rgb", [97.1481, 97.8442]), ("camera_0", [97.163, 97.8526])):
        frames = data["obs"][camera].values[[0, 11]]
        assert frames.mean((1, 2, 3)) == pytest.approx(means, abs=1e-3)


def test_a_link_to_some_other_file_outside_the_store_is_refused(tmp_path):
    link = write.write_zarr(tmp_path / "store") / "data/image/2.0.0.0"
    link.symlink_to(link.rename(tmp_path / "elsewhere"))
    with pytest.raises(ep.FormatError, match="leads out"):
        ep.load(tmp_path / "store")


def test_an_array_may_be_linked_to_another_disk(tmp_path):
    link = write.write_zarr(tmp_path / "store") / "data/image"
    expected = values(ep.load(tmp_path / "store"), "obs/image")
    link.symlink_to(link.rename(tmp_path / "elsewhere"))
    assert (values(ep.load(tmp_path / "store"), "obs/image") == expected).all()
    (tmp_path / "elsewhere").rename(tmp_path / "unplugged")
    with pytest.raises(ep.FormatError, match=r"image is a link to .*elsewhere, which is missing"):
        ep.load(tmp_path / "store")


def write_video(path, count):
    """At 30 frames a second. Frame i is gray at level 10 * i."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", 30, {"crf": "10"}, width=32, height=32)
        for level in range(0, 10 * count, 10):
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), level, np.uint8), "rgb24")
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))


def test_videos_beside_a_store_give_each_step_the_frame_of_its_time(tmp_path):
    store = write.write_zarr(tmp_path / "replay_buffer.zarr", rows=(5, 3))
    write.write_zarr_array(store / "data/timestamp", 1.7e9 + np.r_[0:5, 900:903] / 10)
    write_video(tmp_path / "videos/0/1.mp4", 15)
    write_video(tmp_path / "videos/1/1.mp4", 7)
    levels = values(ep.load(tmp_path, episodes=[1, 0]), "obs/camera_1").mean((1, 2, 3))
    assert levels == pytest.approx([0, 30, 60, 0, 30, 60, 90, 120], abs=3)
    write_video(tmp_path / "videos/1/1.mp4", 6)
    with pytest.raises(ep.FormatError, match=r"videos/1/1\.mp4: it ends at 0\.17 s"):
        ep.load(tmp_path)
    assert ep.load(tmp_path, fields=["action"]).num_steps == 8


def test_a_cut_chunk_of_many_frames_is_named_on_loading(tmp_path):
    chunk = write.write_zarr(tmp_path, frames_in_chunk=4) / "data/image/4.0.0.0"
    chunk.write_bytes(chunk.read_bytes()[:-1])
    with pytest.raises(ep.FormatError, match=r"data/image/4.0.0.0: it is cut short"):
        ep.load(tmp_path)
    assert len(ep.load(tmp_path, episodes=[0])) == 1
