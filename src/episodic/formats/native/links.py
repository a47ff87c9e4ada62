"""Saving where a dataset's arrays lie in other files, in place of their bytes, and the way back."""

from __future__ import annotations

import os
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from episodic.formats.native import layout, linked_files
from episodic.primitives.arrays import INT, Array, Index, ranges
from episodic.primitives.mapped import MappedBytes
from episodic.primitives.pieces import Pieces
from episodic.sources.columns import NARROW
from episodic.storage.frames.blobs import Blobs
from episodic.storage.frames.column import FrameColumn
from episodic.storage.frames.file_ranges import FileRanges, PiecesOf, ranges_of
from episodic.storage.frames.known_file import KnownFile
from episodic.storage.frames.rows import RowStore, column_of

MOST_MAPPED = 16  # files of one load. Each holds a descriptor, so more are read without mapping.


class Linker:
    """Finds what a save to `path` can link to, and numbers those files."""

    def __init__(self, path: pathlib.Path) -> None:
        self._path = path.resolve()
        self._replaced = self._path.stat() if self._path.exists() else None
        self._files: dict[str, tuple[int, KnownFile]] = {}  # by path: its number, and it

    def parts_of(self, value: Any) -> list[FileRanges | Pieces]:
        """An array of a state, as runs of rows to link or to copy. Empty if none can be linked."""
        parts: list[Any]
        source = value.source if isinstance(value, PiecesOf) else value
        if not value.shape or 0 in value.shape:
            return []
        if isinstance(source, FrameColumn):
            parts = self._parts_of_column(source)
        elif isinstance(source, Blobs) and source.is_in_files:
            parts = [self._if_lasting(source.ranges(np.arange(1, source.count + 1)))]
        else:
            parts = [self._if_lasting(ranges_of(source))]
        return parts if any(isinstance(part, FileRanges) for part in parts) else []

    def _parts_of_column(self, column: FrameColumn) -> list[FileRanges | Pieces]:
        store = column.store
        if not isinstance(store, RowStore) or column.stack_axis is not None or 0 in column.keys:
            return [column.as_pieces()]
        parts: list[FileRanges | Pieces] = []
        for number, run, keys in store.joined_keys.by_part(column.keys):
            array, linked = store.arrays[number], None
            if array.dtype == column.dtype and isinstance(array, FrameColumn):
                parts += self._parts_of_column(array.chosen(keys - 1))
                continue
            if array.dtype == column.dtype and (whole := ranges_of(array)) is not None:
                chosen = whole.chosen((keys - 1) * whole.row_bytes, whole.row_bytes)
                linked = self._if_lasting(chosen)
            parts.append(linked or column.with_keys(column.keys[run]).as_pieces())
        return parts

    def _if_lasting(self, array: FileRanges | None) -> FileRanges | None:
        """None for mapped data whose file is gone, or is to be replaced by this very save."""
        for file in () if array is None else array.used_files().values():
            status = os.stat(file.path) if os.path.exists(file.path) else None
            is_replaced = status and self._replaced and os.path.samestat(status, self._replaced)
            if file.is_mapped and (status is None or is_replaced or not file.matches(status)):
                return None
            if is_replaced:
                raise ValueError(
                    f"the data that is to be linked lies in {self._path} itself, and saving over "
                    "that would destroy it; save to another path"
                )
        return array

    def table_of(self, array: FileRanges) -> Index:
        """Its table, with the files numbered as `records` lists them."""
        numbers = np.zeros(len(array.files), INT)
        for own, file in array.used_files().items():
            numbers[own], first = self._files.setdefault(file.path, (len(self._files), file))
            if (first.size, first.time) != (file.size, file.time):
                raise ValueError(f"{file.path} has changed since it was loaded; load it again")
        return np.column_stack([numbers[array.table[:, 0]], array.table[:, 1:]])

    def records(self) -> list[linked_files.Record]:
        return linked_files.records_of([file for _, file in self._files.values()], self._path)


class Links:
    """Makes the arrays of a file that is being loaded, from the files that it links to."""

    def __init__(self, files: Sequence[KnownFile], may_map: bool) -> None:
        self._files, self._may_map = files, may_map and len(files) <= MOST_MAPPED
        self._mapped: dict[int, MappedBytes] = {}

    def checked(self, table: Array, shape: list[int], dtype: str) -> FileRanges:
        array = FileRanges(self._files, table, tuple(shape), np.dtype(dtype))
        if (
            (table.dtype, table.shape[1:]) != (INT, (3,))
            or array.dtype.kind not in layout.ARRAY_KINDS
            or min(*shape, array.itemsize, len(table)) <= 0
            or not 0 <= table[:, 0].min() <= table[:, 0].max() < len(self._files)
            or array.first_outside() is not None
            or (table[:, 2] % array.row_bytes).any()
            or sum(table[:, 2].tolist()) != len(array) * array.row_bytes
        ):
            raise ValueError("a link does not fit the files that it names")
        return array

    def rows(self, array: FileRanges) -> Array | FrameColumn:
        """Mapped where there are few files, which is quicker to gather from. Otherwise, narrow
        rows are read into memory, and wide ones stay in their files."""
        (number, *others), offsets, sizes = array.used_files(), *array.table[:, 1:].T
        first, width = int(offsets.min()), array.row_bytes
        if self._may_map and not others and not ((offsets - first) % width).any():
            if number not in self._mapped:
                self._mapped[number] = self._files[number].map()
            shape = ((int((offsets + sizes).max()) - first) // width, *array.shape[1:])
            span: Array = np.ndarray(shape, array.dtype, self._mapped[number], first)
            if len(offsets) == 1:
                return span
            keys = ranges((offsets - first) // width + 1, sizes // width)
            column = FrameColumn(keys, RowStore([span]))
        else:
            column = column_of([array])
        return column if width > NARROW else column.as_pieces().copy()
