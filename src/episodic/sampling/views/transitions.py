"""Steps with what came of them: one step on, or n."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from episodic.primitives.arrays import Array, Index, copy_rows, singly
from episodic.primitives.checks import checked_names, real_number, whole_number
from episodic.primitives.nest import Path
from episodic.sampling.eligibility import Eligibility
from episodic.sampling.views import base
from episodic.sampling.views.base import FlatBatch, Key, Reader, View
from episodic.sampling.views.n_step import NStep
from episodic.sources import marks
from episodic.sources.marks import FLAGS
from episodic.sources.store import Store


@dataclass(frozen=True)
class Transitions(View):
    """Every field as [B, ...], and `next_obs`. With `gamma`, `discount` is added, and a target is
    always `reward + discount * V(next_obs)`.

    With `n_step`, `reward` is the discounted sum over up to that many steps, stopping at the
    episode's end or its first `terminated`; the flags and `next_obs` are those of the last.
    `stack=k` makes `obs` and `next_obs` [B, k, ...], oldest first. With `fields`, the batch holds
    just those named, so name `next_obs` and the flags if they are wanted.
    """

    default_by: ClassVar[str] = "uniform"

    n_step: int = 1
    gamma: float | None = None
    stack: int | None = None
    fields: Sequence[str] | None = None

    def __post_init__(self) -> None:
        self._settle("n_step", whole_number)
        self._settle("gamma", real_number, most=1)
        self._settle("stack", whole_number)
        self._settle("fields", checked_names)
        if self.n_step > 1 and self.gamma is None:
            raise ValueError(f"n_step={self.n_step} sums discounted rewards, so it needs gamma")

    def eligibility(self, store: Store) -> Eligibility:
        # Only a source that has observations can lack a next one; a new buffer is yet to show.
        has_obs = bool(store.finals) or not store.columns
        reads_next = has_obs if self.fields is None else base.names_next_obs(self.fields)
        return Eligibility(behind=(self.stack or 1) - 1, padded=True, reads_next=reads_next)

    def reader(self, store: Store) -> Reader:
        return _TransitionReader(store, self)


class _TransitionReader:
    def __init__(self, store: Store, view: Transitions) -> None:
        self.store, self.stack = store, view.stack
        picks = base.picks(store, view.fields, next_obs=True)
        self.n_step = None
        if view.gamma is not None:
            picks = [pick for pick in picks if pick.key != "discount"]
            summed = [pick for pick in picks if pick.path[:1] == ("reward",) and view.n_step > 1]
            picks = [pick for pick in picks if pick not in summed]
            reads_next = view.eligibility(store).reads_next
            self.n_step = NStep(store, view.n_step, view.gamma, summed, reads_next)

        # For each stacked leaf, the keys that want it now (0) and next (1).
        self.stacked: dict[Path, dict[int, Key]] = {}
        if view.stack is not None:
            for key, kind, path, _ in picks:
                if path in store.finals:
                    self.stacked.setdefault(path, {})[int(kind == "next_obs")] = key
            picks = [pick for pick in picks if pick.path not in self.stacked]
            self.frames = np.arange(1 - view.stack, 1) + np.arange(2)[:, None, None]
            every_step = np.arange(1 - view.stack, view.n_step)[None, None]
            self.reach = self.frames if view.n_step == 1 else every_step  # whose marks matter

        self.columns = [
            (key, store.columns[path]) for key, kind, path, _ in picks if kind == "column"
        ]
        self.flags = [(key, FLAGS[path]) for key, kind, path, _ in picks if kind == "flag"]
        self.following = [
            (key, path, store.columns[path][1:])
            for key, kind, path, _ in picks
            if kind == "next_obs"
        ]
        self.counters = [pick.kind for pick in picks if pick.kind in ("timestep", "step_id")]

    def __call__(self, rows: Index) -> FlatBatch:
        store = self.store
        batch: FlatBatch = {}
        for key, column in self.columns:
            batch[key] = column[rows] if column.ndim == 1 else column.take(rows, 0)
        last = rows if self.n_step is None else self.n_step(rows, batch)
        last_marks = store.marks[last]
        if marks.all_plain(last_marks):
            for key, _ in self.flags:
                batch[key] = np.zeros(len(rows), bool)
            for key, _, shifted in self.following:
                batch[key] = shifted.take(last, 0)
        else:
            for key, flag in self.flags:
                batch[key] = flag(last_marks)
            self._read_next_obs(last, last_marks, batch)
        if self.stacked:
            self._read_stacks(rows, last, batch)
        for kind in self.counters:
            batch[kind] = store.timesteps(rows) if kind == "timestep" else store.ids_of(rows).copy()
        return batch

    def _read_next_obs(self, last: Index, last_marks: Array, batch: FlatBatch) -> None:
        """The next row, except at the ends of episodes."""
        store = self.store
        ends = [(at, store.slots[last[at]]) for at in singly(marks.ends(last_marks).nonzero()[0])]
        for key, path, shifted in self.following:
            # "clip" is for a dataset's very last step, which is an end.
            batch[key] = values = (shifted if len(shifted) else store.columns[path]).take(
                last, 0, None, "clip"
            )
            for at, slots in ends:
                copy_rows(values, at, store.finals[path], slots)

    def _read_stacks(self, rows: Index, last: Index, batch: FlatBatch) -> None:
        """Both stacks of a leaf come from one allocation: with two, the allocator hands the
        memory back after every batch, and the page faults cost more than the copy."""
        store = self.store
        nearby = rows[:, None] + self.reach
        slots = None
        if not marks.all_plain(store.marks.take(nearby[0], None, None, "wrap")):
            slots, now = store.place(rows)
            places = (
                np.array([now, now if last is rows else store.place(last)[1]])[:, :, None]
                + self.frames
            )
            np.maximum(places, store.start[slots][:, None], out=places)
        elif self.reach is self.frames:
            places = nearby
        else:
            places = np.array([rows, last])[:, :, None] + self.frames
        for path, keys in self.stacked.items():
            wanted = places if len(keys) == 2 else places[list(keys)]
            stacks = (
                store.columns[path].take(wanted, 0)
                if slots is None
                else store.observations(path, slots, wanted)
            )
            for when, key in keys.items():
                batch[key] = stacks[when if len(keys) == 2 else 0]
