"""The options that every reader follows: what to read, within what limit, and where to put it."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from episodic.formats.errors import blaming
from episodic.formats.stored import Stored
from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index
from episodic.primitives.memory import describe_bytes, memory_size
from episodic.primitives.nest import Path
from episodic.primitives.ragged import chosen_rows

Item = TypeVar("Item")
Progress = Callable[[int, int], None]  # (bytes done since the last call, bytes in all)

_FLAGS: list[Path] = [("terminated",), ("truncated",)]


class Note(NamedTuple):
    """Something about a file that is handled rightly but is worth knowing."""

    kind: str
    what: str
    advice: str


@dataclass
class LoadOptions:
    """What one load asks for, and then what its reader reports back."""

    fields: list[str] | None = None
    episodes: Any = None  # a slice, a range, indices or a mask
    max_bytes: float = field(default_factory=memory_size)
    scratch: str | None = None  # a folder for large arrays to live in, instead of memory
    progress: Progress | None = None
    format: str | None = None  # as the caller named it

    declared: int = 0  # the bytes reserved so far
    format_read: str = ""
    split_flags: tuple[str, ...] | None = None  # a flat file's flags; None if split= cannot cut it
    arrangement: Index | None = None  # see `indices_to_read`
    notes: list[Note] = field(default_factory=list)  # `episodic info` and `check` show these

    def wanted(self, paths: Iterable[Path]) -> list[Path]:
        """The paths that `fields` asks for, and the flags."""
        paths = list(paths)
        if self.fields is None:
            return paths
        named = {path for name in self.fields for path in nest.matching([*paths, *_FLAGS], name)}
        return [path for path in paths if path in named or path in _FLAGS]

    def chosen_indices(self, count: int) -> Index:
        """The episodes [K] that `episodes` picks from `count`, as `data[episodes]` would.

        >>> LoadOptions(episodes=[-1, 0]).chosen_indices(3)
        array([2, 0])
        """
        asked = slice(None) if self.episodes is None else self.episodes
        if isinstance(asked, range) and len(asked) > 2 * count:
            asked = [asked[0], asked[-1]]  # an end is out of range, and the rest need not be listed
        try:
            return np.atleast_1d(chosen_rows(asked, count))
        except (IndexError, ValueError) as error:
            raise ValueError(f"episodes= does not fit its {count:,} episodes: {error}") from None

    def chosen(self, episodes: Sequence[Item]) -> list[Item]:
        """The groups, files or records that a reader must read, of all those in a dataset."""
        return [episodes[index] for index in self.indices_to_read(len(episodes)).tolist()]

    def indices_to_read(self, count: int) -> Index:
        """The episodes that `episodes` picks, with none twice, and one if it picks none.

        That one shows the fields. `load` then repeats or drops episodes, as `arrangement` says.
        """
        indices = self.chosen_indices(count)
        if self.episodes is None:
            return indices
        distinct, places = np.unique(indices, return_inverse=True)
        if len(distinct) == len(indices) > 0:
            return indices
        self.arrangement = places
        return distinct if len(distinct) else np.arange(min(count, 1))

    def note(self, kind: str, what: str, advice: str) -> None:
        if Note(kind, what, advice) not in self.notes:
            self.notes.append(Note(kind, what, advice))

    def reserve(self, arrays: Iterable[Stored]) -> None:
        """Refuse, before anything is allocated, arrays that bring the total above the limit."""
        arrays = list(arrays)
        self.declared += sum(array.nbytes for array in arrays)
        if self.declared > self.max_bytes:
            most = max(arrays, key=lambda array: array.nbytes)
            raise ValueError(
                f"it declares {describe_bytes(self.declared)}, most of all in {most.name}, and "
                f"there is room for {describe_bytes(self.max_bytes)}; load fewer fields= or "
                "episodes=, raise max_bytes=, or use `episodic convert` and mmap=True"
            )

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """An array of zeros to read into, in memory or in the scratch folder."""
        size = math.prod(shape) * dtype.itemsize
        if self.scratch is None or size < 1 << 22:
            return np.zeros(shape, dtype)
        with tempfile.TemporaryFile(dir=self.scratch) as file:
            if hasattr(os, "posix_fallocate"):  # else a full disk would show as a bus error
                os.posix_fallocate(file.fileno(), 0, size)
            return np.asarray(np.memmap(file, dtype, "w+", shape=shape))

    def done(self, nbytes: int) -> None:
        """Report that these bytes have been read."""
        if self.progress is not None:
            self.progress(nbytes, self.declared)

    def read(self, arrays: Mapping[Item, Stored]) -> dict[Item, Array]:
        """Reserve the arrays, then read them."""
        self.reserve(arrays.values())
        columns = {}
        for key, array in arrays.items():
            columns[key] = self.empty(array.shape, array.dtype)
            with blaming(array.name):
                array.read_into(columns[key])
            self.done(array.nbytes)
        return columns

    def read_one(self, array: Stored) -> Array:
        return self.read({array.name: array})[array.name]
