"""A LeRobot folder as `Episodes`. Row t has an observation, its action and the reward after it."""

from __future__ import annotations

from typing import Any

import numpy as np

from episodic.formats.errors import blaming
from episodic.formats.evidence import Evidence
from episodic.formats.layouts.lerobot.catalog import Catalog, read_catalog, read_tasks
from episodic.formats.layouts.lerobot.columns import NUMBER_DTYPES
from episodic.formats.layouts.lerobot.folder import Folder
from episodic.formats.layouts.lerobot.info import DONE, TRUNCATED, Feature, Info, field_paths
from episodic.formats.layouts.lerobot.rows import RowReader
from episodic.formats.layouts.lerobot.videos import video_column
from episodic.formats.options import LoadOptions
from episodic.formats.reading import fields
from episodic.formats.reading.leaving_out import warn_left_out
from episodic.formats.reading.new_columns import text_column
from episodic.primitives import nest
from episodic.primitives.arrays import INT, Index, offsets_of
from episodic.primitives.checks import as_flags
from episodic.primitives.nest import Path
from episodic.sources.episodes import Episodes

_TASK: Path = ("task",)
_TASK_INDEX = Feature("task_index", "int64", (1,), {})
_READABLE = (*NUMBER_DTYPES, "string", "image", "video")


def read(evidence: Evidence, options: LoadOptions, split: Any = None) -> Episodes:
    folder = Folder(evidence.path)
    info = Info(folder)
    paths = field_paths(info.features)
    # `next.done` is set at an end of either kind, so it is a flag only beside `next.truncated`.
    flags = [DONE, TRUNCATED] if DONE in paths and TRUNCATED in paths else []
    wanted = set(options.wanted([*(p for key, p in paths.items() if key not in flags), _TASK]))
    features = [f for key, f in info.features.items() if paths[key] in wanted or key in flags]
    features = _readable(features, paths, options)
    cameras = [feature for feature in features if feature.dtype == "video"]
    in_rows = {feature.key: feature for feature in features if feature.dtype != "video"}
    if _TASK in wanted:
        in_rows[_TASK_INDEX.key] = _TASK_INDEX

    cameras = _recorded(folder, info, cameras, paths, options)
    catalog = read_catalog(folder, info, [camera.key for camera in cameras], options.max_bytes)
    episodes = _chosen(catalog, info, split, options)
    offsets = offsets_of(episodes.lengths)
    found = RowReader(folder, episodes, info.is_v3, options).read(list(in_rows.values()))
    found |= {c.key: video_column(folder, c, episodes, info.fps, options) for c in cameras}

    columns = {path: found[key] for key, path in paths.items() if key in found and path in wanted}
    metadata = _metadata(info)
    if _TASK in wanted or (_TASK_INDEX.key,) in wanted:
        tasks = read_tasks(folder, info, options.max_bytes)
        metadata["tasks"] = {str(index): text for index, text in tasks.items()}
    if _TASK in wanted:
        columns[_TASK] = _task_column(tasks, found[_TASK_INDEX.key], options)
    columns["terminated",] = _terminated(found, flags, int(offsets[-1]))
    if DONE in paths and not flags:
        options.note(
            "ends_of_unknown_kind",
            f"{DONE} does not say how episodes ended, so they are all read as truncated",
            f'If they terminated, use data.with_fields(terminated=data["{DONE}"], truncated=None).',
        )
    return fields.as_episodes(columns, offsets, metadata=metadata)


def _is_named(path: Path, options: LoadOptions) -> bool:
    return nest.name_of(path) in (options.fields or ())


def _readable(
    features: list[Feature], paths: dict[str, Path], options: LoadOptions
) -> list[Feature]:
    """Without those that are no arrays, such as the lists of `language_events`."""
    for feature in features:
        if feature.dtype not in _READABLE:
            what = f"{feature.key} is of the kind {feature.dtype!r}, which is no array"
            if _is_named(paths[feature.key], options):
                raise ValueError(f"{what}; leave it out of fields=")
            what += ", so it is left out"
            warn_left_out("unreadable_feature", what, "Read it with pyarrow.", options)
    return [feature for feature in features if feature.dtype in _READABLE]


def _recorded(
    folder: Folder, info: Info, cameras: list[Feature], paths: dict[str, Path], options: LoadOptions
) -> list[Feature]:
    """Without the cameras that were declared but never recorded. If none has a file, the videos
    were not downloaded, and the first one that is missing will be an error."""
    template = info.template("video_path") if cameras else ""
    absent = [camera for camera in cameras if not folder.has_any(template, camera.key)]
    if len(absent) == len(cameras):
        return cameras
    absent = [camera for camera in absent if not _is_named(paths[camera.key], options)]
    for camera in absent:
        what = f"the camera {camera.key} is declared but has no videos, so it is left out"
        warn_left_out("absent_camera", what, "Download them, if there are any.", options)
    return [camera for camera in cameras if camera not in absent]


def _chosen(catalog: Catalog, info: Info, split: Any, options: LoadOptions) -> Catalog:
    """`episodes` counts within the split."""
    if not catalog.lengths.all():
        what = f"{np.count_nonzero(catalog.lengths == 0):,} episodes have no rows, and are left out"
        options.note("empty_episodes", what, "The field episode_index numbers the others.")
        catalog = catalog.take(catalog.lengths > 0)
    if split is not None:
        first, stop = info.split_range(split)
        catalog = catalog.take((catalog.indices >= first) & (catalog.indices < stop))
    if not len(catalog):
        raise ValueError(f"{'it' if split is None else f'its split {split}'} has no episodes")
    return catalog.take(options.indices_to_read(len(catalog)))


def _task_column(tasks: dict[int, str], task_indices: Index, options: LoadOptions) -> Any:
    known = np.array(list(tasks), INT)
    numbers = known.searchsorted(task_indices)
    unknown = numbers == known.searchsorted(task_indices, "right")
    if unknown.any():
        raise ValueError(
            f"a row has task_index {task_indices[unknown][0]}, which the tasks in meta/ lack; "
            "download them again, or leave task out with fields="
        )
    return text_column("task", list(tasks.values()), numbers, options)


def _terminated(found: dict[str, Any], flags: list[str], count: int) -> Any:
    if not flags:
        return np.zeros(count, bool)
    with blaming(" and ".join(flags)):
        done, truncated = (as_flags(key, found[key], (count,)) for key in flags)
    return done & ~truncated


def _metadata(info: Info) -> dict[str, Any]:
    names = ("fps", "robot_type", "features")
    return {name: info.content[name] for name in names if info.content.get(name) is not None}
