"""Reading windows that run on across episodes, in the layout of RLDS and Dreamer."""

from __future__ import annotations

from episodic.primitives.arrays import Index
from episodic.sampling.views.base import FlatBatch, Leaf
from episodic.storage.store import Store
from episodic.storage.stream import StreamWindows

STREAM_KEYS = ("is_first", "is_last", "is_terminal")


class StreamReader:
    def __init__(self, store: Store, leaves: list[Leaf], length: int, before: int) -> None:
        self.leaves, self.length = leaves, length
        self.windows = StreamWindows(store, length, before)

    def read(self, anchors: Index) -> FlatBatch:
        rows, ends, flags = self.windows.lay_out(anchors)
        batch: FlatBatch = {}
        for key, column, length in self.leaves:
            values = column.take(rows)
            column.fill_final_rows(values, ends)
            batch[key] = values if length == self.length else values[:, :length].copy()
        batch["is_first"], batch["is_last"], batch["is_terminal"] = flags
        return batch
