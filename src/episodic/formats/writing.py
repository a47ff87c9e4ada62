"""What the writers of other layouts share."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import h5py

from episodic.primitives.arrays import Array, row_bytes
from episodic.sources.episodes import Episodes

_PIECE_BYTES = 1 << 23


def require_fields(data: Episodes, layout: str, reserved: Iterable[str] = ()) -> None:
    missing = [name for name in ("obs", "action", "reward") if name not in data]
    if missing:
        raise ValueError(
            f"{layout} needs {', '.join(missing)}; add it with with_fields, or use our own format"
        )
    for name in reserved:
        if name in data:
            raise ValueError(f"{layout} has its own use for the name {name!r}; rename the field")


def accept_losses(losses: list[str], layout: str, lossy: bool) -> None:
    if not losses:
        return
    message = f"{layout} cannot hold {'; '.join(losses)}"
    if not lossy:
        raise ValueError(
            f"{message}. Use our own format, or pass lossy=True (--lossy) to accept that"
        )
    warnings.warn(message, stacklevel=4)


def row_slices(column: Array, first: int, stop: int) -> Iterator[slice]:
    """Slices of a few megabytes over these rows. A column may be mapped or encoded, and larger than
    memory, so it is never read whole."""
    step = max(1, _PIECE_BYTES // max(1, row_bytes(column)))
    return (slice(at, min(at + step, stop)) for at in range(first, stop, step))


def storable(values: Array) -> Any:
    """HDF5 has no fixed-width Unicode."""
    return values.astype(object).astype(h5py.string_dtype()) if values.dtype.kind == "U" else values
