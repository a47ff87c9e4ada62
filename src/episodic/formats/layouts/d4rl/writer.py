"""D4RL's flat HDF5 layout, uncompressed."""

from __future__ import annotations

import pathlib
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from episodic.formats import atomic, writing
from episodic.formats.containers.hdf5 import name_in_file
from episodic.formats.layouts.d4rl.reader import ENDS, NAMES
from episodic.formats.options import Progress
from episodic.primitives import nest
from episodic.primitives.arrays import pieces
from episodic.primitives.nest import Path
from episodic.sources.episodes import Episodes

_THEIRS = {ours: theirs for theirs, ours in NAMES.items()}


def write(path: pathlib.Path, data: Episodes, progress: Progress, lossy: bool) -> None:
    writing.require_fields(data, "D4RL", [*NAMES, "next_obs", "metadata", ENDS])
    columns, offsets, finals, _ = data.parts
    last, known, losses = offsets[1:] - 1, data.final_obs_known, []
    if known.any() and not known.all():
        losses.append(f"final observations for only some episodes, so {known.sum()} are left out")
    if ("per_episode" in data.metadata) and data.per_episode:
        losses.append("the metadata entry per_episode")
    about = _leaves(data.metadata, ("metadata",), losses)
    about |= nest.flatten(data.per_episode, ("metadata", "per_episode"))
    writing.accept_losses(losses, "D4RL", lossy)

    terminated = columns["terminated",]
    if np.count_nonzero(terminated) > np.count_nonzero(terminated[last]):  # some end no episode
        columns[ENDS,] = np.zeros_like(terminated)
        columns[ENDS,][last] = True
    following = finals if finals and known.all() else {}
    total = sum(c.nbytes * (1 + (p in following)) for p, c in columns.items())

    with (
        atomic.replacing(path) as new,
        atomic.drafting(new) as draft,
        h5py.File(draft, "w") as file,
    ):
        for name, value in about.items():
            file[name_in_file(name)] = (
                writing.storable(value) if isinstance(value, np.ndarray) else value
            )
        for name, column in columns.items():
            layout = (column.shape, writing.storable(column[:0]).dtype)
            stored = file.create_dataset(
                name_in_file((_THEIRS.get(str(name[0]), name[0]), *name[1:])), *layout
            )
            if name in following:
                stored_next = file.create_dataset(
                    name_in_file(("next_observations", *name[1:])), *layout
                )
            for rows in pieces(column, 1 << 23):
                stored[rows] = writing.storable(column[rows])
                if name in following:
                    values = column.take(np.arange(rows.start, rows.stop) + 1, 0, mode="clip")
                    ending = slice(*last.searchsorted([rows.start, rows.stop]))
                    values[last[ending] - rows.start] = following[name][ending]
                    stored_next[rows] = writing.storable(values)
                draft.check()
                progress(column[rows].nbytes * (1 + (name in following)), total)


def _leaves(value: Any, path: Path, losses: list[str]) -> dict[Path, Any]:
    """The metadata that HDF5 can hold. A list of numbers becomes an array."""
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {
            p: leaf
            for key in value
            for p, leaf in _leaves(value[key], (*path, key), losses).items()
        }
    if value is None:
        return {path: h5py.Empty("f")}
    try:
        name_in_file(path)
        array = np.asarray(value)
        mixed = array.dtype.kind == "U" and array.tolist() != np.asarray(value, object).tolist()
        if array.dtype.kind in "biufcSU" and not mixed:
            return {path: array}
    except ValueError:
        pass
    losses.append(f"the entry {nest.name_of(path)}")
    return {}
