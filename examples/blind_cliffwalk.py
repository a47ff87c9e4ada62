"""Blind Cliffwalk (Schaul et al., 2016): prioritized replay learns from one success among many
failures in far fewer updates than uniform replay. It needs NumPy, and matplotlib for the plot.

A chain has n states. In each, one action moves on and the other ends the episode. Only the move
out of the last state pays. The memory holds the episodes of all 2 ** n action sequences.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure

import episodic as ep

parser = argparse.ArgumentParser()
parser.add_argument("--states", type=int, default=11)
parser.add_argument("--seeds", type=int, default=5)
options = parser.parse_args()


def all_episodes(n):
    for sequence in range(2**n):
        actions = (sequence >> np.arange(n)) & 1
        wrong = np.flatnonzero(actions != np.arange(n) % 2)
        length = wrong[0] + 1 if len(wrong) else n
        reward = np.zeros(length)
        reward[-1] = not len(wrong)
        yield {
            "obs": np.arange(length),
            "action": actions[:length],
            "reward": reward,
            "terminated": True,
        }


def updates_to_learn(data, n, prioritized, seed):
    """Tabular Q-learning, one transition at a time, until the squared error is below 1e-3."""
    gamma = 1 - 1 / n
    truth = np.zeros((n, 2))
    truth[np.arange(n), np.arange(n) % 2] = gamma ** np.arange(n)[::-1]
    q = np.random.default_rng(seed).normal(0, 0.1, (n, 2))
    by = ep.Prioritized(alpha=1, epsilon=1e-4) if prioritized else "uniform"
    sampler = ep.Sampler(data, ep.Transitions(gamma=gamma), by, seed=seed)
    updates = 0
    while np.mean((q - truth) ** 2) >= 1e-3:
        batch = sampler.sample(1)
        place = batch["obs"], batch["action"]
        error = batch["reward"] + batch["discount"] * q[batch["next_obs"]].max() - q[place]
        q[place] += 0.25 * error
        if prioritized:
            sampler.update(batch["id"], abs(error))
        updates += 1
    return updates


sizes, medians = [], {"uniform": [], "prioritized": []}
for n in range(2, options.states + 1):
    data = ep.Episodes.from_list(all_episodes(n))
    sizes.append(data.num_steps)
    for name, values in medians.items():
        values.append(
            np.median(
                [
                    updates_to_learn(data, n, name == "prioritized", seed)
                    for seed in range(options.seeds)
                ]
            )
        )
    print(
        f"{n} states:", ", ".join(f"{name} {values[-1]:,.0f}" for name, values in medians.items())
    )
print(f"ratio of updates: {medians['uniform'][-1] / medians['prioritized'][-1]:.1f}")

figure = Figure(layout="constrained")
axes = figure.subplots(
    subplot_kw={"xlabel": "transitions in memory", "ylabel": "updates needed (median)"}
)
for name, values in medians.items():
    axes.loglog(sizes, values, "o-", label=name)
axes.legend()
figure.savefig("blind_cliffwalk.png")
