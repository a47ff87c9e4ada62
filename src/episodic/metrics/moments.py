"""Running mean and variance, merged by the pairwise rule of Chan, Golub and LeVeque."""

from __future__ import annotations

from typing import Any

import numpy as np

from episodic.primitives.arrays import Array
from episodic.primitives.checks import as_array, conform, finite
from episodic.primitives.state import Saveable, State


class RunningMeanVar(Saveable):
    """For values of one `shape`, in float64. Before any value, the mean is 0 and the variance 1.

    >>> moments = RunningMeanVar()
    >>> moments.update([1.0, 3.0])
    >>> float(moments.mean), float(moments.var), moments.count
    (2.0, 1.0, 2)
    """

    def __init__(self, shape: int | tuple[int, ...] = ()) -> None:
        # The count, mean and variance are replaced together, so they are never half-changed.
        self._moments = (0, np.zeros(shape), np.ones(shape))

    @property
    def count(self) -> int:
        return self._moments[0]

    @property
    def mean(self) -> Array:
        return self._moments[1]

    @property
    def var(self) -> Array:
        return self._moments[2]

    @property
    def std(self) -> Array:
        return np.asarray(np.sqrt(self.var))

    def update(self, values: Any) -> None:
        """Take in one value, or a batch with any leading axes."""
        array = self._checked(values)
        rows = conform("values", array, self.mean.dtype, array.shape).reshape(-1, self.mean.size)
        if len(rows):
            weights = np.full(len(rows), 1 / len(rows))
            deviations = finite("values", rows) - rows[0]  # so that a large offset costs no digits
            shift = weights.dot(deviations)
            deviations -= shift
            deviations *= deviations
            shape = self.mean.shape
            self._combine(
                len(rows), (rows[0] + shift).reshape(shape), weights.dot(deviations).reshape(shape)
            )

    def merge(self, other: RunningMeanVar) -> None:
        """Take in all that `other` has seen."""
        if other.mean.shape != self.mean.shape:
            raise ValueError(
                f"the other's values have shape {other.mean.shape}, not {self.mean.shape}"
            )
        if other.count:
            self._combine(*other._moments)

    def _combine(self, count: int, mean: Array, var: Array) -> None:
        total = self.count + count
        old, new, gap = self.count / total, count / total, mean - self.mean
        merged_var = self.var * old + (var + gap * gap * old) * new
        self._moments = (total, np.asarray(self.mean + gap * new), np.asarray(merged_var))

    def normalize(self, values: Any, epsilon: float = 1e-8) -> Array:
        """`(values - mean) / sqrt(var + epsilon)`, in the values' own dtype if they are floats."""
        array = self._checked(values)
        scaled: Array = (array - self.mean) / np.sqrt(self.var + epsilon)
        return scaled.astype(array.dtype if array.dtype.kind == "f" else np.float32, copy=False)

    def _checked(self, values: Any) -> Array:
        array, shape = as_array("values", values), self.mean.shape
        if array.ndim < len(shape) or array.shape[array.ndim - len(shape) :] != shape:
            raise ValueError(f"values has shape {array.shape}, which does not end in {shape}")
        return array

    def state(self) -> State:
        return dict(zip(("count", "mean", "var"), self._moments))

    def __setstate__(self, state: State) -> None:
        self._moments = (state["count"], state["mean"], state["var"])
