"""Timing contenders in turn, in one process, and printing the table."""

import gc
import statistics
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass, field

ROUNDS = 15
ROUND_SECONDS = 0.02


@dataclass
class Call:
    """`run` is timed. `between` is called before each run, off the clock."""

    run: Callable
    between: Callable | None = None


class SelfTimed(Call):
    """`run` returns its own seconds per call."""


@dataclass
class Job:
    """`ours` and `peers` map a label to a function that sets a contender up and returns its call.

    `target` is the wanted ratio of the fastest peer's time to ours; or else we may take an
    `allowance` of seconds longer. A floor is timed and shown, but does only part of the job, so it
    is no peer. With `memory`, the peak of allocated bytes is shown too.
    """

    name: str
    ours: dict
    peers: dict
    target: float = 1.0
    floors: dict = field(default_factory=dict)
    rounds: int = ROUNDS
    allowance: float = 0.0
    memory: bool = False


def environments(count):
    return f"{count:,} environment{'s' * (count > 1)}"


def seconds_per_call(call, count):
    run, between, clock = call.run, call.between, time.perf_counter
    if isinstance(call, SelfTimed):
        return run()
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


def race(calls, rounds=ROUNDS):
    """The median seconds of each call, over rounds in which they take turns."""
    counts = {}
    for label, call in calls.items():
        if isinstance(call, SelfTimed):
            counts[label] = 1
            continue
        first = seconds_per_call(call, 1)  # compiles and warms up
        once = seconds_per_call(call, 5 if first < 0.05 else 1)
        counts[label] = max(1, min(int(ROUND_SECONDS / once), 5000))
    times = {label: [] for label in calls}
    gc.collect()
    for _ in range(rounds):
        for label, call in calls.items():
            times[label].append(seconds_per_call(call, counts[label]))
    return {label: statistics.median(seconds) for label, seconds in times.items()}


def measure(job, skipped):
    """The job's row of results, or None if it has no peer here. Notes missing ones in `skipped`."""
    calls = {}
    for group in ("peers", "ours", "floors"):
        for label, set_up in getattr(job, group).items():
            try:
                call = set_up()
            except ModuleNotFoundError as error:
                skipped.add(f"{label or job.name} (no module {error.name})")
                continue
            calls[group, label] = call if isinstance(call, Call) else Call(call)
        if not any(kind == group for kind, _ in calls) and group != "floors":
            return None
    row = {"name": job.name, "target": job.target, "allowance": job.allowance}
    row |= {"ours": {}, "peers": {}, "floors": {}}
    for (group, label), seconds in race(calls, job.rounds).items():
        row[group][label] = seconds
    if job.memory:
        row["peaks"] = [peak_bytes(call) for _, call in sorted(calls.items())]
    return row


def peak_bytes(call):
    tracemalloc.start()
    call.run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def shown(seconds):
    for unit, scale in (("s", 1), ("ms", 1e3), ("µs", 1e6)):
        if seconds * scale >= 1 or unit == "µs":
            value = seconds * scale
            return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def ratios(row):
    return [min(row["peers"].values()) / seconds for seconds in row["ours"].values()]


HEADER = "| job | ours | peers, fastest first | ratio | target |\n|---|---|---|---|---|"


def heading(suite, about):
    return f"### {suite}\n\n{about}\n\n{HEADER}"


def line(row):
    """A row of the Markdown table. A ratio below its target is in bold."""
    peers = sorted(row["peers"].items(), key=lambda item: item[1])
    listed = ", ".join(f"{label} {shown(seconds)}" for label, seconds in peers)
    listed += "".join(f"; floor: {label} {shown(time)}" for label, time in row["floors"].items())
    ours = " / ".join(map(shown, row["ours"].values()))
    if "peaks" in row:
        ours += f", peak {row['peaks'][0] / 1e6:,.0f} MB"
        listed += f", peak {row['peaks'][1] / 1e6:,.0f} MB"
    least = peers[0][1] / (peers[0][1] + row["allowance"]) * row["target"]
    marked = [f"{r:.2f}" if r < 10 else f"{r:.0f}" for r in ratios(row)]
    marked = [text if r >= least else f"**{text}**" for text, r in zip(marked, ratios(row))]
    target = f"+{shown(row['allowance'])}" if row["allowance"] else f"{row['target']:.2g}"
    return f"| {row['name']} | {ours} | {listed} | {' / '.join(marked)} | {target} |"
