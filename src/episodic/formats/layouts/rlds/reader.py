"""From the records of a split to `Episodes`."""

from __future__ import annotations

import itertools
import pathlib
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from episodic.formats.containers import json_files
from episodic.formats.errors import blaming
from episodic.formats.evidence import Evidence
from episodic.formats.layouts.rlds import last_row as last_rows
from episodic.formats.layouts.rlds.columns import suffixes_of
from episodic.formats.layouts.rlds.features import read_features
from episodic.formats.layouts.rlds.shards import Split, first_episodes_of_shards
from episodic.formats.layouts.rlds.table import Named, named_columns, read_columns, row_counter
from episodic.formats.options import LoadOptions
from episodic.formats.reading import fields
from episodic.formats.reading.leaving_out import warn_left_out
from episodic.primitives import nest
from episodic.primitives.arrays import Index, offsets_of
from episodic.primitives.nest import Path
from episodic.sources.episodes import Episodes

_BOUNDARIES = ("is_first", "is_last")  # a record is an episode, so they are no fields
_FILES = ("features.json", "dataset_info.json")
_EMPTY_IN_FINAL_ROW = ("reward", "discount", "terminated", "task")
_ABOUT = ("name", "version", "description", "citation")
_VERSION = re.compile(r"[0-9]+(\.[0-9]+)+")
_UNDESCRIBED = "features.json or dataset_info.json is missing; download both, beside the shards"
_MOST_LISTED = 5  # records in a warning
_MOST_TRIED = 3  # shards, for a first record that can be read


def _folders(evidence: Evidence) -> list[pathlib.Path]:
    """The folder itself, or else those of its versions, such as "1.0.0"."""
    if _is_described(evidence.path):
        return [evidence.path]
    return list(filter(_is_described, _versions(evidence)))


def _versions(evidence: Evidence) -> list[pathlib.Path]:
    return [evidence.path / name for name in evidence.names if _VERSION.fullmatch(name)]


def _is_described(folder: pathlib.Path) -> bool:
    return all((folder / name).is_file() for name in _FILES)


def resembles(evidence: Evidence) -> bool:
    folders = [evidence, *map(evidence.at, _versions(evidence))]
    has_shards = any(".tfrecord" in name for folder in folders for name in folder.names)
    return has_shards or bool(_folders(evidence))


def doubt(evidence: Evidence) -> str | None:
    return None if _folders(evidence) else f"If it is RLDS, {_UNDESCRIBED}."


def read(
    evidence: Evidence, options: LoadOptions, split: Any = None, last_row: str | None = None
) -> Episodes:
    if last_row not in (None, *last_rows.CHOICES):
        raise ValueError(f'last_row must be "step" or "final_obs", not {last_row!r}')
    folder = _only_folder(evidence)
    with blaming("features.json"):
        steps, labels = named_columns(read_features(folder / "features.json"))
    with blaming("dataset_info.json"):
        info = dict(json_files.read(folder / "dataset_info.json"))
    shards = Split(folder, info, split)
    if split is None and len(shards.names) > 1:
        options.note(
            "other_splits",
            f"only {shards.name} is read, of the splits {', '.join(shards.names)}",
            "split= chooses another.",
        )

    episodes, order = np.unique(options.chosen_indices(shards.num_episodes), return_inverse=True)
    if len(episodes) == 0:  # one is read to show the fields
        episodes = np.zeros(1, np.int64)
    wanted_steps, wanted_labels = _wanted(steps, labels, options)
    helpers = _helpers(steps, last_rows.TELLING_FIELDS if last_row is None else ())
    first_says = None if last_row else _what_first_record_says(folder, info, helpers, options)
    columns, per_episode, rows = read_columns(
        shards, episodes, wanted_steps | helpers, wanted_labels, options
    )
    last_row = last_row or last_rows.told_from(columns, rows, first_says)
    columns = {path: columns[path] for path in wanted_steps}

    finals: dict[Path, Any] = {}
    if last_row == "final_obs":
        columns, finals = last_rows.without_final_rows(columns, rows)
    lengths = rows - 1 if last_row == "final_obs" else rows
    kept = lengths > 0
    if not kept.all():
        _warn_of_records_without_steps(episodes[~kept], options)
    if not np.array_equal(order, np.arange(len(episodes))):
        places_among_kept = kept.cumsum() - 1
        options.arrangement = places_among_kept[order[kept[order]]]
    others = {
        path: column
        for path, column in finals.items()
        if path[0] not in _EMPTY_IN_FINAL_ROW and isinstance(column, np.ndarray)
    }
    about = {key: info[key] for key in _ABOUT if key in info}
    columns.setdefault(("terminated",), np.zeros(lengths[kept].sum(), bool))
    return fields.as_episodes(
        columns,
        offsets_of(lengths[kept]),
        nest.under(finals, "obs"),
        metadata=about | {"split": shards.name, "last_row": last_row},
        per_episode=fields.final_rows(others)
        | nest.unflatten({path: column[kept] for path, column in per_episode.items()}),
    )


def _only_folder(evidence: Evidence) -> pathlib.Path:
    folders = _folders(evidence)
    if not folders:
        raise ValueError(_UNDESCRIBED)
    if len(folders) > 1:
        raise ValueError(
            f"it holds several versions; pass the folder of one, such as {folders[-1]}"
        )
    return folders[0]


def _what_first_record_says(
    folder: pathlib.Path, info: dict[str, Any], helpers: Named, options: LoadOptions
) -> str | None:
    """The `last_row` that the dataset's first record allows, of those that are there to be read.

    Every load is compared with this one record, so no two parts of a dataset are read in different
    ways. If it allows neither, a large dataset asks for `last_row` at once.
    """
    for shards, episode in itertools.islice(first_episodes_of_shards(folder, info), _MOST_TRIED):
        unreported = LoadOptions(max_bytes=options.max_bytes)
        try:
            columns, _, rows = read_columns(shards, np.array([episode]), helpers, {}, unreported)
        except ValueError:  # a damaged record matters only if it was chosen
            continue
        if rows[0]:
            return last_rows.allowed_by(columns, rows)
    return None


def _warn_of_records_without_steps(records: Index, options: LoadOptions) -> None:
    listed = ", ".join(map(str, records[:_MOST_LISTED])) + ", ..." * (len(records) > _MOST_LISTED)
    warn_left_out(
        "episodes_without_steps",
        f"the records numbered {listed} ({len(records):,} in all) hold at most one observation and "
        "no step, so they are left out",
        "episodes= counts records, so its numbers differ from the places of later episodes. If "
        'that row is a step, pass last_row="step".',
        options,
    )


def _wanted(steps: Named, labels: Named, options: LoadOptions) -> tuple[Named, Named]:
    """What `fields` names. An episode's own values come too, unless they are pictures or odd."""
    step_paths = [path for path in steps if path[0] not in _BOUNDARIES]
    named = set(options.wanted([*step_paths, *labels]))
    return {path: steps[path] for path in step_paths if path in named}, {
        path: (feature, suffix)
        for path, (feature, suffix) in labels.items()
        if path in named or (feature.encoding in ("none", "text") and not any(suffixes_of(feature)))
    }


def _helpers(steps: Named, names: Collection[str]) -> Named:
    """What is read whatever `fields` says: the counter, and the numbers under these names."""
    counter = row_counter(steps)
    return {
        path: (feature, suffix)
        for path, (feature, suffix) in steps.items()
        if path == counter
        or (path[0] in names and not suffix and feature.encoding in ("none", "bytes", "zlib"))
    }
