"""Double DQN on CartPole with prioritized 3-step replay, in PyTorch.

It saves a checkpoint as it goes; --resume carries on from it. At the end it writes its experience
to cartpole.hdf5 in D4RL's format, for offline_jax.py, and its curve to dqn_cartpole.png.
"""

import argparse
import copy

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import episodic as ep
from episodic.integrations.gymnasium import record
from episodic.integrations.torch import to_torch

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=100_000)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--checkpoint", default="dqn_cartpole.h5")
parser.add_argument("--resume", action="store_true")
options = parser.parse_args()

torch.manual_seed(options.seed)
torch.set_num_threads(1)
online = nn.Sequential(
    nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
)
target = copy.deepcopy(online)
optimizer = torch.optim.Adam(online.parameters(), fused=True)
env = gym.make("CartPole-v1")

if options.resume:
    saved = ep.load(options.checkpoint)
    sampler, stats, rng = saved["sampler"], saved["stats"], saved["rng"]
    online.load_state_dict(to_torch(saved["online"]))
    target.load_state_dict(to_torch(saved["target"]))
    optimizer.state.update(zip(online.parameters(), to_torch(saved["adam"])))
else:
    view = ep.Transitions(n_step=3, gamma=0.99)
    sampler = ep.Sampler(ep.Buffer.for_env(env, 100_000), view, ep.Prioritized(), seed=options.seed)
    stats, rng = ep.EpisodeStats(window=None), np.random.default_rng(options.seed)
env = record(env, sampler.source, stats)


def act(obs):
    with torch.no_grad():
        return int(online(torch.from_numpy(obs)).argmax())


def learn(progress):
    batch = to_torch(sampler.sample(128, beta=0.4 + 0.6 * progress))
    with torch.no_grad():
        best = online(batch["next_obs"]).argmax(1, keepdim=True)
        goal = batch["reward"] + batch["discount"] * target(batch["next_obs"]).gather(1, best)[:, 0]
    value = online(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
    loss = (batch["weight"] * nn.functional.smooth_l1_loss(value, goal, reduction="none")).mean()
    optimizer.param_groups[0]["lr"] = 1e-3 * (1 - progress)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    sampler.update(batch["id"], (goal - value).abs())


def save_checkpoint():
    networks = {
        "online": online.state_dict(),
        "target": target.state_dict(),
        "adam": tuple(optimizer.state.values()),
    }
    ep.save(options.checkpoint, {"sampler": sampler, "stats": stats, "rng": rng, **networks})


first = stats.result()["environment_steps"] + 1
print(f"starting at step {first}")
obs, _ = env.reset(seed=int(rng.integers(2**31)))
for step in range(first, options.steps + 1):
    explore = rng.random() < max(0.02, 1 - step / 8000)
    obs, _, terminated, truncated, _ = env.step(int(rng.integers(2)) if explore else act(obs))
    if terminated or truncated:
        obs, _ = env.reset()
    if step > 1000 and step % 2 == 0:
        learn(step / options.steps)
    if step % 250 == 0:
        target.load_state_dict(online.state_dict())
    if step % 5000 == 0 or step == options.steps:
        save_checkpoint()
        print(f"step {step}: average return {stats.returns[-10:].mean():.0f}")

judge = record(gym.make("CartPole-v1"), stats=ep.EpisodeStats(episodes_per_env=20))
while not judge.stats.done:
    obs, _ = judge.reset(seed=len(judge.stats.returns))
    ended = False
    while not ended:
        obs, _, terminated, truncated, _ = judge.step(act(obs))
        ended = terminated or truncated
print(f"greedy return: {judge.stats.result()['average_return']:.0f}")

ep.save("cartpole.hdf5", sampler.source.episodes(), format="d4rl")
figure = Figure(layout="constrained")
axes = figure.subplots(subplot_kw={"xlabel": "environment steps", "ylabel": "return"})
axes.plot(stats.lengths.cumsum(), stats.returns, ".")
figure.savefig("dqn_cartpole.png")
