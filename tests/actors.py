"""Actors whose steps show where they came from, for the tests of writers."""

import contextlib
import itertools
import time

import numpy as np
from support import assert_same, everything

import episodic as ep

# An observation is [actor, episode, timestep], and the action repeats the timestep.
SPEC = {"obs": ep.Spec((3,), np.int64), "action": ep.Spec((), np.int64)}

VIEWS = [
    ep.Transitions(),
    ep.Transitions(3, 0.5, stack=2, fields=["obs", "next_obs", "reward", "timestep", "step_id"]),
    ep.Windows(3, pad="edge", before=1),
    ep.Windows(2, cross_episodes=True),
    ep.WholeEpisodes(),
    ep.Offsets({"obs": [-1, 0, 1], "terminated": [0, 1]}, pad="zero"),
    [ep.Transitions(), ep.Goals(future=0, final=1)],
]


def act(writer, actor, steps=None, length=7, flush_every=None):
    """Episodes of `length` steps, which terminate; for ever without `steps`."""
    for step in itertools.count() if steps is None else range(steps):
        episode, timestep = divmod(step, length)
        if timestep == 0:
            writer.start(np.array([actor, episode, 0]))
        next_obs = np.array([actor, episode, timestep + 1])
        writer.add(timestep, next_obs, 1.0, timestep == length - 1, False)
        if flush_every and step % flush_every == 0:
            writer.flush()


def act_and_close(writer, *arguments):
    with writer:
        act(writer, *arguments)


def act_slowly(writer, actor):
    """One endless episode, until the other side is gone."""
    with contextlib.suppress(BrokenPipeError):
        writer.start(np.array([actor, 0, 0]))
        for timestep in itertools.count():
            writer.add(timestep, np.array([actor, 0, timestep + 1]), 1.0, False, False)
            time.sleep(0.001)


def assert_real(batch, length=7):
    """Each row of one-step transitions is a step that `act` took."""
    assert len(batch["id"])
    np.testing.assert_array_equal(batch["next_obs"] - batch["obs"], [[0, 0, 1]] * len(batch["id"]))
    np.testing.assert_array_equal(batch["action"], batch["obs"][:, 2])
    np.testing.assert_array_equal(batch["terminated"], batch["action"] == length - 1)


def assert_same_under_every_view(buffer, expected):
    assert len(buffer) == len(expected)
    for view in VIEWS:
        assert_same(everything(buffer, view), everything(expected, view))
