"""robomimic's demonstrations. A group is an episode, and `dones` is a flag on each step."""

from __future__ import annotations

import json

import numpy as np

from episodic.formats.containers.hdf5 import Hdf5, plain
from episodic.formats.intake import Intake
from episodic.formats.readers import fields, grouped
from episodic.primitives import nest
from episodic.sources import assemble
from episodic.sources.episodes import Episodes

NAMES = {"actions": "action", "rewards": "reward", "dones": "terminated"}


def read(file: Hdf5, intake: Intake, mask: str | None = None) -> Episodes:
    groups = grouped.by_episode(file.arrays, ("data",), r".*")
    listed = intake.read(nest.under(file.arrays, "mask"))
    masks = {nest.name_of(path[1:]): set(plain(names.ravel())) for path, names in listed.items()}
    if mask is not None:
        if mask not in masks:
            raise ValueError(f"there is no mask {mask!r}; the masks are {sorted(masks)}")
        groups = {name: group for name, group in groups.items() if name in masks[mask]}

    lengths, following = [], []
    for name, group in groups.items():
        fields.require(group, ["actions"], name)
        lengths.append(fields.common_rows(group.values()))
        following.append({("obs", *p[1:]): group.pop(p) for p in nest.under(group, "next_obs")})
        groups[name] = fields.renamed(group, NAMES)
    columns, offsets, _ = grouped.join(groups, lengths, intake, lambda _: None)
    if ("terminated",) in columns:
        columns["terminated",] = assemble.flag_column("dones", columns["terminated",])

    obs = nest.under(columns, "obs")
    known = np.array([bool(obs) and obs.keys() <= arrays.keys() for arrays in following], bool)
    finals = {path: column.take(offsets[1:] - 1, 0) for path, column in obs.items()}
    for number in np.flatnonzero(known):
        for path, final in finals.items():
            array = following[number][path]
            if array.shape[1:] != final.shape[1:]:
                raise ValueError(
                    f"{array.name} has rows of shape {array.shape[1:]}, not {final.shape[1:]}"
                )
            final[number] = array.last_row()[0]

    metadata = file.attributes("data")
    if "env_args" in metadata:
        metadata["env_args"] = json.loads(metadata["env_args"])
    labels = {
        "name": np.array(list(groups), str),
        "mask": {
            key: np.array([name in names for name in groups], bool) for key, names in masks.items()
        },
    }
    return Episodes(
        fields.squeezed(columns, "reward"),
        offsets,
        finals,
        known,
        metadata=metadata,
        per_episode=labels,
    )
