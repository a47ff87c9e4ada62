"""The shapes and dtypes of a buffer's fields, and how values are held to them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import Array
from episodic.primitives.checks import as_array, conform, finite, not_negative
from episodic.primitives.nest import Nest, Path
from episodic.primitives.ragged import Ragged
from episodic.storage.frames.column import FrameColumn

OWN = ("action", "obs", "reward")  # the fields that are not extras, in the order of `add`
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
    known_names = {path[0] for path in known}
    for path, leaf in nest.flatten(fields).items():
        if path[0] in known_names:
            continue
        array = leaf if isinstance(leaf, FrameColumn) else as_array(nest.name_of(path), leaf)
        if path[0] == "reward":
            if len(path) > 1 or (array.ndim > len(lead) and array.size != math.prod(lead)):
                example = f"ep.Spec({array.shape[len(lead) :]}, np.float32)"
                if len(path) > 1:
                    example = f"{{{path[1]!r}: {example}, ...}}"
                raise ValueError(
                    f"{nest.name_of(path)} has shape {array.shape}, but a reward is one number for "
                    f'each step unless it is declared, as in spec={{"reward": {example}}}'
                )
            specs["reward",] = Spec((), np.dtype(np.float32))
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


def conformed(path: Path, value: Any, spec: Spec, lead: tuple[int, ...]) -> Array:
    """`value` as rows of this field, or an error that names the field."""
    name = nest.name_of(path)
    array = conform(name, value, spec.dtype, lead + spec.shape)
    if path[0] == "reward":
        return finite(name, array)
    return not_negative(name, array) if path == ("discount",) else array


def has_rules(path: Path) -> bool:
    """Whether `conformed` looks at the values of this field, beyond their shape and dtype."""
    return path[0] == "reward" or path == ("discount",)
