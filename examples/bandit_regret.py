"""The regret of the reference policies, averaged over 100 independent runs made side by side."""

import argparse

import numpy as np
from matplotlib.figure import Figure

from episodic import bandits

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=5000)
steps, runs = parser.parse_args().steps, 100

figure = Figure(figsize=(11, 4), layout="constrained")
left, right = figure.subplots(
    1, 2, subplot_kw={"xlabel": "step", "ylabel": "cumulative expected regret"}
)


def draw(axes, env, policy):
    result, name = bandits.run(env, policy, steps), type(policy).__name__
    axes.plot(result.regret.mean(1), label=name)
    print(
        f"{env.name}, {name}: regret {result.regret[-1].mean():.1f}, {result.suboptimal:.1%} "
        "suboptimal"
    )


means = np.array([0.9, 0.6, 0.5, 0.3])
for policy in (bandits.EpsilonGreedy, bandits.UCB1, bandits.Thompson):
    draw(left, bandits.Bernoulli(means, runs, seed=0), policy(4, runs, seed=1))
gaps = means[0] - means[1:]
bound = 8 * np.log(np.arange(1, steps + 1)) * (1 / gaps).sum() + (1 + np.pi**2 / 3) * gaps.sum()
left.plot(bound, "k:", label="UCB1's bound (Auer et al., 2002)")
left.legend(title="Bernoulli")

draw(right, bandits.Linear(5, 8, runs, seed=0), bandits.EpsilonGreedy(5, runs, seed=1))
for policy in (bandits.LinUCB, bandits.LinearThompson):
    draw(right, bandits.Linear(5, 8, runs, seed=0), policy(5, 8, runs, seed=1, alpha=0.3))
right.set_yscale("log")
right.legend(title="Linear")
figure.savefig("bandit_regret.png")
