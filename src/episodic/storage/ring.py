"""The store of a live buffer: one ring of rows for each environment.

A lane of `share` steps has `share + 3` rows. The *head* row holds the current observation and
takes the next action. The *spare* row after it takes the next observation, so a step is written
first and committed by moving the cursor, and a refused step leaves nothing behind. The *mirror*
row after the ring's end repeats its first observation, so `next_obs` is always in the next row.

Eviction costs nothing: a step is gone once the head is `share` positions past it, and the slots
of evicted episodes are collected only when the table runs out.
"""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import (
    INT,
    Array,
    Index,
    constant,
    copy_rows,
    has_true,
    largest,
    ranges,
    smallest,
)
from episodic.primitives.checks import as_integers
from episodic.primitives.journal import Journal
from episodic.primitives.memory import TooLargeError, describe_bytes, memory_size
from episodic.primitives.nest import Path
from episodic.primitives.runs import Runs
from episodic.primitives.state import Lanes, State
from episodic.sources.schema import Spec
from episodic.storage.marks import LOST, PLAIN, TRUNCATED, UNSTORED
from episodic.storage.store import never_issued

SomeLanes: TypeAlias = "int | Index"  # one lane as an integer is ten times as fast as an array

_NEVER = np.iinfo(np.int64).max // 2
_MARK_IF_STEPPING = np.array([UNSTORED, PLAIN], np.uint8)
_INDEX = {"marks": np.uint8, "slots": np.int32, "ids": np.int64}
_TABLE = dict.fromkeys(("start", "stop", "floor", "lane", "serial", "finals_before"), INT) | {
    "end": np.dtype(np.uint8),
    "known": np.dtype(bool),
}
_PER_LANE = ("heads", "floors", "current", "running", "lane_finals")
_COUNTS = ("version", "clears", "num_opened")


class Ring:
    live = True
    has_fields = False
    version = clears = 0

    columns: dict[Path, Array]
    finals: dict[Path, Array]
    per_episode: dict[Path, Array]
    decoders: dict[Path, Any]
    marks: Array
    slots: Array
    start: Index
    stop: Index
    end: Array
    known: Array
    finals_before: Index
    ids: Index  # [R]
    floor: Index  # for each episode, its first position that no `clear` has removed
    lane: Index
    serial: Index  # its episode id

    def __init__(self, num_lanes: int, share: int) -> None:
        self.journal, self.capacity = Journal(), num_lanes * share
        self.decoders, self.per_episode = {}, {}
        self.num_lanes, self.share = num_lanes, share
        self.size = share + 2  # the rows that positions wrap around
        self.width = share + 3
        self._size, self._width, self._num_lanes = map(constant, (self.size, self.width, num_lanes))
        self._num_rows = constant(num_lanes * self.width, np.float64)
        self.bases = np.arange(num_lanes) * self.width

        # Everything that moves with a step is in one array, so that one addition moves it all.
        self._cursor = np.zeros((5, num_lanes), INT)
        self.rows, self.spare_rows, self.next_ids, self.heads, self._oldest = self._cursor
        self._only_lane = (self._oldest[0, ...], self.heads[0, ...])
        self._stride = np.ones_like(self._cursor)
        self._stride[2] = num_lanes
        self._all_unstored, self._all_plain = _MARK_IF_STEPPING[:, None].repeat(num_lanes, 1)
        self.floors = np.zeros(num_lanes, INT)  # the heads at the latest `clear`
        self.current = np.zeros(num_lanes, np.int32)  # the slot of the latest episode
        self.running = np.zeros(num_lanes, bool)  # whether that episode is open
        self.lane_finals = np.zeros(num_lanes, INT)
        self.num_opened = 0

        self.columns, self.finals = {}, {}
        self._free, self._num_free = np.zeros(0, INT), 0  # a stack of slots
        for name, dtype in (_INDEX | _TABLE).items():
            setattr(self, name, np.zeros(0, dtype))
        self.seek()

    # Memory

    def require_room(self, specs: dict[Path, Spec]) -> None:
        step = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs.values())
        step += sum(np.dtype(dtype).itemsize for dtype in _INDEX.values())
        needed = step * self.num_lanes * self.width
        if needed > memory_size():
            raise TooLargeError(
                f"a capacity of {self.num_lanes * self.share:,} steps needs "
                f"{describe_bytes(needed)}, and memory holds {describe_bytes(memory_size())}; "
                "lower the capacity, or store smaller observations"
            )

    def with_columns(self, specs: dict[Path, Spec]) -> dict[Path, Array]:
        """The present columns, and new ones for the other specs. Nothing is changed."""
        self.require_room(specs)
        count = self.num_lanes * self.width
        return {
            path: self.columns[path] if path in self.columns else np.zeros((count, *shape), dtype)
            for path, (shape, dtype) in specs.items()
        }

    def install(self, columns: dict[Path, Array]) -> None:
        """Adopt the result of `with_columns`."""
        if not len(self.marks):
            for name, dtype in _INDEX.items():
                setattr(self, name, np.zeros(self.num_lanes * self.width, dtype))
            self.marks[:] = UNSTORED
            self.seek()
        for path, column in nest.under(columns, "obs").items():
            if path not in self.finals:
                self.finals[path] = np.zeros((len(self.start), *column.shape[1:]), column.dtype)
        self.columns = columns

    @property
    def nbytes(self) -> int:
        index = [getattr(self, name) for name in (*_INDEX, *_TABLE)]
        return sum(
            array.nbytes for array in (*index, *self.columns.values(), *self.finals.values())
        )

    # Reading

    def __len__(self) -> int:
        return int((self.heads - self.tails()).sum())

    def tails(self) -> Index:
        tails: Index = np.maximum(self.floors, self._oldest)
        return tails

    def frontier(self, finished_only: bool) -> Index:
        if finished_only and len(self.start):
            return np.where(self.running, self.start[self.current], self.heads)
        return self.heads.copy()

    def random_rows(self, uniform: Array) -> Index:
        if self._wrapped or (used := largest(self.heads)) >= self.size:
            return (uniform * self._num_rows).astype(INT)
        rows = (uniform * constant(used * self.num_lanes, np.float64)).astype(INT)
        if self.num_lanes > 1 and used:
            rows += rows // constant(used) * constant(self.width - used)
        return rows

    def extent(self, slots: Index) -> tuple[Index, Index]:
        if self.num_lanes == 1:
            oldest, heads = self._only_lane
        else:
            lanes = self.lane[slots]
            oldest, heads = self._oldest[lanes], self.heads[lanes]
        return np.maximum(self.floor[slots], oldest), np.minimum(self.stop[slots], heads)

    def lanes_of(self, slots: Index) -> Index:
        return self.lane[slots]

    def rows_at(self, slots: Index, positions: Index) -> Index:
        if self.num_lanes == 1:
            return positions % self._size
        return self.lane_rows(self.lane[slots], positions)

    def lane_rows(self, lanes: Index, positions: Index) -> Index:
        rows: Index = positions % self._size + self.bases[lanes]
        return rows

    def rows_between(self, low: Index, high: Index, before: int = 0, after: int = 0) -> Index:
        if self.num_lanes == 1:
            first = low.item() - before
            return np.arange(first, min(high.item() + after, first + self.size)) % self._size
        counts = high - low
        most = largest(counts)
        if most == smallest(counts) and most + before + after <= self.size:
            positions = low + np.arange(-before, most + after)[:, None]
            rows: Index = positions % self._size + self.bases
            return rows.ravel()
        counts = np.minimum(np.maximum(counts + (before + after), 0), self._size)
        return self.lane_rows(
            np.arange(self.num_lanes).repeat(counts), ranges(low - before, counts)
        )

    def runs(self, slots: Index, first: Index, lengths: Index, targets: Index) -> Runs:
        rows, bases = self.rows_at(slots, first), self.bases[self.lane[slots]]
        fits = np.minimum(lengths, bases + self.size - rows)
        over = (fits < lengths).nonzero()[0]  # these go on at the start of their lane
        return Runs(
            np.concatenate([rows, bases[over]]),
            np.concatenate([targets, (targets + fits)[over]]),
            np.concatenate([fits, (lengths - fits)[over]]),
        )

    def rows_after(self, rows: Index, steps: Index) -> Index:
        offsets = (rows % self._width)[:, None]
        after: Index = (offsets + steps) % self._size + (rows[:, None] - offsets)
        return after

    def ids_of(self, rows: Index) -> Index:
        return self.ids[rows]

    def place(self, rows: Index) -> tuple[Index, Index]:
        return self.slots[rows].astype(INT), self.ids[rows] // self._num_lanes

    def episode_ids(self, slots: Index) -> Index:
        return self.serial[slots]

    def find(self, step_ids: Any) -> tuple[Index, Array]:
        ids = as_integers("ids", step_ids)
        if getattr(step_ids, "dtype", INT) == np.int32 and largest(self.next_ids) > 2**31:
            raise ValueError(
                "ids have outgrown int32, to which JAX narrows them; keep them as int64"
            )
        positions, lanes = np.divmod(ids, self._num_lanes)
        unknown = positions >= self.heads[lanes]
        if has_true(unknown) or (ids.size and smallest(ids) < -1):
            raise never_issued(ids[unknown | (ids < -1)])
        stored = positions >= self.tails()[lanes]
        return np.asarray(self.lane_rows(lanes, positions)), np.asarray(stored)

    # Steps

    def advance(self, stepping: Array | None = None) -> None:
        """Commit the head row of every lane, or of those in the mask `stepping`."""
        rows = self.rows
        self.ids[rows] = self.next_ids
        self.slots[rows] = self.current
        if stepping is None:
            self.marks[rows] = self._all_plain
            self._cursor += self._stride
        else:
            self.marks[rows] = _MARK_IF_STEPPING.take(stepping)
            self._cursor += self._stride * stepping.astype(INT)
        self.version += 1
        if self.version >= self._next_corner:
            self._turn_corner()
        self.marks[self.spare_rows] = self._all_unstored

    def advance_single(self, row: int) -> None:
        """`advance` for one lane at this head row: memoryviews take a fifth of arrays' time."""
        cursor, row_marks, ids, slots, current = self._items
        ids[row] = head = cursor[3]
        row_marks[row] = PLAIN
        slots[row] = current[0]
        cursor[0] = row + 1
        cursor[1] = row + 2
        cursor[2] = cursor[3] = head + 1
        cursor[4] += 1
        self.version = version = self.version + 1
        if version >= self._next_corner:
            self._turn_corner()
        row_marks[cursor[1]] = UNSTORED

    def _turn_corner(self) -> None:
        """Send heads that reached the mirror row back to their lane's first row."""
        offsets = self.rows - self.bases
        near = (offsets >= self.size - 1).nonzero()[0]
        self.marks[self.bases[near]] = UNSTORED
        over = near[offsets[near] == self.size]
        if len(over):
            for path in self.finals:
                column = self.columns[path]
                copy_rows(column, self.bases[over], column, self.rows[over])
            self.rows[over] = self.bases[over]
            self.spare_rows[over] = self.bases[over] + 1
            offsets[over] = 0
            self._wrapped = True
        self._next_corner = self.version + self.size - 1 - largest(offsets)

    def seek(self) -> None:
        """Work out the rest of the cursor from `heads`."""
        lanes = np.arange(self.num_lanes)
        self.rows[:] = self.lane_rows(lanes, self.heads)
        self.spare_rows[:] = self.rows + 1
        self.next_ids[:] = self.heads * self.num_lanes + lanes
        self._oldest[:] = self.heads - self.share
        self._next_corner = 0  # no head can reach its lane's end before this version
        self._wrapped = largest(self.heads) >= self.size
        arrays = (self._cursor.ravel(), self.marks, self.ids, self.slots, self.current)
        self._items = tuple(array.data for array in arrays)
        self.cursor_items = self._items[0]  # the first is the first lane's head row

    # Episodes

    def open(self, lanes: SomeLanes) -> None:
        """Begin an episode at the observation in the head row."""
        heads = self.heads[lanes]
        slots = self.new_slots(lanes)
        self.start[slots] = self.floor[slots] = heads
        self.stop[slots], self.end[slots], self.known[slots] = _NEVER, PLAIN, True
        self.finals_before[slots] = self.lane_finals[lanes]
        self.current[lanes], self.running[lanes] = slots, True

    def close(
        self,
        lanes: SomeLanes,
        end: Any,
        known: bool = True,
        finals: dict[Path, Array] | None = None,
        picks: Any = None,
    ) -> None:
        """End the open episodes with the mark `end`. A known final observation is the one in
        the head row, unless the rows `picks` of `finals` give it."""
        slots, heads = self.current[lanes], self.heads[lanes]
        last = self.bases[lanes] + (heads - 1) % self.size
        self.marks[last] = self.end[slots] = end
        self.stop[slots], self.known[slots] = heads, known
        source = self.rows[lanes] if known else last
        for path, table in self.finals.items():
            copy_rows(
                table,
                slots,
                *((self.columns[path], source) if finals is None else (finals[path], picks)),
            )
        self.lane_finals[lanes] += 1 if known else end != LOST
        self.running[lanes] = False
        self.version += 1

    def restart(self, lanes: SomeLanes) -> None:
        """Begin episodes at the observations in the spare rows, truncating any that are open."""
        interrupted = self.running[lanes]
        if interrupted is not np.False_ and has_true(interrupted):
            running = np.atleast_1d(lanes)[np.atleast_1d(interrupted)]
            has_steps = self.floor[self.current[running]] < self.heads[running]
            self.close(running[has_steps], TRUNCATED)
            unused = self.current[running[~has_steps]]
            self.stop[unused], self.end[unused] = self.floor[unused], TRUNCATED
        rows = self.rows[lanes]
        for path in self.finals:
            copy_rows(self.columns[path], rows, self.columns[path], rows + 1)
        self.open(lanes)

    def new_slots(self, lanes: SomeLanes) -> Any:
        """A slot, with its lane and its episode id, for a new episode in each of `lanes`."""
        count = 1 if isinstance(lanes, int) else len(lanes)
        if self._num_free < count:
            self._collect(count)
        self._num_free -= count
        slots: Any
        if isinstance(lanes, int):
            slots = self._free.item(self._num_free)
            self.serial[slots] = self.num_opened
        else:
            slots = self._free[self._num_free : self._num_free + count]
            self.serial[slots] = np.arange(self.num_opened, self.num_opened + count)
        self.lane[slots] = lanes
        self.num_opened += count
        return slots

    def _collect(self, needed: int) -> None:
        """Free the slots of evicted episodes, and grow the table if that leaves too few."""
        size = len(self.start)
        first, stop = self.extent(np.arange(size))
        free = np.flatnonzero((first >= stop) & (self.end != PLAIN))
        if len(free) < needed + size // 8:
            more = needed + size // 4 + 8
            self.finals = {path: _grown(table, more) for path, table in self.finals.items()}
            for name in _TABLE:
                setattr(self, name, _grown(getattr(self, name), more))
            self.end[size:] = TRUNCATED
            free = np.append(free, np.arange(size, size + more))
        self._free, self._num_free = free[::-1].copy(), len(free)

    def clear(self) -> None:
        """Evict every step, and erase it so that no later save holds it."""
        used = min(largest(self.heads) + 2, self.width)
        running = self.rows[self.running]
        for path, column in self.columns.items():
            current = column[running]
            Lanes.of(column, self.num_lanes, used).part[...] = 0
            if path in self.finals:
                column[running], self.finals[path][...] = current, 0
        Lanes.of(self.marks, self.num_lanes, used).part[...] = UNSTORED
        self.floors[:] = self.heads
        self.floor[:] = self.floors[self.lane]
        self.version += 1
        self.clears += 1

    # Saving

    def state(self) -> State:
        used = min(largest(self.heads) + 2, self.width)
        steps = {
            path: Lanes.of(column, self.num_lanes, used) for path, column in self.columns.items()
        }
        return {
            "steps": nest.unflatten(steps),
            "index": {name: Lanes.of(getattr(self, name), self.num_lanes, used) for name in _INDEX},
            "final": nest.unflatten(self.finals),
            "episodes": {name: getattr(self, name) for name in _TABLE},
            "free": self._free[: self._num_free],
            "lanes": {name: getattr(self, name) for name in _PER_LANE},
            "counts": {name: getattr(self, name) for name in _COUNTS},
        }

    def restore(self, state: State) -> None:
        self.columns, self.finals = nest.flatten(state["steps"]), nest.flatten(state["final"])
        self._free, self._num_free = state["free"], len(state["free"])
        for names, group in ((_INDEX, "index"), (_TABLE, "episodes"), (_COUNTS, "counts")):
            for name in names:
                setattr(self, name, state[group][name])
        for name in _PER_LANE:
            getattr(self, name)[:] = state["lanes"][name]
        self.marks.reshape(self.num_lanes, -1)[:, largest(self.heads) + 2 :] = UNSTORED
        self.seek()


def _grown(table: Array, more: int) -> Array:
    grown = np.zeros((len(table) + more, *table.shape[1:]), table.dtype)
    grown[: len(table)] = table
    return grown
