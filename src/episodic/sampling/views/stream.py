"""Reading windows that run on across episodes, in the layout of RLDS and Dreamer."""

from __future__ import annotations

import numpy as np

from episodic.primitives.arrays import Index
from episodic.sampling.views.base import FlatBatch, Leaf
from episodic.storage.store import Store
from episodic.storage.stream import StreamWindows

STREAM_KEYS = ("is_first", "is_last", "is_terminal")


class StreamReader:
    def __init__(self, store: Store, leaves: list[Leaf], length: int, before: int) -> None:
        self.leaves, self.length = leaves, length
        self.windows = StreamWindows(store, length, before)

    def __call__(self, anchors: Index) -> FlatBatch:
        rows, ends = self.windows.rows(anchors)
        batch: FlatBatch = {}
        shape = (len(anchors), self.length)
        for key, column, length in self.leaves:
            values = column.take(rows)
            if ends:
                column.fill_final_rows(values, ends)
            values = values.reshape(shape + values.shape[1:])
            batch[key] = values if length == shape[1] else np.ascontiguousarray(values[:, :length])
        for key, flags in zip(STREAM_KEYS, self.windows.flags(rows, ends)):
            batch[key] = flags.reshape(shape)
        return batch
