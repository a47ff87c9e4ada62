"""robomimic's demonstrations, and those of Isaac Lab and LIBERO, which follow its layout.

A group is an episode, and `dones` is a flag on each step.
"""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from episodic.formats.containers.hdf5 import Group, Unchecked, checked
from episodic.formats.containers.hdf5_names import plain
from episodic.formats.evidence import Evidence
from episodic.formats.options import LoadOptions
from episodic.formats.reading import fields, grouped
from episodic.formats.reading.per_episode import PerEpisode, whole_episode_paths
from episodic.formats.record import Format
from episodic.formats.stored import Stored
from episodic.primitives import nest
from episodic.primitives.nest import Path
from episodic.sources.episodes import Episodes

Opened = dict[Path, Unchecked]
NAMES = {"actions": "action", "rewards": "reward", "dones": "terminated"}
_STEP_KEYS = (*NAMES, "obs", "next_obs", "states")


def resembles(evidence: Evidence) -> bool:
    data = evidence.hdf5.root.open("data") if evidence.is_hdf5 else None
    return isinstance(data, Group) and any("actions" in demo for _, demo in data.groups())


def read(evidence: Evidence, options: LoadOptions, mask: str | None = None) -> Episodes:
    data, masks = evidence.hdf5.root.open("data"), _masks(evidence.hdf5.root, options)
    assert isinstance(data, Group)  # that is how the format is told
    if mask is not None and mask not in masks:
        raise ValueError(f"there is no mask {mask!r}; the masks are {sorted(masks)}")
    groups = grouped.episode_groups(data, lambda name: mask is None or name in masks[mask], options)
    lengths, empty_keys = {}, set()
    for name, group in groups.items():
        lengths[name] = grouped.rows_in(group, "actions")
        if "states" in group and not any(map(_has_values, group.arrays(["states"]).values())):
            empty_keys.add("states")  # as from a simulator whose state cannot be read
    whole = _whole_episode_paths(groups, lengths)
    labels, last_rows = PerEpisode(len(groups), options), PerEpisode(len(groups), options)
    known = np.zeros(len(groups), bool)

    def opened(number: int, group: Group) -> tuple[int, Opened, Opened]:
        """The chosen fields, and the `next_obs` of the chosen observations if it has them all."""
        arrays = group.unchecked(key for key in group.links if key not in empty_keys)
        own = checked({path: arrays.pop(path) for path in list(arrays) if path in whole})
        labels.add_arrays(number, {path: a for path, a in own.items() if _has_values(a)})
        labels.add(number, group.attributes(skip=labels.left_out))
        next_obs = {("obs", *p[1:]): arrays.pop(p) for p in nest.under(arrays, "next_obs")}
        arrays = fields.renamed(arrays, NAMES)
        chosen = {path: arrays[path] for path in options.wanted(arrays)}
        obs = nest.under(chosen, "obs")
        known[number] = bool(obs) and obs.keys() <= next_obs.keys()
        return number, chosen, {path: next_obs[path] for path in obs if known[number]}

    def demonstrations() -> Iterator[grouped.Arrays]:
        all_opened = grouped.ahead(itertools.starmap(opened, enumerate(groups.values())))
        all_checked = ((n, checked(chosen), checked(pairs)) for n, chosen, pairs in all_opened)
        for number, arrays, next_obs in grouped.ahead(all_checked):
            yield arrays  # after which their sizes are known to be safe
            rows = {path: _last_row(next_obs[path], arrays[path], options) for path in next_obs}
            last_rows.add(number, rows)

    columns, offsets, _ = grouped.join(demonstrations(), lengths, options, lambda path: None)
    per_episode = labels.arrays() | {
        "name": groups.names,
        "mask": {
            key: np.array([n in listed for n in groups], bool) for key, listed in masks.items()
        },
    }
    return fields.as_episodes(
        columns,
        offsets,
        last_rows.columns,
        known,
        metadata=_metadata(evidence, options),
        per_episode=per_episode,
    )


def _masks(root: Group, options: LoadOptions) -> dict[str, set[str]]:
    """The names of the demonstrations in each mask."""
    group = root.open("mask")
    listings = options.read(group.arrays() if isinstance(group, Group) else {})
    return {nest.name_of(path): set(plain(names.ravel())) for path, names in listings.items()}


def _has_values(array: Stored) -> bool:
    return 0 not in array.shape and not getattr(array, "is_null", False)


def _whole_episode_paths(groups: Mapping[str, Group], lengths: Mapping[str, int]) -> set[Path]:
    samples = []
    for name in grouped.extremes(lengths):
        group = groups[name]
        samples.append((group.arrays(key for key in group if key not in _STEP_KEYS), lengths[name]))
    initial = {path for arrays, _ in samples for path in nest.under(arrays, "initial_state")}
    return initial | whole_episode_paths(samples)


def _last_row(next_obs: Stored, obs: Stored, options: LoadOptions) -> Any:
    if next_obs.shape != obs.shape:
        raise ValueError(f"{next_obs.name} has shape {next_obs.shape}, not {obs.shape}")
    return fields.as_field(next_obs, options).last_row()[0]


def _metadata(evidence: Evidence, options: LoadOptions) -> dict[str, Any]:
    metadata = evidence.hdf5.attributes("data")
    if isinstance(metadata.get("env_args"), str):
        with contextlib.suppress(json.JSONDecodeError):  # it then stays text
            metadata["env_args"] = json.loads(metadata["env_args"].encode())
    if "bddl_file_name" in metadata:
        options.note(
            "obs_after_action",
            "this is a LIBERO file, where each observation was recorded after its row's action",
            "The rows are the file's own, as LIBERO trains on them. The action that was taken on "
            "an observation is in the next row.",
        )
    return metadata


FORMAT = Format(name="robomimic", resembles=resembles, read=read, read_options=("mask",))
