"""Blocks of steps, stored frames, more ways to read, and a process that has run for long."""

from functools import partial

import numpy as np

import episodic as ep
from benchmarks import loop_peers, loops, peers, sampling, streams, workload
from benchmarks.harness import FLOOR, Job, environments
from benchmarks.streams import Loop
from benchmarks.workload import STANDARD

FIELDS = ["obs", "action", "reward"]


def block(length, num_envs):
    """Steps `[length, num_envs, ...]`, with no end on the last row, so that they can repeat."""
    loop = Loop(0, num_envs, load=workload.Workload(length * num_envs))
    steps = streams.columns(loop, streams.steps(Loop(0, num_envs)))
    steps["done"][-1] = False
    return steps


def as_rollout(steps):
    never = np.zeros_like(steps["done"])
    return steps["action"], steps["next_obs"], steps["reward"], steps["done"], never


def add_rollout(length, num_envs):
    loop = Loop(0, num_envs)

    def episodic():
        buffer, steps = ep.Buffer(loop.capacity, num_envs, "next_step"), block(length, num_envs)
        buffer.start(steps["obs"][0])
        add = partial(buffer.add_rollout, *as_rollout(steps))
        for _ in range(loop.rows // length + 2):
            add()
        return add

    def block_write(with_next_obs):
        steps = block(length, num_envs)
        if not with_next_obs:
            del steps["next_obs"]
        shape = loop.rows // length, length, num_envs
        arrays = {key: np.ones(shape + a.shape[2:], a.dtype) for key, a in steps.items()}
        return loop_peers.ring_writer(arrays, [steps])

    def cpprb():
        return partial(peers.cpprb_buffer(STANDARD).add, **streams.flat(block(length, num_envs)))

    return Job(
        f"add_rollout, {length} steps of {environments(num_envs)}",
        {"": episodic},
        {"pasted": partial(block_write, True), "cpprb": cpprb},
        None,
        {"bare block write": partial(block_write, False)},
        floor_target=0.5,
        on_page=True,
    )


def from_rollout(length, num_envs):
    def episodic():
        steps = block(length, num_envs)
        inputs = steps["obs"][0], *as_rollout(steps)
        return partial(ep.Episodes.from_rollout, *inputs, autoreset="next_step")

    def pasted():
        steps = block(length, num_envs)

        def cut():
            episodes = []
            for env in range(num_envs):
                ends = np.flatnonzero(steps["done"][:, env]) + 1
                for start, stop in zip([0, *(ends + 1)], [*ends, length]):
                    if start < stop:
                        episode = {key: steps[key][start:stop, env].copy() for key in FIELDS}
                        episodes.append(episode | {"final_obs": steps["next_obs"][stop - 1, env]})
            return episodes

        return cut

    def floor():
        steps = block(length, num_envs)
        return lambda: [steps[key].swapaxes(0, 1).copy() for key in (*FIELDS, "done")]

    name = f"from_rollout, {length:,} steps of {environments(num_envs)}"
    return Job(name, {"": episodic}, {"pasted": pasted}, floors={FLOOR: floor}, rounds=9)


def atari_stacks(codec, target, target_peer):
    """The Atari loop, fed whole stacks as the environment gives them."""
    job = loops.replay("", loops.ATARI_LOOP, target, loops.ATARI_PEERS, target_peer=target_peer)
    job.name = f"Atari loop on stacks, {f'with {codec}' if codec else 'not compressed'}"
    job.ours = {"": lambda: loops.our_turn(loops.ATARI_LOOP, ep.Frames(codec, stack_axis=0))}
    return job


def offsets(batch):
    """Two observations and sixteen actions, with the edges repeated, as Diffusion Policy reads."""
    wanted = {"obs": range(-1, 1), "action": range(16)}

    def episodic(source):
        return sampling.sampling(ep.Offsets(wanted, pad="edge"), batch)(source)

    def pasted():
        data, rng = workload.episodes(STANDARD), np.random.default_rng(0)
        firsts, lasts = data.offsets[:-1], data.offsets[1:] - 1
        firsts, lasts = firsts.repeat(data.lengths), lasts.repeat(data.lengths)
        reads = [(data[name].values, np.array(steps)) for name, steps in wanted.items()]

        def sample():
            anchors, read = rng.integers(0, data.num_steps, (batch, 1)), []
            first, last = firsts[anchors], lasts[anchors]
            for column, steps in reads:
                rows = np.clip(anchors + steps, first, last)
                read.append((column[rows], rows == anchors + steps))
            return read

        return sample

    def floor():
        columns, rng = workload.steps(STANDARD), np.random.default_rng(0)
        views = [peers.runs(columns[name], len(steps)) for name, steps in wanted.items()]

        def sample():
            rows = peers.draw(rng, len(views[-1]), batch)
            return [view[rows] for view in views]

        return sample

    return Job(
        f"Offsets, 2 observations and 16 actions, {batch:,}",
        sampling.ours(episodic, sources={"Episodes": 0}),
        {"pasted": pasted},
        floors={FLOOR: floor},
        on_page=batch == 256,
    )


def ragged_episodes(batch):
    def episodic(source):
        return sampling.sampling(ep.WholeEpisodes(ragged=True), batch)(source)

    def pasted():
        data, rng = workload.episodes(STANDARD), np.random.default_rng(0)
        fields = [list(data[name]) for name in (*FIELDS, "terminated", "truncated")]

        def sample():
            chosen = rng.integers(0, len(data), batch).tolist()
            return [np.concatenate([field[i] for i in chosen]) for field in fields]

        return sample

    mean_length = (STANDARD.shortest + STANDARD.longest) // 2
    return Job(
        f"ragged whole episodes, {batch}",
        sampling.ours(episodic, sources={"Episodes": 0}),
        {"pasted": pasted},
        floors={FLOOR: partial(peers.floor_windows, STANDARD, batch, mean_length)},
        on_page=batch == 32,
    )


def stats(load):
    names = ["obs", "action"]

    def pasted():
        columns = [workload.steps(load)[name] for name in names]
        return lambda: [
            (c.mean(0), c.std(0), c.min(0), c.max(0), np.quantile(c, [0.01, 0.99], axis=0))
            for c in columns
        ]

    return Job(
        f"Episodes.stats, {load.steps:,} steps",
        {"": lambda: partial(workload.episodes(load).stats, names)},
        {"pasted": pasted},
        rounds=3,
        on_page=load == STANDARD,
    )


@workload.cached
def calls_after(steps):
    """An add, and an add with a batch, on a buffer that has taken this many more steps."""
    uniform, prioritized = Loop(256, 48), Loop(256, 48, prioritized=True)
    buffer, add = loops.full_buffer(uniform)
    sample, update = loops.learner(uniform, buffer), loops.learner(prioritized, buffer)
    for _ in range(steps // (100 * uniform.width)):
        for _ in range(100):
            add()
        sample()
        update()
    return {
        "an add": add,
        "an add and a sample": loops.turn(uniform, add, sample),
        "an add, a prioritized sample and an update": loops.turn(prioritized, add, update),
    }


def long_run(call):
    return Job(
        f"{call}, after 10^7 steps of 48 environments",
        {"": lambda: calls_after(10**7)[call]},
        {"ourselves, just filled": lambda: calls_after(0)[call]},
        0.9,
        on_page=call == "an add and a sample",
    )


def jobs():
    yield add_rollout(64, 8)
    yield add_rollout(128, 2048)
    yield atari_stacks(None, 3, "cpprb's stack_compress")
    yield atari_stacks("zstd", 1, "cpprb's stack_compress")
    yield from map(offsets, (32, 256, 4096))
    yield from map(ragged_episodes, (4, 32))
    yield from map(stats, (workload.Workload(10_000), STANDARD))
    yield from_rollout(1000, 8)
    yield from_rollout(128, 2048)
    yield long_run("an add")
    yield long_run("an add and a sample")
    yield long_run("an add, a prioritized sample and an update")
