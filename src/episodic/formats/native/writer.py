"""Saving: h5py lays out the file, and the arrays are then written straight from memory."""

from __future__ import annotations

import contextlib
import json
import os
import pathlib
from typing import IO, Any

import h5py
import numpy as np
from h5py import h5d, h5p, h5s, h5t

from episodic.formats import atomic
from episodic.formats.native import layout
from episodic.formats.native.manifest import Encoder
from episodic.formats.options import Progress
from episodic.primitives.arrays import Array
from episodic.primitives.process import many_locks
from episodic.primitives.state import Lanes


def write(path: pathlib.Path, value: Any, progress: Progress) -> None:
    with atomic.replacing(path) as new, atomic.drafting(new) as draft:
        # The objects are locked while their arrays are written, but not while the disk catches up.
        with many_locks, contextlib.ExitStack() as guards:
            encoder = Encoder(guards)
            manifest = json.dumps(encoder.manifest(value)).encode()
            offsets, manifest_offset, table_offset = _lay_out(
                draft, encoder.descriptions, len(manifest)
            )
            file = draft.file
            runs = [_runs(array) for array in encoder.arrays]
            sizes = [sum(run.nbytes for run in each) for each in runs]
            total = sum(sizes)
            checksums = [
                _write_array(file, at, each, progress, total) for at, each in zip(offsets, runs)
            ]

        table = np.array([offsets, sizes, checksums], "<u8").T
        for offset, data in ((manifest_offset, manifest), (table_offset, table.tobytes())):
            file.seek(offset)
            file.write(data)
        size = file.seek(0, os.SEEK_END)
        header = layout.Header(
            layout.MAGIC,
            layout.VERSION,
            0,
            size,
            manifest_offset,
            len(manifest),
            table_offset,
            len(table),
        )
        file.seek(0)
        file.write(header.packed())
        header = header._replace(checksum=layout.structure_checksum(file, table, size))
        file.seek(0)
        file.write(header.packed())


def _lay_out(
    draft: atomic.Draft, arrays: list[dict[str, Any]], manifest_size: int
) -> tuple[list[int], int, int]:
    """Make empty datasets, and return where the arrays, the manifest and the table will lie."""
    with h5py.File(draft, "w", userblock_size=layout.USER_BLOCK, alignment_interval=64) as file:
        file.attrs.update(format="episodic", format_version=layout.VERSION)
        offsets = [_reserve(file, each["name"], each["shape"], each["dtype"]) for each in arrays]
        manifest_offset = _reserve(file, "/.manifest", [], f"S{manifest_size}")
        table_offset = _reserve(file, "/.table", [len(arrays), layout.TABLE_COLUMNS], "<u8")
    draft.check()
    return offsets, manifest_offset, table_offset


def _reserve(file: h5py.File, name: str, shape: list[int], dtype: Any) -> int:
    dtype = np.dtype(dtype)
    if dtype.kind == "U":  # HDF5 has no UTF-32, so the code points are stored
        shape, dtype = [*shape, dtype.itemsize // 4], np.dtype(f"{dtype.byteorder}u4")
    settings, links = h5p.create(h5p.DATASET_CREATE), h5p.create(h5p.LINK_CREATE)
    settings.set_alloc_time(h5d.ALLOC_TIME_EARLY)
    settings.set_fill_time(h5d.FILL_TIME_NEVER)
    settings.set_obj_track_times(False)
    links.set_create_intermediate_group(True)
    space, kind = h5s.create_simple(tuple(shape)), h5t.py_create(dtype, logical=True)
    dataset = h5d.create(file.id, name.encode(), kind, space, dcpl=settings, lcpl=links)
    return dataset.get_offset() if dataset.get_storage_size() else 0


def _runs(array: Array | Lanes) -> list[Array]:
    return list(array.part) if isinstance(array, Lanes) else [np.ascontiguousarray(array)]


def _write_array(
    file: IO[bytes], offset: int, runs: list[Array], progress: Progress, total: int
) -> int:
    file.seek(offset)
    checksum = 0
    for piece in layout.byte_pieces(runs):
        checksum = layout.with_piece(checksum, piece)
        file.write(piece.data)
        progress(len(piece), total)
    return checksum
