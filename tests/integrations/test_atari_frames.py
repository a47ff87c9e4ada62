"""Real Atari games into frame columns: every stack that is read is one that the game gave."""

import pickle

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

import episodic as ep
from episodic.integrations.gymnasium import record
from episodic.integrations.sb3 import ReplayBuffer


def assert_holds(buffer, given):
    """`given` has the observation and the next one of each step id."""
    sampler = ep.Sampler(buffer, ep.Transitions(), seed=0)
    assert len(sampler.ids()) == len(buffer) == buffer.capacity < len(given)
    everything = sampler.get(sampler.ids())
    assert (everything["terminated"] | everything["truncated"]).any()
    for batch in (everything, sampler.sample(32)):
        obs, next_obs = zip(*(given[step] for step in batch["id"].tolist()))
        assert np.array_equal(batch["obs"], obs) and np.array_equal(batch["next_obs"], next_obs)


def assert_holds_also_when_saved(buffer, given, folder):
    assert_holds(buffer, given)
    ep.save(folder / "buffer.h5", buffer)
    assert_holds(ep.load(folder / "buffer.h5"), given)


@pytest.mark.parametrize(
    ("game", "padding", "codec"),
    [("Breakout", "reset", "zstd"), ("Pong", "zero", None), ("MsPacman", 7, "png")],
)
def test_stacks_from_gymnasiums_wrappers(tmp_path, game, padding, codec):
    env = gym.make(f"ALE/{game}-v5", frameskip=1, max_episode_steps=150)
    env = gym.wrappers.AtariPreprocessing(env, noop_max=3, terminal_on_life_loss=True)
    padding = np.full((84, 84), padding, np.uint8) if padding == 7 else padding
    env = gym.wrappers.FrameStackObservation(env, 4, padding_type=padding)
    env, given = record(env, 60, frames={"obs": ep.Frames(codec, stack_axis=0)}), {}
    obs, _ = env.reset(seed=0)
    for step in range(150):
        next_obs, _, terminated, truncated, _ = env.step(step % 3)
        given[int(env.buffer.last_ids)] = obs, next_obs
        obs = env.reset()[0] if terminated or truncated else next_obs
    assert_holds_also_when_saved(env.buffer, given, tmp_path)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("option", ["life_loss_info", "episodic_life"])
def test_stacks_from_ales_vector_environment(tmp_path, option, mode):
    envs = ale_py.AtariVectorEnv("breakout", 2, autoreset_mode=mode, **{option: True})
    folder = tmp_path / "scratch" if mode == "SameStep" else None
    envs = record(envs, 120, frames={"obs": ep.Frames("zstd", stack_axis=0)}, folder=folder)
    obs, given = envs.reset(seed=0)[0], {}
    for _ in range(150):
        next_obs, _, terminated, _, info = envs.step(np.ones(2, int))
        was_reset = terminated & (info["episode_frame_number"] < 40)
        for env, step in enumerate(envs.buffer.last_ids.tolist()):
            given[step] = obs[env], (info["final_obs"] if was_reset[env] else next_obs)[env]
        obs = next_obs
    assert_holds_also_when_saved(envs.buffer, given, tmp_path)


class Witness(ReplayBuffer):
    def add(self, obs, next_obs, *rest):
        super().add(obs, next_obs, *rest)
        pairs = zip(obs.copy(), next_obs.copy())
        vars(self).setdefault("given", {}).update(zip(self.buffer.last_ids.tolist(), pairs))


def stacked_breakout(count):
    return VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", count, seed=0), 4)


@pytest.mark.parametrize("is_transposed", [True, False])
def test_stacks_from_stable_baselines3(tmp_path, is_transposed):
    envs = stacked_breakout(2)
    options = {"frames": {"obs": ep.Frames("zstd", stack_axis=0 if is_transposed else -1)}}
    if is_transposed:  # as its algorithms do by themselves
        arguments = {"replay_buffer_class": Witness, "replay_buffer_kwargs": options}
        model = DQN("CnnPolicy", envs, 1e-4, 120, 292, batch_size=2, seed=0, **arguments).learn(300)
        assert model._n_updates
        replay = model.replay_buffer
    else:
        replay = Witness(120, envs.observation_space, envs.action_space, "cpu", 2, **options)
        obs, action = envs.reset().copy(), np.array([2, 3])  # to the walls, so lives are lost
        for _ in range(150):
            new, reward, done, infos = envs.step(action)
            finals = [info.get("terminal_observation", each) for info, each in zip(infos, new)]
            replay.add(obs, np.array(finals), action, reward, done, infos)
            obs = new.copy()
    assert_holds_also_when_saved(replay.buffer, replay.given, tmp_path)
    pairs = {obs.tobytes() + next_obs.tobytes() for obs, next_obs in replay.given.values()}
    samples = pickle.loads(pickle.dumps(replay)).sample(32)
    for obs, next_obs in zip(samples.observations.numpy(), samples.next_observations.numpy()):
        assert obs.tobytes() + next_obs.tobytes() in pairs
    assert replay.buffer.nbytes < 120 * 84 * 84


def test_the_error_for_too_many_frames_shows_arguments_that_work(monkeypatch):
    monkeypatch.setattr("episodic.primitives.memory.memory_size", lambda: 8 << 30)
    envs = stacked_breakout(1)
    with pytest.raises(MemoryError, match="1,000,000 steps") as refusal:
        DQN("CnnPolicy", envs, replay_buffer_class=ReplayBuffer).learn(8)
    advice = 'replay_buffer_kwargs=dict(frames={"obs": episodic.Frames("zstd", stack_axis=0)})'
    assert advice in str(refusal.value)
    options = {"frames": {"obs": ep.Frames("zstd", stack_axis=0)}}
    model = DQN("CnnPolicy", envs, replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=options)
    assert len(model.learn(8).replay_buffer.buffer) == 8
