"""`save(link=True)` names data instead of copying it."""

import os
import shutil

import numpy as np
import pytest
from support import assert_same

import episodic as ep
from episodic.formats.native import linked_files
from episodic.storage.frames.blob_store import BlobStore
from episodic.storage.frames.codecs import Raw
from episodic.storage.frames.column import FrameColumn
from episodic.storage.frames.files import FileBlobs


def noise(count=20, frames=None):
    rng = np.random.default_rng(count)
    episodes = [
        {"obs": rng.integers(0, 256, (11, 64, 64), np.uint8), "action": rng.random(10)}
        for _ in range(count)
    ]
    return ep.Episodes.from_list(episodes).with_frames({"obs": frames})


def in_foreign_file(path):
    path.write_bytes(np.random.default_rng(0).bytes(100 * 4096))
    blobs = FileBlobs([path], np.zeros(100, int), np.arange(100) * 4096, np.full(100, 4096))
    column = FrameColumn(np.arange(1, 101), BlobStore(blobs, Raw(), (64, 64), np.uint8))
    return ep.Episodes({"obs": column}, np.arange(0, 101, 10))


def lazy(kind, folder, frames=None):
    folder.mkdir()
    if kind == "foreign":
        return in_foreign_file(folder / "data.bin")
    data = noise(frames=frames)
    for part in [data] if kind == "file" else [data[[at]] for at in range(len(data))]:
        ep.append(folder, part)
    return ep.load(min(folder.iterdir()) if kind == "file" else folder, mmap=True)


@pytest.mark.parametrize("frames", [None, ep.Frames("zstd")])
@pytest.mark.parametrize("kind", ["file", "folder", "foreign"])
def test_a_linked_checkpoint_is_small_and_moves_with_its_data(tmp_path, kind, frames):
    (tmp_path / "old").mkdir()
    data = lazy(kind, tmp_path / "old" / "data", frames)
    mixed = ep.Episodes.concatenate([data.select(["obs"]), noise(1, frames).select(["obs"])])
    sampler = ep.Sampler(data.split(0.3, seed=0)[0], ep.Windows(4), seed=0)
    ep.save(tmp_path / "old" / "run.h5", {"all": data, "mixed": mixed, "s": sampler}, link=True)
    assert (tmp_path / "old" / "run.h5").stat().st_size < data.nbytes / 3
    expected = {"all": data.with_frames({"obs": None}), "mixed": mixed.with_frames({"obs": None})}
    batch = sampler.sample(8)
    shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "old")
    for mmap in (False, True, False):  # a resumed run saves over its own checkpoint
        run = ep.load(tmp_path / "new" / "run.h5", mmap=mmap)
        ep.save(tmp_path / "new" / "run.h5", run, link=True)
        assert_same(run.pop("s").sample(8), batch)
        assert_same(run, expected)


@pytest.mark.parametrize("kind", ["file", "folder", "foreign"])
def test_a_changed_or_missing_file_is_named(tmp_path, kind):
    ep.save(tmp_path / "link.h5", lazy(kind, tmp_path / "data"), link=True)
    file = min((tmp_path / "data").iterdir())
    content = bytearray(file.read_bytes())
    content[10_000] ^= 1
    file.write_bytes(content)
    os.utime(file, (1, 1))
    with pytest.raises(ep.FormatError, match=file.name):
        ep.load(tmp_path / "link.h5", mmap=True)
    file.unlink()
    with pytest.raises(ep.FormatError, match=f"{file.name}, which is missing"):
        ep.load(tmp_path / "link.h5")


def test_saving_over_a_linked_file_destroys_nothing(tmp_path):
    data = lazy("file", tmp_path / "mapped")
    (file,) = (tmp_path / "mapped").iterdir()
    ep.save(file, data, link=True)
    assert_same(ep.load(file), noise())
    data = lazy("folder", tmp_path / "many")
    with pytest.raises(ValueError, match="save to another path"):
        ep.save(min((tmp_path / "many").iterdir()), data, link=True)
    assert_same(ep.load(tmp_path / "many"), noise())


def test_a_link_cannot_name_a_file_that_its_maker_has_not_seen(tmp_path):
    path = tmp_path / "private"
    ep.save(tmp_path / "link.h5", in_foreign_file(path), link=True)
    status = path.stat()
    path.write_bytes(np.random.default_rng(1).bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(ep.FormatError, match="private: that file has changed"):
        ep.load(tmp_path / "link.h5", mmap=True)


def test_files_too_large_to_read_whole_must_keep_their_time(tmp_path, monkeypatch):
    monkeypatch.setattr(linked_files, "_MOST_CHECKSUMMED", 0)
    data = in_foreign_file(tmp_path / "video")
    ep.save(tmp_path / "link.h5", data, link=True)
    assert_same(ep.load(tmp_path / "link.h5"), data)
    os.utime(tmp_path / "video", (1, 1))
    with pytest.raises(ep.FormatError, match="cp -p"):
        ep.load(tmp_path / "link.h5")
