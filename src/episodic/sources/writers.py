"""Functions that check one field of a step and write it to its rows.

Each is made for its column, so a value that is already right costs a few comparisons. Any other
value goes through `conformed`, which casts it or refuses it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import Array, as_records, has_false
from episodic.primitives.checks import range_of
from episodic.primitives.nest import Nest, Path
from episodic.sources.schema import OWN, conformed

Writer: TypeAlias = Callable[[Any, Any], None]  # (one row as an int, or rows; the value)
StepWriter: TypeAlias = Callable[[Any, Any, Nest, Nest, Any, dict[str, Nest]], None]


class StepWriters(NamedTuple):
    obs: Writer
    write: StepWriter

    @classmethod
    def of(cls, columns: dict[Path, Array], lead: tuple[int, ...]) -> StepWriters:
        """For inputs with this leading shape."""
        others = {path: column for path, column in columns.items() if path[0] not in OWN}
        write_action, write_obs, write_reward = (_writer(columns, (name,), lead) for name in OWN)
        write_extras = _writer(others, (), lead)

        def write(
            rows: Any, obs_rows: Any, action: Nest, obs: Nest, reward: Any, extras: dict[str, Nest]
        ) -> None:
            write_obs(obs_rows, obs)
            write_action(rows, action)
            write_reward(rows, reward)
            if extras or others:
                write_extras(rows, extras)

        return cls(write_obs, write)


def _writer(columns: dict[Path, Array], path: Path, lead: tuple[int, ...]) -> Writer:
    if path not in columns:
        return _nest_writer(columns, path, lead)
    column = columns[path]
    general = _array_writer(path, column, lead)
    if lead or column.dtype.char not in "?bBhHiIlLqQfd" or not column.size:
        return general
    if column.ndim == 1:
        return _number_writer(column, general)
    return _vector_writer(column, general) if column.ndim == 2 and path[0] != "reward" else general


def _nest_writer(columns: dict[Path, Array], path: Path, lead: tuple[int, ...]) -> Writer:
    paths = [leaf for leaf in columns if leaf[: len(path)] == path]
    keys = dict.fromkeys(leaf[len(path)] for leaf in paths).keys()
    children = [(key, _writer(columns, (*path, key), lead)) for key in keys]
    kind: Any = tuple if 0 in keys else dict

    def write(rows: Any, value: Any) -> None:
        if type(value) is not kind or (
            value.keys() != keys if kind is dict else len(value) != len(keys)
        ):
            nest.require_same_paths(paths, nest.flatten(value, path), "the step")
        for key, child in children:
            child(rows, value[key])

    return write


def _array_writer(path: Path, column: Array, lead: tuple[int, ...]) -> Writer:
    dtype, shape, is_reward = column.dtype, lead + column.shape[1:], path[0] == "reward"
    records = as_records(column) if lead and lead[0] and column.size else column
    record, ndarray = records.dtype, np.ndarray

    def write(rows: Any, value: Any) -> None:
        if (
            type(value) is not ndarray
            or value.shape != shape
            or (value.dtype is not dtype and value.dtype != dtype)
            or (is_reward and has_false(np.isfinite(value)))
        ):
            value = conformed(path, value, column, lead)
        if type(rows) is int:
            column[rows] = value[0] if lead else value
        elif column.ndim == 1 or records is column:
            column[rows] = value
        else:
            records[rows] = np.frombuffer(value.ravel(), record)

    return write


def _vector_writer(column: Array, general: Writer) -> Writer:
    """A memoryview checks the shape and the dtype as it copies, in half of NumPy's time."""
    flat, width = column.ravel().data, column.shape[1]

    def write(row: Any, value: Any) -> None:
        if type(row) is int:
            try:
                flat[row * width : (row + 1) * width] = value
                return
            except (TypeError, ValueError, BufferError):
                pass
        general(row, value)

    return write


def _number_writer(column: Array, general: Writer) -> Writer:
    dtype = column.dtype
    types: set[type] = {dtype.type, bool}
    low, high = range_of(dtype)
    if dtype.kind == "f":
        types |= {float, int, np.float64}
        low, high = -float(np.finfo(dtype).max), float(np.finfo(dtype).max)
    elif dtype.kind in "iu":
        types |= {int, np.int64}

    def write(rows: Any, value: Any) -> None:
        if type(value) in types and low <= value <= high:
            column[rows] = value
        else:
            general(rows, value)

    return write
