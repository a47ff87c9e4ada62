"""The contenders of PPO's loop. Each gives minibatches of the same six NumPy arrays."""

import itertools

import numpy as np

import episodic as ep
from benchmarks import peers, streams
from benchmarks.streams import GAMMA, Loop

LENGTH, MINIBATCHES, LAMBDA = 128, 4, 0.95


def inputs(num_envs):
    """An endless run of steps, and the numbers `[num_envs]` that stand for a network's outputs."""
    cycle = streams.steps(Loop(0, num_envs))
    return itertools.cycle(cycle), np.random.default_rng(0).random(num_envs, np.float32)


def episodic(num_envs):
    (upcoming, value), rng = inputs(num_envs), np.random.default_rng(0)
    buffer = ep.Buffer(LENGTH * num_envs, num_envs, "same_step")
    buffer.start(next(upcoming)["next_obs"])
    never, next_value = np.zeros(num_envs, bool), np.tile(value, (LENGTH, 1))
    trained_on = ["obs", "action", "value", "log_prob"]

    def turn():
        for step in itertools.islice(upcoming, LENGTH):
            obs = step["next_obs"]
            outcome = obs, step["reward"], step["done"], never, {"final_obs": obs}
            buffer.add(step["action"], *outcome, value=value, log_prob=value)
        rollout = buffer.rollout(LENGTH, fields=[*trained_on, "reward", "terminated", "truncated"])
        advantage = ep.gae(rollout, rollout["value"], next_value, gamma=GAMMA, lam=LAMBDA)
        data = {key: rollout[key] for key in (*trained_on, "mask")}
        data |= {"advantage": advantage, "return": advantage + rollout["value"]}
        return list(ep.minibatches(data, MINIBATCHES, rng=rng))

    return turn


def sb3(num_envs):
    import torch
    from gymnasium.spaces import Box
    from stable_baselines3.common.buffers import RolloutBuffer

    upcoming, value = inputs(num_envs)
    buffer = RolloutBuffer(
        LENGTH, Box(-9, 9, (17,)), Box(-1, 1, (6,)), "cpu", LAMBDA, GAMMA, num_envs
    )
    peers.giving_arrays(buffer)
    value = torch.from_numpy(value)  # it accepts only tensors here

    def turn():
        buffer.reset()
        for step in itertools.islice(upcoming, LENGTH):
            buffer.add(step["obs"], step["action"], step["reward"], step["done"], value, value)
        buffer.compute_returns_and_advantage(value, step["done"])
        return list(buffer.get(LENGTH * num_envs // MINIBATCHES))

    return turn


def plain(num_envs, advantages, gather):
    """Arrays `[T, N, ...]`, as CleanRL has them."""
    (upcoming, value), rng = inputs(num_envs), np.random.default_rng(0)
    obs, action = (np.zeros((LENGTH, num_envs, size), np.float32) for size in (17, 6))
    reward, done, values, log_prob = np.zeros((4, LENGTH, num_envs), np.float32)

    def turn():
        for t, step in zip(range(LENGTH), upcoming):
            obs[t], action[t], reward[t] = step["obs"], step["action"], step["reward"]
            done[t], values[t], log_prob[t] = step["done"], value, value
        advantage = advantages(reward, done, values, value)
        data = {"obs": obs, "action": action, "value": values, "log_prob": log_prob}
        data = streams.flat(data | {"advantage": advantage, "return": advantage + values})
        return [
            {key: gather(column, rows) for key, column in data.items()}
            for rows in rng.permutation(LENGTH * num_envs).reshape(MINIBATCHES, -1)
        ]

    return turn


def pasted(num_envs):
    def advantages(reward, done, values, next_value):
        advantage, following = np.zeros_like(reward), 0
        for t in reversed(range(LENGTH)):
            goes_on = 1 - done[t]
            delta = reward[t] + GAMMA * next_value * goes_on - values[t]
            advantage[t] = following = delta + GAMMA * LAMBDA * goes_on * following
            next_value = values[t]
        return advantage

    return plain(num_envs, advantages, lambda column, rows: column[rows])


def floor(num_envs):
    def advantages(reward, done, values, next_value):
        discount = GAMMA * (1 - done)
        advantage = reward + discount * np.vstack([values[1:], next_value]) - values
        discount *= LAMBDA
        for t in reversed(range(LENGTH - 1)):
            advantage[t] += discount[t] * advantage[t + 1]
        return advantage

    return plain(num_envs, advantages, lambda column, rows: column.take(rows, 0))
