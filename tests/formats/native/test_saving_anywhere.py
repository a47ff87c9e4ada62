"""A save is safe under Ctrl-C, in a signal handler, at exit, in any thread and beside a fork."""

import itertools
import os

import numpy as np
import pytest
from format_1_runs import drive, started
from interrupting import ctrl_c, run_until_line, works_in_another_thread
from saved_run import episodes_as_text, repeating
from support import everything, feed, run_python

import episodic as ep

on_posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and timer signals")
HANG_IS_FAILURE = "import faulthandler; faulthandler.dump_traceback_later(120, exit=True)"


def test_ctrl_c_in_a_save_leaves_a_whole_file_and_a_free_lock(tmp_path):
    path, buffer = tmp_path / "run.h5", drive(started(4), ".T.")
    for number in itertools.count(0, 101):
        ep.save(path, "old")
        if not run_until_line(lambda: ep.save(path, buffer), number, ctrl_c):
            break
        saved = ep.load(path)
        assert saved == "old" or episodes_as_text(saved) == ["0 1T > 2", "52 > 3"]
        assert works_in_another_thread(buffer.__len__)
    assert number > 500 and os.listdir(tmp_path) == ["run.h5"]


def test_a_save_may_land_in_another_save_to_the_same_path(tmp_path):
    path, buffer, seen = tmp_path / "run.h5", drive(started(4), ".T."), []

    def handler():
        ep.save(path, buffer)
        seen.append(episodes_as_text(ep.load(path)))

    for number in itertools.count(0, 211):
        if not run_until_line(lambda: ep.save(path, buffer), number, handler):
            break
        seen.append(episodes_as_text(ep.load(path)))
    assert len(seen) > 10 and all(each == ["0 1T > 2", "52 > 3"] for each in seen)


@on_posix
def test_ctrl_c_in_a_small_save_is_never_swallowed(tmp_path):
    code = """
        import random, signal, sys, time, numpy as np, episodic as ep
        buffer = ep.Buffer(9)
        buffer.start(0)
        value = {"x": np.arange(3), "buffer": buffer}
        ep.save(sys.argv[1], value)
        fired, swallowed = [], 0
        def interrupt(*_):
            fired.append(True)
            raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        for _ in range(300):
            fired.clear()
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-3))
                while not fired:
                    ep.save(sys.argv[1], value)
                swallowed += 1
            except KeyboardInterrupt:
                pass
        print(swallowed, ep.load(sys.argv[1])["x"])
    """
    assert run_python(code, tmp_path / "run.h5") == "0 [0 1 2]\n"


@on_posix
def test_a_handler_saves_while_it_holds_one_lock_and_a_thread_saves_too(tmp_path):
    code = f"""
        {HANG_IS_FAILURE}
        import signal, sys, threading, time, episodic as ep
        run = [ep.Buffer(9), ep.Buffer(9)]
        signal.signal(signal.SIGTERM, lambda *_: ep.save(sys.argv[1] + "/handler.h5", run))
        thread = threading.Thread(target=ep.save, args=(sys.argv[1] + "/thread.h5", run))
        with run[1].guard():  # as in the middle of an add
            thread.start()
            time.sleep(0.1)
            signal.raise_signal(signal.SIGTERM)
        thread.join()
    """
    run_python(code, tmp_path)
    assert len(ep.load(tmp_path / "handler.h5")) == len(ep.load(tmp_path / "thread.h5")) == 2


@on_posix
def test_forks_never_hang_while_other_threads_save_and_load(tmp_path):
    code = f"""
        {HANG_IS_FAILURE}
        import os, signal, sys, threading, numpy as np, episodic as ep
        from concurrent.futures import ThreadPoolExecutor
        buffer = ep.Buffer(9)
        buffer.start(np.zeros(2))
        buffer.add(0, np.ones(2), 1, True, False)
        import h5py  # after episodic, so that its fork hook would run first
        own, theirs, done = sys.argv[1] + "/run.h5", sys.argv[1] + "/d4rl.hdf5", threading.Event()

        def use_h5py(*_):  # as the garbage collector may, while the buffer is locked
            h5py.is_hdf5(theirs)

        def save_and_load():
            ep.save(theirs, buffer.episodes(), "d4rl")
            ep.save(own, [buffer, np.zeros(10**5)], progress=use_h5py)
            assert len(ep.load(own)[0]) == len(ep.load(theirs)) == 1

        def repeat(call):
            while not done.wait(0.002):
                call()

        tiny = sys.argv[1] + "/tiny.h5"
        ep.save(tiny, 1)
        save_and_load()
        pool, failures = ThreadPoolExecutor(), 0
        threads = [pool.submit(repeat, save_and_load), pool.submit(repeat, lambda: ep.load(tiny))]
        for number in range(300):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                if number % 30 == 0:
                    ep.save(sys.argv[1] + "/child.h5", [buffer, np.zeros(10**5)])
                os._exit(ep.load(tiny) - len(buffer))
            failures += os.waitpid(child, 0)[1]
        done.set()
        print(failures, [thread.result() for thread in threads])
    """
    assert run_python(code, tmp_path) == "0 [None, None]\n"


@pytest.mark.parametrize(
    "late",
    [
        "atexit.register(save)",
        "atexit.register(ep.save, sys.argv[1], [ep.Buffer(3), np.arange(10**6)])",
        "threading.Thread(target=lambda: threading.main_thread().join() or save()).start()",
    ],
)
def test_a_first_save_may_come_after_the_main_thread_has_ended(tmp_path, late):
    code = f"""
        import atexit, sys, threading, numpy as np, episodic as ep
        def save():
            ep.save(sys.argv[1], [ep.Buffer(3), np.arange(10**6)])
        {late}
    """
    run_python(code, tmp_path / "run.h5")
    assert ep.load(tmp_path / "run.h5")[1][-1] == 999_999


def test_a_save_during_adds_is_consistent(tmp_path):
    buffer = feed(ep.Buffer(500), [np.full(500, t) for t in range(9)])
    with repeating(lambda n: buffer.add(0, np.full(500, 9 + n), 0, False, False)):
        for _ in range(3):
            ep.save(tmp_path / "live.h5", buffer)
            batch = everything(ep.load(tmp_path / "live.h5"), ep.Transitions())
            assert (batch["obs"] == batch["id"][:, None]).all()
            assert (batch["next_obs"] == batch["obs"] + 1).all()


def test_an_array_that_changes_during_the_save_still_gives_a_file_that_loads(tmp_path):
    weights = np.zeros(10**6)
    ep.save(tmp_path / "net.h5", weights, progress=lambda *_: np.add(weights, 1, out=weights))
    assert ep.load(tmp_path / "net.h5")[0] == 0
