"""Arrays that lie in a mapped file. Worker processes get their place in it, and not a copy."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from episodic.primitives.arrays import Array


class Unverified(NamedTuple):
    """A part of a mapped file whose checksum has not been compared yet."""

    start: int
    stop: int
    verify: Callable[[Array], None]  # takes those bytes, and raises if they are damaged


class MappedBytes(np.memmap):
    """A whole file, mapped, that remembers which file it was."""

    status: os.stat_result
    unverified: list[Unverified]


def map_open_file(file: BinaryIO) -> MappedBytes:
    from multiprocessing.reduction import ForkingPickler  # here, since it is slow to import

    ForkingPickler.register(_MappedArray, _MappedArray.for_worker)
    mapped = MappedBytes(file, np.uint8, "r")
    mapped.status, mapped.unverified = os.fstat(file.fileno()), []
    return mapped


def mapped_file_of(array: Array) -> MappedBytes | None:
    """The file that `array` is a view of, if it is one."""
    base: Any = array
    while isinstance(base, np.ndarray) and not hasattr(base, "unverified"):
        base = base.base
    return base if isinstance(base, MappedBytes) else None


def verify_mapped(array: Array) -> None:
    """Refuse a view of a damaged part of a mapped file. Each part is read only the first time.

    Call it before data is copied to somewhere that would hide the damage, such as a new file.
    """
    file = mapped_file_of(array)
    if file is None or not array.size:
        return
    for part in _unverified_parts(file, array):
        part.verify(file[part.start : part.stop])
        file.unverified = [other for other in file.unverified if other is not part]


def _offset_in(file: MappedBytes, array: Array) -> int:
    return array.ctypes.data - file.ctypes.data


def _unverified_parts(file: MappedBytes, array: Array) -> list[Unverified]:
    offset = _offset_in(file, array)
    return [part for part in file.unverified if part.start <= offset < part.stop]


def by_reference(array: Array) -> Any:
    """What to pickle for `array`. If it is mapped, `pickle` writes its data, and
    `multiprocessing` sends only its place in the file."""
    file = mapped_file_of(array)
    return array if file is None or not array.size else _MappedArray(array, file)


class _MappedArray:
    def __init__(self, array: Array, file: MappedBytes) -> None:
        self.array, self.file = array, file

    def __reduce__(self) -> tuple[Any, ...]:
        verify_mapped(self.array)
        return np.asarray, (np.asarray(self.array),)

    def __deepcopy__(self, memo: object) -> Array:
        return self.array  # nobody can write to it

    def for_worker(self) -> tuple[Any, ...]:
        array, file = self.array, self.file
        with contextlib.suppress(OSError):
            status = os.stat(str(file.filename))
            if os.path.samestat(status, file.status):
                layout = (array.shape, array.dtype, _offset_in(file, array), array.strides)
                return _map_again, (file.filename, status, layout, _unverified_parts(file, array))
        return self.__reduce__()  # the file was replaced or removed, so only we can still read it


def _map_again(
    path: str, status: os.stat_result, layout: tuple[Any, ...], unverified: list[Unverified]
) -> Array:
    with open(path, "rb") as stream:
        file = map_open_file(stream)
    if not os.path.samestat(status, file.status) or status.st_mtime_ns != file.status.st_mtime_ns:
        raise ValueError(f"{path} has changed since it was mapped; load it again")
    file.unverified = unverified
    shape, dtype, offset, strides = layout
    return np.ndarray(shape, dtype, file, offset, strides)
