"""What people call the fields in files of their own.

Nothing is ever read by these names. They show when a file holds more than a layout would use, and
they let an error suggest the right `keys=`.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping

import numpy as np

from episodic.formats.options import LoadOptions
from episodic.formats.stored import Stored
from episodic.primitives.arrays import Array
from episodic.primitives.nest import Path


def _with_plurals(names: str) -> tuple[str, ...]:
    return tuple(name + ending for name in names.split() for ending in ("", "s"))


USUAL_NAMES = {
    "obs": _with_plurals("obs observation state"),
    "action": _with_plurals("action act"),
    "reward": _with_plurals("reward rew"),
    "next_obs": _with_plurals("next_obs next_observation next_state obs_next new_obs obs2"),
    "terminated": _with_plurals("terminated terminal termination is_terminal done is_done"),
    "truncated": _with_plurals(
        "truncated truncation timeout time_out is_last episode_terminal episode_end dones_float"
    ),
    "is_first": _with_plurals("is_first first episode_start"),
}
_EPISODE_NUMBERS = _with_plurals("episode episode_id episode_idx episode_index traj_id")
_ENDS = USUAL_NAMES["terminated"] + USUAL_NAMES["truncated"]
BOUNDARY_NAMES = _ENDS + USUAL_NAMES["is_first"] + _EPISODE_NUMBERS


def suggested_keys(keys: Collection[object], known: Mapping[str, str | None]) -> str:
    """The argument that would probably read a file with these keys as steps.

    >>> suggested_keys(["obs", "acts", "dones"], {})
    'keys={"action": "acts", "terminated": "dones"}'
    """
    suggested = dict(known)
    for ours, names in USUAL_NAMES.items():
        names += ("done", "dones") if ours == "truncated" else ()  # beside a key for terminals
        unused = [name for name in names if name in keys and name not in suggested.values()]
        if ours not in suggested and ours not in keys and (unused or ours in ("obs", "action")):
            suggested[ours] = unused[0] if unused else "..."
    pairs = (
        f'"{ours}": {"None" if theirs is None else json.dumps(theirs)}'
        for ours, theirs in suggested.items()
    )
    return f"keys={{{', '.join(pairs)}}}" if suggested else 'format="steps"'


def key_with_other_ends(
    unused: Mapping[Path, Stored], ends: Array, options: LoadOptions
) -> str | None:
    """A key that is named like a boundary, and that ends an episode where `ends` [N] does not."""
    for name in BOUNDARY_NAMES:
        array = unused.get((name,))
        if array is None or array.dtype.kind not in "biuf":
            continue
        if array.shape not in (ends.shape, (*ends.shape, 1)):
            continue
        values = options.read_one(array).ravel()
        if name in _EPISODE_NUMBERS:
            marked = values[:-1] != values[1:]
        else:
            marked = (values[:-1] if name in _ENDS else values[1:]) != 0
        if np.any(marked & ~ends[:-1]):
            return name
    return None
