"""The shapes and dtypes of a buffer's fields, and writers that hold every value to them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import Array, as_records
from episodic.primitives.checks import as_array, conform, finite
from episodic.primitives.nest import Nest, Path
from episodic.primitives.ragged import Ragged

Writer: TypeAlias = Callable[[Any, Any], None]  # (rows, value)
REWARD = ("reward",)
_NOT_EXTRAS = ("terminated", "truncated", "final_obs")


class Spec(NamedTuple):
    """The shape of one value, with no batch axis, and its dtype."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def declared_specs(spec: Any, path: Path = ()) -> dict[Path, Spec]:
    """The leaves of a nest of anything with `.shape` and `.dtype`, such as Gymnasium's spaces."""
    if spec is Ragged:
        raise ValueError(
            f"{nest.name_of(path)} is a Ragged, which has no fixed shape; make the bandit with "
            "padded=True"
        )
    if getattr(spec, "shape", None) is not None and getattr(spec, "dtype", None) is not None:
        return {path: _numeric(path, tuple(map(int, spec.shape)), np.dtype(spec.dtype))}
    if not isinstance(spec, Mapping | Sequence) or isinstance(spec, str):
        raise ValueError(
            f"{nest.name_of(path) or 'spec'} is a {type(spec).__name__}, which has no fixed shape "
            "and dtype; use arrays or Box, Discrete, MultiDiscrete, MultiBinary, Dict and Tuple"
        )
    keys = nest.flatten(
        dict.fromkeys(spec) if isinstance(spec, Mapping) else (None,) * len(spec), path
    )
    leaves: dict[Path, Spec] = {}
    for child in keys:
        leaves |= declared_specs(spec[child[-1]], child)  # type: ignore[index]
    return leaves


def completed_specs(
    known: dict[Path, Spec], fields: Mapping[str, Nest], lead: tuple[int, ...]
) -> dict[Path, Spec]:
    """`known`, and specs for the other fields as these first values show them."""
    specs = dict(known)
    settled = {path[0] for path in known}
    for path, leaf in nest.flatten(fields).items():
        if path[0] in settled:
            continue
        array = as_array(nest.name_of(path), leaf)
        if path[0] == "reward":
            specs[REWARD] = Spec((), np.dtype(np.float32))
        elif array.shape[: len(lead)] == lead:
            specs[path] = _numeric(path, array.shape[len(lead) :], array.dtype)
        else:
            raise ValueError(
                f"{nest.name_of(path)} has shape {array.shape}; "
                f"give one row for each of the {lead[0]} environments"
            )
    return specs


def _numeric(path: Path, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Spec:
    if dtype.kind not in "biufc":
        raise ValueError(f"{nest.name_of(path)} is {dtype}; a buffer holds numbers and booleans")
    if path and path[0] in _NOT_EXTRAS:
        raise ValueError(f"{path[0]} is the buffer's own; give the field another name")
    return Spec(shape, dtype.newbyteorder("="))


def conformed(path: Path, value: Any, column: Array, lead: tuple[int, ...]) -> Array:
    """`value` as rows for `column`, or an error that names the field."""
    name = nest.name_of(path)
    if path[0] != "reward":
        return conform(name, value, column.dtype, lead + column.shape[1:])
    with np.errstate(over="ignore"):
        return finite(name, conform(name, value, column.dtype, lead + column.shape[1:]))


def conformed_leaves(
    leaves: dict[Path, Any], columns: dict[Path, Array], lead: tuple[int, ...], where: str
) -> dict[Path, Array]:
    if leaves.keys() != columns.keys():
        nest.require_same_paths(columns, leaves, where)
    return {path: conformed(path, leaves[path], columns[path], lead) for path in columns}


def writer(columns: dict[Path, Array], path: Path, lead: tuple[int, ...]) -> Writer:
    """A function that checks the value at `path` and writes it to rows.

    Each writer is made for its column, so a value that is already right costs a few comparisons.
    Any other value goes through `conformed`, which casts it or refuses it.
    """
    if path not in columns:
        return _nest_writer(columns, path, lead)
    column = columns[path]
    if lead or column.ndim > 1:
        return _array_writer(path, column, lead)
    return _number_writer(path, column)


def _nest_writer(columns: dict[Path, Array], path: Path, lead: tuple[int, ...]) -> Writer:
    paths = [leaf for leaf in columns if leaf[: len(path)] == path]
    keys = dict.fromkeys(leaf[len(path)] for leaf in paths).keys()
    children = [(key, writer(columns, (*path, key), lead)) for key in keys]
    is_tuple = 0 in keys

    def write(rows: Any, value: Any) -> None:
        if (
            (type(value) is not tuple or len(value) != len(keys))
            if is_tuple
            else (type(value) is not dict or value.keys() != keys)
        ):
            nest.require_same_paths(paths, nest.flatten(value, path), "the step")
        for key, child in children:
            child(rows, value[key])

    return write


def _array_writer(path: Path, column: Array, lead: tuple[int, ...]) -> Writer:
    dtype, shape, name = column.dtype, lead + column.shape[1:], nest.name_of(path)
    is_reward, ndarray = path[0] == "reward", np.ndarray
    records = as_records(column) if lead and column.ndim > 1 and column.size and lead[0] else None
    record = None if records is None else records.dtype

    def write(rows: Any, value: Any) -> None:
        if (
            type(value) is not ndarray
            or value.shape != shape
            or (value.dtype is not dtype and value.dtype != dtype)
        ):
            value = conformed(path, value, column, lead)
        elif is_reward:
            finite(name, value)
        if records is None:
            column[rows] = value
        else:
            records[rows] = np.frombuffer(value.ravel(), record)

    return write


def _number_writer(path: Path, column: Array) -> Writer:
    dtype = column.dtype
    types: set[type] = {dtype.type, bool}
    low, high = 0.0, 1.0
    if dtype.kind == "f":
        types |= {float, int, np.float64}
        high = float(np.finfo(dtype).max)
        low = -high
    elif dtype.kind in "iu":
        types |= {int, np.int64}
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    elif dtype.kind == "c":
        types, low, high = set(), -math.inf, math.inf

    def write(rows: Any, value: Any) -> None:
        if type(value) not in types or not low <= value <= high:
            value = conformed(path, value, column, ())
        column[rows] = value

    return write


class StepWriters(NamedTuple):
    obs: Writer
    action: Writer
    reward: Writer
    extras: Writer
    has_extras: bool

    @classmethod
    def of(cls, columns: dict[Path, Array], lead: tuple[int, ...]) -> StepWriters:
        own = ("obs", "action", "reward")
        extras = {path: column for path, column in columns.items() if path[0] not in own}
        obs, action, reward = (writer(columns, (name,), lead) for name in own)
        return cls(obs, action, reward, writer(extras, (), lead), bool(extras))
