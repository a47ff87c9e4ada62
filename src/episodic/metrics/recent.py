"""The latest values of a stream."""

from __future__ import annotations

from typing import Any

import numpy as np

from episodic.primitives.arrays import Array
from episodic.primitives.checks import as_array, conform, whole_number
from episodic.primitives.state import Saveable, State


class Recent(Saveable):
    """The last `capacity` values, or all of them if it is None.

    >>> losses = Recent(3)
    >>> losses.extend([1, 2, 3, 4])
    >>> losses.values, losses.mean(), losses.last
    (array([2., 3., 4.]), 3.0, 4.0)
    """

    def __init__(self, capacity: int | None = None, dtype: Any = np.float64) -> None:
        self.capacity = None if capacity is None else whole_number("capacity", capacity)
        self._room = np.zeros(16, dtype)
        self._start = self._stop = 0

    def __len__(self) -> int:
        return self._stop - self._start

    @property
    def values(self) -> Array:
        """A copy, oldest first."""
        return self._room[self._start : self._stop].copy()

    @property
    def last(self) -> Any:
        """The newest value; NaN if there is none."""
        return self._room.item(self._stop - 1) if len(self) else float("nan")

    def mean(self) -> float:
        """In float64; NaN if there are no values."""
        total = np.add.reduce(self._room[self._start : self._stop], dtype=np.float64)
        return float(total) / len(self) if len(self) else float("nan")

    def add(self, value: Any) -> None:
        if type(value) is not float or self._room.dtype.kind != "f":
            value = conform("value", value, self._room.dtype, ())
        at = self._claim(1)
        self._room[at] = value

    def extend(self, values: Any) -> None:
        array = as_array("values", values)
        if array.size:
            array = conform("values", array, self._room.dtype, (array.size,))
            array = array[-(self.capacity or len(array)) :]
            at = self._claim(len(array))
            self._room[at : self._stop] = array

    def _claim(self, count: int) -> int:
        """Make room for new values at the end, and return where they go.

        The values slide along an array of twice their size, so they are always one slice.
        """
        if self.capacity is not None:
            self._start = max(self._start, self._stop + count - self.capacity)
        if self._stop + count > len(self._room):
            kept = self.values
            self._room = np.zeros(max(16, 2 * (len(kept) + count)), kept.dtype)
            self._room[: len(kept)] = kept
            self._start, self._stop = 0, len(kept)
        self._stop += count
        return self._stop - count

    def clear(self) -> None:
        self._start = self._stop = 0

    def state(self) -> State:
        return {"capacity": self.capacity, "values": self.values}

    def __setstate__(self, state: State) -> None:
        Recent.__init__(self, state["capacity"], state["values"].dtype)
        self.extend(state["values"])
