"""python -m benchmarks.publish FILE: put the results kept by --json into the docs and the chart."""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks import harness

ROOT = Path(__file__).parent.parent
BEGIN, END = "<!-- results -->", "<!-- end of results -->"
HEADLINES = [
    ("sampling", "windows, 256 x 32"),
    ("sampling", "transitions, 256"),
    ("sampling", "3-step transitions, 256"),
    ("sampling", "prioritized sample + update, 256, exponential"),
    ("feeding", "add one step"),
    ("feeding", "add, 64 environments"),
    ("tf", "load a gzip D4RL file"),
    ("tf", "episode statistics, 64 environments"),
]


def put_tables(results, page):
    tables = [
        "\n".join([harness.heading(name, suite["about"]), *map(harness.line, suite["rows"])])
        for name, suite in results.items()
    ]
    text = page.read_text("utf-8")
    parts = [text[: text.index(BEGIN)] + BEGIN, *tables, text[text.index(END) :]]
    page.write_text("\n\n".join(parts), "utf-8")


def draw_chart(results, path):
    """Where a job is timed on several sources, the slowest is drawn."""
    rows = [
        next(row for row in results[suite]["rows"] if row["name"] == name)
        for suite, name in HEADLINES
    ]
    ratios = [min(harness.ratios(row)) for row in rows]
    peers = [min(row["peers"], key=row["peers"].get) for row in rows]
    figure = Figure((8, 3), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a6f97" if ratio >= 1 else "#b5523b" for ratio in ratios]
    bars = axes.barh([row["name"] for row in rows], ratios, color=colours)
    axes.bar_label(bars, [f"{r:.1f}x {peer}" for r, peer in zip(ratios, peers)], padding=4)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set(xlabel="speed over the fastest peer, on our slowest source")
    axes.set_xlim(0, 1.4 * max(ratios))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "episodic"}):
        figure.savefig(path, metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))


if __name__ == "__main__":
    kept = json.loads(Path(sys.argv[1]).read_text())
    put_tables(kept, ROOT / "docs/performance.md")
    draw_chart(kept, ROOT / "docs/speed.svg")
