import numpy as np
from mabwiser.mab import MAB, LearningPolicy

from episodic import bandits


def test_linucb_scores_agree_with_mabwiser():
    env = bandits.Linear(4, 6, num_envs=10, seed=0)
    policy = bandits.LinUCB(4, 6, num_envs=10, shared=True, alpha=1.25, ridge=2.0)
    log = bandits.run(env, policy, 30).log
    theirs = MAB(list(range(4)), LearningPolicy.LinUCB(alpha=1.25, l2_lambda=2.0))
    theirs.fit(
        log["action"].values, *(log[name].values.astype(float) for name in ("reward", "obs"))
    )
    scores = [list(row.values()) for row in theirs.predict_expectations(env.obs.astype(float))]
    np.testing.assert_allclose(policy.scores(env.obs), scores, rtol=1e-9)
