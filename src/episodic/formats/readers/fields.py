"""From a file's own keys to our fields."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from episodic.formats.containers.hdf5 import Dataset, Strings
from episodic.formats.intake import Intake, Stored
from episodic.primitives import nest
from episodic.primitives.arrays import Array
from episodic.primitives.nest import Path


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


def as_field(array: Stored, intake: Intake) -> Stored:
    """The same array, if a column can hold it. Text of varying length becomes fixed-width."""
    if isinstance(array, Dataset) and array.vlen in (str, bytes):
        return Strings(intake.read({0: array})[0], array.name)
    if array.dtype.kind not in "biufcSU":
        what = "pickled or variable-length objects" if array.dtype.hasobject else array.dtype
        raise ValueError(
            f"{array.name} holds {what}, not numbers or text; leave it out with fields="
        )
    return array


def squeezed(columns: dict[Path, Array], *names: str) -> dict[Path, Array]:
    """With the named columns [N, 1] as [N]."""
    narrow = [(name,) for name in names if (name,) in columns and columns[name,].shape[1:] == (1,)]
    return columns | {path: columns[path][:, 0] for path in narrow}


def common_rows(arrays: Iterable[Stored]) -> int:
    """The number of rows, from the headers, which every array must have."""
    counts = {array.name: array.shape[0] if array.shape else 0 for array in arrays}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise ValueError(f"its arrays must have the same number of rows, but {listed}")
    return next(iter(counts.values()), 0)
