"""Where the observation leaps, as it does at a reset."""

from __future__ import annotations

import math

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index, pieces, row_bytes
from episodic.sources.episodes import Episodes

_LEAST_STEPS = 32  # from which to judge an ordinary step
_SAMPLE_BYTES = 1 << 24
_JUMP = 8  # times the change that 99% of steps stay within


class Motion:
    """For each row [N]: whether the next is `inside` its episode, and whether it `leaps` away.

    Only smooth coordinates are watched: those whose steps are small beside their spread. A reset
    moves them far, while speeds, contact forces, flags and pixels leap at any time.
    """

    def __init__(self, data: Episodes) -> None:
        self.inside = np.ones(data.num_steps, bool)
        self.inside[data.offsets[1:] - 1] = False
        self.leaps = np.zeros(data.num_steps, bool)
        self.is_measured = False
        rows = np.flatnonzero(self.inside)
        for column in nest.under(data.parts.columns, "obs").values():
            is_vector = column.dtype.kind == "f" and len(column.shape) <= 3
            if is_vector and math.prod(column.shape) and len(rows) >= _LEAST_STEPS:
                self.is_measured = True
                with np.errstate(invalid="ignore", over="ignore"):
                    self._mark_leaps(column, _limits(column, rows))

    def _mark_leaps(self, column: Array, limits: Array) -> None:
        for part in pieces(column, 1 << 19) if np.isfinite(limits).any() else ():
            values = _flat_rows(column, slice(part.start, part.stop + 1))
            change = np.abs(values[1:] - values[:-1])
            far = np.flatnonzero((change > limits) & (change < np.inf))
            self.leaps[far // len(limits) + part.start] = True


def _limits(column: Array, rows: Index) -> Array:
    """The change in each coordinate that is a leap, judged from a sample of these rows."""
    most = max(256, min(20_000, _SAMPLE_BYTES // row_bytes(column)))
    if len(rows) > most:
        rows = np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
    here, following = (
        np.nan_to_num(_flat_rows(column, at).astype(np.float64), posinf=0, neginf=0)
        for at in (rows, rows + 1)
    )
    changes = np.sort(np.abs(following - here), 0)
    usual = changes[len(rows) // 2]
    large = changes[min(len(rows) * 99 // 100, len(rows) - 3)]
    smooth = (usual > 0) & (large < here.std(0))
    return np.where(smooth, _JUMP * large, np.inf).astype(column.dtype)


def _flat_rows(column: Array, rows: Index | slice) -> Array:
    values = np.asarray(column[rows])
    return values.reshape(len(values), -1)
