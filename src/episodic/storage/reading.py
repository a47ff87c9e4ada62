"""What is read in the same way from every store: timesteps, final observations and frames."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, constant, has_true, put_rows, smallest
from episodic.primitives.helper_thread import take_rows
from episodic.primitives.nest import Path, name_of
from episodic.storage import marks
from episodic.storage.rows import Ends
from episodic.storage.store import Store

_ONE = constant(1)
_LONGEST_ITEM = 2**31 - 1  # bytes, which is the most that NumPy allows


def timesteps(store: Store, rows: Index) -> Index:
    slots, positions = store.slots_and_positions(rows)
    return positions - store.start[slots]


def locate(store: Store, step_ids: Any) -> tuple[Index, Index]:
    """The episode id and the timestep of each id; -1 for one that is not stored."""
    rows, stored = store.find(step_ids)
    episodes, found_timesteps = np.full((2, rows.size), -1, INT)
    rows, found = rows[stored], stored.ravel()
    episodes[found] = store.episode_ids(store.slots_and_positions(rows)[0])
    found_timesteps[found] = timesteps(store, rows)
    return episodes.reshape(stored.shape), found_timesteps.reshape(stored.shape)


def put_finals(store: Store, path: Path, values: Array, ends: Ends) -> None:
    """Write one leaf of final observations into `values`."""
    finals = store.finals[path]
    for places, slots in ends:
        if type(places) is np.ndarray:
            put_rows(values, places, finals.take(slots, 0))
        else:
            values[places] = finals[slots]


def observations(store: Store, path: Path, slots: Index, positions: Index) -> Array:
    """One leaf of the observations at `positions` [..., B, T] in the episodes `slots` [B].

    The position after an episode's last step gives its final observation.
    """
    values = take_rows(store.columns[path], store.rows_at(slots[:, None], positions))
    at_end = positions == store.stop[slots][:, None]
    if has_true(at_end):
        places = np.unravel_index(at_end.ravel().nonzero()[0], at_end.shape)
        put_finals(store, path, values, [(places, slots[places[-2]])])
    return values


def decoded(store: Store, path: Path, values: Sequence[Array]) -> list[Array]:
    """Arrays that were read from the column at `path`, with frames in place of their keys."""
    decoder = store.decoders.get(path)
    if decoder is None:
        return list(values)
    from episodic.storage.frames.errors import FrameError  # only a store with frames needs it

    try:
        return decoder.decode(values)
    except FrameError as error:
        raise FrameError(error.key, error.cause, _use_of(store, path, error.key)) from error


def _use_of(store: Store, path: Path, key: int) -> str:
    """The field, episode and step of the first use of a frame."""

    def holding_it(keys: Array) -> Index:
        return np.flatnonzero((keys == key).reshape(len(keys), -1).any(1))

    field = f"the frame of {name_of(path)}"
    rows = holding_it(store.columns[path])
    rows = rows[marks.stored(store.marks[rows])]
    if len(rows):
        episodes, steps = locate(store, store.ids_of(rows).min(keepdims=True))
        return f"{field} in episode {episodes[0]} at step {steps[0]}"
    slots = holding_it(store.finals[path]) if path in store.obs_paths else rows
    first, stop = store.extent(slots)
    slots = slots[first < stop]
    if len(slots):
        step = store.stop[slots[0]] - store.start[slots[0]]
        return f"{field} in episode {store.episode_ids(slots)[0]} at step {step}, its final one,"
    return f"{field} after an open episode's latest step"


# Questions about the rows around a step, whose answers let a view skip the episode table


def all_go_on(store: Store, rows: Index) -> bool:
    """True only if each of these rows, which may be out of range, holds a step whose episode goes
    on in the next row."""
    return marks.all_plain(store.marks.take(rows, None, None, "wrap"))


def all_stored_around(store: Store, rows: Index, before: int, after: int) -> bool:
    """True only if these many steps of its lane are stored on each side of every row."""
    if store.gaps is not None:
        return False
    span, first = before + 1 + after, rows - before if before else rows
    if span > min(len(store.marks), _LONGEST_ITEM) or (
        before and len(rows) and smallest(first) < 0
    ):
        return False
    runs: Array = np.ndarray(len(store.marks) - span + 1, _item_of(span), store.marks, 0, (1,))
    try:
        return marks.all_stored(runs[first])
    except IndexError:
        return False


@functools.lru_cache(64)
def _item_of(size: int) -> np.dtype[Any]:
    return np.dtype(f"V{size}")


def is_first(store: Store, rows: Index) -> Array:
    """Which rows hold their episode's timestep 0. The mark before a row nearly always tells."""
    before = store.marks[rows - _ONE]
    if store.gaps is not None or not marks.all_stored(before):
        flags: Array = timesteps(store, rows) == 0
        return flags
    return marks.ends(before)
