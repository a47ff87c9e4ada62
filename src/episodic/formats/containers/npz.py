"""npz files from strangers: headers first, and never a pickle."""

from __future__ import annotations

import contextlib
import functools
import io
import math
import os
import zipfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from episodic.formats.errors import blaming
from episodic.formats.stored import Run, Stored, copy_runs
from episodic.primitives.arrays import Array, pieces
from episodic.primitives.nest import Path

_PIECE_BYTES = 1 << 19
_MOST_HEADER_BYTES = 10_000  # NumPy's own limit


def opened(path: os.PathLike[str]) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise ValueError(f"the file is incomplete or damaged ({error})") from None


def path_of(member: str) -> Path:
    return tuple(member.removesuffix(".npy").split("/"))


def arrays(path: os.PathLike[str], label: str = "") -> dict[Path, Stored]:
    """Every array by path. `label` goes before their names in messages."""
    with opened(path) as archive:
        return {
            path_of(info.filename): Member(path, archive, info, label)
            for info in archive.infolist()
            if info.filename.endswith(".npy")
        }


class Member(Stored):
    def __init__(
        self, path: os.PathLike[str], archive: zipfile.ZipFile, info: zipfile.ZipInfo, label: str
    ) -> None:
        self._path, self._info = path, info
        self.name = label + info.filename.removesuffix(".npy")
        with blaming(self.name), archive.open(info) as stream:
            self.shape, self._fortran, self._written = _header(stream)
            self._start = stream.tell()
            self.dtype = self._written.newbyteorder("=")
            if min(self.shape, default=0) < 0:
                raise ValueError(f"its shape is {self.shape}")

    @property
    def working_bytes(self) -> int:
        return self.nbytes if self._fortran else self._row_bytes

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @contextlib.contextmanager
    def _values(self) -> Iterator[IO[bytes]]:
        """The stream of the array's bytes, which checks their CRC once it is read to its end."""
        if self.dtype.hasobject:
            raise ValueError(
                "it holds pickled objects, which are never loaded; leave it out with fields="
            )
        if self._start + self.nbytes != self._info.file_size:
            raise ValueError(f"its header declares {self.nbytes} bytes, which is not its size")
        with zipfile.ZipFile(self._path) as archive, archive.open(self._info) as stream:
            stream.read(self._start)
            yield stream

    def _next(self, stream: IO[bytes], shape: tuple[int, ...]) -> Array:
        data = stream.read(math.prod(shape) * self.dtype.itemsize)
        return np.frombuffer(data, self._written).reshape(shape)

    def read_into(self, out: Array) -> None:
        in_file_order = np.atleast_1d(out.T if self._fortran else out)
        with self._values() as stream:
            for rows in pieces(in_file_order, _PIECE_BYTES):
                in_file_order[rows] = self._next(stream, in_file_order[rows].shape)

    def read_runs_into(self, runs: Iterable[Run], out: Array) -> None:
        """All the bytes pass by, as the CRC covers them all, but only these rows are kept."""
        if self._fortran or not self._row_bytes:
            return super().read_runs_into(runs, out)
        step = max(1, _PIECE_BYTES // self._row_bytes)
        with self._values() as stream:
            blocks = (
                (start, self._next(stream, (min(step, self.shape[0] - start), *self.shape[1:])))
                for start in range(0, self.shape[0], step)
            )
            copy_runs(runs, out, lambda row: next(b for b in blocks if row < b[0] + step))
            while stream.read(_PIECE_BYTES):
                pass


def _header(stream: IO[bytes]) -> Any:
    is_version_1 = npy.read_magic(stream) == (1, 0)
    size = stream.read(2 if is_version_1 else 4)
    text = stream.read(min(int.from_bytes(size, "little"), _MOST_HEADER_BYTES))
    return _parsed_header(is_version_1, size + text)


@functools.lru_cache(64)
def _parsed_header(is_version_1: bool, header: bytes) -> Any:
    """The files of a folder repeat their headers, which take longer to parse than to read."""
    read = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    return read(io.BytesIO(header))
