"""The figure that `episodic plot` draws."""

from __future__ import annotations

from typing import Any

import numpy as np

from episodic.cli.summary import scalar_returns
from episodic.formats.errors import printable
from episodic.primitives import nest
from episodic.primitives.extras import needing
from episodic.sources.episodes import Episodes

with needing("plot"):
    from matplotlib.figure import Figure

_MOST_LINES = 12


def figure(data: Episodes, index: int, title: str) -> Figure:
    episode = nest.flatten(data[index])
    drawn = Figure(figsize=(12, 6.5), layout="constrained")
    drawn.suptitle(printable(title), parse_math=False)
    mosaic: Any = [["returns"] * 3 + ["lengths"] * 3, ["obs"] * 2 + ["action"] * 2 + ["reward"] * 2]
    panels = drawn.subplot_mosaic(mosaic)
    for name, values in (("returns", scalar_returns(data)), ("lengths", data.lengths)):
        panels[name].set(xlabel=name[:-1], ylabel="episodes")
        if values is not None:
            panels[name].hist(values[np.isfinite(values)], bins=40)
    for field in ("obs", "action", "reward"):
        leaves = {
            path: leaf
            for path, leaf in nest.under(episode, field).items()
            if leaf.dtype.kind in "biuf" and leaf.size
        }
        _draw_field(panels[field], leaves, f"{field} of episode {index}")
    return drawn


def _draw_field(axes: Any, leaves: dict[nest.Path, Any], title: str) -> None:
    """The first coordinates over time; or, for images, the first frame."""
    series = [
        leaf.reshape(len(leaf), -1)[:, :_MOST_LINES] for leaf in leaves.values() if leaf.ndim <= 2
    ]
    frames = [leaf[0] for leaf in leaves.values() if leaf.ndim in (3, 4)]
    if series:
        axes.plot(
            np.hstack(series)[:, :_MOST_LINES],
            linewidth=0.8,
            marker="." if len(series[0]) < 50 else "",
        )
        axes.set(title=title, xlabel="timestep")
    elif frames:
        frame = np.atleast_3d(frames[0])
        frame = (
            np.moveaxis(frame, 0, -1)
            if frame.shape[0] < frame.shape[-1] and frame.shape[-1] > 4
            else frame
        )
        axes.imshow(frame if frame.shape[-1] == 3 and frame.dtype == np.uint8 else frame[..., 0])
        axes.set(title=f"{title}, first frame")
    else:
        axes.set_axis_off()
