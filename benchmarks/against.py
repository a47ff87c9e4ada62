"""python -m benchmarks.against DIR [SUITE ...] [-k TEXT]: our time over that of another checkout.

Each source tree has a worker process. Both run this checkout's jobs, without the peers, and take
turns round by round. The exit status is 1 if a row is marked as slower, or if a job fails here.
"""

import argparse
import gc
import importlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import harness, tables
from benchmarks.options import parse, silence_notices

ROOT = Path(__file__).parent.parent
SLOWER = 1.10


class Contenders:
    """What a worker holds: the jobs of one suite, and the one call of ours that is being timed."""

    def __init__(self, source):
        sys.path.insert(0, str(source))
        os.environ["PYTHONPATH"] = str(source)  # for the jobs that start a process
        silence_notices()
        self.jobs = self.job = self.call = self.count = None

    def open_suite(self, name):
        importlib.import_module("benchmarks.workload").forget()
        self.jobs = iter(importlib.import_module(f"benchmarks.{name}").jobs())

    def next_job(self, timing):
        """The next job's name, labels and rounds, or None after the last."""
        self.job = next(self.jobs, None)
        return self.job and (self.job.name, list(self.job.ours), timing.rounds(self.job))

    def set_up(self, label, timing):
        self.call = None  # frees the last buffer before the next is filled
        self.call = harness.as_call(self.job.ours[label]())
        self.count = timing.calls_per_round(self.call)
        gc.collect()

    def time_round(self, timing):
        return timing.seconds_per_call(self.call, self.count)


def start_worker(source):
    global contenders
    contenders = Contenders(source)


def call_in_worker(method, *arguments):
    return getattr(contenders, method)(*arguments)


class Worker(ProcessPoolExecutor):
    """A new process that imports episodic from a checkout."""

    def __init__(self, checkout):
        context = multiprocessing.get_context("spawn")
        super().__init__(1, context, start_worker, (checkout.resolve() / "src",))

    def ask(self, method, *arguments):
        return self.submit(call_in_worker, method, *arguments).result()


def compare(old, new, label, rounds, timing):
    """The cells for the old time, the new time and their ratio, and whether all is well."""
    try:
        new.ask("set_up", label, timing)
    except Exception as error:
        return ["", f"failed: {error!r}", ""], False
    try:
        old.ask("set_up", label, timing)
    except Exception as error:  # usually a feature that is newer than that checkout
        return [f"cannot run: {error!r}", "", ""], True
    times = [[side.ask("time_round", timing) for side in (old, new)] for _ in range(rounds)]
    before, after = map(timing.summary, zip(*times))
    slower = after / before > SLOWER
    ratio = f"**{after / before:.2f}** slower" if slower else f"{after / before:.2f}"
    return [tables.shown(before), tables.shown(after), ratio], not slower


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against")
    parser.add_argument("checkout", type=Path, metavar="DIR", help="the older checkout")
    options = parse(parser, ("sampling", "feeding"))
    if not (options.checkout / "src/episodic").is_dir():
        parser.error(f"{options.checkout} has no src/episodic; give the root of a checkout")

    marked, timing = 0, options.timing
    with Worker(options.checkout) as old, Worker(ROOT) as new:
        for suite in options.suites:
            print(f"\n### {suite}\n\n| job | old | new | new / old |\n|---|---|---|---|")
            old.ask("open_suite", suite)
            new.ask("open_suite", suite)
            while job := new.ask("next_job", timing):
                old.ask("next_job", timing)
                name, labels, rounds = job
                for label in labels if options.k in name else ():
                    cells, is_well = compare(old, new, label, rounds, timing)
                    marked += not is_well
                    title = f"{name} ({label})" if label else name
                    print(f"| {' | '.join([title, *cells])} |", flush=True)
    if marked:
        sys.exit(f"\nRows that failed or took over {SLOWER:.2f} times as long: {marked}")


if __name__ == "__main__":
    main()
