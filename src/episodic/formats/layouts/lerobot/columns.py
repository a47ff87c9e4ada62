"""Each feature's column, filled from pieces of the Parquet files."""

from __future__ import annotations

import io
import math
from typing import Any

import numpy as np

from episodic.formats.containers import arrow
from episodic.formats.layouts.lerobot.info import INDEX_KEYS, Feature
from episodic.formats.options import LoadOptions
from episodic.formats.reading.new_columns import reserved_zeros, text_column
from episodic.primitives.arrays import INT, Array, Index, offsets_of, ranges
from episodic.primitives.extras import needing
from episodic.primitives.runs import Runs
from episodic.storage.frames.blob_store import BlobStore
from episodic.storage.frames.blobs import ArrayBlobs, Blob
from episodic.storage.frames.codecs import Codec
from episodic.storage.frames.column import FrameColumn
from episodic.storage.frames.images import Jpeg, Png
from episodic.storage.frames.tiff import Tiff

NUMBER_DTYPES = (
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *(f"float{bits}" for bits in (16, 32, 64)),
)
_CODECS: dict[str, Codec] = {"PNG": Png(), "JPEG": Jpeg(), "TIFF": Tiff()}
_CHANNELS = {"1": 1, "L": 1, "LA": 2, "P": 3, "RGB": 3, "RGBA": 4}  # of Pillow's modes with uint8
_DEPTH_DTYPES = {"I": "uint16", "I;16": "uint16", "I;16B": "uint16", "F": "float32"}


class ColumnBuilder:
    """A column of `count` rows."""

    def __init__(self, feature: Feature, count: int, options: LoadOptions) -> None:
        self.feature, self._count, self._options = feature, count, options

    def put(self, piece: arrow.Column, runs: Runs) -> None:
        """Copy these runs from a piece of a file to their rows."""
        raise NotImplementedError

    def finish(self) -> Any:
        raise NotImplementedError

    def _new(self, row_shape: tuple[int, ...], dtype: Any) -> Array:
        return reserved_zeros(self.feature.key, (self._count, *row_shape), dtype, self._options)


class Numbers(ColumnBuilder):
    """In the declared dtype, as lerobot gives them. A feature of shape [1] has no axis."""

    _values: Array | None = None

    def put(self, piece: arrow.Column, runs: Runs) -> None:
        dtype = INT if self.feature.key in INDEX_KEYS else np.dtype(self.feature.dtype)
        values = _converted(arrow.to_numbers(piece), dtype)
        if math.prod(values.shape[1:]) == math.prod(self.feature.shape):
            shape = () if self.feature.shape == (1,) else self.feature.shape
            values = values.reshape(len(values), *shape)
        if self._values is None:
            self._values = self._new(values.shape[1:], dtype)
        if values.shape[1:] != self._values.shape[1:]:
            raise ValueError(
                f"its rows have shape {values.shape[1:]} here, and {self._values.shape[1:]} "
                "elsewhere; leave it out with fields="
            )
        runs.copy(values, self._values)

    def finish(self) -> Any:
        return self._values


class Texts(ColumnBuilder):
    def __init__(self, feature: Feature, count: int, options: LoadOptions) -> None:
        super().__init__(feature, count, options)
        self._numbers = self._new((), INT)
        self._texts: dict[str, int] = {}

    def put(self, piece: arrow.Column, runs: Runs) -> None:
        if hasattr(piece.type, "value_field"):  # lists of one text
            piece = arrow.only_items(piece)
        distinct, numbers = arrow.distinct_values(piece)
        if not arrow.is_text(distinct):
            raise ValueError(f"it holds {distinct.type}, not text; leave it out with fields=")
        ours = [self._texts.setdefault(text, len(self._texts)) for text in distinct.to_pylist()]
        runs.copy(np.array(ours, INT)[numbers], self._numbers)

    def finish(self) -> Any:
        return text_column(self.feature.key, list(self._texts), self._numbers, self._options)


class Images(ColumnBuilder):
    """The images stay encoded, end to end in one array, which `make_room` sets aside."""

    def make_room(self, most_bytes: int) -> None:
        self._keys = self._new((), INT)
        self._data = reserved_zeros(self.feature.key, (most_bytes,), np.uint8, self._options)
        self._sizes: list[Index] = []
        self._num_blobs = self._filled = 0

    def put(self, piece: arrow.Column, runs: Runs) -> None:
        encoded: arrow.Column = arrow.struct_leaves(piece).get(("bytes",), piece)
        if encoded.null_count:
            raise ValueError("its images are not in the file; leave it out with fields=")
        distinct, numbers = arrow.distinct_values(encoded)
        used = np.unique(numbers[ranges(runs.sources, runs.lengths)])
        data, offsets = arrow.to_blobs(
            distinct if len(used) == len(distinct) else distinct.take(used)
        )
        if self._filled + len(data) > len(self._data):
            raise ValueError("its images take more bytes than the file declares")
        self._data[self._filled : self._filled + len(data)] = data
        runs.copy(self._num_blobs + 1 + used.searchsorted(numbers), self._keys)
        self._sizes.append(np.diff(offsets))
        self._num_blobs += len(used)
        self._filled += len(data)

    def finish(self) -> Any:
        blobs = ArrayBlobs(self._data[: self._filled], offsets_of(np.concatenate(self._sizes)))
        return FrameColumn(
            self._keys, BlobStore(blobs, *_about_image(blobs.read(self._keys[:1])[0]))
        )


def _about_image(blob: Blob) -> tuple[Codec, tuple[int, ...], str]:
    """Its codec, its shape [H, W, C] and its dtype. The declared shape may be [C, H, W]."""
    with needing("png"):
        import PIL.Image
    try:
        image = PIL.Image.open(io.BytesIO(blob), formats=list(_CODECS))
    except PIL.UnidentifiedImageError:
        raise ValueError("its first image is not PNG, JPEG or TIFF") from None
    shape = (image.height, image.width, _CHANNELS.get(image.mode, 1))
    return _CODECS[str(image.format)], shape, _DEPTH_DTYPES.get(image.mode, "uint8")


def builder_for(feature: Feature, count: int, options: LoadOptions) -> ColumnBuilder:
    kind = {"image": Images, "string": Texts}.get(feature.dtype, Numbers)
    return kind(feature, count, options)


def whole_numbers(values: Array) -> Index:
    """One writer stores even indices as floats."""
    return _converted(values, INT)


def _converted(values: Array, dtype: np.dtype[Any]) -> Array:
    if values.dtype == dtype:
        return values
    with np.errstate(invalid="ignore", over="ignore"):
        converted = values.astype(dtype)
    changed = np.isinf(converted) != np.isinf(values) if dtype.kind == "f" else converted != values
    if changed.any():
        raise ValueError(f"it holds {values[changed][0]}, which does not fit {dtype}")
    return converted
