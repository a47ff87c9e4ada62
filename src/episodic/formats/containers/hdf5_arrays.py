"""The datasets of an HDF5 file, whose headers are checked before anything is read."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np
from h5py import h5d, h5s

from episodic.formats.containers import heaps, inflate
from episodic.formats.containers.hdf5_names import outside_error, text
from episodic.formats.errors import blaming
from episodic.formats.stored import Run, Stored, copy_runs
from episodic.primitives.arrays import Array

if TYPE_CHECKING:
    from episodic.formats.containers.hdf5 import Hdf5

_BLOCK_BYTES = 1 << 16


class Dataset(Stored):
    def __init__(self, file: Hdf5, link: bytes, node: Any) -> None:
        self._file, self._link, self.name = file, link, text(link)
        settings = node.get_create_plist()
        if settings.get_external_count():
            raise outside_error(self.name, "external storage")
        if settings.get_layout() == h5d.VIRTUAL:
            raise outside_error(self.name, "a virtual dataset")
        self._node, shape = node, node.shape
        self.is_null = shape is None
        self.shape, (self.dtype, self._memory_type) = shape or (), file.types_of(node)
        self.vlen = h5py.check_vlen_dtype(node.dtype) if self.dtype.hasobject else None
        # A filtered chunk is unpacked whole, however little of it the dataset uses.
        self._chunk = settings.get_chunk() if settings.get_nfilters() else None

    @property
    def nbytes(self) -> int:
        return max(math.prod(self.shape), math.prod(self._chunk or ())) * self.dtype.itemsize

    def read_into(self, out: Array) -> None:
        if not out.size or self.is_null:
            return
        if self.dtype.hasobject:
            dataset = self._file.guarded[self._link]
            heaps.require_sound_type(dataset.id.get_type())
            out[...] = dataset[()]
            return
        node, self._node = self._node or h5d.open(self._file.file.id, self._link), None
        is_large = self._chunk and out.nbytes >= inflate.WORTH_IT
        if not (is_large and inflate.read_into(self._file.file.id, node, out)):
            node.read(h5s.ALL, h5s.ALL, out, self._memory_type)

    @property
    def _block_rows(self) -> int:
        """The rows to read at a time, which are whole chunks, so that none is unpacked twice."""
        chunk_rows = self._chunk[0] if self._chunk else 1
        chunk_bytes = chunk_rows * math.prod(self.shape[1:]) * self.dtype.itemsize
        return chunk_rows * max(1, _BLOCK_BYTES // max(1, chunk_bytes))

    @property
    def working_bytes(self) -> int:
        if self.dtype.hasobject or not self.shape or self.shape[0] <= self._block_rows:
            return self.nbytes
        block = self._block_rows * math.prod(self.shape[1:])
        return max(block, math.prod(self._chunk or ())) * self.dtype.itemsize

    def read_runs_into(self, runs: Iterable[Run], out: Array) -> None:
        if self.dtype.hasobject or not out.size:
            return super().read_runs_into(runs, out)
        step = self._block_rows

        def block_with(row: int) -> tuple[int, Array]:
            start = row - row % step
            return start, self._read_block(start, min(step, self.shape[0] - start))

        copy_runs(runs, out, block_with)

    def _read_block(self, start: int, count: int) -> Array:
        node = self._node or h5d.open(self._file.file.id, self._link)
        block, space = np.empty((count, *self.shape[1:]), self.dtype), node.get_space()
        space.select_hyperslab((start,) + (0,) * (block.ndim - 1), block.shape)
        node.read(h5s.create_simple(block.shape), space, block, self._memory_type)
        return block

    def last_row(self) -> Array:
        if self.dtype.hasobject or self.nbytes <= _BLOCK_BYTES // 2:
            return self.read()[-1:]
        with blaming(self.name):
            return self._read_block(self.shape[0] - 1, 1)


class Strings(Stored):
    """Text of varying length, as a NumPy string array."""

    def __init__(self, values: Array, name: str) -> None:
        self._strings = [text(value) for value in values.flat]
        self.name, self.shape = name, values.shape
        self.dtype = np.dtype(f"U{max(1, max(map(len, self._strings), default=1))}")

    def read_into(self, out: Array) -> None:
        out.reshape(-1)[:] = self._strings
