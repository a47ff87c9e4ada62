"""Hypothesis drives a tiny `Buffer` and the list model side by side."""

import itertools
import pickle

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from model import Model
from support import assert_batch, model_of, views

import episodic as ep

ENDINGS = st.sampled_from([None] * 5 + ["terminated", "truncated", "both"])


class BufferMachine(RuleBasedStateMachine):
    @initialize(
        num_envs=st.sampled_from([None, 1, 2, 3, 7]),
        share=st.sampled_from([1, 2, 3, 5, 8, 40]),
        mode=st.sampled_from(["next_step", "same_step", "disabled"]),
        discounts=st.booleans(),
        watched=st.lists(st.tuples(views(), st.booleans()), min_size=2, max_size=2),
        started=st.booleans(),
    )
    def create(self, num_envs, share, mode, discounts, watched, started):
        self.lanes, self.batched, self.mode = list(range(num_envs or 1)), bool(num_envs), mode
        self.buffer = ep.Buffer(share * len(self.lanes), num_envs, mode)
        self.model = Model(len(self.lanes), share, discounts)
        self.numbers, self.resetting = itertools.count(), set()
        self.priorities, self.top, self.handed_out = {}, 1.0, set()
        by = ep.Prioritized(alpha=1, beta=1, epsilon=0)
        self.prioritized = ep.Sampler(self.buffer, watched[0][0], by, watched[0][1], seed=0)
        by = ep.Prioritized(fresh_first=True)
        self.fresh = ep.Sampler(self.buffer, watched[1][0], by, watched[1][1], seed=0)
        self.lasting = ep.Sampler(self.buffer, watched[0][0], None, watched[0][1], seed=0)
        if started:
            self.start_lanes(self.lanes, None)

    def shaped(self, values, lanes, envs):
        """Rows for `lanes`, laid out as `envs` says."""
        if not self.batched:
            return values[0]
        if envs is None or isinstance(envs, list):
            return np.array(values)
        whole = np.ones(len(self.lanes), np.array(values).dtype)
        whole[lanes] = values
        return whole

    def choose(self, data, allowed):
        if allowed == self.lanes and (not self.batched or data.draw(st.integers(0, 3))):
            return self.lanes, None
        lanes = data.draw(st.lists(st.sampled_from(allowed), min_size=1, unique=True))
        if data.draw(st.booleans()):
            return lanes, lanes
        return sorted(lanes), np.isin(self.lanes, lanes)

    def issued(self, step_id):
        assert step_id not in self.priorities and step_id >= 0
        self.priorities[step_id] = self.top
        return step_id

    def start_lanes(self, lanes, envs):
        numbers = [next(self.numbers) for _ in lanes]
        self.buffer.start(self.shaped([1000 * n for n in numbers], lanes, envs), envs=envs)
        for lane, number in zip(lanes, numbers):
            self.model.start(lane, number)
        self.resetting -= set(lanes)

    @rule(data=st.data())
    def start(self, data):
        self.start_lanes(*self.choose(data, self.lanes))

    def ready(self):
        return [i for i in self.lanes if self.model.open_episode(i) or i in self.resetting]

    @precondition(ready)
    @rule(data=st.data(), count=st.integers(1, 9), refused_first=st.booleans())
    def add(self, data, count, refused_first):
        for _ in range(count):
            if self.ready():
                self.add_once(data, refused_first)

    def add_once(self, data, refused_first):
        lanes, envs = self.choose(data, self.ready())
        known = self.mode != "same_step" or data.draw(st.booleans())
        rows = [self.row_for(lane, data) for lane in lanes]
        step = {
            name: self.shaped([row[name] for row in rows], lanes, envs)
            for name in rows[0]
            if name != "opens"
        }
        final = step.pop("final")
        step["info"] = {"final_obs": final if known else None} if self.mode == "same_step" else {}
        if not self.model.discounts:
            del step["discount"]
        if refused_first:
            with pytest.raises(ValueError, match="reward"):
                wrong = {"reward": step["reward"] * np.nan, "next_obs": step["next_obs"] * 0 - 7}
                self.buffer.add(**step | wrong, envs=envs)
        self.buffer.add(**step, envs=envs)

        ids = np.atleast_1d(self.buffer.last_ids)
        if isinstance(envs, np.ndarray):
            assert (ids[~envs] == -1).all()
            ids = ids[envs]
        opened = []
        for lane, row, step_id in zip(lanes, rows, ids.tolist(), strict=True):
            ends = row["terminated"] or row["truncated"]
            if lane in self.resetting:
                assert step_id == -1
                self.resetting.remove(lane)
            else:
                values = (row["reward"], row["discount"], row["terminated"], ends, known)
                self.model.add(lane, self.issued(step_id), *values)
                self.resetting |= {lane} if ends and self.mode == "next_step" else set()
            opened += [(lane, row["opens"])] if row["opens"] is not None else []
        for lane, number in opened:
            self.model.start(lane, number)

    def row_for(self, lane, data):
        episode = self.model.open_episode(lane)
        ending = data.draw(ENDINGS) if episode else None
        obs = episode.obs(len(episode.steps)) if episode else 0
        opens = next(self.numbers) if not episode or (ending and self.mode == "same_step") else None
        return {
            "action": -obs,
            "next_obs": obs + 1 if opens is None else 1000 * opens,
            "reward": float(obs % 7),
            "terminated": ending in ("terminated", "both"),
            "truncated": ending in ("truncated", "both"),
            "discount": 0.5 ** (obs % 2),
            "final": obs + 1,
            "opens": opens,
        }

    @precondition(lambda self: not all(map(self.model.open_episode, self.lanes)))
    @rule(data=st.data())
    def extend(self, data):
        lengths = data.draw(
            st.lists(st.integers(1, min(self.model.share, 6)), min_size=1, max_size=4)
        )
        endings = data.draw(st.permutations(["truncated", "truncated?", "terminated?", "flagged"]))
        given = model_of(lengths, endings, self.model.discounts)
        for episode in given.episodes:
            episode.number = next(self.numbers)
        ids = iter(self.buffer.extend(given.as_episodes()).tolist())
        for episode in given.episodes:
            for t, step in enumerate(episode.steps, 1):
                step_id = next(ids)
                lane = step_id % len(self.lanes)
                if t == 1:
                    assert not self.model.open_episode(lane)
                    self.model.start(lane, episode.number)
                values = (step["reward"], step["discount"], step["terminated"])
                self.model.add(
                    lane, self.issued(step_id), *values, t == len(episode.steps), episode.known
                )

    @precondition(lambda self: len(self.priorities) % 3 == 0)
    @rule()
    def clear(self):
        self.buffer.clear()
        self.model.clear()

    @rule()
    def copy(self):
        samplers = (self.prioritized, self.fresh, self.lasting)
        copies = pickle.loads(pickle.dumps(samplers))
        if self.lasting.can_sample():
            for original, copy in zip(samplers[::2], copies[::2]):
                assert original.sample(9)["id"].tolist() == copy.sample(9)["id"].tolist()
        self.prioritized, self.fresh, self.lasting = copies
        self.buffer = self.lasting.source

    @precondition(lambda self: self.priorities)
    @rule(data=st.data())
    def update_and_write(self, data):
        ids = data.draw(st.lists(st.sampled_from([-1, *list(self.priorities)[-12:]]), max_size=6))
        values = [data.draw(st.sampled_from([0.0, 0.25, 1.0, 8.0])) for _ in ids]
        stored = self.model.stored_steps()
        kept = [(value, step_id) for value, step_id in zip(values, ids) if step_id in stored]
        assert self.prioritized.update(ids, values) == len(kept)
        assert self.buffer.write(ids, reward=[step_id % 3 for step_id in ids]) == len(kept)
        for value, step_id in sorted(kept):
            self.priorities[step_id], self.top = value, max(self.top, value)
            episode, t = stored[step_id]
            episode.steps[t]["reward"] = step_id % 3

    def expected(self, sampler):
        expected = self.model.samples(sampler.view, sampler.completed_only)
        assert sampler.ids().tolist() == list(expected)
        assert sampler.can_sample() == bool(expected)
        if not expected:
            with pytest.raises(ValueError):
                sampler.sample(3)
        return expected

    @rule(
        view=views(), by=st.sampled_from(["length", "uniform", "episode"]), completed=st.booleans()
    )
    def views_read_what_the_model_does(self, view, by, completed):
        for sampler in (ep.Sampler(self.buffer, view, by, completed, seed=0), self.lasting):
            if expected := self.expected(sampler):
                assert_batch(sampler.sample(12), expected)
                assert_batch(sampler.get(list(expected)), expected)
                for step_id in list(expected)[:20]:  # alone, an anchor takes the fast paths
                    assert_batch(sampler.get([step_id]), expected)

    @rule()
    def priorities_follow_the_buffer(self):
        if expected := self.expected(self.prioritized):
            batch = self.prioritized.sample(4000)
            masses = {step_id: self.priorities[step_id] for step_id in expected}
            if not any(masses.values()):
                masses = dict.fromkeys(masses, 1)
            drawn, total = set(batch["id"].tolist()), sum(masses.values())
            assert {i for i, mass in masses.items() if mass > total / 200} <= drawn
            assert drawn <= {i for i, mass in masses.items() if mass}
            mass = np.array([masses[step_id] for step_id in batch["id"].tolist()])
            np.testing.assert_allclose(batch["weight"], mass.min() / mass, rtol=1e-6)

    @rule(size=st.integers(1, 6))
    def fresh_steps_come_first(self, size):
        if expected := self.expected(self.fresh):
            waiting = set(expected) - self.handed_out
            batch = self.fresh.sample(size)
            assert_batch(batch, expected)
            first = set(batch["id"][: len(waiting)].tolist())
            assert first <= waiting and len(first) == min(size, len(waiting))
            self.handed_out |= first

    @invariant()
    def contents_agree(self):
        kept = [episode for episode in self.model.episodes if episode.stored]
        assert len(self.buffer) == sum(episode.stored for episode in kept)
        assert self.buffer.lengths.tolist() == [episode.stored for episode in kept] or self.batched
        whole = [episode for episode in kept if episode.finished and not episode.evicted]
        for wanted, partial in ((whole, False), (kept, True)):
            found = [
                (each["obs"].tolist(), each["final_obs"], each["terminated"][-1])
                for each in self.buffer.episodes(partial=partial)
            ]
            assert sorted(found) == sorted(
                (
                    [each.obs(t) for t in range(each.evicted, len(each.steps))],
                    each.obs(len(each.steps)) if each.known else None,
                    each.steps[-1]["terminated"],
                )
                for each in wanted
            )
        stored = self.model.stored_steps()
        timesteps = [stored[i][1] if i in stored else -1 for i in self.priorities]
        assert self.buffer.locate(list(self.priorities))[1].tolist() == timesteps
        running = [self.model.open_episode(lane) for lane in self.lanes]
        if all(running):
            frames = [
                [e.obs(max(len(e.steps) - back, e.evicted)) for back in (1, 0)] for e in running
            ]
            assert np.atleast_2d(self.buffer.current_obs(stack=2)).tolist() == frames


TestBufferMachine = BufferMachine.TestCase
TestBufferMachine.settings = settings(stateful_step_count=30)
