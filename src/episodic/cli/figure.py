"""The figure that `episodic plot` draws."""

from __future__ import annotations

from typing import Any

import numpy as np

from episodic.cli.images import image_columns
from episodic.cli.summary import scalar_returns
from episodic.formats.errors import printable
from episodic.primitives import nest
from episodic.primitives.arrays import Array
from episodic.primitives.extras import needing
from episodic.sources.episodes import Episodes
from episodic.sources.field_stats import channel_axis_of

with needing("plot"):
    from matplotlib.figure import Figure

_MOST_LINES = 12
_MOST_STRIPS, _STRIP_LENGTH = 4, 8
_BINS = 41  # odd, so that a lone value lies in the middle of one
_ROUNDING = 1e-9  # values that differ by less than this share of their size are drawn as one
_LARGEST_DRAWN = 1e150  # Matplotlib's arithmetic overflows near the limits of a float


def figure(data: Episodes, index: int, title: str) -> Figure:
    if not -len(data) <= index < len(data):
        raise ValueError(f"there is no episode {index} among {len(data):,}")
    first, stop = data.offsets[index % len(data) :][:2].tolist()
    strips = {nest.name_of(p): c for p, c in list(image_columns(data).items())[:_MOST_STRIPS]}
    drawn = Figure(figsize=(12, 6.5 + 1.9 * len(strips)), layout="constrained")
    drawn.suptitle(printable(title), parse_math=False)
    mosaic: Any = [["returns"] * 3 + ["lengths"] * 3, ["obs"] * 2 + ["action"] * 2 + ["reward"] * 2]
    mosaic += [[f"strip {name}"] * 6 for name in strips]
    panels = drawn.subplot_mosaic(mosaic, height_ratios=[1, 1] + [0.6] * len(strips))
    for name, column in strips.items():
        _draw_strip(panels[f"strip {name}"], column, first, stop, f"{name} of episode {index}")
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


def _draw_strip(axes: Any, column: Array, first: int, stop: int, title: str) -> None:
    """Evenly spaced frames of an episode, which alone are read. Of a stack, the last is shown."""
    timesteps = np.unique(np.linspace(0, stop - first - 1, _STRIP_LENGTH).round().astype(int))
    frames = np.moveaxis(column[first + timesteps][..., None], channel_axis_of(column) or -1, -1)
    if frames.ndim > column.ndim and frames.ndim > 4:
        frames = frames[..., 0, :]
    while frames.ndim > 4:
        frames = frames[:, -1]
    strip = np.hstack(list(frames if frames.shape[-1] == 3 else frames[..., -1]))
    if strip.dtype != np.uint8:
        strip = np.nan_to_num(strip.astype(float), posinf=0, neginf=0)
        strip = (strip - strip.min()) / (np.ptp(strip) or 1)
    axes.imshow(strip, cmap="gray")
    axes.set_xticks((np.arange(len(timesteps)) + 0.5) * frames.shape[2], timesteps)
    axes.set(yticks=[], xlabel="timestep")
    axes.set_title(printable(title), parse_math=False)


def _draw_field(axes: Any, columns: list[Array], rows: slice, title: str) -> None:
    """The first coordinates over time."""
    vectors = [column[rows] for column in columns if len(column.shape) <= 2]
    series = [values.reshape(len(values), -1)[:, :_MOST_LINES] for values in vectors]
    if series:
        axes.plot(
            np.hstack(series)[:, :_MOST_LINES],
            linewidth=0.8,
            marker="." if len(series[0]) < 50 else "",
        )
        axes.set(title=title, xlabel="timestep")
    else:
        axes.set_axis_off()
