"""HDF5 files from strangers. h5py's low-level calls take a fifth of the time of its objects."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o, h5s, h5t

from episodic.formats.containers import heaps, inflate
from episodic.formats.errors import blaming
from episodic.formats.stored import Stored
from episodic.primitives.arrays import Array
from episodic.primitives.nest import Path

_INSIDE = (h5l.TYPE_HARD, h5l.TYPE_SOFT)
_TUPLE_PLACE = re.compile(r"_index_(\d+)")
_METADATA_CACHE = 1 << 17  # bytes; each header is read once, and a large cache only gets cold


@contextlib.contextmanager
def opened(path: os.PathLike[str]) -> Iterator[Hdf5]:
    try:
        file = h5py.File(path, "r", rdcc_nslots=31)  # a small table for each open dataset
    except OSError as error:
        if "truncated file" in str(error):
            raise ValueError(
                f"the file is incomplete; download or copy it again ({error})"
            ) from None
        raise
    with file, contextlib.ExitStack() as closing:
        cache = file.id.get_mdc_config()
        cache.set_initial_size, cache.initial_size, cache.min_size = True, *[_METADATA_CACHE] * 2
        file.id.set_mdc_config(cache)
        yield Hdf5(file, closing)


class Hdf5:
    """An open file. Nothing below `root` is opened until it is asked for."""

    def __init__(self, file: h5py.File, closing: contextlib.ExitStack) -> None:
        self.file, self._closing = file, closing
        self._types: dict[bytes, tuple[np.dtype[Any], Any]] = {}
        self._openers: dict[bytes, Any] = {}  # by link
        self.group_names: dict[int, bytes] = {}  # by address
        self.root = Group(self, b"", file.id)

    @functools.cached_property
    def external_link(self) -> bytes | None:
        """The name of one, anywhere in the file."""
        found: bytes | None = self.file.id.links.visit(
            lambda name, info: None if info.type in _INSIDE else name, info=True
        )
        return found

    def child(self, parent: Any, link: bytes, name: bytes) -> Any:
        """Episodes repeat their links, and opening one as the kind it last was saves a fifth."""
        if link in self._openers:
            with contextlib.suppress(Exception):  # another kind, or damage that is reported below
                return self._openers[link](parent, link)
        with blaming(text(name)):
            node = h5o.open(parent, link)
        self._openers[link] = h5d.open if isinstance(node, h5d.DatasetID) else h5g.open
        return node

    def types_of(self, node: Any) -> tuple[np.dtype[Any], Any]:
        """The native dtype of a dataset or an attribute, and HDF5's name for it. Remembered,
        as h5py takes 30 microseconds to work them out."""
        key = node.get_type().encode()
        if key not in self._types:
            dtype = node.dtype.newbyteorder("=")
            self._types[key] = dtype, h5t.py_create(dtype)
        return self._types[key]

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


class Group:
    """Keys are as in a path: Minari's `_index_0` is place 0 of a tuple."""

    def __init__(self, file: Hdf5, prefix: bytes, node: Any) -> None:
        self._file, self._prefix, self._node = file, prefix, node
        links: list[tuple[bytes, int, int]] = []
        node.links.iterate(lambda key, info: links.append((key, info.type, info.u)), info=True)
        self.links = {_key_of(text(link[0])): link for link in links}
        for key, kind, _ in links:
            if kind not in _INSIDE:
                raise _outside(text(prefix + key), "an external link")

    def __contains__(self, key: object) -> bool:
        return key in self.links

    def __iter__(self) -> Iterator[str | int]:
        return iter(self.links)

    def __len__(self) -> int:
        return len(self.links)

    def has_numbered(self, prefix: str) -> bool:
        """Whether a key is this prefix and a number, such as "episode_0"."""
        return any(re.fullmatch(rf"{prefix}[0-9]+", str(key)) for key in self)

    def open(self, key: str | int) -> Group | Dataset | None:
        """None if there is no such key, or it names a type."""
        child = self._open_unchecked(key)
        return Dataset(*child) if isinstance(child, Unchecked) else child

    def _open_unchecked(self, key: str | int) -> Group | Unchecked | None:
        if key not in self.links:
            return None
        link, kind, address = self.links[key]
        file, name = self._file, self._prefix + link
        if kind == h5l.TYPE_SOFT and file.external_link:  # the link may lead through it
            raise _outside(text(file.external_link), "an external link")
        node = file.child(self._node, link, name)
        if isinstance(node, h5d.DatasetID):
            return Unchecked(file, name, node)
        if not isinstance(node, h5g.GroupID):
            return None
        if kind == h5l.TYPE_SOFT or file.group_names.setdefault(address, name) != name:
            raise ValueError(f"{text(name)} is a second link to a group; store it once")
        return Group(file, name + b"/", node)

    def groups(self) -> Iterator[tuple[str, Group]]:
        children = ((str(key), self.open(key)) for key in self.links)
        return ((key, child) for key, child in children if isinstance(child, Group))

    def arrays(self, keys: Iterable[str | int] | None = None) -> dict[Path, Stored]:
        """Every dataset below, or below `keys`, by path. Each stays open until it is read."""
        return checked(self.unchecked(keys))

    def unchecked(self, keys: Iterable[str | int] | None = None) -> dict[Path, Unchecked]:
        found: dict[Path, Unchecked] = {}
        for key in self.links if keys is None else keys:
            child = self._open_unchecked(key)
            if isinstance(child, Group):
                found |= {(key, *path): array for path, array in child.unchecked().items()}
            elif child is not None:
                found[key,] = child
        return found

    def number(self, key: str) -> Any:
        """The attribute if it is one whole number or float, or None."""
        try:
            attribute = h5a.open(self._node, key.encode())
        except KeyError:
            return None
        dtype, memory_type = self._file.types_of(attribute)
        if dtype.kind not in "iuf" or attribute.get_storage_size() != dtype.itemsize:
            return None
        value = np.zeros((), dtype)
        attribute.read(value, memory_type)
        return value.item()


class Unchecked(NamedTuple):
    """An open dataset whose header has not been looked at."""

    file: Hdf5
    link: bytes
    node: Any


def checked(datasets: dict[Path, Unchecked]) -> dict[Path, Stored]:
    return {path: Dataset(*dataset) for path, dataset in datasets.items()}


class Dataset(Stored):
    def __init__(self, file: Hdf5, link: bytes, node: Any) -> None:
        self._file, self._link, self.name = file, link, text(link)
        settings = node.get_create_plist()
        if settings.get_external_count():
            raise _outside(self.name, "external storage")
        if settings.get_layout() == h5d.VIRTUAL:
            raise _outside(self.name, "a virtual dataset")
        self._node, shape = node, node.shape
        self.is_null = shape is None
        self.shape, (self.dtype, self._memory_type) = shape or (), file.types_of(node)
        self.vlen = h5py.check_vlen_dtype(node.dtype) if self.dtype.hasobject else None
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
        node, self._node = self._node or h5d.open(self._file.file.id, self._link), None
        if not (self._chunk and out.nbytes >= inflate.WORTH_IT and inflate.read_into(node, out)):
            node.read(h5s.ALL, h5s.ALL, out, self._memory_type)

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


@functools.lru_cache(1024)
def _key_of(part: str) -> str | int:
    place = _TUPLE_PLACE.fullmatch(part)
    return int(place[1]) if place else part


def name_in_file(path: Path) -> str:
    """The name of a dataset. It refuses a key that would not be read back as it is."""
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
