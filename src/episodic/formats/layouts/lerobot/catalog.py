"""The lists in `meta/`: the episodes, with the files that they lie in, and the tasks."""

from __future__ import annotations

import glob
from collections.abc import Sequence
from typing import Any

import numpy as np

from episodic.formats.containers import arrow
from episodic.formats.errors import blaming
from episodic.formats.layouts.lerobot.columns import whole_numbers
from episodic.formats.layouts.lerobot.folder import Folder
from episodic.formats.layouts.lerobot.info import INFO, Info
from episodic.formats.number_order import in_number_order
from episodic.primitives.arrays import Array, Index
from episodic.primitives.checks import whole_number

TASKS = "meta/tasks.parquet"
_MOST_STEPS = 1 << 40  # so that no sum of lengths overflows
_VIDEO_COLUMNS = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")


class Catalog:
    """Some of a dataset's episodes, as columns [E] with the names that v3.0 gives them."""

    def __init__(self, info: Info, columns: dict[str, Array]) -> None:
        self._info, self._columns = info, columns
        self.indices: Index = columns["episode_index"]
        self.lengths: Index = columns["length"]

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, places: Array) -> Catalog:
        return Catalog(self._info, {name: column[places] for name, column in self._columns.items()})

    def files(self, camera: str | None = None) -> dict[str, list[int]]:
        """The names of the data's files, or of a camera's, each with the places of its episodes."""
        if self._info.is_v3:
            prefix = "data" if camera is None else f"videos/{camera}"
            numbers = {n: self._columns[f"{prefix}/{n}"] for n in ("chunk_index", "file_index")}
        else:
            chunk_size = whole_number("chunks_size", self._info.content.get("chunks_size", 1000))
            numbers = {"episode_chunk": self.indices // chunk_size, "episode_index": self.indices}
        template = self._info.template("data_path" if camera is None else "video_path")
        places: dict[str, list[int]] = {}
        for place, row in enumerate(zip(*(column.tolist() for column in numbers.values()))):
            name = template.format(video_key=camera, **dict(zip(numbers, row)))
            places.setdefault(name, []).append(place)
        return places

    def video_times(self, camera: str) -> tuple[Array, Array]:
        """The seconds [E] at which each episode starts and stops in the camera's file."""
        if not self._info.is_v3:
            return np.zeros(len(self)), np.full(len(self), np.inf)
        prefix = f"videos/{camera}"
        return self._columns[f"{prefix}/from_timestamp"], self._columns[f"{prefix}/to_timestamp"]


def read_catalog(folder: Folder, info: Info, cameras: Sequence[str], max_bytes: float) -> Catalog:
    """All the episodes, in the order of their `episode_index`."""
    where = "meta/episodes" if info.is_v3 else "meta/episodes.jsonl"
    names = ["episode_index", "length"]
    if info.is_v3:
        names += ["data/chunk_index", "data/file_index"]
        names += [f"videos/{camera}/{name}" for camera in cameras for name in _VIDEO_COLUMNS]
        columns = _parquet_columns(folder, names, max_bytes)
    else:
        columns = _json_columns(folder, where, names)
    with blaming(where):
        for name in names:
            is_time = name.endswith("timestamp")
            columns[name] = columns[name].astype(float) if is_time else whole_numbers(columns[name])
        catalog = Catalog(info, columns).take(columns["episode_index"].argsort())
        if (catalog.indices[1:] == catalog.indices[:-1]).any():
            raise ValueError("it lists an episode twice")
        if (catalog.lengths < 0).any() or catalog.lengths.sum(dtype=float) > _MOST_STEPS:
            raise ValueError(f"its lengths must be positive, and at most {_MOST_STEPS:,} in all")
        declared = info.content.get("total_episodes")
        if isinstance(declared, int) and len(catalog) < declared:
            raise ValueError(
                f"it lists {len(catalog):,} episodes of {declared:,}; download it again, or if the "
                f"others were removed, correct total_episodes in {INFO}"
            )
    return catalog


def _parquet_columns(folder: Folder, names: list[str], max_bytes: float) -> dict[str, Array]:
    files = glob.glob("meta/episodes/*/*.parquet", root_dir=folder.path)
    if not files:
        raise ValueError("meta/episodes has no Parquet file; download it, or finish the recording")
    parts: dict[str, list[Array]] = {name: [] for name in names}
    for file in sorted((file.replace("\\", "/") for file in files), key=in_number_order):
        path = folder.file(file)
        with blaming(file):
            table = arrow.read_table(path, max_bytes / len(files), names)
            for name in names:
                parts[name].append(_column(table, name))
    return {name: np.concatenate(arrays) for name, arrays in parts.items()}


def _column(table: arrow.Table, name: str) -> Array:
    if name not in table.column_names:
        raise ValueError(f"it has no column {name}")
    with blaming(name):
        return arrow.to_numbers(table[name]).reshape(len(table))


def _json_columns(folder: Folder, file: str, names: Sequence[str]) -> dict[str, Array]:
    lines = folder.json_lines(file)
    return {name: np.array(_entries(file, lines, name, (int, float))) for name in names}


def _entries(file: str, lines: list[Any], name: str, kinds: tuple[type, ...]) -> list[Any]:
    entries = [line.get(name) if isinstance(line, dict) else None for line in lines]
    if any(type(entry) not in kinds for entry in entries):
        raise ValueError(f"{file}: each line needs {name}, as {kinds[0].__name__}")
    return entries


def read_tasks(folder: Folder, info: Info, max_bytes: float) -> dict[int, str]:
    """The text of each `task_index`."""
    file = TASKS if info.is_v3 else "meta/tasks.jsonl"
    if info.is_v3:
        path = folder.file(file)
        with blaming(file):
            table = arrow.read_table(path, max_bytes)
            indices = _column(table, "task_index")
            named = [name for name in ("task", "__index_level_0__") if name in table.column_names]
            if not named:
                raise ValueError("it has no column task")
            distinct, numbers = arrow.distinct_values(table[named[0]])
            texts = np.array([str(text) for text in distinct.to_pylist()], object)[numbers].tolist()
    else:
        lines = folder.json_lines(file)
        indices = np.array(_entries(file, lines, "task_index", (int, float)))
        texts = _entries(file, lines, "task", (str,))
    with blaming(file):
        pairs = sorted(set(zip(whole_numbers(indices).tolist(), texts)))
        if len(dict(pairs)) < len(pairs):
            raise ValueError("it gives two tasks the same task_index")
    return dict(pairs)
