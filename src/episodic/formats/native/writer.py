"""Saving: the arrays are written straight from memory, and then everything that describes them."""

from __future__ import annotations

import contextlib
import json
import math
import pathlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import IO, Any

import numpy as np

from episodic.formats import atomic
from episodic.formats.native import hdf5_index, layout
from episodic.formats.native.checksums import bytes_of, checksum_while
from episodic.formats.native.encoding import Encoder
from episodic.formats.native.hdf5_index import Dataset
from episodic.formats.native.links import Linker
from episodic.primitives.arrays import Array, pieces
from episodic.primitives.mapped import verify_mapped
from episodic.primitives.pieces import Pieces
from episodic.primitives.process import TakeLock, with_locks

_COPY_SIZE = 1 << 22  # bytes


def write(
    path: pathlib.Path, value: Any, progress: Callable[[int, int], None], link: bool = False
) -> None:
    linker = Linker(path) if link else None
    with atomic.replacing(path) as new:
        write_new(new, value, progress, linker)


def write_new(
    path: pathlib.Path,
    value: Any,
    progress: Callable[[int, int], None] = lambda done, total: None,
    linker: Linker | None = None,
) -> None:
    """Objects are locked while their arrays are written, but not while the disk catches up."""
    with atomic.drafting(path) as draft:
        manifest, table = with_locks(
            lambda take: _write_arrays(draft.file, value, take, progress, linker)
        )
        if linker is not None and (records := linker.records()):
            manifest["links"] = records
        _write_structure(draft.file, manifest, table)


def _write_arrays(
    file: IO[bytes],
    value: Any,
    take: TakeLock,
    progress: Callable[[int, int], None],
    linker: Linker | None,
) -> tuple[dict[str, Any], Array]:
    """Returns the manifest, and the table with each array's offset, size and checksum."""
    with contextlib.ExitStack() as other_guards:

        def hold(guard: AbstractContextManager[Any]) -> None:
            if hasattr(guard, "acquire"):
                take(guard)
            else:
                other_guards.enter_context(guard)

        encoder = Encoder(hold, linker)
        manifest = encoder.manifest(value)
        sizes = [math.prod(array.shape) * array.dtype.itemsize for array in encoder.arrays.values()]
        total, table = sum(sizes), []

        def write_chunk(chunk: Array) -> None:
            file.write(chunk.data)
            progress(len(chunk), total)

        file.write(bytes(layout.USER_BLOCK + hdf5_index.SUPERBLOCK_SIZE))
        for (name, array), size in zip(encoder.arrays.items(), sizes):
            offset, checksum = _align(file), 0
            for piece in _pieces_of(array):
                checksum = checksum_while(write_chunk, bytes_of(piece), checksum)
            if file.tell() - offset != size:
                raise RuntimeError(f"{name} changed size while it was being saved")
            table.append((offset, size, checksum))
    return manifest, np.array(table, "<u8").reshape(-1, layout.TABLE_COLUMNS)


def _align(file: IO[bytes]) -> int:
    file.write(bytes(-file.tell() % layout.ALIGNMENT))
    return file.tell()


def _pieces_of(array: Array | Pieces) -> Iterator[Array]:
    """Contiguous arrays that stay as they are until the next one is asked for."""
    if isinstance(array, Pieces):
        for piece in array.produce():
            verify_mapped(piece)
            yield np.ascontiguousarray(piece, array.dtype)
        return
    verify_mapped(array)
    array = np.asarray(array)
    if array.flags.c_contiguous and not array.flags.writeable:
        yield array
        return
    # Another thread may be writing to it. With copies, the checksum is of the bytes in the file.
    rows = array.reshape(-1) if array.flags.c_contiguous else array
    for some in pieces(rows, _COPY_SIZE):
        yield rows[some].copy()


def _write_structure(file: IO[bytes], manifest: dict[str, Any], table: Array) -> None:
    text = json.dumps(manifest).encode()
    manifest_offset = _align(file)
    file.write(text)
    table_offset = _align(file)
    file.write(table.tobytes())

    datasets = [
        Dataset(array["name"], tuple(array["shape"]), np.dtype(array["dtype"]), offset)
        for array, offset in zip(manifest["arrays"], table[:, 0].tolist())
    ]
    datasets.append(Dataset("/.manifest", (), np.dtype(f"S{len(text)}"), manifest_offset))
    datasets.append(Dataset("/.table", table.shape, table.dtype, table_offset))
    superblock, object_headers = hdf5_index.index_of(datasets, file.tell())
    file.write(object_headers)

    places = (file.tell(), manifest_offset, len(text), table_offset, len(table))
    header = layout.Header(layout.MAGIC, layout.VERSION, 0, *places)
    file.seek(0)
    file.write(header.packed().ljust(layout.USER_BLOCK, b"\0") + superblock)
    checksum = layout.structure_checksum(file, table, header.file_size)
    file.seek(0)
    file.write(header._replace(checksum=checksum).packed())
