"""Functions that check one field of a step and write it to its rows.

Each is made for its column, so a value that is already right costs a few comparisons. Any other
value goes through `conformed`, which casts it or refuses it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index, as_records, has_false
from episodic.primitives.checks import FLOAT, is_finite_as_float32, range_of
from episodic.primitives.nest import Path
from episodic.sources.schema import OWN, Spec, conformed, has_rules

if TYPE_CHECKING:
    from episodic.storage.frames.writer import FrameWriter

Writer: TypeAlias = Callable[[Any, Any], None]  # (one row as an int, or rows; the value)


class StepWriters(NamedTuple):
    action: Writer
    obs: Writer
    reward: Writer
    extras: Writer
    has_extras: bool

    @classmethod
    def of(cls, leaves: Mapping[Path, Writer]) -> StepWriters:
        """From the writer of each leaf."""
        action, obs, reward = (_nest_writer(leaves, (name,)) for name in OWN)
        others = {path: writer for path, writer in leaves.items() if path[0] not in OWN}
        return cls(action, obs, reward, _nest_writer(others, ()), bool(others))


def _nest_writer(leaves: Mapping[Path, Writer], path: Path) -> Writer:
    if path in leaves:
        return leaves[path]
    paths = [leaf for leaf in leaves if leaf[: len(path)] == path]
    keys = dict.fromkeys(leaf[len(path)] for leaf in paths).keys()
    children = [(key, _nest_writer(leaves, (*path, key))) for key in keys]
    kind: Any = tuple if 0 in keys else dict

    def write(rows: Any, value: Any) -> None:
        if type(value) is not kind or (
            value.keys() != keys if kind is dict else len(value) != len(keys)
        ):
            nest.require_same_paths(paths, nest.flatten(value, path), "the step")
        for key, child in children:
            child(rows, value[key])

    return write


def column_writer(path: Path, column: Array, lead: tuple[int, ...]) -> Writer:
    """For values with the leading shape `lead`."""
    general = _array_writer(path, column, lead)
    if lead or column.dtype.char not in "?bBhHiIlLqQfd" or not column.size:
        return general
    if column.ndim == 1:
        return _number_writer(column, general, may_be_negative=path != ("discount",))
    return _vector_writer(column, general) if column.ndim == 2 and not has_rules(path) else general


def frame_writer(
    path: Path,
    spec: Spec,
    keys: Array,
    encoder: FrameWriter,
    lanes_of: Callable[[Any], Index],
    lead: tuple[int, ...],
) -> Writer:
    """Encodes the value, and writes the keys that name its frames."""
    shape, dtype = lead + spec.shape, spec.dtype

    def write(rows: Any, value: Any) -> None:
        if type(value) is not np.ndarray or value.shape != shape or value.dtype != dtype:
            value = conformed(path, value, spec, lead)
        encoded = encoder.encode(value if lead else value[None], lanes_of(rows))
        keys[rows] = encoded[0] if type(rows) is int else encoded

    return write


def _array_writer(path: Path, column: Array, lead: tuple[int, ...]) -> Writer:
    dtype, shape, spec = column.dtype, lead + column.shape[1:], Spec(column.shape[1:], column.dtype)
    is_reward, is_discount = path[0] == "reward", path == ("discount",)
    is_float32 = dtype == FLOAT
    records = as_records(column) if lead and lead[0] and column.ndim > 1 and column.size else column
    record, ndarray, frombuffer = records.dtype, np.ndarray, np.frombuffer

    def write(rows: Any, value: Any) -> None:
        if type(value) is not ndarray or value.shape != shape or is_discount:
            value = conformed(path, value, spec, lead)
        elif value.dtype is not dtype and value.dtype != dtype:
            is_safe = is_float32 and is_finite_as_float32(value)  # as Gymnasium's rewards are
            value = value.astype(dtype) if is_safe else conformed(path, value, spec, lead)
        elif is_reward and has_false(np.isfinite(value)):
            conformed(path, value, spec, lead)
        if type(rows) is int:
            column[rows] = value[0] if lead else value
        elif records is column:
            column[rows] = value
        else:
            try:
                records[rows] = frombuffer(value, record)
            except ValueError:  # it is not contiguous
                column[rows] = value

    return write


def _vector_writer(column: Array, general: Writer) -> Writer:
    """A memoryview checks the shape and the dtype as it copies, in half of NumPy's time."""
    flat, width, ndarray = column.ravel().data, column.shape[1], np.ndarray

    def write(row: Any, value: Any) -> None:
        if type(row) is int and type(value) is ndarray:
            try:
                flat[row * width : (row + 1) * width] = value  # type: ignore[call-overload]
                return
            except (TypeError, ValueError, BufferError):
                pass
        general(row, value)

    return write


def _number_writer(column: Array, general: Writer, may_be_negative: bool) -> Writer:
    dtype = column.dtype
    types: set[type] = {dtype.type, bool}
    low, high = range_of(dtype)
    if dtype.kind == "f":
        types |= {float, int, np.float64}
        low, high = -float(np.finfo(dtype).max), float(np.finfo(dtype).max)
    elif dtype.kind in "iu":
        types |= {int, np.int64}
    low = low if may_be_negative else 0

    def write(rows: Any, value: Any) -> None:
        if type(value) in types and low <= value <= high:
            column[rows] = value
        else:
            general(rows, value)

    return write
