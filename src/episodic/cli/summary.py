"""The facts that `episodic info` shows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import Array
from episodic.sources.episodes import Episodes


def scalar_returns(data: Episodes) -> Array | None:
    """The returns, if there are episodes and the reward is one number for each step."""
    reward = data.parts.columns.get(("reward",))
    if reward is None or reward.ndim != 1 or reward.dtype.kind not in "biuf" or not len(data):
        return None
    with np.errstate(invalid="ignore"):
        return data.returns()


def facts(data: Episodes, format: str) -> dict[str, Any]:
    """Plain JSON values; None stands for a figure that is missing or not finite."""
    columns, sizes = data.parts.columns, data.sizes()
    terminated = int(np.count_nonzero(columns["terminated",][data.offsets[1:] - 1]))
    return {
        "format": format,
        "episodes": len(data),
        "steps": data.num_steps,
        "bytes": sum(stored for stored, _ in sizes.values()),
        "decoded_bytes": sum(decoded for _, decoded in sizes.values()),
        "sizes": {name: {"stored": a, "decoded": b} for name, (a, b) in sizes.items()},
        "fields": {
            nest.name_of(path): {"shape": list(c.shape[1:]), "dtype": str(c.dtype)}
            for path, c in columns.items()
        },
        "lengths": _statistics(data.lengths if len(data) else None),
        "returns": _statistics(scalar_returns(data)),
        "endings": {
            "terminated": terminated,
            "truncated": len(data) - terminated,
            "unknown_final_obs": int(np.count_nonzero(~data.final_obs_known)),
        },
        "per_episode": [nest.name_of(path) for path in nest.flatten(data.per_episode)],
        "metadata": list(data.metadata),
    }


def _statistics(values: Array | None) -> dict[str, float | None] | None:
    if values is None:
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        ordered = np.sort(values)
        median = ordered[(len(values) - 1) // 2] / 2 + ordered[len(values) // 2] / 2
        figures = {
            "min": values.min(),
            "median": median,
            "mean": values.mean(),
            "max": values.max(),
            "std": values.std(),
        }
    return {
        name: figure.item() if np.isfinite(figure) else None for name, figure in figures.items()
    }


def _sizes(stored: int, decoded: int) -> str:
    if stored >= decoded:
        return f"{stored / 1e6:,.1f} MB"
    return f"{stored / 1e6:,.1f} MB stored, {decoded / 1e6:,.1f} MB decoded"


def lines(name: str, facts: dict[str, Any]) -> Iterator[str]:
    yield f"{name} ({facts['format']})"
    size = _sizes(facts["bytes"], facts["decoded_bytes"])
    yield f"{facts['episodes']:,} episodes, {facts['steps']:,} steps, {size}"
    yield ""
    width = min(40, max(map(len, facts["fields"])))
    for field, about in facts["fields"].items():
        stored, decoded = facts["sizes"][field].values()
        size = f"  {_sizes(stored, decoded)}" if stored < decoded else ""
        yield f"  {field:<{width}}  {about['dtype']}{about['shape'] or ''}{size}"
    yield ""
    for key in ("lengths", "returns"):
        if facts[key]:
            figures = (
                f"{label} {'not finite' if value is None else format(value, ',.6g')}"
                for label, value in facts[key].items()
            )
            yield f"{key:<9}{', '.join(figures)}"
    yield "endings  {terminated:,} terminated, {truncated:,} truncated".format(**facts["endings"])
    if facts["per_episode"]:
        yield f"for each episode: {', '.join(facts['per_episode'])}"
    if facts["metadata"]:
        yield f"metadata {', '.join(facts['metadata'])}"
    for finding in facts.get("findings", ()):
        yield f"{finding['level']:<9}{finding['what']}"
    if facts.get("findings"):
        yield "`episodic check` says what to do about these."
