"""The leaves of a batch, on their way to a framework."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from episodic.primitives.arrays import Array
from episodic.primitives.ragged import Ragged


class RaggedParts(NamedTuple):
    """A `Ragged` in a framework's arrays: row `i` is `values[offsets[i]:offsets[i + 1]]`.

    It is a named tuple, which `DataLoader`, `pin_memory` and `jax.jit` all look inside.
    """

    values: Any
    offsets: Any


def converted(leaf: Any, convert: Callable[[Array], Any]) -> Any:
    """`convert` of a leaf's numbers, in this machine's byte order. Text stays as it is."""
    if isinstance(leaf, Ragged):
        return RaggedParts(converted(leaf.values, convert), convert(leaf.offsets))
    array = np.asarray(leaf)
    if is_text(array):
        return leaf
    return convert(array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("=")))


def is_text(leaf: Any) -> bool:
    """Whether it is a string, or an array of strings or of Python objects."""
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind in "OSTU"
    return isinstance(leaf, str | bytes)
