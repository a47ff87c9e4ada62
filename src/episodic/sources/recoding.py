"""Making new columns from a dataset's old ones, a few megabytes at a time."""

from __future__ import annotations

import os
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import Index, read_only, row_bytes
from episodic.primitives.nest import Nest, Path
from episodic.sources import assemble
from episodic.sources.columns import ALWAYS_ARRAYS, Column, Group, on_one_store, verify
from episodic.storage.frames.adopting import Progress
from episodic.storage.frames.column import PIECE, FrameColumn
from episodic.storage.frames.settings import Frames
from episodic.storage.frames.writer import FrameWriter


def with_frames(
    groups: dict[Path, Group],
    offsets: Index,
    frames: Mapping[str, Frames | None],
    progress: Progress | None,
    folder: str | os.PathLike[str] | None,
) -> dict[Path, Group]:
    """The groups, with those that `frames` names stored as it says."""
    if not isinstance(frames, Mapping):
        raise ValueError(f'frames must be such as {{"obs": ep.Frames("zstd")}}, not {frames!r}')
    # A longer name is more exact, so "obs/state" overrides "obs".
    names = sorted(frames, key=len)
    settings = {path: frames[name] for name in names for path in nest.matching(groups, name)}
    scratch = None if folder is None else pathlib.Path(folder)
    if scratch is not None:
        scratch.mkdir(parents=True, exist_ok=True)
    writers = {
        path: _writer(path, groups[path], each, scratch)
        for path, each in settings.items()
        if each is not None
    }
    total = sum(len(column) for path in settings for column in groups[path])
    results = dict(groups)
    for path in settings:
        rows = sum(map(len, groups[path]))
        report = _scaled(progress, rows, total)
        if path in writers:
            results[path] = _encoded(writers.pop(path), groups[path], offsets, report)
        else:
            results[path] = [_decoded(column) for column in groups[path]]
            report(1, 1)
    return results


def _writer(path: Path, group: Group, frames: Frames, folder: pathlib.Path | None) -> FrameWriter:
    name, column = nest.name_of(path), group[0]
    if path[0] in ALWAYS_ARRAYS:
        raise ValueError(f"{name} cannot be stored as frames; leave it out")
    return FrameWriter(frames, name, column.shape[1:], column.dtype, 1, len(column), folder)


def _scaled(progress: Progress | None, rows: int, total: int) -> Progress:
    """Turns the progress through one field's frames into progress through all fields' rows."""
    frames_done = 0

    def report(frames: int, all_frames: int) -> None:
        nonlocal frames_done
        before = rows * frames_done // all_frames
        frames_done += frames
        if progress is not None:
            progress(rows * frames_done // all_frames - before, total)

    return report


def _encoded(writer: FrameWriter, group: Group, offsets: Index, progress: Progress) -> Group:
    column, *finals = on_one_store(group)
    if not finals:
        return writer.columns(writer.adopt_all([column], progress))
    # A final observation goes after its episode's last step, with which its stack shares frames.
    in_order = column.with_keys(np.insert(column.keys, offsets[1:], finals[0].keys, 0))
    (keys,) = writer.adopt_all([in_order], progress)
    final_rows = offsets[1:] + np.arange(len(offsets) - 1)
    return writer.columns([np.delete(keys, final_rows, 0), keys[final_rows]])


def _decoded(column: Column) -> Column:
    verify(column)
    return np.asarray(on_one_store([column])[0])


def mapped_obs(function: Callable[[Nest], Nest], obs: dict[Path, Column]) -> dict[Path, Column]:
    """`function` of the observations, which it is given as arrays. Columns of frames are decoded
    piece by piece, and one that it hands back as it is stays as it was."""
    count = assemble.common_length(obs)
    for column in obs.values():
        verify(column)
    if not any(isinstance(column, FrameColumn) for column in obs.values()):
        return assemble.as_columns(function(nest.unflatten(obs)["obs"]), ("obs",))
    step = max(1, PIECE // max(1, sum(map(row_bytes, obs.values()))))
    results: dict[Path, Column] = {}
    first_layout: dict[Path, Any] = {}
    for start in range(0, max(count, 1), step):
        rows = slice(start, min(start + step, count))
        given = {path: read_only(column[rows]) for path, column in obs.items()}
        made = assemble.as_columns(function(nest.unflatten(given)["obs"]), ("obs",))
        sources = {id(piece): path for path, piece in given.items()}
        layout = {p: (sources.get(id(c)), c.dtype, c.shape[1:]) for p, c in made.items()}
        if start == 0:
            first_layout = layout
            results = {
                path: np.empty((count, *shape), dtype) if source is None else obs[source]
                for path, (source, dtype, shape) in layout.items()
            }
        if layout != first_layout or assemble.common_length(made) != rows.stop - start:
            raise ValueError("map_obs needs a function that treats each row by itself, and alike")
        for path, (source, _, _) in layout.items():
            if source is None:
                results[path][rows] = made[path]
    return results
