"""Checked columns, offsets and final observations from the forms that users have."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index, offsets_of
from episodic.primitives.checks import as_array, as_flags, conform
from episodic.primitives.nest import Path
from episodic.sources.boundaries import broken_pairs, offsets_from_ends
from episodic.storage.marks import FLAGS


class Parts(NamedTuple):
    """The arguments of the `Episodes` constructor."""

    columns: dict[Path, Array]
    offsets: Index
    finals: dict[Path, Array] | None = None
    known: Array | None = None


def as_columns(fields: Any, prefix: Path = ()) -> dict[Path, Array]:
    """The leaves of a nest as arrays, which may share memory with it."""
    leaves = nest.flatten(fields, prefix)
    for path, leaf in leaves.items():
        if type(leaf) is not np.ndarray or leaf.dtype.hasobject:
            leaves[path] = as_array(nest.name_of(path), leaf)
    return leaves


def common_length(columns: Mapping[Path, Array], where: str = "the fields") -> int:
    """The number of rows, which every column must have."""
    lengths = {path: len(column) if column.ndim else None for path, column in columns.items()}
    distinct = set(lengths.values())
    if len(distinct) > 1 or None in distinct:
        listed = (
            f"{nest.name_of(path)} {'is a scalar' if length is None else f'has {length}'}"
            for path, length in lengths.items()
        )
        raise ValueError(f"{where} must have one row for each step, but {', '.join(listed)}")
    return (distinct.pop() or 0) if distinct else 0


def flag_column(name: str, column: Array) -> Array:
    """Flags [N] from booleans or zeros and ones, of shape [N] or [N, 1]."""
    return as_flags(name, column[:, 0] if column.shape[1:] == (1,) else column, column.shape[:1])


def from_steps(
    columns: dict[Path, Array], ends: Array | None = None, max_length: int | None = None
) -> Parts:
    """Cut flat steps at `ends` (by default, at either flag) and at each broken pair."""
    count = common_length(columns)
    flags = {path: flag_column(str(path[0]), columns[path]) for path in FLAGS if path in columns}
    if ends is None:
        ends = np.logical_or.reduce([np.zeros(count, bool), *flags.values()])
    next_obs = {("obs", *path[1:]): c for path, c in nest.under(columns, "next_obs").items()}
    kept = {path: column for path, column in (columns | flags).items() if path[0] != "next_obs"}
    kept.pop(("truncated",), None)
    if not next_obs:
        return Parts(kept, offsets_from_ends(ends, max_length))
    ends = ends | broken_pairs(nest.under(kept, "obs"), next_obs, count)
    offsets = offsets_from_ends(ends, max_length)
    return Parts(kept, offsets, {path: c.take(offsets[1:] - 1, 0) for path, c in next_obs.items()})


def from_list(episodes: Iterable[Mapping[str, Any]]) -> Parts:
    """Join episodes given as dicts."""
    parts = []
    for number, episode in enumerate(episodes):
        try:
            parts.append(_one_episode(episode))
        except ValueError as error:
            raise ValueError(f"episode {number}: {error}") from None
    return joined(parts, "episode")


def _one_episode(episode: Mapping[str, Any]) -> Parts:
    if not isinstance(episode, Mapping):
        raise ValueError(f"it must be a dict of fields, not {type(episode).__name__}")
    columns = as_columns({name: field for name, field in episode.items() if name != "final_obs"})
    flags = {path: columns.pop(path) for path in FLAGS if path in columns}
    obs = nest.under(columns, "obs")
    others = {path: c for path, c in columns.items() if path not in obs}
    others |= {path: flag for path, flag in flags.items() if flag.ndim}
    count = common_length(others or obs)
    finals = None
    if episode.get("final_obs") is not None:
        finals = {
            path: leaf[None] for path, leaf in as_columns(episode["final_obs"], ("obs",)).items()
        }
        nest.require_same_paths(obs, finals, "final_obs, read as obs,")
    elif obs and common_length(obs) == count + 1:
        finals = {path: column[-1:] for path, column in obs.items()}
        columns |= {path: column[:-1] for path, column in obs.items()}
    for path in FLAGS:
        flag = flags.get(path)
        if flag is not None and flag.ndim:
            columns[path] = flag_column(str(path[0]), flag)
            continue
        columns[path] = np.zeros(count, bool)
        if flag is not None:  # one flag for the episode stands for its last step
            columns[path][-1:] = as_flags(str(path[0]), flag, ())
    if common_length(columns) == 0:
        raise ValueError("it has no steps; leave it out")
    return Parts(columns, np.array([0, count]), finals)


def joined(parts: list[Parts], noun: str) -> Parts:
    """One after another. A field that differs in dtype gets one that holds all its values."""
    if not parts:
        return Parts({}, np.zeros(1, np.int64))
    columns = join_columns([part.columns for part in parts], noun)
    lengths = np.concatenate([part.offsets[1:] - part.offsets[:-1] for part in parts])
    known = np.concatenate([_known(part) for part in parts])
    finals = {
        path: np.concatenate([_finals(part, path, column.dtype) for part in parts])
        for path, column in nest.under(columns, "obs").items()
    }
    return Parts(columns, offsets_of(lengths), finals, known)


def _known(part: Parts) -> Array:
    count = len(part.offsets) - 1
    return np.full(count, part.finals is not None) if part.known is None else part.known


def _finals(part: Parts, path: Path, dtype: np.dtype[Any]) -> Array:
    shape = (len(part.offsets) - 1, *part.columns[path].shape[1:])
    if part.finals is None:
        return np.zeros(shape, dtype)
    return conform(f"final_{nest.name_of(path)}", part.finals[path], dtype, shape)


def join_columns(groups: list[dict[Path, Array]], noun: str) -> dict[Path, Array]:
    first = groups[0]
    for number, group in enumerate(groups):
        if group.keys() != first.keys():
            nest.require_same_paths(first, group, f"{noun} {number}")
        for path, column in group.items():
            if column.shape[1:] != first[path].shape[1:]:
                raise ValueError(
                    f"{nest.name_of(path)} has rows of shape {column.shape[1:]} in {noun} "
                    f"{number}, but {first[path].shape[1:]} in {noun} 0"
                )
    return {path: np.concatenate([group[path] for group in groups]) for path in first}
