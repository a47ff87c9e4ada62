"""Minari's HDF5 datasets."""

from __future__ import annotations

import io
import json
import math
import pathlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from episodic.formats.containers.hdf5 import Group, checked
from episodic.formats.evidence import Evidence
from episodic.formats.options import LoadOptions
from episodic.formats.reading import fields, grouped
from episodic.formats.stored import Stored
from episodic.primitives import nest
from episodic.primitives.arrays import Array
from episodic.primitives.extras import needing
from episodic.primitives.nest import Path
from episodic.sources import assemble
from episodic.sources.episodes import Episodes

NAMES = {
    "observations": "obs",
    "actions": "action",
    "rewards": "reward",
    "terminations": "terminated",
}
_FLAGS = ("terminations", "truncations")  # a group is an episode, so truncations say nothing new
SPACES = {"obs": "observation_space", "action": "action_space"}
MOVED = "fields_in_infos"  # in the metadata: our extra fields, which Minari only holds in `infos`


def _main_file(evidence: Evidence) -> pathlib.Path:
    """From a dataset's folder, its data folder, its metadata.json, or the file itself."""
    path = evidence.path
    folder = path.parent if path.name == "metadata.json" else path
    candidates = (folder / "main_data.hdf5", folder / "data" / "main_data.hdf5")
    return next((file for file in candidates if file.is_file()), path)


def _has_metadata(main_file: pathlib.Path) -> bool:
    return main_file.name == "main_data.hdf5" and main_file.with_name("metadata.json").is_file()


def resembles(evidence: Evidence) -> bool:
    main = evidence.at(_main_file(evidence))
    return _has_metadata(main.path) or (main.is_hdf5 and main.hdf5.root.has_numbered("episode_"))


def read(evidence: Evidence, options: LoadOptions) -> Episodes:
    main = _main_file(evidence)
    file = evidence.at(main).hdf5
    metadata = dict(evidence.json(main.with_name("metadata.json"))) if _has_metadata(main) else {}
    metadata = file.attributes() | metadata  # before 0.5.0, it was all in the attributes
    moved = metadata.pop(MOVED, [])
    groups = grouped.episode_groups(file.root, re.compile(r"episode_\d+").fullmatch, options)
    if options.episodes is None and metadata.get("total_episodes", len(groups)) != len(groups):
        raise ValueError(
            f"it is incomplete: its metadata counts {metadata['total_episodes']} episodes, but it "
            f"holds {len(groups)}"
        )
    declared = {
        path: space
        for field, key in SPACES.items()
        if key in metadata
        for path, space in space_leaves(json.loads(metadata[key]), (field,)).items()
    }

    def as_fields(arrays: grouped.Arrays) -> grouped.Arrays:
        if moved:
            arrays = {
                p[1:] if p[0] == "infos" and p[1:2] and p[1] in moved else p: array
                for p, array in arrays.items()
            }
        return {p: _decoded(a, declared.get(p)) for p, a in fields.renamed(arrays, NAMES).items()}

    spare: dict[object, int] = {"obs": grouped.LAST, "infos": grouped.FIRST}  # the reset's info
    ends = _arrays_of_each(groups.values(), lambda key: key == "terminations")
    flags = {
        name: _terminations(name, groups[name], each, options) for name, each in zip(groups, ends)
    }
    lengths = {name: len(terminated) for name, terminated in flags.items()}
    episodes = _arrays_of_each(groups.values(), lambda key: key not in _FLAGS)
    columns, offsets, spares = grouped.join(
        map(as_fields, episodes), lengths, options, lambda path: spare.get(path[0])
    )
    if flags:
        columns["terminated",] = np.concatenate(list(flags.values()))
    finals = nest.under(spares, "obs")
    if finals.keys() != nest.under(columns, "obs").keys():
        raise ValueError("observations must have one row more than their episode has steps")
    labels = nest.unflatten(
        {("reset_infos", *p[1:]): c for p, c in nest.under(spares, "infos").items()}
    )
    return fields.as_episodes(
        columns, offsets, finals, metadata=metadata, per_episode=labels | _seeds(groups.values())
    )


def _arrays_of_each(
    groups: Iterable[Group], wanted: Callable[[object], bool]
) -> Iterator[grouped.Arrays]:
    opened = grouped.ahead(group.unchecked(filter(wanted, group.links)) for group in groups)
    return grouped.ahead(map(checked, opened))


def _terminations(name: str, group: Group, arrays: grouped.Arrays, options: LoadOptions) -> Array:
    fields.require(zip(group.links), NAMES, name)
    stored = arrays.get(("terminations",))
    if stored is None or not stored.shape:
        raise ValueError(f"{name}/terminations must be an array with a row for each step")
    return assemble.flag_column(stored.name, options.read({0: stored})[0])


def space_leaves(space: dict[str, Any], path: Path) -> dict[Path, dict[str, Any]]:
    """The spaces inside a serialized Dict or Tuple space, by path."""
    children = space.get("subspaces")
    if children is None:
        return {path: space}
    pairs = children.items() if isinstance(children, dict) else enumerate(children)
    return {
        p: leaf for key, child in pairs for p, leaf in space_leaves(child, (*path, key)).items()
    }


def _seeds(groups: Iterable[Group]) -> dict[str, Array]:
    seeds = []
    for group in groups:
        seed = group.number("seed")
        if not isinstance(seed, int) or seed < 0:
            return {}
        seeds.append(seed)
    return {"seed": np.array(seeds, np.uint64)} if seeds else {}


def _decoded(array: Stored, space: dict[str, Any] | None) -> Stored:
    """An image space whose stored rows have another shape holds one JPEG file in each row."""
    shape = tuple(space.get("shape", ())) if space and space.get("dtype") == "uint8" else ()
    return _Jpegs(array, shape) if len(shape) > 1 and array.shape[1:] != shape else array


class _Jpegs(Stored):
    def __init__(self, files: Stored, shape: tuple[int, ...]) -> None:
        if not all(isinstance(size, int) and size > 0 for size in shape):
            raise ValueError(f"the space of {files.name} has the shape {shape}")
        self._files, self.name = files, files.name
        self.shape, self.dtype = (*files.shape[:1], *shape), np.dtype(np.uint8)

    @property
    def nbytes(self) -> int:
        return max(math.prod(self.shape), self._files.nbytes)

    def read_into(self, out: Array) -> None:
        with needing("jpeg"):
            from PIL import Image
        for frame, file in zip(out, self._files.read()):
            with Image.open(io.BytesIO(file.tobytes()), formats=["JPEG"]) as image:
                if (image.height, image.width) != frame.shape[:2]:
                    raise ValueError(
                        f"a frame is {image.size}, but its space has shape {frame.shape}"
                    )
                frame[...] = np.asarray(image).reshape(frame.shape)
