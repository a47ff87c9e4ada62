"""HDF5 files from strangers. h5py's low-level calls take a fifth of the time of its objects."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5i, h5l, h5o, h5s

from episodic.formats.containers import heaps, inflate
from episodic.formats.errors import blaming
from episodic.formats.intake import Stored
from episodic.primitives.arrays import Array
from episodic.primitives.nest import Path

_TUPLE_PLACE = re.compile(r"_index_(\d+)")


@contextlib.contextmanager
def opened(path: os.PathLike[str]) -> Iterator[Hdf5]:
    try:
        file = h5py.File(path, "r", rdcc_nbytes=0)
    except OSError as error:
        if "truncated file" in str(error):
            raise ValueError(
                f"the file is incomplete; download or copy it again ({error})"
            ) from None
        raise
    with file, contextlib.ExitStack() as closing:
        yield Hdf5(file, closing)


class Hdf5:
    """`arrays` has every dataset by path, where Minari's `_index_0` is place 0 of a tuple."""

    def __init__(self, file: h5py.File, closing: contextlib.ExitStack) -> None:
        self.file, self._closing = file, closing
        links: list[tuple[bytes, int, int]] = []
        file.id.links.visit(lambda name, info: links.append((name, info.type, info.u)), info=True)
        for name, kind, _ in links:  # before any is followed: a soft link may lead through one
            if kind not in (h5l.TYPE_HARD, h5l.TYPE_SOFT):
                raise _outside(text(name), "an external link")

        self.arrays: dict[Path, Stored] = {}
        groups: set[int] = set()
        for name, kind, address in links:
            with blaming(text(name)):
                node = h5o.open(file.id, name)
            if h5i.get_type(node) == h5i.DATASET:
                self.arrays[path_of(text(name))] = Dataset(self, name, node)
            elif kind == h5l.TYPE_SOFT or address in groups:
                raise ValueError(f"{text(name)} is a second link to a group; store it once")
            else:
                groups.add(address)

    @functools.cached_property
    def guarded(self) -> h5py.File:
        """The same file, opened more slowly, for reading variable-length data."""
        length_size = self.file.id.get_create_plist().get_sizes()[1]
        raw = self._closing.enter_context(heaps.HeapCheckingFile(self.file.filename, length_size))
        return self._closing.enter_context(h5py.File(raw, "r"))

    def attributes(self, name: str = "/") -> dict[str, Any]:
        found = {}
        for key in self.file[name].attrs:
            with blaming(f"the attribute {text(key)}"):
                attributes = self.guarded[name].attrs
                heaps.require_sound_type(attributes.get_id(key).get_type())
                found[text(key)] = plain(attributes[key])
        return found

    def attribute(self, name: str, key: str) -> Any:
        """One whole number or float on a group, or None."""
        if not h5a.exists(self.file.id, key.encode(), obj_name=name.encode()):
            return None
        attribute = h5a.open(self.file.id, key.encode(), obj_name=name.encode())
        if attribute.dtype.kind not in "iuf" or attribute.shape != ():
            return None
        value = np.zeros((), attribute.dtype)
        attribute.read(value)
        return value.item()


class Dataset(Stored):
    def __init__(self, file: Hdf5, link: bytes, node: Any) -> None:
        self._file, self._link, self.name = file, link, text(link)
        settings = node.get_create_plist()
        if settings.get_external_count():
            raise _outside(self.name, "external storage")
        if settings.get_layout() == h5d.VIRTUAL:
            raise _outside(self.name, "a virtual dataset")
        shape, dtype = node.shape, node.dtype
        self.is_null = shape is None
        self.shape, self.dtype = shape or (), dtype.newbyteorder("=")
        self.vlen = h5py.check_vlen_dtype(dtype) if dtype.hasobject else None
        # A filtered chunk is unpacked whole, however little of it the dataset uses.
        self._chunk = settings.get_chunk() if settings.get_nfilters() else None

    @property
    def nbytes(self) -> int:
        return max(math.prod(self.shape), math.prod(self._chunk or ())) * self.dtype.itemsize

    def read_into(self, out: Array) -> None:
        if not out.size or self.is_null:
            return
        if self.dtype.hasobject:
            dataset = self._file.guarded[self._link]
            heaps.require_sound_type(dataset.id.get_type())
            out[...] = dataset[()]
            return
        node = h5d.open(self._file.file.id, self._link)
        if not (self._chunk and out.nbytes >= inflate.WORTH_IT and inflate.read_into(node, out)):
            node.read(h5s.ALL, h5s.ALL, out)

    def last_row(self) -> Array:
        if self.nbytes < 1 << 16 or self.dtype.hasobject:
            return super().last_row()
        return np.asarray(self._file.file[self._link][-1:], self.dtype)


class Strings(Stored):
    """Text of varying length, as a NumPy string array."""

    def __init__(self, values: Array, name: str) -> None:
        self._strings = [text(value) for value in values.flat]
        self.name, self.shape = name, values.shape
        self.dtype = np.dtype(f"U{max(1, max(map(len, self._strings), default=1))}")

    def read_into(self, out: Array) -> None:
        out.reshape(-1)[:] = self._strings


def _outside(name: str, what: str) -> ValueError:
    return ValueError(f"{name} is {what}, which reaches outside the file; copy its data in")


def text(value: bytes | str) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def path_of(name: str) -> Path:
    return tuple(map(_key_of, name.split("/")))


@functools.lru_cache(1024)
def _key_of(part: str) -> str | int:
    place = _TUPLE_PLACE.fullmatch(part)
    return int(place[1]) if place else part


def name_in_file(path: Path) -> str:
    """The inverse of `path_of`. It refuses a key that would not come back as it is."""
    for key in path:
        if isinstance(key, str) and (
            key in ("", ".") or "/" in key or "\0" in key or _key_of(key) != key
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
