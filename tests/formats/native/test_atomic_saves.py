"""Whatever goes wrong in a save, the path holds the old file or the new one, whole."""

import errno
import io
import itertools
import os
import shutil
import stat
import subprocess
import sys
import time

import numpy as np
import pytest
from support import model_of, run_python

import episodic as ep
from episodic.formats import atomic

OLD, NEW = model_of([2]).as_episodes(), model_of([3, 4]).as_episodes()
on_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's limits and modes")


@pytest.mark.parametrize("layout", ["episodic", "d4rl", "minari"])
def test_each_write_sync_and_rename_may_fail(tmp_path, monkeypatch, layout):
    path, kinds, calls, failing = tmp_path / "data-v0", set(), [], None

    def fallible(function):
        def call(*arguments):
            calls.append(function.__name__)
            if len(calls) == failing:
                kinds.add(function.__name__)
                raise OSError(errno.ENOSPC, "No space left on device")
            return function(*arguments)

        return call

    class File(io.FileIO):
        write, truncate = fallible(io.FileIO.write), fallible(io.FileIO.truncate)

    monkeypatch.setattr(
        atomic, "open", lambda path, mode: io.BufferedRandom(File(path, "x+"), 16), raising=False
    )
    for name in ("fsync", "replace"):
        monkeypatch.setattr(os, name, fallible(getattr(os, name)))

    for turn in itertools.count(1):
        failing = None
        shutil.rmtree(path, ignore_errors=True) if layout == "minari" else ep.save(
            path, OLD, layout
        )
        calls.clear()
        failing = turn
        try:
            ep.save(path, NEW, layout)
            break
        except OSError as error:
            assert error.errno == errno.ENOSPC
        renamed = "replace" in calls[:-1]
        assert (len(ep.load(path)) if path.exists() else 1) == (2 if renamed else 1)
        assert set(os.listdir(tmp_path)) <= {"data-v0"}
    assert len(calls) < turn and kinds >= {"write", "fsync", "replace"}
    assert calls[-3:] == ["fsync", "replace", "fsync"] and len(ep.load(path)) == 2


@on_posix
@pytest.mark.parametrize("layout", ["episodic", "d4rl"])
def test_a_full_disk_keeps_the_old_file(tmp_path, layout):
    ep.save(tmp_path / "data", OLD, layout)
    code = """
        import resource, sys, numpy as np, episodic as ep
        data = ep.Episodes.from_steps(dict.fromkeys(["obs", "action", "reward"], np.ones(10**5)))
        for limit in (10, 1000, 5000, 10**5, 10**6):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
            try:
                ep.save(sys.argv[1], data, sys.argv[2])
            except OSError as error:
                print(error.errno)
    """
    assert run_python(code, tmp_path / "data", layout).split() == [str(errno.EFBIG)] * 5
    assert ep.load(tmp_path / "data").num_steps == 2 and os.listdir(tmp_path) == ["data"]


@pytest.mark.parametrize("delay", [0.003, 0.03])
def test_a_killed_save_leaves_a_whole_file(tmp_path, delay):
    code = (
        "import sys, numpy as np, episodic as ep\n"
        "for n in range(10**4):\n"
        "    ep.save(sys.argv[1], {'n': n, 'x': np.full(10**6, n)})\n"
        "    print(n, flush=True)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code, tmp_path / "run.h5"], stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        time.sleep(delay)
        child.kill()
    saved = ep.load(tmp_path / "run.h5")
    assert np.array_equal(saved["x"], np.full(10**6, saved["n"]))


STALLED_SAVE = """
import sys, numpy as np, episodic as ep
ep.save(sys.argv[1], np.arange(3), progress=lambda *_: print(flush=True) or input())
"""


@on_posix
def test_a_save_removes_what_killed_saves_left_and_spares_a_running_one(tmp_path):
    killed, running = (
        subprocess.Popen(
            [sys.executable, "-c", STALLED_SAVE, tmp_path / name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        for name in ("step-1.h5", "step-2.h5")
    )
    with killed, running:
        killed.stdout.readline(), running.stdout.readline()
        killed.kill(), killed.wait()
        assert len(list(tmp_path.glob(".*.tmp"))) == 2
        ep.save(tmp_path / "step-3.h5", 3)
        assert [path.name[:7] for path in tmp_path.glob(".*.tmp")] == [".step-2"]
        running.communicate(b"\n")
    assert ep.load(tmp_path / "step-2.h5").tolist() == [0, 1, 2]
    assert sorted(os.listdir(tmp_path)) == ["step-2.h5", "step-3.h5"]


def test_a_folder_from_elsewhere_is_removed_only_when_it_is_ours_and_idle(tmp_path):
    def leave(name, content, age):
        (tmp_path / name).mkdir()
        (tmp_path / name / content).touch()
        for path in (tmp_path / name / content, tmp_path / name):
            os.utime(path, (time.time() - age,) * 2)

    leave(".idle.h5.00000000-0123456789ab.tmp", "new", 7200)
    leave(".from-0.1.0.h5.0123456789ab.tmp", "new", 7200)
    leave(".busy.h5.00000000-0123456789ab.tmp", "new", 60)
    leave(".look-alike.0123456789ab.tmp", "notes.txt", 7200)
    ep.save(tmp_path / "run.h5", 1)
    assert sorted(name[:5] for name in os.listdir(tmp_path)) == [".busy", ".look", "run.h"]


@pytest.mark.parametrize("layout", ["episodic", "d4rl"])
def test_a_read_only_file_is_refused_before_anything_is_written(tmp_path, layout):
    ep.save(tmp_path / "data", OLD, layout)
    (tmp_path / "data").chmod(0o444)
    written = []
    with pytest.raises(PermissionError, match="read-only"):
        ep.save(tmp_path / "data", NEW, layout, progress=lambda *sizes: written.append(sizes))
    assert not written and len(ep.load(tmp_path / "data")) == 1


@pytest.mark.parametrize("layout", ["episodic", "minari"])
def test_a_file_system_may_refuse_to_sync_a_folder(tmp_path, monkeypatch, layout):
    def fsync(descriptor, real=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    ep.save(tmp_path / "data-v0", NEW, layout)
    assert len(ep.load(tmp_path / "data-v0")) == 2


@on_posix
def test_a_save_keeps_the_files_mode_and_links(tmp_path):
    ep.save(tmp_path / "real.h5", 1)
    (tmp_path / "real.h5").chmod(0o600)
    (tmp_path / "latest.h5").symlink_to("real.h5")
    ep.save(tmp_path / "latest.h5", 2)
    assert (
        ep.load(tmp_path / "real.h5") == 2
        and (tmp_path / "real.h5").stat().st_mode & 0o777 == 0o600
    )
