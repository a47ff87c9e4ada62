"""Writing D4RL's flat layout, uncompressed: as npz if the name ends so, and otherwise as HDF5."""

from __future__ import annotations

import functools
import math
import pathlib
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import h5py
import numpy as np
from numpy.lib import format as npy

from episodic.formats import atomic, writing
from episodic.formats.containers.hdf5_names import name_in_file
from episodic.formats.layouts.d4rl.reader import ENDS, NAMES
from episodic.formats.options import Progress
from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index
from episodic.primitives.nest import Path
from episodic.primitives.pieces import Pieces
from episodic.sources.episodes import Episodes

_THEIRS = {ours: theirs for theirs, ours in NAMES.items()}


def write(path: pathlib.Path, data: Episodes, progress: Progress, lossy: bool) -> None:
    writing.require_fields(data, "D4RL", [*NAMES, "next_obs", "metadata", ENDS])
    is_npz = path.suffix.lower() == ".npz"
    known, losses = data.final_obs_known, []
    if known.any() and not known.all():
        losses.append(f"final observations for only some episodes, so {known.sum()} are left out")
    if ("per_episode" in data.metadata) and data.per_episode:
        losses.append("the metadata entry per_episode")
    about = _leaves(data.metadata, ("metadata",), losses)
    if is_npz:
        losses += [f"the entry {nest.name_of(p)}" for p, value in about.items() if value is None]
    writing.accept_losses(losses, "D4RL", lossy)
    about |= nest.flatten(data.per_episode, ("metadata", "per_episode"))

    arrays = {name_in_file(name): array for name, array in _step_arrays(data).items()}
    others = {name_in_file(name): value for name, value in about.items()}
    total = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays.values())
    with atomic.replacing(path) as new, atomic.drafting(new) as draft:

        def written(nbytes: int) -> None:
            draft.check()
            progress(nbytes, total)

        (_write_npz if is_npz else _write_hdf5)(draft, arrays, others, written)


def _step_arrays(data: Episodes) -> dict[Path, Pieces]:
    """By D4RL's names."""
    columns, offsets, finals, _ = data.parts
    last, terminated = offsets[1:] - 1, columns["terminated",]
    if np.count_nonzero(terminated) > np.count_nonzero(terminated[last]):  # some end no episode
        columns[ENDS,] = np.zeros_like(terminated)
        columns[ENDS,][last] = True
    arrays = {}
    for path, column in columns.items():
        rows = functools.partial(_rows, column)
        arrays[(_THEIRS.get(str(path[0]), path[0]), *path[1:])] = _as_pieces(column, rows)
        if finals and path in finals and data.final_obs_known.all():
            next_rows = functools.partial(_next_rows, column, finals[path], last)
            arrays[("next_observations", *path[1:])] = _as_pieces(column, next_rows)
    return arrays


def _as_pieces(column: Array, read: Callable[[slice], Array]) -> Pieces:
    slices = list(writing.row_slices(column, 0, len(column)))
    return Pieces(column.shape, column.dtype, lambda: map(read, slices))


def _rows(column: Array, rows: slice) -> Array:
    return np.asarray(column[rows])


def _next_rows(column: Array, finals: Array, last: Index, rows: slice) -> Array:
    values: Array = column.take(
        np.minimum(np.arange(rows.start, rows.stop) + 1, len(column) - 1), 0
    )
    ending = slice(*last.searchsorted([rows.start, rows.stop]))
    values[last[ending] - rows.start] = finals[ending]
    return values


def _write_hdf5(
    stream: Any, arrays: dict[str, Pieces], others: dict[str, Any], written: Callable[[int], None]
) -> None:
    with h5py.File(stream, "w") as file:
        for name, value in others.items():
            file[name] = h5py.Empty("f") if value is None else writing.storable(np.asarray(value))
        for name, array in arrays.items():
            dtype = writing.storable(np.zeros(0, array.dtype)).dtype
            stored, filled = file.create_dataset(name, array.shape, dtype), 0
            for piece in array.produce():
                stored[filled : filled + len(piece)] = writing.storable(piece)
                filled += len(piece)
                written(piece.nbytes)


def _write_npz(
    stream: Any, arrays: dict[str, Pieces], others: dict[str, Any], written: Callable[[int], None]
) -> None:
    with zipfile.ZipFile(stream, "w") as archive:
        for name, value in others.items():
            if value is not None:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array(member, np.asarray(value), allow_pickle=False)
        for name, array in arrays.items():
            descr = npy.dtype_to_descr(array.dtype)
            header = {"descr": descr, "fortran_order": False, "shape": array.shape}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, header)
                for piece in array.produce():
                    member.write(piece.tobytes())
                    written(piece.nbytes)


def _leaves(value: Any, path: Path, losses: list[str]) -> dict[Path, Any]:
    """The metadata that arrays can hold. A list of numbers becomes an array."""
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {
            p: leaf
            for key in value
            for p, leaf in _leaves(value[key], (*path, key), losses).items()
        }
    if value is None:
        return {path: None}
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
