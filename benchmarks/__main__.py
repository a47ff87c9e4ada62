"""python -m benchmarks [SUITE ...] [-k TEXT] [--quick] [--best] [--cpu] [--json FILE]"""

import argparse
import importlib
import json
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path

from benchmarks import harness, tables, workload
from benchmarks.options import parse, silence_notices

SUITES = (
    "loops",
    "sampling",
    "feeding",
    "features",
    "processes",
    "untuned",
    "operations",
    "files",
    "folders",
    "robot_files",
    "datasets",
    "metrics",
    "adapters",
)


@contextmanager
def noting_failure(name, failed):
    """Prints an error and adds `name` to `failed`, so that the other jobs still run."""
    try:
        yield
    except Exception:
        failed.append(name)
        print(f"{name} failed:\n{traceback.format_exc(limit=-3)}", file=sys.stderr, flush=True)


def run_suite(name, options, earlier, skipped, failed):
    """The suite's results. A job that `-k` leaves out keeps its row from the `earlier` results."""
    suite, rows = importlib.import_module(f"benchmarks.{name}"), []
    print(f"\n{tables.heading(name, suite.__doc__)}", flush=True)
    for job in suite.jobs():
        if options.k not in job.name:
            rows += [row for row in earlier.get("rows", ()) if row["name"] == job.name]
            continue
        with noting_failure(job.name, failed):
            if row := harness.measure(job, skipped, options.timing):
                rows.append(row)
                print(tables.line(row), flush=True)
    return {"about": suite.__doc__, "rows": rows}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("--json", type=Path, help="keep the rows in this file, by suite")
    options = parse(parser, SUITES)
    silence_notices()

    skipped, failed = set(), []
    results = json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    for name in options.suites:
        with noting_failure(f"the suite {name}", failed):
            results[name] = run_suite(name, options, results.get(name, {}), skipped, failed)
            if options.json:
                options.json.write_text(json.dumps(results))
        workload.forget()
    if skipped:
        print("\nSkipped, as they are not installed:", ", ".join(sorted(skipped)))
    if failed:
        sys.exit(f"\nFailed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
