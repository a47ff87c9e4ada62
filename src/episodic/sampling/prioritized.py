"""Proportional prioritized replay (Schaul et al., 2016): its settings and its formulas.

P(i) = mass[i] / sum(mass),   mass = (priority + epsilon) ** alpha
weight[i] = (N * P(i)) ** -beta, over the largest in its batch
"""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from episodic.primitives.arrays import DOUBLE, Array, constant, largest, smallest
from episodic.primitives.checks import as_array, conform, real_number
from episodic.primitives.sum_tree import HEAVIEST, LIGHTEST, WEIGHT
from episodic.sampling.settings import Settings, checked_flag, checked_text


@dataclass(frozen=True)
class Prioritized(Settings):
    """Draw anchors in proportion to `(priority + epsilon) ** alpha`, and add "weight" [B].

    A new step gets the value of the stored field `initial`, or by default the largest priority
    given during the last turn of the buffer, and at least 1. If all masses are zero, the draw is
    uniform. `fresh_first` hands out each new anchor once, oldest first and with weight 1, before
    any draw by priority. A mass above 1e30 is refused, and one below 1e-30 counts as that.
    """

    alpha: float = 0.6
    beta: float = 0.4
    epsilon: float = 1e-6
    fresh_first: bool = False
    initial: str | None = None

    def __post_init__(self) -> None:
        for name in ("alpha", "beta", "epsilon"):
            self._check(name, real_number)
        self._check("fresh_first", checked_flag)
        self._check_if_given("initial", checked_text)
        if self.alpha * math.log1p(self.epsilon) > math.log(HEAVIEST):
            raise ValueError(f"(1 + epsilon) ** alpha must not pass {HEAVIEST:g}")


class MassFormula:
    """Turns priorities into masses."""

    def __init__(self, settings: Prioritized) -> None:
        self._alpha = constant(settings.alpha, DOUBLE)
        self._epsilon = constant(settings.epsilon, DOUBLE)
        with np.errstate(over="ignore", divide="ignore", under="ignore"):
            highest = HEAVIEST ** (1 / self._alpha) - self._epsilon
            self.highest_priority = min(float(highest), sys.float_info.max)
            self._may_be_tiny = not settings.epsilon or self._epsilon**self._alpha <= LIGHTEST

    def __call__(self, priorities: Array) -> Array:
        """The float32 masses of float64 priorities from 0 to `highest_priority`."""
        shifted = priorities + self._epsilon
        exact: Array = shifted**self._alpha
        if self._may_be_tiny:
            exact = np.maximum(exact, LIGHTEST) * (shifted > 0)
        return exact.astype(WEIGHT)

    def checked(self, priorities: Any, shape: tuple[int, ...]) -> tuple[Array, float]:
        """What a user gave for ids of this shape, as flat float64, and the largest of them."""
        values = as_array("priorities", priorities)
        if values.shape != shape and values.shape != (*shape, 1):
            raise ValueError(
                f"priorities has shape {values.shape}, but ids has {shape}; give one for each id"
            )
        if values.dtype is not DOUBLE:
            values = conform("priorities", values, DOUBLE, values.shape)
        values = values.ravel()
        if not len(values):
            return values, 0.0
        top = largest(values)
        if not top <= self.highest_priority or smallest(values) < 0:
            raise ValueError(f"priorities holds {self.fault(values[self.refused(values)][0])}")
        return values, top

    def refused(self, priorities: Array) -> Array:
        flags: Array = ~((priorities >= 0) & (priorities <= self.highest_priority))
        return flags

    @staticmethod
    def fault(priority: float) -> str:
        """A refused priority and the rule that it breaks."""
        if 0 < priority < math.inf:
            return f"{priority:g}, which is too large: its power alpha must not pass {HEAVIEST:g}"
        return f"{priority}; a priority must be finite and not negative, such as abs(td_error)"


def importance(mass: Array, shape: tuple[int, ...], beta: float, some_fresh: bool) -> Array:
    """Weights of this shape, batch by batch. A fresh step has infinite mass here, and weight 1."""
    if len(shape) == 1:
        least = mass[mass.argmin(), ...]
    else:
        mass = mass.reshape(shape)
        least = mass.min(-1, keepdims=True)
    if some_fresh:
        ratios: Array = np.divide(least, mass, out=np.ones_like(mass), where=mass < np.inf)
    else:
        ratios = least / mass
    ratios **= constant(beta, WEIGHT)
    return ratios
