"""python -m benchmarks.publish FILE: put the results kept by --json into the docs and the chart.

The page gets every row whose job has `on_page`, from whatever suites the file has, and every loss.
"""

import json
import sys
import textwrap
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks import tables
from benchmarks.__main__ import SUITES

ROOT = Path(__file__).parent.parent
BEGIN, END = "<!-- results -->", "<!-- end of results -->"
AHEAD, BEHIND = "#2a6f97", "#b5523b"


def is_loss(row):
    """Whether a peer is faster. A comparison with ourselves, or with an allowance, has no loser."""
    has_rival = not tables.fastest_peer(row).startswith("ourselves") and not row["allowance"]
    return has_rival and tables.ratio(row) < 1


def loss_line(row):
    peer, floor = tables.fastest_peer(row), min(row["floors"].values(), default=None)
    cells = [
        row["name"],
        tables.shown(max(row["ours"].values())),
        f"{peer} {tables.shown(row['peers'][peer])}",
        tables.shown(floor) if floor else "",
        f"{tables.ratio(row):.2f}",
    ]
    return f"| {' | '.join(cells)} |"


def page_text(results):
    order = [name for name in SUITES if name in results]
    order += [name for name in results if name not in SUITES]
    method = results["loops"]["rows"][0]["method"]
    parts, losses = [f"Unless a section says otherwise, each time is {method}."], []
    for name in order:
        rows = results[name]["rows"]
        losses += filter(is_loss, rows)
        if lines := [tables.line(row) for row in rows if row["on_page"]]:
            parts.append("\n".join([tables.heading(name, results[name]["about"]), *lines]))
    count = sum(len(suite["rows"]) for suite in results.values())
    parts.append(
        f"### Every loss\n\nA peer is faster in {len(losses)} of the {count} jobs that were run. "
        "The time is that of our slowest source."
    )
    if losses:
        header = "| job | ours | fastest peer | floor | ratio |\n|---|---|---|---|---|"
        parts.append("\n".join([header, *map(loss_line, sorted(losses, key=tables.ratio))]))
    return "\n\n".join(parts)


def readme_text(loops):
    """What the chart shows, in words."""
    ahead = sorted(tables.ratio(row) for row in loops if not is_loss(row))
    behind = [
        f"{row['name'].partition(':')[0]} ({verdict(row)} as {peer_name(row)})"
        for row in loops
        if is_loss(row)
    ]
    text = f"We are faster than the fastest peer in {len(ahead)} of these {len(loops)} loops"
    text += f", by {ahead[0]:.1f} to {ahead[-1]:.1f} times." if ahead else "."
    if behind:
        text += f" We are slower in the rest: {'; '.join(behind)}."
    return textwrap.fill(text, 100)


def peer_name(row):
    peer = tables.fastest_peer(row)
    return "pasted arrays" if peer == "pasted" else peer


def put(text, path):
    """Replaces what lies between the file's two markers."""
    before, _, rest = path.read_text("utf-8").partition(BEGIN)
    path.write_text(f"{before}{BEGIN}\n\n{text}\n\n{rest[rest.index(END) :]}", "utf-8")


def verdict(row):
    ratio = tables.ratio(row)
    return f"{1 / ratio:.2f}x as slow" if is_loss(row) else f"{ratio:.2f}x as fast"


def draw_chart(loops):
    """Times are relative to each loop's fastest peer's, so every peer's bar has length 1."""
    figure = Figure((9, 0.62 * len(loops) + 0.7), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(loops):
        peer, (floor,) = tables.fastest_peer(row), row["floors"].values()
        bars = [
            ("episodic", max(row["ours"].values()), BEHIND if is_loss(row) else AHEAD),
            (peer_name(row), row["peers"][peer], "#8a8a8a"),
            ("floor", floor, "#d9d9d9"),
        ]
        for shift, (label, seconds, colour) in zip((-0.27, 0, 0.27), bars):
            bar = axes.barh(place + shift, seconds / row["peers"][peer], 0.25, color=colour)
            text, style = f"{label}, {tables.shown(seconds)}", {"color": "#444444"}
            if label == "episodic":
                text, style = f"{text}: {verdict(row)}", {"color": colour, "weight": "bold"}
            axes.bar_label(bar, [text], padding=3, size=8, **style)
    axes.set_yticks(range(len(loops)), [row["name"].replace(": ", "\n") for row in loops], size=9)
    axes.set_xlabel("time over the fastest peer's (shorter is faster)")
    axes.set(xlim=(0, 1.55 * axes.get_xlim()[1]), ylim=(len(loops) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def main(path):
    results = json.loads(Path(path).read_text())
    loops = results.get("loops", {}).get("rows")
    if not loops:
        sys.exit(f"{path} has no loops; add them with: python -m benchmarks loops --json {path}")
    put(page_text(results), ROOT / "docs/performance.md")
    put(readme_text(loops), ROOT / "README.md")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "episodic"}):
        metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        draw_chart(loops).savefig(ROOT / "docs/speed.svg", metadata=metadata)


if __name__ == "__main__":
    main(sys.argv[1])
