"""ManiSkill's trajectories. A group is an episode, whose observations and states have a row more
than its actions. A JSON file of the same name says how each episode was made."""

from __future__ import annotations

import pathlib
import re
from collections.abc import Iterator
from typing import Any

from episodic.formats.containers import folders, json_files
from episodic.formats.containers.hdf5 import Group, checked
from episodic.formats.errors import blaming
from episodic.formats.evidence import Evidence
from episodic.formats.options import LoadOptions
from episodic.formats.reading import fields, grouped
from episodic.formats.reading.per_episode import PerEpisode
from episodic.formats.record import Format
from episodic.primitives import nest
from episodic.primitives.nest import Nest
from episodic.sources.episodes import Episodes

NAMES = {"actions": "action", "rewards": "reward"}
_WITH_FINAL_ROW = ("obs", "env_states")
_TRAJECTORY = re.compile(r"traj_[0-9]+")
_LABELS = ("episode_id", "episode_seed", "control_mode", "success", "fail")


def _main_file(evidence: Evidence) -> Evidence:
    """From the HDF5 file, its JSON file, or a folder that holds just one such pair."""
    files = evidence.files(r".*\.h5") if evidence.is_folder else [evidence.path]
    pairs = [f.with_suffix(".h5") for f in files if f.suffix in (".h5", ".json") and _is_pair(f)]
    return evidence.at(pairs[0]) if len(pairs) == len(files) == 1 else evidence


def _is_pair(file: pathlib.Path) -> bool:
    return file.with_suffix(".h5").is_file() and file.with_suffix(".json").is_file()


def resembles(evidence: Evidence) -> bool:
    main = _main_file(evidence)
    if main.is_hdf5:
        return main.hdf5.root.has_numbered("traj_")
    return main is not evidence  # a pair whose data is not there, which `_root` explains


def _root(main: Evidence) -> Group:
    with blaming(main.path.name):
        folders.require_content(main.path)
    return main.hdf5.root


def doubt(evidence: Evidence) -> str | None:
    try:
        root = _root(_main_file(evidence))
    except ValueError as error:
        return f"It may be in ManiSkill's layout, but see {error}."
    name = next(key for key in map(str, root) if _TRAJECTORY.fullmatch(key))
    group = root.open(name)
    if not isinstance(group, Group) or "actions" not in group:
        return f"In ManiSkill's layout, {name} needs actions."
    if not all(key in group for key in ("terminated", "truncated")) and "env_states" not in group:
        return (
            "If obs has a row more than actions, and row t holds the action taken on it and its "
            'reward, pass format="maniskill".'
        )
    return None


def read(evidence: Evidence, options: LoadOptions) -> Episodes:
    main = _main_file(evidence)
    groups = grouped.episode_groups(_root(main), _TRAJECTORY.fullmatch, options)
    step_keys: set[str | int] = set()

    def episodes() -> Iterator[grouped.Arrays]:
        for group in groups.values():
            step_keys.update(group.links)
            # A group is an episode, and a demonstration may go on past the time limit.
            arrays = group.unchecked(key for key in group.links if key != "truncated")
            arrays = fields.renamed(arrays, NAMES)
            paths = options.wanted(arrays)
            yield checked({path: arrays[path] for path in paths})

    def spare(path: nest.Path) -> int | None:
        return grouped.LAST if path[0] in _WITH_FINAL_ROW else None

    columns, offsets, finals = grouped.join(episodes(), groups.lengths("actions"), options, spare)
    if nest.under(finals, "obs").keys() != nest.under(columns, "obs").keys():
        raise ValueError("obs must have one row more than its episode has actions")
    about = _about(main)
    labels = _labels(about.pop("episodes", []), list(groups), options)
    return fields.as_episodes(
        columns,
        offsets,
        nest.under(finals, "obs"),
        metadata=about,
        per_episode={key: label for key, label in labels.items() if key not in step_keys}
        | fields.final_rows(finals),
    )


def _about(main: Evidence) -> dict[str, Any]:
    path = main.path.with_suffix(".json")
    if not path.is_file():
        return {}
    with blaming(path.name):
        return dict(json_files.read(path))


def _labels(entries: list[Any], names: list[str], options: LoadOptions) -> dict[str, Nest]:
    by_name = {f"traj_{entry['episode_id']}": entry for entry in entries}
    labels = PerEpisode(len(names), options)
    for number, name in enumerate(names):
        entry = by_name.get(name, {})
        labels.add(number, {(key,): entry[key] for key in _LABELS if key in entry})
    return labels.arrays()


FORMAT = Format(name="maniskill", resembles=resembles, doubt=doubt, read=read)
