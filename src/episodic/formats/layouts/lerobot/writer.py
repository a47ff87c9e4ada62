"""Writing a LeRobot v3.0 folder, a few megabytes at a time."""

from __future__ import annotations

import contextlib
import itertools
import json
import pathlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np

from episodic.formats import atomic
from episodic.formats.containers import arrow
from episodic.formats.containers.mp4.writer import Mp4Writer
from episodic.formats.layouts.lerobot import cameras
from episodic.formats.layouts.lerobot.cameras import Clip
from episodic.formats.layouts.lerobot.catalog import TASKS
from episodic.formats.layouts.lerobot.info import INFO
from episodic.formats.layouts.lerobot.plan import Output, Plan
from episodic.formats.layouts.lerobot.stats import feature_stats
from episodic.formats.options import Progress
from episodic.primitives.arrays import Index, row_bytes
from episodic.sources.columns import verify
from episodic.sources.episodes import Episodes

DATA_FILE_MB, VIDEO_FILE_MB = 100, 200  # after which the next episode starts a new file
_FILES_IN_A_CHUNK = 1000
_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_DATA_PATH, _VIDEO_PATH = f"data/{_FILE}.parquet", f"videos/{{video_key}}/{_FILE}.mp4"
_EPISODES = "meta/episodes/chunk-000/file-000.parquet"
_ROW_GROUP = 1 << 24  # decoded bytes

# lerobot looks tasks up in the index of a pandas table, and without this gets only their numbers.
_TASKS_FOR_PANDAS = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {
            "name": name,
            "field_name": name,
            "pandas_type": kind,
            "numpy_type": dtype,
            "metadata": None,
        }
        for name, kind, dtype in [("task_index", "int64", "int64"), ("task", "unicode", "object")]
    ],
}

Advance = Callable[[int], None]  # told the decoded bytes that were just written
Places = dict[str, Any]  # columns of the table of episodes


def write(path: pathlib.Path, data: Episodes, plan: Plan, progress: Progress) -> None:
    total = sum(output.column.nbytes for output in plan.outputs.values())
    for output in plan.outputs.values():
        verify(output.column)

    def advance(done: int) -> None:
        progress(done, total)

    with atomic.replacing(path) as root:
        episodes = _episode_table(data, plan)
        episodes |= _write_rows(root, plan, data.offsets, advance)
        features = {key: _feature(data, key, output) for key, output in plan.outputs.items()}
        for key, output in plan.outputs.items():
            if output.dtype == "video":
                clips = _clips(output, data.offsets, plan.fps, root / "episode.mp4", advance)
                first = next(clips)
                features[key]["info"] |= first.details() | {
                    "video.fps": plan.fps,
                    "has_audio": False,
                }
                episodes |= _write_videos(root, key, itertools.chain([first], clips), plan.fps)
        _write_table(root / _EPISODES, arrow.pyarrow().table(episodes))
        tasks = {"task_index": np.arange(len(plan.tasks)), "task": plan.tasks}
        for_pandas = {"pandas": json.dumps(_TASKS_FOR_PANDAS)}
        _write_table(root / TASKS, arrow.pyarrow().table(tasks, metadata=for_pandas))
        stats = {k: feature_stats(k, o) for k, o in plan.outputs.items() if o.dtype != "string"}
        _write_json(root / "meta/stats.json", stats)
        _write_json(root / INFO, _info(data, plan, features))
        for folder in [root, *filter(pathlib.Path.is_dir, root.rglob("*"))]:
            atomic.sync_folder(folder)


def _episode_table(data: Episodes, plan: Plan) -> Places:
    task_indices = np.split(plan.outputs["task_index"].column, data.offsets[1:-1])
    return {
        "episode_index": np.arange(len(data)),
        "tasks": [[plan.tasks[i] for i in dict.fromkeys(each.tolist())] for each in task_indices],
        "length": data.lengths,
        "dataset_from_index": data.offsets[:-1],
        "dataset_to_index": data.offsets[1:],
        **_file_columns("meta/episodes", [0] * len(data)),
    }


def _file_columns(prefix: str, numbers: list[int]) -> Places:
    chunks, files = np.divmod(numbers, _FILES_IN_A_CHUNK)
    return {f"{prefix}/chunk_index": chunks, f"{prefix}/file_index": files}


def _file_name(template: str, number: int, camera: str | None = None) -> str:
    chunk, file = divmod(number, _FILES_IN_A_CHUNK)
    return template.format(chunk_index=chunk, file_index=file, video_key=camera)


def _write_rows(root: pathlib.Path, plan: Plan, offsets: Index, advance: Advance) -> Places:
    """Each episode starts a row group, so that it can be read by itself."""
    outputs = {key: output for key, output in plan.outputs.items() if output.dtype != "video"}
    step_bytes = sum(row_bytes(output.column) for output in outputs.values())
    group_rows, bounds = max(1, _ROW_GROUP // step_bytes), offsets.tolist()
    schema = _rows_table(outputs, slice(0, 1)).schema
    numbers: list[int] = []
    while len(numbers) < len(bounds) - 1:
        number = numbers[-1] + 1 if numbers else 0
        with (
            _new_file(root / _file_name(_DATA_PATH, number)) as file,
            arrow.pyarrow().parquet.ParquetWriter(file, schema) as writer,
        ):
            for first, stop in itertools.pairwise(bounds[len(numbers) :]):
                for at in range(first, stop, group_rows):
                    rows = slice(at, min(at + group_rows, stop))
                    writer.write_table(_rows_table(outputs, rows))
                    advance((rows.stop - at) * step_bytes)
                numbers.append(number)
                if file.tell() >= DATA_FILE_MB * 2**20:
                    break
    return _file_columns("data", numbers)


def _rows_table(outputs: dict[str, Output], rows: slice) -> arrow.Table:
    library, columns = arrow.pyarrow(), {}
    for key, output in outputs.items():
        if output.dtype == "image":
            files = library.array(cameras.images(output.column, rows), library.binary())
            no_paths = library.nulls(len(files), library.string())
            columns[key] = library.StructArray.from_arrays([files, no_paths], ["bytes", "path"])
        else:
            values = output.column[rows]
            columns[key] = arrow.from_array(values[:, 0] if values.shape[1:] == (1,) else values)
    return library.table(columns)


def _clips(
    output: Output, offsets: Index, fps: float, scratch: pathlib.Path, advance: Advance
) -> Iterator[Clip]:
    clips: Iterator[Clip] = filter(None, cameras.stored_clips(output.column, offsets))
    if output.encoder is not None:
        clips = cameras.encoded_clips(output.column, offsets, output.encoder, fps, scratch)
    for clip in clips:
        yield clip
        advance(len(clip.keys) * row_bytes(output.column))


def _write_videos(root: pathlib.Path, camera: str, clips: Iterator[Clip], fps: float) -> Places:
    """Each file holds episodes end to end, for as long as one decoder can read them all."""
    numbers: list[int] = []
    frames: list[tuple[int, int]] = []
    clip = next(clips, None)
    while clip is not None:
        number = numbers[-1] + 1 if numbers else 0
        with _new_file(root / _file_name(_VIDEO_PATH, number, camera)) as file:
            writer = Mp4Writer(file, clip.setup, fps)
            while clip and clip.setup == writer.setup and file.tell() < VIDEO_FILE_MB * 2**20:
                numbers.append(number)
                frames.append((writer.num_frames, writer.num_frames + len(clip.keys)))
                clip.add_to(writer)
                clip = next(clips, None)
            writer.finish()
    starts, stops = np.array(frames).T / fps
    times = {f"videos/{camera}/from_timestamp": starts, f"videos/{camera}/to_timestamp": stops}
    return _file_columns(f"videos/{camera}", numbers) | times


def _feature(data: Episodes, key: str, output: Output) -> dict[str, Any]:
    """The names of the components, and the marks of depth, carry over from LeRobot's data."""
    features = data.metadata.get("features")
    before = features.get(key) if isinstance(features, dict) else None
    before = before if isinstance(before, dict) else {}
    if not output.is_camera:
        shape = list(output.column.shape[1:] or (1,))
        names = before.get("names") if before.get("shape") == shape else None
        return {"dtype": output.dtype, "shape": shape, "names": names}
    details = before.get("info") if output.column.dtype != np.uint8 else None
    details = details if isinstance(details, dict) else {}
    if details and before.get("dtype") == "video":  # it was read as metres, however it was recorded
        details = {"is_depth_map": True, "depth_unit": "m"}
    return {
        "dtype": output.dtype,
        "shape": cameras.picture_shape(output.column),
        "names": ["height", "width", "channels"],
        "info": {name: details[name] for name in ("is_depth_map", "depth_unit") if name in details},
    }


def _info(data: Episodes, plan: Plan, features: dict[str, Any]) -> dict[str, Any]:
    has_video = any(output.dtype == "video" for output in plan.outputs.values())
    return {
        "codebase_version": "v3.0",
        "robot_type": data.metadata.get("robot_type"),
        "fps": plan.fps,
        "total_episodes": len(data),
        "total_frames": data.num_steps,
        "total_tasks": len(plan.tasks),
        "splits": {"train": f"0:{len(data)}"},
        "chunks_size": _FILES_IN_A_CHUNK,
        "data_files_size_in_mb": DATA_FILE_MB,
        "video_files_size_in_mb": VIDEO_FILE_MB,
        "data_path": _DATA_PATH,
        "video_path": _VIDEO_PATH if has_video else None,
        "features": features,
    }


@contextlib.contextmanager
def _new_file(path: pathlib.Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic.drafting(path) as draft:
        yield draft.file


def _write_table(path: pathlib.Path, table: arrow.Table) -> None:
    with _new_file(path) as file:
        arrow.pyarrow().parquet.write_table(table, file)


def _write_json(path: pathlib.Path, content: Any) -> None:
    with _new_file(path) as file:
        file.write(json.dumps(content, indent=4).encode())
