"""Priorities over time: first values, forgetting, copies, and interrupts."""

import copy
import itertools
import pickle

import numpy as np
import pytest
from interrupting import ctrl_c, run_until_line, works_in_another_thread
from support import as_kind, assert_frequencies, assert_same, feed

import episodic as ep

LINEAR = {"alpha": 1, "beta": 1, "epsilon": 0}


def masses(sampler):
    """The mass of each id that can be drawn."""
    batch, found = sampler.sample_with_masses(600, np.random.default_rng(0))
    return dict(zip(batch["id"].tolist(), found.tolist()))


def add(buffer, count=1, **extras):
    for _ in range(count):
        buffer.add(0, 0, 1.0, False, False, **extras)


def test_a_huge_priority_is_forgotten_within_two_turns():
    buffer = feed(ep.Buffer(20), range(21))
    sampler = ep.Sampler(buffer, ep.Transitions(), ep.Prioritized(**LINEAR), seed=0)
    sampler.update([19], [1e9])
    for step in range(20, 60):
        add(buffer)
        assert sampler.largest_priority() == (1e9 if step < 39 else 2)
        sampler.update([step - 19], [2])
    assert set(masses(sampler).values()) == {2} and sampler.total_mass() == 40


def test_a_priority_from_elsewhere_raises_what_new_steps_get():
    buffer = feed(ep.Buffer(20), range(2))
    sampler = ep.Sampler(buffer, ep.Transitions(), ep.Prioritized(**LINEAR))
    sampler.raise_largest_priority(3.0)
    add(buffer)
    assert masses(sampler) == {0: 1, 1: 3}


def test_a_stored_field_gives_first_priorities(kind):
    data = ep.Episodes.from_list([{"error": np.array([[4], [0], [100]], np.float32)}])
    by = ep.Prioritized(alpha=0.5, epsilon=0, initial="error")
    sampler = ep.Sampler(as_kind(data, kind), ep.Transitions(), by, seed=0)
    assert_frequencies(sampler.sample(9000)["id"], {0: 2 / 12, 2: 10 / 12})
    sampler.update([2], [1])
    assert masses(sampler) == {0: 2, 2: 1}


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1.0, 1e35])
def test_a_bad_stored_priority_is_named_and_can_be_corrected(bad):
    buffer, by = ep.Buffer(9), ep.Prioritized(**LINEAR, initial="error")
    sampler = ep.Sampler(buffer, ep.Transitions(), by)
    buffer.start(0)
    for error in (2.0, bad, 3.0):
        add(buffer, error=error)
    with pytest.raises(ValueError, match="'error' of the step with id 1 holds .*buffer.write"):
        sampler.sample(1)
    with pytest.raises(ValueError, match="id 1 holds"):
        ep.Sampler(buffer.episodes(partial=True), ep.Transitions(), by)
    buffer.write([1], error=[5.0])
    assert masses(sampler) == {0: 2, 1: 5, 2: 3}


@pytest.mark.parametrize(("name", "cause"), [("x", "no field 'x'"), ("wide", "one number")])
def test_initial_must_name_a_number(kind, name, cause):
    source = as_kind(ep.Episodes.from_list([{"wide": np.ones((2, 2))}]), kind)
    with pytest.raises(ValueError, match=cause):
        ep.Sampler(source, ep.Transitions(), ep.Prioritized(initial=name))


def test_ids_in_a_dtype_that_they_have_outgrown_are_refused():
    buffer = feed(ep.Buffer(8), range(200))
    sampler, ids = ep.Sampler(buffer, ep.Transitions(), ep.Prioritized()), np.array([99], np.int8)
    for call in (
        sampler.get,
        lambda ids: sampler.update(ids, [1]),
        lambda ids: next(sampler.batches(ids, 1)),
    ):
        with pytest.raises(ValueError, match="outgrown int8"):
            call(ids)


def run(sampler, rng, turns):
    """Uneven adds to three environments, with batches and updates now and then."""
    buffer, seen = sampler.source, []
    for _ in range(turns):
        envs = np.flatnonzero(rng.random(3) < [0.4, 0.7, 2])
        zeros, ends = np.zeros(len(envs)), rng.random(len(envs)) < 0.3
        buffer.add(zeros, zeros, zeros, ends, zeros, envs=envs)
        buffer.start(zeros[ends], envs[ends])
        if rng.random() < 0.4 and sampler.can_sample():
            seen.append(sampler.sample(6))
            if isinstance(sampler.by, ep.Prioritized):
                sampler.update(seen[-1]["id"], rng.lognormal(0, 1, 6))
    return tuple(seen)


@pytest.mark.parametrize(
    "by", ["length", "uniform", "episode", ep.Prioritized(), ep.Prioritized(fresh_first=True)]
)
@pytest.mark.parametrize("view", [ep.Transitions(), ep.Windows(6), ep.WholeEpisodes()])
def test_a_copy_goes_on_as_the_unbroken_run_does(view, by):
    def started():
        buffer = ep.Buffer(60, 3, "disabled")
        buffer.start(np.zeros(3))
        return ep.Sampler(buffer, view, by, seed=0)

    unbroken, copied = started(), started()
    for seed in range(12):
        assert_same(*(run(each, np.random.default_rng(seed), 9) for each in (unbroken, copied)))
        copied = pickle.loads(pickle.dumps(copied))


def test_samplers_that_share_a_generator_still_do_after_a_load(tmp_path):
    rng, buffer = np.random.default_rng(0), feed(ep.Buffer(99), range(99))
    pair = [ep.Sampler(buffer, ep.Transitions(), seed=rng) for _ in range(2)]
    ep.save(tmp_path / "pair.h5", pair)
    copies = [ep.load(tmp_path / "pair.h5"), pickle.loads(pickle.dumps(pair))]
    expected = tuple(each.sample(9) for each in pair)
    for each in copies:
        assert_same(tuple(sampler.sample(9) for sampler in each), expected)


class Adding:
    """Adds steps when it is pickled, as another thread might at that moment."""

    def __init__(self, buffer, count):
        self.buffer, self.count = buffer, count

    def __reduce__(self):
        add(self.buffer, self.count)
        return int, ()


@pytest.mark.parametrize("fresh_first", [False, True])
@pytest.mark.parametrize("count", [3, 30])
@pytest.mark.parametrize("buffer_first", [False, True])
def test_pickled_priorities_stay_with_their_steps_while_steps_are_added(
    buffer_first, count, fresh_first
):
    buffer = feed(ep.Buffer(8), range(11))
    sampler = ep.Sampler(buffer, ep.Windows(1), ep.Prioritized(**LINEAR, fresh_first=fresh_first))
    sampler.update(np.arange(10), np.arange(10) / 16)
    if buffer_first:
        restored = pickle.loads(pickle.dumps([buffer, Adding(buffer, count), sampler]))[-1]
        expected = {at: at / 16 if at >= 2 + count else 1 for at in range(2, 10)}
    else:
        state, restored = sampler.__getstate__(), object.__new__(ep.Sampler)
        add(buffer, count)
        restored.__setstate__(state)
        expected = {at: at / 16 if at < 10 else 1 for at in range(2 + count, 10 + count)}
    assert masses(restored) == expected
    if fresh_first:
        assert sorted(restored.sample(8)["id"]) == list(expected)


def test_priorities_that_arrive_read_only_can_be_updated():
    by = ep.Prioritized(**LINEAR, fresh_first=True)
    sampler, parts = ep.Sampler(feed(ep.Buffer(8), range(4)), ep.Transitions(), by), []
    sampler.sample(1)
    data = pickle.dumps(sampler, 5, buffer_callback=parts.append)
    restored = pickle.loads(data, buffers=[bytes(part) for part in parts])
    assert restored.sample(2)["id"].tolist() == [1, 2]
    restored.update([1], [7])
    assert masses(restored) == {0: 1, 1: 7, 2: 1}


def behind_its_buffer(fresh_first):
    buffer = feed(ep.Buffer(6), range(6))
    by = ep.Prioritized(**LINEAR, fresh_first=fresh_first)
    sampler = ep.Sampler(buffer, ep.Windows(2), by, seed=0)
    sampler.sample(3)
    sampler.update([2, 3], [2, 0.5])
    add(buffer, 2)
    return sampler


def what_lasts(sampler):
    """Its masses, and the next batches, also after one more step."""
    found = [masses(sampler), sampler.total_mass()]
    add(sampler.source)
    return [*found, masses(sampler), sampler.sample(6, rng=np.random.default_rng(0))["id"].tolist()]


def update_a_batch(sampler):
    sampler.update(sampler.sample(6, rng=np.random.default_rng(0))["id"], np.arange(6) + 0.5)


@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize(
    ("call", "fresh_first"),
    [
        (lambda sampler: sampler.update([3, 4, 3, 6], [3, 1, 4, 5]), True),
        (lambda sampler: sampler.sample(2), True),
        (update_a_batch, False),
    ],
    ids=["update", "sample", "both"],
)
def test_an_interrupt_or_a_save_at_any_line_finds_the_old_state_or_the_new(
    call, saves, fresh_first
):
    finished = behind_its_buffer(fresh_first)
    call(finished)
    old, new = what_lasts(behind_its_buffer(fresh_first)), what_lasts(finished)
    for line in itertools.count():
        sampler, saved = behind_its_buffer(fresh_first), []
        handler = (lambda: saved.append(copy.deepcopy(sampler))) if saves else ctrl_c  # noqa: B023
        if not run_until_line(lambda: call(sampler), line, handler):  # noqa: B023
            break
        assert works_in_another_thread(sampler.can_sample)
        assert what_lasts(sampler) in ([new] if saves else [old, new])
        assert all(what_lasts(each) in [old, new] for each in saved)
    assert line > 50
