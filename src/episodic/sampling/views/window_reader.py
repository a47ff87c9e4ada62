"""Reading windows that lie in one episode."""

from __future__ import annotations

import numpy as np

from episodic.primitives.arrays import INT, Index
from episodic.sampling.views.base import FlatBatch, Leaf
from episodic.sampling.views.padding import Surroundings
from episodic.storage.columns import ObsColumn
from episodic.storage.rows import RunFinder
from episodic.storage.store import Store


class WindowReader:
    """`row_by_row` defines the result, and `read` is its shortcut."""

    def __init__(
        self,
        store: Store,
        leaves: list[Leaf],
        length: int,
        before: int,
        pad: str | None,
        reads_next: bool,
    ) -> None:
        self.store, self.leaves, self.length = store, leaves, length
        self.before, self.pad, self.reads_next = before, pad, reads_next
        self.finder = RunFinder(store, length, reads_next)
        self.takers = [(key, column.take_runs, length) for key, column, length in leaves]
        self.always_inside = not (before or pad or reads_next)

    def row_by_row(self, anchors: Index) -> FlatBatch:
        """Any windows. This defines what a window holds."""
        around = Surroundings(self.store, anchors, self.reads_next, self.pad)
        steps = np.arange(-self.before, self.length + 1 - self.before, dtype=INT)
        whole = around.rows(steps[:-1])
        batch: FlatBatch = {"mask": ~whole[1]} if self.pad else {}
        for key, column, length in self.leaves:
            if length > self.length and isinstance(column, ObsColumn):
                batch[key] = around.read_up_to_final_obs(column, steps)
            else:
                rows = whole if length == self.length else around.rows(steps[:length])
                batch[key] = around.read(column, *rows)
        return batch

    def read(self, anchors: Index) -> FlatBatch:
        """Copy each window as one run of rows. Then read again, row by row, the few windows that
        need padding or a final observation, or that wrap around a ring."""
        if not self.finder.fits or not len(anchors):
            return self.row_by_row(anchors)
        if self.always_inside:
            runs, broken = self.finder.inside_episodes(anchors), None
        else:
            runs, broken = self.finder.around(anchors, self.before)
            if 2 * len(broken) > len(anchors):
                return self.row_by_row(anchors)
        batch: FlatBatch = {}
        for key, take_runs, length in self.takers:
            batch[key] = take_runs(runs if length == self.length else runs.resized(length))
        if self.pad:
            batch["mask"] = np.ones(runs.marks.shape, bool)
        if broken is not None and len(broken):
            for key, values in self.row_by_row(anchors[broken]).items():
                batch[key][broken] = values
        return batch
