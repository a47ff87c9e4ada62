"""Minari's Arrow and Parquet storage: a folder for each episode, with a table of T + 1 rows.

The last row is real in `observations` and `infos`, and padding in the other columns.
"""

from __future__ import annotations

import pathlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from episodic.formats.containers import arrow, json_files
from episodic.formats.errors import blaming
from episodic.formats.evidence import Evidence
from episodic.formats.layouts.minari import reader
from episodic.formats.layouts.minari.jpeg import Jpegs
from episodic.formats.layouts.minari.spaces import Space, declared_spaces
from episodic.formats.options import LoadOptions
from episodic.formats.reading import fields, grouped
from episodic.formats.reading.per_episode import PerEpisode
from episodic.formats.record import Format
from episodic.formats.stored import Stored
from episodic.primitives import nest
from episodic.primitives.arrays import Array
from episodic.primitives.nest import Path
from episodic.sources.episodes import Episodes

_STORAGES = ("arrow", "parquet")
_METADATA = "metadata.json"
_SPARE_ROWS: dict[object, int] = {"obs": grouped.LAST, "infos": grouped.FIRST}  # the reset's info
_OUR_NAMES = reader.NAMES | {"infos": "infos"}


def _data_folder(evidence: Evidence) -> Evidence | None:
    """From a dataset's folder, its data folder, or its metadata.json."""
    path = evidence.path.parent if evidence.path.name == _METADATA else evidence.path
    for folder in (evidence.at(path), evidence.at(path / "data")):
        if folder.has_file(_METADATA) and not folder.has_file("main_data.hdf5"):
            return folder if any(map(str.isdecimal, folder.names)) else None
    return None


def _metadata(folder: Evidence) -> dict[str, Any]:
    with blaming(_METADATA):
        content = json_files.read(folder.path / _METADATA)
    return dict(content) if isinstance(content, dict) else {}


def resembles(evidence: Evidence) -> bool:
    return _data_folder(evidence) is not None


def doubt(evidence: Evidence) -> str | None:
    if _metadata(_data_folder(evidence) or evidence).get("data_format") in _STORAGES:
        return None
    return f"In Minari's layout, {_METADATA} gives the data_format, such as arrow."


def read(evidence: Evidence, options: LoadOptions) -> Episodes:
    folder = _data_folder(evidence) or evidence
    metadata = _metadata(folder)
    names = list(filter(str.isdecimal, folder.names))
    reader.require_all_episodes(metadata, len(names))
    names = options.chosen(names)
    labels, lengths = PerEpisode(len(names), options), {}
    for number, name in enumerate(names):
        with blaming(f"episode {name}"), Evidence(folder.path / name) as episode:
            about = _metadata(episode)
            lengths[name] = int(about["total_steps"])
            values = nest.flatten(about)
            labels.add(number, {p: v for p, v in values.items() if p not in reader.DERIVED})
    spaces, jpegs = declared_spaces(metadata), Jpegs(options)

    def episodes() -> Iterator[grouped.Arrays]:
        for name, length in lengths.items():
            with blaming(f"episode {name}"):
                leaves = _leaves(_table(folder.path / name, length, options), spaces)
                arrays = {
                    path: _stored(path, *leaves[path], spaces.get(path), jpegs, options.max_bytes)
                    for path in options.wanted(leaves)
                }
            yield arrays

    with jpegs:
        joined = grouped.join(episodes(), lengths, options, lambda path: _SPARE_ROWS.get(path[0]))
        return reader.as_episodes(jpegs.with_frames(joined), labels, metadata)


def _table(folder: pathlib.Path, length: int, options: LoadOptions) -> arrow.Table:
    """The columns that `fields` needs, from all of an episode's parts."""
    asked = {"terminated", *(name.partition("/")[0] for name in options.fields or ())}
    is_known = options.fields is not None and asked <= {*_OUR_NAMES.values(), "truncated"}
    names = [theirs for theirs, ours in _OUR_NAMES.items() if ours in asked or not is_known]
    with Evidence(folder) as episode:
        files = episode.files(r"[^_].*\.(arrow|parquet)")
    if not files:
        raise ValueError("its part-0 file is missing; download the dataset again")
    parts = []
    for file in files:
        with blaming(file.name):
            parts.append(arrow.read_table(file, options.max_bytes, names))
            parts[-1].validate(full=True)  # an Arrow file is otherwise trusted
    table = arrow.pyarrow().concat_tables(parts)
    fields.require(zip(table.column_names), set(names) - {"infos"}, "it")
    if len(table) != length + 1:
        raise ValueError(f"it has {len(table)} rows, not one more than its {length} steps")
    return table


def _leaves(table: arrow.Table, spaces: Mapping[Path, Space]) -> dict[Path, tuple[Any, Any]]:
    """Each column inside the structs, without its padding, and the field that describes it."""
    # A tuple is a struct whose keys are "0", "1" and so on.
    paths: dict[Path, Path] = {tuple(map(str, path)): path for path in spaces}
    leaves = {}
    for field, column in zip(table.schema, table.columns):
        name = _OUR_NAMES[field.name]
        columns = arrow.struct_leaves(column if name in _SPARE_ROWS else column[:-1], (name,))
        for path, leaf in columns.items():
            leaf_field = field
            for key in path[1:]:
                leaf_field = leaf_field.type.field(key)
            leaves[paths.get(path, path)] = leaf, leaf_field
    return leaves


def _stored(
    path: Path, column: Any, field: Any, space: Space | None, jpegs: Jpegs, max_bytes: float
) -> Stored:
    """Arrays are stored flat. Their shape is in their space, or for infos beside their field."""
    name = nest.name_of(path)
    with blaming(name):
        if arrow.is_binary(column):
            return jpegs.from_arrow(path, space, *arrow.to_blobs(column, max_bytes))
        values, shape = arrow.to_array(column, max_bytes), (space or {}).get("shape")
        if (noted := (field.metadata or {}).get(b"shape")) is not None:
            shape = [int(size) for size in noted.split(b",") if size]
        elif space and space.get("type") == "MultiDiscrete":
            shape = np.shape(space["nvec"])
        elif space and space.get("type") == "MultiBinary":
            shape = np.ravel(space["n"]).tolist()
        return _InMemory(name, values if shape is None else values.reshape(len(values), *shape))


class _InMemory(Stored):
    def __init__(self, name: str, values: Array) -> None:
        super().__init__(name, values.shape, values.dtype)
        self._values = values

    def read_into(self, out: Array) -> None:
        out[...] = self._values


FORMAT = Format(name="minari", resembles=resembles, doubt=doubt, read=read)
