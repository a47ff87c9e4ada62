"""The values that each block of docs/recipes-frameworks.md gives, and LeRobot's recipe."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from pages import run_section
from support import sample_file

import episodic as ep


def recipe(heading):
    torch.manual_seed(0)
    return run_section("docs/recipes-frameworks.md", heading)


def plain_advantages(rollout, value, next_value):
    """From the value of every `obs` and of every `next_obs`."""
    reward, terminated, truncated, mask = (
        np.asarray(rollout[key]) for key in ("reward", "terminated", "truncated", "mask")
    )
    value, next_value = (each[..., 0].detach().numpy() for each in (value, next_value))
    advantages, later = np.zeros(mask.shape), 0
    for t in reversed(range(len(mask))):
        error = reward[t] + 0.99 * next_value[t] * ~terminated[t] - value[t]
        later = mask[t] * (error + 0.99 * 0.95 * later * ~(terminated[t] | truncated[t]))
        advantages[t] = later
    assert terminated.any() and truncated.any()
    return pytest.approx(advantages, abs=1e-4)


def test_ppo_starts_from_a_ratio_of_one_and_true_advantages():
    made = recipe("PPO")
    rollout = made["rollout"]
    values = (made["critic"](torch.from_numpy(rollout[key])) for key in ("obs", "next_obs"))
    assert rollout["advantage"] == plain_advantages(rollout, *values)
    assert_allclose(made["ratio"].detach(), 1, atol=1e-5)
    assert made["actor"].weight.grad.any() and made["critic"].weight.grad.any()


def test_recurrent_ppo_unrolls_the_states_that_it_acted_with():
    made = recipe("Recurrent PPO")
    rollout, states, critic = made["rollout"], made["states"], made["critic"]
    goes_on = (rollout["mask"] & ~rollout["is_first"])[1:]
    assert_allclose(rollout["state"][1:][goes_on], states[:-1][goes_on], atol=1e-5)
    assert rollout["state"][0].any() and not rollout["state"][rollout["is_first"]].any()
    assert_allclose(made["ratio"].detach(), 1, atol=1e-5)
    following = torch.stack(list(map(made["cell"], rollout["next_obs"], states)))
    assert rollout["advantage"] == plain_advantages(rollout, critic(states), critic(following))


def test_the_simulators_time_limits_are_not_failures():
    made = recipe("Isaac Lab")
    rollout = made["rollout"]
    obs, next_obs = rollout["obs"]["policy"], rollout["next_obs"]["policy"]
    assert_array_equal(rollout["truncated"], obs[..., 1] == 9)
    assert_array_equal(rollout["mask"], obs[..., 1] < 9)
    values = map(made["critic"], (obs, next_obs))
    assert made["advantage"] == plain_advantages(rollout, *values)


def test_rainbow_samples_the_stacks_that_the_game_shows_when_replayed():
    made = recipe("Rainbow on Atari")
    game, shown, rewards, ended = made["env"].env, [], [], []  # the game without its recorder
    assert isinstance(game, gym.wrappers.FrameStackObservation)
    obs, _ = game.reset(seed=0)
    for action in made["env"].buffer.episodes(partial=True)["action"].values:
        next_obs, reward, terminated, _, _ = game.step(action)
        shown.append((obs, next_obs))
        rewards.append(reward)
        ended.append(terminated)
        obs = game.reset()[0] if terminated else next_obs
    batch = made["sampler"].get(np.arange(600))
    for first in range(600):
        last = next(t for t in range(first, 600) if ended[t] or t in (first + 2, 599))
        assert np.array_equal(batch["obs"][first], shown[first][0])
        assert np.array_equal(batch["next_obs"][first], shown[last][1])
        total = sum(0.99**k * reward for k, reward in enumerate(rewards[first : last + 1]))
        assert batch["reward"][first] == pytest.approx(total)
    assert any(ended) and any(rewards)


def test_decision_transformer_embeds_the_real_hopper_files_returns_to_go(monkeypatch):
    monkeypatch.chdir(sample_file("d4rl/hopper_medium-v2.hdf5").parent)
    made = recipe("Decision Transformer")
    batch, data = made["batch"], made["data"]
    assert made["tokens"].shape == (64, 60, 128) and made["attend"].shape == (64, 60)
    for row, (number, t) in enumerate(zip(*data.locate(batch["id"]))):
        steps, rewards = range(max(t - 19, 0), t + 1), data["reward"][int(number)]
        assert batch["timestep"][row, -len(steps) :].tolist() == list(steps)
        to_go = [rewards[step:].sum() for step in steps]
        assert_allclose(batch["rtg"][row][batch["mask"][row]], to_go, rtol=1e-5)


def test_each_pettingzoo_agent_has_its_own_steps():
    made = recipe("PettingZoo")
    env = made["generated_agents_parallel_v0"].parallel_env()
    obs, seen = env.reset(seed=0)[0], {}
    for _ in range(100):  # this environment ignores its actions
        agents = list(env.agents)
        next_obs, reward, terminated, _, _ = env.step(dict.fromkeys(agents, 0))
        for agent in agents:
            step = (obs[agent], next_obs[agent], reward[agent], terminated[agent])
            seen.setdefault(agent, []).append(step)
        obs = next_obs
    assert seen.keys() == made["buffers"].keys() and len(seen) > len(agents) > 5
    for agent, steps in seen.items():
        sampler = ep.Sampler(made["buffers"][agent], ep.Transitions())
        stored = sampler.get(sampler.ids())
        for name, expected in zip(("obs", "next_obs", "reward", "terminated"), zip(*steps)):
            assert_array_equal(stored[name], expected)


def test_lerobots_keys_come_through_dataloader_workers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    batch = run_section("docs/lerobot.md", "A batch for Diffusion Policy or ACT")["batch"]
    top = batch["observation.images.top"]
    assert top.shape[1:] == (2, 3, 32, 48) and top.dtype == torch.float32
    assert batch["task"][0] == "pick up the pear"
