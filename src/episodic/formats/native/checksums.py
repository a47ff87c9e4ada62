"""CRC-32 of large arrays, worked out on the helper thread while this one reads or writes."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable

import numpy as np

from episodic.primitives.arrays import Array
from episodic.primitives.helper_thread import share

_WORTH_SHARING = 1 << 19  # bytes, from which waking the helper saves time
_SMALLEST_CHUNK, _LARGEST_CHUNK = 1 << 18, 1 << 22
_WANTED_CHUNKS = 16

# A CRC is a polynomial over GF(2), modulo this one. The highest bit is the constant term.
_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31


def bytes_of(array: Array) -> Array:
    """A flat uint8 view of a contiguous array."""
    return array.reshape(-1).view(np.uint8) if array.nbytes else np.zeros(0, np.uint8)


def checksum_while(move: Callable[[Array], object], data: Array, checksum: int = 0) -> int:
    """`zlib.crc32(data, checksum)` of bytes, after `move` has read or written each chunk in turn.

    >>> data = np.arange(10**6).view(np.uint8)
    >>> checksum_while(len, data, 7) == zlib.crc32(data, 7)
    True
    """
    if len(data) < _WORTH_SHARING:
        move(data)
        return zlib.crc32(data.data, checksum)
    size = min(max(len(data) // _WANTED_CHUNKS, _SMALLEST_CHUNK), _LARGEST_CHUNK)
    chunks = [data[at : at + size] for at in range(0, len(data), size)]
    found = [0] * len(chunks)

    def work_out(number: int) -> None:
        found[number] = zlib.crc32(chunks[number].data)

    # The helper follows us through the chunks, and we then work back from the end to meet it.
    finishers = []
    for number, chunk in enumerate(chunks):
        move(chunk)
        finishers.append(share(functools.partial(work_out, number)))
    for finish in reversed(finishers):
        finish()
    for chunk, of_chunk in zip(chunks, found):
        checksum = joined(checksum, of_chunk, len(chunk))
    return checksum


def checksum_of(data: Array) -> int:
    """The CRC-32 of bytes that are already in memory, or mapped."""
    return checksum_while(lambda chunk: None, data)


def joined(first: int, second: int, second_size: int) -> int:
    """The CRC-32 of two runs of bytes, one after the other, from the CRC-32 of each.

    >>> joined(zlib.crc32(b"ab"), zlib.crc32(b"cde"), 3) == zlib.crc32(b"abcde")
    True
    """
    return _product(first, _x_to_the(8 * second_size)) ^ second if first else second


@functools.lru_cache(1024)
def _x_to_the(power: int) -> int:
    if power < 32:
        return _ONE >> power
    root = _x_to_the(power // 2)
    return _product(_ONE >> power % 2, _product(root, root))


def _product(left: int, right: int) -> int:
    product = 0
    while left:
        if left & _ONE:
            product ^= right
        left = (left << 1) & 0xFFFFFFFF
        right = (right >> 1) ^ (_POLYNOMIAL if right & 1 else 0)  # times x
    return product
