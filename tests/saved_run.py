"""A small training run, for the tests of saving. Each format's fixture holds `make_run()`."""

import contextlib
import itertools
import threading

import numpy as np
from support import assert_same, model_of, nested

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


def assert_is_the_run(saved):
    """`saved` is `make_run()`, by literal values, and goes on as an unbroken run does."""
    buffer, made = saved["sampler"].source, make_run()
    assert buffer is saved["goals"].source and buffer.last_ids.tolist() == [30, 35]
    steps = buffer.episodes(partial=True)
    assert steps.lengths.tolist() == [1, 3, 6, 3, 3, 5, 3]
    assert steps["action"].values[:10].tolist() == [7, 6, 7, 8, 9, 10, 11, 12, 13, 14]
    assert steps["obs/pair"][0].values[-6:].tolist() == [-17, -18, -19, 17, 18, 19]
    assert saved["stats"].result()["average_return"] == 32.4
    counter, recent, moments = saved["parts"]
    assert (counter.result(), recent.values.tolist(), moments.mean[0]) == (20, [18, 19, 20], 10.5)
    offline, again = saved["mix"].samplers
    assert offline is again and offline.source.metadata["a/b"] == {".": (1, None, b"\xff")}
    assert_same(tuple(offline.source), tuple(made["mix"].samplers[0].source))
    assert_same(tuple(saved["nested"]), tuple(made["nested"]))
    assert saved["plain"][0][0].tolist() == ["é"] and saved["plain"][1].dtype == np.float32
    assert saved["plain"][2].random() == made["plain"][2].random()

    # Random draws may change from release to release, but fresh steps come in their order.
    for run in (saved, made):
        assert run["sampler"].sample(6)["id"].tolist() == [21, 23, 20, 25, 22, 24]
        advance(run, 5, draws=False)
        assert run["goals"].sample(2)["id"].shape == (2,) and len(run["mix"].sample(4)["obs"]) == 4
    assert_same(*(tuple(run["sampler"].source.episodes(partial=True)) for run in (saved, made)))
    assert saved["stats"].result() == made["stats"].result()


def episodes_as_text(source):
    """Each stored episode's observations, with T where it terminated, and then its final one."""
    if not len(source):
        return []
    lines = []
    for episode in source.episodes(partial=True) if isinstance(source, ep.Buffer) else source:
        steps = zip(episode["obs"].tolist(), episode["terminated"].tolist())
        final = "?" if episode["final_obs"] is None else episode["final_obs"]
        lines.append(" ".join(f"{obs}{'T' * flag}" for obs, flag in steps) + f" > {final}")
    return lines


@contextlib.contextmanager
def repeating(call):
    """`call(n)` for n = 0, 1, ... in another thread, while the block runs."""
    stop = threading.Event()

    def repeat():
        for n in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            call(n)

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
