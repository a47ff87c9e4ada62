"""Statistics of one field, in bounded memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from episodic.primitives.arrays import Array, pieces, row_bytes
from episodic.sources.columns import Column
from episodic.storage.frames.column import FrameColumn
from episodic.storage.frames.rows import RowStore

_TAIL = 0.01  # q01 and q99 depend only on this share of the values at each end
_MOST_FOR_QUANTILES = 1 << 28  # bytes, beyond which they come from a sample of this size
_SAMPLE_BYTES, _FEWEST_IMAGES, _MOST_IMAGES = 1 << 25, 100, 2000
_PIECE = 1 << 18  # values


def field_stats(name: str, column: Column) -> dict[str, Array]:
    """Over the rows; for images, over the pixels of a sample of them."""
    if column.dtype.kind not in "biuf" or len(column) == 0:
        what = "no steps" if len(column) == 0 else f"the dtype {column.dtype}"
        raise ValueError(f"{name} has {what}, so it has no statistics; leave it out")
    channel_axis = channel_axis_of(column)
    blocks: Iterable[Array]
    if channel_axis is None:
        shape, count = column.shape[1:], len(column)
        blocks = (column[rows] for rows in pieces(column, _PIECE * column.itemsize))
    else:
        wanted = min(max(_SAMPLE_BYTES // row_bytes(column), _FEWEST_IMAGES), _MOST_IMAGES)
        rows = np.random.default_rng(0).choice(len(column), min(wanted, len(column)), False)
        shape = (*column.shape, 1)[channel_axis : channel_axis + 1]
        count = len(rows) * math.prod(column.shape[1:]) // shape[0]
        blocks = _pixels(column, np.sort(rows), channel_axis)
    stats = _stats(blocks, count, math.prod(shape), column.dtype)
    dtype = np.result_type(column.dtype, np.float32)
    return {key: values.astype(dtype).reshape(shape) for key, values in stats.items()}


def channel_axis_of(column: Column) -> int | None:
    """The column's axis of channels, which is one past the last for grey images. None for
    values that are not images."""
    row, is_encoded = column.shape[1:], isinstance(column, FrameColumn)
    is_encoded = is_encoded and not isinstance(column.store, RowStore)
    holds_pixels = column.dtype in (np.uint8, np.uint16)
    if len(row) == 2 and min(row) >= 16 and (holds_pixels or is_encoded):
        return 3
    if len(row) < 3 or 0 in row:
        return None
    channels_last = row[-1] <= 4 or row[-1] < min(row[-3:-1])
    *sides, channels = row[-3:] if channels_last else (*row[-2:], row[-3])
    if holds_pixels or (min(sides) >= 16 and channels <= 16):
        return len(row) if channels_last else len(row) - 2
    return None


def _pixels(column: Column, rows: Array, channel_axis: int) -> Iterator[Array]:
    step = max(1, 4 * _PIECE // row_bytes(column))
    for start in range(0, len(rows), step):
        images = column.take(rows[start : start + step], 0)[..., None]
        pixels = np.moveaxis(images, channel_axis, -1)
        yield pixels.reshape(-1, pixels.shape[-1])


def _stats(
    blocks: Iterable[Array], count: int, width: int, dtype: np.dtype[Any]
) -> dict[str, Array]:
    """Of each of the `width` components of `count` rows, which come in blocks."""
    dtype = np.result_type(dtype, np.float32)
    stride = min(-(-count * width * dtype.itemsize // _MOST_FOR_QUANTILES), count // 100)
    stride = max(stride, 1)
    tails, rng = _Tails(count // stride + 1), np.random.default_rng(0)
    seen, mean, squares = 0, np.zeros(width), np.zeros(width)
    least, most = np.full(width, np.inf), np.full(width, -np.inf)
    with np.errstate(invalid="ignore"):
        for block in blocks:
            values = np.ascontiguousarray(block.reshape(len(block), width).T, dtype)
            least, most = np.minimum(least, values.min(1)), np.maximum(most, values.max(1))
            # Chan's rule merges the block's own mean and squared deviations with the others'.
            block_mean = values.mean(1, np.float64)
            deviations, shift = values - block_mean[:, None], block_mean - mean
            share = len(block) / (seen + len(block))
            squares += np.einsum("ij,ij->i", deviations, deviations) + shift**2 * seen * share
            mean += shift * share
            sampled = (seen + len(block)) // stride - seen // stride
            seen += len(block)
            tails.add(values if stride == 1 else values[:, rng.choice(len(block), sampled, False)])
        low, high = np.where(np.isnan(least), np.nan, tails.quantiles())
    std = np.sqrt(squares / count)
    return {"mean": mean, "std": std, "min": least, "max": most, "q01": low, "q99": high}


class _Tails:
    """The smallest and the largest of each component's values [width, N], of at most `most`."""

    def __init__(self, most: int) -> None:
        self._size = int(most * _TAIL) + 2
        self._blocks: list[Array] = []
        self._held = self._seen = 0

    def add(self, values: Array) -> None:
        self._blocks.append(values)
        self._held += values.shape[1]
        self._seen += values.shape[1]
        if self._held > 4 * self._size:
            joined = np.concatenate(self._blocks, 1)
            joined.partition(self._size, 1)
            joined[:, self._size :].partition(-self._size, 1)
            self._blocks = [joined[:, : self._size].copy(), joined[:, -self._size :].copy()]
            self._held = 2 * self._size

    def quantiles(self) -> Array:
        """q01 and q99 [2, width], between neighbouring values as in `np.quantile`."""
        ordered = np.sort(np.concatenate(self._blocks, 1), 1)
        rank, fraction = divmod(_TAIL * (self._seen - 1), 1)
        ranks = np.minimum([int(rank), int(rank) + 1], self._held - 1)
        outer, inner = np.array([ordered[:, ranks], ordered[:, -1 - ranks]], float).transpose(
            2, 0, 1
        )
        both: Array = np.where(outer == inner, outer, outer + fraction * (inner - outer))
        return both
