"""The store of a live buffer: one ring of rows for each environment, and how it is changed.

Every change is worked out first, writing only to rows and slots that hold nothing, and is then
made by one commit of the journal. `also` is the caller's own writes, which join that commit.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import (
    Array,
    Index,
    constant,
    copy_rows,
    has_true,
    put_rows,
    row_bytes,
    singly,
)
from episodic.primitives.journal import Journal, Write, calling, setting
from episodic.primitives.memory import require_memory
from episodic.primitives.nest import Path
from episodic.storage import allocation
from episodic.storage.blocks import Add, Block, Feeder, OneStep, Rollout
from episodic.storage.cursor import STEADY_STEPS, RowIndex
from episodic.storage.episode_index import (
    NUM_BEGUN,
    NUM_OPEN,
    NUM_TAKEN,
    SLOT_BYTES,
    EpisodeChange,
    EpisodeIndex,
)
from episodic.storage.history import History
from episodic.storage.marks import UNSTORED
from episodic.storage.placement.grid import place_grid
from episodic.storage.placement.one_step import place_step
from episodic.storage.placement.parts import Parts, truncate
from episodic.storage.placement.runs import place_runs
from episodic.storage.ring_store import RingStore
from episodic.storage.store import Decoder

_ONE = constant(1)
_INDEX_BYTES = sum(array.itemsize for array in RowIndex.empty(0))


class Ring(RingStore):
    """It has no rows until `install` gives it columns."""

    def __init__(self, num_lanes: int, lane_capacity: int, folder: str | None = None) -> None:
        journal = Journal() if folder is None else allocation.FolderJournal()
        super().__init__(num_lanes, lane_capacity, journal)
        self.folder = folder
        self.history = History(self)

    @property
    def is_open(self) -> Array:
        """For each lane, whether it has an open episode."""
        return self.episodes.latest.is_open

    @property
    def num_open(self) -> int:
        return self.episodes.latest.counts[NUM_OPEN]

    @property
    def num_begun(self) -> int:
        """The id of the next episode."""
        return self.episodes.latest.num_begun

    @property
    def steady_steps(self) -> int:
        """How many adds have taken the shortcut."""
        return self.cursor.counts[STEADY_STEPS]

    def newest_ids(self) -> Index:
        """For each lane, the id of its newest step."""
        ids: Index = self.cursor.next_ids - self.num_lanes
        return ids

    @property
    def nbytes(self) -> int:
        arrays = (self.marks, self.slots, self.ids, *self.columns.values())
        return sum(array.nbytes for array in arrays) + self.episodes.nbytes

    def before_writing(self) -> None:
        """Call before anything is written, even to rows that hold no step."""
        if type(self.journal) is allocation.FolderJournal:
            self.journal.before_writing()

    # Columns

    def require_room(self, step_bytes: int, advice: str) -> None:
        """Refuse fields of `step_bytes` for each step if they cannot fit."""
        bytes_per_row = _INDEX_BYTES + (step_bytes if self.folder is None else 0)
        needed = bytes_per_row * self.num_lanes * self.cursor.width
        require_memory(needed, f"a capacity of {self.capacity:,} steps", advice)

    def new_column(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return allocation.zeros((self.num_lanes * self.cursor.width, *shape), dtype, self.folder)

    def install(
        self,
        columns: dict[Path, Array],
        decoders: Mapping[Path, Decoder],
        has_fields: bool,
        also: Sequence[Write],
    ) -> None:
        """Adopt columns: the present ones, and others from `new_column`."""
        writes: list[Write] = []
        episodes = self.episodes
        if not len(self.marks):
            episodes = EpisodeIndex(self.num_lanes, 1)
            writes.append(setting(self, "episodes", episodes))
            index = RowIndex.empty(self.num_lanes * self.cursor.width)
            writes += [setting(self, name, array) for name, array in index._asdict().items()]
        finals = {
            path: np.zeros((len(episodes.start), *column.shape[1:]), column.dtype)
            for path, column in nest.under(columns, "obs").items()
        }
        values = {"columns": columns, "decoders": dict(decoders), "has_fields": has_fields}
        writes += [setting(self, name, value) for name, value in values.items()]
        writes += [setting(episodes, "finals", finals | self.finals), self.cursor.changing()]
        self.journal.commit([*writes, calling(self.link_episode_table), *also])

    # Steps

    def append(self, block: Block | Rollout | OneStep, also: Sequence[Write] = ()) -> Index | None:
        """Add steps. For a `Block`, it returns the position of each part's first step."""
        positions = None
        if isinstance(block, OneStep):
            change = self._change(len(block.ending) * block.ends_begin + len(block.resetting))
            writes = place_step(self, block, change)
        elif isinstance(block, Rollout):
            parts, change = (
                (None, self._change(0)) if block.parts is None else self._enter(block.parts)
            )
            writes = place_grid(self, block, parts)
        else:
            parts, change = self._enter(block)
            writes, positions = place_runs(self, parts), parts.positions
        self.journal.commit([*change.writes, *writes, *also])
        return positions

    def _enter(self, block: Block) -> tuple[Parts, EpisodeChange]:
        """Work out where the parts of a block will lie, and which episodes begin and end."""
        parts = Parts(self, block)
        change = self._change(len(parts.new))
        parts.enter(change)
        return parts, change

    def steady_add(self, feed: Feeder) -> Add:
        """See `Cursor.steady_add`."""
        index = RowIndex(self.marks, self.slots, self.ids)
        return self.cursor.steady_add(index, self.episodes, self.journal, feed)

    def rows_for_step(self, lanes: Any, idle: Index) -> tuple[Any, Any]:
        """Where these lanes take their next step's fields, and where its next observation. One
        that is `idle` has no open episode, and takes the first observation of one instead."""
        head_rows = self.cursor.head_rows
        if type(lanes) is int:
            row = head_rows.item(lanes)
            return row, row + 1 - len(idle)
        obs_rows = head_rows + _ONE
        for some in singly(idle) if len(idle) else ():
            obs_rows[some] = head_rows[some]
        return head_rows[lanes], obs_rows[lanes]

    def lanes_of_rows(self, rows: Any) -> Index:
        lanes: Index = np.atleast_1d(rows // self.cursor.width)
        return lanes

    def restart(self, lanes: Any, also: Sequence[Write] = ()) -> None:
        """Begin episodes at the observations that were written to `rows_for_step`. An episode
        that is open ends as truncated."""
        change, latest = self._change(1 if type(lanes) is int else len(lanes)), self.episodes.latest
        writes, finals_added = [*also, self.cursor.changing()], latest.finals_added
        interrupted = latest.is_open[lanes]
        if interrupted is not np.False_ and has_true(interrupted):
            open_lanes = np.atleast_1d(lanes)[np.atleast_1d(interrupted)]
            finals_added = finals_added.copy()
            truncate(self, open_lanes, change, finals_added)
        head_rows = self.cursor.head_rows
        for some in singly(lanes):
            rows = head_rows.item(some) if type(some) is int else head_rows[some]
            for path in self.obs_paths:
                column = self.columns[path]
                writes.append(calling(copy_rows, column, rows, column, rows + 1))
            change.begin(some, self.heads[some], finals_added[some])
        self.journal.commit(writes + change.writes)

    def truncate(self, lanes: Index, also: Sequence[Write] = ()) -> None:
        """End any open episodes of these lanes at their current observations."""
        change = self._change(0)
        finals_added = self.episodes.latest.finals_added.copy()
        truncate(self, lanes[self.is_open[lanes]], change, finals_added)
        self.journal.commit([*change.writes, self.cursor.changing(), *also])

    def overwrite(self, rows: Index, values: Mapping[Path, Array]) -> None:
        """Replace fields of stored steps."""
        self.journal.commit(
            [calling(put_rows, self.columns[path], rows, new) for path, new in values.items()]
        )

    def clear(self, keep_history: Array, also: Sequence[Write] = ()) -> None:
        """Evict and erase every step. The lanes in the mask keep their latest observations."""
        heads = self.heads.copy()
        self.journal.commit(
            [
                *self.history.erasing_all_else(keep_history),
                (self.marks, ..., UNSTORED),
                (self.cleared_until, ..., heads),
                (self.episodes.first_added, ..., heads[self.episodes.lane]),
                setting(self, "clears", self.clears + 1),
                self.cursor.changing(),
                *also,
            ]
        )

    def resume(self, heads: Index, finals_added: Index, num_begun: int) -> None:
        """Make a new ring count on from where a saved one had evicted all before `heads`."""
        latest = self.episodes.latest
        writes = [(latest.finals_added, ..., finals_added), (latest.counts, NUM_BEGUN, num_begun)]
        moves = self.cursor.moving(heads, self.marks)
        self.journal.commit([*moves, (self.cleared_until, ..., heads), *writes])

    # Slots

    def _change(self, num_begins: int) -> EpisodeChange:
        """An empty change, with enough free slots for `num_begins` new episodes."""
        if self.episodes.latest.counts[NUM_TAKEN] + num_begins > len(self.start):
            self.collect(num_begins)
        return EpisodeChange(self.episodes)

    def collect(self, needed: int = 0) -> None:
        """Free the slots of evicted episodes, and put the others in order."""
        first, stop = self.extent(slice(None))
        most = self.capacity + self.num_lanes
        writes = self.episodes.collecting(first < stop, needed, most, self._grown_finals)
        self.journal.commit([*writes, calling(self.link_episode_table)])

    def _grown_finals(self, num_slots: int) -> dict[Path, Array]:
        """The final observations in a larger table. Short episodes make it as large as a column."""
        obs_bytes = sum(row_bytes(table) for table in self.finals.values())
        if self.folder is None and num_slots * (SLOT_BYTES + obs_bytes) > 1 << 16:
            require_memory(
                self.nbytes + num_slots * (SLOT_BYTES + obs_bytes),
                f"a capacity of {self.capacity:,} steps, with the final observations of "
                f"{num_slots:,} episodes,",
                "lower the capacity, or pass frames= or folder=",
            )
        grown = {}
        for path, table in self.finals.items():
            grown[path] = allocation.zeros((num_slots, *table.shape[1:]), table.dtype, self.folder)
            grown[path][: len(table)] = table
        return grown
