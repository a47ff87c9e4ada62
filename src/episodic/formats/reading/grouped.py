"""Joining episodes that a file keeps one by one."""

from __future__ import annotations

import collections
import functools
import itertools
import string
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from episodic.formats.containers.hdf5 import Group
from episodic.formats.containers.threads import in_threads
from episodic.formats.errors import blaming
from episodic.formats.number_order import in_number_order
from episodic.formats.options import Item, LoadOptions
from episodic.formats.reading import fields
from episodic.formats.stored import Stored
from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index
from episodic.primitives.nest import Path

Arrays = dict[Path, Stored]
FIRST, LAST = 0, -1


class Joined(NamedTuple):
    columns: dict[Path, Array]
    offsets: Index
    spares: dict[Path, Array]  # [E, ...], of the arrays that had a row more than their episode


def ahead(items: Iterable[Item]) -> Iterator[Item]:
    """The same items, made a few at a time. HDF5 is quickest when it repeats one kind of call,
    which keeps its code in the cache, and when few datasets are open."""
    items = iter(items)
    while some := list(itertools.islice(items, 16)):
        yield from some


class EpisodeGroups(Mapping[str, Group]):
    """Groups by name, each opened anew when it is asked for, as an open one takes kilobytes."""

    def __init__(self, parent: Group, names: Array, total: int) -> None:
        self._parent, self._names = parent, names  # as UTF-8
        self.total = total  # in the file, whichever `episodes=` picks

    @property
    def names(self) -> Array:
        return np.array(list(self), f"U{self._names.itemsize}")

    def __getitem__(self, name: str) -> Group:
        return self._parent.open_episode(name)

    def __iter__(self) -> Iterator[str]:
        return map(bytes.decode, self._names)

    def __len__(self) -> int:
        return len(self._names)

    def lengths(self, key: str) -> dict[str, int]:
        """The rows of this array in each group, by name."""
        return {name: rows_in(group, key) for name, group in self.items()}


def episode_groups(
    parent: Group, wanted: Callable[[str], object], options: LoadOptions
) -> EpisodeGroups:
    """The groups that `episodes=` picks, counting in the order of their numbers.

    Those named like most of the others, but for their numbers, are not opened until they are read.
    """
    names = map(str, parent)
    stems = collections.Counter(name.rstrip(string.digits) for name in names if name[-1].isdigit())
    usual = max(stems, key=stems.__getitem__, default=None)

    def is_group(name: str) -> bool:
        is_usual = name[-1].isdigit() and name.rstrip(string.digits) == usual
        return is_usual or isinstance(parent.open(name), Group)

    found = _encoded(name for name in map(str, parent) if is_group(name) and wanted(name))
    order = _encoded(in_number_order(name.decode()) for name in found).argsort(kind="stable")
    return EpisodeGroups(parent, found[order[options.indices_to_read(len(found))]], len(found))


def _encoded(names: Iterator[str]) -> Array:
    """As UTF-8, a few at a time: a string takes more memory than a short episode's steps."""
    pieces = [np.array([], "S1")]
    while some := [name.encode() for name in itertools.islice(names, 1024)]:
        pieces.append(np.array(some))
    return np.concatenate(pieces)


def rows_in(group: Group, key: str) -> int:
    """The rows of an episode's array, or of each array below this key."""
    shapes = [array.node.shape for array in group.unchecked([key]).values()]
    if not shapes:
        fields.require(zip(group), [key], group.name)
    counts = {shape[0] if shape else None for shape in shapes}
    if len(counts) != 1 or None in counts:
        raise ValueError(f"{group.name}/{key} must have one row for each step")
    return int(counts.pop() or 0)


def extremes(lengths: Mapping[str, int]) -> list[str]:
    """The names of a shortest and a longest episode."""
    ends = [choose(lengths, key=lengths.__getitem__) for choose in (min, max) if lengths]
    return list(dict.fromkeys(ends))


def join(
    episodes: Iterable[Arrays],
    lengths: Mapping[str, int],
    options: LoadOptions,
    spare: Callable[[Path], int | None],
    threads: bool = False,
) -> Joined:
    """Read the wanted fields of every episode, whose `lengths` are given by name, into columns.

    An array may have one row too many where `spare` gives FIRST or LAST, which says which it is.
    """
    total = sum(lengths.values())
    counted = zip(lengths, lengths.values(), episodes, strict=True)
    return join_counted(counted, len(lengths), total, options, spare, threads)


class WrongTotalError(ValueError):
    """The episodes do not have the number of steps that was expected of them."""


def join_counted(
    episodes: Iterable[tuple[str, int, Arrays]],
    count: int,
    total_steps: int,
    options: LoadOptions,
    spare: Callable[[Path], int | None],
    threads: bool = False,
) -> Joined:
    """`join`, for `count` episodes that each come with their name and their length."""
    columns = _Columns(count, total_steps, options, spare)
    admitted = columns.admit_all(episodes)
    if threads:
        in_threads(columns.fill, list(admitted))
    else:
        for episode in ahead(admitted):
            columns.fill(episode)
    columns.widen()
    return Joined(columns.columns, columns.offsets, columns.spares)


class _Columns:
    """The first episode fixes the fields and their shapes. A later one may widen a dtype."""

    def __init__(
        self, count: int, total: int, options: LoadOptions, spare: Callable[[Path], int | None]
    ) -> None:
        self.total, self.options, self.spare = total, options, spare
        self.offsets = np.zeros(count + 1, np.int64)
        self.columns: dict[Path, Array] = {}
        self.spares: dict[Path, Array] = {}
        self._too_wide: dict[Path, dict[int, Stored]] = {}  # these wait for `widen`

    def admit_all(
        self, episodes: Iterable[tuple[str, int, Arrays]]
    ) -> Iterator[tuple[int, Arrays]]:
        steps = 0
        for number, (name, length, group) in enumerate(episodes):
            if length < 1:
                raise ValueError(f"{name} has no steps")
            steps += length
            if steps > self.total or (steps < self.total and number == len(self.offsets) - 2):
                raise WrongTotalError(f"its episodes do not have {self.total:,} steps in all")
            self.offsets[number + 1] = steps
            wanted = self.options.wanted(group)
            arrays = {path: fields.as_field(group[path], self.options) for path in wanted}
            if number and arrays.keys() != self.columns.keys():
                where = f"{name}, unlike the first episode (see fields=),"
                nest.require_same_paths(self.columns, arrays, where)
            for path, array in arrays.items():
                self._check(path, array, length)
            if number == 0:
                self._allocate(arrays)
            yield number, arrays

    def _check(self, path: Path, array: Stored, length: int) -> None:
        column = self.columns.get(path)
        row = array.shape[1:] if column is None else column.shape[1:]
        if array.shape == (length, *row):
            self.spares.pop(path, None)
        elif array.shape != (length + 1, *row) or self.spare(path) is None:
            raise ValueError(
                f"{array.name} has shape {array.shape}, which does not fit {(length, *row)}; "
                "leave it out with fields="
            )
        if array.nbytes > self.options.max_bytes:  # its chunks may be larger than its column
            self.options.reserve([array])

    def _allocate(self, first: Arrays) -> None:
        shapes = {path: (self.total, *array.shape[1:]) for path, array in first.items()}
        self.options.reserve(Stored(a.name, shapes[path], a.dtype) for path, a in first.items())
        for path, array in first.items():
            self.columns[path] = self.options.empty(shapes[path], array.dtype)
            if array.shape[0] > self.offsets[1]:
                shape = (len(self.offsets) - 1, *array.shape[1:])
                self.spares[path] = self.options.empty(shape, array.dtype)

    def fill(self, episode: tuple[int, Arrays]) -> None:
        number, arrays = episode
        first, stop = self.offsets[number : number + 2].tolist()
        for path, array in arrays.items():
            rows = self.columns[path][first:stop]
            if array.shape == rows.shape and array.dtype == rows.dtype:
                with blaming(array.name):
                    array.read_into(rows)
            elif np.promote_types(array.dtype, rows.dtype) == rows.dtype:
                values, which = array.read(), self.spare(path)
                if path in self.spares:
                    self.spares[path][number] = values[which]
                rows[...] = values[-len(rows) :] if which == FIRST else values[: len(rows)]
            else:
                self._too_wide.setdefault(path, {})[number] = array
                continue
            self.options.done(rows.nbytes)

    def widen(self) -> None:
        for path, waiting in self._too_wide.items():
            column = self.columns[path]
            dtypes = {column.dtype, *(array.dtype for array in waiting.values())}
            dtype = functools.reduce(np.promote_types, dtypes)
            self.options.reserve([Stored(nest.name_of(path), column.shape, dtype)])
            for table in (self.columns, self.spares):
                if path in table:
                    narrow, table[path] = table[path], self.options.empty(table[path].shape, dtype)
                    table[path][...] = narrow
            for number, array in waiting.items():
                self.fill((number, {path: array}))
