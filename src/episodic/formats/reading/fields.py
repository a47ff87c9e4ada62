"""From a file's own keys to our fields."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from episodic.formats.containers.hdf5 import Dataset, Strings
from episodic.formats.options import LoadOptions
from episodic.formats.stored import Stored
from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index, pieces
from episodic.primitives.nest import Nest, Path
from episodic.sources.episodes import Episodes

_ONE_NUMBER_A_STEP = [("reward",), ("discount",), ("terminated",), ("truncated",)]


def require(arrays: Iterable[Path], keys: Iterable[str], what: str) -> None:
    present = dict.fromkeys(path[:1] for path in arrays)
    missing = [key for key in keys if (key,) not in present]
    if missing:
        raise ValueError(f"{what} needs {', '.join(missing)}, but has {nest.names_of(present)}")


def renamed(arrays: Mapping[Path, Stored], names: Mapping[str, str]) -> dict[Path, Stored]:
    """With the top-level keys translated. The others stay as they are."""
    present = {path[0] for path in arrays}
    for theirs, ours in names.items():
        if theirs in present and ours in present and ours not in names:
            raise ValueError(f"it has both {theirs} and {ours}, which would be the same field")
    return {(names.get(str(path[0]), path[0]), *path[1:]): array for path, array in arrays.items()}


def as_field(array: Stored, options: LoadOptions) -> Stored:
    """The same array, if a column can hold it. Text of varying length becomes fixed-width."""
    if isinstance(array, Dataset) and array.vlen in (str, bytes):
        return Strings(options.read_one(array), array.name)
    if array.dtype.kind not in "biufcSU":
        what = "pickled or variable-length objects" if array.dtype.hasobject else array.dtype
        raise ValueError(
            f"{array.name} holds {what}, not numbers or text; leave it out with fields="
        )
    return array


def common_rows(arrays: Iterable[Stored]) -> int:
    """The number of rows, from the headers, which every array must have."""
    counts = {array.name: array.shape[0] if array.shape else 0 for array in arrays}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise ValueError(f"its arrays must have the same number of rows, but {listed}")
    return next(iter(counts.values()), 0)


def compacted(column: Array, keep: Array) -> Array:
    """`column[keep]` for a mask, moved up in place so that nothing is held twice."""
    filled = 0
    for rows in pieces(column):
        kept = column[rows][keep[rows]]
        column[filled : filled + len(kept)] = kept
        filled += len(kept)
    return column[:filled]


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
    """
    settled = dict(columns)
    for path in _ONE_NUMBER_A_STEP:
        while path in settled and settled[path].shape[1:] and settled[path].shape[-1] == 1:
            settled[path] = settled[path][..., 0]
    return Episodes(settled, offsets, finals, known, metadata=metadata, per_episode=per_episode)


def note_unflagged_tail(options: LoadOptions, rows: int) -> None:
    options.note(
        "unflagged_tail",
        f"the last {rows:,} rows have no end flag, and are read as a truncated episode",
        "If recording was cut off, data[:-1] leaves it out.",
    )
