"""Ctrl-C, or a signal handler that saves, at each line of each call that changes a metric."""

import copy
import itertools
import pickle

import numpy as np
import pytest
from interrupting import ctrl_c, run_until_line, works_in_another_thread

import episodic as ep
from episodic.metrics import Recent, RunningMeanVar

NO = np.zeros(2, bool)
DATA = ep.Episodes.from_list([{"reward": [1.0, 2.0]}, {"reward": [7.0]}])


class ListStats:
    """`EpisodeStats(3, 2, "next_step")` as lists."""

    def __init__(self):
        self.running, self.resetting = [[], []], [False, False]
        self.reset()

    def reset(self):
        self.finished, self.steps = [], 0

    def start(self, envs):
        for env in envs:
            self.running[env], self.resetting[env] = [], False

    def update(self, reward, terminated=None, truncated=None, envs=(0, 1)):
        if isinstance(reward, ep.Episodes):
            self.finished += [list(rewards) for rewards in reward["reward"]]
            self.steps += reward.num_steps
            return
        for rewards, ends in zip(np.atleast_2d(reward), np.atleast_2d(terminated)):
            for env, value, ended in zip(envs, rewards, ends):
                if not self.resetting[env]:
                    self.running[env].append(value)
                    self.steps += 1
                if ended:
                    self.finished.append(self.running[env])
                    self.running[env] = []
                self.resetting[env] = ended

    def result(self):
        return {"environment_steps": self.steps, "number_of_episodes": len(self.finished)}

    returns = property(lambda self: [sum(episode) for episode in self.finished[-3:]])
    lengths = property(lambda self: [len(episode) for episode in self.finished[-3:]])


def seen_now_and_later(stats):
    """The results, and then those after two more steps, which show the running episodes."""
    seen = []
    for ends in (NO, ~NO, NO):
        counts = [stats.result()[name] for name in ("environment_steps", "number_of_episodes")]
        seen.append((counts, list(stats.returns), list(stats.lengths)))
        stats.update(np.array([100.0, 200.0]), ends, NO)
    return seen


def fed(stats, steps):
    """The last step ends an episode of environment 0."""
    for left in reversed(range(steps)):
        stats.update(np.array([1.0, 2.0]), np.array([left % 4 == 0, left % 5 == 2]), NO)
    return stats


def step(stats):
    stats.update(np.array([3.0, 4.0]), np.array([False, True]), NO)


ENDS = np.array([[False, True], [True, False], [False, False]])
CALLS = {
    "first step": (0, step),
    "steady step": (6, lambda stats: stats.update(np.array([3.0, 4.0]), NO, NO)),
    "ending step": (6, step),
    "step that finds the staging full": (9, step),
    "step of one environment": (6, lambda stats: stats.update([5], [True], [False], envs=[1])),
    "rollout": (6, lambda stats: stats.update(np.arange(6.0).reshape(3, 2), ENDS, ENDS)),
    "episodes": (6, lambda stats: stats.update(DATA)),
    "start": (6, lambda stats: stats.start([0, 1])),
    "reset": (6, lambda stats: stats.reset()),
    "result": (6, lambda stats: stats.result()),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("saves", [False, True], ids=["ctrl-c", "save"])
def test_statistics_are_in_their_old_state_or_their_new_one(name, saves, monkeypatch):
    monkeypatch.setattr("episodic.metrics.staging.MOST_ROWS", 8)
    steps, call = CALLS[name]
    model = fed(ListStats(), steps)
    before = seen_now_and_later(copy.deepcopy(model))
    call(model)
    after = seen_now_and_later(model)
    for line in itertools.count():
        stats, saved = fed(ep.EpisodeStats(3, 2, "next_step"), steps), []
        handler = (lambda s=stats, to=saved: to.append(pickle.dumps(s))) if saves else ctrl_c
        if not run_until_line(lambda s=stats: call(s), line, handler):
            break
        assert works_in_another_thread(stats.result)
        assert seen_now_and_later(stats) in ([after] if saves else [before, after]), line
        assert all(seen_now_and_later(pickle.loads(each)) in (before, after) for each in saved)
    assert line > 5


@pytest.mark.parametrize("count", [0, 2, 18])  # the array grows at 0 and at 18
@pytest.mark.parametrize("saves", [False, True], ids=["ctrl-c", "save"])
@pytest.mark.parametrize(
    ("method", "arguments"), [("add", [-1.0]), ("extend", [[-1, -2]]), ("clear", [])]
)
def test_recent_values_are_the_old_ones_or_the_new_ones(method, arguments, saves, count):
    before = list(map(float, range(count)))
    after = [*before, *np.ravel(arguments)] if arguments else []
    for line in itertools.count():
        recent, saved = Recent(3), []
        for value in before:
            recent.add(value)
        handler = (lambda r=recent, to=saved: to.append(copy.deepcopy(r))) if saves else ctrl_c
        if not run_until_line(lambda r=recent: getattr(r, method)(*arguments), line, handler):
            break
        for each in (recent, *saved):
            each.add(99.0)
            assert each.values.tolist() in ([*before, 99][-3:], [*after, 99][-3:])
    assert line


def test_moments_are_the_old_ones_or_the_new_ones():
    for line in itertools.count():
        moments = RunningMeanVar()
        moments.update([1.0, 3.0])
        if not run_until_line(lambda m=moments: m.update([5.0, 7.0]), line, ctrl_c):
            break
        assert (moments.count, moments.mean, moments.var) in ((2, 2, 1), (4, 4, 5))
    assert line
