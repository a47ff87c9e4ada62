"""The rows of an HDF5 dataset as blobs, which stay in the file wherever its layout allows."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from h5py import h5d, h5t, h5z

from episodic.formats.containers.hdf5 import Hdf5
from episodic.formats.options import LoadOptions
from episodic.formats.stored import Stored
from episodic.primitives.arrays import INT, Array, Index, offsets_of
from episodic.storage.frames.blobs import ArrayBlobs, Blobs
from episodic.storage.frames.files import FileBlobs


def deflated_rows(file: Hdf5, array: Stored) -> Blobs | None:
    """Each row as a zlib stream, if that is how the file holds them."""
    return _rows_in_file(file, array, [h5z.FILTER_DEFLATE])


def plain_rows(file: Hdf5, array: Stored, options: LoadOptions) -> Blobs:
    """Each row's bytes. Those that do not lie in one piece in the file are read into memory."""
    return _rows_in_file(file, array, []) or rows_in_memory(options.read_one(array), options)


def rows_in_memory(rows: Array, options: LoadOptions) -> Blobs:
    """From numbers [N, ...], or from objects [N] that are arrays of uint8."""
    if not rows.dtype.hasobject:
        row_bytes = math.prod(rows.shape[1:]) * rows.itemsize
        return ArrayBlobs(rows.reshape(-1).view(np.uint8), np.arange(len(rows) + 1) * row_bytes)
    offsets = offsets_of(np.fromiter(map(len, rows), INT, len(rows)))
    data = options.empty((int(offsets[-1]),), np.dtype(np.uint8))
    options.reserve([Stored("its frames", data.shape, data.dtype)])
    return ArrayBlobs(np.concatenate([data[:0], *rows], out=data, casting="no"), offsets)


def _rows_in_file(file: Hdf5, array: Stored, filters: list[int]) -> Blobs | None:
    """`array` is a Dataset, so it is already known to lie in this file."""
    node, count = h5d.open(file.file.id, array.name.encode()), array.shape[0]
    settings = node.get_create_plist()
    if array.dtype.hasobject or node.get_type() != h5t.py_create(array.dtype):
        return None
    if node.get_space_status() == h5d.SPACE_STATUS_NOT_ALLOCATED and count:
        raise _unwritten(array)
    if [settings.get_filter(n)[0] for n in range(settings.get_nfilters())] != filters:
        return None
    if file.file.userblock_size:  # releases of HDF5 differ on whether addresses include it
        return None
    row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
    if settings.get_layout() == h5d.CONTIGUOUS and node.get_offset() is not None:
        if count * row_bytes > file.file.id.get_filesize():
            raise _unwritten(array)
        places = node.get_offset() + np.arange(count) * row_bytes, np.full(count, row_bytes)
    elif settings.get_layout() == h5d.CHUNKED and settings.get_chunk() == (1, *array.shape[1:]):
        if not (found := _chunk_places(node, array)):
            return None
        places = found
    else:
        return None
    return FileBlobs([file.file.filename], np.zeros(count, INT), *places)


def _chunk_places(node: Any, array: Stored) -> tuple[Index, Index] | None:
    """The offset and the size [N] of each row's chunk, or None if a filter was skipped for one."""
    chunks: list[Any] = []
    if hasattr(node, "chunk_iter"):
        node.chunk_iter(chunks.append)
    else:  # HDF5 before 1.12.3
        chunks = [node.get_chunk_info(number) for number in range(node.get_num_chunks())]
    chunks.sort()
    if len(chunks) != array.shape[0]:
        raise _unwritten(array)
    if any(chunk.filter_mask for chunk in chunks):
        return None
    return np.array([c.byte_offset for c in chunks], INT), np.array([c.size for c in chunks], INT)


def _unwritten(array: Stored) -> ValueError:
    return ValueError(
        f"some rows of {array.name} were never written, as when a recording is cut off; leave it "
        "out with fields= or episodes="
    )
