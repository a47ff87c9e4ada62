"""From the records of a split to `Episodes`."""

from __future__ import annotations

import contextlib
import dataclasses
import pathlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from episodic.formats.containers import json_files
from episodic.formats.errors import blaming
from episodic.formats.evidence import Evidence
from episodic.formats.layouts.rlds import last_row as last_rows
from episodic.formats.layouts.rlds.columns import ColumnBuilder, suffixes_of
from episodic.formats.layouts.rlds.features import Feature, read_features
from episodic.formats.layouts.rlds.shards import Record, Split
from episodic.formats.options import LoadOptions
from episodic.formats.reading import fields
from episodic.formats.stored import Stored
from episodic.primitives import nest
from episodic.primitives.arrays import Index, offsets_of
from episodic.primitives.nest import Path
from episodic.sources.episodes import Episodes

NAMES: dict[str | int, str] = {"observation": "obs", "is_terminal": "terminated"}
_INSTRUCTIONS = [  # the first of these that a dataset has is its `task`
    (*parent, name)
    for parent in (("steps",), ("steps", "observation"))
    for name in ("language_instruction", "natural_language_instruction")
]
_BOUNDARIES = ("is_first", "is_last")  # a record is an episode, so they are no fields
_FILES = ("features.json", "dataset_info.json")
_EMPTY_IN_FINAL_ROW = ("reward", "discount", "terminated", "task")
_ABOUT = ("name", "version", "description", "citation")
_BATCH_BYTES = 1 << 20

Named = dict[Path, tuple[Feature, str]]  # by our path: a feature, and the suffix of its column


def _folders(evidence: Evidence) -> list[pathlib.Path]:
    """The folder itself, or else those of its versions, such as "1.0.0"."""
    versions = [name for name in evidence.names if name.replace(".", "").isdigit() and "." in name]
    if all(map(evidence.has_file, _FILES)):
        return [evidence.path]
    return [
        evidence.path / v for v in versions if all(evidence.has_file(f"{v}/{f}") for f in _FILES)
    ]


def resembles(evidence: Evidence) -> bool:
    return bool(_folders(evidence))


def read(
    evidence: Evidence, options: LoadOptions, split: Any = None, last_row: str | None = None
) -> Episodes:
    if last_row not in (None, *last_rows.CHOICES):
        raise ValueError(f'last_row must be "step" or "final_obs", not {last_row!r}')
    folder, *later = _folders(evidence)
    if later:
        raise ValueError(f"it holds several versions; pass the folder of one, such as {later[-1]}")
    with blaming("features.json"):
        steps, labels = _named(read_features(folder / "features.json"))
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
    if last_row is None and len(episodes) > 1:  # so that a large dataset asks for it at once
        silent = dataclasses.replace(options, progress=None, notes=[])
        first, _, first_rows = _read_columns(shards, episodes[:1], helpers, {}, silent)
        last_rows.told_from(first, first_rows, is_whole=False)
    columns, per_episode, rows = _read_columns(
        shards, episodes, wanted_steps | helpers, wanted_labels, options
    )
    last_row = last_row or last_rows.told_from(columns, rows)
    columns = {path: columns[path] for path in wanted_steps}

    finals: dict[Path, Any] = {}
    if last_row == "final_obs":
        columns, finals = last_rows.without_final_rows(columns, rows)
    lengths = rows - (last_row == "final_obs")
    kept = lengths > 0
    if not kept.all():
        options.note(
            "episodes_without_steps",
            f"{np.count_nonzero(~kept):,} episodes are at most one observation, and are left out",
            'If that row is a step, pass last_row="step". episodes= counts them in any case.',
        )
    if not np.array_equal(order, np.arange(len(episodes))):
        options.arrangement = (kept.cumsum() - 1)[order[kept[order]]]
    others = {
        path: column
        for path, column in finals.items()
        if path[0] not in _EMPTY_IN_FINAL_ROW and isinstance(column, np.ndarray)
    }
    about = {key: info[key] for key in _ABOUT if key in info}
    return fields.as_episodes(
        columns
        | {("terminated",): columns.get(("terminated",), np.zeros(lengths[kept].sum(), bool))},
        offsets_of(lengths[kept]),
        nest.under(finals, "obs"),
        metadata=about | {"split": shards.name, "last_row": last_row},
        per_episode=fields.final_rows(others)
        | nest.unflatten({path: column[kept] for path, column in per_episode.items()}),
    )


def _named(features: list[Feature]) -> tuple[Named, Named]:
    """The columns that the features give: those of steps, and those of episodes."""
    texts = [f.path for f in features if (f.encoding, f.shape, f.sequences) == ("text", (), ())]
    instruction = next((path for path in _INSTRUCTIONS if path in texts), None)
    if any(feature.path[:2] == ("steps", "task") for feature in features):
        instruction = None
    steps: Named = {}
    labels: Named = {}
    for feature in features:
        named, path = labels, feature.path
        if feature.in_steps:
            named, path = steps, (NAMES.get(path[1], path[1]), *path[2:])
        if feature.path == instruction:
            path = ("task",)
        for suffix in suffixes_of(feature):
            own_path = (*path[:-1], f"{path[-1]}{suffix}")
            if named.setdefault(own_path, (feature, suffix)) != (feature, suffix):
                raise ValueError(f"two features would both be the field {nest.name_of(own_path)}")
    return steps, labels


def _wanted(steps: Named, labels: Named, options: LoadOptions) -> tuple[Named, Named]:
    """What `fields` names. An episode's own values come too, unless they are pictures or odd."""
    step_paths = [path for path in steps if path[0] not in _BOUNDARIES]
    named = set(options.wanted([*step_paths, *labels]))
    return {path: steps[path] for path in step_paths if path in named}, {
        path: (feature, suffix)
        for path, (feature, suffix) in labels.items()
        if path in named or (feature.encoding in ("none", "text") and not any(suffixes_of(feature)))
    }


def _counter(steps: Named) -> Path:
    """A column that is sure to tell how many rows each record has."""
    fixed = [
        path
        for path, (feature, _) in steps.items()
        if feature.encoding != "unknown" and not feature.optional and all(feature.shape)
    ]
    if not fixed:
        raise ValueError("no feature of its steps has a fixed shape, so they cannot be counted")
    return ("is_last",) if ("is_last",) in fixed else fixed[0]


def _helpers(steps: Named, names: Collection[str]) -> Named:
    """What is read whatever `fields` says: the counter, and the numbers under these names."""
    counter = _counter(steps)
    return {
        path: (feature, suffix)
        for path, (feature, suffix) in steps.items()
        if path == counter
        or (path[0] in names and not suffix and feature.encoding in ("none", "bytes", "zlib"))
    }


def _read_columns(
    shards: Split, episodes: Index, steps: Named, labels: Named, options: LoadOptions
) -> tuple[dict[Path, Any], dict[Path, Any], Index]:
    """The columns of steps, those of episodes, and the rows [E] of each episode."""
    builders: dict[Feature, ColumnBuilder] = {}
    with contextlib.ExitStack() as closing:
        for feature in dict.fromkeys(each for each, _ in [*steps.values(), *labels.values()]):
            with blaming(feature.key):
                builders[feature] = ColumnBuilder(feature, options)
            for collector in builders[feature].collectors:
                closing.callback(collector.spool.close)
        collectors = [each for builder in builders.values() for each in builder.collectors]
        for batch in _batches(shards.records(episodes, {each.key for each in collectors})):
            for collector in collectors:
                collector.spool.expected_appends = len(episodes) / len(batch)
                with blaming(collector.name):
                    collector.add(batch)
        rows = builders[steps[_counter(steps)][0]].outer_lengths()
        assert rows is not None  # that is how the column was chosen
        built = {}
        for feature, builder in builders.items():
            with blaming(feature.key):
                own_rows = rows if feature.in_steps else np.ones_like(rows)
                built[feature] = builder.build(own_rows, shards)
    step_columns, label_columns = (
        {path: built[feature][suffix] for path, (feature, suffix) in named.items()}
        for named in (steps, labels)
    )
    pictures = {path: c for path, c in label_columns.items() if not isinstance(c, np.ndarray)}
    options.reserve(Stored(nest.name_of(path), c.shape, c.dtype) for path, c in pictures.items())
    return step_columns, label_columns, rows


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    """Enough records to be worth NumPy's calls, and few enough to stay in the cache."""
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += len(record.payload) + 256
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
