"""The folders of ALOHA and ACT: a file for each episode, whose row t holds an observation and the
action taken on it. There are no rewards or flags, and the last observation is dropped."""

from __future__ import annotations

import pathlib
import re
from typing import Any

import numpy as np

from episodic.formats.containers import folders, hdf5_rows
from episodic.formats.containers.hdf5 import Hdf5
from episodic.formats.errors import blaming
from episodic.formats.evidence import Evidence
from episodic.formats.options import LoadOptions
from episodic.formats.reading import fields
from episodic.formats.reading.per_episode import PerEpisode
from episodic.formats.reading.usual_names import BOUNDARY_NAMES, USUAL_NAMES
from episodic.formats.record import Format
from episodic.formats.stored import Stored
from episodic.primitives import nest
from episodic.sources.episodes import Episodes
from episodic.storage.frames.blob_store import BlobStore
from episodic.storage.frames.codecs import Raw
from episodic.storage.frames.column import FrameColumn
from episodic.storage.frames.foreign_codecs import Deflate, picture_shape
from episodic.storage.frames.images import Jpeg

_EPISODE = re.compile(r"episode_[0-9]+\.(hdf5|h5)")
_OPENCV_JPEG = Jpeg(bgr=True)  # ACT writes and reads with OpenCV, and never swaps the channels


def _files(evidence: Evidence) -> list[pathlib.Path]:
    if not evidence.is_folder:
        return [evidence.path]
    return [evidence.path / name for name in evidence.names if _EPISODE.fullmatch(name)]


def _has_aloha_keys(file: Evidence) -> bool:
    observations = file.hdf5.root.open("observations") if file.is_hdf5 else None
    return "qpos" in getattr(observations, "links", ()) and file.has_keys("action")


def resembles(evidence: Evidence) -> bool:
    return bool(_files(evidence)) if evidence.is_folder else _has_aloha_keys(evidence)


def doubt(evidence: Evidence) -> str | None:
    """The first file is judged here, and each of the others as it is read."""
    first = evidence.at(_files(evidence)[0])
    with blaming(first.path.name):
        if first.is_hdf5 and not _has_aloha_keys(first):
            return "In ALOHA's layout, each file has action and observations/qpos."
        if any(first.has_keys(key) for key in (*BOUNDARY_NAMES, *USUAL_NAMES["next_obs"])):
            return (
                "If each file is one episode, whose row t holds the action taken on it, pass "
                'format="aloha".'
            )
    return None


def read(evidence: Evidence, options: LoadOptions) -> Episodes:
    episodes = []
    for path in options.chosen(_files(evidence)):
        with blaming(path.name), Evidence(path) as file:
            folders.require_content(path)
            episodes.append(_episode(file, options))
            _require_same_fields(episodes[0], episodes[-1])
    return Episodes.concatenate(episodes)


def _require_same_fields(first: Episodes, episode: Episodes) -> None:
    where = "unlike the first episode (see fields=), it"
    nest.require_same_paths(first.parts.columns, episode.parts.columns, where)


def _episode(file: Evidence, options: LoadOptions) -> Episodes:
    fields.require(zip(file.hdf5.root), ["action", "observations"], "an ALOHA episode")
    arrays = fields.renamed(file.arrays, {"observations": "obs"})
    arrays.pop(("compress_len",), None)  # decoders find the end of a JPEG by themselves
    length = fields.common_rows(nest.under(arrays, "action").values())
    own = {
        path: arrays.pop(path)
        for path in list(arrays)
        if _is_of_episode(path, arrays[path], length)
    }
    wanted = {path: arrays[path] for path in options.wanted(arrays)}
    fields.common_rows([*wanted.values(), *nest.under(arrays, "action").values()])
    if length == 0:
        raise ValueError("it has no steps; leave it out with episodes=")
    options.reserve([Stored("its steps", (length,), np.dtype(np.int64))])  # a key for each
    columns: dict[Any, Any] = {
        path: _frames(file.hdf5, array, options)
        if _is_camera(path, array)
        else options.read_one(fields.as_field(array, options))
        for path, array in wanted.items()
    }
    labels = PerEpisode(1, options)
    labels.add_arrays(0, own)
    return fields.as_episodes(
        columns | {("terminated",): columns.get(("terminated",), np.zeros(length, bool))},
        np.array([0, length]),
        metadata=file.attributes,
        per_episode=labels.arrays() | {"name": np.array([file.path.name])},
    )


def _is_of_episode(path: nest.Path, array: Stored, length: int) -> bool:
    """Forks of the recorder add single values, such as an instruction."""
    return path[0] != "obs" and array.shape[:1] != (length,) and array.shape[:1] in ((), (1,))


def _is_camera(path: nest.Path, array: Stored) -> bool:
    is_picture = len(array.shape) > 2 and array.dtype.kind in "iuf"
    is_file = array.dtype == np.uint8 and len(array.shape) == 2
    is_file |= getattr(array, "vlen", None) == np.uint8
    return path[0] == "obs" and "images" in str(path[1:2]) and (is_picture or is_file)


def _frames(file: Hdf5, array: Stored, options: LoadOptions) -> FrameColumn:
    if len(array.shape) <= 2:
        blobs = hdf5_rows.plain_rows(file, array, options)
        with blaming(array.name):
            [first] = blobs.read(np.array([1]))
            store = BlobStore(blobs, _OPENCV_JPEG, picture_shape(first), np.uint8)
            store.read(np.array([1]))
    elif deflated := hdf5_rows.deflated_rows(file, array):
        store = BlobStore(deflated, Deflate(), array.shape[1:], array.dtype)
    else:
        blobs = hdf5_rows.plain_rows(file, array, options)
        store = BlobStore(blobs, Raw(), array.shape[1:], array.dtype)
    return FrameColumn(np.arange(1, store.count + 1), store)


FORMAT = Format(name="aloha", resembles=resembles, doubt=doubt, read=read)
