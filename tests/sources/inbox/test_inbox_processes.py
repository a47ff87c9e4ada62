"""Writers in processes of their own, which start in every way and die at any moment."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from actors import SPEC, act, act_and_close, assert_real
from support import ROOT, everything

import episodic as ep

FORK = multiprocessing.get_context("fork")
PATIENCE = 60


@pytest.fixture
def start():
    """Starts processes, and kills those that are left."""
    processes = []

    def started(target, *arguments, context=FORK):
        processes.append(context.Process(target=target, args=arguments))
        processes[-1].start()
        return processes[-1]

    yield started
    for process in processes:
        process.kill()
        process.join()


def inbox_of(writers, capacity=1_000_000, **options):
    return ep.Inbox(ep.Buffer(capacity, writers, "disabled", SPEC), writers, **options)


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def act_with_each(writers, steps):
    for actor, writer in enumerate(writers):
        act_and_close(writer, actor, steps)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_every_step_arrives_under_each_start_method(method, start):
    context = multiprocessing.get_context(method)
    inbox = inbox_of(2, context=context)
    process = start(act_with_each, [inbox.writer(0), inbox.writer(1)], 7000, context=context)
    assert inbox.receive(steps=14_000, timeout=PATIENCE) == 14_000
    process.join(PATIENCE)
    assert process.exitcode == 0 and inbox.dead_writers() == []
    assert inbox.buffer.episodes().lengths.tolist() == [7] * 2000
    assert_real(everything(inbox.buffer, ep.Transitions()))


def test_a_writer_can_be_sent_to_a_running_pool():
    with FORK.Pool(1) as pool:
        inbox = inbox_of(1)
        pool.apply(act_and_close, (inbox.writer(0), 0, 10))
    assert inbox.receive() == 10


def test_a_process_that_forgets_to_close_its_writer_still_sends_its_steps(start):
    inbox = inbox_of(1)
    start(act, inbox.writer(0), 0, 10).join(PATIENCE)
    assert inbox.receive() == 10 and inbox.dead_writers() == []


def test_a_hundred_killed_writers_block_nobody_and_leave_only_real_steps(start):
    inbox, rng = inbox_of(2, block_steps=64), np.random.default_rng(0)
    for actor in range(0, 100, 2):
        pair = [start(act, inbox.writer(i), actor + i, None, 7, (3, None)[i]) for i in range(2)]
        inbox.receive(steps=int(rng.integers(1, 300)), timeout=PATIENCE)
        for process in pair:
            time.sleep(rng.random() / 1000)
            process.kill()
            inbox.receive()
        for process in pair:
            process.join()
    inbox.writer(0), inbox.writer(1)
    batch = everything(inbox.buffer, ep.Transitions())
    assert_real(batch)
    assert inbox.buffer.episodes().num_steps == len(batch["id"]) == inbox.steps_received
    for actor in np.unique(batch["obs"][:, 0]):  # each left the start of its run, with no gap
        _, episodes, timesteps = batch["obs"][batch["obs"][:, 0] == actor].T
        np.testing.assert_array_equal(7 * episodes + timesteps, np.arange(len(episodes)))


def test_a_death_is_seen_though_a_sibling_was_forked_with_the_same_writer(start):
    inbox = inbox_of(1)
    victim = start(act, inbox.writer(0), 0)
    start(time.sleep, PATIENCE)
    inbox.receive(steps=1, timeout=PATIENCE)
    assert inbox.dead_writers() == []
    victim.kill()
    wait_for(lambda: inbox.dead_writers() == [0])
    inbox.receive()
    with pytest.raises(TimeoutError, match="closed or died"):
        inbox.receive(steps=10_000, timeout=None)


def act_until_the_inbox_is_gone(writer, report):
    report.send("acting")
    try:
        act(writer, 0)
    except BrokenPipeError:
        report.send("gone")


def learn_nothing(report):
    inbox = inbox_of(2)
    for index in range(2):
        FORK.Process(target=act_until_the_inbox_is_gone, args=(inbox.writer(index), report)).start()
    time.sleep(PATIENCE)


def test_waiting_writers_learn_that_the_learner_was_killed(start):
    reports, report = FORK.Pipe()
    learner = start(learn_nothing, report)
    assert [reports.poll(PATIENCE) and reports.recv() for _ in range(2)] == ["acting"] * 2
    learner.kill()
    assert [reports.poll(PATIENCE) and reports.recv() for _ in range(2)] == ["gone"] * 2


def act_and_count(writer, actor, counts):
    writer.start(np.array([actor, 0, 0]))
    while True:
        writer.add(0, np.array([actor, 0, counts[actor] + 1]), 1.0, False, False)
        counts[actor] += 1


def test_the_learner_sets_the_rate_and_starves_no_writer(start):
    inbox, counts = inbox_of(3, block_steps=50), FORK.RawArray("q", 3)
    for actor in range(3):
        start(act_and_count, inbox.writer(actor), actor, counts)
    received = 0
    for call in range(1, 301):
        wait_for(lambda: (np.array(counts) - inbox.buffer.store.heads > 50).all())
        received += inbox.receive(steps=16, timeout=PATIENCE)
        assert 0 <= received - 16 * call < 50
        assert (np.array(counts) - inbox.buffer.store.heads <= 5 * 50).all()
    assert inbox.buffer.lengths.min() > received / 4


def receive_in_vain(inbox):
    with pytest.raises(ValueError, match="fork of the process"):
        inbox.receive()


def test_a_forked_copy_of_an_inbox_takes_nothing(start):
    inbox = inbox_of(1)
    writer = inbox.writer(0)
    act(writer, 0, 5), writer.flush()
    child = start(receive_in_vain, inbox)
    child.join(PATIENCE)
    writer.close()
    assert child.exitcode == 0 and inbox.receive() == 5


LARGE_FRAMES = """
import multiprocessing, numpy as np, episodic as ep

def act(writer):
    with writer:
        writer.start(np.zeros(100_000, np.uint8))
        for step in range(200):
            writer.add(0, np.full(100_000, step, np.uint8), 0.0, False, False)

spec = {"obs": ep.Spec((100_000,), np.uint8), "action": ep.Spec((), int)}
inbox = ep.Inbox(ep.Buffer(10, spec=spec), 1)
multiprocessing.get_context("fork").Process(target=act, args=(inbox.writer(0),)).start()
print(inbox.receive(steps=200), inbox.buffer.current_obs()[0])
"""


def test_mailboxes_need_no_room_in_dev_shm():
    script = 'mount -t tmpfs -o size=64k tmpfs /dev/shm && exec "$@"'
    inside = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if not shutil.which("unshare") or subprocess.run([*inside, "true"], check=False).returncode:
        pytest.skip("this system cannot make a mount namespace")
    command = [*inside, sys.executable, "-c", LARGE_FRAMES]
    printed = subprocess.check_output(command, cwd=ROOT, text=True, timeout=PATIENCE)
    assert printed.split() == ["200", "199"]


def test_mailboxes_are_temporary_files_where_there_is_no_memfd(monkeypatch, start):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    inbox = inbox_of(1)
    start(act_and_close, inbox.writer(0), 0, 5000)
    assert inbox.receive(steps=5000, timeout=PATIENCE) == 5000


@pytest.mark.skipif(sys.platform != "linux", reason="it counts the entries of /proc/self/fd")
def test_successors_leave_no_file_open():
    inbox = inbox_of(1)
    act_and_close(inbox.writer(0), 0, 5)
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(20):
        act_and_close(inbox.writer(0), 0, 5)
    assert len(os.listdir("/proc/self/fd")) <= before
