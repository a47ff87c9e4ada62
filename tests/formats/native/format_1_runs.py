"""Made `format_1_buffers.h5.gz` and `format_1_samplers.h5.gz`, when run with release 0.1.0.

Never run it with a later release: those files show what 0.1.0 wrote.
"""

import gzip
from pathlib import Path

import numpy as np

import episodic as ep

BUFFERS = Path(__file__).with_name("format_1_buffers.h5.gz")
SAMPLERS = Path(__file__).with_name("format_1_samplers.h5.gz")


def drive(buffer, *scripts, tick=1, finals=True):
    """A script for each environment, with a letter for each add: T terminates and X truncates.

    At tick t, environment e takes the action t and sees 100 e + t. Under "same_step", a final
    observation is the negative of that. Under "disabled", an end is followed by a start at
    100 e + 50 + t, unless the script ends there.
    """
    envs = 100 * np.arange(len(scripts))
    shaped = (lambda values: values[0]) if buffer.num_envs is None else (lambda values: values)
    for at, letters in enumerate(map(np.array, zip(*scripts))):
        t, ended = tick + at, letters != "."
        step = (np.full(len(envs), t), envs + t, envs + t / 2, letters == "T", letters == "X")
        info = {"final_obs": shaped(-envs - t) if finals else None}
        buffer.add(*map(shaped, step), info if buffer.autoreset == "same_step" else None)
        if buffer.autoreset == "disabled" and ended.any() and at + 1 < len(scripts[0]):
            buffer.start(shaped(envs + 50 + t), None if buffer.num_envs is None else ended)
    return buffer


def started(capacity, num_envs=None, autoreset=None):
    buffer = ep.Buffer(capacity, num_envs, autoreset)
    buffer.start(0 if num_envs is None else 100 * np.arange(num_envs))
    return buffer


def dataset():
    """A terminal flag in mid-episode, then an unknown final observation, then a termination."""
    columns = {"action": np.arange(7), "reward": np.ones(7, np.float32), "obs": np.arange(10, 17)}
    columns["terminated"] = np.array([0, 1, 0, 0, 0, 0, 1], bool)
    return ep.Episodes(
        {(name,): column for name, column in columns.items()},
        np.array([0, 3, 5, 7]),
        {("obs",): np.array([-12, 0, -16])},
        np.array([True, False, True]),
        metadata={"task": "toy"},
        per_episode={"seed": np.array([5, 6, 7])},
    )


def buffers():
    made = {
        "single, half full": drive(started(8), "..T."),
        "single, wrapped": drive(started(4), "..T...X.."),
        "single, ended": drive(started(4), "....T"),
        "unknown finals": drive(started(8, 2, "same_step"), ".X.", "..T", finals=False),
        "reset row due": drive(started(8, 2, "next_step"), "..T", "..."),
        "never started": ep.Buffer(8, 2, "next_step", {"action": ep.Spec((), np.int8)}),
        "started": started(8, 2, "next_step"),
        "one started": ep.Buffer(8, 2, "disabled"),
        "cleared": drive(started(8, 2, "next_step"), ".T...", "....X"),
        "cleared, then fed": drive(started(8, 2, "same_step"), ".T.", "..."),
        "extended": ep.Buffer(12, 2, "next_step"),
        "extended, wrapped": ep.Buffer(6),
        "nested": ep.Buffer(3),
    }
    for mode in ("next_step", "same_step", "disabled"):
        made[f"{mode}, half full"] = drive(started(16, 2, mode), ".T..", "..X.")
        made[f"{mode}, wrapped"] = drive(started(8, 2, mode), ".T...X...", "......T..")
    made["one started"].start([100], envs=[1])
    made["cleared"].clear()
    made["cleared, then fed"].clear()
    drive(made["cleared, then fed"], "X.", "..", tick=4)
    made["extended"].extend(dataset())
    made["extended, wrapped"].extend(dataset())

    def nest(t):
        return {"image": np.full((2, 2), t, np.uint8), "pair": (np.float16(t / 2), t % 2 == 1)}

    made["nested"].start(nest(0))
    for t in range(1, 7):
        made["nested"].add(t, nest(t), 1, t == 4, False, infos={"cost": [t, -t]})
        if t == 4:
            made["nested"].start(nest(40))
    return made


def samplers():
    """With these settings, a step's mass is its priority, and its weight is 1 over that."""
    plain = ep.Prioritized(alpha=1, beta=1, epsilon=0)
    fresh_first = ep.Prioritized(alpha=1, beta=1, epsilon=0, fresh_first=True)

    buffer = drive(started(8, 2, "same_step"), "..T...", "......")
    parked = ep.Sampler(buffer, ep.Windows(2), plain, seed=0)
    parked.update([4, 5, 6, 7, 8, 9, 10, 11], [1, 1, 2, 4, 8, 1, 2, 4])  # 10 and 11 are no anchors
    behind = ep.Sampler(buffer, ep.Transitions(), plain, seed=1)
    behind.update([6, 7, 8, 9], [2, 2, 4, 4])

    growing = drive(started(8), "..")
    fresh = ep.Sampler(growing, ep.Windows(2), fresh_first, seed=2)
    fresh.sample(1)
    drive(growing, "...", tick=3)

    lagging = drive(started(4), "...")
    not_caught_up = ep.Sampler(lagging, ep.Transitions(), plain, seed=3)
    not_caught_up.update([0, 1, 2], [8, 2, 4])
    drive(lagging, "..", tick=4)

    offline = ep.Sampler(dataset(), ep.Transitions(), plain, seed=4)
    offline.update(np.arange(7), [1, 2, 4, 8, 1, 2, 4])

    stats = ep.EpisodeStats(3, 2, "next_step")
    for t in range(1, 6):
        stats.update([t, 1], [t == 2, False], [False, t == 5], cost=[1, 2])
    return {
        "parked": parked,
        "same buffer": behind,
        "fresh": fresh,
        "not caught up": not_caught_up,
        "offline": offline,
        "never started": ep.Sampler(ep.Buffer(4), ep.Transitions(), fresh_first),
        "started": ep.Sampler(started(4), ep.Transitions(), fresh_first),
        "stats": stats,
        "generators": [np.random.default_rng(1), np.random.default_rng(2)],
    }


if __name__ == "__main__":
    assert ep.__version__ == "0.1.0"
    for path, value in ((BUFFERS, buffers()), (SAMPLERS, samplers())):
        ep.save(path, value)
        path.write_bytes(gzip.compress(path.read_bytes(), mtime=0))
