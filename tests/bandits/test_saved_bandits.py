import copy
import pickle

import numpy as np
import pytest
from support import assert_same

import episodic as ep
from episodic import bandits

PAIRS = {
    "bernoulli": lambda: (bandits.Bernoulli([0.2, 0.9], 3), bandits.Thompson(2, 3)),
    "gaussian": lambda: (
        bandits.Gaussian(np.eye(3), 0.5, 3),
        bandits.EpsilonGreedy(3, 3, epsilon=0.4),
    ),
    "piecewise": lambda: (
        bandits.Piecewise([[0, 1], [2, 0]], [2, 5], 0.3, 3),
        bandits.UCB1(2, 3, shared=True),
    ),
    "linear": lambda: (bandits.Linear(3, 4, 3), bandits.LinUCB(3, 4, 3, alpha=0.2, ridge=7)),
    "drifting": lambda: (
        bandits.DriftingLinear(3, 4, 3, drift=0.3),
        bandits.LinearThompson(3, 4, 3, shared=True),
    ),
    "wheel": lambda: (bandits.Wheel(0.2, 3, safe=3, low=2, high=9), bandits.LinUCB(5, 2, 3)),
    "classification": lambda: (
        bandits.Classification(np.eye(4), [0, 1, 2, 0], 3),
        bandits.LinearThompson(3, 4, 3),
    ),
    "ragged": lambda: (bandits.PerArm(5, 4, 3), bandits.LinUCB(5, 4, 3, per_arm=True)),
    "padded": lambda: (
        bandits.PerArm(5, 4, 3, min_arms=2, padded=True),
        bandits.LinearThompson(5, 4, 3, per_arm=True),
    ),
}


@pytest.mark.parametrize("make", PAIRS.values(), ids=PAIRS)
@pytest.mark.parametrize("steps", [0, 4])
def test_a_saved_bandit_and_policy_continue_exactly(tmp_path, make, steps):
    env, policy = make()
    if steps:
        policy.rng = env.rng
        bandits.run(env, policy, steps)
    ep.save(tmp_path / "run.h5", (env, policy))
    copies = [ep.load(tmp_path / "run.h5"), copy.deepcopy((env, policy))]
    buffers = []
    pickled = pickle.dumps((env, policy), 5, buffer_callback=buffers.append)
    copies.append(pickle.loads(pickled, buffers=[bytes(each.raw()) for each in buffers]))  # as Ray
    for _ in range(2):
        expected = bandits.run(env, policy, 9).log
        env.reset()
        for pair in copies:
            assert_same(bandits.run(*pair, 9).log, expected)
            pair[0].reset()


def test_every_built_in_class_is_in_these_tests():
    tested = {type(each).__name__ for make in PAIRS.values() for each in make()}
    assert tested == set(bandits.__all__) - {"BanditEnv", "Policy", "Run", "run"}


class Linear(bandits.Linear):
    def __init__(self, bonus):
        super().__init__(2, 2, seed=0)
        self.bonus = bonus

    def _apply_action(self, action):
        return super()._apply_action(action) + self.bonus


def test_a_subclass_is_refused_by_save_and_taken_by_pickle(tmp_path):
    env = Linear(100)
    with pytest.raises(TypeError, match="env is a Linear.*cannot be saved"):
        ep.save(tmp_path / "run.h5", {"env": env})
    assert not list(tmp_path.iterdir())
    twins = pickle.loads(pickle.dumps(env)), copy.deepcopy(env)
    reward = env.step([0])[1]
    assert all(twin.step([0])[1] == reward > 90 for twin in twins)
