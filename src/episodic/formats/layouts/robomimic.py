"""robomimic's demonstrations. A group is an episode, and `dones` is a flag on each step."""

from __future__ import annotations

import json
from collections.abc import Iterator

import numpy as np

from episodic.formats.containers.hdf5 import Group, plain
from episodic.formats.evidence import Evidence
from episodic.formats.options import LoadOptions
from episodic.formats.reading import fields, grouped
from episodic.formats.record import Format
from episodic.formats.stored import Stored
from episodic.primitives import nest
from episodic.primitives.arrays import Array
from episodic.primitives.nest import Path
from episodic.sources import assemble
from episodic.sources.episodes import Episodes

NAMES = {"actions": "action", "rewards": "reward", "dones": "terminated"}


def resembles(evidence: Evidence) -> bool:
    data = evidence.hdf5.root.open("data") if evidence.is_hdf5 else None
    return isinstance(data, Group) and any("actions" in demo for _, demo in data.groups())


def read(evidence: Evidence, options: LoadOptions, mask: str | None = None) -> Episodes:
    file = evidence.hdf5
    data, listed = file.root.open("data"), file.root.open("mask")
    assert isinstance(data, Group)  # that is how the format is told
    listings = options.read(listed.arrays() if isinstance(listed, Group) else {})
    masks = {nest.name_of(path): set(plain(names.ravel())) for path, names in listings.items()}
    if mask is not None and mask not in masks:
        raise ValueError(f"there is no mask {mask!r}; the masks are {sorted(masks)}")
    groups = grouped.episode_groups(data, lambda name: mask is None or name in masks[mask], options)
    last_rows: list[dict[Path, Array]] = []

    def demonstrations() -> Iterator[grouped.Arrays]:
        for group in groups.values():
            arrays = group.arrays()
            fields.common_rows(arrays.values())
            following = {("obs", *p[1:]): arrays.pop(p) for p in nest.under(arrays, "next_obs")}
            arrays = fields.renamed(arrays, NAMES)
            yield arrays  # after which their sizes are known to be safe
            paths = [path for path in options.wanted(arrays) if path in following]
            last_rows.append({path: _last_row(following[path], arrays[path]) for path in paths})

    lengths = {name: _length(name, group) for name, group in groups.items()}
    columns, offsets, _ = grouped.join(demonstrations(), lengths, options, lambda _: None)
    if ("terminated",) in columns:
        columns["terminated",] = assemble.flag_column("dones", columns["terminated",])

    obs = nest.under(columns, "obs")
    known = np.array([bool(obs) and obs.keys() == rows.keys() for rows in last_rows], bool)
    finals = {path: column.take(offsets[1:] - 1, 0) for path, column in obs.items()}
    for number in np.flatnonzero(known):
        for path, final in finals.items():
            final[number] = last_rows[number][path][0]

    metadata = file.attributes("data")
    if "env_args" in metadata:
        metadata["env_args"] = json.loads(metadata["env_args"])
    labels = {
        "name": np.array(list(groups), str),
        "mask": {
            key: np.array([name in names for name in groups], bool) for key, names in masks.items()
        },
    }
    return fields.as_episodes(
        columns,
        offsets,
        finals,
        known,
        metadata=metadata,
        per_episode=labels,
    )


def _length(name: str, group: Group) -> int:
    fields.require(zip(group.links), ["actions"], name)
    return fields.common_rows(group.arrays(["actions"]).values())


def _last_row(next_obs: Stored, obs: Stored) -> Array:
    if next_obs.shape != obs.shape:
        raise ValueError(f"{next_obs.name} has shape {next_obs.shape}, not {obs.shape}")
    return next_obs.last_row()


FORMAT = Format(name="robomimic", resembles=resembles, read=read, read_options=("mask",))
