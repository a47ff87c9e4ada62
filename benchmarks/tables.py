"""Rows of results as Markdown tables."""

HEADER = "| job | ours | peers, fastest first | floor | ratio | target |\n|---|---|---|---|---|---|"


def shown(seconds):
    for unit, scale in (("s", 1), ("ms", 1e3), ("µs", 1e6)):
        if seconds * scale >= 1 or unit == "µs":
            value = seconds * scale
            return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def fastest_peer(row):
    return min(row["peers"], key=row["peers"].get)


def ratio(row, seconds=None):
    """The fastest peer's time over `seconds`, which is by default that of our slowest source."""
    return min(row["peers"].values()) / (seconds or max(row["ours"].values()))


def meets_target(row, seconds):
    limits = []
    if row["target"]:
        peer = row["peers"].get(row["target_peer"]) or min(row["peers"].values())
        limits.append(peer / row["target"] + row["allowance"])
    if row["floor_target"]:
        limits += [floor / row["floor_target"] for floor in row["floors"].values()]
    return any(seconds <= limit for limit in limits)


def target_text(row):
    if row["allowance"]:
        return f"+{shown(row['allowance'])}"
    ways = []
    if row["target"]:
        peer = f" against {row['target_peer']}" if row["target_peer"] else ""
        ways.append(f"{round(row['target'], 2):g}{peer}")
    if row["floor_target"]:
        ways.append(f"{row['floor_target']:g} of the floor")
    return ", or ".join(ways)


def heading(suite, about):
    return f"### {suite}\n\n{about}\n\n{HEADER}"


def line(row):
    """A row of the table. A ratio is in bold where our time misses the target."""

    def time(group, label):
        note = row["notes"][group].get(label)
        return shown(row[group][label]) + (f" ({note})" if note else "")

    def labelled(group):
        labels = sorted(row[group], key=row[group].get)
        return ", ".join(f"{label} {time(group, label)}" for label in labels)

    def marked_ratio(seconds):
        value = ratio(row, seconds)
        text = f"{value:.2f}" if value < 10 else f"{value:.0f}"
        return text if meets_target(row, seconds) else f"**{text}**"

    ours = " / ".join(time("ours", label) for label in row["ours"])
    ratios = " / ".join(map(marked_ratio, row["ours"].values()))
    cells = [row["name"], ours, labelled("peers"), labelled("floors"), ratios, target_text(row)]
    return f"| {' | '.join(cells)} |"
