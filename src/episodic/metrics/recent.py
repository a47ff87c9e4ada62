"""The latest values of a stream."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from episodic.primitives.arrays import DOUBLE, Array
from episodic.primitives.checks import as_array, conform, whole_number
from episodic.primitives.state import Saveable, State

_LARGEST_FLOAT16 = 65504


class LastRows(NamedTuple):
    """The last `capacity` rows of `room[:stop]`, or all of them if that is None.

    It never changes. Extending it writes after `stop` and gives a new one, so its owner
    commits with one assignment.
    """

    room: Array
    stop: int
    capacity: int | None

    @property
    def values(self) -> Array:
        """A view, oldest first."""
        return self.room[max(0, self.stop - (self.capacity or self.stop)) : self.stop]

    def extended(self, values: Array) -> LastRows:
        values = values[-(self.capacity or len(values)) :]
        room, stop, capacity = self
        if stop + len(values) > len(room):  # twice the size, so that moves are rare
            kept = self.values
            stop = len(kept)
            room = np.zeros((16 + 2 * (stop + len(values)), *room.shape[1:]), room.dtype)
            room[:stop] = kept
        room[stop : stop + len(values)] = values
        return LastRows(room, stop + len(values), capacity)

    def emptied(self) -> LastRows:
        return LastRows(self.room[:0].copy(), 0, self.capacity)


class Recent(Saveable):
    """The last `capacity` values, or all of them if it is None.

    >>> losses = Recent(3)
    >>> losses.extend([1, 2, 3, 4])
    >>> losses.values, losses.mean(), losses.last
    (array([2., 3., 4.]), 3.0, 4.0)
    """

    def __init__(self, capacity: int | None = None, dtype: Any = np.float64) -> None:
        self.capacity = None if capacity is None else whole_number("capacity", capacity)
        self._rows = LastRows(np.zeros(0, dtype), 0, self.capacity)

    def __len__(self) -> int:
        return len(self._rows.values)

    @property
    def values(self) -> Array:
        """A copy, oldest first."""
        return self._rows.values.copy()

    @property
    def last(self) -> Any:
        """The newest value; NaN if there is none."""
        room, stop, _ = self._rows
        return room.item(stop - 1) if stop else float("nan")

    def mean(self) -> float:
        """In float64; NaN if there are no values."""
        values = self._rows.values
        total = np.add.reduce(values, dtype=np.float64)
        return float(total) / len(values) if len(values) else float("nan")

    def add(self, value: Any) -> None:
        room, stop, capacity = self._rows
        surely_fits = type(value) is float and (
            room.dtype is DOUBLE or (room.dtype.kind == "f" and abs(value) < _LARGEST_FLOAT16)
        )
        if surely_fits and stop < len(room):
            room[stop] = value
            self._rows = LastRows(room, stop + 1, capacity)
        else:
            self._rows = self._rows.extended(conform("value", value, room.dtype, ())[None])

    def extend(self, values: Any) -> None:
        array = as_array("values", values)
        if array.size:
            array = conform("values", array, self._rows.room.dtype, (array.size,))
            self._rows = self._rows.extended(array)

    def clear(self) -> None:
        self._rows = self._rows.emptied()

    def state(self) -> State:
        return {"capacity": self.capacity, "values": self.values}

    def __setstate__(self, state: State) -> None:
        Recent.__init__(self, state["capacity"], state["values"].dtype)
        self.extend(state["values"])
