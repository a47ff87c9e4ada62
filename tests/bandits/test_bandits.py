import numpy as np
import pytest
from support import assert_same

import episodic as ep
from episodic import bandits

FEATURES = np.eye(4, dtype=np.float32)
ENVS = {
    "bernoulli": lambda **k: bandits.Bernoulli([0.2, 0.5, 0.9], **k),
    "gaussian": lambda **k: bandits.Gaussian([0, 1, -1], **k),
    "piecewise": lambda **k: bandits.Piecewise([[0, 1], [2, 0]], [2, 3], **k),
    "linear": lambda **k: bandits.Linear(3, 4, **k),
    "drifting": lambda **k: bandits.DriftingLinear(3, 4, drift=0.3, **k),
    "wheel": lambda **k: bandits.Wheel(**k),
    "classification": lambda **k: bandits.Classification(FEATURES, [0, 1, 2, 0], **k),
    "per_arm": lambda **k: bandits.PerArm(5, 4, min_arms=2, padded=True, **k),
}


@pytest.mark.parametrize("make", ENVS.values(), ids=ENVS)
def test_a_step_pays_for_the_context_before_it(make):
    env = make(num_envs=4000, seed=0)
    buffer = ep.Buffer.for_env(env, 40_000)
    buffer.start(env.obs)
    for _ in range(6):
        means, action = env.expected_rewards(), np.arange(4000) % 2
        obs, reward, terminated, truncated, info = result = env.step(action)
        buffer.add(action, *result)
        chosen = means[np.arange(4000), action]
        assert abs(np.mean(reward - chosen)) < 0.07 and np.std(reward - chosen) < 1.1
        np.testing.assert_array_equal(info["regret"], means.max(1) - chosen)
        assert terminated.all() and not truncated.any() and obs is env.obs
    assert buffer.num_episodes == 24_000 and not buffer.episodes().final_obs_known.any()


@pytest.mark.parametrize("make", ENVS.values(), ids=ENVS)
@pytest.mark.parametrize(
    "action", [[0, -1], [0, 99], [0], [[0], [0]], [0.0, 1.0], [True, False], 0]
)
def test_a_refused_action_changes_nothing(make, action):
    env, twin = make(num_envs=2, seed=0), make(num_envs=2, seed=0)
    with pytest.raises(ValueError, match="action"):
        env.step(action)
    assert_same(env.step([0, 1]), twin.step([0, 1]))
    assert_same(env.reset(seed=5), twin.reset(seed=5))


@pytest.mark.parametrize("make", ENVS.values(), ids=ENVS)
def test_the_shortcut_for_one_environment_pays_the_same(make):
    env, twin = make(seed=0), make(seed=0)
    twin.__class__ = type("WithoutTheShortcut", (type(twin),), {"__module__": __name__})
    for step in range(20):
        assert_same(env.step([step % 2]), twin.step([step % 2]))


class Custom(bandits.BanditEnv):
    scale = 1.0

    def _observe(self):
        return {"x": self.rng.random((self.num_envs, 2)), "pair": (np.arange(self.num_envs),)}

    def _apply_action(self, action):
        return self.obs["x"] * action[:, None] * self.scale + self.rng.random()


def test_a_subclass_may_have_nests_and_vector_rewards():
    env, twin = (
        Custom(2, 3, seed=0, name="mine", reward_spec=ep.Spec((2,), np.float64)) for _ in range(2)
    )
    assert env.name == "mine" and env.observation_spec["x"] == ((2,), np.float64)
    env.scale = np.nan
    with pytest.raises(ValueError, match="reward holds nan"):
        env.step([1, 1, 1])
    env.scale = 1.0
    assert_same(env.step([1, 0, 1]), twin.step([1, 0, 1]))
    buffer = ep.Buffer.for_env(env, 9)
    buffer.start(env.obs)
    buffer.add([1, 0, 1], *env.step([1, 0, 1]))
    assert buffer.episodes().returns().shape == (3, 2)


def test_each_pull_is_an_episode():
    env = bandits.Bernoulli([1.0])
    stats = ep.EpisodeStats.for_env(env)
    for _ in range(4):
        stats.update(*env.step([0])[1:4])
    assert list(stats.result().values())[:4] == [1, 1, 4, 4]


def test_tied_best_arms_are_not_suboptimal():
    result = bandits.run(bandits.Bernoulli([0.5, 0.5, 0.1], 50, seed=0), bandits.UCB1(3, 50), 3)
    assert result.suboptimal == pytest.approx(1 / 3)
    np.testing.assert_allclose(result.regret[:, 0], [0, 0, 0.4])
    assert len(result.log) == 150 and result.log["action"].values[::50].tolist() == [0, 1, 2]


def test_the_environments_are_what_they_say():
    piecewise = ENVS["piecewise"]()
    assert [piecewise.step([0])[4]["regret"][0] for _ in range(7)] == [1, 1, 0, 0, 0, 1, 1]

    wheel = bandits.Wheel(0.5, 20_000, seed=0)
    best, (x, y) = wheel.expected_rewards().argmax(1), wheel.obs.T
    assert np.mean(best == 0) == pytest.approx(0.25, abs=0.02)
    assert (best == np.where(np.hypot(x, y) > 0.5, 1 + 2 * (x < 0) + (y < 0), 0)).all()

    drifting = bandits.DriftingLinear(30, 40, seed=0, drift=0.2)
    first = drifting.weights
    for _ in range(300):
        drifting.step([0])
    assert abs(np.mean(first * drifting.weights)) < 0.003
    assert np.linalg.norm(drifting.weights) == pytest.approx(np.linalg.norm(first), rel=0.1)
    np.testing.assert_allclose(drifting.expected_rewards(), drifting.obs @ drifting.weights.T)


def test_contexts_may_offer_different_numbers_of_arms():
    env = bandits.PerArm(6, 3, num_envs=200, seed=0)
    assert set(env.obs.lengths) == set(range(1, 7))
    with pytest.raises(ValueError, match="is not an arm of environment"):
        env.step(np.minimum(env.obs.lengths, 5))
    with pytest.raises(ValueError, match="padded=True"):
        ep.Buffer.for_env(env, 1000)
    result = bandits.run(env, bandits.LinUCB(6, 3, 200, shared=True, per_arm=True), 20)
    assert np.diff(result.regret.mean(1))[-1] < 0.01 * result.regret[0].mean()
    assert result.log["obs/features"].values.shape == (4000, 6, 3)


def test_ucb1_keeps_its_bound_and_thompson_beats_it():
    means, steps = np.array([0.9, 0.6, 0.5, 0.3]), 2000
    regret = {
        policy: bandits.run(
            bandits.Bernoulli(means, 50, seed=0), policy(4, 50, seed=1), steps
        ).regret.mean(1)
        for policy in (bandits.UCB1, bandits.Thompson, bandits.EpsilonGreedy)
    }
    gaps = 0.9 - means[1:]
    bound = 8 * np.log(np.arange(1, steps + 1)) * (1 / gaps).sum() + (1 + np.pi**2 / 3) * gaps.sum()
    assert (regret[bandits.UCB1] < bound).all()  # Auer et al. (2002), theorem 1
    assert regret[bandits.Thompson][-1] < regret[bandits.UCB1][-1] / 2
    late = regret[bandits.EpsilonGreedy][-1] - regret[bandits.EpsilonGreedy][999]
    assert late == pytest.approx(1000 * 0.1 * gaps.sum() / 4, rel=0.15)


@pytest.mark.parametrize("policy", [bandits.LinUCB, bandits.LinearThompson])
@pytest.mark.parametrize("shared", [False, True])
def test_linear_policies_learn(policy, shared):
    env = bandits.Linear(4, 3, 20, seed=0)
    regret = bandits.run(env, policy(4, 3, 20, 1, shared, alpha=0.3), 200).regret.mean(1)
    assert regret[-1] - regret[-51] < 0.05 * 50 * regret[0]


def test_policies_refuse_bad_input():
    with pytest.raises(ValueError, match="num_envs=1, but Bernoulli has 3"):
        bandits.run(bandits.Bernoulli([0.5], 3), bandits.UCB1(1), 1)
    policy = bandits.Thompson(2)
    for action, reward in (([2], [1]), ([0], [2]), ([0], [np.nan]), ([0], [1, 1])):
        with pytest.raises(ValueError, match="action|reward"):
            policy.update(None, action, reward)
    assert not policy.pulls.any()
