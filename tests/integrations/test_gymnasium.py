"""Real Gymnasium environments."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from support import assert_same

import episodic as ep
from episodic.integrations.gymnasium import BanditVectorEnv, record


class Witness(gym.Wrapper):
    """Notes the transitions that one environment really makes."""

    def __init__(self, env, seen):
        super().__init__(env)
        self.seen = seen

    def reset(self, **options):
        self.obs, info = self.env.reset(**options)
        return self.obs, info

    def step(self, action):
        obs, reward, terminated, truncated, _ = result = self.env.step(action)
        self.seen.append(
            (*self.obs, action, reward, *obs, terminated, truncated and not terminated)
        )
        self.obs = obs
        return result


class Counting(gym.Env):
    observation_space = spaces.Dict(
        t=spaces.Discrete(9), pair=spaces.Tuple([spaces.Box(0, 9, (2,)), spaces.MultiBinary(1)])
    )
    action_space = spaces.Discrete(2)

    def __init__(self, length):
        self.length = length

    def obs(self):
        return {"t": self.t, "pair": (np.full(2, self.t, np.float32), np.ones(1, np.int8))}

    def reset(self, **options):
        self.t = 0
        return self.obs(), {}

    def step(self, action):
        self.t += 1
        return self.obs(), 1.0, self.t == self.length, False, {}


def play(env, steps):
    env.reset(seed=0)
    env.action_space.seed(0)
    infos = []
    for _ in range(steps):
        _, _, terminated, truncated, info = env.step(env.action_space.sample())
        infos.append(info)
        if env.stats.autoreset == "disabled" and np.any(terminated | truncated):
            env.reset(
                options={"reset_mask": terminated | truncated} if env.stats.num_envs else None
            )
    return infos


@pytest.mark.parametrize("mode", [*AutoresetMode, "single", "single with Autoreset"])
def test_the_buffer_holds_exactly_what_the_environments_did(mode):
    seen = []

    def make():
        return Witness(gym.make("CartPole-v1", max_episode_steps=15), seen)

    if isinstance(mode, str):
        env = record(make() if mode == "single" else gym.wrappers.Autoreset(make()), 10_000)
    else:
        env = record(SyncVectorEnv([make] * 7, copy=False, autoreset_mode=mode), 10_000)
    play(env, 200)
    sampler = ep.Sampler(env.buffer, ep.Transitions())
    batch = sampler.get(sampler.ids())
    stored = np.column_stack(
        [batch[name] for name in ("obs", "action", "reward", "next_obs", "terminated", "truncated")]
    )
    assert sorted(map(tuple, stored)) == sorted(seen)
    assert batch["terminated"].any() and batch["truncated"].any()
    assert env.stats.result()["environment_steps"] == len(seen)


def test_all_modes_give_the_same_episodes_and_statistics():
    found = []
    for mode in AutoresetMode:
        env = record(
            SyncVectorEnv([lambda: Counting(2), lambda: Counting(3)], autoreset_mode=mode), 999
        )
        play(env, 24)
        data = env.buffer.episodes().with_fields(action=None)
        found.append(ep.Episodes.concatenate([data[data.lengths == n][:5] for n in (2, 3)]))
        assert set(env.stats.returns) == set(env.stats.lengths) == {2, 3}
    assert len(found[0]) == 10 and found[0][9]["final_obs"]["t"] == 3
    assert_same(found[0], found[1])
    assert_same(found[0], found[2])


def test_statistics_agree_with_record_episode_statistics():
    envs = gym.wrappers.vector.RecordEpisodeStatistics(
        gym.make_vec("Pendulum-v1", 3, max_episode_steps=7)
    )
    carts = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", 5))
    single = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))
    for theirs in (envs, carts, single):
        ours = record(theirs)
        play(ours, 500)
        np.testing.assert_allclose(ours.stats.returns, theirs.return_queue)
        assert ours.stats.lengths.tolist() == list(theirs.length_queue)


def test_current_obs_stacks_as_gymnasium_does():
    inner = record(gym.make("CartPole-v1"), 99)
    env = gym.wrappers.FrameStackObservation(inner, 4)
    stacks = [env.reset(seed=0)[0]]
    for _ in range(6):
        np.testing.assert_array_equal(inner.buffer.current_obs(stack=4), stacks[-1])
        stacks.append(env.step(0)[0])
    batch = ep.Sampler(inner.buffer, ep.Transitions(stack=4)).get(np.arange(6))
    assert_same((batch["obs"], batch["next_obs"]), (np.array(stacks[:-1]), np.array(stacks[1:])))


def test_tuple_spaces_and_extras_are_recorded():
    env = record(gym.make("Blackjack-v1"), 99)
    obs, _ = env.reset(seed=0)
    env.step(0, log_prob=-0.5)
    episode = env.buffer.episodes()[0]
    assert tuple(part[0] for part in episode["obs"]) == obs and episode["log_prob"] == [-0.5]


@pytest.mark.parametrize(
    "space", [spaces.Text(5), spaces.Dict(a=spaces.Sequence(spaces.Discrete(2)))]
)
def test_an_unsupported_space_is_refused_by_name(space):
    env = Counting(2)
    env.observation_space = space
    with pytest.raises(ValueError, match="obs is a Text|obs/a is a Sequence"):
        record(env, 9)


def test_options_for_a_buffer_that_record_does_not_make_are_refused():
    for buffer in (None, ep.Buffer(9)):
        with pytest.raises(ValueError, match="give a capacity"):
            record(Counting(2), buffer, frames={"obs": ep.Frames()})


def test_a_buffer_in_another_mode_is_refused():
    envs = SyncVectorEnv([lambda: Counting(2)], autoreset_mode=AutoresetMode.SAME_STEP)
    SyncVectorEnv([lambda: Counting(2)])  # overwrites the metadata that both share
    with pytest.raises(ValueError, match="environment has 1 and 'same_step'"):
        record(envs, ep.Buffer(9, 1, AutoresetMode.NEXT_STEP))


def test_a_bandit_is_a_vector_environment():
    bandit = BanditVectorEnv(ep.bandits.PerArm(3, 2, num_envs=4, min_arms=3, padded=True))
    env = record(bandit, 99)
    assert env.reset(seed=0)[0] in env.observation_space
    assert play(env, 5)[0]["_regret"].all()
    assert env.stats.result()["number_of_episodes"] == len(env.buffer.episodes()) == 20
    assert "regret" in gym.wrappers.vector.DictInfoToList(bandit).step(np.zeros(4, int))[4][0]


@pytest.mark.parametrize(
    "wrapper",
    [
        gym.wrappers.vector.DictInfoToList,
        lambda env: gym.wrappers.vector.ClipReward(env, 0, 2),
        gym.wrappers.vector.RecordEpisodeStatistics,
        lambda env: env.bandit,
    ],
)
def test_a_wrapped_or_bare_bandit_is_recorded(wrapper):
    env = record(wrapper(BanditVectorEnv(ep.bandits.Wheel(num_envs=3))), 99)
    play(env, 2)
    with pytest.raises(ValueError, match="the arms are"):
        env.step([0, 0, 9])
    env.step([0, 0, 0])
    assert len(env.buffer.episodes()) == 9 and not env.buffer.episodes().final_obs_known.any()


@pytest.mark.parametrize("kind", [np.array, list])
def test_an_action_that_is_changed_in_place_is_stored_as_given(kind):
    class Doubling(gym.ActionWrapper):
        def action(self, action):
            action[0] *= 2
            return action

    env, action = record(Doubling(gym.make("Pendulum-v1")), 9), kind([0.25])
    env.reset(seed=0)
    env.step(action, proposal=action)
    episode = env.buffer.episodes(partial=True)[0]
    assert episode["action"] == episode["proposal"] == 0.25 and action[0] == 0.5


@pytest.mark.parametrize("capacity", [99, None])
@pytest.mark.parametrize(("vectorization", "lengths"), [(None, [1, 1, 2, 2]), ("sync", [1, 2, 3])])
def test_a_masked_reset_starts_every_environment_that_it_changed(vectorization, lengths, capacity):
    envs = record(gym.make_vec("CartPole-v1", 2, vectorization, max_episode_steps=3), capacity)
    envs.reset(seed=0)
    envs.step(np.array([0, 1]))[0][:] = 0  # the caller may do as it likes with observations
    envs.reset(options={"reset_mask": np.array([True, False])})
    for _ in range(2):
        envs.step(np.array([0, 1]))
    assert not capacity or sorted(envs.buffer.lengths) == lengths
    envs.step(np.array([0, 1]))
    assert envs.stats.lengths.tolist() == [3, 3]


def test_a_masked_reset_may_return_only_the_environments_that_it_reset():
    class LikeEnvPool(gym.vector.VectorWrapper):
        def reset(self, *, seed=None, options=None):
            chosen = np.flatnonzero(options["reset_mask"]) if options else np.arange(3)
            return self.env.reset(seed=seed, options=options)[0][chosen], {"env_id": chosen}

    envs = record(LikeEnvPool(gym.make_vec("CartPole-v1", 3, "sync")), 99)
    envs.reset(seed=0)
    expected = envs.step(np.ones(3, int))[0]
    expected[[0, 2]] = envs.reset(options={"reset_mask": np.array([True, False, True])})[0]
    assert_same(envs.buffer.current_obs(), expected)
    envs.step(np.ones(3, int))
    assert sorted(envs.buffer.lengths) == [1, 1, 1, 1, 2]


class TwoObjectives(Counting):
    reward_space = spaces.Box(0, 9, (2,))

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, np.array([1.0, 3.0]), *rest


def test_vector_rewards_are_stored_and_summed_for_each_objective():
    env = record(gym.wrappers.TimeLimit(TwoObjectives(2), 9), 99)
    play(env, 4)
    assert env.buffer.episodes().returns().tolist() == env.stats.returns.tolist() == [[2, 6]] * 2


@pytest.mark.parametrize("refusing", ["buffer", "stats"])
def test_the_buffer_and_the_statistics_both_take_a_step_or_neither(refusing):
    env = record(Counting(5), 99)
    play(env, 1)
    if refusing == "stats":
        env.stats = ep.EpisodeStats()
        env.stats.update(1.0, False, False, cost=1.0)
    with pytest.raises(ValueError, match="cost"):
        env.step(0, **{"cost": 1.0} if refusing == "buffer" else {})
    assert len(env.buffer) == env.stats.result()["environment_steps"] == 1
    with pytest.raises(ValueError, match="call reset"):  # it would join timesteps 1 and 3
        env.step(0)
    env.stats = ep.EpisodeStats()
    play(env, 5)
    assert env.buffer.lengths.tolist() == [1, 5]


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_a_recorded_environment_can_be_checked_copied_and_made_again():
    env = record(gym.make("CartPole-v1", max_episode_steps=7), 99)
    check_env(env, skip_render_check=True)
    assert gym.make(env.spec).spec.max_episode_steps == 7
    twin = pickle.loads(pickle.dumps(env))
    assert_same(twin.step(1), env.step(1))
    assert_same(twin.buffer.episodes(partial=True), env.buffer.episodes(partial=True))
