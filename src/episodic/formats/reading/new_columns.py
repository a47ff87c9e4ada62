"""Columns that a reader fills itself, within the limit on memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from episodic.formats.options import LoadOptions
from episodic.formats.stored import Stored
from episodic.primitives.arrays import Array, Index
from episodic.storage.frames.column import FrameColumn
from episodic.storage.frames.rows import RowStore

LARGEST_TEXT_ARRAY = 1 << 28  # bytes, above which each distinct text is held only once


def text_column(name: str, texts: Sequence[str], numbers: Index, options: LoadOptions) -> Any:
    """Row i is `texts[numbers[i]]`. An array of text is as wide as the longest in every row, so
    one that would be large becomes a column that looks its rows up."""
    used = np.flatnonzero(np.bincount(numbers, minlength=len(texts)))
    dtype = np.dtype(f"U{max(1, *(len(texts[number]) for number in used.tolist()))}")
    distinct = reserved_zeros(name, (len(used),), dtype, options)
    distinct[:] = [texts[number] for number in used.tolist()]
    places = numbers if len(used) == len(texts) else used.searchsorted(numbers)
    if len(numbers) * dtype.itemsize > LARGEST_TEXT_ARRAY:
        return FrameColumn(places + 1, RowStore([distinct]))
    return distinct.take(places, 0, reserved_zeros(name, (len(numbers),), dtype, options), "clip")


def reserved_zeros(name: str, shape: tuple[int, ...], dtype: Any, options: LoadOptions) -> Array:
    """A new array of zeros, if it fits within the limit."""
    options.reserve([Stored(name, shape, np.dtype(dtype))])
    return options.empty(shape, np.dtype(dtype))
