"""Blocks, rollouts and advantages with PyTorch's, JAX's and Stable-Baselines3's own objects."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from support import assert_same
from tensordict import TensorDict

import episodic as ep
from episodic.integrations.torch import to_torch
from episodic.primitives import nest


def tensors(value):
    return nest.map_leaves(torch.tensor, value)


def with_gradients(value):
    return nest.map_leaves(lambda t: t.requires_grad_(t.is_floating_point()), tensors(value))


def tensor_dicts(value):
    if not isinstance(value, dict):
        return tensors(value)
    return TensorDict(with_gradients(value), value["state"].shape[:-1])


@pytest.mark.parametrize("convert", [tensors, with_gradients, tensor_dicts])
@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_tensors_are_stored_as_their_arrays_are(convert, mode):
    rng = np.random.default_rng(0)

    def observe(*lead):
        return {"state": rng.random((*lead, 2), np.float32), "arm": {"joint": rng.random(lead)}}

    first, finals = observe(3), observe(6, 3)
    terminated, truncated = np.zeros((2, 6, 3), bool)
    terminated[1, 0] = truncated[3, 1] = truncated[5, 2] = True
    action, reward, value = rng.random((3, 6, 3), np.float32)
    block = (action, observe(6, 3), reward, terminated, truncated)

    def results(convert):
        def given(value, t=slice(None)):
            return convert(nest.map_leaves(lambda leaf: leaf[t], value))

        def options(*t):
            info = {"final_obs": given(finals, *t)} if mode == "same_step" else None
            return {"info": info, "value": given(value, *t)}

        at_once, one_by_one = ep.Buffer(99, 3, mode), ep.Buffer(99, 3, mode)
        at_once.start(given(first))
        at_once.add_rollout(*map(given, block), **options())
        one_by_one.start(given(first))
        for t in range(6):
            one_by_one.add(*(given(part, t) for part in block), **options(t))
        data = ep.Episodes.from_rollout(*map(given, (first, *block)), autoreset=mode, **options())
        return at_once.rollout(6), one_by_one.rollout(6), data

    found = results(convert)
    assert_same(found, results(lambda arrays: arrays))
    assert_same(found[0], found[1])


def test_the_output_of_a_scan_is_cut_into_its_episodes():
    limits = jnp.array([2, 3])

    def step(time, action):
        final = time + 1
        ended = final == limits
        time = jnp.where(ended, 0, final)
        flags = ended & (limits == 2), ended & (limits == 3)
        return time, (action, {"time": time}, 10.0 * final, *flags, {"final_obs": {"time": final}})

    first = {"time": jnp.zeros(2, int)}
    _, (*block, info) = jax.lax.scan(step, first["time"], jnp.ones((6, 2)))
    buffer = ep.Buffer(99, 2, "same_step")
    buffer.start(first)
    assert buffer.add_rollout(*block, info).tolist() == np.arange(12).reshape(6, 2).tolist()
    cut = ep.Episodes.from_rollout(first, *block, autoreset="same_step", info=info)
    for data in (buffer.episodes(), cut):
        assert data.lengths.tolist() == [2, 3, 2, 3, 2]
        for episode, length in zip(data, data.lengths):
            assert [*episode["obs"]["time"], episode["final_obs"]["time"]] == [*range(length + 1)]
            assert episode["terminated"][-1] == (length == 2)
        assert data.returns().tolist() == [30, 60, 30, 60, 30]
    advantage = ep.gae(buffer.rollout(6), jnp.zeros((6, 2)), jnp.ones((6, 2)), gamma=1, lam=1)
    assert advantage.T.tolist() == [[30, 20] * 3, [61, 51, 31] * 2]


def test_gae_and_minibatches_take_a_critics_tensors():
    rng, critic = np.random.default_rng(0), torch.nn.Linear(2, 1)
    obs, ends = rng.random((9, 3, 2), np.float32), rng.random((2, 8, 3)) < 0.2
    buffer = ep.Buffer(99, 3, "same_step")
    buffer.start(obs[0])
    buffer.add_rollout(np.zeros((8, 3)), obs[1:], np.ones((8, 3)), *ends, {"final_obs": -obs[1:]})
    arrays = buffer.rollout(10)
    rollout = to_torch(arrays)
    value, next_value = critic(rollout["obs"]), critic(rollout["next_obs"])
    expected = ep.gae(arrays, value.detach().numpy()[..., 0], next_value.detach().numpy()[..., 0])
    assert_array_equal(ep.gae(rollout, value, next_value), expected)
    assert_array_equal(ep.gae(rollout, value, next_value[rollout["bootstrap"]]), expected)
    for sequences in (False, True):
        found = ep.minibatches(rollout | {"value": value}, 3, 0, sequences)
        wanted = ep.minibatches(arrays | {"value": value.detach().numpy()}, 3, 0, sequences)
        assert_same(tuple(found), tuple(wanted))


class Copying(BaseCallback):
    """Adds each step that Stable-Baselines3 collects to our buffer, and keeps both advantages."""

    def _on_training_start(self):
        self.buffer, self.advantages = ep.Buffer.for_env(self.training_env, 3 * 64), []
        self.buffer.start(self.model._last_obs)

    def _on_step(self):
        step = [self.locals[key] for key in ("actions", "new_obs", "rewards", "dones")]
        value = self.locals["values"][:, 0]
        self.buffer.add(*step, np.zeros(3, bool), self.locals["infos"], value=value)
        return True

    def _on_rollout_end(self):
        rollout = self.buffer.rollout(64)
        assert rollout["terminated"].any() and rollout["truncated"].any()
        next_obs = to_torch(rollout["next_obs"][rollout["bootstrap"]])
        ours = ep.gae(rollout, rollout["value"], self.model.policy.predict_values(next_obs))
        self.advantages.append((ours, self.model.rollout_buffer.advantages.copy()))


def test_advantages_equal_those_of_stable_baselines3_with_time_limits():
    envs = make_vec_env("CartPole-v1", 3, env_kwargs={"max_episode_steps": 18})
    copying = Copying()
    PPO("MlpPolicy", envs, n_steps=64, n_epochs=2, seed=0).learn(2 * 3 * 64, copying)
    assert len(copying.advantages) == 2
    for ours, theirs in copying.advantages:
        assert_allclose(ours, theirs, atol=1e-4)
