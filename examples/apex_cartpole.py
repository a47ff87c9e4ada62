"""Ape-X (Horgan et al., 2018) on CartPole, in PyTorch: several actor processes feed one learner.

Each actor explores at its own rate, and gives each step its own first priority. The learner takes
in two steps for each update, which also holds the actors to that rate. The curve goes to
apex_cartpole.png.
"""

import argparse
import copy
import multiprocessing

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import episodic as ep
from episodic.integrations.torch import to_torch

GAMMA = 0.99


def new_network():
    torch.set_num_threads(1)
    return nn.Sequential(
        nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    )


@torch.no_grad()
def values_of(network, obs):
    return network(torch.from_numpy(obs)).numpy()


def act(writer, shared, epsilon, seed):
    """One actor. It ends when the learner closes the inbox."""
    network, env, rng = new_network(), gym.make("CartPole-v1"), np.random.default_rng(seed)
    try:
        while True:
            network.load_state_dict(shared.state_dict())
            obs, _ = env.reset(seed=int(rng.integers(2**31)))
            writer.start(obs)
            values, terminated, truncated = values_of(network, obs), False, False
            while not (terminated or truncated):
                action = rng.integers(2) if rng.random() < epsilon else values.argmax()
                obs, reward, terminated, truncated, _ = env.step(action)
                value, values = values[action], values_of(network, obs)
                error = abs(reward + GAMMA * (not terminated) * values.max() - value)
                writer.add(action, obs, reward, terminated, truncated, td_error=error)
    except BrokenPipeError:
        pass


def learn(sampler, online, target, optimizer, progress):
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


def greedy_return(network, episodes=20):
    env, total = gym.make("CartPole-v1"), 0.0
    for seed in range(episodes):
        obs, _ = env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            obs, reward, terminated, truncated, _ = env.step(values_of(network, obs).argmax())
            total += reward
    return total / episodes


def main(options):
    torch.manual_seed(options.seed)
    online = new_network()
    target, shared = copy.deepcopy(online), copy.deepcopy(online).share_memory()
    optimizer = torch.optim.Adam(online.parameters(), fused=True)

    env = gym.make("CartPole-v1")
    spec = {"obs": env.observation_space, "action": env.action_space}
    spec["td_error"] = ep.Spec((), np.float32)
    buffer = ep.Buffer(options.steps * options.actors, options.actors, "disabled", spec)
    by = ep.Prioritized(initial="td_error")
    sampler = ep.Sampler(buffer, ep.Transitions(n_step=3, gamma=GAMMA), by, seed=options.seed)

    context = multiprocessing.get_context("spawn")
    with ep.Inbox(buffer, options.actors, context, block_steps=32) as inbox:
        for index, epsilon in enumerate(np.geomspace(0.4, 0.02, options.actors)):
            arguments = (inbox.writer(index), shared, epsilon, [options.seed, index])
            context.Process(target=act, args=arguments).start()
        inbox.receive(steps=1000)
        for step in range(1002, options.steps + 1, 2):
            inbox.receive(steps=2)
            learn(sampler, online, target, optimizer, step / options.steps)
            if step % 50 == 0:
                shared.load_state_dict(online.state_dict())
            if step % 250 == 0:
                target.load_state_dict(online.state_dict())
            if step % 5000 == 0:
                returns = buffer.episodes()["reward"].sum()
                print(f"step {step}: average return {returns[-20:].mean():.0f}")

    episodes = buffer.episodes()
    figure = Figure(layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "steps of all actors", "ylabel": "return"})
    axes.plot(episodes.lengths.cumsum(), episodes["reward"].sum(), ".")
    figure.savefig("apex_cartpole.png")
    print(f"greedy return: {greedy_return(online):.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--actors", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    main(parser.parse_args())
