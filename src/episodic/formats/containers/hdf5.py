"""HDF5 files from strangers. h5py's low-level calls take a fifth of the time of its objects."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o, h5t

from episodic.formats.containers import heaps
from episodic.formats.containers.hdf5_arrays import Dataset
from episodic.formats.containers.hdf5_names import key_of, outside_error, path_of, plain, text
from episodic.formats.errors import blaming
from episodic.formats.stored import Stored
from episodic.primitives.nest import Path

_INSIDE = (h5l.TYPE_HARD, h5l.TYPE_SOFT)
_NEVER = 0  # HDF5's H5C_incr__off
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
        # Left to grow on misses, it takes 400 MB. It still grows to hold one large list of names.
        cache.incr_mode, cache.flash_multiple = _NEVER, 1.0
        file.id.set_mdc_config(cache)
        yield Hdf5(file, closing)


class Hdf5:
    """An open file. Nothing below `root` is opened until it is asked for."""

    def __init__(self, file: h5py.File, closing: contextlib.ExitStack) -> None:
        self.file, self._closing = file, closing
        self._types: dict[bytes, tuple[np.dtype[Any], Any]] = {}
        self._openers: dict[bytes, Any] = {}  # by link, without its number
        self.root = Group(self, b"", file.id, {})

    @functools.cached_property
    def external_link(self) -> bytes | None:
        """The name of one, anywhere in the file."""
        found: bytes | None = self.file.id.links.visit(
            lambda name, info: None if info.type in _INSIDE else name, info=True
        )
        return found

    def child(self, parent: Any, link: bytes, name: bytes) -> Any:
        """Episodes repeat their links, and opening one as the kind it last was saves a fifth."""
        stem = link.rstrip(b"0123456789")
        if stem in self._openers:
            with contextlib.suppress(Exception):  # another kind, or damage that is reported below
                return self._openers[stem](parent, link)
        with blaming(text(name)):
            node = h5o.open(parent, link)
        self._openers[stem] = h5d.open if isinstance(node, h5d.DatasetID) else h5g.open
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
        return {text(key): self.attribute(name, key) for key in self.file[name].attrs}

    def attribute(self, name: str | bytes, key: str | bytes) -> Any:
        """One attribute of any type, of the group with this name."""
        with blaming(f"the attribute {text(key)}"):
            attributes = self.guarded[name].attrs
            heaps.require_sound_type(attributes.get_id(key).get_type())
            return plain(attributes[key])


class Link(NamedTuple):
    name: bytes
    kind: int
    address: int


class Group:
    """Keys are as in a path: Minari's `_index_0` is place 0 of a tuple.

    `in`, iteration and `open` remember nothing, so a group of a million episodes stays small.
    """

    def __init__(self, file: Hdf5, prefix: bytes, node: Any, seen: dict[int, bytes]) -> None:
        self._file, self._prefix, self._node = file, prefix, node
        self._seen = seen  # the names of the groups opened so far, by address, to catch loops
        self._has_only_hard_links = False  # until an iteration shows it

    @property
    def name(self) -> str:
        return text(self._prefix[:-1])

    @functools.cached_property
    def links(self) -> dict[str | int, Link]:
        links: list[Link] = []
        self._node.links.iterate(
            lambda name, info: links.append(Link(name, info.type, info.u)), info=True
        )
        for link in links:
            if link.kind not in _INSIDE:
                raise outside_error(text(self._prefix + link.name), "an external link")
        return {key_of(text(link.name)): link for link in links}

    def _link(self, key: object) -> Link | None:
        if "links" in vars(self):
            return self.links.get(key)  # type: ignore[call-overload, no-any-return]
        name = (key if isinstance(key, str) else f"_index_{key}").encode()
        if name in (b"", b".") or b"/" in name or not self._node.links.exists(name):
            return self.links.get(str(key)) if b"\\" in name else None  # escaped by `text`
        info = self._node.links.get_info(name)
        if info.type not in _INSIDE:
            raise outside_error(text(self._prefix + name), "an external link")
        return Link(name, info.type, info.u)

    def __contains__(self, key: object) -> bool:
        return self._link(key) is not None

    def __iter__(self) -> Iterator[str | int]:
        names = bytearray()  # a list would take four times the memory
        kinds: set[int] = set()

        def visit(name: bytes, info: Any) -> None:
            names.extend(name + b"\0")
            kinds.add(info.type)

        self._node.links.iterate(visit, info=True)
        self._has_only_hard_links = kinds <= {h5l.TYPE_HARD}
        return (key_of(text(bytes(name[0]))) for name in re.finditer(b"[^\0]+", names))

    def __len__(self) -> int:
        return int(self._node.get_num_objs())

    def has_numbered(self, prefix: str) -> bool:
        """Whether a key is this prefix and a number, such as "episode_0"."""
        pattern = re.compile(re.escape(prefix).encode() + b"[0-9]+")
        return bool(self._node.links.iterate(pattern.fullmatch)[0])

    def open(self, key: str | int) -> Group | Dataset | None:
        """None if there is no such key, or it names a type."""
        child = self._open_unchecked(self._link(key), self._seen)
        return Dataset(*child) if isinstance(child, Unchecked) else child

    def open_episode(self, key: str) -> Group:
        """A group of which this one keeps no trace."""
        is_plain = self._has_only_hard_links and key.isidentifier()  # saves looking it up twice
        link = Link(key.encode(), h5l.TYPE_HARD, -1) if is_plain else self._link(key)
        child = self._open_unchecked(link, {})
        if not isinstance(child, Group):
            raise ValueError(
                f"{text(self._prefix)}{key} must be a group, as the other episodes are"
            )
        return child

    def _open_unchecked(
        self, link: Link | None, seen: dict[int, bytes]
    ) -> Group | Unchecked | None:
        if link is None:
            return None
        file, name = self._file, self._prefix + link.name
        if link.kind == h5l.TYPE_SOFT and file.external_link:  # the link may lead through it
            raise outside_error(text(file.external_link), "an external link")
        node = file.child(self._node, link.name, name)
        if isinstance(node, h5d.DatasetID):
            return Unchecked(file, name, node)
        if not isinstance(node, h5g.GroupID):
            return None
        if link.kind == h5l.TYPE_SOFT or seen.setdefault(link.address, name) != name:
            raise ValueError(f"{text(name)} is a second link to a group; store it once")
        return Group(file, name + b"/", node, seen)

    def groups(self) -> Iterator[tuple[str, Group]]:
        children = ((str(key), self.open(key)) for key in self)
        return ((key, child) for key, child in children if isinstance(child, Group))

    def arrays(self, keys: Iterable[str | int] | None = None) -> dict[Path, Stored]:
        """Every dataset below, or below `keys`, by path. Each stays open until it is read."""
        return checked(self.unchecked(keys))

    def unchecked(self, keys: Iterable[str | int] | None = None) -> dict[Path, Unchecked]:
        found: dict[Path, Unchecked] = {}
        for key in self.links if keys is None else keys:
            child = self._open_unchecked(self._link(key), self._seen)
            if isinstance(child, Group):
                found |= {(key, *path): array for path, array in child.unchecked().items()}
            elif child is not None:
                found[key,] = child
        return found

    def attributes(self, skip: Collection[Path] = ()) -> dict[Path, Any]:
        """The attributes by path, as a "/" in a name nests them. Numbers come as arrays."""
        names: list[bytes] = []
        h5a.iterate(self._node, names.append)
        paths = {path_of(name): name for name in names}
        return {path: self._attribute(name) for path, name in paths.items() if path not in skip}

    def _attribute(self, name: bytes) -> Any:
        attribute = h5a.open(self._node, name)
        dtype, memory_type = self._file.types_of(attribute)
        if dtype.kind not in "biufc" or (shape := attribute.shape) is None:
            return self._file.attribute(self._prefix or b"/", name)
        value = np.zeros(shape, dtype)
        attribute.read(value, memory_type)
        return value

    def number(self, key: str) -> Any:
        """The attribute if it is one whole number or float, or None."""
        value = self._attribute(key.encode()) if h5a.exists(self._node, key.encode()) else None
        is_number = isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "iuf"
        return np.asarray(value).item() if is_number else None


class Unchecked(NamedTuple):
    """An open dataset whose header has not been looked at."""

    file: Hdf5
    link: bytes
    node: Any


def checked(datasets: dict[Path, Unchecked]) -> dict[Path, Stored]:
    return {path: Dataset(*dataset) for path, dataset in datasets.items()}
