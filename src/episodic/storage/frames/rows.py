"""The rows of arrays as frames, so that mapped data is chosen and joined without being copied."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from episodic.primitives.arrays import Array, Index, has_false
from episodic.primitives.mapped import verify_mapped
from episodic.primitives.state import State
from episodic.storage.frames.column import FrameColumn
from episodic.storage.frames.errors import FrameError
from episodic.storage.frames.file_ranges import FileRanges, joined_ranges
from episodic.storage.frames.joining import JoinedKeys
from episodic.storage.frames.store import FrameStore


class RowStore(FrameStore):
    """The rows of contiguous arrays, FileRanges or FrameColumns, one after another, in `dtype` or
    in one that holds them all.

    >>> RowStore([np.array([5, 6]), np.array([7])]).read(np.array([3, 0, 1]))
    array([7, 0, 5])
    """

    mappable = ("rows",)

    def __init__(self, arrays: Sequence[Any], dtype: Any = None) -> None:
        self.arrays: list[Any] = []
        for in_files, run in itertools.groupby(arrays, _dtype_if_in_files):
            alike = list(run)
            self.arrays += alike if in_files is None else [joined_ranges(alike)]
        self.joined_keys = JoinedKeys([len(array) for array in self.arrays])
        if dtype is None:
            dtype = functools.reduce(np.promote_types, {array.dtype for array in arrays})
        super().__init__(arrays[0].shape[1:], dtype, self.joined_keys.count)

    def read(self, keys: Index) -> Array:
        """Where most rows are of the first array, as they are when it is the only one but for its
        final observations, one gather reads them, and the others are then put right."""
        first = self.arrays[0]
        mostly_first = isinstance(first, np.ndarray) and 2 * len(first) > self.count
        if not mostly_first or first.dtype != self.dtype:
            return super().read(keys)
        out: Array = first.take(keys - 1, 0, mode="clip")
        in_first = (keys > 0) & (keys <= len(first))
        if has_false(in_first):
            out[~in_first] = super().read(keys[~in_first])
        return out

    def read_distinct(self, keys: Index, out: Array, rows: Index) -> None:
        for part, run, own_keys in self.joined_keys.by_part(keys):
            try:
                out[rows[run]] = self.arrays[part].take(own_keys - 1, 0)
            except FrameError as error:
                its_keys = own_keys
                if isinstance(self.arrays[part], FrameColumn):
                    its_keys = self.arrays[part].keys[own_keys - 1]
                damaged = (its_keys.reshape(len(own_keys), -1) == error.key).any(1)
                raise FrameError(keys[run][damaged.argmax()], error.cause) from error.__cause__

    def verify(self, keys: Index) -> None:
        for part, _, own_keys in self.joined_keys.by_part(keys):
            array = self.arrays[part]
            if isinstance(array, FrameColumn):
                array.chosen(own_keys - 1).verify()
            elif isinstance(array, FileRanges):
                array.verify((own_keys - 1) * array.row_bytes)
            else:
                verify_mapped(array)

    def state(self) -> State:
        return {"rows": FrameColumn(np.arange(1, self.count + 1), self).as_pieces()}

    def __setstate__(self, state: State) -> None:
        RowStore.__init__(self, [state["rows"]])


def column_of(arrays: Sequence[Any]) -> FrameColumn:
    """All the rows of what a RowStore takes, left where they are."""
    store = RowStore(arrays)
    return FrameColumn(np.arange(1, store.count + 1), store)


def _dtype_if_in_files(array: Any) -> str | None:
    return array.dtype.str if isinstance(array, FileRanges) else None
