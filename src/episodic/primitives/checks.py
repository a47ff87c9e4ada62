"""Checks of arguments and arrays at the door. Each returns the value in its working form."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from episodic.primitives.arrays import DOUBLE, INT, Array, Index, has_false, largest, smallest

BOOL, FLOAT = np.dtype(bool), np.dtype(np.float32)
# For each kind of dtype, the kinds that its values may be cast to if they are in range.
_FITS_IN = {"b": "biufc", "i": "biufc", "u": "biufc", "f": "fc", "c": "c"}


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(value)


def real_number(name: str, value: Any, least: float = 0.0, most: float = math.inf) -> float:
    if not isinstance(value, float | numbers.Real) or not least <= float(value) <= most:
        raise ValueError(f"{name} must be a number from {least:g} to {most:g}, not {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value!r}")
    return float(value)


def as_array(name: str, value: Any) -> Array:
    """A NumPy, JAX or PyTorch array, or a list, as a NumPy array. It may share memory."""
    if type(value) is not np.ndarray:
        if isinstance(value, np.ndarray) and hasattr(value, "mask"):
            raise ValueError(f"{name} is a masked array, whose mask would be lost; use .filled()")
        try:
            value = np.asarray(_on_host(value) if hasattr(value, "detach") else value)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{name} cannot be read as an array: {error}") from error
    array: Array = value
    if array.dtype.hasobject:
        raise ValueError(f"{name} holds Python objects or None; give numbers of one shape")
    return array


def _on_host(tensor: Any) -> Any:
    """A PyTorch tensor that NumPy can read. NumPy lacks bfloat16, which float32 holds exactly."""
    tensor = tensor.detach().cpu()
    return tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor


def as_integers(name: str, value: Any) -> Index:
    if type(value) is np.ndarray and value.dtype is INT:
        return value
    array = as_array(name, value)
    if array.dtype == INT:
        return array
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"{name} must be integers, not {array.dtype}")
    return conform(name, array, INT, array.shape) if array.size else array.astype(INT)


def as_flags(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    """Booleans of exactly this shape, from booleans or from zeros and ones."""
    if type(value) is np.ndarray and value.shape == shape and value.dtype == BOOL:
        return value
    array = with_shape(name, as_array(name, value), shape)
    if array.dtype == BOOL:
        return array
    wrong = (array != 0) & (array != 1) if array.dtype.kind in "iuf" else None
    if wrong is None or wrong.any():
        found = array.dtype if wrong is None else _first(array, wrong)
        raise ValueError(f"{name} must hold only booleans, or 0 and 1, but holds {found}")
    return array.astype(BOOL)


def with_shape(name: str, array: Array, shape: tuple[int, ...]) -> Array:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, not {shape}; reshape it to match")
    return array


def range_of(dtype: np.dtype[Any]) -> tuple[float, float]:
    """The least and the greatest value of a real dtype."""
    if dtype.kind == "f":
        return -math.inf, math.inf
    return (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def conform(name: str, value: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """`value` in this dtype and exactly this shape. Floats may round; nothing else may change."""
    array = with_shape(name, as_array(name, value), shape)
    if array.dtype == dtype:
        return array
    if dtype.kind not in _FITS_IN.get(array.dtype.kind, "") and not np.can_cast(array.dtype, dtype):
        raise ValueError(
            f"{name} is {array.dtype}, which would not survive in its {dtype} field; "
            "cast it, or give the field a wider dtype from the start"
        )
    if not array.size or np.can_cast(array.dtype, dtype):
        return array.astype(dtype)
    if dtype.kind in "fc":
        return _narrowed(name, array, dtype)
    low, high = range_of(dtype)
    if smallest(array) < low or largest(array) > high:
        raise _out_of_range(name, array, (array < low) | (array > high), dtype)
    return array.astype(dtype)


def is_finite_as_float32(array: Array) -> bool:
    """A quick test that a float64 array stays finite in float32. False needs a closer look."""
    return array.dtype.char == "d" and float(np.vdot(array, array)) < 1e76


def _narrowed(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    """In a narrower floating-point dtype, in which no finite value may become infinite."""
    if dtype == FLOAT and is_finite_as_float32(array):
        return array.astype(dtype)
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype)
    overflowed = np.isinf(narrow) & np.isfinite(array)
    if overflowed.any():
        raise _out_of_range(name, array, overflowed, dtype)
    return narrow


def _out_of_range(name: str, array: Array, outside: Array, dtype: np.dtype[Any]) -> ValueError:
    return ValueError(
        f"{name} holds {_first(array, outside)}, outside the range of its {dtype} field; "
        "give the field a wider dtype from the start"
    )


def _first(array: Array, wrong: Array) -> str:
    """The first wrong value and its place, for a message."""
    place = np.unravel_index(wrong.argmax(), array.shape)
    return f"{array[place]} at {list(map(int, place))}" if array.ndim else str(array[place])


def finite(name: str, array: Array) -> Array:
    if has_false(np.isfinite(array)):
        wrong = _first(array, ~np.isfinite(array))
        raise ValueError(f"{name} holds {wrong}; it must be finite in {array.dtype}")
    return array


def not_negative(name: str, array: Array) -> Array:
    if array.size and array.dtype.kind in "if" and smallest(finite(name, array)) < 0:
        raise ValueError(f"{name} holds {_first(array, array < 0)}; it must not be negative")
    return array


def as_weights(name: str, value: Any, count: int) -> Array:
    """`count` float64 weights that are finite, not negative and not all zero, largest 1."""
    weights = finite(name, conform(name, value, DOUBLE, (count,)))
    if (weights < 0).any() or not weights.any():
        raise ValueError(f"{name} must not be negative or all zero")
    scaled: Array = weights / weights.max()
    return scaled


def checked_generator(rng: Any, default: np.random.Generator) -> np.random.Generator:
    """The generator that a caller gave as `rng=`, or `default` if that is None."""
    if not isinstance(rng, np.random.Generator | None):
        raise TypeError(f"rng must be a numpy.random.Generator, not {type(rng).__name__}")
    return rng or default


def checked_names(name: str, fields: Any) -> tuple[str, ...]:
    if isinstance(fields, str | Mapping) or not isinstance(fields, Iterable):
        raise ValueError(
            f'{name} must be a list of names, such as ["obs", "action"], not {fields!r}'
        )
    names = tuple(fields)
    if not all(isinstance(field, str) for field in names):
        raise ValueError(f"{name} must hold names or paths such as 'infos/qpos', not {fields!r}")
    return names
