from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, SAC
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.save_util import load_from_pkl
from stable_baselines3.common.vec_env import VecNormalize
from support import run_python

import episodic as ep
from episodic.integrations.sb3 import ReplayBuffer
from episodic.primitives import nest


def as_dict(env):
    space = gym.spaces.Dict(state=env.observation_space, side=gym.spaces.Discrete(2))
    return gym.wrappers.TransformObservation(
        env, lambda obs: {"state": obs, "side": int(obs[0] > 0)}, space
    )


def trained(algorithm, name, wrapper=None, normalize=False, steps=120, count=2, **options):
    envs = make_vec_env(
        lambda: gym.make(name, max_episode_steps=17), count, seed=0, wrapper_class=wrapper
    )
    envs = VecNormalize(envs, clip_reward=0.5) if normalize else envs
    policy = "MultiInputPolicy" if wrapper else "MlpPolicy"
    return algorithm(policy, envs, seed=0, policy_kwargs={"net_arch": [8]}, **options).learn(steps)


def distinct_rows(model):
    samples = model.replay_buffer.sample(5000, model.get_vec_normalize_env())
    if samples.discounts is not None:  # the algorithms use only this product
        samples = samples._replace(discounts=samples.discounts * (1 - samples.dones))
    leaves = {
        path: leaf for path, leaf in sorted(nest.flatten(samples).items()) if leaf is not None
    }
    rows = torch.cat([leaf.double() for leaf in leaves.values()], 1).numpy()
    return np.unique(rows, axis=0), {
        path: (leaf.dtype, leaf.shape) for path, leaf in leaves.items()
    }


@pytest.mark.parametrize(
    ("algorithm", "name", "options", "n_steps"),
    [
        (DQN, "CartPole-v1", {}, 1),
        (DQN, "CartPole-v1", {"wrapper": as_dict}, 1),
        (DQN, "CartPole-v1", {"wrapper": as_dict, "count": 1}, 1),
        (DQN, "CartPole-v1", {}, 3),
        (SAC, "Pendulum-v1", {"count": 1}, 3),
        (SAC, "Pendulum-v1", {"normalize": True}, 1),
        (SAC, "Pendulum-v1", {"normalize": True}, 3),
    ],
)
def test_samples_equal_those_of_sb3s_own_buffers(algorithm, name, options, n_steps):
    options = options | {"learning_starts": 10**6, "buffer_size": 80, "gamma": 0.9}
    theirs = distinct_rows(trained(algorithm, name, n_steps=n_steps, **options))
    arguments = {"n_steps": n_steps, "gamma": 0.9}
    ours = distinct_rows(
        trained(
            algorithm,
            name,
            replay_buffer_class=ReplayBuffer,
            replay_buffer_kwargs=arguments,
            **options,
        )
    )
    assert ours[1] == theirs[1] and len(ours[0]) == 80
    np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("algorithm", "name", "wrapper"),
    [(DQN, "CartPole-v1", as_dict), (DQN, "FrozenLake-v1", None), (SAC, "Pendulum-v1", None)],
)
def test_training_saving_and_a_second_learn(tmp_path, algorithm, name, wrapper):
    model = trained(
        algorithm, name, wrapper, replay_buffer_class=ReplayBuffer, learning_starts=50, batch_size=8
    )
    model.save_replay_buffer(tmp_path / "replay")
    model.replay_buffer.reset()
    model.load_replay_buffer(tmp_path / "replay")
    model.learn(40)  # resets the environments in mid-episode
    assert model._n_updates and model.replay_buffer.size() == 80
    if name == "Pendulum-v1":
        assert sorted(model.replay_buffer.buffer.lengths) == [3, 3, 9, 9] + [17] * 8


def test_a_loaded_buffer_repeats_its_batches_after_set_random_seed(tmp_path):
    model = trained(DQN, "CartPole-v1", replay_buffer_class=ReplayBuffer, learning_starts=999)
    model.save_replay_buffer(tmp_path / "replay")
    model.set_random_seed(3)
    batches = [model.replay_buffer.sample(4).observations.tolist() for _ in range(2)]
    printed = run_python(
        f"""
        from stable_baselines3 import DQN
        model = DQN("MlpPolicy", "CartPole-v1", buffer_size=9)
        model.load_replay_buffer({str(tmp_path / "replay")!r})
        model.set_random_seed(3)
        print([model.replay_buffer.sample(4).observations.tolist() for _ in range(2)])
        """
    )
    assert printed.strip() == str(batches) and batches[0] != batches[1]


@pytest.mark.parametrize("is_dict", [False, True])
def test_episodes_with_nan_observations_stay_whole(is_dict):
    box = gym.spaces.Box(0, 9, (2,))
    space = gym.spaces.Dict(state=box) if is_dict else box
    replay = ReplayBuffer(99, space, gym.spaces.Discrete(2), n_envs=2)
    for t in range(6):
        obs = np.array([[t % 2, np.nan], [t, np.nan]])
        pair = [{"state": each} if is_dict else each for each in (obs, np.float32(obs + 1))]
        replay.add(*pair, np.zeros(2, int), np.ones(2), np.array([t % 2, 0]), [{}, {}])
    assert sorted(replay.buffer.lengths) == [2, 2, 2, 6]


def test_a_replay_buffer_that_the_first_release_saved_goes_on():
    # It kept 6 of 8 steps from each of two environments, for 2-step returns with gamma 0.5.
    replay = load_from_pkl(Path(__file__).with_name("replay_0_1_0.pkl"))
    data = replay.buffer.episodes(partial=True)
    stored = sorted(row.ravel().tolist() for row in data["obs"])
    assert stored == [[2], [100, 101, 102], [200, 201], list(range(1002, 1008))]
    obs = np.float32([[202], [1008]])
    replay.add(obs, obs + 1, np.zeros(2, int), np.ones(2), np.zeros(2, bool), [{}, {}])
    samples = replay.sample(999)
    fields = (samples.observations, samples.next_observations, samples.rewards, samples.dones)
    rows = set(map(tuple, torch.cat(fields, 1).tolist()))
    assert len(rows) == 12 and {(101, 103, 6.5, 1), (1008, 1009, 1, 0)} <= rows


def test_it_takes_about_half_the_memory():
    spaces = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(4)
    ours, theirs = ReplayBuffer(2000, *spaces), buffers.ReplayBuffer(2000, *spaces)
    obs = np.zeros((1, 4, 84, 84), np.uint8)
    ours.add(obs, obs, np.zeros(1, int), np.zeros(1), np.zeros(1, bool), [{}])
    assert ours.buffer.nbytes < 0.51 * (
        theirs.observations.nbytes + theirs.next_observations.nbytes
    )


def test_an_unsupported_space_is_refused_by_name():
    with pytest.raises(ValueError, match="obs is a Text"):
        ReplayBuffer(9, gym.spaces.Text(5), gym.spaces.Discrete(2))


def test_a_vec_env_feeds_a_buffer_directly():
    envs = make_vec_env(lambda: gym.make("Pendulum-v1", max_episode_steps=3), 2, seed=0)
    buffer, action = ep.Buffer.for_env(envs, 99), np.zeros((2, 1))
    buffer.start(envs.reset())
    for _ in range(3):
        obs, reward, done, infos = envs.step(action)
        buffer.add(action, obs, reward, done, np.zeros(2, bool), infos)
    episode = buffer.episodes()[1]
    assert (
        episode["truncated"][-1]
        and (episode["final_obs"] == infos[1]["terminal_observation"]).all()
    )
