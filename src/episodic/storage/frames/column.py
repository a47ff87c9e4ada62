"""A column of frames: integer keys, beside the store that decodes them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from episodic.primitives.arrays import Array, Index, largest, pieces, read_only, smallest
from episodic.primitives.checks import as_integers
from episodic.primitives.memory import require_memory
from episodic.primitives.pieces import Pieces
from episodic.primitives.state import Saveable, State
from episodic.storage.frames.errors import FrameError
from episodic.storage.frames.file_ranges import PiecesOf
from episodic.storage.frames.store import FrameStore, distinct_keys, renumbered
from episodic.storage.frames.workers import send_as_it_is

_WORTH_CHECKING = 1 << 28  # bytes, from which a result is compared with the size of memory
PIECE = 1 << 23  # bytes that are decoded at a time, where a whole column is worked through
_ARRAY_METHODS = (
    *("all", "any", "argmax", "argmin", "astype", "clip", "copy", "flatten", "max", "mean"),
    *("min", "ravel", "reshape", "squeeze", "std", "sum", "tolist", "transpose", "var"),
)


class FrameColumn(NDArrayOperatorsMixin, Saveable):
    """Looks like a read-only array of N rows. Indexing it gives new, decoded arrays.

    Row i is the frame `keys[i]`. With `stack_axis`, `keys` is [N, k], and row i is its k frames
    stacked along that axis of the row. Arithmetic and methods such as `mean` decode every row.

    >>> from episodic.storage.frames.rows import RowStore
    >>> column = FrameColumn([[0, 1], [1, 2]], RowStore([np.array([[1, 2], [3, 4]])]), -1)
    >>> column.shape, column[1].tolist()
    ((2, 2, 2), [[1, 3], [2, 4]])
    """

    place_of: Callable[[int], str] | None = None  # says where a key is used, for its FrameError
    _saves_whole_store = False

    def __init__(self, keys: Any, store: FrameStore, stack_axis: int | None = None) -> None:
        keys = np.ascontiguousarray(as_integers("the keys of frames", keys))
        if not isinstance(store, FrameStore):
            raise ValueError(f"a column of frames needs a FrameStore, not {type(store).__name__}")
        if keys.ndim != (1 if stack_axis is None else 2):
            raise ValueError(
                f"keys of shape {keys.shape} must be [N], or [N, k] with a stack_axis, "
                f"which is {stack_axis}"
            )
        if keys.size and (smallest(keys) < 0 or largest(keys) > store.count):
            raise ValueError(f"the keys of frames must be from 0 to {store.count}")
        row_shape = list(store.shape)
        if stack_axis is not None:
            stack_axis = checked_stack_axis("a stack", stack_axis, len(row_shape) + 1)
            row_shape.insert(stack_axis, keys.shape[1])
        self.keys, self.store, self.stack_axis = read_only(keys), store, stack_axis
        self.shape: tuple[int, ...] = (len(keys), *row_shape)
        self.dtype: np.dtype[Any] = store.dtype
        send_as_it_is(FrameColumn)

    def with_keys(self, keys: Array) -> FrameColumn:
        """Other rows of the same store. No frame is copied."""
        column = FrameColumn(keys, self.store, self.stack_axis)
        column.place_of = self.place_of
        return column

    def chosen(self, rows: Index) -> FrameColumn:
        """These rows, still encoded."""
        return self.with_keys(self.keys.take(rows, 0))

    def decode(self, keys: Sequence[Array]) -> list[Array]:
        """The rows of each array of keys, as `Decoder` says."""
        try:
            return decode_rows(self.store, self.stack_axis, keys)
        except FrameError as error:
            raise self.named_error(error) from error.__cause__

    def named_error(self, error: FrameError) -> FrameError:
        """An error of the store, with the place at which its frame is used, if that is known."""
        place = None if self.place_of is None else self.place_of(error.key)
        return FrameError(error.key, error.cause, place)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """As an array, that is, decoded. `stored_bytes` gives what it takes now."""
        return self.size * self.itemsize

    def __repr__(self) -> str:
        return f"FrameColumn({self.dtype}{list(self.shape)})"

    def __getitem__(self, index: Any) -> Any:
        """As for an array. Only the rows that the first axis names are decoded."""
        first, *others = index if isinstance(index, tuple) and index else (index,)
        if isinstance(first, slice):
            chosen = range(len(self))[first]
            rows, place = np.arange(chosen.start, chosen.stop, chosen.step), slice(None)
            return self.take(rows)[(place, *others)] if others else self.take(rows)
        rows = np.asarray(first)
        if rows.dtype == bool and rows.shape == (len(self),):
            rows = np.flatnonzero(rows)
        if rows.dtype.kind not in "iu" and rows.size:  # such as `...`, None or a mask of pixels
            return np.asarray(self)[index]
        if not others:
            return self.take(rows)[()]
        # The decoded rows are indexed again, so that other indices combine as NumPy has them.
        return self.take(rows.ravel())[(np.arange(rows.size).reshape(rows.shape), *others)]

    def take(self, rows: Any, axis: int = 0) -> Array:
        if axis != 0:
            raise ValueError("frames are taken along axis 0; use np.asarray(column) for another")
        return self.decode([self.keys.take(as_integers("rows", rows), 0)])[0]

    def __iter__(self) -> Iterator[Array]:
        return (row for piece in self.decoded_pieces() for row in piece)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("frames cannot become an array without being copied")
        return np.asarray(self.decode([self.keys])[0], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(out, FrameColumn) for out in options.get("out", ())):
            raise ValueError("a column of frames is read-only; use np.array(column) for a copy")
        arrays = [np.asarray(each) if isinstance(each, FrameColumn) else each for each in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name not in _ARRAY_METHODS:
                raise AttributeError(f"a FrameColumn has no {name!r}; use np.asarray(column)")
            return lambda *args, **options: getattr(np.asarray(self), name)(*args, **options)

    def verify(self) -> None:
        """Compare the checksums of any mapped files that the rows lie in, once."""
        self.store.verify(distinct_keys([self.keys]))

    def decoded_pieces(self) -> Iterator[Array]:
        """All the rows in order, verified, some megabytes at a time."""
        self.verify()
        array_like: Any = self
        return (self[rows] for rows in pieces(array_like, PIECE))

    def as_pieces(self) -> Pieces:
        """For a state, to be saved as an ordinary array."""
        return PiecesOf(self, self.shape, self.dtype, self.decoded_pieces)

    def state(self) -> State:
        column = self if self._saves_whole_store else compacted([self])[0]
        return {"keys": column.keys, "store": column.store, "stack_axis": column.stack_axis}

    def for_worker(self) -> tuple[Any, ...]:
        return FrameColumn, (self.keys, self.store, self.stack_axis)

    def __setstate__(self, state: State) -> None:
        FrameColumn.__init__(self, state["keys"], state["store"], state["stack_axis"])


def checked_stack_axis(name: str, stack_axis: int, ndim: int) -> int:
    """The axis as counted from the front, in rows of `ndim` axes."""
    if not -ndim <= stack_axis < ndim:
        raise ValueError(f"{name} has {ndim} axes, so its stack_axis cannot be {stack_axis}")
    return stack_axis % ndim


def decode_rows(store: FrameStore, stack_axis: int | None, keys: Sequence[Array]) -> list[Array]:
    """The rows that each array of keys names. All their frames are read from `store` at once."""
    flat = keys[0].ravel() if len(keys) == 1 else np.concatenate([np.zeros(0, int), *keys], None)
    needed = len(flat) * store.frame_bytes
    if needed > _WORTH_CHECKING:
        require_memory(needed, f"decoding {len(flat):,} frames", "read fewer at a time")
    frames, decoded, start = store.read(flat), [], 0
    for each in keys:
        rows = frames[start : start + each.size].reshape(each.shape + store.shape)
        decoded.append(_stacked(rows, each.ndim - 1, stack_axis) if stack_axis else rows)
        start += each.size
    return decoded


def _stacked(frames: Array, leading: int, stack_axis: int) -> Array:
    """A copy of `frames`, with the axis after the `leading` ones moved to `stack_axis` of a row."""
    stacks = np.empty(np.moveaxis(frames, leading, leading + stack_axis).shape, frames.dtype)
    # NumPy copies one long plane at a time several times as fast as it interleaves them all.
    planes = np.moveaxis(stacks, leading + stack_axis, 0)
    for plane, source in zip(planes, np.moveaxis(frames, leading, 0)):
        plane[...] = source
    return stacks


def compacted(columns: Sequence[FrameColumn]) -> list[FrameColumn]:
    """Columns of one store, on a store that holds only their frames. No frame is copied, and
    when they are saved together, each is written once."""
    store, kept = columns[0].store.only(distinct_keys(column.keys for column in columns))
    same_keys, results = len(kept) == columns[0].store.count, []
    for column in columns:
        keys = column.keys if same_keys else renumbered(column.keys, kept)
        results.append(FrameColumn(keys, store, column.stack_axis))
        results[-1]._saves_whole_store = True
    return results


def stored_bytes(columns: Sequence[FrameColumn]) -> int:
    """What columns of one store take: their keys, and each of their frames once."""
    keys = [column.keys for column in columns]
    return sum(each.nbytes for each in keys) + columns[0].store.stored_bytes(distinct_keys(keys))
