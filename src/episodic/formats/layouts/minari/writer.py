"""Writing Minari's HDF5 datasets. Images stay as they are, since JPEG would alter them."""

from __future__ import annotations

import json
import pathlib
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from episodic.formats import atomic, writing
from episodic.formats.containers.hdf5_names import name_in_file
from episodic.formats.layouts.minari import naming
from episodic.formats.layouts.minari.reader import DERIVED, MOVED, NAMES, PADDED, are_seeds
from episodic.formats.layouts.minari.spaces import SPACES, space_for
from episodic.formats.options import Progress
from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index, row_bytes
from episodic.primitives.nest import Path
from episodic.sources.episodes import Episodes

_THEIRS = {ours: theirs for theirs, ours in NAMES.items()} | {"truncated": "truncations"}
_MOST_ATTRIBUTE_BYTES = 60_000  # HDF5 keeps an attribute's numbers in a header of 64 KiB


def write(path: pathlib.Path, data: Episodes, progress: Progress, lossy: bool) -> None:
    columns = data.parts.columns
    moved = list(dict.fromkeys(str(p[0]) for p in columns if p[0] not in (*_THEIRS, "infos")))
    writing.require_fields(data, "Minari", [f"infos/{name}" for name in moved])
    if ("infos",) in columns or ("reward",) not in columns:
        raise ValueError(
            "Minari needs reward as one array, and infos as a dict; rename or restructure the field"
        )
    episodes = _Episodes(data)
    metadata = _metadata(data, episodes.lengths, episodes.losses)
    writing.accept_losses(episodes.losses, "Minari", lossy)
    metadata |= {"dataset_id": naming.dataset_id(path), MOVED: moved, PADDED: episodes.padded}

    naming.create_namespaces(path)
    with atomic.replacing(path) as new:
        main = new / "data" / "main_data.hdf5"
        main.parent.mkdir(parents=True)
        with atomic.drafting(main) as draft, h5py.File(draft, "w") as file:
            for nbytes in episodes.write(file):
                draft.check()
                progress(nbytes, episodes.nbytes)
        metadata["dataset_size"] = round(main.stat().st_size / 1e6, 1)
        with atomic.drafting(main.with_name("metadata.json")) as draft:
            draft.write(json.dumps(metadata).encode())
        atomic.sync_folder(main.parent)
        atomic.sync_folder(new)


class _Episodes:
    """Where each value goes in an episode's group, and the `losses`: what has no place."""

    def __init__(self, data: Episodes) -> None:
        self._columns, self._offsets, finals, _ = data.parts
        self._finals = finals or {}
        self._names = {path: name_in_file(_their_path(path)) for path in self._columns}
        self.nbytes = sum(column.nbytes for column in self._columns.values())
        self.losses: list[str] = []

        # `infos` has a first row for the reset. Zeros stand in where it is not known.
        labels = nest.flatten(data.per_episode)
        self._resets = {
            path: labels.pop(("reset_infos", *path[1:]))
            for path, column in nest.under(self._columns, "infos").items()
            if _has_rows_like(labels.get(("reset_infos", *path[1:])), column)
        }
        infos = nest.under(self._columns, "infos")
        self.padded = [nest.name_of(path) for path in infos if path not in self._resets]
        if misfits := [path for path in labels if not _fits_attribute(path, labels[path])]:
            self.losses.append(f"the per-episode values {nest.names_of(misfits)}")
        self._attributes = {name_in_file(p): c for p, c in labels.items() if p not in misfits}

        # Without its final observation, a truncated episode's last one has to play that part.
        unknown = ~data.final_obs_known
        self._shortened = unknown & self._columns["truncated",][self._offsets[1:] - 1]
        self.lengths = data.lengths - self._shortened
        if unknown.any():
            self.losses.append(
                f"{np.count_nonzero(unknown)} unknown final observations, so truncated episodes "
                "lose their last step and terminated ones repeat their last observation"
            )

    def write(self, file: h5py.File) -> Iterator[int]:
        """Yields the bytes of each piece once it is written."""
        for number, index in enumerate(np.flatnonzero(self.lengths).tolist()):
            group = file.create_group(f"episode_{number}")
            group.attrs.update(id=number, total_steps=self.lengths[index])
            for name, values in self._attributes.items():
                group.attrs[name] = writing.storable(values[index : index + 1])[0, ...]
            for path in self._columns:
                yield from self._write_array(group, path, index)

    def _write_array(self, group: h5py.Group, path: Path, index: int) -> Iterator[int]:
        column, first, length = self._columns[path], self._offsets[index], self.lengths[index]
        own = slice(index, index + 1)
        before = after = np.zeros((0, *column.shape[1:]), column.dtype)
        if path in self._finals:
            after = self._finals[path][own]
        elif path in self._resets:
            before = self._resets[path][own]
        elif path[0] not in _THEIRS:
            before = np.zeros((1, *column.shape[1:]), column.dtype)
        elif path == ("truncated",) and self._shortened[index]:
            length, after = length - 1, np.ones(1, bool)

        stored, filled, count = None, 0, len(before) + length + len(after)
        for rows in list(writing.row_slices(column, first, first + length)) or [slice(0)]:
            is_last = rows.stop in (0, first + length)
            parts = [before[: 0 if filled else 1], column[rows], after[: 1 if is_last else 0]]
            values = writing.storable(np.concatenate(parts))
            if len(values) == count:  # one call is twice as fast for a small array
                group[self._names[path]] = values
            else:
                shape = (count, *column.shape[1:])
                stored = stored or group.create_dataset(self._names[path], shape, values.dtype)
                stored[filled : filled + len(values)] = values
            filled += len(values)
            yield parts[1].nbytes


def _their_path(path: Path) -> Path:
    if path[0] in _THEIRS:
        return (_THEIRS[str(path[0])], *path[1:])
    return path if path[0] == "infos" else ("infos", *path)


def _has_rows_like(values: Array | None, column: Array) -> bool:
    if values is None or values.shape[1:] != column.shape[1:]:
        return False
    are_both_text = values.dtype.kind == column.dtype.kind == "U"
    return are_both_text or values.dtype == column.dtype


def _fits_attribute(path: Path, values: Array) -> bool:
    if path in DERIVED or (path[0] == "seed" and not (len(path) == 1 and are_seeds(values))):
        return False
    if values.dtype.kind == "U":
        return values.ndim == 1 or row_bytes(values) <= _MOST_ATTRIBUTE_BYTES // 4
    return values.dtype.kind in "biufcS" and 0 < row_bytes(values) <= _MOST_ATTRIBUTE_BYTES


def _metadata(data: Episodes, lengths: Index, losses: list[str]) -> dict[str, Any]:
    metadata = {}
    for key, value in data.metadata.items():
        try:
            metadata[key] = json.loads(json.dumps(value, default=lambda array: array.tolist()))
        except (TypeError, AttributeError, ValueError):
            losses.append(f"the metadata entry {key}")
    for field, key in SPACES.items():
        metadata[key] = space_for(field, data, metadata.get(key))
    has_images = any(_is_image(c) for path, c in data.parts.columns.items() if path[0] in SPACES)
    return metadata | {
        # Minari 0.5.3 reads every image space as JPEG; this way it says that it is too old.
        "minari_version": "0.5.4" if has_images else "0.5.3",
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": int(np.count_nonzero(lengths)),
        "total_steps": int(lengths.sum()),
    }


def _is_image(column: Array) -> bool:
    return column.dtype == np.uint8 and column.ndim in (3, 4) and min(column.shape[1:3]) >= 32
