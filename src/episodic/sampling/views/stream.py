"""Windows that run on across episodes, in the layout of RLDS and Dreamer."""

from __future__ import annotations

import numpy as np

from episodic.primitives.arrays import Index, copy_rows, singly
from episodic.primitives.helper_thread import take_rows
from episodic.sampling.views.base import FlatBatch, Pick
from episodic.storage.marks import FLAGS, LOST, PLAIN, STREAM_ROWS, TERMINAL, TERMINATED
from episodic.storage.store import Store

STREAM_KEYS = ("is_first", "is_last", "is_terminal")


class StreamReader:
    def __init__(self, store: Store, picks: list[Pick], length: int, before: int) -> None:
        self.store, self.picks, self.length, self.before = store, picks, length, before
        self.around = np.arange(-before, length - before)

    def __call__(self, anchors: Index) -> FlatBatch:
        store = self.store
        rows, finals = self._layout(anchors)
        slots, positions = store.place(rows)
        timesteps = positions - store.start[slots]
        timesteps[finals] += 1
        row_marks = store.marks[rows]
        # As in RLDS, a terminal flag belongs to the observation after its step.
        earlier = store.marks.take(store.rows_at(slots, positions - 1), None, None, "clip")
        is_first, is_last = timesteps == 0, row_marks == LOST
        is_terminal = (earlier == TERMINAL) & ~is_first
        is_last[finals], is_terminal[finals] = True, row_marks[finals] == TERMINATED
        row_marks[finals] = PLAIN

        batch: FlatBatch = {}
        shape, ends = (len(anchors), self.length), singly(finals)
        for key, kind, path, size in self.picks:
            if kind == "timestep":
                values = timesteps
            elif kind == "step_id":
                values = store.ids_of(rows).copy()
                values[finals] = -1
            elif kind == "flag":
                values = FLAGS[path](row_marks)
            else:
                values = take_rows(store.columns[path], rows)
                for at in ends:
                    if path in store.finals:
                        copy_rows(values, at, store.finals[path], slots[at])
                    else:
                        values[at] = np.zeros((), values.dtype)
            values = values.reshape(shape + values.shape[1:])
            batch[key] = values if size is None else np.ascontiguousarray(values[:, :size])
        for key, flags in zip(STREAM_KEYS, (is_first, is_last, is_terminal)):
            batch[key] = flags.reshape(shape)
        return batch

    def _layout(self, anchors: Index) -> tuple[Index, Index]:
        """The row of the step at each place [B * T], and the places of final observations."""
        nearby = self.store.rows_after(anchors, self.around).ravel()
        widths = STREAM_ROWS.take(self.store.marks.take(nearby, None, None, "clip"))
        # Lay every nearby step out as its one or two rows, then cut the window around the anchor.
        firsts = widths.cumsum() - widths
        places = (firsts[self.before :: self.length, None] + self.around).ravel()
        steps = np.arange(len(widths)).repeat(widths)[places]
        return nearby[steps], (firsts[steps] != places).nonzero()[0]
