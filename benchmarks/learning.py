"""python -m benchmarks.learning: Stable-Baselines3 agents, trained on its buffer and on ours."""

import multiprocessing

import torch
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from episodic.integrations.sb3 import ReplayBuffer

SEEDS = range(5)
BUFFERS = {"SB3's": None, "ours": ReplayBuffer}
DQN_SETTINGS = {
    "learning_rate": lambda remaining: 1e-3 * remaining,
    "learning_starts": 1000,
    "batch_size": 64,
    "train_freq": 256,
    "gradient_steps": 128,
    "target_update_interval": 10,
    "exploration_fraction": 0.16,
    "policy_kwargs": {"net_arch": [256, 256]},
}
SAC_SETTINGS = {"learning_rate": 1e-3, "policy_kwargs": {"net_arch": [64, 64]}}
TASKS = [(DQN, "CartPole-v1", 50_000, DQN_SETTINGS), (SAC, "Pendulum-v1", 8000, SAC_SETTINGS)]


def greedy_return(task, buffer, seed):
    algorithm, env, steps, settings = TASKS[task]
    torch.set_num_threads(1)
    model = algorithm("MlpPolicy", env, replay_buffer_class=BUFFERS[buffer], seed=seed, **settings)
    return evaluate_policy(model.learn(steps), make_vec_env(env, seed=1000 + seed), 20)[0]


if __name__ == "__main__":
    print("| agent | buffer | greedy return, by seed | mean |\n|---|---|---|---|")
    with multiprocessing.get_context("spawn").Pool() as pool:
        for task, (algorithm, env, steps, _) in enumerate(TASKS):
            for buffer in BUFFERS:
                returns = pool.starmap(greedy_return, [(task, buffer, seed) for seed in SEEDS], 1)
                listed = ", ".join(f"{value:.0f}" for value in returns)
                name = f"{algorithm.__name__} on {env}, {steps:,} steps"
                print(f"| {name} | {buffer} | {listed} | {sum(returns) / len(SEEDS):.0f} |")
