"""Joining datasets, one after another, with their frames and wide fields left where they are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import INT, Array, Index, offsets_of
from episodic.primitives.nest import Path
from episodic.primitives.state import State
from episodic.sources import assemble
from episodic.sources import columns as column_groups
from episodic.sources.columns import Column, Group


class Member(NamedTuple):
    """One dataset of a join. It is far quicker to make than `Episodes`, since only the whole is
    checked, and its columns may also be FileRanges."""

    groups: dict[Path, Group]
    lengths: Index
    final_known: Array
    first_timesteps: Index
    after_terminal: Array
    per_episode: dict[Path, Array]
    metadata: Mapping[str, Any]

    @classmethod
    def from_state(cls, state: State) -> Member:
        groups = column_groups.groups_of(nest.flatten(state["steps"]), nest.flatten(state["final"]))
        offsets, known = state["offsets"], state["final_known"]
        steps = {len(group[0]) for group in groups.values()}
        episodes = {len(finals) for group in groups.values() for finals in group[1:]}
        if steps - {offsets[-1] - offsets[0]} or episodes | {len(known)} != {len(offsets) - 1}:
            raise ValueError("its fields do not fit the offsets of its episodes")
        return cls(
            groups,
            offsets[1:] - offsets[:-1],
            known,
            state.get("first_timesteps", np.zeros(len(known), INT)),
            state.get("after_terminal", np.zeros(len(known), bool)),
            nest.flatten(state["per_episode"]),
            state["metadata"],
        )

    @property
    def columns(self) -> dict[Path, Column]:
        return {path: group[0] for path, group in self.groups.items()}


def joined_state(members: Sequence[Member], names: Sequence[str]) -> State:
    """The state of `Episodes` that hold them all, with the metadata and the `per_episode` values
    that all share. An error calls each member by its name."""
    filled = [at for at, member in enumerate(members) if len(member.lengths)] or [0]
    members, names = [members[at] for at in filled], [names[at] for at in filled]
    first, first_columns = members[0], members[0].columns
    shared = [p for p in first.per_episode if all(p in each.per_episode for each in members)]
    first_values = {path: first.per_episode[path] for path in shared}
    for member, name in zip(members, names):
        require_joinable(member.columns, name, first_columns, names[0])
        values = {path: member.per_episode[path] for path in shared}
        require_joinable(values, name, first_values, names[0])
    columns, finals = column_groups.ungrouped(
        {p: column_groups.joined(p, [each.groups[p] for each in members]) for p in first.groups}
    )
    per_episode = {p: np.concatenate([each.per_episode[p] for each in members]) for p in shared}
    return {
        "steps": columns,
        "offsets": offsets_of(np.concatenate([each.lengths for each in members])),
        "final": finals,
        "final_known": np.concatenate([each.final_known for each in members]),
        "first_timesteps": np.concatenate([each.first_timesteps for each in members]),
        "after_terminal": np.concatenate([each.after_terminal for each in members]),
        "per_episode": nest.unflatten(per_episode),
        "metadata": assemble.shared_metadata([each.metadata for each in members]),
    }


def require_joinable(
    columns: Mapping[Path, Column], name: str, others: Mapping[Path, Column], other_name: str
) -> None:
    """Refuse columns whose paths or shapes differ from the others', or numbers beside text."""
    if columns.keys() != others.keys():
        nest.require_same_paths(others, columns, name)
    for path, column in columns.items():
        other = others[path]
        if column.shape[1:] != other.shape[1:]:
            raise ValueError(
                f"{nest.name_of(path)} has rows of shape {column.shape[1:]} in {name}, "
                f"but {other.shape[1:]} in {other_name}"
            )
        if (column.dtype.kind in "SU") != (other.dtype.kind in "SU"):
            raise ValueError(
                f"{nest.name_of(path)} is {column.dtype} in {name}, but {other.dtype} in "
                f"{other_name}; text and numbers cannot be joined"
            )
