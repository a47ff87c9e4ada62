"""Arrays and attributes that belong to a whole episode."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from episodic.formats.options import LoadOptions
from episodic.formats.reading import fields
from episodic.formats.stored import Stored
from episodic.primitives import nest
from episodic.primitives.arrays import Array
from episodic.primitives.nest import Nest, Path

_MOST_TEXT_BYTES = 1 << 26  # of one entry over all episodes; a scene's XML can be far larger
_EXACT_IN_FLOAT64 = 2**53


def whole_episode_paths(samples: Iterable[tuple[Mapping[Path, Stored], int]]) -> set[Path]:
    """The arrays whose shape does not follow the number of steps.

    Each sample is one episode's arrays and its number of steps. The shortest and the longest
    episode tell the most. An array with a row more than the steps is taken to follow them.
    """
    shapes: dict[Path, set[tuple[int, ...]]] = {}
    misfits = set()
    for arrays, length in samples:
        for path, array in arrays.items():
            shapes.setdefault(path, set()).add(array.shape)
            if array.shape[:1] not in ((length,), (length + 1,)):
                misfits.add(path)
    return {path for path in misfits if len(shapes[path]) == 1}


class PerEpisode:
    """Collects values from each of `count` episodes into arrays [E, ...].

    Where an episode lacks a value, text is empty and a number is NaN. Values that make no array,
    such as those of different shapes, are left out with a note, as no step depends on them.
    """

    def __init__(self, count: int, options: LoadOptions) -> None:
        self._count, self._options = count, options
        self.columns: dict[Path, Array] = {}
        self._present: dict[Path, Array] = {}
        self.left_out: set[Path] = set()

    def add(self, number: int, values: Mapping[Path, Any]) -> None:
        for path, value in values.items():
            if value is not None and path not in self.left_out:
                self._add(number, path, np.asarray(value))

    def add_arrays(self, number: int, arrays: Mapping[Path, Stored]) -> None:
        """Read and add arrays. One of a single row gives that row."""
        for path, array in arrays.items():
            if not fields.is_readable(array):
                self._leave_out(path, "it holds neither numbers nor text")
            elif path not in self.left_out:
                value = self._options.read_one(fields.as_field(array, self._options))
                self._add(number, path, value[0, ...] if value.shape[:1] == (1,) else value)

    def _add(self, number: int, path: Path, value: Array) -> None:
        column = self.columns.get(path)
        if column is None or value.dtype != column.dtype or value.shape != column.shape[1:]:
            column = self._column_that_holds(path, value)
        if column is not None:
            column[number] = value
            self._present[path][number] = True

    def _column_that_holds(self, path: Path, value: Array) -> Array | None:
        old = self.columns.get(path)
        dtype = _common_dtype(value[None] if old is None else old, value)
        shape = (self._count, *value.shape)
        if dtype is None or (old is not None and old.shape != shape):
            self._leave_out(path, "its values do not have one shape and one type")
            return None
        if old is not None and old.dtype == dtype:
            return old
        declared = Stored(nest.name_of(path), shape, dtype)
        if dtype.kind in "SU" and declared.nbytes > _MOST_TEXT_BYTES:
            self._leave_out(path, f"its text would take over {_MOST_TEXT_BYTES >> 20} MiB")
            return None
        self._options.declared -= 0 if old is None else old.nbytes
        self._options.reserve([declared])
        self.columns[path] = np.zeros(shape, dtype) if old is None else old.astype(dtype)
        self._present.setdefault(path, np.zeros(self._count, bool))
        return self.columns[path]

    def _leave_out(self, path: Path, reason: str) -> None:
        self.left_out.add(path)
        self.columns.pop(path, None)
        self._options.note(
            "per_episode_left_out",
            f"{nest.name_of(path)} is not in per_episode, as {reason}",
            "If you need it, load fewer episodes= at a time, or read it from the file yourself.",
        )

    def arrays(self) -> dict[str, Nest]:
        for path, column in list(self.columns.items()):
            missing = ~self._present[path]
            if column.dtype.kind in "SU" or not missing.any():
                continue
            if column.dtype.kind in "iu" and (abs(column / _EXACT_IN_FLOAT64) >= 1).any():
                self._leave_out(path, "only some episodes have it, and a float cannot hold it")
                continue
            self.columns[path] = column.astype(np.result_type(column.dtype, np.float64))
            self.columns[path][missing] = np.nan
        return nest.unflatten(self.columns)


def _common_dtype(old: Array, new: Array) -> np.dtype[Any] | None:
    """A dtype that holds both, or None. Numbers never become text, nor integers floats."""
    kinds = {old.dtype.kind, new.dtype.kind}
    if not (kinds <= set("biufc") or kinds in ({"S"}, {"U"})):
        return None
    dtype = np.promote_types(old.dtype, new.dtype)
    if kinds == {"i", "u"} and dtype.kind == "f":  # as with seeds, of which some pass 2 ** 63
        signed = old if old.dtype.kind == "i" else new
        return np.dtype(np.uint64) if (signed >= 0).all() else None
    return dtype
