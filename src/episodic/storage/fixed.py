"""The store of a dataset: one lane that never changes, in which position, row and id are equal."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, constant, largest, smallest
from episodic.primitives.checks import as_integers
from episodic.primitives.journal import Journal
from episodic.primitives.nest import Path
from episodic.primitives.runs import Runs
from episodic.storage import marks
from episodic.storage.gaps import Gaps
from episodic.storage.store import Decoder, never_issued


class FixedStore:
    """`Store` says what each attribute and method means.

    An episode that lacks its first steps has `first_timesteps` above 0, and `after_terminal` says
    whether the last of the missing steps had `terminated` set.
    """

    live = False
    has_fields = True
    num_lanes = 1
    version = 0
    clears = 0

    def __init__(
        self,
        columns: dict[Path, Array],
        offsets: Index,
        finals: dict[Path, Array],
        known: Array,
        *,
        decoders: Mapping[Path, Decoder] | None = None,
        per_episode: dict[Path, Array] | None = None,
        first_timesteps: Index | None = None,
        after_terminal: Array | None = None,
    ) -> None:
        self.journal = Journal()
        self.columns = {path: column for path, column in columns.items() if path not in marks.FLAGS}
        self.decoders, self.per_episode = dict(decoders or {}), per_episode or {}
        self._first, self.stop = offsets[:-1], offsets[1:]
        self.start = self._first if first_timesteps is None else self._first - first_timesteps
        self.finals, self.known = finals, known
        self.obs_paths: Collection[Path] = finals.keys()
        terminated = columns["terminated",]
        self.end = marks.end_marks(terminated[self.stop - 1], known)
        self.marks = marks.of_steps(terminated, offsets, self.end, after_terminal)
        self.slots: Array = np.arange(len(known), dtype=np.int32).repeat(self.stop - self._first)
        has_final = marks.has_final_row(self.end)
        self.finals_before: Index = has_final.cumsum(dtype=INT) - has_final
        self.heads, self.capacity = offsets[-1:], len(self.marks)
        self._num_rows = constant(len(self.marks), np.float64)
        places = (self._first + self.finals_before)[self._first != self.start]
        self.gaps = Gaps(np.zeros_like(places), places) if len(places) else None
        self.steps_added = len(self.marks)

    def __len__(self) -> int:
        return len(self.marks)

    def tails(self) -> Index:
        return np.zeros(1, INT)

    def frontier(self, finished_only: bool) -> Index:
        return self.heads.copy()

    def random_rows(self, uniform: Array) -> Index:
        return (uniform * self._num_rows).astype(INT)

    def random_slots(self, uniform: Array) -> Index:
        return (uniform * constant(len(self.start), np.float64)).astype(INT)

    def extent(self, slots: Index) -> tuple[Index, Index]:
        return self._first[slots], self.stop[slots]

    def lanes_of(self, slots: Index) -> Index:
        return np.zeros(len(slots), INT)

    def rows_at(self, slots: Index, positions: Index) -> Index:
        return positions

    def lane_rows(self, lanes: Index, positions: Index) -> Index:
        return positions

    def rows_between(self, low: Index, high: Index, before: int = 0, after: int = 0) -> Index:
        stop = min(high.item() + after, len(self.marks))
        return np.arange(max(low.item() - before, 0), stop, dtype=INT)

    def rows_changed(self, heads: Index, before: int, after: int) -> tuple[Index, Index]:
        return self.rows_between(heads, self.heads), self.rows_between(heads, self.heads, before)

    def runs(self, slots: Index, first: Index, lengths: Index, targets: Index) -> Runs:
        return Runs(first, targets, lengths)

    def rows_after(self, rows: Index, steps: Index) -> Index:
        return rows[:, None] + steps

    def ids_of(self, rows: Index) -> Index:
        return rows

    def slots_and_positions(self, rows: Index) -> tuple[Index, Index]:
        return self.slots[rows].astype(INT), rows

    def episode_ids(self, slots: Index) -> Index:
        return slots

    def slots_in_order(self) -> Index:
        return np.arange(len(self.start), dtype=INT)

    def find(self, step_ids: Any) -> tuple[Index, Array]:
        ids = as_integers("ids", step_ids)
        if ids.size and (smallest(ids) < -1 or largest(ids) >= len(self.marks)):
            raise never_issued(ids[(ids < -1) | (ids >= len(self.marks))])
        return ids.copy(), ids >= 0
