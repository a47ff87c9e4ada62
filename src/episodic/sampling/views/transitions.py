"""Steps with what came of them: one step on, or n."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from episodic.primitives.arrays import Array, Index, copy_rows, row_bytes, singly
from episodic.primitives.checks import checked_names, real_number, whole_number
from episodic.primitives.helper_thread import WORTH_SHARING, share
from episodic.sampling.eligibility import Eligibility
from episodic.sampling.views import base
from episodic.sampling.views.base import FlatBatch, Key, Reader, View
from episodic.sampling.views.n_step import NStep
from episodic.sampling.views.stacks import Stacks
from episodic.storage import marks, reading
from episodic.storage.marks import FLAGS
from episodic.storage.store import Store

_MANY = 2048  # narrow rows wait on memory, so this many are worth sharing whatever their bytes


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
        self._check_if_given("n_step", whole_number)
        self._check_if_given("gamma", real_number, most=1)
        self._check_if_given("stack", whole_number)
        self._check_if_given("fields", checked_names)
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
        self.store = store
        picks = base.picks(store, view.fields, next_obs=True)
        self.template: dict[Key, Any] = dict.fromkeys(pick.key for pick in picks)  # fixes the order
        self.n_step = None
        if view.gamma is not None:
            picks = [pick for pick in picks if pick.key != "discount"]
            summed = [pick for pick in picks if pick.path[:1] == ("reward",) and view.n_step > 1]
            picks = [pick for pick in picks if pick not in summed]
            reads_next = view.eligibility(store).reads_next
            self.n_step = NStep(store, view.n_step, view.gamma, summed, reads_next)

        self.stacks = None
        if view.stack is not None:
            stacked = [pick for pick in picks if pick.path in store.finals]
            picks = [pick for pick in picks if pick not in stacked]
            self.stacks = Stacks(store, stacked, view.stack, view.n_step)

        columns = [pick for pick in picks if pick.kind == "column"]
        obs = [(key, store.columns[path]) for key, _, path, _ in columns if path[0] == "obs"]
        others = [(key, store.columns[path]) for key, _, path, _ in columns if path[0] != "obs"]
        self.columns = obs + others  # obs first, while next_obs has it in the cache
        # The helper takes wide observations, while we take the next ones; or else the others.
        width = 2 * sum(row_bytes(column) for _, column in obs)
        self.many = min(_MANY, WORTH_SHARING // max(width, 1)) if obs and others else math.inf
        self.theirs, self.ours = (obs, others) if self.many < _MANY else (others, obs)
        self.flags = [(key, FLAGS[path]) for key, kind, path, _ in picks if kind == "flag"]
        self.following = [
            (key, path, store.columns[path][1:])
            for key, kind, path, _ in picks
            if kind == "next_obs"
        ]
        self.counters = [pick.kind for pick in picks if pick.kind in ("timestep", "step_id")]

    def __call__(self, rows: Index) -> FlatBatch:
        store = self.store
        batch = self.template.copy()
        shared = len(rows) >= self.many
        finish = share(partial(_read_columns, self.theirs, rows, batch)) if shared else None
        last = rows if self.n_step is None else self.n_step(rows, batch)
        last_marks = store.marks[last]
        if marks.all_plain(last_marks):
            for key, _ in self.flags:
                batch[key] = np.zeros(len(rows), bool)
            for key, _, shifted in self.following:
                batch[key] = shifted.take(last, 0, None, "clip")
        else:
            for key, flag in self.flags:
                batch[key] = flag(last_marks)
            self._read_next_obs(last, last_marks, batch)
        _read_columns(self.ours if finish else self.columns, rows, batch)
        for kind in self.counters:
            batch[kind] = (
                reading.timesteps(store, rows) if kind == "timestep" else store.ids_of(rows).copy()
            )
        if self.stacks is not None:  # last, as copying frames empties the cache
            self.stacks(rows, last, batch)
        if finish:
            finish()
        return batch

    def _read_next_obs(self, last: Index, last_marks: Array, batch: FlatBatch) -> None:
        """The next row, except at the ends of episodes."""
        store = self.store
        ends = [(at, store.slots[last[at]]) for at in singly(marks.ends(last_marks).nonzero()[0])]
        for key, path, shifted in self.following:
            # "clip" is for a dataset's very last step, which is an end.
            column = shifted if len(shifted) else store.columns[path]
            batch[key] = values = column.take(last, 0, None, "clip")
            for at, slots in ends:
                copy_rows(values, at, store.finals[path], slots)


def _read_columns(columns: list[tuple[Key, Array]], rows: Index, batch: FlatBatch) -> None:
    for key, column in columns:  # the rows are in range, and "clip" has the tightest loop
        batch[key] = column[rows] if column.ndim == 1 else column.take(rows, 0, None, "clip")
