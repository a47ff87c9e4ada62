"""The figure that `episodic plot` draws."""

from __future__ import annotations

from typing import Any

import numpy as np

from episodic.cli.summary import scalar_returns
from episodic.formats.errors import printable
from episodic.primitives import nest
from episodic.primitives.arrays import Array
from episodic.primitives.extras import needing
from episodic.sources.episodes import Episodes

with needing("plot"):
    from matplotlib.figure import Figure

_MOST_LINES = 12
_BINS = 41  # odd, so that a lone value lies in the middle of one
_ROUNDING = 1e-9  # values that differ by less than this share of their size are drawn as one
_LARGEST_DRAWN = 1e150  # Matplotlib's arithmetic overflows near the limits of a float


def figure(data: Episodes, index: int, title: str) -> Figure:
    if not -len(data) <= index < len(data):
        raise ValueError(f"there is no episode {index} among {len(data):,}")
    first, stop = data.offsets[index % len(data) :][:2].tolist()
    drawn = Figure(figsize=(12, 6.5), layout="constrained")
    drawn.suptitle(printable(title), parse_math=False)
    mosaic: Any = [["returns"] * 3 + ["lengths"] * 3, ["obs"] * 2 + ["action"] * 2 + ["reward"] * 2]
    panels = drawn.subplot_mosaic(mosaic)
    for name, values in (("returns", scalar_returns(data)), ("lengths", data.lengths)):
        panels[name].set(xlabel=name[:-1], ylabel="episodes")
        if values is not None:
            _draw_histogram(panels[name], values)
    for field in ("obs", "action", "reward"):
        columns = nest.under(data.parts.columns, field).values()
        numeric = [c for c in columns if c.dtype.kind in "biuf" and all(c.shape)]
        _draw_field(panels[field], numeric, slice(first, stop), f"{field} of episode {index}")
    return drawn


def _draw_histogram(axes: Any, values: Array) -> None:
    values = values[np.isfinite(values)].clip(-_LARGEST_DRAWN, _LARGEST_DRAWN)
    low, high = (values.min(), values.max()) if len(values) else (0, 0)
    size = max(abs(low), abs(high))
    if high - low <= max(size * _ROUNDING, 1 / _LARGEST_DRAWN):  # too narrow to divide into bins
        margin = max(0.5, size / 100)
        low, high = low - margin, high + margin
    axes.hist(values, bins=_BINS, range=(low, high))


def _draw_field(axes: Any, columns: list[Array], rows: slice, title: str) -> None:
    """The first coordinates over time; or, for images, the first frame, which alone is read."""
    vectors = [column[rows] for column in columns if len(column.shape) <= 2]
    series = [values.reshape(len(values), -1)[:, :_MOST_LINES] for values in vectors]
    images = [column for column in columns if len(column.shape) in (3, 4)]
    if series:
        axes.plot(
            np.hstack(series)[:, :_MOST_LINES],
            linewidth=0.8,
            marker="." if len(series[0]) < 50 else "",
        )
        axes.set(title=title, xlabel="timestep")
    elif images:
        frame = np.atleast_3d(images[0][rows.start])
        frame = (
            np.moveaxis(frame, 0, -1)
            if frame.shape[0] < frame.shape[-1] and frame.shape[-1] > 4
            else frame
        )
        axes.imshow(frame if frame.shape[-1] == 3 and frame.dtype == np.uint8 else frame[..., 0])
        axes.set(title=f"{title}, first frame")
    else:
        axes.set_axis_off()
