"""Actor processes that feed one buffer on one machine. Times are for each step."""

import itertools
import multiprocessing
import time
from functools import partial

import numpy as np

import episodic as ep
from benchmarks import workload
from benchmarks.harness import Call, Job, SelfTimed
from benchmarks.workload import STANDARD

CAPACITY, STEPS = 200_000, 40_000  # of the buffer; and of each writer in one round
SPEC = {"obs": ep.Spec(STANDARD.obs_shape, np.float32), "action": ep.Spec((6,), np.float32)}
FORK = multiprocessing.get_context("fork")


def feed(target, steps):
    rows = workload.env_outputs(STANDARD, None)
    target.start(rows[0][1])
    for action, obs, reward, terminated, truncated in itertools.islice(
        itertools.cycle(rows), steps
    ):
        target.add(action, obs, reward, terminated, truncated)
        if terminated:
            target.start(obs)


def feed_and_close(writer, steps):
    with writer:
        feed(writer, steps)


def feed_cpprb(buffer, steps):
    rows = workload.env_outputs(STANDARD, None)
    obs = rows[0][1]
    for action, next_obs, reward, terminated, _ in itertools.islice(itertools.cycle(rows), steps):
        buffer.add(obs=obs, act=action, rew=reward, next_obs=next_obs, done=terminated)
        obs = next_obs


def feed_cpprb_in_blocks(buffer, steps):
    """As cpprb's Ape-X example does: through a local buffer."""
    import cpprb

    local, rows = cpprb.ReplayBuffer(512, cpprb_layout()), workload.env_outputs(STANDARD, None)
    obs = rows[0][1]
    for step, row in enumerate(itertools.islice(itertools.cycle(rows), steps), 1):
        local.add(obs=obs, act=row[0], rew=row[2], next_obs=row[1], done=row[3])
        obs = row[1]
        if step % 512 == 0 or step == steps:
            buffer.add(**local.get_all_transitions())
            local.clear()


def cpprb_layout():
    obs = {"shape": STANDARD.obs_shape}
    return {"obs": obs, "act": {"shape": 6}, "rew": {}, "next_obs": obs, "done": {}}


def after_signal(signal, function, *arguments):
    signal.wait()
    function(*arguments)


def seconds_per_step(function, targets, steps, meanwhile):
    """From when the processes have started until they have ended and `meanwhile` has returned."""
    workload.env_outputs(STANDARD, None)
    signal = FORK.Barrier(len(targets) + 1)
    processes = [
        FORK.Process(target=after_signal, args=(signal, function, each, steps)) for each in targets
    ]
    for process in processes:
        process.start()
    signal.wait()
    began = time.perf_counter()
    meanwhile()
    seconds = time.perf_counter() - began
    for process in processes:
        process.join()
    return seconds / (steps * len(targets))


def writers(count):
    def episodic():
        inbox = ep.Inbox(ep.Buffer(CAPACITY, count, "disabled", SPEC), count)

        def run():
            targets = [inbox.writer(index) for index in range(count)]
            receive = partial(inbox.receive, steps=count * STEPS)
            return seconds_per_step(feed_and_close, targets, STEPS, receive)

        return SelfTimed(run)

    def cpprb(function):
        import cpprb

        buffer, steps = cpprb.MPReplayBuffer(CAPACITY, cpprb_layout(), ctx=FORK), STEPS // 4

        def wait_for_all():
            while buffer.get_stored_size() < count * steps:
                time.sleep(0.001)

        def run():
            buffer.clear()
            return seconds_per_step(function, [buffer] * count, steps, wait_for_all)

        return SelfTimed(run)

    peers = {
        "cpprb": partial(cpprb, feed_cpprb),
        "cpprb with local buffers": partial(cpprb, feed_cpprb_in_blocks),
    }
    name = f"Inbox: {count} writers, single adds"
    return Job(name, {"": episodic}, peers, 5, rounds=9, target_peer="cpprb", on_page=True)


def cost_in_the_actor():
    steps = 3 * 512  # which fit in a mailbox

    def timed(target, between):
        def run():
            between()
            began = time.process_time()
            feed(target, steps)
            return (time.process_time() - began) / steps

        return SelfTimed(run)

    def writer():
        inbox = ep.Inbox(ep.Buffer(CAPACITY, spec=SPEC), 1)
        return timed(inbox.writer(0), inbox.receive)

    local = {"a local Buffer": lambda: timed(ep.Buffer(CAPACITY, spec=SPEC), lambda: None)}
    return Job("Inbox: one add in the actor", {"": writer}, local, 0.5, rounds=45)


def cost_in_the_learner():
    def receive():
        inbox = ep.Inbox(ep.Buffer(CAPACITY, spec=SPEC), 1)
        writer = inbox.writer(0)
        return Call(inbox.receive, lambda: (feed(writer, 512), writer.flush()))

    local = {"512 local adds": lambda: partial(feed, ep.Buffer(CAPACITY, spec=SPEC), 512)}
    return Job("Inbox: receiving a whole block of 512 steps", {"": receive}, local, rounds=6)


def jobs():
    return [writers(2), cost_in_the_actor(), cost_in_the_learner()]
