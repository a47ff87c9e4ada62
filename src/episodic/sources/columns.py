"""Choosing, joining and saving the columns of a dataset, which are arrays or columns of frames.

A field of `obs` also has final observations. If it is a column of frames, they share its store, so
these functions take a *group*: the column, then its final observations if it has any.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from episodic.primitives.arrays import Array, Index, offsets_of, row_bytes
from episodic.primitives.mapped import verify_mapped
from episodic.primitives.nest import Path
from episodic.primitives.runs import Runs
from episodic.storage.frames.column import FrameColumn, compacted, stored_bytes
from episodic.storage.frames.file_ranges import FileRanges
from episodic.storage.frames.rows import RowStore

Column: TypeAlias = Any  # an array, or a FrameColumn, which looks like one
Group: TypeAlias = list[Column]

ALWAYS_ARRAYS = ("reward", "discount", "terminated", "truncated")  # views compute with these
NARROW = 16  # bytes of a row, up to which a key for it would save too little


def groups_of(columns: dict[Path, Column], finals: dict[Path, Column]) -> dict[Path, Group]:
    return {path: [c, finals[path]] if path in finals else [c] for path, c in columns.items()}


def ungrouped(groups: dict[Path, Group]) -> tuple[dict[Path, Column], dict[Path, Column]]:
    """The columns, and the final observations."""
    columns = {path: group[0] for path, group in groups.items()}
    return columns, {path: group[1] for path, group in groups.items() if len(group) > 1}


def keys_or_values(column: Column) -> Array:
    values: Array = column.keys if isinstance(column, FrameColumn) else column
    return values


def verify(column: Column) -> None:
    """Refuse a damaged mapped file, before its rows are copied to where that would not show."""
    if isinstance(column, FrameColumn):
        column.verify()
    else:
        verify_mapped(column)


def chosen(path: Path, group: Group, runs: Runs, count: int, episodes: Index) -> Group:
    """The `count` steps of `runs`, and the final observations of those `episodes`."""
    if _stays_in_place(path, group[0]):
        group = on_one_store(group)
    else:
        for column in group:
            verify_mapped(column)
    picked = [runs.gather(keys_or_values(group[0]), count)]
    picked += [keys_or_values(finals).take(episodes, 0) for finals in group[1:]]
    return _like(group[0], picked)


def joined(path: Path, groups: Sequence[Group]) -> Group:
    """One field of several datasets, one after another, in a dtype that holds them all."""
    size = len(groups[0])
    every = [column for group in groups for column in group]
    if any(_stays_in_place(path, group[0]) for group in groups):
        template, values = _keys_on_one_store(every)
    else:
        template, values = None, every
        for array in every:
            verify_mapped(array)
    return _like(template, [np.concatenate(values[at::size]) for at in range(size)])


def _like(template: Column, arrays: list[Array]) -> Group:
    return list(map(template.with_keys, arrays)) if isinstance(template, FrameColumn) else arrays


def _stays_in_place(path: Path, column: Column) -> bool:
    """Whether rows are chosen and joined by their keys: those of frames, and wide mapped ones."""
    if isinstance(column, FrameColumn | FileRanges):
        return True
    if path[0] in ALWAYS_ARRAYS or row_bytes(column) <= NARROW:
        return False
    while isinstance(column, np.ndarray) and not isinstance(column, np.memmap):
        column = column.base
    return isinstance(column, np.memmap)


def on_one_store(columns: Sequence[Column]) -> list[FrameColumn]:
    """Columns with rows of one shape, as columns of frames that share a store."""
    template, keys = _keys_on_one_store(columns)
    return [template.with_keys(each) for each in keys]


def _keys_on_one_store(columns: Sequence[Column]) -> tuple[FrameColumn, list[Array]]:
    """A column of the shared store, and the keys there of each of `columns`."""
    layouts = {(c.stack_axis, c.dtype) for c in columns if isinstance(c, FrameColumn)}
    dtype = functools.reduce(np.promote_types, {column.dtype for column in columns})
    is_stacked = any(stack_axis is not None for stack_axis, _ in layouts)
    has_unread_stacks = is_stacked and any(isinstance(column, FileRanges) for column in columns)
    if len(layouts) != 1 or next(iter(layouts))[1] != dtype or has_unread_stacks:
        store = RowStore(columns)  # they agree on nothing smaller than a whole row
        offsets = offsets_of(np.array([len(column) for column in columns])).tolist()
        every_key = np.arange(1, store.count + 1)
        keys = [every_key[start:stop] for start, stop in itertools.pairwise(offsets)]
        return FrameColumn(keys[0], store), keys

    from episodic.storage.frames.joined import joined_store  # here, since it is slow to import

    ((stack_axis, _),) = layouts
    framed = [_as_frames(column, stack_axis, dtype) for column in columns]
    stores = list(dict.fromkeys(column.store for column in framed))
    if len(stores) == 1:
        return framed[0], [column.keys for column in framed]
    shifts = dict(zip(stores, offsets_of(np.array([each.count for each in stores])).tolist()))
    keys = [np.where(column.keys, column.keys + shifts[column.store], 0) for column in framed]
    return FrameColumn(keys[0], joined_store(stores), stack_axis), keys


def _as_frames(column: Column, stack_axis: int | None, dtype: np.dtype[Any]) -> FrameColumn:
    if isinstance(column, FrameColumn):
        return column
    if stack_axis is None:
        return FrameColumn(np.arange(1, len(column) + 1), RowStore([column], dtype))
    if stack_axis:
        verify_mapped(column)
    stacks = np.ascontiguousarray(np.moveaxis(column, 1 + stack_axis, 1))
    keys = np.arange(1, stacks.shape[0] * stacks.shape[1] + 1).reshape(stacks.shape[:2])
    frames = stacks.reshape(keys.size, *stacks.shape[2:])
    return FrameColumn(keys, RowStore([frames], dtype), stack_axis)


def for_saving(group: Group) -> list[Any]:
    """What a state holds: only the group's own frames, or ordinary arrays if none is encoded."""
    if not isinstance(group[0], FrameColumn):
        return group
    if isinstance(group[0].store, RowStore) and group[0].stack_axis is None:
        return [column.as_pieces() for column in group]
    return compacted(group)


def stored_size(group: Group) -> int:
    return stored_bytes(group) if isinstance(group[0], FrameColumn) else decoded_size(group)


def decoded_size(group: Group) -> int:
    return sum(column.nbytes for column in group)
