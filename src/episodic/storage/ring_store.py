"""A ring as samplers read it. `Store` says what each attribute and method means.

Loading numbers the slots afresh. So that a loaded sampler draws what the saved one would have, no
draw may depend on slot numbers or on the table's size.
"""

from __future__ import annotations

from collections.abc import Collection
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
from episodic.storage.gaps import GapFinder, Gaps
from episodic.storage.store import Decoder, never_issued


class RingStore:
    """The arrays of a ring, and the methods that only read them. `Ring` adds the changes."""

    live = True

    def __init__(self, num_lanes: int, lane_capacity: int, journal: Journal) -> None:
        self.num_lanes, self.lane_capacity, self.journal = num_lanes, lane_capacity, journal
        self.capacity = num_lanes * lane_capacity
        self.cursor = cursor = Cursor(num_lanes, lane_capacity)
        self.episodes = EpisodeIndex(num_lanes, 0)
        self.heads = cursor.heads
        # Each lane's steps before this position were cleared, or were evicted before a save.
        self.cleared_until = np.zeros(num_lanes, INT)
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
        # With one lane, these 0-d views follow its oldest position and its head.
        self._only_lane = (cursor.oldest[0, ...], cursor.heads[0, ...])
        self._has_wrapped = False
        self._oldest_episode = (-1, 0)  # its id and its slot, when they were last worked out
        self._gap_finder = GapFinder()
        self.link_episode_table()

    def link_episode_table(self) -> None:
        """Point the attributes of `Store` at the table's arrays, whenever those are replaced."""
        table = self.episodes
        self.start, self.stop = table.start, table.stop
        self.end, self.known = table.end, table.known
        self.finals, self.finals_before = table.finals, table.finals_before
        self.obs_paths: Collection[Path] = table.finals.keys()

    @property
    def version(self) -> int:
        counts = self.cursor.counts
        return counts[STEADY_STEPS] + counts[OTHER_CHANGES]

    @property
    def steps_added(self) -> int:
        added: int = self.heads.item() if self.num_lanes == 1 else int(np.add.reduce(self.heads))
        return added

    @property
    def gaps(self) -> Gaps | None:
        return self._gap_finder.find(self.episodes, self.tails)

    def __len__(self) -> int:
        return int((self.heads - self.tails()).sum())

    def tails(self) -> Index:
        tails: Index = np.maximum(self.cleared_until, self.cursor.oldest)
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

    def extent(self, slots: Index | slice) -> tuple[Index, Index]:
        episodes = self.episodes
        if self.num_lanes == 1:
            oldest, heads = self._only_lane
        else:
            lanes = episodes.lane[slots]
            oldest, heads = self.cursor.oldest[lanes], self.heads[lanes]
        return np.maximum(episodes.first_added[slots], oldest), np.minimum(
            episodes.stop[slots], heads
        )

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
            return self._rows_from(low, -before, min(high.item() + after - first, cycle))
        counts = high - low
        most = largest(counts)
        if most == smallest(counts) and most + before + after <= cycle:
            return self._rows_from(low, -before, before + most + after)
        counts = np.minimum(np.maximum(counts + (before + after), 0), self._cycle)
        lanes = np.arange(self.num_lanes).repeat(counts)
        return self.lane_rows(lanes, ranges(low - before, counts))

    def rows_changed(self, heads: Index, before: int, after: int) -> tuple[Index, Index]:
        reserved = self.cursor.cycle - self.lane_capacity  # the rows after the newest step
        if self.num_lanes == 1:
            most, spread = self.heads.item() - heads.item(), 0
        else:
            counts = self.heads - heads
            most = largest(counts)
            spread = most if most <= reserved else most - smallest(counts)
        count = before + most + reserved + after
        if spread > reserved or count > self.cursor.cycle:
            new = self.rows_between(heads, self.heads)
            return new, self.rows_between(heads, self.heads, before, reserved + after)
        # Every lane is taken to have as many new steps as the fastest: the rest are reserved rows.
        rows = self._rows_from(heads, -before, count)
        return rows[before * self.num_lanes : (before + most) * self.num_lanes], rows

    def _rows_from(self, positions: Index, shift: int, count: int) -> Index:
        """`count` rows of each lane, from its position plus `shift` on: every lane's first row,
        then every lane's second, and so on."""
        if self.num_lanes == 1:
            first = (positions.item() + shift) % self.cursor.cycle
            rows = np.arange(first, first + count, dtype=INT)
            return rows if first + count <= self.cursor.cycle else rows % self._cycle
        rows = positions + np.arange(shift, shift + count, dtype=INT)[:, None]
        rows %= self._cycle
        rows += self.cursor.first_rows
        return rows.ravel()

    def runs(self, slots: Index, first: Index, lengths: Index, targets: Index) -> Runs:
        rows, others, lengths = self.unbroken(self.lanes_of(slots), first, lengths, targets)
        return Runs(rows, others, lengths)

    def unbroken(
        self, lanes: Index, first: Index, lengths: Index, others: Index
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
        others[seconds] += lengths[seconds - 1]
        return rows, others, lengths

    def rows_after(self, rows: Index, steps: Index) -> Index:
        offsets = (rows % self._width)[:, None]
        after: Index = (offsets + steps) % self._cycle + (rows[:, None] - offsets)
        return after

    def ids_of(self, rows: Index) -> Index:
        return self.ids[rows]

    def slots_and_positions(self, rows: Index) -> tuple[Index, Index]:
        return self.slots[rows].astype(INT), self.ids[rows] // self._num_lanes

    def episode_ids(self, slots: Index) -> Index:
        return self.episodes.ids[slots]

    def random_slots(self, uniform: Array) -> Index:
        oldest = self._oldest_episode_id()
        episodes, latest = self.episodes, self.episodes.latest
        count = latest.num_begun - oldest
        numbers = (uniform * constant(count, np.float64)).astype(INT)
        place = latest.num_taken - count
        if place >= 0 and episodes.ordered_ids.item(place) == oldest:  # no later id is missing
            return episodes.order[place:][numbers]
        return episodes.slots_of(numbers + oldest)

    def _oldest_episode_id(self) -> int:
        """The least id of an episode that is open or has a stored step, or else the latest."""
        episodes, (episode_id, slot) = self.episodes, self._oldest_episode
        tail = max(
            self.cursor.oldest.item(episodes.lane.item(slot)), episodes.first_added.item(slot)
        )
        if episodes.ids.item(slot) != episode_id or episodes.stop.item(slot) <= tail:
            tails, latest = self.tails(), episodes.latest
            rows = (tails % self._cycle + self.cursor.first_rows)[tails < self.heads]
            slots = np.concatenate([self.slots[rows], latest.slots[latest.is_open]])
            if not len(slots):
                return latest.num_begun - 1
            slot = slots.item(episodes.ids[slots].argmin())
            self._oldest_episode = episodes.ids.item(slot), slot
        return self._oldest_episode[0]

    def slots_in_order(self) -> Index:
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
