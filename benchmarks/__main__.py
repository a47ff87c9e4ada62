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
    "untuned",
    "operations",
    "files",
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


def run_suite(name, options, skipped, failed):
    suite, rows = importlib.import_module(f"benchmarks.{name}"), []
    print(f"\n{tables.heading(name, suite.__doc__)}", flush=True)
    for job in suite.jobs():
        if options.k in job.name:
            with noting_failure(job.name, failed):
                if row := harness.measure(job, skipped, options.timing):
                    rows.append(row)
                    print(tables.line(row), flush=True)
    return {"about": suite.__doc__, "rows": rows}


def keep(path, name, suite, whole):
    """A whole suite replaces the one in the file. A part of one replaces only its own rows."""
    kept = json.loads(path.read_text()) if path.exists() else {}
    earlier = [] if whole or name not in kept else kept[name]["rows"]
    rows = {row["name"]: row for row in earlier + suite["rows"]}
    path.write_text(json.dumps(kept | {name: suite | {"rows": list(rows.values())}}))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("--json", type=Path, help="keep the rows in this file, by suite")
    options = parse(parser, SUITES)
    silence_notices()

    skipped, failed = set(), []
    for name in options.suites:
        with noting_failure(f"the suite {name}", failed):
            suite = run_suite(name, options, skipped, failed)
            if options.json:
                keep(options.json, name, suite, whole=not options.k)
        workload.forget()
    if skipped:
        print("\nSkipped, as they are not installed:", ", ".join(sorted(skipped)))
    if failed:
        sys.exit(f"\nFailed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
