"""Which feature each field becomes, and what a LeRobot dataset cannot hold."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from episodic.formats.layouts.lerobot import cameras
from episodic.formats.layouts.lerobot.columns import NUMBER_DTYPES
from episodic.formats.layouts.lerobot.info import DONE, INDEX_KEYS, REWARD, TRUNCATED
from episodic.primitives import nest
from episodic.primitives.arrays import INT, Array, Index, pieces, ranges
from episodic.primitives.checks import real_number
from episodic.primitives.nest import Path
from episodic.sources.columns import Column
from episodic.sources.episodes import Episodes

_METADATA = ("fps", "robot_type", "features", "tasks")  # what the reader gives
_MOST_AXES = 5
_SLOWEST, _FASTEST = 0.001, 100_000  # steps in a second
_TIME_TOLERANCE = 1e-4  # seconds, within which lerobot looks for a frame
_LANGUAGE_KEYS = ("language_persistent", "language_events")  # lerobot gives these a fixed type


@dataclass
class Output:
    """A feature to write. `dtype` is LeRobot's, such as "float32", "string" or "video"."""

    column: Column
    dtype: str
    encoder: str | None = None  # for a video that is encoded now, and not copied

    @property
    def is_camera(self) -> bool:
        return self.dtype in ("image", "video")


class Plan:
    """`outputs` by LeRobot's keys, the `tasks` in the order of their indices, and the `losses`."""

    def __init__(self, data: Episodes, fps: float | None, video: str | None) -> None:
        """Pictures stay exact, unless `video` names a codec to compress them with."""
        self.fps = _checked_fps(data.metadata.get("fps") if fps is None else fps)
        if video not in (None, *cameras.ENCODERS):
            raise ValueError(f"video must be None or one of {(*cameras.ENCODERS,)}, not {video!r}")
        if not len(data):
            raise ValueError("LeRobot cannot hold a dataset with no episodes")
        self.outputs: dict[str, Output] = {}
        self.losses: list[str] = []
        columns = data.parts.columns
        terminated, truncated = columns.pop(("terminated",)), columns.pop(("truncated",))
        labels = nest.flatten(data.per_episode)
        self.tasks, task_index = _numbered_tasks(data, columns, labels)
        frame_index = ranges(np.zeros(len(data), INT), data.lengths)
        timestamp = frame_index / self.fps
        _remove_renumbered(columns, timestamp)

        for path, column in columns.items():
            self._add_field(path, column, data.offsets, video)
        if terminated.any():
            self._add(DONE, Output(terminated | truncated, "bool"))
            self._add(TRUNCATED, Output(truncated, "bool"))
        self._add("timestamp", Output(timestamp.astype(np.float32), "float32"))
        episode_index = np.arange(len(data)).repeat(data.lengths)
        indices = (frame_index, episode_index, np.arange(data.num_steps), task_index)
        for key, values in zip(INDEX_KEYS, indices):
            self._add(key, Output(values, "int64"))

        if known := np.count_nonzero(data.final_obs_known):
            self.losses.append(f"the final observations of {known:,} episodes")
        if cut := np.count_nonzero(data.first_timesteps):
            self.losses.append(f"the timesteps of {cut:,} episodes that lack their first steps")
        if labels:
            self.losses.append(f"the per-episode values {nest.names_of(labels)}")
        if others := [name for name in data.metadata if name not in _METADATA]:
            self.losses.append(f"the metadata {', '.join(others)}")

    def _add_field(self, path: Path, column: Column, offsets: Index, video: str | None) -> None:
        shape = column.shape[1:]
        if cameras.can_be_copied(column, offsets):
            output = Output(column, "video")
        elif cameras.is_picture(column):
            encoder = video if cameras.can_be_encoded(column) else None
            output = Output(column, "video" if encoder else "image", encoder)
        elif column.dtype.kind == "U" and not shape:
            output = Output(column, "string")
        elif column.dtype.name in NUMBER_DTYPES and len(shape) <= _MOST_AXES and math.prod(shape):
            output = Output(column, column.dtype.name)
        else:
            self.losses.append(f"the field {nest.name_of(path)}, of {column.dtype}{list(shape)}")
            return
        self._add(_key_of(path, output), output)

    def _add(self, key: str, output: Output) -> None:
        if key in self.outputs or key in _LANGUAGE_KEYS or not key.isprintable() or "\\" in key:
            raise ValueError(
                f"LeRobot has another use for the name {key!r}, or forbids it; rename that field"
            )
        self.outputs[key] = output


def _checked_fps(fps: Any) -> float:
    if fps is None:
        raise ValueError(
            "LeRobot needs the steps in a second; pass fps=, such as fps=30 (--fps 30)"
        )
    rate = real_number("fps", fps, _SLOWEST, _FASTEST)
    return int(rate) if rate.is_integer() else rate


def _key_of(path: Path, output: Output) -> str:
    """LeRobot's policies look for "observation.state", and for keys like "observation.image"."""
    if path == ("obs",):
        return "observation.image" if output.is_camera else "observation.state"
    if path == ("reward",):
        return REWARD
    parts = ("observation", *path[1:]) if path[0] == "obs" else path
    return ".".join(map(str, parts)).replace("/", ".")


def _remove_renumbered(columns: dict[Path, Column], timestamp: Array) -> None:
    """Remove the columns that LeRobot adds to each row, as a dataset that was read from it has.
    lerobot finds frames by `timestamp`, so one that is off that grid is kept by another name."""
    for key in INDEX_KEYS:
        if (key,) in columns and columns[key,].ndim == 1 and columns[key,].dtype.kind in "iu":
            del columns[key,]
    recorded = columns.pop(("timestamp",), None)
    if recorded is None:
        return
    is_time = recorded.ndim == 1 and recorded.dtype.kind == "f"
    if not (is_time and np.allclose(recorded, timestamp, 1e-7, _TIME_TOLERANCE)):
        name = "recorded_timestamp"
        while (name,) in columns:
            name += "_"
        columns[name,] = recorded


def _numbered_tasks(
    data: Episodes, columns: dict[Path, Column], labels: dict[Path, Array]
) -> tuple[list[str], Index]:
    """Take `task` out of the fields or the per-episode values. With none, every task is "".

    A dataset that was read from LeRobot keeps its numbers, which other fields may refer to.
    """
    known: Any = data.metadata.get("tasks")
    is_table = isinstance(known, dict) and list(known) == list(map(str, range(len(known))))
    tasks = [str(text) for text in known.values()] if is_table else []
    numbers = {text: number for number, text in reversed(list(enumerate(tasks)))}

    def number_of(text: str) -> int:
        if text not in numbers:
            numbers[text] = len(tasks)
            tasks.append(text)
        return numbers[text]

    if nest.under(columns, "task"):
        texts, repeats = columns.pop(("task",), None), None
    elif ("task_index",) in columns and tasks and ("task",) not in labels:
        texts, repeats = np.array(tasks).take(columns["task_index",], 0), None
    else:
        texts, repeats = labels.pop(("task",), np.full(len(data), "")), data.lengths
    if texts is None or texts.dtype.kind != "U" or texts.ndim != 1:
        raise ValueError("LeRobot needs task as one text for each step or episode; rename yours")
    indices = np.empty(len(texts), INT)
    for rows in pieces(texts):
        piece = texts[rows]
        starts = np.flatnonzero(np.append(True, piece[1:] != piece[:-1]))
        of_runs = [number_of(text) for text in piece[starts].tolist()]
        indices[rows] = np.repeat(of_runs, np.diff(starts, append=len(piece)))
    return tasks, indices if repeats is None else indices.repeat(repeats)
