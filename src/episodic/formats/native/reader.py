"""Loading: the structure is checked first, then each array as it is read or mapped."""

from __future__ import annotations

import io
import json
import math
import os
import pathlib
from typing import Any

import numpy as np

from episodic.formats.native import layout, manifest
from episodic.formats.options import LoadOptions
from episodic.formats.stored import Stored
from episodic.primitives import nest
from episodic.primitives.arrays import Array
from episodic.primitives.mapped import map_open_file
from episodic.primitives.state import Lanes
from episodic.storage.marks import FLAGS

_DAMAGED = "its checksum does not match: the file is damaged, or another program has changed it"


def read(path: pathlib.Path, intake: LoadOptions, mmap: bool = False, verify: bool = False) -> Any:
    with open(path, "rb") as file:
        contents, table = _structure(file)
        arrays = [
            _Array(file, each, *row)
            for each, row in zip(contents["arrays"], table.tolist(), strict=True)
        ]
        skipped, mappable = _plan(contents, arrays, intake)
        mapped = mappable if mmap else set()
        intake.reserve(array for array in arrays if array not in skipped and array not in mapped)
        whole_file = map_open_file(file) if mapped else None

        def array(number: int) -> Array | None:
            stored = arrays[number]
            if stored in skipped:
                return None
            if stored in mapped:
                return stored.map(whole_file, verify, intake)
            return stored.load(intake)

        objects: list[Any] = []
        for entry in contents["objects"]:
            state = manifest.decode({"dict": entry["state"]}, array, objects)
            if skipped:
                kept = {p: c for p, c in nest.flatten(state["steps"]).items() if c is not None}
                state["steps"] = nest.unflatten(kept)
            objects.append(manifest.build(entry["class"], state))
        return manifest.decode(contents["root"], array, objects)


def _structure(file: io.BufferedReader) -> tuple[dict[str, Any], Array]:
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
        raise ValueError(_DAMAGED)
    file.seek(header.table_offset)
    table = np.frombuffer(file.read(table_size), "<u8").reshape(-1, layout.TABLE_COLUMNS)
    if layout.structure_checksum(file, table, size) != header.checksum:
        raise ValueError(_DAMAGED)
    file.seek(header.manifest_offset)
    return json.loads(file.read(min(header.manifest_size, size))), table


def _plan(
    contents: dict[str, Any], arrays: list[_Array], intake: LoadOptions
) -> tuple[set[_Array], set[_Array]]:
    """The arrays that `fields` leaves out, and those that may be mapped: datasets' fields."""
    columns = [
        nest.flatten(manifest.decode(entry["state"]["steps"], arrays.__getitem__, []))
        for entry in contents["objects"]
        if entry["class"] == "Episodes"
    ]
    skipped = set()
    if intake.fields is not None:
        if contents["root"] != {"object": 0} or not columns:
            raise ValueError("fields= is for a file that holds one Episodes")
        skipped = set(columns[0].values()) - {
            columns[0][path] for path in intake.wanted(columns[0])
        }
    return skipped, {array for each in columns for path, array in each.items() if path not in FLAGS}


class _Array(Stored):
    def __init__(
        self,
        file: io.BufferedReader,
        description: dict[str, Any],
        offset: int,
        size: int,
        checksum: int,
    ) -> None:
        self._file, self._offset, self._size, self._checksum = file, offset, size, checksum
        self.name, self.dtype = description["name"], np.dtype(description["dtype"])
        self.shape = written = tuple(description["shape"])
        if (
            self.dtype.kind not in manifest.ARRAY_KINDS
            or math.prod(written) * self.dtype.itemsize != size
        ):
            raise ValueError(f"the description of {self.name} does not fit its {size} bytes")
        self._lanes = written[:2] if "rows" in description else None
        if self._lanes:
            self.shape = (written[0] * description["rows"], *written[2:])

    def load(self, intake: LoadOptions) -> Array:
        array = (
            np.zeros(self.shape, self.dtype) if self._lanes else np.empty(self.shape, self.dtype)
        )
        self._file.seek(self._offset)
        checksum = 0
        for piece in layout.byte_pieces(
            list(Lanes.of(array, *self._lanes).part) if self._lanes else [array]
        ):
            self._file.readinto(piece.data)
            checksum = layout.with_piece(checksum, piece)
            intake.done(len(piece))
        self._require(checksum)
        return array

    def map(self, whole_file: Any, verify: bool, intake: LoadOptions) -> Array:
        array: Array = np.ndarray(self.shape, self.dtype, whole_file, self._offset)
        if verify:
            intake.declared += self._size
            checksum = 0
            for piece in layout.byte_pieces([array]):
                checksum = layout.with_piece(checksum, piece)
                intake.done(len(piece))
            self._require(checksum)
        return array

    def _require(self, checksum: int) -> None:
        if checksum != self._checksum:
            raise ValueError(f"{self.name}: {_DAMAGED}")
