import json
import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import episodic as ep
from episodic.metrics import Counter, Recent, RunningMeanVar
from episodic.primitives.arrays import read_only

MODES = ["next_step", "same_step", "disabled"]


@given(
    st.sampled_from(MODES),
    st.integers(1, 3),
    st.sampled_from([1, 7, 40, 2100]),
    st.booleans(),
    st.integers(0, 99),
    st.sampled_from([None, 2]),
)
def test_steps_and_rollouts_agree_with_lists(mode, width, length, with_cost, seed, quota):
    rng = np.random.default_rng(seed)
    rewards, ended = rng.integers(-5, 5, (length, width)) * 1.0, rng.random((length, width)) < 0.2
    running, finished, steps, counts = [[] for _ in range(width)], [], 0, [0] * width
    for t, env in np.ndindex(length, width):
        if mode == "next_step" and t and ended[t - 1, env]:
            ended[t, env] = False
            continue
        running[env].append(rewards[t, env])
        steps += 1
        if ended[t, env]:
            counts[env] += 1
            finished += [running[env]] if counts[env] <= (quota or length) else []
            running[env] = []
    window = finished if quota else finished[-5:]

    cut = rng.integers(length)
    for pieces in (range(length), [slice(None)], [slice(cut), slice(cut, None)]):
        stats = ep.EpisodeStats(5, width, mode, quota)
        for at in pieces:
            signals = {"cost": 2 * rewards[at]} if with_cost else {}
            stats.update(rewards[at], ended[at], ended[at] & False, **signals)
            stats = pickle.loads(pickle.dumps(stats)) if at in (cut, slice(cut)) else stats
        result = stats.result()
        assert stats.returns.tolist() == [sum(episode) for episode in window]
        assert stats.lengths.tolist() == [len(episode) for episode in window]
        assert (result["environment_steps"], result["number_of_episodes"]) == (steps, len(finished))
        assert stats.done == bool(quota and min(counts) >= quota)
        if window:
            assert (result["min_return"], result["max_return"]) == (
                min(stats.returns),
                max(stats.returns),
            )
            assert not with_cost or result["average_cost"] == 2 * result["average_return"]


def test_episodes_agree_with_steps():
    steps = {"reward": np.arange(6.0), "cost": np.ones(6), "terminated": np.arange(6) % 3 == 2}
    data, by_steps, at_once = ep.Episodes.from_steps(steps), ep.EpisodeStats(), ep.EpisodeStats()
    for reward, cost, terminated in zip(*steps.values()):
        by_steps.update(reward, terminated, False, cost=cost)
    at_once.update(data, cost=data["cost"])
    assert json.loads(json.dumps(at_once.result())) == by_steps.result()
    assert {type(value) for value in at_once.result().values()} == {int, float}
    assert at_once.result() == {
        "average_return": 7.5,
        "average_episode_length": 3,
        "environment_steps": 6,
        "number_of_episodes": 2,
        "min_return": 3,
        "max_return": 12,
        "average_cost": 3,
        "total_cost": 6,
    }


@pytest.mark.parametrize("shape", [(4,), (1,), (3, 4)])
def test_a_batch_without_num_envs_is_refused_with_both_meanings(shape):
    stats, no = ep.EpisodeStats(), np.zeros(shape, bool)
    with pytest.raises(ValueError, match=f"num_envs={shape[-1]}.*update_rollout"):
        stats.update(np.ones(shape), no, no)
    stats.update_rollout([1, 2, 4], [False, True, False], [False] * 3)
    with pytest.raises(ValueError, match="give a rollout"):
        stats.update_rollout(1, False, False)
    stats.update(1, True, False)
    assert stats.returns.tolist() == [3, 5]


@pytest.mark.parametrize("way", ["steps", "rollout", "episodes"])
def test_vector_rewards_give_a_return_for_each_objective(way):
    reward, ended = np.arange(8.0).reshape(4, 2), np.array([False, True, False, True])
    stats = ep.EpisodeStats()
    if way == "steps":
        for step in zip(reward, ended, ended):
            stats.update(*step, cost=1)
    elif way == "rollout":
        stats.update_rollout(reward, ended, ended, cost=np.ones(4))
    else:
        data = ep.Episodes.from_steps({"reward": reward, "terminated": ended})
        stats.update(data, cost=np.ones(4))
    stats = pickle.loads(pickle.dumps(stats))
    assert stats.returns.tolist() == [[2, 4], [10, 12]]
    assert stats.result() == {
        "average_return": [6, 8],
        "average_episode_length": 2,
        "average_cost": 2,
        "environment_steps": 4,
        "number_of_episodes": 2,
        "min_return": [2, 4],
        "max_return": [10, 12],
        "total_cost": 4,
    }
    with pytest.raises(ValueError, match="reward has shape"):
        stats.update(1.0, False, False, cost=1)


def test_the_state_of_the_first_release_is_accepted_from_read_only_arrays():
    arrays = {
        "recent": [[3.0, 7.0], [2.0, 1.0], [0.5, 1.5]],
        "running": [[0.0, 4.0], [0.0, 2.0], [0.0, 1.0]],
        "totals": [14.0, 5.0, 3.0],
        "counted": [0, 0],
        "resetting": [True, False],
    }
    stats = object.__new__(ep.EpisodeStats)
    stats.__setstate__(
        {name: read_only(np.array(values)) for name, values in arrays.items()}
        | {"arguments": [5, 2, "next_step", None], "signals": ["cost"]}
        | {"environment_steps": 5, "number_of_episodes": 2}
    )
    stats.update([9, 1], [False, True], [False, False], cost=[9, 1])
    assert (stats.returns.tolist(), stats.lengths.tolist()) == ([3, 7, 5], [2, 1, 3])
    assert (stats.result()["total_cost"], stats.result()["environment_steps"]) == (4, 6)


def test_an_empty_average_is_nan():
    stats = ep.EpisodeStats(num_envs=2, autoreset="same_step")
    stats.update([5, 1], [False, False], [False, False])
    assert math.isnan(stats.result()["average_return"]) and math.isnan(stats.result()["max_return"])
    stats.update([5, 1], [True, False], [False, False])
    assert stats.result()["average_return"] == 10


def test_sums_are_float64():
    stats = ep.EpisodeStats()
    for reward, ends in ((1e8, False), (1, True), (-1e8, True)):
        stats.update(np.float32(reward), ends, False)
    assert stats.result()["average_return"] == 0.5


def test_evaluation_does_not_favour_short_episodes():
    stats, t = ep.EpisodeStats(num_envs=2, autoreset="same_step", episodes_per_env=1), 0
    while not stats.done:
        t += 1
        stats.update([1, 1], [True, t == 100], [False, False])
    assert stats.result()["average_episode_length"] == 50.5


def test_start_drops_running_episodes_and_reset_keeps_them():
    stats, no = ep.EpisodeStats(num_envs=2, autoreset="disabled"), [False, False]
    stats.update([1, 1], no, no)
    stats.start(envs=[0])
    stats.reset(environment_steps=1000)
    stats.update([4], [False], [False], envs=[1])
    stats.update([2, np.nan], no, no, envs=np.array([True, False]))
    stats.update([1, 1], no, [True, True])
    stats.start()
    stats.update([9, 9], [True, False], no)
    assert (stats.returns.tolist(), stats.lengths.tolist()) == ([3, 6, 9], [2, 3, 1])
    assert stats.result()["environment_steps"] == 1006


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"reward": np.array([1, np.inf])}, "reward holds inf"),
        ({"reward": np.ones(3)}, r"reward has shape \(3,\), not \(2,\)"),
        ({"reward": 1.0}, "reward has shape"),
        ({"reward": np.ones((2, 2))}, "reward has shape"),
        ({"reward": np.ones(3), "terminated": np.zeros(3, bool)}, r"one step \[2\]"),
        ({"truncated": None}, "truncated"),
        ({"terminated": np.ones(2, bool)}, "is a reset"),
        ({"cost": np.ones(2)}, "new field cost"),
    ],
)
def test_a_refused_update_changes_nothing(changes, cause):
    stats, no = ep.EpisodeStats(num_envs=2, autoreset="next_step"), np.zeros(2, bool)
    stats.update(np.ones(2), [True, False], no)
    with pytest.raises(ValueError, match=cause):
        stats.update(**{"reward": np.ones(2), "terminated": no, "truncated": no} | changes)
    stats.update(np.ones(2), [False, True], no)
    assert stats.returns.tolist() == [1, 2] and stats.result()["environment_steps"] == 3


@given(
    st.none() | st.integers(1, 30),
    st.lists(st.none() | st.floats(-9, 9) | st.lists(st.floats(-9, 9), max_size=50)),
)
def test_recent_matches_a_list(capacity, calls):
    recent, values = Recent(capacity), []
    for call in calls:
        if call is None:
            recent.clear()
            values = []
        else:
            (recent.extend if isinstance(call, list) else recent.add)(call)
            values = [*values, *np.atleast_1d(call)][-(capacity or 10**9) :]
        assert recent.values.tolist() == values and len(recent) == len(values)
        wanted = (values[-1], np.mean(values)) if values else (np.nan, np.nan)
        np.testing.assert_allclose((recent.last, recent.mean()), wanted)


def test_moments_merge_and_keep_their_digits():
    values = 1e9 + np.random.default_rng(0).normal(size=(60, 2, 3))
    a, b = RunningMeanVar((2, 3)), RunningMeanVar((2, 3))
    a.update(values[0])
    a.update(values[1:21].reshape(4, 5, 2, 3))
    b.update(values[21:])
    a.merge(b)
    a.merge(RunningMeanVar((2, 3)))
    for bad in (values[0] * np.nan, np.zeros(3)):
        with pytest.raises(ValueError, match="values"):
            a.update(bad)
    assert a.count == 60
    np.testing.assert_allclose(a.var, values.var(0), rtol=1e-6)
    np.testing.assert_allclose(a.normalize(values).mean(0), 0, atol=1e-6)


def test_a_counter_is_restorable():
    counter = pickle.loads(pickle.dumps(Counter(5)))
    with pytest.raises(ValueError, match="amount"):
        counter.add(0.5)
    assert counter.result() == 5


def test_recent_refuses_a_value_that_its_dtype_cannot_hold():
    recent = Recent(5, np.float32)
    recent.add(1.0)
    with pytest.raises(ValueError, match="outside the range of its float32"):
        recent.add(1e300)
    recent.add(2.0**100)
    assert recent.values.tolist() == [1.0, 2.0**100]
