"""`data/<key>` has a row for each step of all the episodes, and `meta/episode_ends` says where each
stops. Nothing marks a key as an observation."""

from __future__ import annotations

import pathlib
from typing import Any

import numpy as np

from episodic.formats.containers import zarr, zarr_files
from episodic.formats.containers.hdf5_names import plain
from episodic.formats.evidence import Evidence
from episodic.formats.layouts.diffusion_policy import videos
from episodic.formats.options import LoadOptions
from episodic.formats.reading import fields
from episodic.formats.stored import Rows, Stored
from episodic.primitives import nest
from episodic.primitives.arrays import INT, Index, offsets_of, ranges
from episodic.primitives.nest import Path
from episodic.sources.episodes import Episodes

_ENDS = "meta/episode_ends"
_BESIDE_VIDEOS = "replay_buffer.zarr"  # the store's name in a recording of a real robot


def _folder(evidence: Evidence) -> pathlib.Path | None:
    folders = (evidence.path, evidence.path / _BESIDE_VIDEOS) if evidence.is_folder else ()
    return next((folder for folder in folders if (folder / _ENDS).is_dir()), None)


def _prefixes(evidence: Evidence) -> list[str]:
    """The folders of the stores in a zip. That of a store which is the zip itself is empty."""
    names = evidence.zip.namelist() if evidence.is_zip else []
    starts = (name.partition(f"{_ENDS}/")[0] for name in names if f"/{_ENDS}/" in f"/{name}")
    return [start for start in dict.fromkeys(starts) if not start.startswith("__MACOSX/")]


def resembles(evidence: Evidence) -> bool:
    return _folder(evidence) is not None or bool(_prefixes(evidence))


def _files(evidence: Evidence) -> zarr_files.Files:
    if folder := _folder(evidence):
        return zarr_files.Folder(folder)
    prefix, *others = _prefixes(evidence)
    if others:
        raise ValueError(f"it holds {1 + len(others)} zarr stores; unpack it, and pass one of them")
    return zarr_files.Zip(evidence.path, evidence.zip, prefix)


def read(evidence: Evidence, options: LoadOptions) -> Episodes:
    files = _files(evidence)
    if files.size(f"{_ENDS}/zarr.json") is not None:
        raise ValueError("it is in zarr's format 3; write it with zarr_format=2")
    labels = {path: name for path, name in files.arrays("meta").items() if name != _ENDS}
    offsets = _offsets(options.read_one(zarr.ZarrArray(files, _ENDS)))
    names: dict[Path, str] = {
        path if path[0] == "action" else ("obs", *path): name
        for path, name in files.arrays("data").items()
    }
    if not names:
        raise ValueError("it has no array under data/; download or copy the store again")
    cameras = videos.cameras(evidence) if _folder(evidence) != evidence.path else {}
    wanted = options.wanted(cameras | names)
    arrays = {path: zarr.ZarrArray(files, names[path]) for path in wanted if path in names}
    for array in arrays.values():
        if array.shape[:1] != (offsets[-1],):
            raise ValueError(
                f"{array.name} has shape {array.shape}, but the last episode ends at row "
                f"{offsets[-1]:,}"
            )

    chosen = options.indices_to_read(len(offsets) - 1)
    starts, lengths = offsets[chosen], np.diff(offsets)[chosen]
    runs = list(zip(starts.tolist(), (starts + lengths).tolist()))
    if options.episodes is None:
        runs = [(0, int(offsets[-1]))]
    frames = {path: array for path, array in arrays.items() if array.holds_frames}
    options.reserve([Stored("its steps", (int(lengths.sum()), 1 + len(frames)), INT)])
    columns: dict[Path, Any] = options.read(
        {path: Rows(array, runs) for path, array in arrays.items() if path not in frames}
    )
    for path, array in frames.items():
        columns[path] = array.frames(ranges(starts, lengths), options)
    if filmed := [path for path in wanted if path not in names]:
        times = options.read_one(Rows(zarr.ZarrArray(files, "data/timestamp"), runs))
        for path in filmed:
            columns[path] = videos.column(
                evidence.path, cameras[path], chosen, times, lengths, options
            )

    others = options.read({path: zarr.ZarrArray(files, name) for path, name in labels.items()})
    per_episode = {p: a[chosen] for p, a in others.items() if a.shape[:1] == (len(offsets) - 1,)}
    about = {path: plain(array) for path, array in others.items() if path not in per_episode}
    return fields.as_episodes(
        {path: columns[path] for path in wanted} | {("terminated",): np.zeros(lengths.sum(), bool)},
        offsets_of(lengths),
        metadata=files.attributes() | files.attributes("meta/") | nest.unflatten(about),
        per_episode=nest.unflatten(per_episode),
    )


def _offsets(ends: Any) -> Index:
    if ends.ndim != 1 or ends.dtype.kind not in "iu":
        raise ValueError(f"{_ENDS} must be integers [E], not {ends.dtype}{list(ends.shape)}")
    offsets = np.append(0, ends.astype(INT))
    if (empty := offsets[1:] <= offsets[:-1]).any():
        raise ValueError(f"{_ENDS} must increase, but episode {empty.argmax()} has no steps")
    return offsets
