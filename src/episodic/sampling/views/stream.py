"""Reading windows that run on across episodes, in the layout of RLDS and Dreamer."""

from __future__ import annotations

from episodic.primitives.arrays import Index
from episodic.primitives.helper_thread import WORTH_SHARING
from episodic.sampling.views.base import FlatBatch, Leaf
from episodic.storage.columns import FlagColumn, StoredColumn
from episodic.storage.rows import Rows
from episodic.storage.store import Store
from episodic.storage.stream import StreamWindows

STREAM_KEYS = ("is_first", "is_last", "is_terminal")


class StreamReader:
    def __init__(self, store: Store, leaves: list[Leaf], length: int, before: int) -> None:
        self.leaves, self.length = leaves, length
        self.windows = StreamWindows(store, length, before)
        # Runs suit stored fields and flags, unless there is so much that two threads read it.
        suits = all(isinstance(leaf.column, StoredColumn | FlagColumn) for leaf in leaves)
        window_bytes = length * sum(leaf.column.row_bytes for leaf in leaves)
        self.most_runs = WORTH_SHARING // max(window_bytes, 1) if suits else -1

    def read(self, anchors: Index) -> FlatBatch:
        batch: FlatBatch = {}
        as_runs = self.windows.as_runs(anchors) if len(anchors) <= self.most_runs else None
        rows, ends, flags = as_runs or self.windows.as_rows(anchors)
        for key, column, length in self.leaves:
            if isinstance(rows, Rows):
                values = column.take(rows)
            else:
                values = column.take_runs(rows)
                if column.path is not None:  # flags come from marks, which have room
                    self.windows.make_room(values, ends)
            column.fill_final_rows(values, ends)
            batch[key] = values if length == self.length else values[:, :length].copy()
        batch["is_first"], batch["is_last"], batch["is_terminal"] = flags
        return batch
