"""The files of a dataset's folder, which may be missing, or only stand in for the real ones."""

from __future__ import annotations

import contextlib
import pathlib
from collections.abc import Iterator
from typing import BinaryIO

_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise ValueError("it is a Git LFS pointer, not the data; run `git lfs pull`")


@contextlib.contextmanager
def opened(path: pathlib.Path) -> Iterator[BinaryIO]:
    """A regular file, for reading, unless it only stands in for the real one."""
    if not path.is_file():
        raise ValueError("it is missing; download or copy the dataset again")
    with open(path, "rb") as file:
        refuse_lfs_pointer(file.peek(len(_LFS_POINTER)))
        yield file


def require_real(path: pathlib.Path) -> None:
    """`opened`'s checks, for a file that another library opens."""
    with opened(path):
        pass
