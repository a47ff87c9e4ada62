"""How objects describe themselves to `save`, `pickle` and `copy`: as arrays and plain data."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, TypeAlias

import numpy as np

from episodic.primitives.arrays import Array
from episodic.primitives.mapped import by_reference, mapped_file_of, verify_mapped
from episodic.primitives.pieces import Pieces

State: TypeAlias = dict[str, Any]

_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_LARGEST_POOL = 1024  # of a seed sequence, in words; NumPy uses 4, and the time is its square


class Saveable:
    """A subclass writes `state` and its inverse, `__setstate__`, and gets the rest from here.

    A state may share memory with its object. To be saved in a file, the class also needs a line
    in `formats/native/classes.py`.
    """

    # The entries of the state that hold a dataset's large arrays. `load(mmap=True)` maps them,
    # and where they are read-only, `pickle` and `copy` take them as they are.
    mappable: ClassVar[tuple[str, ...]] = ()

    def state(self) -> State:
        raise NotImplementedError

    def __setstate__(self, state: State) -> None:
        raise NotImplementedError

    def guard(self) -> AbstractContextManager[Any]:
        """The lock to hold while the arrays of `state` are read, if another thread writes them."""
        return contextlib.nullcontext()

    def __getstate__(self) -> State:
        """The state with copies of its arrays, since it is read after the lock is released."""
        with self.guard():
            return {
                name: _map_values(_unless_read_only if name in self.mappable else _copied, entry)
                for name, entry in self.state().items()
            }

    def __reduce__(self) -> tuple[Any, ...]:
        state = {
            name: _map_values(_for_mappable if name in self.mappable else _for_writing, entry)
            for name, entry in self.__getstate__().items()
        }
        return _blank, (type(self),), state

    def __copy__(self) -> Any:
        """A copy with arrays and random streams of its own. A sampler's copy shares its source."""
        return restored(type(self), _map_values(_own_generator, self.__getstate__()))


def restored(kind: type[Saveable], state: State) -> Any:
    """The object of this class that has this state."""
    made = _blank(kind)
    made.__setstate__(state)
    return made


def in_memory(value: Any) -> Any:
    """An object that no thread writes to, made again with copies of whatever it has mapped."""
    made: dict[int, tuple[Saveable, Saveable]] = {}  # by id: the original, to keep it, and the copy

    def detached(part: Any) -> Any:
        if not isinstance(part, Saveable):
            is_mapped = isinstance(part, np.ndarray) and mapped_file_of(part) is not None
            if is_mapped:
                verify_mapped(part)
            return part.copy() if is_mapped or isinstance(part, Pieces) else part
        if id(part) not in made:
            made[id(part)] = (part, restored(type(part), _map_values(detached, part.state())))
        return made[id(part)][1]

    result = detached(value)
    made.clear()  # so that the files are unmapped now, and not by the garbage collector
    return result


def _blank(kind: type[Saveable]) -> Saveable:
    return object.__new__(kind)


def _map_values(function: Callable[[Any], Any], value: Any) -> Any:
    """`function` of everything inside plain dicts, lists and tuples."""
    if type(value) is dict:
        return {key: _map_values(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_values(function, item) for item in value)
    return function(value)


def _copied(value: Any) -> Any:
    if isinstance(value, np.ndarray) and mapped_file_of(value) is not None:
        return value
    return value.copy() if isinstance(value, np.ndarray | Pieces) else value


def _unless_read_only(value: Any) -> Any:
    return value if isinstance(value, np.ndarray) and not value.flags.writeable else _copied(value)


def _own_generator(value: Any) -> Any:
    return copy.deepcopy(value) if isinstance(value, np.random.Generator) else value


def _for_mappable(value: Any) -> Any:
    is_fixed = isinstance(value, np.ndarray) and not value.flags.writeable
    return by_reference(value) if is_fixed else _for_writing(value)


def _for_writing(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    return _WritableArray(value) if value.flags.writeable else by_reference(value)


class _WritableArray:
    """Unpickles as a writable array, even from read-only memory such as Ray's object store."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_own_memory, (self.array,)

    def __deepcopy__(self, memo: object) -> Array:
        return self.array  # `__getstate__` has copied it


def _in_own_memory(array: Array) -> Array:
    return array if array.flags.writeable else array.copy()


def _whole(part: Array, rows: int) -> Array:
    """Pickles of release 0.1.0 name this, for the rows in use of each lane of a buffer."""
    array = np.zeros((len(part), rows, *part.shape[2:]), part.dtype)
    array[:, : part.shape[1]] = part
    return array.reshape(len(part) * rows, *part.shape[2:])


def generator_state(rng: np.random.Generator) -> State:
    """Where the stream stands, and the seed sequence from which `spawn` makes its children."""
    state, seeds = dict(rng.bit_generator.state), rng.bit_generator.seed_seq
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise TypeError(
            f"a {state['bit_generator']} generator cannot be saved; use one of {_BIT_GENERATORS}"
        )
    if isinstance(seeds, np.random.SeedSequence):
        entropy: Any = seeds.entropy
        state["seed_sequence"] = {
            "entropy": np.asarray(entropy, object).tolist(),
            "spawn_key": [int(key) for key in seeds.spawn_key],
            "pool_size": seeds.pool_size,
            "n_children_spawned": seeds.n_children_spawned,
        }
    return state


def generator_from(state: State) -> np.random.Generator:
    """The inverse of `generator_state`. With no seed sequence, it makes one from the stream's
    state, so that different generators still spawn different children."""
    stream = {name: entry for name, entry in state.items() if name != "seed_sequence"}
    if stream["bit_generator"] not in _BIT_GENERATORS:
        raise ValueError(
            f"the generator {stream['bit_generator']!r} is not one of {_BIT_GENERATORS}"
        )
    seeds = state.get("seed_sequence") or {
        "entropy": [word for part in stream["state"].values() for word in np.ravel(part).tolist()]
    }
    if seeds.get("pool_size", 0) > _LARGEST_POOL:
        raise ValueError(f"a generator's seed pool is larger than {_LARGEST_POOL} words")
    bits = getattr(np.random, stream["bit_generator"])(np.random.SeedSequence(**seeds))
    bits.state = stream
    return np.random.Generator(bits)
