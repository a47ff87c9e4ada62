"""From a file's own keys to our fields."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from episodic.formats.containers.hdf5_arrays import Dataset, Strings
from episodic.formats.containers.hdf5_names import plain
from episodic.formats.options import Item, LoadOptions
from episodic.formats.stored import Stored
from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index
from episodic.primitives.nest import Nest, Path
from episodic.sources.episodes import Episodes

_ONE_NUMBER_A_STEP = [("reward",), ("discount",), ("terminated",), ("truncated",)]


def require(arrays: Iterable[Path], keys: Iterable[str], what: str) -> None:
    present = dict.fromkeys(path[:1] for path in arrays)
    missing = [key for key in keys if (key,) not in present]
    if missing:
        raise ValueError(f"{what} needs {', '.join(missing)}, but has {nest.names_of(present)}")


def renamed(arrays: Mapping[Path, Item], names: Mapping[str, str]) -> dict[Path, Item]:
    """With the top-level keys translated. The others stay as they are."""
    present = {path[0] for path in arrays}
    for theirs, ours in names.items():
        if theirs in present and ours in present and ours not in names:
            raise ValueError(f"it has both {theirs} and {ours}, which would be the same field")
    return {(names.get(str(path[0]), path[0]), *path[1:]): array for path, array in arrays.items()}


def _is_text_of_varying_length(array: Stored) -> bool:
    return isinstance(array, Dataset) and array.vlen in (str, bytes)


def is_readable(array: Stored) -> bool:
    return array.dtype.kind in "biufcSU" or _is_text_of_varying_length(array)


def as_field(array: Stored, options: LoadOptions) -> Stored:
    """The same array, if a column can hold it. Text of varying length becomes fixed-width."""
    if array.dtype.kind in "biufcSU":
        return array
    if _is_text_of_varying_length(array):
        return Strings(options.read_one(array), array.name)
    what = "pickled or variable-length objects" if array.dtype.hasobject else array.dtype
    raise ValueError(f"{array.name} holds {what}, not numbers or text; leave it out with fields=")


def common_rows(arrays: Iterable[Stored]) -> int:
    """The number of rows, from the headers, which every array must have."""
    counts = {array.name: array.shape[0] if array.shape else 0 for array in arrays}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise ValueError(
            f"its arrays must have the same number of rows, but {listed}; fields= can leave "
            "some out"
        )
    return next(iter(counts.values()), 0)


def read_metadata(arrays: Mapping[Path, Stored], options: LoadOptions) -> dict[str, Any]:
    """A nest of plain values and arrays."""
    values = {
        path: None if getattr(arrays[path], "is_null", False) else plain(value)
        for path, value in options.read(arrays).items()
    }
    return nest.unflatten(values)


def read_rows(arrays: Mapping[Path, Stored], rows: Index, options: LoadOptions) -> dict[str, Nest]:
    """For `per_episode`: these rows of arrays that have one for each episode of the file."""
    columns = options.read({path: as_field(array, options) for path, array in arrays.items()})
    return nest.unflatten({path: column[rows] for path, column in columns.items()})


def final_rows(finals: Mapping[Path, Array]) -> dict[str, Nest]:
    """For `per_episode`: what else lay in the rows of the final observations."""
    return nest.unflatten(
        {
            ("final", *path): rows
            for path, rows in finals.items()
            if path[0] not in ("obs", "action")
        }
    )


def one_number_a_step(column: Array) -> Array:
    """[N] from [N, 1] or [N, 1, 1]. Any other shape stays."""
    return column.reshape(len(column)) if set(column.shape[1:]) == {1} else column


def as_episodes(
    columns: Mapping[Path, Array],
    offsets: Index,
    finals: Mapping[Path, Array] | None = None,
    known: Array | None = None,
    *,
    metadata: Mapping[str, Any] | None = None,
    per_episode: Mapping[str, Nest] | None = None,
) -> Episodes:
    """The `Episodes` constructor, after the shapes are settled. Every reader ends here.

    A reward, a discount or a flag of shape [N, 1] becomes [N], or it would broadcast in a loss.
    Text observations become as wide as the longest final one.
    """
    settled = {
        p: one_number_a_step(c) if p in _ONE_NUMBER_A_STEP else c for p, c in columns.items()
    }
    for path, final in (finals or {}).items():
        if path in settled and final.dtype.kind in "SU" and settled[path].dtype.kind in "SU":
            wide = np.promote_types(final.dtype, settled[path].dtype)
            settled[path] = settled[path].astype(wide, copy=False)
    return Episodes(settled, offsets, finals, known, metadata=metadata, per_episode=per_episode)
