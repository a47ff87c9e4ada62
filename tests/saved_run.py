"""A small training run, for the tests of saving. `format_1.h5` holds `make_run()`, for good."""

import numpy as np
from support import model_of, nested

import episodic as ep


def make_run():
    buffer = ep.Buffer(24, num_envs=2, autoreset="next_step")
    buffer.start({"x": np.zeros((2, 3), np.float32), "pair": (np.zeros(2, int),)})
    data = model_of([3, 5, 2], ["terminated", "truncated?", "flagged"]).as_episodes()
    data.metadata.update(
        {"task": "toy", "a/b": {".": (1, None, b"\xff")}, "bias": np.ones(2, "f2")}
    )
    offline = ep.Sampler(data, ep.Windows(2, "edge", 1, fields={"obs": 3}), [1, 2, 3], seed=1)
    run = {
        "sampler": ep.Sampler(
            buffer, ep.Transitions(2, 0.5), ep.Prioritized(fresh_first=True), seed=0
        ),
        "goals": ep.Sampler(buffer, [ep.WholeEpisodes(), ep.Goals(key="x", random=1)], seed=2),
        "mix": ep.Mix([offline, offline], [1, 2]),
        "stats": ep.EpisodeStats(5, 2, "next_step"),
        "parts": [ep.metrics.Counter(), ep.metrics.Recent(3), ep.metrics.RunningMeanVar(3)],
        "nested": ep.Episodes.from_list([nested(2)]),
        "plain": [ep.Ragged.from_list([["é"], []]), np.float32(0.5), np.random.default_rng(3)],
    }
    advance(run, 20, draws=False)
    offline.rng.random(3)
    return run


def advance(run, steps, draws=True):
    """Add, sample and update, and return all that was seen.

    Without `draws` only fresh steps are taken, so the state is the same however samplers draw.
    """
    sampler, (counter, recent, moments), seen = run["sampler"], run["parts"], []
    for _ in range(steps):
        counter.add()
        t = counter.result()
        obs = {"x": np.full((2, 3), t, np.float32), "pair": (np.array([t, -t]),)}
        flags = np.array([t % 4 == 0, False]), np.array([False, t % 7 == 0])
        sampler.source.add([t, t], obs, [t, 1], *flags, cost=[0.5, t])
        run["stats"].update([t, 1], *flags, cost=[0.5, t])
        recent.add(t)
        moments.update(obs["x"])
        batch = sampler.sample(1 + t % 3 * draws)
        sampler.update(batch["id"], batch["reward"])
        if not draws:
            continue
        seen += [batch, run["mix"].sample(4), run["stats"].result(), recent.values, moments.var]
        seen += [run["goals"].sample(2), run["plain"][2].random()]
    return tuple(seen)
