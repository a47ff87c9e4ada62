"""Hypothesis drives a tiny `Buffer` and the list model side by side."""

import copy
import itertools
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
from agreement import seen_in_buffer, seen_in_model
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from model import Model
from support import assert_batch, model_of, views

import episodic as ep
from episodic.storage.invariants import broken_invariants

ENDINGS = st.sampled_from([None] * 5 + ["terminated", "truncated", "both"])


class BufferMachine(RuleBasedStateMachine):
    @initialize(
        num_envs=st.sampled_from([None, 1, 2, 3, 7]),
        share=st.sampled_from([1, 2, 3, 5, 8, 40]),
        mode=st.sampled_from(["next_step", "same_step", "disabled"]),
        discounts=st.booleans(),
        watched=st.lists(st.tuples(views(), st.booleans()), min_size=2, max_size=2),
        started=st.booleans(),
        storage=st.sampled_from(["memory", "memory", "frames", "folder"]),
    )
    def create(self, num_envs, share, mode, discounts, watched, started, storage):
        self.lanes, self.batched, self.mode = list(range(num_envs or 1)), bool(num_envs), mode
        self.scratch = tempfile.TemporaryDirectory()
        self.folder = self.scratch.name if storage == "folder" else None
        frames = {"obs": ep.Frames("zstd")} if storage == "frames" else None
        capacity = share * len(self.lanes)
        self.buffer = ep.Buffer(capacity, num_envs, mode, frames=frames, folder=self.folder)
        self.model = Model(len(self.lanes), share, discounts)
        self.numbers, self.resetting = itertools.count(), set()
        self.priorities, self.given, self.handed_out = {}, [], set()
        self.not_rolled_out = [[] for _ in self.lanes]
        by = ep.Prioritized(alpha=1, beta=1, epsilon=0)
        self.prioritized = ep.Sampler(self.buffer, watched[0][0], by, watched[0][1], seed=0)
        by = ep.Prioritized(fresh_first=True)
        self.fresh = ep.Sampler(self.buffer, watched[1][0], by, watched[1][1], seed=0)
        self.lasting = ep.Sampler(self.buffer, watched[0][0], None, watched[0][1], seed=0)
        if started:
            self.start_lanes(self.lanes, None)

    def teardown(self):
        if hasattr(self, "scratch"):
            self.scratch.cleanup()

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
        self.priorities[step_id] = None
        self.not_rolled_out[step_id % len(self.lanes)].append(step_id)
        return step_id

    def give_first_priorities(self):
        """A sampler that is used gives new steps the largest priority of the buffer's last turn."""
        since = len(self.priorities) - self.buffer.capacity
        top = max([1.0, *(priority for when, priority in self.given if when > since)])
        self.priorities = {i: top if p is None else p for i, p in self.priorities.items()}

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
                self.add_once(data, *self.choose(data, self.ready()), refused_first)

    @precondition(ready)
    @rule(data=st.data(), length=st.sampled_from([1, 2, 3, 6, 13]), as_list=st.booleans())
    def a_block_equals_its_adds(self, data, length, as_list):
        lanes, envs = self.choose(data, self.ready())
        known = None if as_list else data.draw(st.booleans())
        buffer, self.buffer = self.buffer, copy.copy(self.buffer)
        steps, ids = [], []
        while len(steps) < length and set(lanes) <= set(self.ready()):
            steps.append(self.add_once(data, lanes, envs, False, known))
            ids.append(self.buffer.last_ids)
        info = [step.pop("info") for step in steps]
        if not as_list:
            finals = np.array([each.get("final_obs") for each in info]) if known else None
            info = {"final_obs": finals} if self.mode == "same_step" else None
        block = {name: np.array([step[name] for step in steps]) for name in steps[0]}
        with pytest.raises(ValueError, match="reward"):
            buffer.add_rollout(**block | {"reward": block["reward"] * np.nan}, info=info, envs=envs)
        assert buffer.add_rollout(**block, info=info, envs=envs).tolist() == np.array(ids).tolist()
        assert buffer.last_ids.tolist() == ids[-1].tolist()
        assert np.array_equal(
            *(each.locate(list(self.priorities)) for each in (buffer, self.buffer))
        )
        self.buffer = buffer

    def add_once(self, data, lanes, envs, refused_first, known=None):
        known = self.mode != "same_step" or (data.draw(st.booleans()) if known is None else known)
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
        return step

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
        fits = sum(lengths) <= self.buffer.capacity - len(self.buffer)
        try:
            ids = self.buffer.extend(given.as_episodes())
        except ValueError as error:
            assert fits and len(self.lanes) > 1 and "would not all be kept" in str(error)
            return
        assert not fits or (self.buffer.locate(ids)[0] >= 0).all()
        ids = iter(ids.tolist())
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
        self.not_rolled_out = [[] for _ in self.lanes]

    @precondition(lambda self: self.priorities)
    @rule(length=st.integers(1, 7))
    def a_rollout_hands_out_each_step_once(self, length):
        stored = self.model.stored_steps()
        if not all(step_id in stored for ids in self.not_rolled_out for step_id in ids):
            with pytest.raises(ValueError, match="capacity must be at least"):
                self.buffer.rollout(length)
            return
        rollout = self.buffer.rollout(length)
        for lane, waiting in enumerate(self.not_rolled_out):
            taken, waiting[:] = waiting[:length], waiting[length:]
            rows = [self.rollout_row(*stored[i], i == taken[-1]) for i in taken]
            for name, values in rollout.items():
                padding = [-1 if name == "step_id" else 0] * (length - len(rows))
                assert values[:, lane].tolist() == [row[name] for row in rows] + padding, name

    @staticmethod
    def rollout_row(episode, t, is_last):
        row = episode.row(t)
        mask = not (row["truncated"] and not episode.known)
        bootstrap = mask and not row["terminated"] and (row["truncated"] or is_last)
        return row | {"is_first": t == 0, "mask": mask, "bootstrap": bootstrap}

    @rule(through_file=st.booleans())
    def copy(self, through_file):
        samplers = (self.prioritized, self.fresh, self.lasting)
        if through_file:
            ep.save(Path(self.scratch.name, "run.h5"), samplers)
            copies = ep.load(Path(self.scratch.name, "run.h5"), folder=self.folder)
        else:
            copies = pickle.loads(pickle.dumps(samplers))
        assert copies[0].source.last_ids.tolist() == self.buffer.last_ids.tolist()
        if self.lasting.can_sample():
            self.give_first_priorities()
            for original, restored in zip(samplers[::2], copies[::2]):
                assert original.sample(9)["id"].tolist() == restored.sample(9)["id"].tolist()
        self.prioritized, self.fresh, self.lasting = copies
        self.buffer = self.lasting.source

    @precondition(lambda self: self.priorities)
    @rule(data=st.data())
    def update_and_write(self, data):
        ids = data.draw(st.lists(st.sampled_from([-1, *list(self.priorities)[-12:]]), max_size=6))
        values = [data.draw(st.sampled_from([0.0, 0.25, 1.0, 8.0])) for _ in ids]
        stored = self.model.stored_steps()
        self.give_first_priorities()
        kept = [(value, step_id) for value, step_id in zip(values, ids) if step_id in stored]
        assert self.prioritized.update(ids, values) == len(kept)
        assert self.buffer.write(ids, reward=[step_id % 3 for step_id in ids]) == len(kept)
        for value, step_id in sorted(kept):
            self.priorities[step_id] = value
            self.given.append((len(self.priorities), value))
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
        self.give_first_priorities()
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
        assert broken_invariants(self.buffer.store) == []
        assert seen_in_buffer(self.buffer) == seen_in_model(self.model, self.resetting)
        stored = self.model.stored_steps()
        timesteps = [stored[i][1] if i in stored else -1 for i in self.priorities]
        assert self.buffer.locate(list(self.priorities))[1].tolist() == timesteps


TestBufferMachine = BufferMachine.TestCase
TestBufferMachine.settings = settings(stateful_step_count=30)
