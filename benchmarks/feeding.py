"""Putting steps into a buffer. Episodes end as often as in the workload, and the ends are timed."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np

import episodic as ep
from benchmarks import loop_peers, peers, streams, workload
from benchmarks.harness import Job, environments
from benchmarks.workload import STANDARD, Workload


def sb3_add(load, num_envs, buffer=None):
    buffer = buffer or peers.sb3_buffer(load, num_envs or 1)
    infos = [{} for _ in range(num_envs or 1)]
    rows = [
        (obs, obs, action, reward, ends, infos)
        for action, obs, reward, ends, _ in workload.env_outputs(load, num_envs or 1)
    ]
    # Each step begins where the last one led, as in a real run.
    upcoming = itertools.cycle([(last[1], *row[1:]) for last, row in zip(rows[-1:] + rows, rows)])
    return lambda: buffer.add(*next(upcoming))


def cpprb_add(load, num_envs):
    buffer, rows = peers.cpprb_buffer(load), []
    for action, obs, reward, done, _ in workload.env_outputs(load, num_envs):
        step = {"obs": obs, "next_obs": obs, "action": action, "reward": reward, "done": done}
        rows.append(peers.joined(step))
    upcoming = itertools.cycle(rows)
    return lambda: buffer.add(**next(upcoming))


def pasted_add(load, num_envs):
    loop = streams.Loop(0, num_envs, load=load)
    cycle = [peers.joined(step) for step in streams.steps(loop)]
    return loop_peers.ring_writer(streams.columns(loop, cycle), cycle)


def rivals(load, num_envs):
    adders = {"pasted": pasted_add, "SB3": sb3_add, "cpprb": cpprb_add}
    return {label: partial(adder, load, num_envs) for label, adder in adders.items()}


def bare_scatter(load, num_envs):
    """Three fields into one ring for each environment, and the checks of rewards and flags."""
    share = load.steps // num_envs
    outputs = workload.env_outputs(load, num_envs)
    columns = [np.ones(load.steps, f"V{field[0].nbytes}") for field in outputs[0][:3]]
    upcoming = itertools.cycle(outputs)
    rows = itertools.cycle(list(np.arange(num_envs) * share + np.arange(min(share, 4096))[:, None]))

    def scatter():
        step, at = next(upcoming), next(rows)
        for column, values in zip(columns, step):
            column[at] = np.frombuffer(values, column.dtype)
        return 0 in np.isfinite(step[2]).tobytes(), 1 in step[3].tobytes(), 1 in step[4].tobytes()

    return scatter


def add(num_envs, target=1, load=STANDARD, note=""):
    def episodic():
        buffer = ep.Buffer(load.steps, num_envs, "next_step" if num_envs else None)
        data = workload.episodes(load)
        data = data[data.lengths <= load.steps // (num_envs or 1)]
        buffer.extend(data[:1])  # so that the rest is plainly more than fits
        while len(buffer) < buffer.capacity // (num_envs or 1) * (num_envs or 1):
            buffer.extend(data)
        return workload.adder(buffer, load)

    return Job(
        (f"add, {environments(num_envs)}" if num_envs else "add one step") + note,
        {"": episodic},
        rivals(load, num_envs),
        target,
        {"bare scatter": partial(bare_scatter, load, num_envs)}
        if num_envs and not load.obs_parts
        else {},
    )


def all_ending(num_envs):
    def episodic():
        buffer = ep.Buffer(STANDARD.steps, num_envs, "same_step")
        action, obs, reward, _, never = workload.env_outputs(STANDARD, num_envs)[0]
        buffer.start(obs)
        add = partial(buffer.add, action, obs, reward, ~never, never, {"final_obs": obs})
        for _ in range(2 * STANDARD.steps // num_envs):  # until the table of episodes stops growing
            add()
        return add

    return Job(
        f"add, {num_envs:,} environments that all end",
        {"": episodic},
        rivals(STANDARD, num_envs),
        floors={"bare scatter": partial(bare_scatter, STANDARD, num_envs)},
    )


def jobs():
    yield replace(add(None, 2), on_page=True)
    yield replace(add(64), on_page=True)
    yield add(1)
    yield add(8)
    yield add(4096)
    yield all_ending(1024)
    yield add(None, load=Workload(shortest=10, longest=30), note=", episodes of 20")
    dicts = Workload(200_000, (4,), obs_parts=20)
    yield add(None, load=dicts, note=", dict of 20")
    yield add(64, load=dicts, note=", dict of 20")
    yield add(8, load=Workload(10_000, (100_000,), "uint8"), note=", 100 KB observations")
