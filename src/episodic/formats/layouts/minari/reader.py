"""Telling and reading Minari's HDF5 datasets."""

from __future__ import annotations

import contextlib
import itertools
import pathlib
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from episodic.formats.containers import json_files
from episodic.formats.containers.hdf5 import Group, Unchecked, checked
from episodic.formats.errors import blaming
from episodic.formats.evidence import Evidence
from episodic.formats.layouts.minari.jpeg import Jpegs
from episodic.formats.layouts.minari.spaces import Space, declared_spaces
from episodic.formats.options import LoadOptions
from episodic.formats.reading import fields, grouped
from episodic.formats.reading.per_episode import PerEpisode, whole_episode_paths
from episodic.primitives import nest
from episodic.primitives.nest import Nest, Path
from episodic.sources.episodes import Episodes

_DEEPEST_METADATA = 500  # it may hold a user's own values, which 0.1.0 wrote at any depth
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
_STEP_KEYS = (*NAMES, "truncations")
_SAMPLED_EPISODES = 8  # whose shapes show which other arrays belong to a whole episode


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
        with blaming("metadata.json"):
            metadata |= json_files.read(main.with_name("metadata.json"), _DEEPEST_METADATA)
    moved, padded = metadata.pop(MOVED, []), metadata.pop(PADDED, [])
    groups = grouped.episode_groups(file.root, _EPISODE.fullmatch, options)
    require_all_episodes(metadata, groups.total)
    episodes = _Episodes(groups, declared_spaces(metadata), moved, options)
    joined, labels = episodes.join(metadata.get("total_steps")), episodes.labels
    del groups, episodes  # the names of many short episodes take a tenth as much as their steps
    return as_episodes(joined, labels, metadata, padded)


def require_all_episodes(metadata: Mapping[str, Any], count: int) -> None:
    if metadata.get("total_episodes", count) != count:
        raise ValueError(
            f"it is incomplete: its metadata counts {metadata['total_episodes']} episodes, but it "
            f"holds {count}"
        )


def as_episodes(
    joined: grouped.Joined,
    labels: PerEpisode,
    metadata: Mapping[str, Any],
    padded: Collection[str] = (),
) -> Episodes:
    """The spare rows are the final observations, and the infos of resets unless `padded`."""
    columns, offsets, spares = joined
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


class _Episodes:
    """Reads the groups, of which only a few are open at a time."""

    def __init__(
        self,
        groups: grouped.EpisodeGroups,
        spaces: Mapping[Path, Space],
        moved: list[str],
        options: LoadOptions,
    ) -> None:
        self._groups, self._spaces, self._moved, self._options = groups, spaces, moved, options
        self.labels = PerEpisode(len(groups), options)
        samples = [
            (group.arrays(key for key in group if key not in _STEP_KEYS), _length_of(group))
            for group in itertools.islice(groups.values(), _SAMPLED_EPISODES)
        ]
        self._whole_episode_paths = whole_episode_paths(samples)

    def join(self, declared_steps: Any) -> grouped.Joined:
        """The metadata's count of steps, if it is right, saves opening every group twice."""
        reserved = self._options.declared
        if type(declared_steps) is int and len(self._groups) == self._groups.total:
            with contextlib.suppress(grouped.WrongTotalError):
                return self._join(declared_steps)
        self._options.declared = reserved
        return self._join(sum(map(_length_of, grouped.ahead(self._groups.values()))))

    def _join(self, steps: int) -> grouped.Joined:
        opened = grouped.ahead(itertools.starmap(self._opened, enumerate(self._groups)))
        count, options = len(self._groups), self._options
        with Jpegs(options) as jpegs:
            episodes = grouped.ahead(self._checked(*each, jpegs) for each in opened)
            return jpegs.with_frames(
                grouped.join_counted(episodes, count, steps, options, self._spare)
            )

    def _spare(self, path: Path) -> int | None:
        """Which row is the one more than the steps: the final observation, or the reset's info."""
        if path[0] == "obs":
            return grouped.LAST
        return grouped.FIRST if path[0] == "infos" or path[0] in self._moved else None

    def _opened(self, number: int, name: str) -> tuple[str, dict[Path, Unchecked]]:
        group = self._groups[name]
        if not NAMES.keys() <= group.links.keys():
            fields.require(zip(group.links), NAMES, name)
        self.labels.add(number, group.attributes(skip=DERIVED | self.labels.left_out))
        # A group is an episode, so truncations say nothing new.
        arrays = group.unchecked(key for key in group.links if key != "truncations")
        if self._whole_episode_paths:
            own = {p: arrays.pop(p) for p in list(arrays) if p in self._whole_episode_paths}
            self.labels.add_arrays(number, checked(own))
        if self._moved:
            arrays = {self._unmoved(path): array for path, array in arrays.items()}
        arrays = fields.renamed(arrays, NAMES)
        return name, {path: arrays[path] for path in self._options.wanted(arrays)}

    def _unmoved(self, path: Path) -> Path:
        return path[1:] if path[0] == "infos" and len(path) > 1 and path[1] in self._moved else path

    def _checked(
        self, name: str, opened: dict[Path, Unchecked], jpegs: Jpegs
    ) -> tuple[str, int, grouped.Arrays]:
        arrays = {p: jpegs.from_hdf5(p, a, self._spaces.get(p)) for p, a in checked(opened).items()}
        terminations = arrays.get(("terminated",))
        if terminations is None or not terminations.shape:
            raise ValueError(f"{name}/terminations must be an array with a row for each step")
        return name, terminations.shape[0], arrays


def _length_of(group: Group) -> int:
    return grouped.rows_in(group, "terminations")


def _with_unsigned_seeds(labels: dict[str, Nest]) -> dict[str, Nest]:
    """Seeds are kept only if every episode has one. Old releases wrote "None" for none."""
    seeds = labels.pop("seed", None)
    return labels | {"seed": seeds.astype(np.uint64, copy=False)} if are_seeds(seeds) else labels


def are_seeds(values: Any) -> bool:
    is_integer = isinstance(values, np.ndarray) and values.dtype.kind in "iu" and values.ndim == 1
    return is_integer and bool((values >= 0).all())
