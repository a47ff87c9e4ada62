"""Our names for the features of a split, and its records read into columns of those names."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from episodic.formats.errors import blaming
from episodic.formats.layouts.rlds.columns import ColumnBuilder, suffixes_of
from episodic.formats.layouts.rlds.features import Feature
from episodic.formats.layouts.rlds.shards import Record, Split
from episodic.formats.options import LoadOptions
from episodic.formats.stored import Stored
from episodic.primitives import nest
from episodic.primitives.arrays import Index
from episodic.primitives.nest import Path

NAMES: dict[str | int, str] = {"observation": "obs", "is_terminal": "terminated"}
_INSTRUCTIONS = [  # the first of these that a dataset has is its `task`
    (*parent, name)
    for parent in (("steps",), ("steps", "observation"))
    for name in ("language_instruction", "natural_language_instruction")
]
_BATCH_BYTES = 1 << 21

Named = dict[Path, tuple[Feature, str]]  # by our path: a feature, and the suffix of its column


def named_columns(features: list[Feature]) -> tuple[Named, Named]:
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


def row_counter(steps: Named) -> Path:
    """A column that is sure to tell how many rows each record has."""
    fixed = [
        path
        for path, (feature, _) in steps.items()
        if feature.encoding != "unknown" and not feature.optional and all(feature.shape)
    ]
    if not fixed:
        raise ValueError("no feature of its steps has a fixed shape, so they cannot be counted")
    return ("is_last",) if ("is_last",) in fixed else fixed[0]


def read_columns(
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
        rows = builders[steps[row_counter(steps)][0]].outer_lengths()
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
