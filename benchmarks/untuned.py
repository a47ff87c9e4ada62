"""Inputs that nothing was tuned to. Our figures are for Episodes and a 64-environment Buffer."""

import subprocess
import sys
from functools import partial

import episodic as ep
from benchmarks import sampling, workload
from benchmarks.harness import Job, SelfTimed
from benchmarks.workload import Workload

TWO = {"Episodes": 0, "Buffer of 64": 64}
ONE_LANE = {"Episodes": 0, "Buffer of 1": None}

LOADS = {
    "1 number": Workload(obs_shape=(1,)),
    "100 KB": Workload(4096, (100_000,), "uint8", 40, 60),
    "dict of 20": Workload(200_000, (4,), obs_parts=20),
    "episodes of 1": Workload(shortest=1, longest=1),
    "episodes of 10 to 40": Workload(shortest=10, longest=40),
    "one episode of 10^6 (Buffer of 1)": Workload(shortest=10**6, longest=10**6),
    "half full": Workload(500_000, room=2),
    "10^7 steps": Workload(10**7),
}

FRESH_PROCESS = """
import sys, time
from benchmarks import sampling
from benchmarks.harness import Call, Timing
job = eval(sys.argv[1])
print(Timing().seconds_per_call(Call(getattr(job, sys.argv[2])[sys.argv[3]]()), 2000))
"""


def in_fresh_process(name, expression, peer):
    """The first 2,000 calls of a new process, where the allocator has no history."""

    def timed(group, label):
        command = [sys.executable, "-c", FRESH_PROCESS, expression, group, label]
        return float(subprocess.run(command, capture_output=True, text=True, check=True).stdout)

    ours = {label: lambda label=label: SelfTimed(partial(timed, "ours", label)) for label in TWO}
    return Job(
        f"{name}, fresh process",
        ours,
        {peer: lambda: SelfTimed(partial(timed, "peers", peer))},
        rounds=3,
    )


def growth(name, view, by, small, large):
    """A sample right after an add, on a large buffer beside the same on a small one."""
    call = sampling.sampling(view, 32, by=by)
    both = [
        sampling.ours(call, load, adding=True, sources={"": None})[""] for load in (large, small)
    ]
    return Job(name, {"": both[0]}, {"ourselves, small": both[1]}, target=0.5)


def jobs():
    for batch in (1, 65_536):
        yield sampling.transitions(batch, sources=TWO)
    yield sampling.windows(1, 16, sources=TWO)
    yield sampling.windows(4096, 16, sources=TWO)
    yield sampling.windows(32, 512, sources=TWO)
    roomy = Workload(shortest=50, longest=200)
    yield sampling.transitions(256, load=roomy, note=" (Buffer of 4,096)", sources={"": 4096})
    yield sampling.windows(64, 16, load=roomy, note=" (Buffer of 4,096)", sources={"": 4096})
    for name, load in LOADS.items():
        workload.forget()
        options = {
            "load": load,
            "note": f", {name}",
            "sources": ONE_LANE if "Buffer" in name else TWO,
        }
        yield sampling.transitions(32 if name == "100 KB" else 256, **options)
        if load.longest > 16:
            yield sampling.windows(4 if name == "100 KB" else 64, 16, **options)
    workload.forget()

    yield in_fresh_process("windows, 256 x 32", "sampling.windows(256, 32)", "pasted")
    yield in_fresh_process("transitions, 4,096", "sampling.transitions(4096)", "pasted")
    yield in_fresh_process("frames, batch 32", "sampling.frames(False)", "pasted")

    steps = [Workload(size, (1,)) for size in (10**4, 10**7)]
    counts = [Workload(5 * size, (1,), shortest=4, longest=6) for size in (10**2, 10**6)]
    for by in ("length", "uniform", "episode", ep.Prioritized()):
        label = by if isinstance(by, str) else "priority"
        yield growth(f"growth by {label}: 10^7 steps beside 10^4", ep.Windows(4), by, *steps)
        yield growth(f"growth by {label}: 10^6 episodes beside 10^2", ep.Windows(4), by, *counts)
