"""The HDF5 files of d3rlpy 2. Column c of episode i is `c_i`, or `c_i_j` for place j of a tuple.

Row t holds an observation, the action taken on it and its reward. `terminated_i` is one flag.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from episodic.formats.containers.hdf5 import Group
from episodic.formats.evidence import Evidence
from episodic.formats.options import LoadOptions
from episodic.formats.reading import fields, grouped
from episodic.formats.record import Format
from episodic.primitives.checks import as_flags
from episodic.sources.episodes import Episodes

NAMES = {"observations": "obs", "actions": "action", "rewards": "reward"}
_HEADER = ("version", "columns", "num_episodes")


def resembles(evidence: Evidence) -> bool:
    return evidence.is_hdf5 and evidence.has_keys(*_HEADER)


def read(evidence: Evidence, options: LoadOptions) -> Episodes:
    root = evidence.hdf5.root
    header = fields.read_metadata(root.arrays(_HEADER), options)
    keys, count = header["columns"], header["num_episodes"]
    fields.require(zip(keys), [*NAMES, "terminated"], "the columns of a d3rlpy file")
    if not isinstance(count, int) or not 0 < count <= len(root) // len(keys):
        raise ValueError(f"it is incomplete: it does not hold the {count} episodes that it counts")
    numbers = options.indices_to_read(count).tolist()
    lengths = {f"episode {i}": grouped.rows_in(root, f"rewards_{i}") for i in numbers}
    terminated = []

    def episodes() -> Iterator[grouped.Arrays]:
        for number in numbers:
            arrays = {p: a for key in keys for p, a in _column(root, key, number).items()}
            flag = arrays.pop(("terminated",))
            terminated.append(as_flags(flag.name, options.read_one(flag).reshape(()), ()))
            yield fields.renamed(arrays, NAMES)

    columns, offsets, _ = grouped.join(episodes(), lengths, options, lambda path: None)
    columns["terminated",] = np.zeros(offsets[-1], bool)
    columns["terminated",][offsets[1:] - 1] = terminated
    return fields.as_episodes(columns, offsets, metadata={"version": header["version"]})


def _column(root: Group, key: str, number: int) -> grouped.Arrays:
    name = f"{key}_{number}"
    if name in root:
        return {(key, *path[1:]): array for path, array in root.arrays([name]).items()}
    names = itertools.takewhile(root.__contains__, (f"{name}_{j}" for j in itertools.count()))
    places = root.arrays(names).values()
    if not places:
        raise ValueError(f"it is incomplete: {name} is missing")
    return {(key, place): array for place, array in enumerate(places)}


FORMAT = Format(name="d3rlpy", resembles=resembles, read=read)
