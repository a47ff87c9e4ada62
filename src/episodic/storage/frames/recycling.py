"""Memory for large batches, used again once nothing refers to the batch that it held.

The system clears each page of a new array when it is first written. For a batch of camera frames,
that takes half as long as decoding H.264.
"""

from __future__ import annotations

import collections
import contextlib
import math
import weakref
from typing import Any

import numpy as np

from episodic.primitives.arrays import Array

_SMALLEST = 1 << 23  # bytes; below this, the allocator itself uses memory again
_LARGEST = 1 << 27
_free: collections.deque[Array] = collections.deque(maxlen=4)


def recycled_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """As `np.empty`."""
    size = math.prod(shape) * dtype.itemsize
    if not _SMALLEST <= size <= _LARGEST:
        return np.empty(shape, dtype)
    memory = _free_memory(size)
    # Every view of `lease` keeps it alive, since its own base is no array to refer to instead.
    lease = np.frombuffer(memory.data, dtype)
    weakref.finalize(lease, _free.append, memory).atexit = False
    return lease.reshape(shape)


def _free_memory(size: int) -> Array:
    with contextlib.suppress(IndexError):  # another thread took the last
        for _ in range(len(_free)):
            memory = _free.popleft()
            if len(memory) == size:
                return memory
            _free.append(memory)
    return np.empty(size, np.uint8)
