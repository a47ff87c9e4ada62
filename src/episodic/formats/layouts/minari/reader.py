"""Telling and reading Minari's HDF5 datasets."""

from __future__ import annotations

import pathlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from episodic.formats.containers.hdf5 import Group, checked
from episodic.formats.evidence import Evidence
from episodic.formats.layouts.minari import jpeg
from episodic.formats.layouts.minari.spaces import declared_spaces
from episodic.formats.options import LoadOptions
from episodic.formats.reading import fields, grouped
from episodic.formats.reading.per_episode import PerEpisode, whole_episode_paths
from episodic.primitives import nest
from episodic.primitives.nest import Nest, Path
from episodic.sources.episodes import Episodes

NAMES = {
    "observations": "obs",
    "actions": "action",
    "rewards": "reward",
    "terminations": "terminated",
}
# Two entries of the metadata are our writer's: the extra fields, which Minari only holds in
# `infos`, and the entries of `infos` whose first row is padding, not the reset's.
MOVED, PADDED = "fields_in_infos", "infos_without_reset"
# The attributes of an episode that only repeat what its steps say.
DERIVED: set[Path] = {("id",), ("total_steps",)} | {
    (f"rewards_{name}",) for name in ("sum", "mean", "std", "min", "max")
}
_EPISODE = re.compile(r"episode_[0-9]+")
_SPARE_ROW: dict[object, int] = {"obs": grouped.LAST, "infos": grouped.FIRST}  # the reset's info


def _main_file(evidence: Evidence) -> pathlib.Path:
    """From a dataset's folder, its data folder, its metadata.json, or the file itself."""
    path = evidence.path
    folder = path.parent if path.name == "metadata.json" else path
    candidates = (folder / "main_data.hdf5", folder / "data" / "main_data.hdf5")
    return next((file for file in candidates if file.is_file()), path)


def _has_metadata(main_file: pathlib.Path) -> bool:
    return main_file.name == "main_data.hdf5" and main_file.with_name("metadata.json").is_file()


def resembles(evidence: Evidence) -> bool:
    main = evidence.at(_main_file(evidence))
    return _has_metadata(main.path) or (main.is_hdf5 and main.hdf5.root.has_numbered("episode_"))


def doubt(evidence: Evidence) -> str | None:
    main = evidence.at(_main_file(evidence))
    if _has_metadata(main.path):
        return None
    name = next(key for key in map(str, main.keys) if _EPISODE.fullmatch(key))
    group = main.hdf5.root.open(name)
    missing = [key for key in NAMES if not isinstance(group, Group) or key not in group]
    return f"In Minari's layout, {name} needs {', '.join(missing)}." if missing else None


def read(evidence: Evidence, options: LoadOptions) -> Episodes:
    main = _main_file(evidence)
    file = evidence.at(main).hdf5
    metadata = file.attributes()  # before 0.5.0, it was all in the attributes
    if _has_metadata(main):
        metadata |= evidence.json(main.with_name("metadata.json"))
    moved, padded = metadata.pop(MOVED, []), metadata.pop(PADDED, [])
    groups = grouped.episode_groups(file.root, _EPISODE.fullmatch, options)
    if metadata.get("total_episodes", groups.total) != groups.total:
        raise ValueError(
            f"it is incomplete: its metadata counts {metadata['total_episodes']} episodes, but it "
            f"holds {groups.total}"
        )
    lengths = groups.lengths("terminations")
    spaces, whole = declared_spaces(metadata), _whole_episode_paths(groups, lengths)
    labels = PerEpisode(len(groups), options)

    def opened(number: int, name: str) -> dict[Path, Any]:
        group = groups[name]
        if not NAMES.keys() <= group.links.keys():
            fields.require(zip(group.links), NAMES, name)
        labels.add(number, group.attributes(skip=DERIVED | labels.left_out))
        # A group is an episode, so truncations say nothing new.
        arrays = group.unchecked(key for key in group.links if key != "truncations")
        if whole:
            own = {path: arrays.pop(path) for path in list(arrays) if path in whole}
            labels.add_arrays(number, checked(own))
        if moved:
            arrays = {p[1:] if _is_moved(p, moved) else p: array for p, array in arrays.items()}
        arrays = fields.renamed(arrays, NAMES)
        return {path: arrays[path] for path in options.wanted(arrays)}

    def episodes() -> Iterator[grouped.Arrays]:
        for arrays in grouped.ahead(opened(*each) for each in enumerate(groups)):
            yield {p: jpeg.decoded(a, spaces.get(p)) for p, a in checked(arrays).items()}

    def spare(path: Path) -> int | None:
        return grouped.FIRST if path[0] in moved else _SPARE_ROW.get(path[0])

    columns, offsets, spares = grouped.join(grouped.ahead(episodes()), lengths, options, spare)
    finals = nest.under(spares, "obs")
    if finals.keys() != nest.under(columns, "obs").keys():
        raise ValueError("observations must have one row more than their episode has steps")
    resets = {
        ("reset_infos", *path[1:]): rows
        for path, rows in nest.under(spares, "infos").items()
        if nest.name_of(path) not in padded
    }
    per_episode = _with_unsigned_seeds(labels.arrays()) | nest.unflatten(resets)
    return fields.as_episodes(columns, offsets, finals, metadata=metadata, per_episode=per_episode)


def _is_moved(path: Path, moved: list[str]) -> bool:
    return path[0] == "infos" and len(path) > 1 and path[1] in moved


def _whole_episode_paths(groups: Mapping[str, Group], lengths: Mapping[str, int]) -> set[Path]:
    samples = []
    for name in grouped.extremes(lengths):
        others = [key for key in groups[name] if key not in (*NAMES, "truncations")]
        samples.append((groups[name].arrays(others), lengths[name]))
    return whole_episode_paths(samples)


def _with_unsigned_seeds(labels: dict[str, Nest]) -> dict[str, Nest]:
    """Seeds are kept only if every episode has one. Old releases wrote "None" for none."""
    seeds = labels.pop("seed", None)
    return labels | {"seed": seeds.astype(np.uint64)} if are_seeds(seeds) else labels


def are_seeds(values: Any) -> bool:
    is_integer = isinstance(values, np.ndarray) and values.dtype.kind in "iu" and values.ndim == 1
    return is_integer and bool((values >= 0).all())
