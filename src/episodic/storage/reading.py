"""What is read in the same way from every store: timesteps, and final observations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from episodic.primitives.arrays import Array, Index
from episodic.primitives.helper_thread import take_rows
from episodic.primitives.nest import Path
from episodic.storage.store import Store


def timesteps(store: Store, rows: Index) -> Index:
    slots, positions = store.place(rows)
    return positions - store.start[slots]


def locate(store: Store, step_ids: Any) -> tuple[Index, Index]:
    """The episode id and the timestep of each id; -1 for one that is not stored."""
    rows, stored = store.find(step_ids)
    episodes, found_timesteps = np.full((2, rows.size), -1, np.int64)
    rows, found = rows[stored], stored.ravel()
    episodes[found] = store.episode_ids(store.place(rows)[0])
    found_timesteps[found] = timesteps(store, rows)
    return episodes.reshape(stored.shape), found_timesteps.reshape(stored.shape)


def observations(store: Store, path: Path, slots: Index, positions: Index) -> Array:
    """One leaf of the observations at `positions` [..., B, T] in the episodes `slots` [B].

    The position after an episode's last step gives its final observation.
    """
    values = take_rows(store.columns[path], store.rows_at(slots[:, None], positions))
    at_end = (positions == store.stop[slots][:, None]).nonzero()
    if len(at_end[0]):
        values[at_end] = store.finals[path].take(slots[at_end[-2]], 0)
    return values


def decoded(store: Store, path: Path, values: Sequence[Array]) -> list[Array]:
    """Arrays that were read from the column at `path`, with frames in place of their keys."""
    decoder = store.decoders.get(path)
    return list(values) if decoder is None else decoder.decode(values)
