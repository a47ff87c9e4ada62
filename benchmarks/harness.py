"""What a job is, and how its contenders are timed in turn, in one process."""

import gc
import statistics
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass, field

ROUNDS = 15
ROUND_SECONDS = 0.02
FLOOR = "tuned NumPy"


@dataclass
class Call:
    """`run` is timed. `between` is called before each run, off the clock. `step_bytes`, the memory
    that the contender takes for each stored step, is shown beside its time."""

    run: Callable
    between: Callable | None = None
    step_bytes: float | None = None


class SelfTimed(Call):
    """`run` returns its own seconds per call."""


@dataclass
class Job:
    """`ours`, `peers` and `floors` map a label to a function that sets a contender up and returns
    its call. A floor checks nothing and does only part of the job, so it is no peer.

    `target` is the wanted ratio of a peer's time to ours. That peer is the fastest, unless
    `target_peer` names one. The target is also met within an `allowance` of extra seconds, or at
    `floor_target` times the floor's speed; with a `target` of None, only the floor counts.

    With `memory`, the peak of allocated bytes is shown. With `on_page`, the row is published in
    docs/performance.md, where every loss to a peer is listed in any case.
    """

    name: str
    ours: dict
    peers: dict
    target: float | None = 1.0
    floors: dict = field(default_factory=dict)
    rounds: int = ROUNDS
    allowance: float = 0.0
    memory: bool = False
    target_peer: str | None = None
    floor_target: float | None = None
    on_page: bool = False


@dataclass(frozen=True)
class Timing:
    """How calls are timed. CPU time and the best round both suffer less on a busy machine."""

    cpu: bool = False
    best: bool = False
    quick: bool = False

    def __str__(self):
        summary = "the fastest round" if self.best else "the median round"
        clock = "CPU time" if self.cpu else "the wall clock"
        return f"{summary} of a {'quick' if self.quick else 'full'} run, by {clock}"

    def rounds(self, job):
        return max(1, job.rounds // 3) if self.quick else job.rounds

    def summary(self, seconds):
        return min(seconds) if self.best else statistics.median(seconds)

    def seconds_per_call(self, call, count):
        if isinstance(call, SelfTimed):
            return call.run()
        run, between = call.run, call.between
        clock = time.process_time if self.cpu else time.perf_counter
        if between is None:
            began = clock()
            for _ in range(count):
                run()
            return (clock() - began) / count
        total = 0.0
        for _ in range(count):
            between()
            began = clock()
            run()
            total += clock() - began
        return total / count

    def calls_per_round(self, call):
        """Warms the call up, and returns how many of it fill a round."""
        if isinstance(call, SelfTimed):
            return 1
        first = self.seconds_per_call(call, 1)  # this one may compile
        once = self.seconds_per_call(call, 5 if first < 0.05 else 1)
        return max(1, min(int(ROUND_SECONDS / max(once, 1e-9)), 5000))


def environments(count):
    return f"{count:,} environment{'s' * (count > 1)}"


def as_call(call):
    return call if isinstance(call, Call) else Call(call)


def race(calls, rounds, timing):
    """The seconds of each call, over rounds in which they take turns."""
    counts = {label: timing.calls_per_round(call) for label, call in calls.items()}
    times = {label: [] for label in calls}
    gc.collect()
    for _ in range(rounds):
        for label, call in calls.items():
            times[label].append(timing.seconds_per_call(call, counts[label]))
    return {label: timing.summary(seconds) for label, seconds in times.items()}


def measure(job, skipped, timing):
    """The job's row of results, or None if a side is not installed. Notes those in `skipped`."""
    calls = {}
    for group in ("peers", "ours", "floors"):
        for label, set_up in getattr(job, group).items():
            try:
                calls[group, label] = as_call(set_up())
            except ModuleNotFoundError as error:
                if (error.name or "").startswith(("episodic", "benchmarks")):
                    raise
                skipped.add(f"{label or job.name} (no module {error.name})")
        if not any(kind == group for kind, _ in calls) and group != "floors":
            return None
    settings = ("name", "target", "allowance", "target_peer", "floor_target", "on_page")
    row = {name: getattr(job, name) for name in settings} | {"method": str(timing)}
    row |= {"ours": {}, "peers": {}, "floors": {}, "notes": {"ours": {}, "peers": {}, "floors": {}}}
    for (group, label), seconds in race(calls, timing.rounds(job), timing).items():
        row[group][label], call = seconds, calls[group, label]
        if job.memory:
            row["notes"][group][label] = f"peak {peak_bytes(call.run) / 1e6:,.0f} MB"
        elif call.step_bytes:
            row["notes"][group][label] = f"{call.step_bytes:,.0f} B a step"
    return row


def peak_bytes(run):
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
