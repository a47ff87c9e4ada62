"""Batched bandit environments, small reference policies, and a loop that measures regret."""

from episodic.bandits.base import BanditEnv
from episodic.bandits.context_free import Bernoulli, Gaussian, Piecewise
from episodic.bandits.contextual import Classification, DriftingLinear, Linear, PerArm, Wheel
from episodic.bandits.linear_policies import LinearThompson, LinUCB
from episodic.bandits.loop import Run, run
from episodic.bandits.policies import UCB1, EpsilonGreedy, Policy, Thompson

__all__ = [
    "UCB1",
    "BanditEnv",
    "Bernoulli",
    "Classification",
    "DriftingLinear",
    "EpsilonGreedy",
    "Gaussian",
    "LinUCB",
    "Linear",
    "LinearThompson",
    "PerArm",
    "Piecewise",
    "Policy",
    "Run",
    "Thompson",
    "Wheel",
    "run",
]
