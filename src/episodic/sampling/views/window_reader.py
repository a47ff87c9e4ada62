"""Reading windows: each as one run of rows, and then the few that need more care."""

from __future__ import annotations

import numpy as np

from episodic.primitives.arrays import Array, Index, constant, erase
from episodic.primitives.helper_thread import take_rows
from episodic.sampling.views.base import FlatBatch, Pick
from episodic.sampling.views.sliding import Sliding
from episodic.storage import marks, reading
from episodic.storage.marks import FLAGS, LOST, UNSTORED
from episodic.storage.store import Store


class WindowReader:
    def __init__(
        self,
        store: Store,
        picks: list[Pick],
        length: int,
        before: int,
        pad: str | None,
        reads_next: bool,
    ) -> None:
        self.store, self.picks, self.length = store, picks, length
        self.before, self.pad, self.reads_next = before, pad, reads_next
        self.steps = np.arange(-before, length + 1 - before)
        self.last_start = constant(len(store.marks) - length - reads_next)
        columns = [store.columns[pick.path] for pick in picks if pick.path in store.columns]
        self.slides = self.last_start >= 0 and all(
            Sliding.suits(column, length + reads_next) for column in columns
        )
        if not self.slides:
            return
        self.marks = Sliding(store.marks, length)
        self.columns = [
            (key, Sliding(store.columns[path][int(kind == "next_obs") :], size or length))
            for key, kind, path, size in picks
            if kind in ("column", "next_obs")
        ]
        self.flags = [(key, FLAGS[path], size) for key, kind, path, size in picks if kind == "flag"]
        self.counters = [pick for pick in picks if pick.kind in ("timestep", "step_id")]
        self.plain = not (before or pad or reads_next)  # then a window can at most wrap

    def __call__(self, rows: Index) -> FlatBatch:
        if not self.slides or not len(rows):
            return self._row_by_row(rows)
        store, wraps, special = self.store, None, None
        if self.plain:
            starts = np.minimum(rows, self.last_start) if store.live else rows
            window_marks = self.marks.read(starts)
            no_flags = marks.all_plain(window_marks)
            if not no_flags and UNSTORED in window_marks.tobytes():  # a ring's mirror row
                which = (window_marks == UNSTORED).ravel().nonzero()[0] // self.length
                wraps = which, store.rows_after(rows[which], self.steps[:-1])
                window_marks[which] = store.marks[wraps[1]]
        else:
            starts, window_marks, special = self._sort_out(rows)
            if 2 * len(special) > len(rows):
                return self._row_by_row(rows)
            no_flags = marks.all_plain(window_marks)

        batch: FlatBatch = {}
        for key, column in self.columns:
            batch[key] = column.read(starts, wraps)
        for key, flag, size in self.flags:
            part = window_marks if size is None else window_marks[:, :size]
            batch[key] = np.zeros(part.shape, bool) if no_flags else flag(part)
        for key, kind, _, size in self.counters:
            steps = self.steps[: size or self.length]
            if kind == "timestep":
                batch[key] = reading.timesteps(store, rows)[:, None] + steps
            else:
                batch[key] = store.ids_of(rows)[:, None] + steps * store.num_lanes
        if self.pad:
            batch["mask"] = np.ones(window_marks.shape, bool)
        if special is not None and len(special):
            for key, values in self._row_by_row(rows[special]).items():
                batch[key][special] = values
        return batch

    def _sort_out(self, rows: Index) -> tuple[Index, Array, Index]:
        """The first rows, the marks, and the windows that are not simply the rows from there on."""
        wanted = rows - self.before
        starts = np.minimum(np.maximum(wanted, 0), self.last_start)
        window_marks = self.marks.read(starts)
        broken = marks.ends(window_marks)
        if not self.reads_next:  # then the last row may be the episode's last
            broken[:, -1] = window_marks[:, -1] == UNSTORED
        special = starts != wanted
        special[broken.ravel().nonzero()[0] // self.length] = True
        return starts, window_marks, special.nonzero()[0]

    def _row_by_row(self, rows: Index) -> FlatBatch:
        """Any windows. This defines what a window holds."""
        store = self.store
        slots, anchors = store.place(rows)
        start, stop = store.start[slots][:, None], store.stop[slots][:, None]
        if self.reads_next:
            stop = stop - (store.end[slots] == LOST)[:, None]
        reach = anchors[:, None] + self.steps
        positions = np.minimum(np.maximum(reach[:, :-1], start), stop - 1)
        step_rows = store.rows_at(slots[:, None], positions)
        step_marks, padding = store.marks[step_rows], positions != reach[:, :-1]

        batch: FlatBatch = {"mask": ~padding} if self.pad else {}
        for key, kind, path, size in self.picks:
            part = np.s_[:, :size]
            outside = padding[part]
            if size == self.length + 1:
                inside = np.minimum(np.maximum(reach, start), stop)
                values, outside = reading.observations(store, path, slots, inside), inside != reach
            elif kind == "column":
                values = take_rows(store.columns[path], step_rows[part])
            elif kind == "flag":
                values = FLAGS[path](step_marks[part])
            elif kind == "next_obs":
                values = reading.observations(store, path, slots, positions[part] + 1)
            elif kind == "timestep":
                values = positions[part] - start
            else:
                values = np.where(outside, -1, store.ids_of(step_rows[part]))
            if self.pad == "zero" and kind != "step_id":
                erase(values, outside)
            batch[key] = values
        return batch
