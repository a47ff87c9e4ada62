"""zarr's format 2, as a folder or a zip. An array is `.zarray`, and a file for each chunk."""

from __future__ import annotations

import functools
import json
import math
import os
import pathlib
import re
import struct
import zipfile
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from episodic.formats.containers import folders
from episodic.formats.errors import blaming
from episodic.formats.options import LoadOptions
from episodic.formats.stored import Run, Stored, targets_of
from episodic.primitives.arrays import INT, Array, Index, offsets_of
from episodic.storage.frames.blob_store import BlobStore
from episodic.storage.frames.blobs import ArrayBlobs, Blobs
from episodic.storage.frames.chunk_store import ChunkStore
from episodic.storage.frames.codecs import Codec, Raw, Zstd
from episodic.storage.frames.column import FrameColumn
from episodic.storage.frames.files import FileBlobs
from episodic.storage.frames.foreign_codecs import Blosc, Deflate, Jpeg2000, JpegXl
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
DEEPEST = 32  # groups inside one another, and axes
_LARGEST_JSON = 1 << 24  # bytes
_SMALLEST_PICTURE = 1024  # values
_LARGEST_POINTER = 1024  # bytes of a Git LFS pointer
_ZIP_NAME_SIZES = struct.Struct("<26xHH")  # the header before a member, and then those two strings


class Files:
    """The files of a store, by names such as "data/action/0.0"."""

    def size(self, name: str) -> int | None:
        """None if there is no such file."""
        raise NotImplementedError

    def children(self, group: str) -> list[str]:
        raise NotImplementedError

    def _content(self, name: str) -> bytes:
        raise NotImplementedError

    def _blobs(self, names: Sequence[str], sizes: Index, options: LoadOptions) -> Blobs:
        raise NotImplementedError

    def _required_size(self, name: str) -> int:
        size = self.size(name)
        if not size:
            raise ValueError(
                f"{name} is {'missing' if size is None else 'empty'}, and is not read as zeros; "
                "download or copy the store again. If chunks were left out on purpose, write it "
                "with write_empty_chunks=True"
            )
        return size

    def read(self, name: str, most: int) -> bytes:
        size = self._required_size(name)
        with blaming(name):
            if size > most:
                raise ValueError(f"it has {size:,} bytes, and the most is {most:,}")
            content = self._content(name)
            folders.refuse_lfs_pointer(content)
        return content

    def json(self, name: str) -> dict[str, Any]:
        content = self.read(name, _LARGEST_JSON)
        with blaming(name):
            return dict(json.loads(content))

    def attributes(self, group: str = "") -> dict[str, Any]:
        return self.json(f"{group}.zattrs") if self.size(f"{group}.zattrs") else {}

    def blobs(self, names: Iterable[str], options: LoadOptions) -> Blobs:
        """These files, which stay where they are if they can. All must be there."""
        sizes = {name: self._required_size(name) for name in names}
        for name, size in sizes.items():
            if size <= _LARGEST_POINTER:
                self.read(name, size)
        return self._blobs(list(sizes), np.array(list(sizes.values()), INT), options)

    def arrays(self, group: str) -> dict[tuple[str, ...], str]:
        """The names of the arrays at any depth below a group, by their paths from it."""
        if group.count("/") >= DEEPEST:
            raise ValueError(f"its groups are nested more than {DEEPEST} deep")
        found: dict[tuple[str, ...], str] = {}
        for child in sorted(self.children(group)):
            name = f"{group}/{child}"
            if self.size(f"{name}/.zarray") is not None:
                found[child,] = name
            elif self.size(f"{name}/.zgroup") is not None:
                found |= {(child, *path): array for path, array in self.arrays(name).items()}
            elif any(part[:1].isdigit() for part in self.children(name)):
                raise ValueError(f"{name}/.zarray is missing; copy the store with its hidden files")
        return found


class Folder(Files):
    def __init__(self, path: pathlib.Path) -> None:
        self._path = path
        self._groups: dict[str, str] = {}  # by their real paths

    def size(self, name: str) -> int | None:
        path = os.path.join(self._path, name)
        return os.path.getsize(path) if os.path.isfile(path) else None

    def children(self, group: str) -> list[str]:
        folder = self._path / group
        if self._groups.setdefault(os.path.realpath(folder), group) != group:
            raise ValueError(f"{group} is a second link to a group; store it once")
        return os.listdir(folder) if folder.is_dir() else []

    def _content(self, name: str) -> bytes:
        return (self._path / name).read_bytes()

    def _blobs(self, names: Sequence[str], sizes: Index, options: LoadOptions) -> Blobs:
        paths = [os.path.join(self._path, name) for name in names]
        return FileBlobs(paths, np.arange(len(names)), np.zeros_like(sizes), sizes)


class Zip(Files):
    """`prefix` is the store's folder inside the archive, with its slash, or is empty."""

    def __init__(self, path: pathlib.Path, archive: zipfile.ZipFile, prefix: str) -> None:
        self._path, self._archive = path, archive
        self._members = {
            member.filename.removeprefix(prefix): member
            for member in archive.infolist()
            if member.filename.startswith(prefix)
        }

    def size(self, name: str) -> int | None:
        return self._members[name].file_size if name in self._members else None

    @functools.cached_property
    def _children(self) -> dict[str, set[str]]:
        children: dict[str, set[str]] = {}
        for name in self._members:
            for _ in range(2 * DEEPEST):
                name, _slash, child = name.rpartition("/")
                is_known = name in children
                children.setdefault(name, set()).add(child)
                if is_known:
                    break
        return children

    def children(self, group: str) -> list[str]:
        return list(self._children.get(group, set()) - {""})

    def _content(self, name: str) -> bytes:
        with self._archive.open(self._members[name]) as stream:
            return stream.read(self._members[name].file_size + 1)

    def _blobs(self, names: Sequence[str], sizes: Index, options: LoadOptions) -> Blobs:
        members = [self._members[name] for name in names]
        if any(member.compress_type or member.flag_bits & 1 for member in members):  # or encrypted
            options.reserve([Stored(names[0], (sum(sizes.tolist()),), np.dtype(np.uint8))])
            offsets = offsets_of(sizes)
            data = options.empty((int(offsets[-1]),), np.dtype(np.uint8))
            for name, start, stop in zip(names, offsets.tolist(), offsets[1:].tolist()):
                data.data[start:stop] = self.read(name, stop - start)
            return ArrayBlobs(data, offsets)
        starts = []
        with open(self._path, "rb", buffering=0) as file:
            for member in members:
                file.seek(member.header_offset)
                strings = sum(_ZIP_NAME_SIZES.unpack(file.read(_ZIP_NAME_SIZES.size)))
                starts.append(member.header_offset + _ZIP_NAME_SIZES.size + strings)
        return FileBlobs([self._path], np.zeros_like(sizes), np.array(starts, INT), sizes)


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
                for number in range(math.prod(grid)):
                    place = [int(index) for index in np.unravel_index(number, grid or 1)][
                        : len(grid)
                    ]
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
        names = (self._chunk_name([band] + [0] * len(row)) for band in map(int, bands))
        blobs = self._files.blobs(names, options)
        if length == 1:
            column = FrameColumn(places + 1, BlobStore(blobs, self._codec, row, self.dtype))
        else:
            chunks = BlobStore(blobs, self._codec, self.chunk_shape, self.dtype)
            column = FrameColumn(places * length + rows % length + 1, ChunkStore(chunks))
        with blaming(self.name):
            column[:1]
        return column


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
