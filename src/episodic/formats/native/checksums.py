"""CRC-32 of large arrays, worked out on the helper thread while this one reads or writes."""

from __future__ import annotations

import functools
import time
import zlib
from collections.abc import Callable

import numpy as np

from episodic.primitives.arrays import Array
from episodic.primitives.helper_thread import share

_WORTH_SHARING = 1 << 19  # bytes, from which waking the helper saves time
_SMALLEST_CHUNK, _LARGEST_CHUNK = 1 << 18, 1 << 23
_WANTED_CHUNKS = 8

# A CRC is a polynomial over GF(2), modulo this one. The highest bit is the constant term.
_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31
_ALL_ONES = 0xFFFFFFFF

# The polynomial divides x ** _FAR + x ** (_FAR - _NEAR) + 1, and so every square of that too.
_NEAR, _FAR = 49_961, 91_639
_WORTH_FOLDING = 1 << 20  # bytes
_FOLDING_SECONDS = 0.004  # several times what the largest chunk needs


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
        found[number] = _folded_crc(chunks[number])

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


def _folded_crc(data: Array) -> int:
    """`zlib.crc32(data)`, about twice as fast for a large array.

    The CRC stays the same if a 32-bit word is set to zero and is XORed into the words `_NEAR` and
    `_FAR` places later. NumPy folds nearly all words forward like that, and zlib does the rest.

    >>> data = np.random.default_rng(0).integers(256, size=3_000_001, dtype=np.uint8)
    >>> _folded_crc(data[2:]) == zlib.crc32(data[2:])
    True
    """
    if len(data) < _WORTH_FOLDING:
        return zlib.crc32(data.data)
    foldable = data[: (len(data) // 4 - _FAR) // _NEAR * _NEAR * 4].view(np.uint32)
    older, newer, current = np.zeros((3, _NEAR), np.uint32)  # the last three blocks, as folded
    split, folded_bytes, deadline = _FAR - _NEAR, 0, time.perf_counter() + _FOLDING_SECONDS
    for block in foldable.reshape(-1, _NEAR):
        np.bitwise_xor(block, newer, out=current)
        current[:split] ^= older[-split:]
        current[split:] ^= newer[:-split]
        older, newer, current = newer, current, older
        folded_bytes += block.nbytes
        if time.perf_counter() > deadline:
            break  # each NumPy call is waiting for a busy thread's GIL, and zlib waits only once
    rest = data[folded_bytes:].copy()
    words = rest[: 4 * _FAR].view(np.uint32)
    words[:_NEAR] ^= newer
    words[:split] ^= older[-split:]
    words[split:] ^= newer
    # A CRC starts from all ones, which belong before the whole and not before the rest.
    return joined(_ALL_ONES, zlib.crc32(rest.data, _ALL_ONES), len(data))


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
        left = (left << 1) & _ALL_ONES
        right = (right >> 1) ^ (_POLYNOMIAL if right & 1 else 0)  # times x
    return product
