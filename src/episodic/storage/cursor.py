"""Where each lane of a ring stands.

A lane that keeps `lane_capacity` steps has three more rows. The *head* row holds the current
observation and takes the next action. The *spare* row after it takes the next observation. Neither
holds a step, so a step is written there first and then committed by moving the cursor. The *mirror*
row, after the lane's last, repeats the observation in its first, so that the observation after a
step is always in the next row.

Eviction costs nothing: a step is gone once the head is `lane_capacity` positions past it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, constant, largest
from episodic.primitives.journal import CALLER, Journal, Write
from episodic.storage.episode_index import EpisodeIndex
from episodic.storage.marks import PLAIN, UNSTORED

# What moves with a step is in one array [4, lanes], so that one addition moves it all.
HEAD_ROW, NEXT_ID, HEAD, OLDEST = range(4)
# Counts of the steps taken by `steady_step` and of all other changes; and the value of the first
# at which a spare row would pass the end of its lane.
STEADY_STEPS, OTHER_CHANGES, WRAP_AT = range(3)
_ALL = slice(None)


class RowIndex(NamedTuple):
    """What is known about each row [R], apart from its fields."""

    marks: Array  # uint8
    slots: Array  # int32
    ids: Index

    @classmethod
    def empty(cls, num_rows: int) -> RowIndex:
        marks = np.full(num_rows, UNSTORED, np.uint8)
        return cls(marks, np.zeros(num_rows, np.int32), np.zeros(num_rows, INT))


class Cursor:
    def __init__(self, num_lanes: int, lane_capacity: int) -> None:
        self.num_lanes, self.lane_capacity = num_lanes, lane_capacity
        self.cycle = lane_capacity + 2  # the rows that positions wrap around
        self.width = lane_capacity + 3
        self.first_rows = np.arange(num_lanes, dtype=INT) * self.width
        self._cycle = constant(self.cycle)

        self._places = np.zeros((4, num_lanes), INT)
        self.head_rows, self.next_ids, self.heads, self.oldest = self._places
        self.head_rows[:], self.next_ids[:] = self.first_rows, range(num_lanes)
        self.oldest[:] = -lane_capacity
        self._one_step = np.ones_like(self._places)
        self._one_step[NEXT_ID] = num_lanes
        self._all_unstored = np.full(num_lanes, UNSTORED, np.uint8)
        self.counts = [0, 0, lane_capacity]

    def rows_of(self, lanes: int | Index, positions: Index) -> Index:
        rows: Index = positions % self._cycle + self.first_rows[lanes]
        return rows

    def is_near_end(self, steps: int) -> bool:
        """Whether some lane's reserved rows might wrap around if it took this many steps."""
        return self.counts[STEADY_STEPS] + steps > self.counts[WRAP_AT]

    def moving(self, steps: Index | None, most: int, marks: Array) -> list[Write]:
        """The writes that move each lane on by its `steps` (by default 1), which are at most
        `most`, and that mark its new spare row. A lane that takes several steps must also have
        its new head row marked."""
        places = self._places + (self._one_step if steps is None else self._one_step * steps)
        steady_steps, other_changes, wrap_at = self.counts
        if steady_steps + most <= wrap_at:
            wrap_at -= most
            spare = (marks[1:], places[HEAD_ROW], self._all_unstored)
        else:
            offsets = places[HEAD] - places[HEAD] // self._cycle * self._cycle  # faster than `%`
            np.add(offsets, self.first_rows, out=places[HEAD_ROW])
            wrap_at = steady_steps + self.lane_capacity - largest(offsets)
            offsets += 1
            offsets[offsets == self._cycle] = 0
            spare = (marks, offsets + self.first_rows, self._all_unstored)
        counts = (steady_steps, other_changes + 1, wrap_at)
        return [spare, (self._places, ..., places), (self.counts, _ALL, counts)]

    def changing(self) -> Write:
        """The write that notes a change in which no lane moves."""
        return self.counts, OTHER_CHANGES, self.counts[OTHER_CHANGES] + 1

    def steady_step(
        self, index: RowIndex, episodes: EpisodeIndex, journal: Journal, write: Callable[..., None]
    ) -> Callable[..., bool]:
        """The shortcut for nearly every add: all lanes step, and no episode begins or ends.

        The function that is returned takes the action, the next observation, the reward and the
        extra fields, and passes them to `write` after the head rows and the spare rows. It does
        nothing and returns False if some lane has no open episode or is about to wrap around.
        """
        if self.num_lanes == 1:
            return self._steady_step_of_one(index, episodes, journal, write)
        counts, places, one_step = self.counts, self._places, self._one_step
        head_rows, next_ids, (marks, slots, ids) = self.head_rows, self.next_ids, index
        moved, rows = places.copy(), head_rows.copy()
        spare_rows, all_plain = moved[HEAD_ROW], np.full(self.num_lanes, PLAIN, np.uint8)
        moves = (
            (marks, rows, all_plain),
            (marks[1:], spare_rows, self._all_unstored),
            (places, ..., moved),
        )

        def move(steady_steps: int) -> None:
            for target, key, value in moves:
                target[key] = value
            counts[STEADY_STEPS] = steady_steps

        def step(action: object, next_obs: object, reward: object, extras: object) -> bool:
            latest, steady_steps = episodes.latest, counts[STEADY_STEPS]
            if steady_steps >= counts[WRAP_AT] or not latest.all_open:
                return False
            rows[...] = head_rows
            np.add(places, one_step, moved)
            write(rows, spare_rows, action, next_obs, reward, extras)
            ids[rows] = next_ids
            slots[rows] = latest.slots
            journal.pending = ((CALLER, move, (steady_steps + 1,)),)
            move(steady_steps + 1)
            journal.pending = ()
            return True

        return step

    def _steady_step_of_one(
        self, index: RowIndex, episodes: EpisodeIndex, journal: Journal, write: Callable[..., None]
    ) -> Callable[..., bool]:
        """The same for one lane, through memoryviews, which take a fifth of arrays' time."""
        counts, places, lane_capacity = self.counts, self._places.ravel().data, self.lane_capacity
        marks, slots, ids = (array.data for array in index)

        def move(row: int, head: int, steady_steps: int) -> None:
            marks[row] = PLAIN
            marks[row + 2] = UNSTORED
            places[HEAD_ROW] = row + 1
            places[HEAD] = places[NEXT_ID] = head
            places[OLDEST] = head - lane_capacity
            counts[STEADY_STEPS] = steady_steps

        def step(action: object, next_obs: object, reward: object, extras: object) -> bool:
            latest, steady_steps = episodes.latest, counts[STEADY_STEPS]
            if steady_steps >= counts[WRAP_AT] or not latest.all_open:
                return False
            row = places[HEAD_ROW]
            write(row, row + 1, action, next_obs, reward, extras)
            ids[row] = head = places[HEAD]
            slots[row] = latest.first_slot
            arguments = (row, head + 1, steady_steps + 1)
            journal.pending = ((CALLER, move, arguments),)
            move(*arguments)
            journal.pending = ()
            return True

        return step
