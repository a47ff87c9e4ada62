"""Loading: the structure is checked first, then each array as it is read or mapped."""

from __future__ import annotations

import io
import json
import os
import pathlib
from typing import Any, Literal

import numpy as np

from episodic.formats.native import classes, format_1, layout
from episodic.formats.native.decoding import decode
from episodic.formats.native.file_array import FileArray, Format1Array
from episodic.formats.native.manifest import Manifest
from episodic.formats.options import LoadOptions
from episodic.formats.stored import Stored
from episodic.primitives.arrays import Array
from episodic.primitives.mapped import map_open_file
from episodic.primitives.state import State, generator_from, in_memory, restored

_WORTH_A_READ = 512  # bytes; narrower final observations are read together, not one by one


def read(
    path: pathlib.Path,
    options: LoadOptions,
    mmap: bool | Literal["datasets"] = False,
    verify: bool = False,
    folder: str | os.PathLike[str] | None = None,
) -> Any:
    """`mmap="datasets"` is `mmap=True`, but takes a file that holds only buffers too."""
    with open(path, "rb") as file:
        manifest, arrays = _structure(file, options)
        _require_fitting_options(manifest, options, mmap, folder)
        if options.fields is not None:
            manifest.keep_fields(options.wanted)
        # To read only some episodes, all are mapped, and those are copied.
        copies_some = options.episodes is not None and not mmap
        mappable = manifest.mappable_arrays() if mmap or copies_some else set()
        options.reserve(_described(arrays[number]) for number in manifest.arrays() - mappable)

        loader = _Loader(manifest, arrays, folder)
        if mappable:
            whole_file = map_open_file(file)
            for number in sorted(mappable):
                if verify or copies_some:
                    arrays[number].verify()
                loader.loaded[number] = arrays[number].map(whole_file)
        value = loader.value(manifest.root)

    if options.episodes is None:
        return value
    chosen = options.chosen_indices(len(value))
    if not copies_some:
        return value[chosen]
    fraction = value.lengths[chosen].sum() / max(value.num_steps, 1)
    options.reserve(_described(arrays[number], fraction) for number in mappable)
    return in_memory(value[chosen])


def _described(array: FileArray, fraction: float = 1) -> Stored:
    return Stored(array.name, (int(array.nbytes * fraction),), np.dtype(np.uint8))


def _require_fitting_options(
    manifest: Manifest, options: LoadOptions, mmap: bool | str, folder: object
) -> None:
    for name in ("fields", "episodes"):
        if getattr(options, name) is not None and not manifest.is_one_dataset():
            raise ValueError(f"{name}= is for a file that holds one Episodes")
    has_buffer = bool(manifest.objects_of(classes.BUFFER))
    if mmap and mmap != "datasets" and has_buffer and not manifest.objects_of(classes.DATASET):
        raise ValueError(
            "it holds a Buffer, which is written to and so cannot be mapped; pass folder= to keep "
            "its fields in files, or save buffer.episodes() and map that"
        )
    if folder is not None and not has_buffer:
        raise ValueError("folder= is for a file that holds a Buffer; for Episodes, pass mmap=True")


def _structure(file: io.BufferedReader, options: LoadOptions) -> tuple[Manifest, list[FileArray]]:
    """Everything but the arrays' own bytes, checked."""
    size = os.fstat(file.fileno()).st_size
    header = layout.Header._make(
        layout.HEADER.unpack(file.read(layout.HEADER.size).ljust(layout.HEADER.size, b"\0"))
    )
    if header.magic != layout.MAGIC:
        raise ValueError("it does not begin as episodic's format does")
    if header.version > layout.VERSION:
        raise ValueError(
            f"it has format version {header.version}, newer than the {layout.VERSION} that this "
            "release reads; upgrade episodic"
        )
    if size < max(header.file_size, layout.USER_BLOCK):
        raise ValueError(
            f"the file is incomplete: it has {size:,} bytes of "
            f"{max(header.file_size, layout.USER_BLOCK):,}"
        )
    table_size = header.num_arrays * layout.TABLE_COLUMNS * 8
    if header.version < 1 or size != header.file_size or header.table_offset + table_size > size:
        raise ValueError(layout.DAMAGED)
    file.seek(header.table_offset)
    table: Array = np.frombuffer(file.read(table_size), "<u8").reshape(-1, layout.TABLE_COLUMNS)
    if layout.structure_checksum(file, table, size) != header.checksum:
        raise ValueError(layout.DAMAGED)
    file.seek(header.manifest_offset)
    contents = json.loads(file.read(min(header.manifest_size, size)))
    if contents.get("version", 1) != header.version:  # the header's is outside the checksum
        raise ValueError(layout.DAMAGED)

    kind = Format1Array if header.version == 1 else FileArray
    arrays = [
        kind(file, description, row, options.done)
        for description, row in zip(contents["arrays"], table.tolist(), strict=True)
    ]
    return Manifest(header.version, contents["root"], contents["objects"]), arrays


class _Loader:
    """Makes each array and each object when it is first needed, and only once."""

    def __init__(self, manifest: Manifest, arrays: list[FileArray], folder: object) -> None:
        self._manifest, self._arrays, self._folder = manifest, arrays, folder
        self.loaded: dict[int, Any] = {}
        self._objects: dict[int, Any] = {}
        self._format_1_states: dict[int, State] = {}

    def value(self, node: Any) -> Any:
        return decode(node, self._array, self._object)

    def _array(self, number: int) -> Any:
        if number not in self.loaded:
            self.loaded[number] = self._arrays[number].load()
        return self.loaded[number]

    def _object(self, number: int) -> Any:
        if number not in self._objects:
            is_buffer = self._manifest.objects[number]["class"] == classes.BUFFER
            self._objects[number] = self._buffer(number) if is_buffer else self._made(number)
        return self._objects[number]

    def _buffer(self, number: int) -> Any:
        """It reads its fields straight into its own memory, and they are verified afterwards."""
        unread = self._manifest.field_arrays(number, "steps")
        if self._manifest.version > 1:
            finals = self._manifest.field_arrays(number, "final")
            unread += [n for n in finals if self._arrays[n].row_bytes > _WORTH_A_READ]
        self.loaded |= {n: self._arrays[n] for n in unread}
        try:
            buffer = self._made(number)
        except ValueError:
            self._verify(unread)  # damage may be the true cause
            raise
        self._verify(unread)
        return buffer

    def _verify(self, numbers: list[int]) -> None:
        for number in numbers:
            self._arrays[number].verify()

    def _made(self, number: int) -> Any:
        tag, nodes = self._manifest.objects[number]["class"], self._manifest.state_of(number)
        state = self.value({"dict": nodes})
        if self._manifest.version == 1:
            self._format_1_states[number] = state
            source = self._format_1_states[nodes["source"]["object"]] if "source" in nodes else None
            state = format_1.upgraded(tag, state, source)
        if tag == classes.GENERATOR:
            return generator_from(state)
        if tag == classes.BUFFER and self._folder is not None:
            state["folder"] = self._folder
        elif tag == classes.BUFFER:
            state.pop("folder", None)  # where we write is for the caller to say, never the file
        return restored(classes.class_of(tag), state)
