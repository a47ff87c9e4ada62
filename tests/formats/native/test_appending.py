"""Folders of appended files, and lists of files, as one dataset."""

import itertools
import multiprocessing
import os
import pickle
import shutil
import signal

import numpy as np
import pytest
from interrupting import ctrl_c, run_until_line
from support import assert_same, flat_arrays, run_python, write_hdf5

import episodic as ep

STORAGE = [None, ep.Frames("zstd"), ep.Frames("png"), ep.Frames("zstd", stack_axis=0)]


def episode(number, length=3):
    values = 1000 * number + np.arange(length + 1)
    image = (values[:, None, None, None] + np.arange(768).reshape(3, 16, 16)).astype(np.uint8)
    obs = {"image": image, "state": values[:, None] + np.zeros(6), "time": values}
    return {"obs": obs, "action": values[:-1], "reward": np.ones(length), "terminated": number % 2}


def recorded(folder, count, storage=(None,)):
    """Appends episodes, each stored in the next way, and returns them all."""
    for number, frames in zip(range(count), itertools.cycle(storage)):
        data = ep.Episodes.from_list([episode(number)], per_episode={"task": [f"task {number}"]})
        ep.append(folder, data.with_frames({"obs/image": frames}))
    tasks = [f"task {number}" for number in range(count)]
    return ep.Episodes.from_list(map(episode, range(count)), per_episode={"task": tasks})


def batch_of(data):
    return ep.Sampler(data, ep.Transitions(), seed=0).sample(64)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("count", [4, 20])
@pytest.mark.parametrize("storage", [[None], STORAGE[1:2], STORAGE[3:], STORAGE[:3], STORAGE])
def test_a_folder_is_its_episodes_in_order(tmp_path, storage, count, mmap):
    folder = tmp_path / "new" / "demos"
    expected = recorded(folder, count, storage)
    data = ep.load(folder, mmap=mmap)
    assert_same(data, expected)
    assert_same(batch_of(data), batch_of(expected))
    some = ep.load(sorted(folder.iterdir()), mmap=mmap, episodes=[3, 0], fields=["obs/image"])
    assert_same(some, expected[[3, 0]].select(["obs/image"]))
    ep.save(tmp_path / "all.h5", data)
    pickled = pickle.dumps(data)
    shutil.rmtree(folder)
    assert_same(ep.load(tmp_path / "all.h5"), expected)
    assert_same(pickle.loads(pickled), expected)
    if not mmap:
        assert_same(data, expected)


def test_strays_do_no_harm(tmp_path):
    expected = recorded(tmp_path, 2)
    first = min(tmp_path.iterdir())
    for name in (".DS_Store", "README.md", "notes.h5", f"._{first.name}"):
        (tmp_path / name).write_text("stray")
    shutil.copy(first, f"{first}.tmp")
    ep.save(tmp_path / "run.h5", {"step": 1})
    ep.save(tmp_path / "link.h5", ep.load(tmp_path, mmap=True), link=True)
    assert_same(ep.load(tmp_path), expected)


@pytest.mark.parametrize("count", [3, 20])
def test_a_damaged_file_is_named(tmp_path, count):
    folder = tmp_path / "demos"
    recorded(folder, count)
    file = sorted(folder.iterdir())[1]
    content = bytearray(file.read_bytes())
    content[1000] ^= 1
    file.write_bytes(content)
    for call in (
        lambda: ep.load(folder),
        lambda: ep.load(folder, mmap=True, verify=True),
        lambda: ep.save(tmp_path / "all.h5", ep.load(folder, mmap=True)),
    ):
        with pytest.raises(ep.FormatError, match=file.name):
            call()
    file.write_bytes(b"")
    with pytest.raises(ep.FormatError, match=file.name):
        ep.load(folder, mmap=True)


def test_episodes_that_do_not_fit_are_refused_at_the_append(tmp_path):
    good = episode(0)
    ep.append(tmp_path, good)
    for bad, message in [
        (good | {"extra": np.ones(3)}, "new field extra"),
        (good | {"action": np.ones((3, 2))}, "action has rows of shape"),
        (good | {"action": np.array(["a"] * 3)}, "text and numbers"),
        (good | {"obs": good["obs"] | {"image": good["obs"]["image"] / 255}}, "convert it"),
        (ep.Episodes.from_list([good], per_episode={"task": ["a"]}), "new field task"),
    ]:
        with pytest.raises(ValueError, match=message):
            ep.append(tmp_path, bad)
    (only,) = tmp_path.iterdir()
    only.unlink()
    ep.append(tmp_path, good | {"extra": np.ones(3)})
    assert "extra" in ep.load(tmp_path)


def test_an_append_lists_the_folder_no_more_and_outlasts_a_clock_set_back(tmp_path, monkeypatch):
    ep.append(tmp_path, episode(0))
    ep.append(tmp_path, episode(1))
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", None)
        patch.setattr("time.time_ns", lambda: 0)
        ep.append(tmp_path, episode(2))
    assert_same(ep.load(tmp_path), ep.Episodes.from_list(map(episode, range(3))))


def test_an_interrupted_append_adds_all_or_nothing(tmp_path):
    one = ep.Episodes.from_list([{"obs": np.ones((3, 8)), "reward": np.ones(2)}])
    ep.append(tmp_path, one)
    for line in itertools.count(0, 23):
        if not run_until_line(lambda: ep.append(tmp_path, one), line, ctrl_c):
            break
    data = ep.load(tmp_path)
    assert line > 200
    assert_same(data, one[[0] * len(data)])


def killed_while_appending(folder):
    os.rename = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    ep.append(folder, episode(1))


def test_a_killed_append_leaves_the_earlier_episodes_and_is_cleared_away(tmp_path):
    ep.append(tmp_path, episode(0))
    process = multiprocessing.get_context("fork").Process(
        target=killed_while_appending, args=[tmp_path]
    )
    process.start()
    process.join(30)
    assert (process.exitcode, len(os.listdir(tmp_path))) == (-signal.SIGKILL, 2)
    assert_same(ep.load(tmp_path), ep.Episodes.from_list([episode(0)]))
    ep.append(tmp_path, episode(2))
    assert len(os.listdir(tmp_path)) == len(ep.load(tmp_path)) == 2


def test_a_full_disk_is_an_error_that_loses_nothing(tmp_path):
    expected = recorded(tmp_path, 1)
    code = """
        import resource, signal, sys, episodic as ep
        data = ep.load(sys.argv[1])
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        try:
            ep.append(sys.argv[1], data)
        except OSError:
            print("refused")
    """
    assert run_python(code, tmp_path) == "refused\n"
    assert len(os.listdir(tmp_path)) == 1
    assert_same(ep.load(tmp_path), expected)


def append_some(folder, first):
    for number in range(first, first + 10):
        ep.append(folder, episode(number))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_processes_append_at_once_and_read_by_reference(tmp_path, method):
    with multiprocessing.get_context(method).Pool(2) as pool:
        pool.starmap(append_some, [(tmp_path, 0), (tmp_path, 10)], 1)
        descriptors = len(os.listdir("/dev/fd"))
        data = ep.load(tmp_path, mmap=True)
        assert len(os.listdir("/dev/fd")) <= descriptors
        assert_same(pool.apply(batch_of, [data]), batch_of(data))
    numbers = [each["action"][0] // 1000 for each in data]
    assert sorted(numbers, key=lambda number: number >= 10) == list(range(20))


@pytest.mark.parametrize("mmap", [False, True])
def test_a_list_holds_any_formats(tmp_path, mmap):
    foreign = write_hdf5(tmp_path / "d4rl.hdf5", flat_arrays())
    data = ep.load(foreign)
    ep.save(tmp_path / "ours.h5", data)
    ep.append(tmp_path / "folder", data)
    paths = [tmp_path / "ours.h5", foreign, tmp_path / "folder"]
    assert_same(ep.load(paths, mmap=mmap, episodes=[1, 2, 5]), data[[1, 0, 1]])
