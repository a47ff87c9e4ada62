"""From the flat lists of one feature to its column. What varies in size is padded with zeros to
the largest, and its true sizes become fields beside it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from episodic.formats.layouts.rlds.collecting import Collector, Numbers, Pictures, Tensors, Texts
from episodic.formats.layouts.rlds.features import Feature
from episodic.formats.layouts.rlds.shards import Split
from episodic.formats.options import LoadOptions
from episodic.formats.reading.new_columns import reserved_zeros, text_column
from episodic.formats.stored import Stored
from episodic.primitives.arrays import INT, Array, Index, offsets_of
from episodic.storage.frames.blob_store import BlobStore
from episodic.storage.frames.column import FrameColumn
from episodic.storage.frames.files import FileBlobs
from episodic.storage.frames.foreign_codecs import Picture


def suffixes_of(feature: Feature) -> list[str]:
    """What is added to the feature's name for each of its fields, beginning with its own."""
    varying = [level for level, length in enumerate(feature.sequences) if length is None]
    has_shapes = None in feature.shape and feature.encoding != "picture"
    return ["", *map(_length_suffix, varying), *["_shape"] * has_shapes]


def _length_suffix(level: int) -> str:
    return f"_length_{level}" if level else "_length"


class ColumnBuilder:
    """Give every batch of records to each of `collectors`, and then call `build`."""

    def __init__(self, feature: Feature, options: LoadOptions) -> None:
        if feature.encoding == "unknown" or (
            feature.encoding == "picture" and (feature.sequences[1:] or len(feature.shape) != 3)
        ):
            raise ValueError("this kind of feature is not read; leave it out with fields=")
        self.feature, self._options = feature, options
        num_ragged = max(0, len(feature.sequences) + feature.in_steps - 1)
        has_shapes = feature.shape.count(None) > 1 and feature.encoding in ("bytes", "zlib")
        flat = "/ragged_flat_values" if num_ragged else ""
        key = f"{feature.key}/value" if has_shapes else feature.key
        self._items = _collector(key + flat, feature, options)
        self._lengths = [
            Numbers(f"{key}/ragged_row_lengths_{level}", feature, INT, options)
            for level in range(num_ragged)
        ]
        shape_keys = [f"{feature.key}/shape{flat}"] if has_shapes else []
        self._shapes = [Numbers(each, feature, INT, options) for each in shape_keys]
        self.collectors: list[Collector] = [self._items, *self._lengths, *self._shapes]
        self._item_size = math.prod(size for size in feature.shape if size is not None)

    def outer_lengths(self) -> Index | None:
        """The length [E] of each record's outermost sequence, if the lists tell it."""
        if self._lengths:
            return self._lengths[0].counts()
        if isinstance(self._items, Pictures | Tensors):
            return self._items.counts()
        if None in self.feature.shape or self._item_size == 0:
            return None
        return self._items.counts() // self._item_size

    def build(self, rows: Index, split: Split) -> dict[str, Any]:
        """The columns by suffix, for records of this many rows [E]."""
        levels, counts = self._sequence_lengths(rows)
        columns: dict[str, Any] = self._item_columns(counts)
        for level, lengths in reversed(list(enumerate(levels))):
            columns = {name: self._padded(items, lengths) for name, items in columns.items()}
            if self.feature.sequences[level] is None:
                columns[_length_suffix(level)] = lengths
            elif (lengths != self.feature.sequences[level]).any():
                raise ValueError("a sequence does not have the length that features.json declares")
        if isinstance(self._items, Texts):
            columns[""] = self._as_text(columns[""], self._items)
        if isinstance(self._items, Pictures):
            store = self._frame_store(self._items, split)
            columns[""] = FrameColumn(columns[""], store, 0 if levels else None)
        return columns

    def _sequence_lengths(self, rows: Index) -> tuple[list[Index], Index]:
        """The lengths of the sequences at each level, and the items [E] of each record."""
        levels, counts = [], rows
        if self.feature.sequences and not self.feature.in_steps:
            outer_lengths = self.outer_lengths()
            if outer_lengths is None:
                raise ValueError("its sizes cannot be told; leave it out with fields=")
            levels, counts = [outer_lengths], outer_lengths
        for collector in self._lengths:
            _require_counts(collector.counts(), counts)
            lengths = collector.values()
            if ((lengths < 0) | (lengths >= 1 << 31)).any():
                raise ValueError("the length of a sequence is negative, or is 2**31 or more")
            levels.append(lengths)
            counts = np.diff(offsets_of(lengths)[offsets_of(counts)])
        return levels, counts

    def _item_columns(self, counts: Index) -> dict[str, Array]:
        """Arrays with a row for each item, of which the records have `counts` [E]."""
        items, shape, total = self._items, self.feature.shape, int(counts.sum())
        if isinstance(items, Pictures):
            _require_counts(items.counts(), counts)
            return {"": np.arange(1, total + 1)}
        is_present = (items.counts() > 0) | (not self.feature.optional)
        stored_counts = counts * is_present
        self._reserve((total, len(shape) * (None in shape)), INT)
        if isinstance(items, Tensors):
            _require_counts(items.counts(), stored_counts)
        if None in shape:
            columns = self._varying_items(stored_counts)
        else:
            if not isinstance(items, Tensors):
                _require_counts(items.counts(), stored_counts * float(self._item_size))
            elif set(items.sizes) - {self._item_size}:
                raise ValueError(f"a tensor does not have the bytes of shape {shape}")
            sizes = [size or 0 for size in shape]
            columns = {"": items.values().reshape(int(stored_counts.sum()), *sizes)}
        if is_present.all():
            return columns
        return {
            name: self._with_absent(column, is_present.repeat(counts), lowest=not name)
            for name, column in columns.items()
        }

    def _varying_items(self, counts: Index) -> dict[str, Array]:
        """Items whose shapes differ, each in a corner of the largest, and those shapes."""
        declared, values = self.feature.shape, self._items.values()
        if isinstance(self._items, Tensors):
            sizes = np.array(self._items.sizes, INT)
        else:  # the items of one record then share a shape
            sizes = (self._items.counts() // np.maximum(counts, 1)).repeat(counts)
        if self._shapes:
            _require_counts(self._shapes[0].counts(), counts * len(declared))
            shapes = self._shapes[0].values().reshape(len(sizes), len(declared))
        else:
            shapes = np.tile([size or 0 for size in declared], (len(sizes), 1))
            shapes[:, declared.index(None)] = sizes // max(self._item_size, 1)
        fits = (shapes >= 0).all() and sizes.sum() == len(values)
        if not fits or (shapes.prod(1, dtype=float) != sizes).any():
            raise ValueError(f"its values do not fill tensors of shape {declared}")
        largest = np.maximum(shapes.max(0, initial=0), [size or 0 for size in declared])
        padded = self._zeros((len(sizes), *largest.tolist()), values.dtype)
        for item, shape, stop in zip(padded, shapes.tolist(), sizes.cumsum().tolist()):
            item[tuple(map(slice, shape))] = values[stop - math.prod(shape) : stop].reshape(shape)
        return {"": padded, "_shape": shapes}

    def _with_absent(self, stored: Array, is_present: Array, lowest: bool) -> Array:
        """Where an optional tensor is absent, TensorFlow Datasets gives its type's lowest value."""
        column = self._zeros((len(is_present), *stored.shape[1:]), stored.dtype)
        if lowest and stored.dtype.kind in "if" and self.feature.encoding != "text":
            limits: Any = np.finfo if stored.dtype.kind == "f" else np.iinfo
            column[~is_present] = limits(stored.dtype).min
        column[is_present] = stored
        self._options.note(
            "absent_values",
            f"some episodes lack the optional {self.feature.key}",
            "There it holds the lowest value of its type, as in TensorFlow Datasets.",
        )
        return column

    def _padded(self, items: Array, lengths: Index) -> Array:
        """[len(lengths), the longest, ...], from the items of all those sequences."""
        longest = int(lengths.max(initial=0))
        self._reserve((len(lengths) + INT.itemsize, longest), np.dtype(bool))
        padded = self._zeros((len(lengths), longest, *items.shape[1:]), items.dtype)
        padded[np.arange(longest) < lengths[:, None]] = items
        return padded

    def _as_text(self, codes: Array, texts: Texts) -> Any:
        words = [text.decode(errors="backslashreplace") for text in texts.vocabulary]
        if codes.size == 0:
            return np.zeros(codes.shape, str)
        column = text_column(self.feature.key, words, codes.ravel(), self._options)
        if codes.ndim == 1:
            return column
        self._reserve(codes.shape, column.dtype)
        return np.asarray(column).reshape(codes.shape)

    def _frame_store(self, pictures: Pictures, split: Split) -> BlobStore:
        shards, places, sizes = pictures.values().reshape(-1, 3).T
        used, files = np.unique(shards, return_inverse=True)
        blobs = FileBlobs([split.file(shard) for shard in used.tolist()], files, places, sizes)
        shape = pictures.shape or [size or 1 for size in self.feature.shape]
        return BlobStore(blobs, Picture(), shape, self.feature.dtype)

    def _reserve(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._options.reserve([Stored(self.feature.key, shape, dtype)])

    def _zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return reserved_zeros(self.feature.key, shape, dtype, self._options)


def _collector(key: str, feature: Feature, options: LoadOptions) -> Collector:
    if feature.encoding == "none":
        return Numbers(key, feature, feature.dtype, options)
    if feature.encoding == "text":
        return Texts(key, feature, options)
    return (Pictures if feature.encoding == "picture" else Tensors)(key, feature, options)


def _require_counts(found: Index, expected: Array) -> None:
    if (wrong := found != expected).any():
        at = wrong.argmax()
        raise ValueError(
            f"a record has {found[at]:,} values there, but its steps and the shape in "
            f"features.json call for {int(expected[at]):,}"
        )
