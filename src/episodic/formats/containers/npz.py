"""npz files from strangers: headers first, and never a pickle."""

from __future__ import annotations

import os
import zipfile
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from episodic.formats.errors import blaming
from episodic.formats.stored import Stored
from episodic.primitives.arrays import Array, pieces
from episodic.primitives.nest import Path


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

    def read_into(self, out: Array) -> None:
        if self.dtype.hasobject:
            raise ValueError(
                "it holds pickled objects, which are never loaded; leave it out with fields="
            )
        if self._start + out.nbytes != self._info.file_size:
            raise ValueError(f"its header declares {out.nbytes} bytes, which is not its size")
        in_file_order = np.atleast_1d(out.T if self._fortran else out)
        with zipfile.ZipFile(self._path) as archive, archive.open(self._info) as stream:
            stream.read(self._start)
            for rows in pieces(in_file_order, 1 << 19):
                target = in_file_order[rows]
                target[...] = np.frombuffer(stream.read(target.nbytes), self._written).reshape(
                    target.shape
                )


def _header(stream: IO[bytes]) -> Any:
    version = npy.read_magic(stream)
    return (npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0)(stream)
