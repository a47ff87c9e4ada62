"""Joining episodes that a file keeps one by one."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from episodic.formats.intake import Intake, Stored, in_threads
from episodic.formats.readers import fields
from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index, offsets_of
from episodic.primitives.nest import Path

Groups = Mapping[str, dict[Path, Stored]]  # each episode's arrays, by its name
FIRST, LAST = 0, -1


class Joined(NamedTuple):
    columns: dict[Path, Array]
    offsets: Index
    spares: dict[Path, Array]  # [E, ...], of the arrays that had a row more than their episode


def in_number_order(name: str) -> list[str | int]:
    """
    >>> sorted(["demo_10", "demo_9"], key=in_number_order)
    ['demo_9', 'demo_10']
    """
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", name))]


def by_episode(
    arrays: Mapping[Path, Stored], parent: Path, pattern: str
) -> dict[str, dict[Path, Stored]]:
    """The arrays below each group of `parent` whose name matches, in the order of their numbers."""
    groups: dict[str, dict[Path, Stored]] = {}
    for path, array in arrays.items():
        if path[: len(parent)] == parent and len(path) > len(parent) + 1:
            groups.setdefault(str(path[len(parent)]), {})[path[len(parent) + 1 :]] = array
    names = sorted((name for name in groups if re.fullmatch(pattern, name)), key=in_number_order)
    return {name: groups[name] for name in names}


def join(
    groups: Groups,
    lengths: list[int],
    intake: Intake,
    spare: Callable[[Path], int | None],
    threads: bool = False,
) -> Joined:
    """Read the wanted fields of every episode straight into columns.

    An array may have one row too many where `spare` gives FIRST or LAST, which says which it is.
    """
    wanted = (
        intake.wanted(dict.fromkeys(path for group in groups.values() for path in group))
        if groups
        else []
    )
    chosen = []
    for (name, group), length in zip(groups.items(), lengths):
        if length < 1:
            raise ValueError(f"{name} has no steps")
        arrays = {path: fields.as_field(group[path], intake) for path in wanted if path in group}
        nest.require_same_paths(wanted, arrays, f"{name}, unlike other episodes (see fields=),")
        chosen.append(arrays)
        for path, array in arrays.items():
            first = chosen[0][path]
            extra = array.shape[0] - length if array.shape else -1
            if extra not in (0, int(spare(path) is not None)) or array.shape[1:] != first.shape[1:]:
                expected = (length, *first.shape[1:])
                raise ValueError(
                    f"{array.name} has shape {array.shape}, which does not fit {expected}"
                )
    intake.reserve(array for arrays in chosen for array in arrays.values())

    offsets = offsets_of(np.array(lengths, np.int64))
    columns, spares = {}, {}
    for path in wanted:
        dtype = functools.reduce(np.promote_types, {arrays[path].dtype for arrays in chosen})
        row = chosen[0][path].shape[1:]
        columns[path] = intake.empty((sum(lengths), *row), dtype)
        if all(arrays[path].shape[0] > length for arrays, length in zip(chosen, lengths)):
            spares[path] = intake.empty((len(chosen), *row), dtype)

    def read_episode(number: int) -> None:
        for path, array in chosen[number].items():
            values, which = array.read(), spare(path)
            if which is not None and len(values) > lengths[number]:
                if path in spares:
                    spares[path][number] = values[which]
                values = values[1:] if which == FIRST else values[:-1]
            columns[path][offsets[number] : offsets[number + 1]] = values
            intake.done(array.nbytes)

    if threads:
        in_threads(read_episode, range(len(chosen)))
    else:
        for number in range(len(chosen)):
            read_episode(number)
    return Joined(columns, offsets, spares)
