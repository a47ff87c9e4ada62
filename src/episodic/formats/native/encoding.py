"""Turning a value into the manifest: JSON that points at arrays and at objects."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any
from urllib.parse import quote

import numpy as np

from episodic.formats.native import classes, frameworks
from episodic.formats.native.layout import ARRAY_KINDS, VERSION
from episodic.formats.native.links import Linker
from episodic.primitives.arrays import Array
from episodic.primitives.pieces import Pieces
from episodic.primitives.ragged import Ragged
from episodic.primitives.state import Saveable, State, generator_state
from episodic.storage.frames.blobs import Blobs
from episodic.storage.frames.file_ranges import FileRanges, PiecesOf

_LONGEST_LABEL = 1000  # characters of one key in a dataset's name


class Encoder:
    """Each object is encoded once, after `hold` has been given its guard.

    `name` is always the value's place in the HDF5 file, such as "/sampler/source/steps".
    """

    def __init__(
        self, hold: Callable[[AbstractContextManager[Any]], None], linker: Linker | None = None
    ) -> None:
        self.arrays: dict[str, Array | Pieces] = {}  # by name, in the manifest's order
        self._objects: list[dict[str, Any]] = []
        self._seen: dict[int, tuple[int, Any]] = {}  # by id: its number, and it, to keep the id
        self._hold, self._linker = hold, linker
        self._may_link = False  # true inside the entries of a state that hold a dataset's data

    def manifest(self, value: Any) -> dict[str, Any]:
        try:
            root = self._encode(value, "")
        except RecursionError:
            raise ValueError("the value holds itself, or is nested too deeply to save") from None
        arrays = [
            {"name": name, "dtype": array.dtype.str, "shape": [int(size) for size in array.shape]}
            for name, array in self.arrays.items()
        ]
        return {"version": VERSION, "root": root, "objects": self._objects, "arrays": arrays}

    def _encode(self, value: Any, name: str) -> Any:
        if isinstance(value, np.ndarray | np.generic | Pieces):
            return self._numpy(value, name)
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, list | tuple):
            return self._sequence(value, name)
        if isinstance(value, Mapping):
            return self._mapping(value, name)
        if isinstance(value, Ragged):
            parts = {"values": value.values, "offsets": value.offsets}
            return {"ragged": self._entries(parts, name)}
        if isinstance(value, np.random.Generator):
            return self._object(classes.GENERATOR, value, name)
        if tag := classes.tag_of(type(value)):
            return self._object(tag, value, name)
        if frameworks.is_tensor(value):
            return self._tensor(value, name)
        if isinstance(value, Saveable):
            raise TypeError(
                f"{name or 'the value'} is a {type(value).__name__}, which cannot be saved: a file "
                "names only episodic's own classes, so use pickle for a subclass"
            )
        raise TypeError(
            f"{name or 'the value'} is a {type(value).__name__}, which cannot be saved; use "
            "episodic's objects, arrays, numbers, strings, and lists and dicts of them, such as a "
            "model's state_dict()"
        )

    def _numpy(self, value: Array | np.generic | Pieces, name: str) -> Any:
        if type(value) not in (np.ndarray, Pieces) and isinstance(value, np.ma.MaskedArray):
            raise TypeError(
                f"{name or 'the value'} is a masked array, which cannot be saved with its mask; "
                "save its .data and its .mask"
            )
        if frameworks.is_tensor(value):
            return self._tensor(value, name)
        if isinstance(value, np.generic):
            return {"scalar": self._array(np.asarray(value), name)}
        if self._linker and self._may_link and (parts := self._linker.parts_of(value)):
            holds_blobs = isinstance(value, PiecesOf) and isinstance(value.source, Blobs)
            return self._linked(self._linker, parts, name, "link_bytes" if holds_blobs else "link")
        return {"array": self._array(value, name)}

    def _linked(self, linker: Linker, parts: list[FileRanges | Pieces], name: str, tag: str) -> Any:
        nodes: list[Any] = []
        for at, part in enumerate(parts):
            if isinstance(part, FileRanges):
                ranges = {"array": self._array(linker.table_of(part), f"{name}/ranges {at}")}
                about = {"dtype": part.dtype.str, "shape": [int(size) for size in part.shape]}
                nodes.append({tag: about | {"ranges": ranges}})
            else:
                nodes.append({"array": self._array(part, f"{name}/rows {at}")})
        return nodes[0] if len(nodes) == 1 else {"joined": nodes}

    def _array(self, array: Array | Pieces, name: str) -> int:
        if array.dtype.kind not in ARRAY_KINDS:
            raise TypeError(
                f"{name or 'the value'} is an array of {array.dtype}, which cannot be saved"
            )
        self.arrays[name or "/value"] = array
        return len(self.arrays) - 1

    def _tensor(self, value: Any, name: str) -> Any:
        array, about = frameworks.from_tensor(name or "the value", value)
        return {"tensor": about | {"values": {"array": self._array(array, name)}}}

    def _sequence(self, value: Any, name: str) -> Any:
        if frameworks.is_named_tuple(value):
            about = {"module": type(value).__module__, "name": type(value).__qualname__}
            entries = self._entries(dict(zip(value._fields, value)), name)
            return {"named_tuple": about | {"entries": entries}}
        items = [self._encode(item, f"{name}/{at}") for at, item in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}

    def _mapping(self, value: Mapping[Any, Any], name: str) -> Any:
        entries = dict(value)  # at once, since another thread may be changing it
        kind = {collections.OrderedDict: "ordered", collections.Counter: "counter"}.get(type(value))
        if kind is None and all(isinstance(key, str) for key in entries):
            return {"dict": self._entries(entries, name)}
        if odd := [key for key in entries if not _is_plain_key(key)]:
            raise TypeError(
                f"{name or 'the value'} has the key {odd[0]!r}, which cannot be saved; use "
                "strings, numbers and tuples of them"
            )
        by_key = {type(key) for key in entries} in ({str}, {int})  # else 1 and "1" could clash
        items = [
            [self._key(key), self._encode(item, _below(name, str(key if by_key else at), at))]
            for at, (key, item) in enumerate(entries.items())
        ]
        content = {"kind": kind or "dict", "items": items}
        if hasattr(value, "_metadata"):  # the versions of a PyTorch model's layers
            content["metadata"] = self._encode(value._metadata, f"{name}/.metadata")
        return {"mapping": content}

    def _key(self, key: Any) -> Any:
        if isinstance(key, tuple):
            return {"tuple": [self._key(part) for part in key]}
        return self._encode(key.item() if isinstance(key, np.generic) else key, "")

    def _entries(self, entries: Mapping[str, Any], name: str) -> dict[str, Any]:
        return {
            key: self._encode(item, _below(name, key, at))
            for at, (key, item) in enumerate(entries.items())
        }

    def _object(self, tag: str, value: Any, name: str) -> Any:
        is_generator = tag == classes.GENERATOR
        identity = id(value.bit_generator if is_generator else value)
        if identity not in self._seen:
            entry: dict[str, Any] = {"class": tag}
            self._seen[identity] = (len(self._objects), value)
            self._objects.append(entry)
            if not is_generator:
                self._hold(value.guard())
            state = generator_state(value) if is_generator else value.state()
            entry["state"] = self._state(state, name, () if is_generator else value.mappable)
        number = self._seen[identity][0]
        if "state" not in self._objects[number]:
            raise ValueError(f"{name} is the object that holds it, so it cannot be saved")
        return {"object": number}

    def _state(self, state: State, name: str, linkable: tuple[str, ...]) -> dict[str, Any]:
        outside, nodes = self._may_link, {}
        for at, (key, item) in enumerate(state.items()):
            self._may_link = key in linkable
            nodes[key] = self._encode(item, _below(name, key, at))
        self._may_link = outside
        return nodes


def _is_plain_key(key: Any) -> bool:
    if isinstance(key, tuple):
        return all(map(_is_plain_key, key))
    return key is None or isinstance(key, str | bytes | int | float | np.integer | np.bool_)


def _below(name: str, key: str, place: int) -> str:
    """The name of an entry. A key that is too long for HDF5 gives way to its place.

    >>> _below("/model", "fc.weight", 0), _below("", "", 1)
    ('/model/fc%2Eweight', '/%')
    """
    label = quote(key, safe=" ", errors="surrogatepass").replace(".", "%2E") or "%"
    return f"{name}/{label if len(label) <= _LONGEST_LABEL else f'#{place}'}"
