"""Columns: each reads one leaf of a batch, at the rows that a view has chosen.

Some are stored, and the others are derived: the flags, `next_obs`, timesteps and ids. All give
new arrays. A column of frames gives their keys, and the batch is decoded last.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np

from episodic.primitives.arrays import INT, Array, erase, row_bytes
from episodic.primitives.helper_thread import WORTH_SHARING, run_shared, take_rows
from episodic.primitives.nest import Path
from episodic.storage import reading
from episodic.storage.rows import AnyRuns, Ends, Rows
from episodic.storage.sliding import Sliding
from episodic.storage.store import Store

Key = TypeVar("Key")

_MANY_ROWS = 2048  # narrow rows wait on memory, so this many are worth sharing whatever their bytes


class Column:
    path: Path | None = None  # of the stored array that it reads, if there is one
    row_bytes = INT.itemsize

    def take(self, rows: Rows) -> Array:
        raise NotImplementedError

    def take_runs(self, runs: AnyRuns) -> Array:
        raise NotImplementedError

    def pad(self, values: Array, padding: Array, how: str | None) -> None:
        """`values` [B, T, ...] repeats the edge of the episode where `padding` [B, T] is true."""
        if how == "zero":
            erase(values, padding)

    def fill_final_rows(self, values: Array, ends: Ends) -> None:
        """In a stream, the flat `values` repeats each last step where its final observation is."""
        zero = np.zeros((), values.dtype)
        for at, _ in ends:
            values[at] = zero


class _SlidingByLength(dict[int, Sliding]):
    def __init__(self, array: Array) -> None:
        self.array = array

    def __missing__(self, length: int) -> Sliding:
        return self.setdefault(length, Sliding(self.array, length))


class StoredColumn(Column):
    def __init__(self, array: Array, path: Path | None = None) -> None:
        self.array, self.path, self.row_bytes = array, path, row_bytes(array)
        self.sliding = _SlidingByLength(array)
        self._many = WORTH_SHARING // max(self.row_bytes, 1)
        self._is_flat = array.ndim == 1

    def take(self, rows: Rows) -> Array:
        index = rows.index
        if index.size >= self._many:
            return take_rows(self.array, index)
        # The rows are in range, and of all the modes "clip" has the tightest loop.
        return self.array[index] if self._is_flat else self.array.take(index, 0, None, "clip")

    def take_runs(self, runs: AnyRuns) -> Array:
        return runs.gather(self)


class ObsColumn(StoredColumn):
    path: Path

    def __init__(self, store: Store, path: Path) -> None:
        super().__init__(store.columns[path], path)
        self.store = store

    def fill_final_rows(self, values: Array, ends: Ends) -> None:
        reading.put_finals(self.store, self.path, values, ends)


class NextObsColumn(Column):
    """A step's next observation lies in the next row, unless the step ends its episode."""

    path: Path

    def __init__(self, store: Store, path: Path) -> None:
        array = store.columns[path]
        self.store, self.path, self.row_bytes = store, path, row_bytes(array)
        self._next_rows = StoredColumn(array[1:] if len(array) > 1 else array)
        self._next_rows._is_flat = False  # "clip" it is: a dataset's last step has no next row

    def take(self, rows: Rows) -> Array:
        values = self._next_rows.take(rows)
        if not rows.plain:
            reading.put_finals(self.store, self.path, values, rows.ends())
        return values

    def take_runs(self, runs: AnyRuns) -> Array:
        values = runs.gather(self._next_rows)
        reading.put_finals(self.store, self.path, values, runs.ends())
        return values


class FlagColumn(Column):
    row_bytes = 1

    def __init__(self, of_marks: Callable[[Array], Array]) -> None:
        self.of_marks = of_marks

    def take(self, rows: Rows | AnyRuns) -> Array:
        return np.zeros(rows.marks.shape, bool) if rows.plain else self.of_marks(rows.marks)

    def take_runs(self, runs: AnyRuns) -> Array:
        return self.take(runs)


class TimestepColumn(Column):
    def __init__(self, store: Store) -> None:
        self.store = store

    def take(self, rows: Rows) -> Array:
        return reading.timesteps(self.store, rows.index)

    def take_runs(self, runs: AnyRuns) -> Array:
        return runs.count_from(reading.timesteps(self.store, runs.first), 1, blank=0)

    def fill_final_rows(self, values: Array, ends: Ends) -> None:
        for at, _ in ends:
            values[at] += 1


class IdColumn(Column):
    """It is -1 wherever there is no step."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def take(self, rows: Rows) -> Array:
        return self.store.ids_of(rows.index).copy()

    def take_runs(self, runs: AnyRuns) -> Array:
        return runs.count_from(self.store.ids_of(runs.first), self.store.num_lanes, blank=-1)

    def pad(self, values: Array, padding: Array, how: str | None) -> None:
        values[padding] = -1

    def fill_final_rows(self, values: Array, ends: Ends) -> None:
        for at, _ in ends:
            values[at] = -1


class PerEpisodeColumn(Column):
    """A value of the episode that each row is in. It is read at anchors, so never in runs."""

    def __init__(self, store: Store, path: Path) -> None:
        self.store, self.array = store, store.per_episode[path]
        self.row_bytes = row_bytes(self.array)

    def take(self, rows: Rows) -> Array:
        return self.array.take(self.store.slots[rows.index], 0)


class ColumnGroup(Generic[Key]):
    """Columns that are read together, so that the helper thread can take some of them.

    Each comes with its key in the batch, and the number of the `Rows` that it is read at.
    """

    def __init__(self, columns: Sequence[tuple[Key, Column, int]]) -> None:
        self._jobs = [(key, column.take, which) for key, column, which in columns]
        width = sum(column.row_bytes for _, column, _ in columns)
        self._many = min(_MANY_ROWS, WORTH_SHARING // max(width, 1))

    def take(self, *rows: Rows) -> dict[Key, Array]:
        if len(rows[0].index) < self._many:
            return {key: take(rows[which]) for key, take, which in self._jobs}
        tasks = [functools.partial(take, rows[which]) for _, take, which in self._jobs]
        return {job[0]: values for job, values in zip(self._jobs, run_shared(tasks))}
