"""How objects describe themselves to `pickle` and to `save`: as arrays and plain data."""

from __future__ import annotations

import contextlib
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import Array

State: TypeAlias = dict[str, Any]


class Saveable:
    """A subclass writes `state` and its inverse, `__setstate__`. States may share memory."""

    def state(self) -> State:
        raise NotImplementedError

    def __setstate__(self, state: State) -> None:
        raise NotImplementedError

    def guard(self) -> AbstractContextManager[Any]:
        """The lock to hold while the arrays of `state` are read, if another thread writes them."""
        return contextlib.nullcontext()

    def __getstate__(self) -> State:
        # `pickle` reads the state after the lock is released, so it gets copies.
        with self.guard():
            state: State = nest.map_leaves(_snapshot, self.state())
        return state


def _snapshot(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray | Lanes) else leaf


class Lanes:
    """In a state, an array [lanes * rows, ...] of which each lane's first `used` rows matter.

    Only they are written out, and the array comes back whole, with zeros for the others.
    """

    def __init__(self, part: Array, rows: int) -> None:
        self.part, self.rows = part, rows

    @classmethod
    def of(cls, array: Array, lanes: int, used: int) -> Lanes:
        rows = len(array) // lanes
        return cls(array.reshape(lanes, rows, *array.shape[1:])[:, :used], rows)

    def copy(self) -> Lanes:
        return Lanes(self.part.copy(), self.rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return _whole, (self.part, self.rows)


def _whole(part: Array, rows: int) -> Array:
    array = np.zeros((len(part) * rows, *part.shape[2:]), part.dtype)
    Lanes.of(array, len(part), part.shape[1]).part[...] = part
    return array


def generator_state(rng: np.random.Generator) -> State:
    return dict(rng.bit_generator.state)


def generator_from(state: State) -> np.random.Generator:
    kinds = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
    if state["bit_generator"] not in kinds:
        raise ValueError(f"the generator {state['bit_generator']!r} is not one of {kinds}")
    bits = getattr(np.random, state["bit_generator"])(0)
    bits.state = state
    return np.random.Generator(bits)
