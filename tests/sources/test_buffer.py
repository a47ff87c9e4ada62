import pickle
import sys
import threading

import numpy as np
import pytest
from support import assert_same, everything, feed, model_of

import episodic as ep

NO, YES = np.zeros(2, bool), np.ones(2, bool)


def test_windows_are_consecutive_across_the_wrap():
    buffer = feed(feed(ep.Buffer(1000), range(1000), "truncated"), range(5000, 6000), "truncated")
    sampler = ep.Sampler(buffer, ep.Windows(4), seed=0)
    for batch in (sampler.sample(5000), sampler.get(sampler.ids())):
        assert (np.diff(batch["obs"]) == 1).all()
    assert len(sampler.ids()) == 996


def test_a_half_evicted_episode_is_not_whole_and_is_not_padded():
    buffer = feed(
        feed(feed(ep.Buffer(4), [0, 1, 2], "terminated"), [10, 11, 12], "terminated"), [20, 21]
    )
    assert everything(buffer, ep.WholeEpisodes())["obs"].tolist() == [[10, 11]]
    padded = everything(buffer, ep.Windows(2, pad="zero", before=1))
    assert padded["obs"].tolist() == [[0, 10], [10, 11], [0, 20]]
    assert buffer.lengths.tolist() == [1, 2, 1] and len(buffer.episodes()) == 1


def test_an_episode_longer_than_the_buffer_is_sampled():
    buffer = feed(ep.Buffer(10), range(26))
    assert set(ep.Sampler(buffer, ep.Transitions(), seed=0).sample(500)["obs"]) == set(
        range(15, 25)
    )
    assert not ep.Sampler(buffer, ep.Transitions(), completed_only=True).can_sample()


@pytest.mark.parametrize("end", ["truncated", None])
def test_a_reset_keeps_the_final_observation(end):
    buffer = feed(feed(ep.Buffer(9), [0, 1, 2], end), [10, 11])
    batch = everything(buffer, ep.Transitions())
    assert batch["next_obs"].tolist() == [1, 2, 11]
    assert batch["truncated"].tolist() == [False, True, False]


def test_reused_arrays_leave_the_storage_unchanged():
    buffer, obs = ep.Buffer(9), np.zeros(2)
    buffer.start(obs)
    for _ in range(2):
        obs += 1
        buffer.add(obs, obs, 0, False, False)
    sampler = ep.Sampler(buffer, ep.Windows(2))
    for array in (*sampler.sample(1).values(), buffer.current_obs()):
        array[...] = 1
    assert sampler.sample(1)["obs"].tolist() == [[[0, 0], [1, 1]]]
    assert buffer.current_obs().tolist() == [2, 2]


def test_the_first_value_does_not_round_later_ones():
    buffer = ep.Buffer(9)
    buffer.start(0)
    buffer.add(0, 1, 0, False, False)
    buffer.add(0, 2, 0.7, False, False)
    assert everything(buffer, ep.Transitions())["reward"].tolist() == [0, np.float32(0.7)]
    with pytest.raises(ValueError, match="obs is float64"):
        buffer.add(0, 0.7, 0, False, False)


def good_step(**changes):
    obs = {"image": np.ones((2, 3), np.uint8), "pair": (np.ones(2, np.float32), np.ones(2, int))}
    step = {
        "action": np.ones((2, 1), np.float32),
        "next_obs": obs,
        "reward": np.ones(2, np.float32),
    }
    step |= {"terminated": NO, "truncated": NO, "hidden": np.ones((2, 4))}
    obs |= changes.pop("obs", {})
    return {name: value for name, value in (step | changes).items() if value is not None}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"action": np.ones(2, np.float32)}, r"action has shape \(2,\), not \(2, 1\)"),
        ({"reward": 1.0}, "reward has shape"),
        ({"reward": np.ones((2, 1))}, "reward has shape"),
        ({"reward": np.array([1, np.nan], np.float32)}, "reward holds nan"),
        ({"reward": [1, 1e300]}, "reward holds 1e.300"),
        ({"obs": {"image": np.ones(3, np.uint8)}}, "obs/image has shape"),
        ({"obs": {"image": np.full((2, 3), 256)}}, "obs/image holds 256"),
        ({"obs": {"pair": (np.zeros(2), np.zeros(2))}}, "obs/pair/1 is float64"),
        ({"obs": {"pair": (np.zeros(2),)}}, "lacks obs/pair/1"),
        ({"obs": {"depth": np.zeros(2)}}, "new field obs/depth"),
        ({"next_obs": np.zeros(2)}, "lacks obs/image"),
        ({"hidden": None}, "lacks hidden"),
        ({"hidden": np.ones((2, 4), complex)}, "hidden is complex128"),
        ({"cost": np.ones(2)}, "new field cost"),
        ({"terminated": False}, "terminated has shape"),
        ({"truncated": NO[:, None]}, "truncated has shape"),
        ({"truncated": [0, 2]}, "truncated must hold only booleans"),
        ({"terminated": YES}, "no final_obs"),
        ({"terminated": YES, "info": {"final_obs": np.zeros(2)}}, "final_obs lacks obs/image"),
        ({"envs": [0, 0]}, "distinct"),
        ({"envs": [-1, 1]}, "from 0 to 1"),
        ({"envs": [1]}, "has shape"),
    ],
)
def test_a_refused_step_changes_nothing(changes, cause):
    buffer = ep.Buffer(4, num_envs=2, autoreset="same_step")
    buffer.start(good_step()["next_obs"])
    for _ in range(5):
        buffer.add(**good_step())
    untouched = pickle.loads(pickle.dumps(buffer))
    with pytest.raises(ValueError, match=cause):
        buffer.add(**good_step(**changes))
    assert_same(buffer.episodes(partial=True), untouched.episodes(partial=True))
    assert_same(buffer.last_ids, untouched.last_ids)


@pytest.mark.parametrize("reward", [np.nan, np.inf, 1e39, [1.0], None, "1"])
def test_a_refused_first_step_fixes_no_field(reward):
    buffer = ep.Buffer(9)
    buffer.start(0)
    with pytest.raises(ValueError, match="reward"):
        buffer.add(0, 1, reward, False, False, extra=1)
    buffer.add([0.5, 0.5], 1, 1, False, False)
    with pytest.raises(ValueError, match="reward"):
        buffer.add([0.5, 0.5], 1, reward, False, False)
    assert everything(buffer, ep.Transitions())["action"].tolist() == [[0.5, 0.5]]


def test_steps_that_contradict_the_mode_are_refused():
    with pytest.raises(ValueError, match="autoreset is required"):
        ep.Buffer(9, num_envs=2)
    zeros = np.zeros(2)
    for mode, cause in (("next_step", "is a reset"), ("disabled", "environment 0 has no open")):
        buffer = ep.Buffer(9, 2, mode)
        with pytest.raises(ValueError, match="call start"):
            buffer.add(zeros, zeros, zeros, NO, NO)
        buffer.start(zeros)
        buffer.add(zeros, zeros, zeros, YES, NO)
        with pytest.raises(ValueError, match=cause):
            buffer.add(zeros, zeros, zeros, YES, NO)
    buffer = ep.Buffer(9, 2, "next_step")
    buffer.start(zeros)
    with pytest.raises(ValueError, match="use autoreset='same_step'"):
        buffer.add(zeros, zeros, zeros, YES, NO, {"final_obs": zeros})


@pytest.mark.parametrize(
    ("info", "final", "terminated"),
    [
        ({"final_obs": np.array([None, 7.0])}, 7, True),
        ({"final_observation": np.array([0, 7.0])}, 7, True),
        ({"final_obs": None}, None, True),
        ([{}, {"terminal_observation": 7.0, "TimeLimit.truncated": True}], 7, False),
        ([{}, {"terminal_observation": 7.0, "TimeLimit.truncated": False}], 7, True),
    ],
)
def test_same_step_finds_the_final_observation(info, final, terminated):
    buffer, zeros = ep.Buffer(9, 2, "same_step"), np.zeros(2)
    buffer.start(zeros)
    buffer.add(zeros, zeros + 100, zeros, [False, True], NO, info)
    (episode,) = buffer.episodes()
    assert (episode["final_obs"], episode["terminated"][0]) == (final, terminated)
    assert buffer.current_obs(stack=2).tolist() == [[0, 100], [100, 100]]


def test_a_spec_fixes_shapes_and_dtypes():
    spec = {"obs": np.zeros(2, np.float32), "action": ep.Spec((), np.int8), "reward": np.zeros(3)}
    buffer = ep.Buffer(9, spec=spec)
    buffer.start([0, 0])
    with pytest.raises(ValueError, match="action holds 200"):
        buffer.add(200, [1, 1], [1, 2, 3], False, False)
    buffer.add(100, np.ones(2), [1, 2, 3], False, False)
    batch = everything(buffer, ep.Transitions())
    assert [batch[name].dtype for name in spec] == [np.float32, np.int8, np.float64]


def test_a_capacity_beyond_memory_is_refused_with_the_bytes():
    with pytest.raises(MemoryError, match=r"needs 7,069,\d+,\d+,\d+ bytes"):
        ep.Buffer(10**9).start(np.zeros((84, 84), np.uint8))
    buffer = ep.Buffer(10**6)
    buffer.start(0)
    with pytest.raises(ValueError, match="lower the capacity"):
        buffer.add(0, 0, 0, False, False, video=np.zeros(10**7))


def test_extend_and_write_refuse_what_they_cannot_do():
    buffer, data = ep.Buffer(8, 2, "disabled"), model_of([4, 4]).as_episodes()
    ids = buffer.extend(data)
    assert (
        len(buffer) == 8 and buffer.episodes()["obs"].values.tolist() == data["obs"].values.tolist()
    )
    for call, cause in (
        (lambda: buffer.extend(model_of([1, 5]).as_episodes()), "5 steps is longer than the 4"),
        (lambda: buffer.extend(data.with_fields(x=np.zeros(8))), "new field x"),
        (lambda: buffer.extend(data.with_fields(reward=np.full(8, np.nan))), "reward holds nan"),
        (lambda: buffer.write(ids, obs=ids), "only rewards and extra"),
        (lambda: buffer.write(ids, x=ids), "no field 'x'"),
        (lambda: buffer.write(ids, reward=1.0), "reward has shape"),
        (lambda: buffer.write([0, 8], reward=[9, 9]), "id 8 was never issued"),
        (lambda: buffer.locate([-2]), "never issued"),
    ):
        with pytest.raises(ValueError, match=cause):
            call()
        assert buffer.episodes().returns().tolist() == data.returns().tolist()
    buffer.start([0, 0])
    with pytest.raises(ValueError, match="no open episode"):
        buffer.extend(data)


def test_write_takes_the_ids_of_padded_windows():
    buffer = ep.Buffer(9)
    buffer.start(0)
    for t in range(3):
        buffer.add(0, 0, 0, t == 2, False, hidden=np.zeros(2))
    ids = everything(buffer, ep.Windows(2, pad="zero", stride=2, fields=["step_id"]))["step_id"]
    assert buffer.write(ids, hidden=np.arange(8).reshape(2, 2, 2)) == 3
    assert buffer.episodes()[0]["hidden"].tolist() == [[0, 1], [2, 3], [4, 5]]


def test_clear_erases_steps_and_never_reuses_ids():
    buffer = feed(feed(ep.Buffer(50), [123456789] * 9, "truncated"), [1, 2])
    buffer.clear()
    assert np.int64(123456789).tobytes() not in pickle.dumps(buffer)
    buffer.add(0, 3, 0, False, False)
    assert (len(buffer), buffer.last_ids, buffer.locate(9)[1]) == (1, 9, 1)


def test_memory_is_the_fields_and_16_bytes_a_step():
    buffer, steps = ep.Buffer(20_000, 4, "same_step"), 20_000
    obs, zeros = np.zeros((4, 17), np.float32), np.zeros(4, np.float32)
    buffer.start(obs)
    for t in range(steps // 2):
        buffer.add(zeros, obs, zeros, zeros + (t % 50 == 0), zeros, {"final_obs": obs})
    fields = steps * (17 * 4 + 4 + 4 + 2) + buffer.num_episodes * 17 * 4
    assert buffer.nbytes <= fields + 16 * steps


def test_one_thread_adds_while_others_sample():
    buffer, faults = feed(ep.Buffer(40), range(9)), []
    samplers = [
        ep.Sampler(buffer, ep.Windows(4, fields={"obs": 5}), by) for by in (None, ep.Prioritized())
    ]

    def check(sampler):
        try:
            for _ in range(400):
                assert (np.diff(sampler.sample(8)["obs"]) == 1).all()
        except Exception as error:
            faults.append(error)

    threads = [threading.Thread(target=check, args=(sampler,)) for sampler in samplers]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            feed(buffer, range(12), "terminated")
    finally:
        sys.setswitchinterval(interval)
    assert not faults


def test_a_partly_evicted_episode_keeps_its_timesteps():
    data = feed(ep.Buffer(4), range(9)).episodes(partial=True)
    again = ep.Buffer(9)
    again.extend(data)
    for source in (data, again, pickle.loads(pickle.dumps(again))):
        batch = everything(source, ep.Transitions(stack=4, fields=["obs", "timestep"]))
        assert (batch["obs"].tolist(), batch["timestep"].tolist()) == ([[4, 5, 6, 7]], [7])


@pytest.mark.parametrize("frames", [None, {"obs": ep.Frames()}])
def test_current_obs_is_true_after_clear(frames):
    buffer = ep.Buffer(20, 2, "next_step", frames=frames)
    buffer.start([1, 11])
    for t in range(2, 5):
        buffer.add([0, 0], [t, 10 + t], [0, 0], [False, t == 4], NO)
    buffer.clear()
    for each in (buffer, pickle.loads(pickle.dumps(buffer))):
        assert each.current_obs().tolist() == [4, 14]
        assert each.current_obs(stack=3).tolist() == [[2, 3, 4], [12, 13, 14]]
        each.add([0, 0], [5, 21], [0, 0], NO, NO)
        assert pickle.loads(pickle.dumps(each)).current_obs(3).tolist() == [[3, 4, 5], [21, 21, 21]]


def test_a_stack_deeper_than_the_buffer_is_refused():
    with pytest.raises(ValueError, match="capacity must be at least 3"):
        feed(ep.Buffer(2), range(9)).current_obs(stack=4)


def test_extend_keeps_all_that_fits_or_refuses():
    buffer = ep.Buffer(96, 8, "disabled")
    with pytest.raises(ValueError, match="raise the capacity to 112"):
        buffer.extend(model_of([7] * 12).as_episodes())
    assert len(buffer) == 0
    buffer = ep.Buffer(8, 2, "disabled")
    buffer.extend(model_of([2, 2, 4]).as_episodes())
    assert buffer.lengths.tolist() == [2, 2, 4]


@pytest.mark.parametrize("num_envs", [None, 2])
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"next_obs": 1e300}, "obs holds 1e.300"),
        ({"half": 1e5}, "half holds 100000"),
        ({"discount": np.nan}, "discount holds nan"),
        ({"discount": -0.5}, "must not be negative"),
    ],
)
def test_a_value_that_would_change_or_mislead_is_refused(num_envs, changes, cause):
    def shaped(step):
        return {name: np.full(2, value) if num_envs else value for name, value in step.items()}

    step = {"action": 0, "next_obs": 0.0, "reward": 0.0, "terminated": False, "truncated": False}
    step |= {"discount": 1.0, "half": np.float16(0)}
    buffer = ep.Buffer(8, num_envs, "disabled", {"obs": np.float32(0)})
    buffer.start(shaped(step)["next_obs"])
    ids = buffer.add_rollout(**{name: [value] for name, value in shaped(step).items()})
    bad = shaped(step | changes)
    for call in (
        lambda: buffer.add(**bad),
        lambda: buffer.add_rollout(**{name: [value] for name, value in bad.items()}),
        *([lambda: buffer.write(ids[0], **shaped(changes))] if "next_obs" not in changes else []),
    ):
        with pytest.raises(ValueError, match=cause):
            call()
    assert len(buffer) == (num_envs or 1)


def test_a_masked_array_is_refused():
    buffer = feed(ep.Buffer(9), np.zeros((2, 3)))
    with pytest.raises(ValueError, match="obs is a masked array"):
        buffer.add(0, np.ma.masked_all(3), 0, False, False)


@pytest.mark.parametrize("reward", [np.ones(3), {"speed": 1.0}])
def test_an_undeclared_reward_of_several_numbers_names_spec(reward):
    buffer = ep.Buffer(9)
    buffer.start(0)
    with pytest.raises(ValueError, match="spec="):
        buffer.add(0, 0, reward, False, False)


@pytest.mark.parametrize("added", [2**31 + 5, 2**32 + 5])
def test_ids_that_have_outgrown_int32_are_refused(added):
    state = feed(ep.Buffer(9), range(4)).__getstate__()
    state["envs"]["steps_added"] += added
    buffer = ep.Buffer(1)
    buffer.__setstate__(state)
    sampler = ep.Sampler(buffer, ep.Transitions(), ep.Prioritized())
    ids = sampler.sample(2)["id"]
    assert sampler.update(ids, [1, 2]) == 2
    for call in (lambda ids: sampler.update(ids, [1, 2]), sampler.get, buffer.locate):
        with pytest.raises(ValueError, match="outgrown int32"):
            call(ids.astype(np.int32))


def test_extend_goes_on_after_a_load_as_it_would_have():
    buffer = ep.Buffer(12, 3, "disabled")
    for length in (3, 4, 2, 4, 1, 3, 4, 2, 3, 3, 1, 4):
        copy, data = pickle.loads(pickle.dumps(buffer)), model_of([length]).as_episodes()
        assert buffer.extend(data).tolist() == copy.extend(data).tolist()
    added = buffer.state()["envs"]["steps_added"]
    assert len(buffer) == 12 and added.max() - added.min() <= 4
