"""The files of a dataset's folder, which may be missing, or only stand in for the real ones."""

from __future__ import annotations

import contextlib
import io
import os
import pathlib
import re
from collections.abc import Iterator
from typing import BinaryIO

_LFS_POINTER = b"version https://git-lfs"
_START = 32  # bytes


class Folder:
    """The names of a dataset's files come from the dataset, so none may lead out of its folder.

    People link folders and files to other disks, but a downloaded dataset may bring links of its
    own. So a link may lead outside only to a file whose name matches `usual_names`, the pattern of
    the format's own files, or to a blob of the Hugging Face cache that holds the folder.
    """

    def __init__(self, path: pathlib.Path, usual_names: str) -> None:
        self.path, self._usual_names = path.resolve(), re.compile(usual_names)
        # In Hugging Face's cache, snapshots/<commit>/ holds links to files in blobs/.
        caches = [parent.parent for parent in self.path.parents if parent.name == "snapshots"]
        homes = [self.path, *(cache / "blobs" for cache in caches)]
        homes += [cache.parent / "blobs" for cache in caches]  # shared by all its repositories
        self._homes = tuple(os.path.join(os.path.realpath(home), "") for home in homes)

    def file(self, name: str, advice: str = "download it") -> pathlib.Path:
        """The path of a regular file. `advice` is for when it is missing."""
        require_inside(name)
        path = os.path.realpath(os.path.join(self.path, name))
        if not (
            path.startswith(self._homes) or self._usual_names.fullmatch(os.path.basename(path))
        ):
            raise ValueError(
                f"{name} is a link that leads out of the dataset's folder, to a file that is not "
                "named as this format names its files; copy that file into the folder"
            )
        if not os.path.isfile(path):
            raise ValueError(f"{name} is missing; {advice}")
        return pathlib.Path(path)


def require_inside(name: str) -> None:
    path = pathlib.PureWindowsPath(name)  # it takes both kinds of slash
    if path.anchor or ".." in path.parts:
        raise ValueError(f"it names the file {name!r}, which is outside its folder")


def refuse_broken_link(path: pathlib.Path) -> None:
    """A folder on a disk that is not there would otherwise look like one never recorded."""
    if path.is_symlink() and not path.exists():
        raise ValueError(f"{path.name} is a link to {path.readlink()}, which is missing")


def refuse_lfs_pointer(start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise ValueError("it is a Git LFS pointer, not the data; run `git lfs pull`")


@contextlib.contextmanager
def opened(path: pathlib.Path, buffer_size: int = io.DEFAULT_BUFFER_SIZE) -> Iterator[BinaryIO]:
    """A regular file, for reading, unless it is empty or only stands in for the real one."""
    if not path.is_file():
        raise ValueError("it is missing; download or copy the dataset again")
    with io.BufferedReader(io.FileIO(path), buffer_size) as file:
        start = file.peek(_START)
        if not start:
            raise ValueError("the file is empty; download or copy it again")
        refuse_lfs_pointer(start)
        yield file


def require_content(path: pathlib.Path) -> bytes:
    """The first bytes of a file that another library is to open, after the checks of `opened`."""
    with opened(path) as file:
        return file.read(_START)
