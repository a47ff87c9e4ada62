"""Playing a policy on a bandit."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from episodic.bandits.base import BanditEnv
from episodic.bandits.contextual import padded_arms
from episodic.primitives import nest
from episodic.primitives.arrays import Array
from episodic.primitives.checks import whole_number
from episodic.primitives.cut import cut_rollout
from episodic.primitives.ragged import Ragged
from episodic.sources.episodes import Episodes


class Run(NamedTuple):
    regret: Array  # [steps, E], expected and cumulative; NaN if the bandit does not know its means
    suboptimal: float  # the share of pulls with any regret, so an arm tied for best does not count
    log: Episodes  # one episode for each pull, step by step, with Ragged contexts padded


def run(env: BanditEnv, policy: Any, steps: int) -> Run:
    """Play on from the current contexts, by `policy.act(obs)` and `update(obs, action, reward)`."""
    steps = whole_number("steps", steps)
    for size in ("num_envs", "num_arms"):
        if getattr(policy, size, getattr(env, size)) != getattr(env, size):
            raise ValueError(
                f"the policy has {size}={getattr(policy, size)}, but {env.name} has "
                f"{getattr(env, size)}"
            )

    def dense(leaf: Any) -> Any:
        return padded_arms(leaf, env.num_arms) if isinstance(leaf, Ragged) else leaf

    def copied(leaf: Any) -> Any:  # the environment may reuse its arrays
        return Ragged(leaf.values.copy(), leaf.offsets) if isinstance(leaf, Ragged) else leaf.copy()

    logged: dict[nest.Path, Array] = {}
    for step in range(steps):
        obs = nest.map_leaves(copied, env.obs)
        action = policy.act(obs)
        _, reward, terminated, _, info = env.step(action)
        policy.update(obs, action, reward)
        row = {
            "obs": nest.map_leaves(dense, obs),
            "action": np.asarray(action),
            "reward": reward,
            "terminated": terminated,
        }
        row["regret"] = info["regret"] if "regret" in info else np.full(env.num_envs, np.nan)
        for path, values in nest.flatten(row).items():
            if step == 0:
                logged[path] = np.empty((steps, *values.shape), values.dtype)
            logged[path][step] = values

    regret, pulls = logged["regret",], steps * env.num_envs
    suboptimal = float("nan") if np.isnan(regret).any() else float(np.mean(regret > 0))
    columns = {path: column.reshape(pulls, *column.shape[2:]) for path, column in logged.items()}
    # The log goes step by step, so it is cut as the rollout of one environment that made all pulls.
    offsets = cut_rollout(columns["terminated",][:, None]).offsets[:-1]  # no run is unfinished
    return Run(regret.cumsum(0, np.float64), suboptimal, Episodes(columns, offsets))
