"""Environments that bend Gymnasium's rules: ALE's vector environment, Isaac Lab and PettingZoo."""

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch
from pettingzoo.test.example_envs import generated_agents_parallel_v0
from tensordict import TensorDict

import episodic as ep
from episodic.integrations.gymnasium import record


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("option", ["life_loss_info", "episodic_life"])
def test_every_step_of_ale_is_stored_when_lives_are_lost(option, mode):
    game = ale_py.AtariVectorEnv("breakout", 1, autoreset_mode=mode, **{option: True})
    listed = option == "life_loss_info" and mode == "SameStep"
    envs = record(gym.wrappers.vector.DictInfoToList(game) if listed else game, 200)
    obs, info = envs.reset(seed=0)
    steps, ended = [], False
    for _ in range(150):  # a game of five lives takes about 120
        next_obs, _, terminated, _, info = envs.step(np.ones(1, int))
        info = {name: [value] for name, value in info[0].items()} if listed else info
        is_new_game = info["episode_frame_number"][0] < 40
        if not (mode == "NextStep" and ended and is_new_game):
            final = info["final_obs"] if terminated[0] and is_new_game else next_obs
            steps.append((obs[0].tobytes(), final[0].tobytes(), terminated[0]))
        obs, ended = next_obs, terminated[0]
    sampler = ep.Sampler(envs.buffer, ep.Transitions())
    batch = sampler.get(sampler.ids())
    frames = [map(np.ndarray.tobytes, batch[name]) for name in ("obs", "next_obs")]
    assert list(zip(*frames, batch["terminated"])) == steps
    assert envs.stats.result()["environment_steps"] == len(steps)
    assert envs.stats.result()["number_of_episodes"] == batch["terminated"].sum() > 5


def test_for_env_refuses_lost_lives_that_do_not_reset():
    envs = gym.make_vec("ALE/Breakout-v5", 1, life_loss_info=True)
    for make in (lambda: ep.Buffer.for_env(envs, 9), lambda: ep.EpisodeStats.for_env(envs)):
        with pytest.raises(ValueError, match="episodic_life=True.*record"):
            make()
    assert record(envs, 9).buffer.autoreset == "next_step"


class LikeIsaacLab(gym.Env):
    """A batch of tensors in a plain Env, which resets in the same step and reuses its memory."""

    num_envs = 2
    single_observation_space = gym.spaces.Dict(policy=gym.spaces.Box(0, 9, (1,)))
    single_action_space = gym.spaces.Box(-9, 9, (1,))
    observation_space = gym.vector.utils.batch_space(single_observation_space, 2)
    action_space = gym.vector.utils.batch_space(single_action_space, 2)

    def __init__(self, kind):
        self.time = torch.zeros(2, 1)
        self.obs = kind({"policy": self.time})

    def reset(self, **options):
        return self.obs, {}

    def step(self, action):
        action.clamp_(-1, 1)
        self.time += 1
        ended = self.time[:, 0] == torch.tensor([2, 3])
        self.time[ended] = 0
        return self.obs, torch.ones(2), torch.zeros(2, dtype=torch.bool), ended, {"log": {}}


@pytest.mark.parametrize("kind", [dict, lambda obs: TensorDict(obs, [2])])
def test_a_batch_of_tensors_with_no_mode_and_no_final_observations_is_recorded(kind):
    def played(**options):
        envs = record(gym.wrappers.OrderEnforcing(LikeIsaacLab(kind)), 99, **options)
        envs.reset()
        for _ in range(4):
            envs.step(torch.full((2, 1), 5.0))
        return envs

    with pytest.raises(ValueError, match="autoreset is required"):
        played()
    with pytest.raises(ValueError, match="final_obs_known=False"):
        played(autoreset="same_step")
    envs = played(autoreset="same_step", final_obs_known=False)
    data = envs.buffer.episodes()
    assert [row.ravel().tolist() for row in data["obs/policy"]] == [[0, 1], [0, 1, 2], [0, 1]]
    assert (data["action"].values == 5).all() and not data.final_obs_known.any()
    assert envs.stats.returns.tolist() == [2, 3, 2]


def test_an_environment_of_many_agents_needs_a_spec():
    env = generated_agents_parallel_v0.parallel_env()
    with pytest.raises(ValueError, match="spec="):
        ep.Buffer.for_env(env, 9)
    space = {"a": gym.spaces.Discrete(2)}
    assert len(ep.Buffer.for_env(env, 9, spec={"obs": space, "action": space})) == 0
