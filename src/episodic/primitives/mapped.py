"""Arrays that lie in a mapped file, and reach other processes without a copy."""

from __future__ import annotations

import os
from typing import Any, BinaryIO

import numpy as np

from episodic.primitives.arrays import Array


class MappedBytes(np.memmap):
    """A whole file, mapped, that remembers which file it was."""

    identity: tuple[int, int, int]


def map_open_file(file: BinaryIO) -> MappedBytes:
    status = os.fstat(file.fileno())
    mapped = MappedBytes(file, np.uint8, "r")
    mapped.identity = (status.st_ino, status.st_size, status.st_mtime_ns)
    return mapped


def by_reference(array: Array) -> Any:
    """For `pickle`: an array in a mapped file travels as its place there, not as a copy."""
    base: Any = array
    while isinstance(base, np.ndarray) and not hasattr(base, "identity"):
        base = base.base
    if not isinstance(base, MappedBytes):
        return array
    offset = array.ctypes.data - base.ctypes.data
    return _Reference((base.filename, base.identity, offset, array.shape, array.dtype))


class _Reference:
    def __init__(self, place: tuple[Any, ...]) -> None:
        self.place = place

    def __reduce__(self) -> tuple[Any, ...]:
        return _remap, self.place


def _remap(path: str, identity: Any, offset: int, shape: tuple[int, ...], dtype: Any) -> Array:
    with open(path, "rb") as file:
        mapped = map_open_file(file)
    if mapped.identity != identity:
        raise ValueError(f"{path} has changed since it was mapped; load it again")
    return np.ndarray(shape, dtype, mapped, offset)
