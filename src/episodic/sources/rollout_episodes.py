"""Cutting T rows of N environments into the episodes of a dataset."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import INT, Array, offsets_of
from episodic.primitives.autoreset import Autoreset
from episodic.primitives.checks import as_array
from episodic.primitives.nest import Nest, Path
from episodic.primitives.runs import Runs
from episodic.sources import schema
from episodic.sources.assemble import Parts
from episodic.sources.rollout_layout import (
    by_cell,
    checked_flags,
    endings_of,
    last_obs_of,
    layout_of,
)
from episodic.sources.schema import Spec


def episodes_from_rollout(
    obs: Nest,
    action: Nest,
    next_obs: Nest,
    reward: Any,
    terminated: Any,
    truncated: Any,
    *,
    autoreset: Any,
    info: Any = None,
    **extras: Nest,
) -> Parts:
    """`Episodes.from_rollout`. Episodes come in order of their beginning, and unfinished ones are
    truncated. Flags of shape [T] stand for one environment, with no batch axis."""
    given = as_array("terminated", terminated).shape[1:2]
    mode = Autoreset(given[0] if given else None, autoreset).mode
    terminated, ended = checked_flags(terminated, truncated, given)
    shape, envs = (len(ended), *given), np.arange(ended.shape[1])
    leaves = nest.flatten({"obs": next_obs, "action": action, "reward": reward} | extras)
    arrays = {path: as_array(nest.name_of(path), leaf) for path, leaf in leaves.items()}
    specs = {path: Spec(array.shape[len(shape) :], array.dtype) for path, array in arrays.items()}

    def conformed(leaves: Mapping[Path, Any], lead: tuple[int, ...]) -> dict[Path, Array]:
        return by_cell({p: schema.conformed(p, v, specs[p], lead) for p, v in leaves.items()}, lead)

    def conformed_obs(leaves: Mapping[Path, Any], lead: tuple[int, ...], name: str) -> Any:
        nest.require_same_paths(nest.under(specs, "obs"), leaves, name)
        return conformed(leaves, lead)

    values = conformed(arrays, shape)
    current = conformed_obs(nest.flatten(obs, ("obs",)), given, "the first obs")
    if not ended.size:
        return Parts(values, np.zeros(1, INT))
    layout = layout_of(ended, mode, np.zeros(len(envs), bool), envs, envs)
    is_terminated, known, endings = endings_of(layout, mode, info, terminated, shape, envs)
    if endings is not None and endings.leaves:
        count = int(np.count_nonzero(endings.known))
        endings = endings._replace(leaves=conformed_obs(endings.leaves, (count,), "final_obs"))
    finals = last_obs_of(layout, nest.under(values, "obs"), current, endings)

    parts = layout.lengths.nonzero()[0]
    parts = parts[layout.first_cells[parts].argsort()]
    cells, lengths, width = layout.first_cells[parts], layout.lengths[parts], len(envs)
    offsets = offsets_of(lengths)
    steps = Runs(cells, offsets[:-1], lengths, width)
    # A step's observation is in the row before it. The first `width` episodes begin at `obs`.
    is_first = cells < width
    earlier = Runs(cells - width * ~is_first, offsets[:-1] + is_first, lengths - is_first, width)
    columns = {
        path: (earlier if path in current else steps).gather(leaf, offsets[-1])
        for path, leaf in values.items()
    }
    for path, first in current.items():
        columns[path][offsets[:width]] = first
    columns["terminated",] = np.zeros(offsets[-1], bool)
    columns["terminated",][offsets[1:] - 1] = is_terminated[parts]
    return Parts(columns, offsets, {p: leaf[parts] for p, leaf in finals.items()}, known[parts])
