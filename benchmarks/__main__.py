"""python -m benchmarks [SUITE ...] [-k TEXT] [--json FILE]"""

import argparse
import importlib
import json
import logging
import warnings
from pathlib import Path

from benchmarks import harness, peers, workload

SUITES = ("sampling", "feeding", "untuned", "operations", "files", "metrics", "adapters")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join((*SUITES, "tf")))
    parser.add_argument("-k", default="", help="only the jobs whose names contain this")
    parser.add_argument("--json", type=Path, help="keep the rows in this file, by suite")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")  # the peers' notices would break up the table

    skipped = set()
    for name in options.suites or SUITES:
        suite, rows = importlib.import_module(f"benchmarks.{name}"), []
        print(f"\n{harness.heading(name, suite.__doc__)}", flush=True)
        for job in suite.jobs():
            if options.k in job.name and (row := harness.measure(job, skipped)):
                rows.append(row)
                print(harness.line(row), flush=True)
        workload.forget()
        peers.forget()
        if options.json:
            kept = json.loads(options.json.read_text()) if options.json.exists() else {}
            options.json.write_text(
                json.dumps(kept | {name: {"about": suite.__doc__, "rows": rows}})
            )
    if skipped:
        print("\nSkipped, as they are not installed:", ", ".join(sorted(skipped)))


main()
