"""The other public operations, beside the NumPy that people paste."""

import itertools
from functools import partial

import numpy as np

import episodic as ep
from benchmarks import peers, workload
from benchmarks.harness import FLOOR, Job
from benchmarks.workload import STANDARD


def versus(name, ours, pasted, rounds=7, floor=None):
    floors = {FLOOR: lambda: floor} if floor else {}
    return Job(name, {"": lambda: ours}, {"pasted": lambda: pasted}, floors=floors, rounds=rounds)


def ragged_jobs(data):
    reward, obs = data["reward"], data["obs"]
    rows, obs_rows = list(reward), list(obs)
    starts = data.offsets[:-1]
    powers = 0.99 ** np.arange(data.lengths.max())

    def to_go():
        flat, sums, total = reward.values.tolist(), [], 0.0
        ends = (data["terminated"].values | data["truncated"].values).tolist()
        for value, end in zip(reversed(flat), reversed(ends)):
            total = value + (0 if end else 0.99 * total)
            sums.append(total)
        return np.array(sums[::-1])

    def pad():
        padded = np.zeros((len(rows), len(powers), 17), np.float32)
        for target, row in zip(padded, obs_rows):
            target[: len(row)] = row
        return padded, np.arange(len(powers)) < data.lengths[:, None]

    yield versus(
        "Ragged.sum",
        reward.sum,
        lambda: [row.sum(dtype=float) for row in rows],
        floor=partial(np.add.reduceat, reward.values, starts),
    )
    yield versus(
        "Ragged.mean of vectors",
        obs.mean,
        lambda: [row.mean(0, dtype=float) for row in obs_rows],
    )
    yield versus(
        "Ragged.max",
        reward.max,
        lambda: [row.max() for row in rows],
        floor=partial(np.maximum.reduceat, reward.values, starts),
    )
    yield versus(
        "Ragged.discounted_sum",
        partial(reward.discounted_sum, 0.99),
        lambda: [row @ powers[: len(row)] for row in rows],
    )
    yield versus("Ragged.to_go", partial(reward.to_go, 0.99), to_go)
    yield versus("Ragged.pad", obs.pad, pad)


def source_jobs(data):
    steps, listed = workload.steps(STANDARD), list(data)
    names = ["obs", "action", "reward", "terminated", "truncated"]
    half = np.flatnonzero(data.returns() > 0)
    buffer = workload.filled_buffer(STANDARD, None)
    ring = {name: field.copy() for name, field in steps.items()}

    def join(episodes):
        return {name: np.concatenate([each[name] for each in episodes]) for name in names}

    def cut():
        broken = (steps["next_obs"][:-1] != steps["obs"][1:]).any(1)
        ends = np.flatnonzero((steps["terminated"] | steps["truncated"])[:-1] | broken)
        return {name: steps[name].copy() for name in names}, steps["next_obs"][ends]

    def copy_in():
        for name, field in steps.items():
            ring[name][:400_000], ring[name][400_000:] = field[600_000:], field[:600_000]

    yield versus("Episodes.from_steps", partial(ep.Episodes.from_steps, steps), cut)
    yield versus(
        "Episodes.from_list", partial(ep.Episodes.from_list, listed), partial(join, listed)
    )
    yield versus("Episodes[indices]", lambda: data[half], lambda: join([listed[i] for i in half]))
    yield versus("Buffer.extend", partial(buffer.extend, data), copy_in)
    yield versus(
        "Buffer.episodes",
        buffer.episodes,
        lambda: {name: np.roll(field, 400_000, 0) for name, field in ring.items()},
    )


def view_jobs(data):
    columns, rng = peers.flat_steps(STANDARD), np.random.default_rng(0)
    plain = peers.without_next(columns)
    last = (data.offsets[1:] - 1).repeat(data.lengths)

    def sampling(view, size, **options):
        return partial(ep.Sampler(data, view, seed=0, **options).sample, size)

    def gather(rows, fields=columns):
        return {name: column[rows] for name, column in fields.items()}

    def epoch():
        order = rng.permutation(data.num_steps)
        for at in range(0, len(order), 256):
            gather(order[at : at + 256])

    def goals():
        rows = rng.integers(0, data.num_steps, 256)
        return gather(rows), columns["next_obs"][rng.integers(rows, last[rows] + 1)]

    def mixed():
        halves = [gather(rng.integers(0, data.num_steps, 128)) for _ in range(2)]
        return {name: np.stack([half[name] for half in halves], 1) for name in columns}

    def padded(starts, stops, length):
        batch = {
            name: np.zeros((len(starts), length, *c.shape[1:]), c.dtype)
            for name, c in plain.items()
        }
        for row, (start, stop) in enumerate(zip(starts, stops)):
            for name, column in plain.items():
                batch[name][row, : stop - start] = column[start:stop]
        return batch, np.arange(length) < (stops - starts)[:, None]

    def whole():
        chosen = rng.integers(0, len(data), 32)
        return padded(data.offsets[chosen], data.offsets[chosen + 1], data.lengths[chosen].max())

    def padded_windows():
        rows = rng.integers(0, data.num_steps, 64)
        return padded(rows, np.minimum(rows + 20, last[rows] + 1), 20)

    def weighted():
        chosen = rng.choice(len(data), 256, p=chances)
        return gather(data.offsets[chosen] + rng.integers(data.lengths[chosen]))

    transitions = peers.floor_transitions(STANDARD, 256)
    chances = np.arange(len(data)) / np.arange(len(data)).sum()
    sampler = ep.Sampler(data, ep.Transitions(), seed=0)
    mix = ep.Mix([sampler, ep.Sampler(workload.shared_buffer(STANDARD, None), ep.Transitions())])
    yield versus(
        "an epoch of transitions, 256", lambda: sum(1 for _ in sampler.epoch(256)), epoch, 3
    )
    yield versus(
        "goals, 256", sampling([ep.Transitions(), ep.Goals()], 256), goals, floor=transitions
    )
    yield versus("Mix, 256", partial(mix.sample, 256), mixed, floor=transitions)
    yield versus(
        "episode weights, 256",
        sampling(ep.Transitions(), 256, by=chances),
        weighted,
        floor=transitions,
    )
    yield versus(
        "stacked transitions, 20 x 256",
        partial(sampler.sample, (20, 256)),
        lambda: gather(rng.integers(0, data.num_steps, (20, 256))),
        floor=peers.floor_transitions(STANDARD, 20 * 256),
    )
    yield versus("whole episodes, 32", sampling(ep.WholeEpisodes(), 32), whole)
    yield versus(
        "padded windows, 64 x 20",
        sampling(ep.Windows(20, pad="zero"), 64),
        padded_windows,
        floor=peers.floor_windows(STANDARD, 64, 20),
    )
    yield versus(
        "windows across episodes, 16 x 64",
        sampling(ep.Windows(64, cross_episodes=True), 16),
        peers.pasted_windows(STANDARD, 16, 64),
        floor=peers.floor_windows(STANDARD, 16, 64),
    )


def jobs():
    data = workload.episodes(STANDARD)
    return itertools.chain(ragged_jobs(data), source_jobs(data), view_jobs(data))
