"""Reading gzip-compressed HDF5 chunks on several threads, where HDF5 itself uses one."""

from __future__ import annotations

import itertools
import math
import operator
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from h5py import h5t, h5z

from episodic.formats.containers.threads import in_threads
from episodic.primitives.arrays import Array

WORTH_IT = 1 << 20
_MOST_BATCH_BYTES = 1 << 21

Corner = tuple[int, ...]
Chunk = tuple[Corner, int, bytes]  # where it starts, whether it skipped the filter, and its bytes


def read_into(file: Any, dataset: Any, out: Array) -> bool:
    """Fill `out` and return True, or return False for a layout that is best left to HDF5."""
    settings = dataset.get_create_plist()
    filters = [settings.get_filter(number)[0] for number in range(settings.get_nfilters())]
    chunk, dtype = settings.get_chunk(), dataset.dtype
    if filters != [h5z.FILTER_DEFLATE] or dataset.get_type() != h5t.py_create(dtype):
        return False
    grid = [-(-size // step) for size, step in zip(out.shape, chunk)]
    nbytes = math.prod(chunk) * dtype.itemsize
    if nbytes < 1 << 12 or dataset.get_num_chunks() != math.prod(grid):  # tiny, or never written
        return False

    def batches() -> Iterator[list[Chunk]]:
        """Chunks in order, so that those whose rows share cache lines in `out` go together."""
        corners = (tuple(map(operator.mul, place, chunk)) for place in np.ndindex(*grid))
        count = max(1, min(math.prod(grid[1:]), _MOST_BATCH_BYTES // nbytes))
        while some := list(itertools.islice(corners, count)):
            yield _packed_chunks(file, dataset, some)

    def unpack(batch: list[Chunk]) -> None:
        for corner, skipped, packed in batch:
            values = np.frombuffer(packed if skipped else _inflated(packed, nbytes), dtype)
            target = out[tuple(slice(at, at + step) for at, step in zip(corner, chunk))]
            target[...] = values.reshape(chunk)[tuple(map(slice, target.shape))]

    in_threads(unpack, batches())
    return True


def _packed_chunks(file: Any, dataset: Any, corners: list[Corner]) -> list[Chunk]:
    """Read chunks as they are stored. Only the thread that called `load` does this.

    Older h5py does not take its lock for `read_direct_chunk`, and so crashes if another thread is
    inside HDF5. It does hold the lock while it runs a callback, so the chunks are read in one.
    """
    chunks: list[Chunk] = []

    def read(link: bytes) -> bool:
        for corner in corners:
            skipped, packed = dataset.read_direct_chunk(corner)
            chunks.append((corner, skipped, packed))
        return True  # which stops the iteration

    file.links.iterate(read)
    return chunks


def _inflated(packed: bytes, nbytes: int) -> bytes:
    inflater = zlib.decompressobj()
    data = inflater.decompress(packed, nbytes + 1)
    if len(data) != nbytes or not inflater.eof:
        raise ValueError("a compressed chunk is damaged")
    return data
