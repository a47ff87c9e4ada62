"""Frame stacks."""

from __future__ import annotations

import numpy as np

from episodic.primitives.arrays import Index
from episodic.primitives.helper_thread import take_rows
from episodic.primitives.nest import Path
from episodic.sampling.views.base import FlatBatch, Key, Pick
from episodic.storage import marks, reading
from episodic.storage.store import Store


class Stacks:
    """Both stacks of a leaf come from one allocation: with two, the allocator hands the memory
    back after every batch, and the page faults cost more than the copy."""

    def __init__(self, store: Store, picks: list[Pick], depth: int, n_step: int) -> None:
        self.store = store
        self.frames = np.arange(1 - depth, 1) + np.arange(2)[:, None, None]
        every_step = np.arange(1 - depth, n_step)[None, None]
        self.reach = self.frames if n_step == 1 else every_step  # the steps whose marks matter
        self.keys: dict[Path, dict[int, Key]] = {}  # for each leaf, now (0) and next (1)
        for key, kind, path, _ in picks:
            self.keys.setdefault(path, {})[int(kind == "next_obs")] = key

    def __call__(self, rows: Index, last: Index, batch: FlatBatch) -> None:
        """Put the stacks at `rows`, and those after the rows `last`, into the batch."""
        store, slots = self.store, None
        places = rows[:, None] + self.reach  # rows, or near an end, positions in `slots`
        if not marks.all_plain(store.marks.take(places[0], None, None, "wrap")):
            slots, now = store.place(rows)
            later = now if last is rows else store.place(last)[1]
            places = np.array([now, later])[:, :, None] + self.frames
            np.maximum(places, store.start[slots][:, None], out=places)
        elif self.reach is not self.frames:
            places = np.array([rows, last])[:, :, None] + self.frames
        for path, keys in self.keys.items():
            wanted = places if len(keys) == 2 else places[list(keys)]
            if slots is None:
                stacks = take_rows(store.columns[path], wanted)
            else:
                stacks = reading.observations(store, path, slots, wanted)
            for when, key in keys.items():
                batch[key] = stacks[when if len(keys) == 2 else 0]
