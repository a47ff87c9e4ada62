"""PPO on CartPole, in PyTorch. It learns in under a minute on one core.

The buffer leaves out Gymnasium's reset rows, and `gae` bootstraps through the time limit, so
neither appears below. At the end it writes its curve to ppo_cartpole.png.
"""

import argparse

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.distributions import Categorical

import episodic as ep
from episodic.integrations.gymnasium import record
from episodic.integrations.torch import to_torch

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=300_000)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

NUM_ENVS, LENGTH = 16, 64  # a rollout has LENGTH steps of each environment
EPOCHS, MINIBATCHES = 8, 4
LEARNING_RATE, GAMMA, LAMBDA, CLIP = 1e-3, 0.98, 0.9, 0.2


def network(outputs):
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


torch.manual_seed(options.seed)
torch.set_num_threads(1)
rng = np.random.default_rng(options.seed)
actor, critic = network(2), network(1)
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], fused=True)
envs = gym.make_vec("CartPole-v1", NUM_ENVS)
buffer = ep.Buffer.for_env(envs, NUM_ENVS * LENGTH)
stats = ep.EpisodeStats.for_env(envs, window=None)
envs = record(envs, buffer, stats)


@torch.no_grad()
def collect():
    """Act for LENGTH steps, and return them with their advantages."""
    for _ in range(LENGTH):
        policy = Categorical(logits=actor(to_torch(buffer.current_obs())))
        action = policy.sample()
        envs.step(action.numpy(), log_prob=policy.log_prob(action))
    rollout = to_torch(buffer.rollout(LENGTH))
    value = critic(rollout["obs"])[..., 0]
    next_value = critic(rollout["next_obs"][rollout["bootstrap"]])
    advantage = ep.gae(rollout, value, next_value, GAMMA, LAMBDA)
    return rollout | {"advantage": advantage, "return": advantage + value.numpy()}


def learn(batch):
    policy = Categorical(logits=actor(batch["obs"]))
    ratio = (policy.log_prob(batch["action"]) - batch["log_prob"]).exp()
    advantage = (batch["advantage"] - batch["advantage"].mean()) / (batch["advantage"].std() + 1e-8)
    gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()
    value_loss = nn.functional.mse_loss(critic(batch["obs"])[:, 0], batch["return"])
    optimizer.zero_grad()
    (0.5 * value_loss - gain).backward()
    optimizer.step()


envs.reset(seed=options.seed)
rounds = -(-options.steps // (NUM_ENVS * LENGTH))
for done in range(rounds):
    optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - done / rounds)
    rollout = collect()
    for _ in range(EPOCHS):
        for batch in ep.minibatches(rollout, MINIBATCHES, rng):
            learn(to_torch(batch))
    if (done + 1) % 20 == 0 or done + 1 == rounds:
        steps, returns = stats.result()["environment_steps"], stats.returns
        print(f"step {steps}: average return {returns[-50:].mean():.0f}")

figure = Figure(layout="constrained")
axes = figure.subplots(subplot_kw={"xlabel": "steps of finished episodes", "ylabel": "return"})
axes.plot(stats.lengths.cumsum(), stats.returns, ".", markersize=3)
figure.savefig("ppo_cartpole.png")
