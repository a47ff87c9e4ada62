"""The rows of arrays as frames, so that mapped data is chosen and joined without being copied."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from episodic.primitives.arrays import Array, Index, has_false
from episodic.primitives.mapped import verify_mapped
from episodic.primitives.state import State
from episodic.storage.frames.column import FrameColumn
from episodic.storage.frames.errors import FrameError
from episodic.storage.frames.joining import JoinedKeys
from episodic.storage.frames.store import FrameStore


class RowStore(FrameStore):
    """The rows of contiguous arrays, or of FrameColumns, one after another, in `dtype` or in one
    that holds them all.

    >>> RowStore([np.array([5, 6]), np.array([7])]).read(np.array([3, 0, 1]))
    array([7, 0, 5])
    """

    mappable = ("rows",)

    def __init__(self, arrays: Sequence[Any], dtype: Any = None) -> None:
        self.arrays = list(arrays)
        self._joined = JoinedKeys([len(array) for array in arrays])
        if dtype is None:
            dtype = functools.reduce(np.promote_types, {array.dtype for array in arrays})
        super().__init__(arrays[0].shape[1:], dtype, self._joined.count)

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
        for part, run, own_keys in self._joined.by_part(keys):
            try:
                out[rows[run]] = self.arrays[part].take(own_keys - 1, 0)
            except FrameError as error:
                column_keys = self.arrays[part].keys[own_keys - 1].reshape(len(own_keys), -1)
                damaged = (column_keys == error.key).any(1)
                raise FrameError(keys[run][damaged.argmax()], error.cause) from error.__cause__

    def verify(self, keys: Index) -> None:
        for part, _, own_keys in self._joined.by_part(keys):
            array = self.arrays[part]
            if isinstance(array, FrameColumn):
                array.chosen(own_keys - 1).verify()
            else:
                verify_mapped(array)

    def state(self) -> State:
        return {"rows": FrameColumn(np.arange(1, self.count + 1), self).as_pieces()}

    def __setstate__(self, state: State) -> None:
        RowStore.__init__(self, [state["rows"]])
