"""The files of a zarr store, in a folder or in a zip."""

from __future__ import annotations

import functools
import os
import pathlib
import struct
import zipfile
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from episodic.formats.containers import folders, json_files
from episodic.formats.errors import blaming
from episodic.formats.options import LoadOptions
from episodic.formats.stored import Stored
from episodic.primitives.arrays import INT, Index, offsets_of
from episodic.storage.frames.blobs import ArrayBlobs, Blobs
from episodic.storage.frames.files import FileBlobs

DEEPEST = 32  # groups inside one another, and axes
_USUAL_NAMES = r"\.z(array|group|attrs)|[0-9.]+"
_LARGEST_JSON = 1 << 24  # bytes
_LARGEST_POINTER = 1024  # bytes of a Git LFS pointer
_ZIP_NAME_SIZES = struct.Struct("<26xHH")  # the header before a member, and then those two strings


class Files:
    """The files of a store, by names such as "data/action/0.0"."""

    def size(self, name: str) -> int | None:
        """None if there is no such file."""
        raise NotImplementedError

    def children(self, group: str) -> list[str]:
        raise NotImplementedError

    def start(self, name: str, count: int) -> bytes:
        """The first `count` bytes of a file, or all if it has fewer."""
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
            content = self.start(name, size + 1)  # a zip compares its checksum at the end
            folders.refuse_lfs_pointer(content)
        return content

    def json(self, name: str) -> dict[str, Any]:
        content = self.read(name, _LARGEST_JSON)
        with blaming(name):
            return dict(json_files.parsed(content))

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
        self._path, self._links = path, folders.Folder(path, _USUAL_NAMES)
        self._groups: dict[str, str] = {}  # by their real paths
        self._checked_folders: set[str] = set()

    def size(self, name: str) -> int | None:
        path = os.path.join(self._path, name)
        if not os.path.isfile(path):
            return None
        # Following links is slow, so it is done once for each folder, and for each link.
        if os.path.islink(path):
            self._links.file(name)
        elif (folder := os.path.dirname(name)) not in self._checked_folders:
            self._links.file(name)
            self._checked_folders.add(folder)
        return os.path.getsize(path)

    def children(self, group: str) -> list[str]:
        folder = self._path / group
        folders.refuse_broken_link(folder)
        if self._groups.setdefault(os.path.realpath(folder), group) != group:
            raise ValueError(f"{group} is a second link to a group; store it once")
        return os.listdir(folder) if folder.is_dir() else []

    def start(self, name: str, count: int) -> bytes:
        with open(self._path / name, "rb") as file:
            return file.read(count)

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

    def start(self, name: str, count: int) -> bytes:
        with self._archive.open(self._members[name]) as stream:
            return stream.read(count)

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
