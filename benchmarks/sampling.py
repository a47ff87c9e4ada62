"""Drawing batches. Our three figures are for Episodes, and for Buffers of 1 and 64 environments."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np

import episodic as ep
from benchmarks import peers, workload
from benchmarks.harness import FLOOR, Call, Job
from benchmarks.workload import FRAMES, STANDARD

SOURCES = {"Episodes": 0, "Buffer of 1": None, "Buffer of 64": 64}


def ours(make_call, load=STANDARD, adding=False, sources=SOURCES):
    """`make_call(source)` on each source. With `adding`, buffers get a step before each call."""

    def set_up(num_envs):
        if num_envs == 0:
            return make_call(workload.episodes(load))
        if not adding:
            return make_call(workload.shared_buffer(load, num_envs))
        buffer = workload.filled_buffer(load, num_envs)
        return Call(make_call(buffer), workload.adder(buffer, load))

    chosen = {label: n for label, n in sources.items() if not (adding and n == 0)}
    return {label: partial(set_up, num_envs) for label, num_envs in chosen.items()}


def sampling(view, batch, **options):
    return lambda source: partial(ep.Sampler(source, view, seed=0, **options).sample, batch)


def named(name, adding):
    return f"{name}, after an add" if adding else name


def floor_target(rows, target):
    """Memory sets the limit for large batches, so 0.9 of the floor meets a target above 1."""
    return 0.9 if rows >= 4096 and target > 1 else None


def windows(batch, length, target=1, load=STANDARD, adding=False, note="", **options):
    rivals = {
        "pasted": partial(peers.pasted_windows, load, batch, length),
        "Flashbax": partial(peers.flashbax_sampler, load, batch, length),
    }
    if load == STANDARD:
        rivals["TorchRL"] = partial(peers.torchrl_windows, load, batch, length)
    return Job(
        named(f"windows, {batch:,} x {length}{note}", adding),
        ours(sampling(ep.Windows(length), batch), load, adding, **options),
        rivals,
        target,
        {FLOOR: partial(peers.floor_windows, load, batch, length)},
        floor_target=floor_target(batch * length, target),
    )


def transitions(batch, target=1, load=STANDARD, adding=False, note="", **options):
    rivals = {
        "cpprb": partial(peers.cpprb_transitions, load, batch),
        "pasted": partial(peers.pasted_transitions, load, batch),
        "Flashbax": partial(peers.flashbax_sampler, load, batch),
    }
    if load == STANDARD:
        rivals["Tianshou"] = partial(peers.tianshou_transitions, load, batch)
        rivals["SB3"] = partial(peers.sb3_transitions, load, batch)
    return Job(
        named(f"transitions, {batch:,}{note}", adding),
        ours(sampling(ep.Transitions(), batch), load, adding, **options),
        rivals,
        target,
        {FLOOR: partial(peers.floor_transitions, load, batch)},
        floor_target=floor_target(batch, target),
    )


def n_step(adding):
    return Job(
        named("3-step transitions, 256", adding),
        ours(sampling(ep.Transitions(3, gamma=0.99), 256), adding=adding),
        {
            "cpprb": partial(peers.cpprb_transitions, STANDARD, 256, n_step=3),
            "pasted": partial(peers.pasted_n_step, STANDARD, 256, n_step=3),
            "SB3": partial(peers.sb3_transitions, STANDARD, 256, n_step=3),
        },
        1.75,
        {FLOOR: partial(peers.floor_transitions, STANDARD, 256)},
        target_peer="cpprb",
    )


def frames(adding):
    def stacks(gather):
        columns, rng = peers.without_next(peers.flat_steps(FRAMES)), np.random.default_rng(0)
        obs, onward = columns.pop("obs"), np.arange(2)[:, None, None] + np.arange(4)

        def sample():
            rows = peers.draw(rng, len(obs) - 5, 32)
            return gather(obs, rows[:, None] + onward), [c[rows] for c in columns.values()]

        return sample

    return Job(
        named("84 x 84 frames, stack of 4, batch 32", adding),
        ours(sampling(ep.Transitions(stack=4), 32), FRAMES, adding),
        {
            "pasted": partial(stacks, lambda obs, rows: obs[rows]),
            "cpprb": partial(peers.cpprb_frames, FRAMES, 32, 4),
        },
        2,
        {FLOOR: partial(stacks, lambda obs, rows: obs.take(rows, 0))},
        floor_target=0.9,
    )


@workload.cached
def priorities(kind):
    rng = np.random.default_rng(2)
    size = STANDARD.steps
    return rng.lognormal(0, 2, size) if kind == "lognormal" else rng.exponential(1, size)


def prioritized(batch, kind, target=1, adding=False):
    """Every step starts with a priority of this kind, and each batch gets new ones."""
    initial = priorities(kind)
    fresh = list(initial[: len(initial) // batch * batch].reshape(-1, batch)[:4000])

    def with_outlier(update, ids):
        if kind == "outlier":
            update(ids, np.array([1e12]))

    def episodic(source):
        sampler = ep.Sampler(source, ep.Transitions(), by=ep.Prioritized(0.6, 0.4), seed=0)
        ids, upcoming = sampler.ids(), itertools.cycle(fresh)
        sampler.update(ids, initial[: len(ids)])
        with_outlier(sampler.update, ids[-1:])
        return lambda: sampler.update(sampler.sample(batch)["id"], next(upcoming))

    def cpprb():
        buffer = peers.cpprb_buffer(STANDARD, "PrioritizedReplayBuffer", alpha=0.6)
        buffer.update_priorities(np.arange(len(initial)), initial)
        with_outlier(buffer.update_priorities, np.array([5]))
        upcoming = itertools.cycle(fresh)
        return lambda: buffer.update_priorities(
            buffer.sample(batch, 0.4)["indexes"], next(upcoming)
        )

    def tianshou():
        buffer = peers.tianshou_buffer(STANDARD, "PrioritizedReplayBuffer", alpha=0.6, beta=0.4)
        buffer.update_weight(np.arange(len(initial)), initial)
        with_outlier(buffer.update_weight, np.array([5]))
        upcoming = itertools.cycle(fresh)
        return lambda: buffer.update_weight(buffer.sample(batch)[1], next(upcoming))

    name = named(f"prioritized sample + update, {batch:,}, {kind}", adding)
    rivals = {"Tianshou": tianshou, "cpprb": cpprb}
    floors = {FLOOR: partial(peers.floor_transitions, STANDARD, batch)}
    return Job(name, ours(episodic, adding=adding), rivals, target, floors)


def jobs():
    for adding in (False, True):
        for job in (
            windows(256, 32, 3, adding=adding),
            transitions(256, 3, adding=adding),
            n_step(adding),
            prioritized(256, "lognormal", 3, adding),
        ):
            yield replace(job, on_page=not adding)
        yield windows(16, 64, 2, adding=adding)
        yield transitions(32, 2, adding=adding)
        yield transitions(4096, 2, adding=adding)
        yield frames(adding)
        yield prioritized(32, "lognormal", 2, adding)
    yield prioritized(256, "exponential", 3)
    yield prioritized(256, "outlier", 3)
    yield prioritized(4096, "lognormal", 2)
