"""What the commands do with the fields that hold images."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

from episodic.primitives import nest
from episodic.primitives.arrays import pieces
from episodic.primitives.nest import Path
from episodic.sources.columns import Column
from episodic.sources.episodes import Episodes
from episodic.sources.field_stats import channel_axis_of
from episodic.storage.frames.column import PIECE, FrameColumn
from episodic.storage.frames.errors import FrameError
from episodic.storage.frames.settings import Frames
from episodic.storage.frames.store import distinct_keys
from episodic.storage.frames.writer import FrameWriter


def image_columns(data: Episodes) -> dict[Path, Column]:
    numeric = {path: c for path, c in data.parts.columns.items() if c.dtype.kind in "iuf"}
    return {path: column for path, column in numeric.items() if channel_axis_of(column)}


def frame_settings(
    data: Episodes, codec: str | None, quality: int | None, stack_axis: int | None
) -> dict[str, Frames | None]:
    """For each field of images that the codec takes. The others get a warning."""
    settings: dict[str, Frames | None] = {}
    refusals = []
    for path, column in image_columns(data).items():
        name, own_axis = nest.name_of(path), getattr(column, "stack_axis", None)
        frames = Frames(codec, own_axis if stack_axis is None else stack_axis, quality)
        try:
            FrameWriter(frames, name, column.shape[1:], column.dtype, 1, 1)
            settings[name] = frames
        except ValueError as error:
            refusals.append(str(error))
    if not settings:
        raise ValueError(refusals[0] if refusals else "no field holds images; leave out --frames")
    for refusal in refusals:
        warnings.warn(f"a field stays as it is, since {refusal}", stacklevel=1)
    return settings


def frame_errors(data: Episodes) -> Iterator[FrameError]:
    """The first frame of each field that does not decode. Each distinct frame is decoded once."""
    columns, _, finals, _ = data.parts
    for path, column in columns.items():
        if not isinstance(column, FrameColumn):
            continue
        group = [column, finals[path]] if finals and path in finals else [column]
        frames: Column = FrameColumn(distinct_keys(each.keys for each in group), column.store)
        frames.place_of = column.place_of
        try:
            for rows in pieces(frames, PIECE):
                frames[rows]
        except FrameError as error:
            yield error
