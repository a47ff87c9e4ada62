"""Columns: each reads one leaf of a batch, at the rows that a view has chosen.

Some are stored, and the others are derived: the flags, `next_obs`, timesteps and ids. All give
new arrays. A column of frames gives their keys, and the batch is decoded last.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, erase, row_bytes
from episodic.primitives.helper_thread import WORTH_SHARING, run_shared, take_rows
from episodic.primitives.nest import Path
from episodic.storage import reading
from episodic.storage.rows import AnyRuns, Ends, EqualRuns, Rows
from episodic.storage.sliding import Sliding
from episodic.storage.store import Store

Key = TypeVar("Key")

# Narrow rows wait on memory, so this many are worth sharing with the helper thread, however few
# bytes they hold.
_MANY_ROWS = 2048


class Column:
    """Reads one leaf of a batch: with `take` at any rows, or with `take_runs` at runs of rows."""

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
        """In a stream, `values` repeats each last step where its final observation is."""


class _SlidingByLength(dict[int, Sliding]):
    def __init__(self, array: Array) -> None:
        self.array = array

    def __missing__(self, length: int) -> Sliding:
        return self.setdefault(length, Sliding(self.array, length))


class StoredColumn(Column):
    def __init__(self, array: Array, path: Path | None = None) -> None:
        self.array, self.path, self.row_bytes = array, path, row_bytes(array)
        self._sliding = _SlidingByLength(array)
        self._zero = np.zeros((), array.dtype)
        self._rows_to_share = WORTH_SHARING // max(self.row_bytes, 1)

    def take(self, rows: Rows) -> Array:
        index = rows.index
        if index.size >= self._rows_to_share:
            return take_rows(self.array, index)
        return self.array.take(index, 0, None, "clip")  # of all modes, it has the tightest loop

    def take_runs(self, runs: AnyRuns) -> Array:
        if type(runs) is EqualRuns:
            return self._sliding[runs.length].read(runs.starts, runs.wraps)
        return runs.gather(self.array)  # type: ignore[union-attr]

    def fill_final_rows(self, values: Array, ends: Ends) -> None:
        for at, _ in ends:
            values[at] = self._zero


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
        # A dataset's very last step has no next row. Its index is clipped, and it is an end.
        self.next_rows = StoredColumn(array[1:] if len(array) > 1 else array)

    def take(self, rows: Rows) -> Array:
        values = self.next_rows.take(rows)
        if not rows.plain:
            reading.put_finals(self.store, self.path, values, rows.ends())
        return values

    def take_runs(self, runs: AnyRuns) -> Array:
        values = self.next_rows.take_runs(runs)
        reading.put_finals(self.store, self.path, values, runs.ends())
        return values


class FlagColumn(Column):
    row_bytes = 1

    def __init__(self, of_marks: Callable[[Array], Array]) -> None:
        self.of_marks = of_marks

    def take(self, rows: Rows | AnyRuns) -> Array:
        return np.zeros(rows.marks.shape, bool) if rows.plain else self.of_marks(rows.marks)

    take_runs = take  # type: ignore[assignment]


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
        self._columns = columns
        width = sum(column.row_bytes for _, column, _ in columns)
        self.rows_to_share = min(_MANY_ROWS, WORTH_SHARING // max(width, 1))

    def take(self, *rows: Rows) -> dict[Key, Array]:
        tasks = [functools.partial(column.take, rows[which]) for _, column, which in self._columns]
        values = (
            run_shared(tasks)
            if len(rows[0].index) >= self.rows_to_share
            else [run() for run in tasks]
        )
        return {key: each for (key, _, _), each in zip(self._columns, values)}


class TransitionColumns(Generic[Key]):
    """The flags and `next_obs` are read at a transition's last step, and the rest at its first."""

    def __init__(self, store: Store, columns: dict[Key, Column]) -> None:
        self.store = store
        # Observations come first, so that `next_obs` finds its neighbour in this thread's cache.
        in_order = sorted(columns.items(), key=lambda item: item[1].path not in store.obs_paths)
        at_last = (FlagColumn, NextObsColumn)
        self._group = ColumnGroup([(key, c, int(isinstance(c, at_last))) for key, c in in_order])

        stored = [(key, c.array) for key, c in in_order if isinstance(c, StoredColumn)]
        self._flat = [(key, array) for key, array in stored if array.ndim == 1]
        self._wide = [(key, array) for key, array in stored if array.ndim > 1]
        self._next_obs = [
            (key, c.next_rows.array, c.path) for key, c in in_order if isinstance(c, NextObsColumn)
        ]
        self._flags = [(key, c.of_marks) for key, c in in_order if isinstance(c, FlagColumn)]
        self._others = [(k, c) for k, c in in_order if not isinstance(c, (StoredColumn, *at_last))]

    def take(self, anchors: Index, last: Rows, batch: dict[Key, Array]) -> None:
        if len(anchors) >= self._group.rows_to_share:
            first = last if last.index is anchors else Rows(self.store, anchors)
            batch.update(self._group.take(first, last))
            return
        # The same without a call for each column, which would add a fifth to a small batch's time.
        for key, array, path in self._next_obs:
            batch[key] = values = array.take(last.index, 0, None, "clip")
            if not last.plain:
                reading.put_finals(self.store, path, values, last.ends())
        for key, array in self._wide:
            batch[key] = array.take(anchors, 0, None, "clip")
        for key, array in self._flat:
            batch[key] = array[anchors]
        for key, of_marks in self._flags:
            batch[key] = np.zeros(len(anchors), bool) if last.plain else of_marks(last.marks)
        for key, column in self._others:
            batch[key] = column.take(Rows(self.store, anchors))
