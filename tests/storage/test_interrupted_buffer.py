"""Wherever Ctrl-C or a saving signal handler lands, a buffer is as it was or as it will be."""

import copy
import itertools
import pickle
import random
import signal

import numpy as np
import pytest
from agreement import seen_in_buffer, seen_in_model
from interrupting import ctrl_c, run_until_line, works_in_another_thread
from model import Model
from support import model_of

import episodic as ep
from episodic.storage.invariants import broken_invariants


class Run:
    """A buffer and the list model. Each method changes the model at once, and returns the call
    that does the same to the buffer."""

    def __init__(self, num_envs, mode, share=4, **options):
        self.lanes, self.mode, self.is_batched = range(num_envs or 1), mode, bool(num_envs)
        self.buffer = ep.Buffer(share * len(self.lanes), num_envs, mode, **options)
        self.model, self.resetting = Model(len(self.lanes), share), set()
        self.numbers, self.added = itertools.count(), [0 for _ in self.lanes]

    def expected(self):
        return seen_in_model(self.model, self.resetting)

    def shaped(self, values):
        return np.array(values) if self.is_batched else values[0]

    def begin(self, lane):
        number = next(self.numbers)
        self.model.start(lane, number)
        return 1000 * number

    def next_id(self, lane):
        self.added[lane] += 1
        return (self.added[lane] - 1) * len(self.lanes) + lane

    def start(self):
        obs, self.resetting = self.shaped([self.begin(lane) for lane in self.lanes]), set()
        return lambda: self.buffer.start(obs)

    def step(self, ending):
        rows = []
        for lane in self.lanes:
            if lane in self.resetting:
                self.resetting.remove(lane)
                rows.append((0, self.begin(lane), 0.0, False, False, 0))
                continue
            episode, ends = self.model.open_episode(lane), lane in ending
            obs = episode.obs(len(episode.steps))
            self.model.add(lane, self.next_id(lane), 1.0, 1.0, ends, ends)
            shown = self.begin(lane) if ends and self.mode == "same_step" else obs + 1
            self.resetting |= {lane} if ends and self.mode == "next_step" else set()
            rows.append((-obs, shown, 1.0, ends, False, obs + 1))
        return [self.shaped(column) for column in zip(*rows)]

    def info(self, finals):
        return {"final_obs": finals} if self.mode == "same_step" else None

    def add(self, ending=()):
        *step, finals = self.step(ending)
        return lambda: self.buffer.add(*step, self.info(finals))

    def add_rollout(self, endings):
        *block, finals = map(np.array, zip(*[self.step(ending) for ending in endings]))
        return lambda: self.buffer.add_rollout(*block, self.info(finals))

    def extend(self):
        given = model_of([2, 3], ["terminated", "truncated?"])
        for episode in given.episodes:
            episode.number = next(self.numbers)
            self.model.start(0, episode.number)
            for t, step in enumerate(episode.steps, 1):
                ending = (step["terminated"], t == len(episode.steps), episode.known)
                self.model.add(0, self.next_id(0), step["reward"], 1.0, *ending)
        data = given.as_episodes()
        return lambda: self.buffer.extend(data)

    def write(self):
        stored = self.model.stored_steps()
        for episode, t in stored.values():
            episode.steps[t]["reward"] = 7.0
        return lambda: self.buffer.write(list(stored), reward=np.full(len(stored), 7.0))

    def clear(self):
        self.model.clear()
        return self.buffer.clear


def adds(count):
    return [("add",)] * count


STARTED = [("start",), *adds(7)]
# The environments and the mode, the calls that prepare the buffer, and the one that is stopped.
CASES = {
    "first start": (2, "next_step", [], ("start",)),
    "first add": (2, "next_step", [("start",)], ("add",)),
    "steady add of one": (None, "disabled", STARTED, ("add",)),
    "steady add of two": (2, "next_step", STARTED, ("add",)),
    "add that wraps": (2, "next_step", [("start",), *adds(5)], ("add",)),
    "add that ends": (None, "disabled", STARTED, ("add", [0])),
    "add with a reset": (2, "next_step", [*STARTED, ("add", [0])], ("add", [1])),
    "add that grows the table": (
        7,
        "same_step",
        [("start",), ("add", range(7))],
        ("add", range(7)),
    ),
    "start in mid-episode": (2, "disabled", STARTED, ("start",)),
    "add_rollout": (2, "next_step", STARTED, ("add_rollout", [[0], [], [1], [], [], [0]])),
    "extend": (None, "disabled", [*STARTED, ("add", [0])], ("extend",)),
    "write": (2, "same_step", [*STARTED, ("add", [0])], ("write",)),
    "clear": (2, "next_step", [*STARTED, ("add", [0])], ("clear",)),
}
OF_FRAMES = ["first add", "steady add of one", "add with a reset", "extend", "clear"]
RUNS = [
    *((case, "memory") for case in CASES),
    *((case, "frames") for case in OF_FRAMES),
    *((case, "folder") for case in ("steady add of two", "add that grows the table")),
]


def prepared(case, storage, folder):
    """The run, the call to stop, and the run as the model has it before that call."""
    num_envs, mode, earlier, (name, *arguments) = CASES[case]
    options = {"frames": {"frames": {"obs": ep.Frames("zstd")}}, "folder": {"folder": folder}}
    run = Run(num_envs, mode, **options.get(storage, {}))
    for each, *its_arguments in earlier:
        getattr(run, each)(*its_arguments)()
    before = copy.copy(run)
    before.model, before.resetting, before.added = copy.deepcopy(
        (run.model, run.resetting, run.added)
    )
    return run, getattr(run, name)(*arguments), before


def assert_goes_on(run):
    run.start()()
    run.add()()
    assert seen_in_buffer(run.buffer) == run.expected()
    assert broken_invariants(run.buffer.store) == []


@pytest.mark.slow
@pytest.mark.parametrize(("case", "storage"), RUNS)
def test_ctrl_c_at_any_line_leaves_the_old_state_or_the_new(case, storage, tmp_path):
    outcomes = set()
    for line in itertools.count():
        run, call, before = prepared(case, storage, tmp_path)
        if not run_until_line(call, line, ctrl_c):
            break
        assert works_in_another_thread(run.buffer.__len__)
        seen = seen_in_buffer(run.buffer)
        assert seen in (before.expected(), run.expected()), line
        outcomes.add(seen == run.expected())
        assert_goes_on(run if seen == run.expected() else before)
    assert line > 10 and outcomes == {False, True}


@pytest.mark.slow
@pytest.mark.parametrize(("case", "storage"), RUNS)
def test_a_handler_at_any_line_saves_the_old_state_or_the_new(case, storage, tmp_path):
    for line in itertools.count():
        run, call, before = prepared(case, storage, tmp_path)
        saved = []

        def save(buffer=run.buffer, saved=saved, in_file=line % 8 == 0):
            if in_file:
                ep.save(tmp_path / "run.h5", buffer)
            saved.append(ep.load(tmp_path / "run.h5") if in_file else copy.copy(buffer))

        if not run_until_line(call, line, save):
            break
        assert seen_in_buffer(saved[0]) in (before.expected(), run.expected()), line
        assert broken_invariants(saved[0].store) == []
        assert seen_in_buffer(run.buffer) == run.expected()
        assert broken_invariants(run.buffer.store) == []
    assert line > 10


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="there are no timer signals")
@pytest.mark.parametrize(("num_envs", "mode"), [(None, "same_step"), (3, "next_step")])
def test_timer_signals_give_no_wrong_checkpoint_and_hold_no_lock(num_envs, mode):
    choices, run, saved, armed = random.Random(0), Run(num_envs, mode), [], []
    run.start()()

    def handler(*_):
        if armed:
            saved.append(pickle.dumps(run.buffer))
            if armed.pop():
                raise KeyboardInterrupt

    previous, interrupts = signal.signal(signal.SIGALRM, handler), 0
    try:
        while interrupts < 500:
            run.model.episodes = [
                each for each in run.model.episodes if each.stored or not each.finished
            ]
            run.model.lanes = [lane[-5:] for lane in run.model.lanes]
            before = run.expected()
            call = run.add([lane for lane in run.lanes if choices.random() < 0.2])
            try:
                armed.append(choices.random() < 0.5)
                signal.setitimer(signal.ITIMER_REAL, choices.uniform(1e-6, 4e-5))
                call()
                armed.clear()
            except KeyboardInterrupt:
                assert works_in_another_thread(run.buffer.__len__)
                if seen_in_buffer(run.buffer) == before:
                    call()
            if saved:
                interrupts += 1
                assert seen_in_buffer(pickle.loads(saved.pop())) in (before, run.expected())
                assert seen_in_buffer(run.buffer) == run.expected()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
