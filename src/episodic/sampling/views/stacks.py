"""Frame stacks."""

from __future__ import annotations

import numpy as np

from episodic.primitives.arrays import INT, Index
from episodic.primitives.helper_thread import take_rows
from episodic.primitives.nest import Path
from episodic.sampling.views.base import FlatBatch, Key, Leaf
from episodic.storage import reading
from episodic.storage.columns import NextObsColumn
from episodic.storage.store import Store


class Stacks:
    """Reads `obs` and `next_obs` as stacks [B, depth, ...].

    Both stacks of a leaf come from one allocation: with two, the allocator hands the memory back
    after every batch, and the page faults cost more than the copy.
    """

    def __init__(self, store: Store, leaves: list[Leaf], depth: int) -> None:
        self.store = store
        # How far each frame [2, 1, depth] of `obs` and of `next_obs` is from its step.
        self.frames = np.arange(1 - depth, 1, dtype=INT) + np.arange(2, dtype=INT)[:, None, None]
        self.keys: dict[Path, dict[int, Key]] = {}  # for each leaf, now (0) and next (1)
        for key, column, _ in leaves:
            assert column.path is not None
            self.keys.setdefault(column.path, {})[int(isinstance(column, NextObsColumn))] = key

    def add_to(self, batch: FlatBatch, rows: Index, last: Index) -> None:
        """Put the stacks at `rows`, and those after the rows `last`, into the batch."""
        store, slots = self.store, None
        if last is rows:
            places = rows[:, None] + self.frames  # rows, or near an end, positions in `slots`
            consecutive = reading.all_go_on(store, places[0])
        else:
            places = np.array([rows, last])[:, :, None] + self.frames
            consecutive = reading.all_go_on(store, places - self.frames[:, :, -1:])
        if not consecutive:
            slots, now = store.slots_and_positions(rows)
            later = now if last is rows else store.slots_and_positions(last)[1]
            places = np.array([now, later])[:, :, None] + self.frames
            np.maximum(places, store.start[slots][:, None], out=places)
        for path, keys in self.keys.items():
            wanted = places if len(keys) == 2 else places[list(keys)]
            if slots is None:
                stacks = take_rows(store.columns[path], wanted)
            else:
                stacks = reading.observations(store, path, slots, wanted)
            for when, key in keys.items():
                batch[key] = stacks[when if len(keys) == 2 else 0]
