"""An array in zarr's format 2: `.zarray`, and a file for each chunk."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from episodic.formats.containers.zarr_files import DEEPEST, Files
from episodic.formats.errors import blaming
from episodic.formats.options import LoadOptions
from episodic.formats.stored import Run, Stored, targets_of
from episodic.primitives.arrays import Array, Index
from episodic.storage.frames.blob_store import BlobStore
from episodic.storage.frames.chunk_store import ChunkStore
from episodic.storage.frames.codecs import Codec, Raw, Zstd
from episodic.storage.frames.column import FrameColumn
from episodic.storage.frames.foreign_codecs import (
    BLOSC_HEADER,
    Blosc,
    Deflate,
    Jpeg2000,
    JpegXl,
    checked_blosc_header,
)
from episodic.storage.frames.store import LARGEST_FRAME

# The file names its codec, and numcodecs has one that unpickles, so only these are ever used.
CODECS: dict[str, Codec] = {
    "blosc": Blosc(),
    "zlib": Deflate(),
    "gzip": Deflate(),
    "zstd": Zstd(),
    "imagecodecs_jpegxl": JpegXl(),
    "imagecodecs_jpeg2k": Jpeg2000(),
}
_SMALLEST_PICTURE = 1024  # values


class ZarrArray(Stored):
    def __init__(self, files: Files, name: str) -> None:
        self._files, self.name = files, name
        header = files.json(f"{name}/.zarray")
        with blaming(name):
            self.shape, self.chunk_shape = _sizes(header["shape"], 0), _sizes(header["chunks"], 1)
            self._written = _dtype(header["dtype"])
            self.dtype = self._written.newbyteorder("=")
            self._codec = _codec(header)
            self._is_fortran = header.get("order") == "F"
            self._separator = "/" if header.get("dimension_separator") == "/" else "."
            self._chunk_bytes = math.prod(self.chunk_shape) * self.dtype.itemsize
            if len(self.shape) != len(self.chunk_shape) or self._chunk_bytes > LARGEST_FRAME:
                raise ValueError(
                    f"its chunks of {self.chunk_shape} do not fit its shape of {self.shape}, or "
                    "take more than 1 GiB each"
                )

    def _chunk_name(self, place: Iterable[int]) -> str:
        return f"{self.name}/{self._separator.join(map(str, place)) or 0}"

    def _chunk(self, place: tuple[int, ...]) -> Array:
        name = self._chunk_name(place)
        blob = self._files.read(name, 2 * self._chunk_bytes + (1 << 16))
        chunk = np.empty(self.chunk_shape[:: -1 if self._is_fortran else 1], self._written)
        with blaming(name):
            is_picture = isinstance(self._codec, JpegXl | Jpeg2000)
            self._codec.decode_into(blob, chunk if is_picture else chunk.reshape(-1).view(np.uint8))
        return chunk.T if self._is_fortran else chunk

    def read_into(self, out: Array) -> None:
        if self.shape:
            self.read_runs_into([(0, self.shape[0])], out)
        else:
            out[...] = self._chunk(())

    def read_runs_into(self, runs: Iterable[Run], out: Array) -> None:
        if out.size == 0:
            return
        length, *widths = self.chunk_shape
        grid = [-(-size // width) for size, width in zip(self.shape[1:], widths)]
        chunk_at = functools.lru_cache(1)(self._chunk)  # neighbouring runs share a chunk
        for (first, stop), target in targets_of(runs, out):
            for band in range(first // length, -(-stop // length)):
                low, high = max(first, band * length), min(stop, (band + 1) * length)
                for place in _places(grid):
                    across = [slice(at * w, (at + 1) * w) for at, w in zip(place, widths)]
                    part = target[(slice(low - first, high - first), *across)]
                    rows = chunk_at((band, *place))[low - band * length :]
                    part[...] = rows[tuple(map(slice, part.shape))]

    @property
    def holds_frames(self) -> bool:
        """Whether its rows are as large as pictures, and each lies whole in one chunk."""
        row = self.shape[1:]
        is_plain = not self._is_fortran and self._written == self.dtype
        is_picture = len(row) >= 2 and math.prod(row) >= _SMALLEST_PICTURE
        return is_plain and is_picture and self.dtype.kind in "iuf" and self.chunk_shape[1:] == row

    def frames(self, rows: Index, options: LoadOptions) -> FrameColumn:
        """These rows, left in their chunks. The first is decoded, to know that they can be."""
        length, row = self.chunk_shape[0], self.shape[1:]
        bands, places = np.unique(rows // length, return_inverse=True)
        blobs = self._files.blobs(self._band_names(bands), options)
        if length == 1:
            column = FrameColumn(places + 1, BlobStore(blobs, self._codec, row, self.dtype))
        else:
            self._require_whole(bands)
            chunks = BlobStore(blobs, self._codec, self.chunk_shape, self.dtype)
            column = FrameColumn(places * length + rows % length + 1, ChunkStore(chunks))
        with blaming(self.name):
            column[:1]
        return column

    def _band_names(self, bands: Index) -> Iterator[str]:
        return (self._chunk_name([band] + [0] * len(self.shape[1:])) for band in map(int, bands))

    def _require_whole(self, bands: Index) -> None:
        """A Blosc chunk says how long it is, so a cut one need not wait until it is sampled."""
        for name in self._band_names(bands) if isinstance(self._codec, Blosc) else ():
            with blaming(name):
                start, size = self._files.start(name, BLOSC_HEADER.size), self._files.size(name)
                checked_blosc_header(start, size or 0, self._chunk_bytes)


def _places(grid: list[int]) -> Iterator[tuple[int, ...]]:
    """`np.ndindex`, which would first list every index of a long axis."""
    if not grid:
        return iter([()])
    return ((index, *rest) for index in range(grid[0]) for rest in _places(grid[1:]))


def _sizes(declared: Any, least: int) -> tuple[int, ...]:
    if len(declared) > DEEPEST or not all(
        type(n) is int and least <= n < 1 << 48 for n in declared
    ):
        raise ValueError(f"{str(declared)[:100]} is no shape")
    return tuple(declared)


def _dtype(declared: Any) -> np.dtype[Any]:
    if not re.fullmatch(r"[<>|][biufcSU][1-9][0-9]{0,5}", str(declared)):
        raise ValueError(
            f"it holds {str(declared)[:100]}, not numbers or text; leave it out with fields="
        )
    return np.dtype(str(declared))


def _codec(header: dict[str, Any]) -> Codec:
    if header.get("filters"):
        names = [each["id"] for each in header["filters"]]
        raise ValueError(
            f"it has the filters {names}, which are not read; leave it out with fields="
        )
    if header["compressor"] is None:
        return Raw()
    name = header["compressor"]["id"]
    if name not in CODECS:
        raise ValueError(
            f"its codec {name!r} is not one of {', '.join(CODECS)}; leave it out with fields="
        )
    return CODECS[name]
