"""A ring as samplers read it. `Store` says what each attribute and method means.

Loading numbers the slots afresh. So that a loaded sampler draws what the saved one would have, no
draw may depend on slot numbers or on the table's size: draw episodes by id, with
`episode_id_range` and `slots_of`, and list them with `slots_in_order`. Pass `find` the caller's
own ids, not a converted copy, since it refuses a dtype that is too narrow.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from episodic.primitives.arrays import (
    INT,
    Array,
    Index,
    constant,
    has_true,
    largest,
    ranges,
    smallest,
)
from episodic.primitives.checks import as_integers
from episodic.primitives.journal import Journal
from episodic.primitives.nest import Path
from episodic.primitives.runs import Runs
from episodic.storage.cursor import OTHER_CHANGES, STEADY_STEPS, Cursor, RowIndex
from episodic.storage.episode_index import EpisodeIndex
from episodic.storage.store import Decoder, never_issued


class RingStore:
    live = True

    def __init__(self, num_lanes: int, lane_capacity: int, journal: Journal) -> None:
        self.num_lanes, self.lane_capacity, self.journal = num_lanes, lane_capacity, journal
        self.capacity = num_lanes * lane_capacity
        self.cursor = cursor = Cursor(num_lanes, lane_capacity)
        self.episodes = EpisodeIndex(num_lanes, 0)
        self.heads = cursor.heads
        self.floors = np.zeros(num_lanes, INT)  # each lane's first position that was not cleared
        self.clears = 0

        # There are no rows until the first observation shows what they must hold.
        self.has_fields = False
        self.columns: dict[Path, Array] = {}
        self.decoders: dict[Path, Decoder] = {}
        self.per_episode: dict[Path, Array] = {}
        self.marks, self.slots, self.ids = RowIndex.empty(0)

        self._cycle, self._width = constant(cursor.cycle), constant(cursor.width)
        self._num_lanes = constant(num_lanes)
        self._num_rows = constant(num_lanes * cursor.width, np.float64)
        self._only_lane = (cursor.oldest[0, ...], cursor.heads[0, ...])
        self._has_wrapped = False
        self.show_episode_table()

    def show_episode_table(self) -> None:
        """Call whenever the table's arrays have been replaced."""
        table = self.episodes
        self.start, self.stop, self.end, self.known = (
            table.start,
            table.stop,
            table.end,
            table.known,
        )
        self.finals, self.finals_before = table.finals, table.finals_before

    @property
    def version(self) -> int:
        counts = self.cursor.counts
        return counts[STEADY_STEPS] + counts[OTHER_CHANGES]

    def __len__(self) -> int:
        return int((self.heads - self.tails()).sum())

    def tails(self) -> Index:
        tails: Index = np.maximum(self.floors, self.cursor.oldest)
        return tails

    def frontier(self, finished_only: bool) -> Index:
        if finished_only and len(self.marks):
            latest = self.episodes.latest
            return np.where(latest.is_open, self.episodes.start[latest.slots], self.heads)
        return self.heads.copy()

    def random_rows(self, uniform: Array) -> Index:
        if self._has_wrapped or (used := largest(self.heads)) >= self.cursor.cycle:
            self._has_wrapped = True
            return (uniform * self._num_rows).astype(INT)
        rows = (uniform * constant(used * self.num_lanes, np.float64)).astype(INT)
        if self.num_lanes > 1 and used:
            rows += rows // constant(used) * constant(self.cursor.width - used)
        return rows

    def extent(self, slots: Index) -> tuple[Index, Index]:
        episodes = self.episodes
        if self.num_lanes == 1:
            oldest, heads = self._only_lane
        else:
            lanes = episodes.lane[slots]
            oldest, heads = self.cursor.oldest[lanes], self.heads[lanes]
        return np.maximum(episodes.floor[slots], oldest), np.minimum(episodes.stop[slots], heads)

    def lanes_of(self, slots: Index) -> Index:
        return self.episodes.lane[slots]

    def rows_at(self, slots: Index, positions: Index) -> Index:
        if self.num_lanes == 1:
            return positions % self._cycle
        return self.cursor.rows_of(self.episodes.lane[slots], positions)

    def lane_rows(self, lanes: Index, positions: Index) -> Index:
        return self.cursor.rows_of(lanes, positions)

    def rows_between(self, low: Index, high: Index, before: int = 0, after: int = 0) -> Index:
        cycle = self.cursor.cycle
        if self.num_lanes == 1:
            first = low.item() - before
            return np.arange(first, min(high.item() + after, first + cycle)) % self._cycle
        counts = high - low
        most = largest(counts)
        if most == smallest(counts) and most + before + after <= cycle:
            positions = low + np.arange(-before, most + after)[:, None]
            rows: Index = positions % self._cycle + self.cursor.first_rows
            return rows.ravel()
        counts = np.minimum(np.maximum(counts + (before + after), 0), self._cycle)
        lanes = np.arange(self.num_lanes).repeat(counts)
        return self.lane_rows(lanes, ranges(low - before, counts))

    def runs(self, slots: Index, first: Index, lengths: Index, targets: Index) -> Runs:
        rows, others, lengths = self.unbroken(self.lanes_of(slots), first, lengths, targets)
        return Runs(rows, others, lengths)

    def unbroken(
        self, lanes: Index, first: Index, lengths: Index, others: Index, stride: int = 1
    ) -> tuple[Index, Index, Index]:
        """The first rows of runs of positions, their places `others` in another array, and their
        lengths. A run that passes the end of its lane becomes two."""
        offsets, first_rows = first % self._cycle, self.cursor.first_rows[lanes]
        beyond = offsets + lengths - self._cycle
        rows = offsets + first_rows
        broken = (beyond > 0).nonzero()[0]
        if not len(broken):
            return rows, others, lengths
        copies = (beyond > 0) + 1
        rows, others, lengths = rows.repeat(copies), others.repeat(copies), lengths.repeat(copies)
        seconds = broken + np.arange(1, len(broken) + 1)
        lengths[seconds - 1] -= beyond[broken]
        rows[seconds], lengths[seconds] = first_rows[broken], beyond[broken]
        others[seconds] += lengths[seconds - 1] * stride
        return rows, others, lengths

    def rows_after(self, rows: Index, steps: Index) -> Index:
        offsets = (rows % self._width)[:, None]
        after: Index = (offsets + steps) % self._cycle + (rows[:, None] - offsets)
        return after

    def ids_of(self, rows: Index) -> Index:
        return self.ids[rows]

    def place(self, rows: Index) -> tuple[Index, Index]:
        return self.slots[rows].astype(INT), self.ids[rows] // self._num_lanes

    def episode_ids(self, slots: Index) -> Index:
        return self.episodes.ids[slots]

    def episode_id_range(self) -> tuple[int, int]:
        """The least id of an episode with a stored step, and the next id to be issued."""
        tails, next_id = self.tails(), self.episodes.latest.num_begun
        rows = (tails % self._cycle + self.cursor.first_rows)[tails < self.heads]
        return (smallest(self.episodes.ids[self.slots[rows]]) if len(rows) else next_id), next_id

    def slots_of(self, episode_ids: Index) -> Index:
        """An episode that has been evicted may give a slot that holds no step."""
        return self.episodes.slots_of(episode_ids)

    def slots_in_order(self) -> Index:
        """Every slot that may hold a step, in order of their episodes' ids."""
        return self.episodes.order[: self.episodes.latest.num_taken]

    def find(self, step_ids: Any) -> tuple[Index, Array]:
        ids = as_integers("ids", step_ids)
        if self._is_too_narrow(getattr(step_ids, "dtype", INT)):
            raise ValueError(
                f"ids have outgrown {step_ids.dtype}, and may have wrapped around, as when JAX "
                "narrows them to int32; keep them as int64"
            )
        positions, lanes = np.divmod(ids, self._num_lanes)
        unknown = positions >= self.heads[lanes]
        if has_true(unknown) or (ids.size and smallest(ids) < -1):
            raise never_issued(ids[unknown | (ids < -1)])
        stored = positions >= self.tails()[lanes]
        return np.asarray(self.lane_rows(lanes, positions)), np.asarray(stored)

    def _is_too_narrow(self, dtype: Any) -> bool:
        """Whether ids have been issued that this dtype, NumPy's or PyTorch's, cannot hold."""
        if dtype is INT or getattr(dtype, "itemsize", 8) >= 8:
            return False
        is_signed = "uint" not in str(dtype)
        newest = largest(self.cursor.next_ids) - self.num_lanes
        return bool(newest >= 2 ** (8 * dtype.itemsize - is_signed))
