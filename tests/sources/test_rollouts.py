"""Blocks of steps, on-policy rollouts and their advantages, on real Gymnasium environments."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from support import assert_same, everything, feed

import episodic as ep
from episodic.storage.invariants import broken_invariants

MODES = ["next_step", "same_step", "disabled"]
GAMMA, LAM = 0.9, 0.8


def critic(obs):
    return obs.astype(np.float64) @ [1.0, 2.0, 3.0, 4.0]


def make_envs(mode):
    """Three environments in which some episodes fall over and others reach the time limit."""
    return gym.vector.SyncVectorEnv(
        [lambda: gym.make("CartPole-v1", max_episode_steps=14)] * 3,
        autoreset_mode=AutoresetMode[mode.upper()],
    )


def play(envs, buffer, obs, resetting, steps, rng):
    """Step and add. Returns each environment's true (obs, reward, next_obs, terminated, ended)."""
    mode, truth = buffer.autoreset, [[] for _ in range(3)]
    for _ in range(steps):
        action = rng.integers(2, size=3)
        shown, reward, terminated, truncated, info = envs.step(action)
        buffer.add(action, shown, reward, terminated, truncated, info, value=critic(obs))
        ended = terminated | truncated
        for env in np.flatnonzero(~resetting):
            after = info["final_obs"][env] if mode == "same_step" and ended[env] else shown[env]
            truth[env].append((obs[env].copy(), reward[env], after, terminated[env], ended[env]))
        resetting[:] = ended & (mode == "next_step")
        obs[:] = shown
        if mode == "disabled" and ended.any():
            obs[:] = envs.reset(options={"reset_mask": ended})[0]
            buffer.start(obs, envs=ended)
    return truth


def plain_advantages(steps):
    advantages, later = [], 0.0
    for obs, reward, after, terminated, ended in reversed(steps):
        error = reward + GAMMA * critic(after) * (not terminated) - critic(obs)
        later = error + GAMMA * LAM * later * (not ended)
        advantages.insert(0, later)
    return advantages


@pytest.mark.parametrize("mode", MODES)
def test_advantages_equal_a_plain_loop(mode):
    envs, rng, endings = make_envs(mode), np.random.default_rng(0), set()
    buffer, obs, resetting = (
        ep.Buffer.for_env(envs, 3 * 40),
        envs.reset(seed=0)[0],
        np.zeros(3, bool),
    )
    buffer.start(obs)
    for _ in range(4):
        truth = play(envs, buffer, obs, resetting, 40, rng)
        buffer = pickle.loads(pickle.dumps(buffer))  # its place in the stream is saved too
        rollout = buffer.rollout(40)
        next_value = critic(rollout["next_obs"])
        advantage = ep.gae(rollout, rollout["value"], next_value[rollout["bootstrap"]], GAMMA, LAM)
        unread = np.where(rollout["bootstrap"], next_value, np.nan)[..., None]
        assert_same(advantage, ep.gae(rollout, rollout["value"], unread, GAMMA, LAM))
        assert advantage.dtype == np.float32 and advantage.shape == (40, 3)
        for env, steps in enumerate(truth):
            expected = plain_advantages(steps) + [0] * (40 - len(steps))
            np.testing.assert_allclose(advantage[:, env], expected, rtol=1e-5, atol=1e-6)
            assert rollout["mask"][:, env].sum() == len(steps)
            endings |= {bool(step[3]) for step in steps if step[4]}
    assert endings == {False, True}


def test_an_unknown_final_observation_is_never_bootstrapped_from():
    buffer, no = ep.Buffer(9, autoreset="same_step"), np.zeros(4, bool)
    buffer.start(0)
    buffer.add_rollout([0] * 4, [1, 2, 10, 11], [1] * 4, no, [0, 0, 1, 0], {"final_obs": None})
    rollout = buffer.rollout(4)
    assert rollout["mask"].ravel().tolist() == [True, True, False, True]
    advantage = ep.gae(rollout, [[0], [0], [100], [0]], [8], gamma=0.5, lam=1)
    assert advantage.ravel().tolist() == [1 + 0.5 * 51, 51, 0, 5]


def test_a_stored_discount_applies_whatever_fields_says():
    rng, buffer, no = np.random.default_rng(0), ep.Buffer(200), np.zeros(200, bool)
    discount, value = rng.random(200), rng.random(201)
    buffer.start(0)
    buffer.add_rollout(no, range(1, 201), np.ones(200), no, no, discount=discount)
    expected, later = [], 0
    for t in reversed(range(200)):
        later = 1 + GAMMA * discount[t] * (value[t + 1] + LAM * later) - value[t]
        expected.insert(0, later)
    rollout = buffer.rollout(200, fields=["action"])
    assert "obs" not in rollout
    advantage = ep.gae(rollout, value[:-1, None], value[-1:], GAMMA, LAM)
    np.testing.assert_allclose(advantage.ravel(), expected, rtol=1e-5)


def test_a_field_whose_name_begins_with_next_obs_is_read_by_that_name():
    buffer = ep.Buffer(4)
    buffer.start(0)
    buffer.add(0, 1, 1.0, False, False, obs_value=2.0, next_obs_value=3.0)
    rollout = buffer.rollout(1, fields=["next_obs_value"])
    assert rollout["next_obs_value"].tolist() == [[3.0]] and "obs_value" not in rollout


@pytest.mark.parametrize("frames", [None, {"obs": ep.Frames("zstd")}])
def test_frame_stacks_carry_on_from_one_rollout_to_the_next(frames):
    buffer = feed(ep.Buffer(5, frames=frames), [0, 1, 2, 3])
    assert buffer.rollout(3, stack=3)["obs"][:, 0].tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 2]]
    buffer.clear()
    buffer.add(0, 4, 0, False, True)
    feed(buffer, [10, 11])
    rollout = buffer.rollout(3, stack=3)
    assert rollout["obs"][:, 0].tolist() == [[1, 2, 3], [10, 10, 10], [0, 0, 0]]
    assert rollout["next_obs"][:, 0].tolist() == [[2, 3, 4], [10, 10, 11], [0, 0, 0]]


def test_a_rollout_whose_steps_were_evicted_names_the_capacity():
    buffer = feed(ep.Buffer(4), range(7))
    with pytest.raises(ValueError, match="capacity must be at least 6"):
        buffer.rollout(6)
    buffer = feed(ep.Buffer(4), range(5))
    buffer.rollout(4, stack=3)
    for obs in range(5, 9):
        buffer.add(0, obs, 0, False, False)
    with pytest.raises(ValueError, match="capacity must be at least 6"):
        buffer.rollout(4, stack=3)
    assert buffer.rollout(4)["obs"].ravel().tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
@pytest.mark.parametrize("infos", ["stacked", "listed", "unknown"])
def test_a_block_a_dataset_and_single_adds_agree(mode, infos):
    envs, rng = make_envs(mode), np.random.default_rng(0)
    single, block = ep.Buffer.for_env(envs, 300), ep.Buffer.for_env(envs, 300)
    obs, rows = envs.reset(seed=0)[0], []
    for buffer in (single, block):
        buffer.start(obs)
    for _ in range(60):
        action = rng.integers(2, size=3)
        *step, info = envs.step(action)
        rows.append((action, *step, {"final_obs": None} if infos == "unknown" and info else info))
        single.add(*rows[-1], cost=action / 2)
    *fields, info = map(list, zip(*rows))
    fields[2] = np.float32(fields[2])
    if infos != "listed":
        finals = [each.get("final_obs") for each in info] if infos == "stacked" else []
        finals = [
            [obs[0] if row is None or row[i] is None else row[i] for i in range(3)]
            for row in finals
        ]
        info = {"final_obs": np.array(finals) if finals else None} if mode == "same_step" else None
    block.add_rollout(*fields, info, cost=np.array(fields[0]) / 2)
    data = ep.Episodes.from_rollout(
        obs, *fields, autoreset=mode, info=info, cost=np.array(fields[0]) / 2
    )
    assert len(data) > 10
    assert_same(block.episodes(partial=True), single.episodes(partial=True))
    assert_same(data, single.episodes(partial=True))


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
@pytest.mark.parametrize(
    ("length", "chance"), [(40, 0), (40, 0.005), (40, 0.2), (101, 0), (250, 0.01)]
)
def test_large_blocks_equal_their_adds(mode, length, chance):
    rng, buffers = np.random.default_rng(0), [ep.Buffer(100 * 256, 256, mode) for _ in range(2)]
    for buffer in buffers:
        buffer.start(np.zeros((256, 3)))
    for _ in range(6):
        obs, final = rng.random((2, length, 256, 3))
        ends = (rng.random((length, 256)) < chance) & (np.arange(length) % 2 == 1)[:, None]
        fields = (obs[..., 0], obs, obs[..., 1], ends & (obs[..., 2] < 0.5), ends)
        ids = buffers[0].add_rollout(*fields, {"final_obs": final} if mode == "same_step" else None)
        for t, row in enumerate(zip(*fields)):
            buffers[1].add(*row, {"final_obs": final[t]} if mode == "same_step" else None)
            assert np.array_equal(buffers[1].last_ids, ids[t])
        assert broken_invariants(buffers[0].store) == []
        assert_same(*(everything(buffer, ep.Transitions()) for buffer in buffers))
        assert_same(*(buffer.locate(ids) for buffer in buffers))


def block(**changes):
    flags, obs = np.zeros((3, 2), bool), np.ones((3, 2, 4), np.float32)
    fields = {"action": np.ones((3, 2)), "next_obs": obs, "reward": np.ones((3, 2))}
    return fields | {"terminated": flags, "truncated": flags} | changes


END_IN_ROW_1 = np.array([[0, 0], [0, 1], [0, 0]])


@pytest.mark.parametrize(
    ("mode", "changes", "cause"),
    [
        ("next_step", {"action": np.ones((2, 2))}, r"action has shape \(2, 2\), not \(3, 2\)"),
        ("next_step", {"next_obs": np.ones((2, 3, 4))}, "obs has shape"),
        ("next_step", {"terminated": np.zeros(2)}, "put time first"),
        ("next_step", {"truncated": END_IN_ROW_1 * 2}, r"truncated .* 2 at \[1, 1\]"),
        ("next_step", {"reward": np.where(END_IN_ROW_1, np.nan, 0)}, r"reward .* at \[1, 1\]"),
        ("next_step", {"cost": np.ones((3, 2))}, "new field cost"),
        ("next_step", {"terminated": END_IN_ROW_1.cumsum(0)}, r"environment 1 ended \(row 2\)"),
        ("next_step", {"terminated": END_IN_ROW_1, "info": {"final_obs": 0}}, "use autoreset="),
        ("same_step", {"terminated": END_IN_ROW_1}, "ended in row 1 .* no final_obs"),
        ("same_step", {"terminated": END_IN_ROW_1, "info": [{}] * 3}, "in row 1, .* no final_obs"),
        (
            "same_step",
            {"truncated": END_IN_ROW_1, "info": {"final_obs": np.ones((2, 4))}},
            "every row",
        ),
        ("disabled", {"truncated": END_IN_ROW_1}, "row 1 of environment 1.* only the last row"),
    ],
)
def test_a_bad_block_is_refused_whole(mode, changes, cause):
    buffer = ep.Buffer(8, 2, mode)
    buffer.start(np.zeros((2, 4), np.float32))
    buffer.add_rollout(**block())
    before = buffer.episodes(partial=True)
    with pytest.raises(ValueError, match=cause):
        buffer.add_rollout(**block(**changes))
    assert_same(buffer.episodes(partial=True), before)


def test_an_empty_block_changes_nothing():
    buffer = ep.Buffer(8, 2, "next_step")
    buffer.start(np.zeros((2, 4), np.float32))
    assert buffer.add_rollout(**{key: each[:0] for key, each in block().items()}).shape == (0, 2)
    assert len(buffer) == 0


def test_minibatches_hold_each_step_once():
    cells = np.arange(35).reshape(7, 5)
    rollout = {"mask": cells % 3 > 0, "obs": {"x": cells[..., None]}}
    batches = list(ep.minibatches(rollout, 4, rng=np.random.default_rng(0)))
    seen = np.concatenate([batch["obs"]["x"][:, 0] for batch in batches]).tolist()
    assert sorted(seen) == cells[rollout["mask"]].tolist() != seen
    assert [len(batch["mask"]) for batch in batches] == [6, 6, 6, 5]

    columns = [batch["obs"]["x"][..., 0] for batch in ep.minibatches(rollout, 2, 0, sequences=True)]
    assert [each.shape for each in columns] == [(7, 3), (7, 2)]
    assert np.array_equal(np.sort(np.hstack(columns), 1), cells)
    for bad, cause in (({"advantage": np.zeros(35)}, "advantage has shape"), ({}, "too few")):
        with pytest.raises(ValueError, match=cause):
            ep.minibatches(rollout | bad, 6, sequences=True)


def test_gae_refuses_values_that_do_not_fit():
    rollout = feed(ep.Buffer(9), range(4)).rollout(3)
    for value, next_value, cause in (
        (np.zeros(3), [0], "value has shape"),
        (np.zeros((3, 1)), [0, 0], "one value for each of the 1 rows"),
        (np.zeros((3, 1)), [np.nan], "must be finite"),
    ):
        with pytest.raises(ValueError, match=cause):
            ep.gae(rollout, value, next_value)
