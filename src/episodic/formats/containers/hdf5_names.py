"""Between HDF5's names and values, and ours."""

from __future__ import annotations

import functools
import re
from typing import Any

import h5py
import numpy as np

from episodic.primitives.nest import Path

_TUPLE_PLACE = re.compile(r"_index_(\d+)")


def outside_error(name: str, what: str) -> ValueError:
    return ValueError(f"{name} is {what}, which reaches outside the file; copy its data in")


def text(value: bytes | str) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def key_of(part: str) -> str | int:
    place = _TUPLE_PLACE.fullmatch(part) if part[:1] == "_" else None
    return int(place[1]) if place else part


@functools.lru_cache(1024)
def path_of(name: bytes) -> Path:
    return tuple(map(key_of, text(name).split("/")))


def name_in_file(path: Path) -> str:
    """The name of a dataset. It refuses a key that would not be read back as it is."""
    for key in path:
        if isinstance(key, str) and (
            key in ("", ".") or "/" in key or "\0" in key or key_of(key) != key
        ):
            raise ValueError(f"this format cannot hold the name {key!r}; rename it")
    return "/".join(key if isinstance(key, str) else f"_index_{key}" for key in path)


def plain(value: Any) -> Any:
    """An attribute or a piece of metadata, with strings decoded and scalars as Python's own."""
    if isinstance(value, np.ndarray | np.generic) and (
        value.ndim == 0 or value.dtype.kind in "OSU"
    ):
        value = value.tolist()
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, h5py.Empty | h5py.Reference):
        return None
    return text(value) if isinstance(value, bytes) else value
