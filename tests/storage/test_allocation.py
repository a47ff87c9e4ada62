"""Where a buffer's memory comes from, and what happens when there is not enough."""

import gc
import multiprocessing
import os
import tracemalloc
import weakref

import numpy as np
import pytest
from support import everything, feed, run_python

import episodic as ep
from episodic.primitives.memory import control_group_limits

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")


def test_a_folder_holds_the_fields_and_is_left_empty(tmp_path):
    tracemalloc.start()
    buffer = feed(ep.Buffer(1000, folder=tmp_path / "scratch"), np.eye(3, 5000), "truncated")
    ep.save(tmp_path / "run.h5", buffer)
    loaded = ep.load(tmp_path / "run.h5", folder=tmp_path / "other")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < buffer.nbytes / 4
    assert np.array_equal(everything(loaded, ep.Transitions())["next_obs"], np.eye(3, 5000)[1:])
    assert os.listdir(tmp_path / "scratch") == os.listdir(tmp_path / "other") == []


def test_a_disk_that_is_too_small_is_an_error_at_the_first_step(tmp_path):
    code = """
        import resource, signal, sys, numpy as np, episodic as ep
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
        try:
            ep.Buffer(10_000, folder=sys.argv[1]).start(np.zeros(100))
        except OSError as error:
            print(error)
    """
    assert "while reserving 8,002,400 bytes" in run_python(code, tmp_path)


@needs_fork
def test_a_forked_child_cannot_write_to_the_folder_or_read_stale_steps(tmp_path):
    buffer, context = (
        feed(ep.Buffer(4, folder=tmp_path), range(4)),
        multiprocessing.get_context("fork"),
    )
    sampler = ep.Sampler(buffer, ep.Transitions())
    ours, theirs = context.Pipe()

    def outcome(call):
        try:
            return str(call())
        except ValueError as error:
            return str(error)

    def child():
        changes = (lambda: buffer.add(0, 9, 0, False, False), lambda: buffer.start(9), buffer.clear)
        theirs.send([*map(outcome, changes), outcome(lambda: sampler.get([0])["obs"])])
        theirs.recv()
        theirs.send([outcome(lambda: sampler.sample(1)), outcome(buffer.episodes)])

    process = context.Process(target=child, daemon=True)
    process.start()
    *refusals, read = ours.recv()
    assert all("forked child" in each for each in refusals) and read == "[0]"
    buffer.add(0, 4, 0, False, False)
    ours.send(None)
    assert all("out of date" in each for each in ours.recv())
    process.join()
    assert everything(buffer, ep.Transitions())["next_obs"].tolist() == [1, 2, 3, 4]


def test_final_observations_count_against_memory(monkeypatch):
    monkeypatch.setattr("episodic.primitives.memory.memory_size", lambda: 6_000_000)
    buffer, obs, ones = (
        ep.Buffer(4000, 100, "same_step"),
        np.zeros((100, 1000), np.uint8),
        np.ones(100),
    )
    tracemalloc.start()
    buffer.start(obs)
    with pytest.raises(MemoryError, match="final observations"):
        for added in range(0, 4000, 100):  # noqa: B007
            buffer.add(ones, obs, ones, ones, ones, {"final_obs": None})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(buffer) == added > 0 and peak < 6_500_000


def test_a_limit_on_the_process_counts():
    code = """
        import resource, numpy as np, episodic as ep
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        for width in (1000, 132):  # the second fits the limit, but not beside the interpreter
            try:
                ep.Buffer(10**6).start(np.zeros(width))
            except MemoryError as error:
                print(error)
    """
    too_large, nearly = run_python(code).splitlines()
    assert "memory holds 1,073,741,824 bytes" in too_large and "lower the capacity" in nearly


def test_the_limits_of_enclosing_control_groups_are_found(tmp_path):
    (tmp_path / "cgroup").write_text("0::/jobs/42/step\n5:cpu,memory:/old\n3:cpu:/other\n")
    limits = {
        "jobs/memory.max": "900",
        "jobs/42/memory.max": "500",
        "jobs/42/step/memory.max": "max",
    }
    for name, limit in (limits | {"memory/old/memory.limit_in_bytes": "700"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(limit + "\n")
    assert list(control_group_limits(tmp_path / "cgroup", str(tmp_path))) == [900, 500, 700]


def test_the_error_for_frames_that_cannot_fit_shows_the_ways_out():
    with pytest.raises(MemoryError, match=r'frames=\{"obs": ep.Frames.* folder='):
        ep.Buffer(10**9).start(np.zeros((4, 84, 84), np.uint8))


def test_memory_for_frames_stays_flat_over_ten_turns():
    buffer = ep.Buffer(2000, 2, "same_step", frames={"obs": ep.Frames("zstd")})
    rng, sizes, no = np.random.default_rng(0), [], np.zeros(2, bool)
    buffer.start(np.zeros((2, 400), np.uint8))
    for t in range(10_000):
        obs = rng.integers(256 if t % 100 < 30 else 1, size=(2, 400), dtype=np.uint8)
        buffer.add(no, obs, no, no, no | (t % 50 == 0), {"final_obs": obs})
        sizes.append(buffer.nbytes if t % 100 == 0 else 0)
    assert max(sizes[8000:]) < 1.1 * max(sizes[1000:3000]) < 2000 * 400
    assert np.array_equal(buffer.current_obs(), obs)


@pytest.mark.parametrize("frames", [None, {"obs": ep.Frames()}])
@pytest.mark.parametrize("by", [None, ep.Prioritized(fresh_first=True)])
def test_a_dropped_buffer_frees_its_memory_at_once(frames, by, tmp_path):
    gc.collect()
    gc.disable()
    try:
        buffer = feed(ep.Buffer(9, frames=frames, folder=tmp_path), range(5), "truncated")
        for view in (ep.Transitions(2, 0.5, stack=2), ep.Windows(2), [ep.Windows(1), ep.Goals()]):
            ep.Sampler(buffer, view, by).sample(2)
        column = weakref.ref(buffer.store.columns["obs",])
        del buffer
        assert column() is None
    finally:
        gc.enable()
