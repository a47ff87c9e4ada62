"""The values that each block of docs/recipes.md gives, against plain loops over its episodes."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pages import run_section
from support import as_kind, sample_file

import episodic as ep

recipe = functools.partial(run_section, "docs/recipes.md")


@pytest.fixture(scope="module")
def data():
    """Episodes of unlike lengths, of which those of odd length terminate."""
    rng = np.random.default_rng(1)
    return ep.Episodes.from_list(
        {
            "obs": rng.random((length + 1, 8)),
            "action": rng.random((length, 2)),
            "reward": rng.random(length, np.float32),
            "terminated": length % 2 == 1,
        }
        for length in (9, 12, 21, 30, 17)
    )


@pytest.fixture
def sources(data, kind):
    """For a recipe that says that it works on either kind of source."""
    return dict.fromkeys(["data", "buffer"], as_kind(data, kind))


def anchors(data, ids):
    """Each row's number, episode and timestep. The episode's `obs` ends with the final one."""
    for row, (number, t) in enumerate(zip(*data.locate(ids))):
        episode = data[int(number)]
        yield row, episode | {"obs": np.vstack([episode["obs"], episode["final_obs"]])}, t


def n_step_target(episode, t, n, penalty=0.0):
    rewards = episode["reward"][t : t + n]
    stop = t + len(rewards)
    later = 0 if episode["terminated"][stop - 1] else episode["obs"][stop].sum() - penalty
    return sum(0.99**k * value for k, value in enumerate([*rewards, later]))


def test_sac_bootstraps_through_time_limits_only(data, sources):
    made = recipe("SAC", **sources)
    expected = [
        n_step_target(episode, t, 1) for _, episode, t in anchors(data, made["batch"]["id"])
    ]
    assert_allclose(made["target"], expected, rtol=1e-5)


def test_iql_spreads_the_returns_over_a_thousand(data):
    assert np.ptp(recipe("IQL", data=data)["scaled"].returns()) == pytest.approx(1000)


def test_rebrac_never_takes_an_action_from_the_next_episode(data, sources):
    made = recipe("ReBRAC", **sources)
    for row, episode, t in anchors(data, made["batch"]["id"]):
        distance = ((made["proposed"][row] - episode["action"][t + 1 : t + 2]) ** 2).sum()
        assert made["target"][row] == pytest.approx(
            n_step_target(episode, t, 1, 0.01 * distance), 1e-5
        )
    assert not made["has_next"].all()


def test_diffusion_policy_repeats_the_edges(data, sources):
    batch = recipe("Diffusion Policy", **sources)["batch"]
    for row, episode, t in anchors(data, batch["id"]):
        steps = np.clip(np.arange(t - 1, t + 15), 0, len(episode["action"]) - 1)
        assert_array_equal(batch["action"][row], episode["action"][steps])
        assert_array_equal(batch["obs"][row], episode["obs"][steps[:2]])


def test_a_chunk_holds_the_actions_whose_rewards_are_summed(data, sources):
    made = recipe("Action chunks with n-step returns", **sources)
    for row, episode, t in anchors(data, made["batch"]["id"]):
        assert_array_equal(made["actions"][row][made["taken"][row]], episode["action"][t : t + 5])
        assert made["target"][row] == pytest.approx(n_step_target(episode, t, 5), 1e-5)
    assert not made["taken"].all()


def test_r2d2_burns_in_and_refreshes_the_states_that_it_read():
    made = recipe("R2D2 with burn-in")
    batch, stored = made["batch"], made["memory"].episodes()
    for row, episode, t in anchors(stored, batch["id"]):
        assert t % 40 == 0 and made["burn_in_start"][row] == (40 if t == 0 else 0)
        rewards = episode["reward"][max(t - 40, 0) : t + 80]
        assert_array_equal(batch["reward"][row][batch["mask"][row]], rewards)
        assert made["mean_error"][row] == pytest.approx(episode["reward"][t : t + 80].mean(), 1e-5)
    was_read = np.isin(np.arange(stored.num_steps), batch["step_id"])
    assert_array_equal(stored["hidden"].values[:, 0], was_read)


def test_dreamer_pairs_an_observation_with_the_action_that_led_to_it(data, sources):
    made = recipe("DreamerV3", **sources)
    led_to = {}
    for _, episode, _ in anchors(data, data.offsets[:-1]):
        led_to |= zip(episode["obs"][:, 0], [0, *episode["action"][:, 0]])
    expected = np.vectorize(led_to.get, otypes=[float])(made["seen"]["obs"][..., 0])
    assert_array_equal(made["led_here"]["action"][..., 0], expected)
    assert_array_equal(made["seen"]["is_first"], expected == 0)


def test_td_mpc2_has_the_observation_after_its_last_action(data, sources):
    batch = recipe("TD-MPC2", **sources)["batch"]
    for row, episode, t in anchors(data, batch["id"]):
        assert_array_equal(batch["obs"][row], episode["obs"][t : t + 4])
        assert_array_equal(batch["action"][row], episode["action"][t : t + 3])


def test_mbpo_stores_each_rollout_up_to_its_termination(data, sources):
    made = recipe("MBPO", **sources)
    rollouts = made["imagined"].episodes()
    assert len(rollouts) == 400 and set(rollouts.lengths) == {1, 2, 3, 4, 5}
    for _, episode, _ in anchors(rollouts, rollouts.offsets[:-1]):
        assert episode["obs"][0, 0] in data["obs"].values[:, 0]
        next_obs, reward, terminated = made["model"](episode["obs"][:-1], episode["action"])
        assert_array_equal(episode["obs"][1:], next_obs)
        assert_allclose(episode["reward"], reward, rtol=1e-6)
        assert_array_equal(episode["terminated"], terminated)
        assert not terminated[:-1].any() and (terminated[-1] or len(reward) == 5)
    assert (made["batch"]["source"] == 0).sum() in (12, 13)


def test_her_rewards_the_goals_that_the_step_reached():
    made = recipe("HER")
    batch, stored = made["batch"], made["reach"].episodes()
    relabelled = (made["goal"] != 1).any(1)
    for row, (number, t) in enumerate(zip(*stored.locate(batch["id"]))):
        episode = stored[int(number)]
        achieved = [*episode["obs"]["achieved_goal"], episode["final_obs"]["achieved_goal"]]
        assert np.isin(batch["goal"][row], achieved[t + 1 :]).all()
    reached = relabelled & (batch["goal_offset"] == 1)
    assert 0.7 < relabelled.mean() < 0.9 and not made["reward"][reached].any()
    assert (made["reward"][~reached] == -1).mean() > 0.95


def test_ogbench_succeeds_where_the_goal_is_the_anchor(data, sources):
    made = recipe("OGBench's goals", **sources)
    batch, success = made["batch"], made["success"]
    assert_array_equal(batch["value_goal"][success], batch["obs"][success])
    assert 0.12 < success.mean() < 0.28
    for row, episode, t in anchors(data, batch["id"]):
        assert batch["actor_goal"][row, 0] in episode["obs"][t + 1 :, 0]


def test_rlpd_mixes_the_real_hopper_file_with_a_buffer_that_has_no_infos():
    data = ep.load(sample_file("d4rl/hopper_medium-v2.hdf5"))
    buffer = ep.Buffer(100)
    buffer.start(np.zeros(11, np.float32))
    for _ in range(50):
        buffer.add(np.zeros(3, np.float32), np.zeros(11, np.float32), -7.0, False, False)
    batches = recipe("RLPD", data=data, buffer=buffer)["batches"]
    offline = batches["source"] == 0
    assert "infos" in data and (batches["reward"][~offline] == -7).all()
    for name in ("obs", "action", "reward"):
        assert_array_equal(batches[name][offline], data[name].values[batches["id"][offline]])
    ended = data["terminated"].values[batches["id"][offline]]
    assert_allclose(batches["discount"][offline], 0.99 * ~ended, rtol=1e-6)


def test_each_token_gets_the_advantage_of_its_answer_within_its_group():
    made = recipe("Group advantages")
    groups = made["score"].reshape(4, 8)
    expected = ((groups.T - groups.mean(1)) / groups.std(1)).T.ravel()
    numbers = made["tokens"].locate(made["batch"]["id"])[0]
    answers = [made["answers"][number]["token"] for number in numbers]
    assert_array_equal(made["packed"], np.concatenate(answers))
    lengths = [len(answer) for answer in answers]
    assert_allclose(made["advantage"], np.repeat(expected[numbers], lengths), rtol=1e-4)
