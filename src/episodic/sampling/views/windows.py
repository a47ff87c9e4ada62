"""Runs of consecutive steps inside one episode."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from episodic.primitives.arrays import Array, Index, constant, erase, row_bytes
from episodic.primitives.checks import checked_names, whole_number
from episodic.sampling.eligibility import Eligibility
from episodic.sampling.views import base
from episodic.sampling.views.base import FlatBatch, Pick, Reader, View
from episodic.sampling.views.stream import STREAM_KEYS, StreamReader
from episodic.sources import marks
from episodic.sources.marks import FLAGS, LOST, UNSTORED
from episodic.sources.store import Store


@dataclass(frozen=True)
class Windows(View):
    """Every field as [B, length, ...]. The window at anchor `t` starts at `t - before`.

    With `pad=None` it lies inside its episode. With "zero" or "edge" it may hang over the start
    by `before` and over a finished episode's end by `after` (default: until every step is an
    anchor), and `mask` is added. With `stride`, every stride-th anchor is eligible.

    `fields` is a list of names, or a dict of name to number of rows; `obs` may have `length + 1`.
    `cross_episodes` reads along an environment's stream, with final observations as rows.
    """

    default_by: ClassVar[str] = "length"

    length: int
    pad: str | None = None
    before: int = 0
    after: int | None = None
    stride: int = 1
    fields: Sequence[str] | Mapping[str, int] | None = None
    cross_episodes: bool = False

    def __post_init__(self) -> None:
        for name, least in (("length", 1), ("before", 0), ("after", 0), ("stride", 1)):
            self._settle(name, whole_number, least=least)
        if self.pad not in (None, "zero", "edge"):
            raise ValueError(f'pad must be None, "zero" or "edge", not {self.pad!r}')
        if self.before >= self.length:
            raise ValueError(
                f"before={self.before} leaves the anchor outside a window of {self.length}"
            )
        if self.after and self.pad is None:
            raise ValueError(
                f'after={self.after} hangs over the episode\'s end; pass pad="zero" or "edge"'
            )
        self._settle("fields", self._lengths if isinstance(self.fields, Mapping) else checked_names)
        if self.cross_episodes and (self.pad or self._reads_next()):
            raise ValueError(
                "cross_episodes takes no pad, next_obs or longer obs: its windows run on into the "
                "next episode, and final observations are rows of their own"
            )

    def _lengths(self, name: str, fields: Mapping[str, Any]) -> dict[str, int]:
        lengths = {}
        for field in checked_names(name, list(fields)):
            lengths[field] = whole_number(f"the length of {field}", fields[field])
            most = self.length + (field.split("/")[0] == "obs")
            if lengths[field] > most:
                raise ValueError(
                    f"{field} can have at most {most} rows in a window of {self.length}, not "
                    f"{lengths[field]}"
                )
        return lengths

    def _reads_next(self) -> bool:
        longer = isinstance(self.fields, Mapping) and self.length + 1 in self.fields.values()
        return longer or base.names_next_obs(self.fields or ())

    def eligibility(self, store: Store) -> Eligibility:
        ahead = self.length - 1 - self.before
        return Eligibility(
            behind=self.before,
            padded=self.pad is not None,
            ahead=ahead,
            overhang=0 if self.pad is None else ahead if self.after is None else self.after,
            stride=self.stride,
            reads_next=self._reads_next(),
            crosses=self.cross_episodes,
        )

    def added_keys(self) -> list[str]:
        return list(STREAM_KEYS) if self.cross_episodes else ["mask"] if self.pad else []

    def reader(self, store: Store) -> Reader:
        picks = base.picks(store, self.fields)
        if self.cross_episodes:
            return StreamReader(store, picks, self.length, self.before)
        return _WindowReader(store, picks, self.length, self.before, self.pad, self._reads_next())


def read_windows(
    store: Store,
    picks: list[Pick],
    rows: Index,
    length: int,
    before: int,
    pad: str | None,
    reads_next: bool,
) -> FlatBatch:
    """Any windows, row by row. This defines what a window holds."""
    slots, anchors = store.place(rows)
    positions = wanted = anchors[:, None] + np.arange(-before, length - before)
    start, stop = store.start[slots][:, None], store.stop[slots][:, None]
    if reads_next:
        stop = stop - (store.end[slots] == LOST)[:, None]
    if pad:
        positions = np.minimum(np.maximum(wanted, start), stop - 1)
    step_rows = store.rows_at(slots[:, None], positions)
    step_marks, padding = store.marks[step_rows], positions != wanted

    batch: FlatBatch = {}
    for key, kind, path, size in picks:
        part = np.s_[:, :size]
        outside = padding[part]
        if size == length + 1:
            reach = anchors[:, None] + np.arange(-before, size - before)
            inside = np.minimum(np.maximum(reach, start), stop)
            values, outside = store.observations(path, slots, inside), inside != reach
        elif kind == "column":
            values = store.columns[path].take(step_rows[part], 0)
        elif kind == "flag":
            values = FLAGS[path](step_marks[part])
        elif kind == "next_obs":
            values = store.observations(path, slots, positions[part] + 1)
        elif kind == "timestep":
            values = positions[part] - start
        else:
            values = np.where(outside, -1, store.ids_of(step_rows[part]))
        if pad == "zero" and kind != "step_id":
            erase(values, outside)
        batch[key] = values
    if pad:
        batch["mask"] = ~padding
    return batch


class _Runs:
    """Copies `length` consecutive rows of a column from each of many first rows.

    In a view whose overlapping items are whole windows, each window is a single `memcpy`.
    """

    def __init__(self, column: Array, length: int, shift: int = 0) -> None:
        step = row_bytes(column)
        count = len(column) - length - shift + 1
        self.windows: Array = np.ndarray(
            (count,), f"V{step * length}", column, step * shift, (step,)
        )
        self.dtype = np.dtype((column.dtype, (length, *column.shape[1:])))


class _WindowReader:
    """Copies every window as one run, then mends the few that wrap, end or need padding."""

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
        self.last_start = constant(len(store.marks) - length - reads_next)
        sizes = [
            row_bytes(store.columns[pick.path]) * (length + 1)
            for pick in picks
            if pick.path in store.columns
        ]
        self.by_runs = self.last_start >= 0 and all(0 < size < 2**31 for size in sizes)
        if not self.by_runs:
            return
        self.marks = _Runs(store.marks, length)
        self.runs = [
            (key, _Runs(store.columns[path], size or length, shift=kind == "next_obs"))
            for key, kind, path, size in picks
            if kind in ("column", "next_obs")
        ]
        self.flags = [(key, FLAGS[path], size) for key, kind, path, size in picks if kind == "flag"]
        self.counters = [pick for pick in picks if pick.kind in ("timestep", "step_id")]
        self.inside_episode = not (before or pad or reads_next)
        self.in_bounds = self.inside_episode and not store.live

    def __call__(self, rows: Index) -> FlatBatch:
        if not self.by_runs or not len(rows):
            return self._exactly(rows)
        starts = wanted = rows
        if self.before:
            wanted = rows - self.before
            starts = np.maximum(wanted, 0)
        if not self.in_bounds:
            starts = np.minimum(starts, self.last_start)
        window_marks = np.frombuffer(self.marks.windows[starts], self.marks.dtype)
        special = self._special(window_marks, starts, wanted)
        if special is not None and 2 * len(special) > len(rows):
            return self._exactly(rows)

        batch: FlatBatch = {}
        for key, runs in self.runs:
            batch[key] = np.frombuffer(runs.windows[starts], runs.dtype)
        for key, flag, size in self.flags:
            batch[key] = flag(window_marks if size is None else window_marks[:, :size])
        for key, kind, _, size in self.counters:
            steps = np.arange(-self.before, (size or self.length) - self.before)
            if kind == "timestep":
                batch[key] = self.store.timesteps(rows)[:, None] + steps
            else:
                batch[key] = self.store.ids_of(rows)[:, None] + steps * self.store.num_lanes
        if self.pad:
            batch["mask"] = np.ones(window_marks.shape, bool)
        if special is not None:
            for key, values in self._exactly(rows[special]).items():
                batch[key][special] = values
        return batch

    def _special(self, window_marks: Array, starts: Index, wanted: Index) -> Index | None:
        """The windows that are not simply the rows from `starts` on, or None."""
        if self.inside_episode:  # so it can only wrap, and then it holds the mirror row
            if self.in_bounds or UNSTORED not in window_marks.tobytes():
                return None
            broken = window_marks == UNSTORED
        else:
            broken = marks.ends(window_marks)
            if not self.reads_next:
                broken[:, -1] = window_marks[:, -1] == UNSTORED
        is_special = starts != wanted
        is_special[broken.ravel().nonzero()[0] // self.length] = True
        special = is_special.nonzero()[0]
        return special if len(special) else None

    def _exactly(self, rows: Index) -> FlatBatch:
        return read_windows(
            self.store, self.picks, rows, self.length, self.before, self.pad, self.reads_next
        )
