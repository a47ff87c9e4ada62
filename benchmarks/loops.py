"""Whole training loops: the adds, the batch and the update together, on a full buffer."""

import itertools
import tracemalloc
from functools import partial

import numpy as np

import episodic as ep
from benchmarks import loop_peers, ppo, streams, workload
from benchmarks.harness import FLOOR, Call, Job, environments
from benchmarks.streams import ALPHA, ATARI, BETA, GAMMA, STACK, Loop
from benchmarks.workload import Workload

PEERS = {
    "pasted": loop_peers.pasted,
    "cpprb": loop_peers.cpprb,
    "cpprb's stack_compress": partial(loop_peers.cpprb, stack_compress=True),
    "SB3": loop_peers.sb3,
    "Flashbax": loop_peers.flashbax,
    "Tianshou": loop_peers.tianshou,
    "TorchRL": loop_peers.torchrl,
}
ATARI_LOOP = Loop(32, adds=4, load=ATARI)
ATARI_PEERS = ["pasted", "cpprb", "cpprb's stack_compress", "SB3", "Flashbax", "Tianshou"]


def atari_adder(buffer, cycle):
    """Starts the buffer, and returns a function that adds the next step."""
    buffer.start(cycle[0]["obs"])
    upcoming = itertools.cycle(zip(cycle, cycle[1:] + cycle[:1]))

    def add():
        step, following = next(upcoming)
        buffer.add(step["action"], step["next_obs"], step["reward"], step["done"], False)
        if step["done"]:
            buffer.start(following["obs"])

    return add


def full_buffer(loop, frames=None):
    """A buffer that has wrapped, and its `add`. Atari's is fed stacks if it has `frames`, and
    otherwise single frames."""
    if loop.load == ATARI:
        cycle = streams.steps(loop)
        buffer = ep.Buffer(loop.capacity, **({"frames": {"obs": frames}} if frames else {}))
        add = atari_adder(buffer, cycle if frames else streams.newest_frames(cycle))
    elif loop.num_envs:
        buffer = ep.Buffer(loop.capacity, loop.num_envs, "next_step")
        add = workload.adder(buffer, loop.load)
    else:  # a million single adds would take seconds
        buffer = workload.filled_buffer(loop.load, None)
        return buffer, workload.adder(buffer, loop.load)
    for _ in range(loop.rows * 5 // 4):
        add()
    return buffer, add


def learner(loop, buffer, stack=None):
    """A function that draws the loop's batch and, if it is prioritized, updates it."""
    if loop.window:
        view = ep.Windows(loop.window, cross_episodes=True)
    else:
        view = ep.Transitions(loop.n_step, GAMMA, stack)
    by = ep.Prioritized(ALPHA, BETA) if loop.prioritized else "uniform"
    sampler = ep.Sampler(buffer, view, by=by, seed=0)
    if not loop.prioritized:
        return partial(sampler.sample, loop.batch)
    first, later = streams.priorities(loop)
    ids, later = sampler.ids(), itertools.cycle(later)
    sampler.update(ids, np.resize(first, len(ids)))
    return lambda: sampler.update(sampler.sample(loop.batch)["id"], next(later))


def turn(loop, add, learn, step_bytes=None):
    def run():
        for _ in range(loop.adds):
            add()
        return learn()

    return Call(run, step_bytes=step_bytes)


def our_turn(loop, frames=None):
    buffer, add = full_buffer(loop, frames)
    if loop.load != ATARI:
        return turn(loop, add, learner(loop, buffer))
    learn = learner(loop, buffer, None if frames else STACK)
    return turn(loop, add, learn, buffer.nbytes / len(buffer))


def peer_turn(set_up, loop):
    """On Atari, the peers spend memory to gain speed, so the bytes of their arrays are shown."""
    if loop.load != ATARI or set_up is loop_peers.flashbax:  # JAX's memory cannot be traced
        return turn(loop, *set_up(loop))
    streams.steps(loop)  # recorded now, so that the recording does not count
    tracemalloc.start()
    try:
        add, learn = set_up(loop)
        sizes = [trace.size for trace in tracemalloc.take_snapshot().traces]
    finally:
        tracemalloc.stop()
    # A column has at least 4 bytes a step. Smaller blocks are copies of single steps or modules.
    columns = sum(size for size in sizes if size >= 4 * loop.capacity)
    return turn(loop, add, learn, columns / loop.capacity)


def replay(name, loop, target, peers, **options):
    return Job(
        name,
        {"": partial(our_turn, loop)},
        {label: partial(peer_turn, PEERS[label], loop) for label in peers},
        target,
        {FLOOR: partial(peer_turn, loop_peers.floor, loop)},
        on_page=True,
        **options,
    )


def on_policy(num_envs):
    return Job(
        f"PPO, {environments(num_envs)}: 128 adds, advantages, 4 minibatches",
        {"": partial(ppo.episodic, num_envs)},
        {"SB3": partial(ppo.sb3, num_envs), "pasted": partial(ppo.pasted, num_envs)},
        2,
        {FLOOR: partial(ppo.floor, num_envs)},
        target_peer="SB3",
        on_page=True,
    )


def jobs():
    uniform = ["pasted", "cpprb", "SB3", "Flashbax", "Tianshou", "TorchRL"]
    yield replay("SAC: 1 add, 256 transitions", Loop(256), 2.5, uniform)
    yield replay("48 environments: 1 add, 256 transitions", Loop(256, 48), 2, uniform)
    yield replay("2,048 environments: 1 add, 8,192 transitions", Loop(8192, 2048), 2.5, uniform)
    yield replay(
        "prioritized: 1 add, 64 drawn and updated",
        Loop(64, prioritized=True),
        2,
        ["cpprb", "Tianshou", "Flashbax"],
    )
    yield replay(
        "Rainbow: 4 adds, 32 prioritized 3-step, update",
        Loop(32, adds=4, prioritized=True, n_step=3),
        8,
        ["cpprb", "Tianshou", "Flashbax"],
        target_peer="cpprb",
    )
    yield replay(
        "Atari: 4 adds, 32 stacks of 4",
        ATARI_LOOP,
        4,
        ATARI_PEERS,
        target_peer="cpprb's stack_compress",
    )
    images = Workload(32_000, (64, 64, 3), "uint8")
    for name, load, target in (("vectors", workload.STANDARD, 1.3), ("frames", images, 1.5)):
        yield replay(
            f"Dreamer on {name}: 1 add of 16, 16 x 64 across episodes",
            Loop(16, 16, window=64, load=load),
            target,
            ["pasted", "Flashbax"],
        )
    yield on_policy(8)
    yield on_policy(2048)
