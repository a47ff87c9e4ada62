"""Buffers that release 0.1.0 pickled, as Stable-Baselines3's `save_replay_buffer` does."""

from __future__ import annotations

from episodic.formats.native import format_1
from episodic.primitives import nest
from episodic.primitives.arrays import Array
from episodic.primitives.state import State


def upgraded_buffer(state: State) -> State:
    """The state in format 2. It is format 1's, except that the lanes are joined on one axis."""

    def by_lane(array: Array) -> Array:
        num_lanes = state["num_envs"] or 1
        return array.reshape(num_lanes, len(array) // num_lanes, *array.shape[1:])

    steps = nest.map_leaves(lambda column: _InMemory(by_lane(column)), state["steps"])
    index = nest.map_leaves(by_lane, state["index"])
    return format_1.upgraded("Buffer", state | {"steps": steps, "index": index}, None)


class _InMemory:
    """A contiguous array that is read as one in a file is."""

    def __init__(self, array: Array) -> None:
        self.shape, self.dtype, self._values = array.shape, array.dtype, array.ravel()

    def read_at(self, offset: int, out: Array) -> None:
        first = offset // self.dtype.itemsize
        out[...] = self._values[first : first + out.size].reshape(out.shape)
