"""The layout that samplers read, whichever source it belongs to.

| word     | meaning                                                                       |
|----------|-------------------------------------------------------------------------------|
| lane     | one environment's stream of steps; a dataset is one lane                      |
| position | a step's place in its lane, counted for ever                                  |
| row      | where the step lies now, in every column                                      |
| id       | `position * lanes + lane`                                                     |
| slot     | an episode's place in the episode table (`start`, `stop`, `end`, `finals`...) |

In a plain `Store`, position, row and id are the same number. `Ring` wraps positions onto rows.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, constant, largest, smallest
from episodic.primitives.checks import as_integers
from episodic.primitives.helper_thread import take_rows
from episodic.primitives.nest import Path
from episodic.primitives.process import fork_safe_lock
from episodic.primitives.runs import Runs
from episodic.sources import marks


class Store:
    """Steps in one lane that never changes."""

    live = False
    num_lanes = 1
    version = 0  # changes whenever the stored steps do
    clears = 0

    columns: dict[Path, Array]  # [R, ...]; the two flags are not among them, but in `marks`
    marks: Array  # [R] uint8
    slots: Array  # [R] int32

    start: Index  # the position of the episode's timestep 0, stored or not
    stop: Index  # the position after its last step; beyond every position while it is open
    end: Array  # the mark of its last step; PLAIN while it is open
    finals: dict[Path, Array]  # its final observation, or its last one if that is unknown
    known: Array  # whether the final observation is known
    finals_before: Index  # the final observations that come before it in its lane's stream

    def __init__(
        self,
        columns: dict[Path, Array],
        offsets: Index,
        finals: dict[Path, Array],
        known: Array,
    ) -> None:
        self.lock = fork_safe_lock()
        self.columns = {path: column for path, column in columns.items() if path not in marks.FLAGS}
        self.start, self.stop = offsets[:-1], offsets[1:]
        self.finals, self.known = finals, known
        terminated = columns["terminated",]
        self.end = marks.end_marks(terminated[self.stop - 1], known)
        self.marks = terminated.astype(np.uint8)
        self.marks[self.stop - 1] = self.end
        self.slots = np.arange(len(known), dtype=np.int32).repeat(self.stop - self.start)
        has_final = self.end != marks.LOST
        self.finals_before = has_final.cumsum() - has_final
        self.heads = offsets[-1:]
        self._num_rows = constant(len(self.marks), np.float64)

    def __len__(self) -> int:
        return int((self.heads - self.tails()).sum())

    def tails(self) -> Index:
        """For each lane, the position of its oldest stored step. `heads` is after its newest."""
        return np.zeros(1, INT)

    def frontier(self, finished_only: bool) -> Index:
        """For each lane, a copy of the position after its newest (finished) step."""
        return self.heads.copy()

    def random_rows(self, uniform: Array) -> Index:
        """Turn numbers in [0, 1) into rows, every stored step as likely. Some may be UNSTORED."""
        return (uniform * self._num_rows).astype(INT)

    def extent(self, slots: Index) -> tuple[Index, Index]:
        """The stored positions `[first, stop)` of episodes. An evicted one has `first >= stop`."""
        return self.start[slots], self.stop[slots]

    def lanes_of(self, slots: Index) -> Index:
        return np.zeros(len(slots), INT)

    def rows_at(self, slots: Index, positions: Index) -> Index:
        """The rows of positions in these episodes' lanes. It may return `positions` itself."""
        return positions

    def lane_rows(self, lanes: Index, positions: Index) -> Index:
        return positions

    def rows_between(self, low: Index, high: Index, before: int = 0, after: int = 0) -> Index:
        """The distinct rows of each lane's positions `[low - before, high + after)`."""
        return np.arange(max(low.item() - before, 0), min(high.item() + after, len(self.marks)))

    def runs(self, slots: Index, first: Index, lengths: Index, targets: Index) -> Runs:
        """The runs that copy each episode's steps from position `first` on to `targets`."""
        return Runs(first, targets, lengths)

    def rows_after(self, rows: Index, steps: Index) -> Index:
        """The rows [B, T] that lie `steps` [T] further along each row's lane."""
        return rows[:, None] + steps

    def ids_of(self, rows: Index) -> Index:
        """It may return `rows` itself."""
        return rows

    def place(self, rows: Index) -> tuple[Index, Index]:
        """The slot and the position of each row."""
        return self.slots[rows].astype(INT), rows

    def timesteps(self, rows: Index) -> Index:
        slots, positions = self.place(rows)
        return positions - self.start[slots]

    def episode_ids(self, slots: Index) -> Index:
        return slots

    def find(self, step_ids: Any) -> tuple[Index, Array]:
        """The rows of ids of any shape, and which are stored: -1 and evicted ids are not."""
        ids = as_integers("ids", step_ids)
        if ids.size and (smallest(ids) < -1 or largest(ids) >= len(self.marks)):
            raise never_issued(ids[(ids < -1) | (ids >= len(self.marks))])
        return ids.copy(), ids >= 0

    def locate(self, step_ids: Any) -> tuple[Index, Index]:
        """The episode id and the timestep of each id; -1 for one that is not stored."""
        with self.lock:
            rows, stored = self.find(step_ids)
            episodes, timesteps = np.full((2, rows.size), -1)
            rows, found = rows[stored], stored.ravel()
            episodes[found] = self.episode_ids(self.place(rows)[0])
            timesteps[found] = self.timesteps(rows)
        return episodes.reshape(stored.shape), timesteps.reshape(stored.shape)

    def observations(self, path: Path, slots: Index, positions: Index) -> Array:
        """One leaf of the observations at `positions` [..., B, T] in the episodes `slots` [B].

        The position after an episode's last step gives its final observation.
        """
        values = take_rows(self.columns[path], self.rows_at(slots[:, None], positions))
        at_end = (positions == self.stop[slots][:, None]).nonzero()
        if len(at_end[0]):
            values[at_end] = self.finals[path].take(slots[at_end[-2]], 0)
        return values


def never_issued(ids: Index) -> ValueError:
    return ValueError(f"the id {ids.flat[0]} was never issued; use the ids of a batch or an add")
