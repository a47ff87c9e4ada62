"""Where the episodes lie in T rows of N environments, and how each of them ends."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from episodic.primitives.arrays import Array, Index, has_true
from episodic.primitives.autoreset import reset_rows
from episodic.primitives.checks import as_array, as_flags
from episodic.primitives.cut import cut_rollout
from episodic.primitives.nest import Path
from episodic.sources import final_obs


class Layout(NamedTuple):
    """The P parts of a rollout [T, K], column after column.

    A part is the rows of one episode in one column. A cell is `row * K + column`.
    """

    columns: Index  # [P]
    first_cells: Index  # [P], of its first step
    last_cells: Index  # [P], of the row that holds the observation after its last step
    lengths: Index  # [P], without a reset row
    begins: Array  # [P]
    ends: Array  # [P]
    resets: Array | None  # [T, K]


def layout_of(ended: Array, mode: str, resetting: Array, envs: Index, wanted: Index) -> Layout:
    """The parts of the columns `wanted`. `envs` names the environment of every column."""
    length, width = ended.shape
    if mode == "disabled" and has_true(ended[:-1]):
        row, column = np.argwhere(ended[:-1])[0]
        raise ValueError(
            f"terminated or truncated is set in row {row} of environment {envs[column]}, but under "
            "autoreset='disabled' only the last row may end an episode; end the block there and "
            "call start, or use the mode 'same_step' or 'next_step'"
        )
    resets = reset_rows(resetting, ended, envs) if mode == "next_step" else None
    cut = cut_rollout(ended.take(wanted, 1))
    columns, ends, origins = wanted[cut.envs], cut.ended, cut.envs * length
    first, stop = cut.offsets[:-1] - origins, cut.offsets[1:] - origins
    begins = np.zeros(len(ends), bool)
    begins[1:] = ends[:-1]
    if resets is not None:
        begins |= resetting[columns]
        first += begins  # the reset row is no step
    # After an end in the last row, only "same_step" has shown the next episode already.
    parts = (~begins if mode == "disabled" else first <= stop).nonzero()[0]
    columns, first, stop = columns[parts], first[parts], stop[parts]
    cells = first * width + columns, (stop - 1) * width + columns
    return Layout(columns, *cells, stop - first, begins[parts], ends[parts], resets)


def checked_flags(terminated: Any, truncated: Any, lead: tuple[int, ...]) -> tuple[Array, Array]:
    """`terminated`, and where either flag is set, as [T, K]."""
    terminated = as_array("terminated", terminated)
    if terminated.ndim != len(lead) + 1 or terminated.shape[1:] != lead:
        wanted = ", ".join(["T", *map(str, lead)])
        raise ValueError(
            f"terminated has shape {terminated.shape}, not [{wanted}]; put time first, and for "
            "one step use add"
        )
    shape = terminated.shape
    terminated = as_flags("terminated", terminated, shape)
    ended = terminated | as_flags("truncated", truncated, shape)
    flat = (shape[0], lead[0] if lead else 1)
    return terminated.reshape(flat), ended.reshape(flat)


def by_cell(values: Mapping[Path, Array], lead: tuple[int, ...]) -> dict[Path, Array]:
    """With one row for each cell."""
    count = math.prod(lead)
    return {p: leaf.reshape(count, *leaf.shape[len(lead) :]) for p, leaf in values.items()}


def last_obs_of(
    layout: Layout,
    following: Mapping[Path, Array],
    current: Mapping[Path, Array],
    endings: final_obs.Endings | None,
) -> dict[Path, Array]:
    """The observation after each part, from those after each cell and those before the rollout."""
    last_obs = {path: leaf.take(layout.last_cells, 0) for path, leaf in following.items()}
    if endings is None:
        return last_obs
    ends = layout.ends.nonzero()[0]
    unknown = ends[~endings.known]
    for path, leaf in endings.leaves.items():
        last_obs[path][ends[endings.known]] = leaf
    for path, leaf in last_obs.items() if len(unknown) else ():
        # The last step's own observation stands in for an unknown one.
        before = layout.last_cells[unknown] - len(current[path])
        leaf[unknown] = following[path].take(before, 0, mode="clip")
        leaf[unknown[before < 0]] = current[path][layout.columns[unknown[before < 0]]]
    return last_obs


def endings_of(
    layout: Layout, mode: str, info: Any, terminated: Array, shape: tuple[int, ...], columns: Index
) -> tuple[Array, Array, final_obs.Endings | None]:
    """Whether each part terminated, and whether its final observation is known; and what `info`
    says under "same_step". `info` covers a rollout of this `shape`, of which the layout covers
    the `columns`."""
    is_terminated = terminated.ravel()[layout.last_cells] & layout.ends
    known, ends = np.ones(len(is_terminated), bool), layout.ends.nonzero()[0]
    rows, columns = layout.last_cells[ends] // terminated.shape[1], columns[layout.columns[ends]]
    if mode == "next_step" and len(ends):
        final_obs.require_absent_in_rollout(info, rows, columns, shape)
    if mode != "same_step" or not len(ends):
        return is_terminated, known, None
    endings = final_obs.in_rollout(info, rows, columns, shape, is_terminated[ends])
    is_terminated[ends], known[ends] = endings.terminated, endings.known
    return is_terminated, known, endings
