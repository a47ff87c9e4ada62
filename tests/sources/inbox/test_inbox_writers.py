"""Writers and their inbox in one process: what arrives, and what is refused."""

import copy
import itertools
import pickle
import threading

import gymnasium as gym
import numpy as np
import pytest
from actors import SPEC, act, assert_real, assert_same_under_every_view
from hypothesis import given, settings
from hypothesis import strategies as st
from interrupting import ctrl_c, run_until_line, works_in_another_thread
from support import assert_same, everything

import episodic as ep
from episodic.integrations.gymnasium import record

NESTED = {
    "obs": {"image": ep.Spec((2, 3), np.uint8), "pair": (ep.Spec((), int), ep.Spec((2,), "f4"))},
    "action": ep.Spec((), np.int16),
    "value": ep.Spec((), np.float64),
}


def inbox_of(writers=1, capacity=100_000, **options):
    return ep.Inbox(ep.Buffer(capacity, writers, "disabled", SPEC), writers, **options)


def random_fields(rng, lead):
    def values(spec):
        return rng.integers(0, 100, lead + spec.shape).astype(spec.dtype)

    image, pair = NESTED["obs"].values()
    obs = {"image": values(image), "pair": tuple(map(values, pair))}
    return {"obs": obs, "action": values(NESTED["action"]), "value": values(NESTED["value"])}


def random_call(rng, envs, mode):
    """The name and the arguments of a call, which may well be one that is refused."""
    kind = rng.choice(["start", "add", "add_rollout"], p=[0.2, 0.6, 0.2])
    some = rng.permutation(envs)[: rng.integers(1, envs + 1)] if rng.random() < 0.3 else None
    lead = (envs if some is None else len(some),)
    if kind == "start":
        return kind, (random_fields(rng, lead)["obs"],), some, {}
    if kind == "add_rollout":
        lead = (int(rng.integers(0, 9)), *lead)
    fields, flags = random_fields(rng, lead), rng.random((2, *lead)) < 0.08
    finals = random_fields(rng, lead)["obs"] if rng.random() < 0.7 else None
    info = {"final_obs": finals} if mode == "same_step" else None
    step = (fields["action"], fields["obs"], rng.random(lead), *flags, info)
    return kind, step, some, {"value": fields["value"]}


@settings(max_examples=40)
@given(
    mode=st.sampled_from(["next_step", "same_step", "disabled"]),
    block_steps=st.sampled_from([4, 10, None]),
    capacity=st.sampled_from([20, 400]),
    frames=st.sampled_from([None, ep.Frames(), ep.Frames("zstd", stack_axis=0)]),
    seed=st.integers(0, 1000),
)
def test_what_arrives_equals_the_same_calls_made_directly(
    mode, block_steps, capacity, frames, seed
):
    rng, frames = np.random.default_rng(seed), frames and {"obs/image": frames}
    direct, buffer = (ep.Buffer(capacity, 4, mode, NESTED, frames=frames) for _ in range(2))
    inbox = ep.Inbox(buffer, 2, block_steps=block_steps)
    writers, received = [inbox.writer(0), inbox.writer(1)], 0
    first = random_fields(rng, (2,))
    for index, writer in enumerate(writers):
        writer.start(first["obs"])
        direct.start(first["obs"], [2 * index, 2 * index + 1])
    for index in rng.integers(0, 2, 40).tolist():
        name, arguments, some, extras = random_call(rng, 2, mode)
        lanes = 2 * index + (np.arange(2) if some is None else some)
        try:
            getattr(direct, name)(*arguments, envs=lanes, **extras)
        except ValueError:
            with pytest.raises(ValueError):
                getattr(writers[index], name)(*arguments, envs=some, **extras)
        else:
            getattr(writers[index], name)(*arguments, envs=some, **extras)
        received += inbox.receive()
    for writer in writers:
        writer.close()
    assert received + inbox.receive() == direct.store.heads.sum()
    if len(direct):
        assert_same_under_every_view(buffer, direct)
        assert_same_under_every_view(copy.copy(buffer), direct)
    if mode != "disabled":
        assert_same(buffer.current_obs(), direct.current_obs())


def test_a_gymnasium_vector_environment_arrives_whole():
    envs = gym.make_vec("CartPole-v1", 3, "sync")
    direct, inbox = ep.Buffer.for_env(envs, 3000), ep.Inbox(ep.Buffer.for_env(envs, 3000), 1)
    with inbox.writer(0) as writer:
        obs, _ = envs.reset(seed=0)
        writer.start(obs), direct.start(obs)
        for action in np.random.default_rng(0).integers(0, 2, (300, 3)):
            step = envs.step(action)
            writer.add(action, *step), direct.add(action, *step)
    inbox.receive()
    assert_same(inbox.buffer.episodes(partial=True), direct.episodes(partial=True))


def test_a_rollout_larger_than_the_mailbox_arrives_in_blocks():
    inbox, steps = inbox_of(block_steps=4), np.arange(200)
    writer, direct = inbox.writer(0), ep.Buffer(1000, spec=SPEC)

    def feed(target):
        act(target, 0, 3)
        no_ends = np.zeros(200, bool)
        target.add_rollout(steps, np.stack([steps] * 3, 1), steps, no_ends, no_ends)
        target.add(1, np.ones(3, int), 1.0, True, False)

    thread = threading.Thread(target=lambda: (feed(writer), writer.close()))
    thread.start(), feed(direct)
    assert inbox.receive(steps=204, timeout=30) == 204
    thread.join()
    assert_same_under_every_view(inbox.buffer, direct)


def test_stacks_of_frames_are_stored_once_across_blocks():
    spec = {"obs": ep.Spec((4, 50), np.uint8), "action": SPEC["action"]}
    buffer = ep.Buffer(1000, spec=spec, frames={"obs": ep.Frames(stack_axis=0)})
    inbox, frames = ep.Inbox(buffer, 1), np.arange(104, dtype=np.uint8).repeat(50).reshape(-1, 50)
    writer = inbox.writer(0)
    writer.start(frames[:4])
    for t in range(1, 101):
        writer.add(0, frames[t : t + 4], 0.0, False, False)
        writer.flush(), inbox.receive()
    assert buffer.feed.fields.frame_bytes == frames.nbytes


@pytest.mark.parametrize(
    ("step", "extras", "message"),
    [
        ((0, np.zeros(4, int), 1.0, False, False), {}, "obs has shape"),
        ((0, np.zeros(3, int), np.nan, False, False), {}, "reward"),
        ((0.5, np.zeros(3, int), 1.0, False, False), {}, "action"),
        ((0, np.zeros(3, int), 1.0, False, False), {"value": 1.0}, "new field value"),
    ],
)
def test_a_bad_step_raises_in_the_actor_and_never_arrives(step, extras, message):
    inbox = inbox_of()
    with inbox.writer(0) as writer:
        act(writer, 0, 3)
        with pytest.raises(ValueError, match=message):
            writer.add(*step, **extras)
        writer.add(3, np.array([0, 0, 4]), 1.0, False, False)
    assert inbox.receive() == 4
    assert_real(everything(inbox.buffer, ep.Transitions()))


def test_wrong_arguments_are_refused_by_name():
    with pytest.raises(ValueError, match="lacks action"):
        ep.Inbox(ep.Buffer(10, spec={"obs": SPEC["obs"]}), 1)
    with pytest.raises(ValueError, match="multiple of the writers"):
        ep.Inbox(ep.Buffer(10, 3, "disabled", SPEC), 2)
    with pytest.raises(TypeError, match="feeds a Buffer"):
        ep.Inbox([], 2)
    inbox = inbox_of(2)
    with pytest.raises(ValueError, match="below writers=2"):
        inbox.writer(2)
    with pytest.raises(ValueError, match="timeout"):
        inbox.receive(steps=1, timeout=-1)
    with pytest.raises(TypeError, match="pass inbox.writer"):
        pickle.dumps(inbox)
    writer = inbox.writer(0)
    act(writer, 0, 1)
    with pytest.raises(ValueError, match="before its first use"):
        pickle.dumps(writer)
    writer.close()
    with pytest.raises(ValueError, match="closed"):
        act(writer, 0, 1)


def test_two_copies_of_a_writer_cannot_both_write():
    inbox = inbox_of()
    writer = inbox.writer(0)
    act(copy.deepcopy(writer), 0, 1)
    with pytest.raises(ValueError, match="in use elsewhere"):
        act(writer, 1, 1)


def test_a_successor_truncates_the_open_episode_and_dismisses_the_old_writer():
    inbox = inbox_of()
    old = inbox.writer(0)
    act(old, 0, 10), old.flush()
    with inbox.writer(0) as new:
        assert inbox.buffer.episodes()["truncated"].values.nonzero()[0].tolist() == [9]
        act(new, 1, 7)
    with pytest.raises(BrokenPipeError, match="successor"):
        old.flush()
    assert inbox.receive() == 17 and inbox.buffer.lengths.tolist() == [7, 3, 7]


def test_a_loaded_buffer_takes_new_writers(tmp_path):
    inbox = inbox_of(2)
    with inbox.writer(1) as writer:
        act(writer, 0, 10)
    inbox.receive()
    ep.save(tmp_path / "buffer.h5", inbox.buffer)
    inbox = ep.Inbox(ep.load(tmp_path / "buffer.h5"), 2)
    with inbox.writer(1) as writer:
        act(writer, 1, 7)
    assert inbox.receive() == 7 and inbox.buffer.episodes().lengths.tolist() == [7, 3, 7]


def test_steps_are_not_joined_to_an_episode_that_the_learner_began():
    inbox = inbox_of()
    with inbox.writer(0) as writer:
        act(writer, 0, 2), writer.flush(), inbox.receive()
        inbox.buffer.start(np.array([[9, 0, 0]]))
        writer.add(2, np.array([0, 0, 3]), 1.0, False, False)
    inbox.receive()
    batch = everything(inbox.buffer, ep.Transitions(fields=["obs", "next_obs", "timestep"]))
    assert batch["obs"][-1].tolist() == [0, 0, 2] and batch["timestep"].tolist() == [0, 1, 2]


def test_a_full_mailbox_times_out_and_the_call_can_be_repeated():
    inbox, taken = inbox_of(block_steps=5), []
    writer = inbox.writer(0, timeout=0.01)

    def add_until_full():
        with pytest.raises(TimeoutError, match="receive"):
            while True:
                writer.add(len(taken), np.array([0, 0, len(taken) + 1]), 1.0, False, False)
                taken.append(True)

    writer.start(np.zeros(3, int))
    assert works_in_another_thread(add_until_full)
    assert len(taken) <= 5 * 5 and inbox.receive() <= 4 * 5
    assert works_in_another_thread(add_until_full)
    inbox.receive(), writer.close(), inbox.receive()
    assert len(inbox.buffer) == len(taken)
    assert_real(everything(inbox.buffer, ep.Transitions()), length=0)


def test_a_writer_on_the_learners_own_thread_never_waits():
    inbox = inbox_of(block_steps=5)
    with inbox.writer(0) as writer:
        act(writer, 0, 200)
    assert inbox.receive() == len(inbox.buffer) == 200


def test_receive_times_out_and_ends_at_once_when_no_writer_is_left():
    inbox = inbox_of()
    writer = inbox.writer(0)
    act(writer, 0, 3), writer.flush()
    with pytest.raises(TimeoutError, match="7 of 10 steps"):
        inbox.receive(steps=10, timeout=0.01)
    writer.close()
    assert inbox.receive(steps=10, timeout=None) == 3
    with pytest.raises(TimeoutError, match="every writer has closed"):
        inbox.receive(steps=10, timeout=None)


@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_a_writer_raises_once_the_inbox_is_gone(how):
    inbox = inbox_of()
    writer = inbox.writer(0)
    act(writer, 0, 3)
    if how == "closed":
        inbox.close()
    else:
        del inbox
    with pytest.raises(BrokenPipeError, match="inbox is closed"):
        act(writer, 0, 1000)


def test_an_interrupt_in_receive_loses_and_repeats_no_block():
    inbox, direct = inbox_of(block_steps=3), ep.Buffer(100_000, spec=SPEC)
    writer = inbox.writer(0)
    for line in itertools.count(0, 3):
        act(writer, line, 4, 3), act(direct, line, 4, 3), writer.flush()
        was_interrupted = run_until_line(lambda: inbox.receive(steps=4), line, ctrl_c)
        assert works_in_another_thread(inbox.receive)
        assert inbox.steps_received == len(inbox.buffer) == len(direct)
        if not was_interrupted:
            break
    assert line > 100
    assert_same_under_every_view(inbox.buffer, direct)


def test_an_interrupt_in_flush_loses_and_repeats_no_step():
    inbox, direct = inbox_of(), ep.Buffer(100_000, spec=SPEC)
    writer = inbox.writer(0)
    for line in itertools.count():
        act(writer, line, 4, 3), act(direct, line, 4, 3)
        if not run_until_line(writer.flush, line, ctrl_c):
            break
        inbox.receive()
    assert line > 100
    inbox.receive()
    assert_same_under_every_view(inbox.buffer, direct)


@pytest.mark.parametrize("num_envs", [None, 3])
def test_the_gymnasium_wrapper_feeds_a_writer(num_envs):
    env = gym.make_vec("CartPole-v1", num_envs, "sync") if num_envs else gym.make("CartPole-v1")
    direct, received = ep.Buffer.for_env(env, 3000), ep.Buffer.for_env(env, 3000)
    with ep.Inbox(received, 1) as inbox, inbox.writer(0) as writer:
        env = record(record(env, direct), writer)
        env.reset(seed=0)
        for _ in range(200):
            _, _, terminated, _, _ = env.step(env.action_space.sample())
            if not num_envs and terminated:
                env.reset()
    assert received.num_episodes > 3
    assert_same_under_every_view(received, direct)
