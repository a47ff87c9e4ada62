"""Minari's HDF5 datasets. Images are written as they are, never as JPEG, which would alter them."""

from __future__ import annotations

import json
import pathlib
from typing import Any

import h5py
import numpy as np

from episodic.formats import atomic, writing
from episodic.formats.containers.hdf5 import name_in_file
from episodic.formats.layouts.minari.reader import MOVED, NAMES, SPACES, space_leaves
from episodic.formats.options import Progress
from episodic.primitives import nest
from episodic.primitives.arrays import Array
from episodic.primitives.checks import range_of
from episodic.primitives.nest import Nest, Path
from episodic.sources.episodes import Episodes

_THEIRS = {ours: theirs for theirs, ours in NAMES.items()} | {"truncated": "truncations"}


def write(path: pathlib.Path, data: Episodes, progress: Progress, lossy: bool) -> None:
    columns, offsets, finals, _ = data.parts
    moved = list(dict.fromkeys(str(p[0]) for p in columns if p[0] not in (*_THEIRS, "infos")))
    writing.require_fields(data, "Minari", [f"infos/{name}" for name in moved])
    if ("infos",) in columns or ("reward",) not in columns:
        raise ValueError(
            "Minari needs reward as one array, and infos as a dict; rename or restructure the field"
        )

    labels = nest.flatten(data.per_episode)
    resets = {
        p: labels.pop(("reset_infos", *p[1:]))
        for p in nest.under(columns, "infos")
        if ("reset_infos", *p[1:]) in labels
    }
    seeds = labels.pop(("seed",), None)
    losses = [f"the per-episode values {nest.names_of(labels)}"] if labels else []
    # Without its final observation, a truncated episode's last observation has to play that part.
    shortened = ~data.final_obs_known & columns["truncated",][offsets[1:] - 1]
    if not data.final_obs_known.all():
        losses.append(
            f"{np.count_nonzero(~data.final_obs_known)} unknown final observations, so truncated "
            "episodes lose their last step and terminated ones repeat their last observation"
        )
    lengths = data.lengths - shortened
    metadata = _metadata(data, path.resolve().name, lengths[lengths > 0], moved, losses)
    writing.accept_losses(losses, "Minari", lossy)

    names = {
        p: name_in_file(
            (_THEIRS[str(p[0])], *p[1:]) if p[0] in _THEIRS else ("infos", *p[p[0] == "infos" :])
        )
        for p in columns
    }
    with atomic.replacing(path) as new:
        (new / "data").mkdir(parents=True)
        with (
            atomic.drafting(new / "data" / "main_data.hdf5") as draft,
            h5py.File(draft, "w") as file,
        ):
            for number, index in enumerate(np.flatnonzero(lengths)):
                group = file.create_group(f"episode_{number}")
                group.attrs.update(
                    {"id": number, "total_steps": lengths[index]}
                    | ({} if seeds is None else {"seed": seeds[index]})
                )
                for name, column in columns.items():
                    values = column[offsets[index] : offsets[index] + lengths[index]]
                    progress(values.nbytes, data.nbytes)
                    if finals and name in finals:
                        values = np.concatenate([values, finals[name][index][None]])
                    elif name in resets:
                        values = np.concatenate([resets[name][index][None], values])
                    elif name == ("truncated",) and shortened[index]:
                        values = np.arange(len(values)) == len(values) - 1
                    group[names[name]] = writing.storable(values)
                draft.check()
        metadata["dataset_size"] = round((new / "data" / "main_data.hdf5").stat().st_size / 1e6, 1)
        with atomic.drafting(new / "data" / "metadata.json") as draft:
            draft.write(json.dumps(metadata).encode())
        atomic.sync_folder(new / "data")
        atomic.sync_folder(new)


def _metadata(
    data: Episodes, name: str, lengths: Array, moved: list[str], losses: list[str]
) -> dict[str, Any]:
    metadata = {}
    for key, value in data.metadata.items():
        try:
            metadata[key] = json.loads(json.dumps(value, default=lambda array: array.tolist()))
        except (TypeError, AttributeError, ValueError):
            losses.append(f"the metadata entry {key}")
    has_images = False
    for field, key in SPACES.items():
        columns = nest.under(data.parts.columns, field)
        has_images |= any(map(_is_image, columns.values()))
        if not _describes(metadata.get(key), columns, field):
            metadata[key] = json.dumps(_space_of(nest.unflatten(columns)[field], field))
    return metadata | {
        "dataset_id": name,
        # Minari 0.5.3 reads every image space as JPEG; this way it says that it is too old.
        "minari_version": "0.5.4" if has_images else "0.5.3",
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": len(lengths),
        "total_steps": int(lengths.sum()),
        MOVED: moved,
    }


def _is_image(column: Array) -> bool:
    return column.dtype == np.uint8 and column.ndim in (3, 4) and min(column.shape[1:3]) >= 32


def _describes(declared: Any, columns: dict[Path, Array], field: str) -> bool:
    """Whether a space from the metadata still fits, as it may not after `map_obs`."""
    if not isinstance(declared, str):
        return False
    spaces = space_leaves(json.loads(declared), (field,))
    return spaces.keys() == columns.keys() and all(_holds(spaces[p], c) for p, c in columns.items())


def _holds(space: dict[str, Any], column: Array) -> bool:
    if space["type"] != "Box":
        return column.dtype.kind != "f" and (space["type"] != "Discrete" or column.ndim == 1)
    if tuple(space["shape"]) != column.shape[1:] or space["dtype"] != column.dtype.name:
        return False
    return not len(column) or bool(
        (column.min(0) >= space["low"]).all() and (column.max(0) <= space["high"]).all()
    )


def _space_of(values: Nest, field: str) -> dict[str, Any]:
    """Integer actions are Discrete over the values seen. All else is as wide as its dtype."""
    if isinstance(values, dict):
        return {
            "type": "Dict",
            "subspaces": {key: _space_of(child, field) for key, child in values.items()},
        }
    if isinstance(values, tuple):
        return {"type": "Tuple", "subspaces": [_space_of(child, field) for child in values]}
    dtype, shape = values.dtype, values.shape[1:]
    if dtype.kind == "U" and not shape:
        characters = "".join(sorted(set("".join(np.unique(values).tolist()))))
        return {
            "type": "Text",
            "min_length": 0,
            "max_length": dtype.itemsize // 4,
            "charset": characters,
        }
    if dtype.kind not in "biuf":
        raise ValueError(f"Minari has no space for {field} of dtype {dtype}")
    if field == "action" and dtype.kind in "iu" and not shape:
        start = int(values.min(initial=0))
        return {
            "type": "Discrete",
            "dtype": dtype.name,
            "start": start,
            "n": int(values.max(initial=0)) - start + 1,
        }
    low, high = (np.full(shape, bound, dtype).tolist() for bound in range_of(dtype))
    return {"type": "Box", "dtype": dtype.name, "shape": list(shape), "low": low, "high": high}
