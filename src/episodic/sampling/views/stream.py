"""Windows that run on across episodes, in the layout of RLDS and Dreamer."""

from __future__ import annotations

import numpy as np

from episodic.primitives.arrays import Index, erase
from episodic.sampling.views.base import FlatBatch, Pick
from episodic.sources import marks
from episodic.sources.marks import FLAGS, LOST, TERMINATED, TRUNCATED, UNSTORED
from episodic.sources.store import Store

STREAM_KEYS = ("is_first", "is_last", "is_terminal")

_ROWS_BY_MARK = np.ones(UNSTORED + 1, np.int64)
_ROWS_BY_MARK[[TERMINATED, TRUNCATED]] = 2  # the step, then its final observation


class StreamReader:
    def __init__(self, store: Store, picks: list[Pick], length: int, before: int) -> None:
        self.store, self.picks, self.length, self.before = store, picks, length, before
        self.around = np.arange(-before, length - before)

    def __call__(self, anchors: Index) -> FlatBatch:
        store = self.store
        rows, is_final = self._layout(anchors)
        slots, positions = store.place(rows)
        timesteps = positions - store.start[slots] + is_final
        row_marks = store.marks[rows]
        at_final = is_final.nonzero()

        batch: FlatBatch = {}
        for key, kind, path, size in self.picks:
            if kind == "timestep":
                values = timesteps.copy()
            elif kind == "step_id":
                values = np.where(is_final, -1, store.ids_of(rows))
            elif kind == "flag":
                values = FLAGS[path](row_marks) & ~is_final
            else:
                values = store.columns[path].take(rows, 0)
                if path in store.finals:
                    values[at_final] = store.finals[path].take(slots[at_final], 0)
                else:
                    erase(values, is_final)
            batch[key] = values if size is None else np.ascontiguousarray(values[:, :size])
        batch["is_first"] = timesteps == 0
        batch["is_last"] = is_final | (row_marks == LOST)
        # As in RLDS, a terminal flag belongs to the observation after its step.
        earlier = store.marks.take(store.rows_at(slots, positions - 1), mode="clip")
        after_flag = (earlier == marks.TERMINAL) & (timesteps > 0)
        batch["is_terminal"] = np.where(is_final, row_marks == TERMINATED, after_flag)
        return batch

    def _layout(self, anchors: Index) -> tuple[Index, Index]:
        """For each place [B, T], the row of its step, and whether it is that step's final row."""
        slots, positions = self.store.place(anchors)
        nearby = self.store.rows_at(slots[:, None], positions[:, None] + self.around)
        widths = _ROWS_BY_MARK.take(self.store.marks.take(nearby, mode="clip")).ravel()
        # Lay every nearby step out as its one or two rows, then cut the window around the anchor.
        firsts = widths.cumsum() - widths
        places = firsts[self.before :: self.length, None] + self.around
        steps = np.arange(len(widths)).repeat(widths)[places]
        return nearby.ravel()[steps], firsts[steps] != places
