"""D4RL's flat layout, in HDF5 or npz, and d3rlpy's variant of it."""

from __future__ import annotations

from typing import Any

import numpy as np

from episodic.formats.containers.hdf5 import plain
from episodic.formats.evidence import Evidence
from episodic.formats.options import LoadOptions
from episodic.formats.reading import fields
from episodic.primitives import nest
from episodic.primitives.arrays import Array
from episodic.primitives.checks import as_array, whole_number
from episodic.sources import assemble
from episodic.sources.episodes import Episodes

NAMES = {
    "observations": "obs",
    "next_observations": "next_obs",
    "actions": "action",
    "rewards": "reward",
    "terminals": "terminated",
    "timeouts": "truncated",
}
REQUIRED = ("observations", "actions", "rewards", "terminals")
ENDS = "episode_terminals"


def resembles(evidence: Evidence) -> bool:
    return evidence.has_keys("observations") or evidence.has_keys("rewards")


def doubt(evidence: Evidence) -> str | None:
    missing = [key for key in REQUIRED if key not in evidence.keys]
    return f"A D4RL file needs {', '.join(missing)}." if missing else None


def read(
    evidence: Evidence,
    options: LoadOptions,
    split: Any = None,
    max_episode_steps: int | None = None,
) -> Episodes:
    arrays, attributes = evidence.arrays, evidence.attributes
    fields.require(arrays, REQUIRED, "a D4RL file")
    if max_episode_steps is not None:
        max_episode_steps = whole_number("max_episode_steps", max_episode_steps)
    steps = {
        path: a
        for path, a in arrays.items()
        if path[0] != "metadata" and (a.shape or path[0] in NAMES)
    }
    about = {
        path[path[0] == "metadata" and len(path) > 1 :]: a
        for path, a in arrays.items()
        if path not in steps
    }
    steps = fields.renamed(steps, NAMES)

    flags = {
        path: steps.pop(path)
        for path in [("terminated",), ("truncated",), (ENDS,)]
        if path in steps
    }
    next_obs = nest.under(steps, "next_obs")
    wanted = options.wanted(path for path in steps if path not in next_obs)
    # Observations also decide where episodes end, which must not depend on `fields`.
    needed = [*wanted, *next_obs, *(nest.under(steps, "obs") if next_obs else ())]
    steps = {path: fields.as_field(steps[path], options) for path in needed} | flags
    count = fields.common_rows(steps.values())

    columns = options.read(steps)
    marked = {str(path[0]): assemble.flag_column(flags[path].name, columns[path]) for path in flags}
    columns.pop((ENDS,), None)
    ends = _ends(marked, split, count, max_episode_steps)
    parts = assemble.from_steps(columns, ends, max_episode_steps)
    if count and not ends[-1] and split is None and max_episode_steps is None:
        fields.note_unflagged_tail(options, count - parts.offsets[-2])

    values = options.read(about)
    labels = {path[1:]: values.pop(path) for path in nest.under(values, "per_episode")}
    if any(len(label) != len(parts.offsets) - 1 for label in labels.values()):  # split anew
        values |= {("per_episode", *path): label for path, label in labels.items()}
        labels = {}
    metadata = {
        path: None if getattr(about[path], "is_null", False) else plain(value)
        for path, value in values.items()
    }
    data = fields.as_episodes(
        *parts._replace(columns={path: parts.columns[path] for path in [*wanted, ("terminated",)]}),
        metadata=attributes | nest.unflatten(metadata),
        per_episode=nest.unflatten(
            {p: c.astype(str) if c.dtype.hasobject else c for p, c in labels.items()}
        ),
    )
    return data if options.episodes is None else data[options.chosen_indices(len(data))]


def _ends(flags: dict[str, Array], split: Any, count: int, max_length: int | None) -> Array:
    never = np.zeros(count, bool)
    if split is None:
        return flags.get(ENDS, flags["terminated"] | flags.get("truncated", never))
    if not isinstance(split, str):
        ends = as_array("split", split)
        if ends.dtype != bool or ends.shape != (count,):
            raise ValueError(
                f"split must be a boolean for each of {count} rows, not "
                f"{ends.dtype}{list(ends.shape)}"
            )
        return ends
    if split != "timeouts":
        raise ValueError(
            f'split must be "timeouts" or a boolean array of episode ends, not {split!r}'
        )
    if "truncated" not in flags and max_length is None:
        raise ValueError("it has no timeouts to split on; pass max_episode_steps= as well")
    return flags.get("truncated", never)
