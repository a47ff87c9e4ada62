"""`meta/stats.json`, by which LeRobot's policies normalize."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from episodic.formats.layouts.lerobot import cameras
from episodic.formats.layouts.lerobot.plan import Output
from episodic.primitives.arrays import Array, Index
from episodic.sources.columns import Column
from episodic.sources.field_stats import field_stats

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_MOST_VALUES = 1 << 22  # of a sample
_FEWEST_ROWS = 16
_MOST_PICTURES, _PICTURE_SIDE = 200, 64  # larger pictures are thinned to about this


def feature_stats(key: str, output: Output) -> dict[str, Any]:
    """Each has the shape of a row. For a camera it is [C, 1, 1], and colours are from 0 to 1."""
    column = output.column
    if output.is_camera:
        rows = _sample(len(column), _MOST_PICTURES)
        scale = 255 if column.dtype == np.uint8 else 1
        pixels = np.concatenate([_pixels(column, row) for row in rows.tolist()]) / scale
        stats, count = _stats_of(pixels[:, :, None, None]), len(rows)
    else:
        shape = column.shape[1:] or (1,)
        rows = _sample(len(column), max(_FEWEST_ROWS, _MOST_VALUES // math.prod(shape)))
        stats, count = _stats_of(column[rows].reshape(len(rows), *shape)), len(column)
        exact = field_stats(key, column) if len(rows) < len(column) else {}
        stats |= {name: v.reshape(shape) for name, v in exact.items() if v.size == math.prod(shape)}
    return {name: values.tolist() for name, values in stats.items()} | {"count": [count]}


def _sample(count: int, most: int) -> Index:
    return np.sort(np.random.default_rng(0).choice(count, min(count, most), replace=False))


def _pixels(column: Column, row: int) -> Array:
    """[K, C]"""
    picture: Array = cameras.pictures(column, [row])[0]
    step = max(1, min(picture.shape[:2]) // _PICTURE_SIDE)
    return picture[::step, ::step].reshape(-1, picture.shape[2])


def _stats_of(rows: Array) -> dict[str, Array]:
    rows = rows.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        stats = {"min": rows.min(0), "max": rows.max(0), "mean": rows.mean(0), "std": rows.std(0)}
        return stats | dict(zip(_QUANTILES, np.quantile(rows, list(_QUANTILES.values()), 0)))
