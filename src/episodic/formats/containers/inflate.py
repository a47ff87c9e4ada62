"""Reading gzip-compressed HDF5 chunks on several threads, where HDF5 itself uses one."""

from __future__ import annotations

import math
import zlib
from typing import Any

import numpy as np
from h5py import h5t, h5z
from h5py._objects import phil

from episodic.formats.containers.threads import in_threads
from episodic.primitives.arrays import Array

WORTH_IT = 1 << 20


def read_into(dataset: Any, out: Array) -> bool:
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

    def read_band(band: int) -> None:
        # One thread takes all the chunks of its rows, which share cache lines in `out`.
        for place in np.ndindex(*grid[1:]):
            corner = tuple(index * step for index, step in zip((band, *place), chunk))
            with phil:  # h5py's own lock, which older versions fail to take here, and then crash
                skipped, packed = dataset.read_direct_chunk(corner)
            values = np.frombuffer(packed if skipped else _inflated(packed, nbytes), dtype)
            target = out[tuple(slice(at, at + step) for at, step in zip(corner, chunk))]
            target[...] = values.reshape(chunk)[tuple(map(slice, target.shape))]

    in_threads(read_band, range(grid[0]))
    return True


def _inflated(packed: bytes, nbytes: int) -> bytes:
    inflater = zlib.decompressobj()
    data = inflater.decompress(packed, nbytes + 1)
    if len(data) != nbytes or not inflater.eof:
        raise ValueError("a compressed chunk is damaged")
    return data
