"""Where each lane of a ring stands.

A lane that keeps `lane_capacity` steps has three more rows. The *head* row holds the current
observation and takes the next action. The *spare* row after it takes the next observation. Neither
holds a step, so a step is written there first and then committed by moving the cursor. The *mirror*
row, after the lane's last, repeats the observation in its first, so that the observation after a
step is always in the next row.

Eviction costs nothing: a step is gone once the head is `lane_capacity` positions past it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, constant, copy_rows, largest, singly
from episodic.primitives.journal import Journal, Write, calling
from episodic.storage.blocks import Add, Feeder
from episodic.storage.episode_index import NUM_OPEN, EpisodeIndex
from episodic.storage.marks import PLAIN, UNSTORED

# The pointers are the six numbers of each lane that move with a step. They are one array
# [6, lanes], so that one addition moves them all. The first two do not wrap around, and are not
# kept up if there is only one lane.
BEFORE_HEAD_ROW, AFTER_HEAD_ROW, HEAD_ROW, NEXT_ID, HEAD, OLDEST = range(6)
_AROUND_HEAD = np.array([[-1], [1], [0]], INT)
# The entries of `counts`: the steps taken by `steady_add`, all other changes, and the value of
# STEADY_STEPS at which a spare row would pass the end of its lane.
STEADY_STEPS, OTHER_CHANGES, WRAP_AT = range(3)
_ALL, _ONE = slice(None), constant(1)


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
    """The head of every lane, with its row and its id, and the writes that move them on."""

    def __init__(self, num_lanes: int, lane_capacity: int) -> None:
        self.num_lanes, self.lane_capacity = num_lanes, lane_capacity
        self.cycle = lane_capacity + 2  # the rows that positions wrap around
        self.width = lane_capacity + 3
        self.first_rows = np.arange(num_lanes, dtype=INT) * self.width
        self.last_rows = self.first_rows + self.cycle - 1  # before the mirror rows
        self._cycle = constant(self.cycle)

        self.heads: Index
        self.next_ids: Index
        self._pointers = np.zeros((6, num_lanes), INT)
        self.head_rows, self.next_ids, self.heads, self.oldest = self._pointers[HEAD_ROW:]
        self._pointers[: HEAD_ROW + 1] = self.first_rows + _AROUND_HEAD
        self.next_ids[:] = np.arange(num_lanes)
        if num_lanes == 1:  # an id is a position, which saves the shortcut a write
            self.next_ids = self.heads
        self.oldest[:] = -lane_capacity
        self._one_step = np.ones_like(self._pointers)
        self._one_step[NEXT_ID] = num_lanes
        self._all_unstored = np.full(num_lanes, UNSTORED, np.uint8)
        self.all_plain = np.full(num_lanes, PLAIN, np.uint8)
        self.counts = [0, 0, lane_capacity]

    def rows_of(self, lanes: int | Index, positions: Index) -> Index:
        rows: Index = positions % self._cycle + self.first_rows[lanes]
        return rows

    def mirror(self, column: Array, lanes: Index) -> None:
        """Bring the mirror rows of a column of observations up to date."""
        first_rows = self.first_rows[lanes]
        copy_rows(column, first_rows + self._cycle, column, first_rows)

    def is_near_end(self, steps: int) -> bool:
        """Whether some lane's reserved rows might wrap around if it took this many steps."""
        return self.counts[STEADY_STEPS] + steps > self.counts[WRAP_AT]

    def moving(self, steps: Index, marks: Array) -> list[Write]:
        """The writes that move each lane on by its `steps`, and that mark its new spare row. A
        lane that takes several steps must also have its new head row marked."""
        return self._moving_to(self._pointers + self._one_step * steps, largest(steps), marks)

    def moving_one(self, idle: Index, marks: Array) -> list[Write]:
        """The same for one step, in all lanes but those that are `idle`."""
        pointers = self._pointers + self._one_step
        for lanes in singly(idle) if len(idle) else ():
            pointers[:, lanes] = self._pointers[:, lanes]
        return self._moving_to(pointers, 1, marks)

    def _moving_to(self, pointers: Index, most: int, marks: Array) -> list[Write]:
        """`most` is the largest number of steps that a lane takes. `pointers` are wrapped here."""
        steady_steps, other_changes, wrap_at = self.counts
        spare_rows = pointers[AFTER_HEAD_ROW] if self.num_lanes > 1 else pointers[HEAD_ROW] + _ONE
        if steady_steps + most <= wrap_at:
            wrap_at -= most
        else:
            offsets = pointers[HEAD_ROW] - self.first_rows
            near = (pointers[HEAD_ROW] >= self.last_rows).nonzero()[0]
            offsets[near] = wrapped = offsets[near] % self._cycle
            pointers[: HEAD_ROW + 1, near] = wrapped + self.first_rows[near] + _AROUND_HEAD
            spare_rows = spare_rows.copy()
            spare_rows[near] = self.rows_of(near, wrapped + 1)
            wrap_at = steady_steps + self.lane_capacity - largest(offsets)
        return [
            (marks, spare_rows, self._all_unstored),
            (self._pointers, ..., pointers),
            (self.counts, _ALL, (steady_steps, other_changes + 1, wrap_at)),
        ]

    def changing(self) -> Write:
        """The write that notes a change in which no lane moves."""
        return self.counts, OTHER_CHANGES, self.counts[OTHER_CHANGES] + 1

    def steady_add(
        self, index: RowIndex, episodes: EpisodeIndex, journal: Journal, feed: Feeder
    ) -> Add:
        """The shortcut for nearly every add: all lanes step, and no episode begins or ends.

        The function that is returned hands any other add to `feed.add_any`, and so also one in
        which a lane is about to wrap around. Its commit is that of `Journal`, written out.
        """
        if self.num_lanes == 1:
            return self._steady_add_of_one(index, episodes, journal, feed)
        write_action, write_obs, write_reward, write_extras, has_extras, no_ends, add_any = feed
        counts, pointers, one_step = self.counts, self._pointers, self._one_step
        next_ids = self.next_ids
        marks, slots, ids = index
        moved = pointers.copy()
        pointers_bytes, moved_bytes = pointers.ravel().data, moved.ravel().data  # quicker to copy
        rows, spare_rows = moved[BEFORE_HEAD_ROW], moved[HEAD_ROW]
        marked = moved[: AFTER_HEAD_ROW + 1].ravel()
        new_marks = np.array([PLAIN, UNSTORED], np.uint8).repeat(self.num_lanes)

        episode_counts, latest_slots = episodes.latest.counts, episodes.latest.slots
        num_lanes, steady_steps = self.num_lanes, 0

        def move() -> None:
            marks[marked] = new_marks
            pointers_bytes[:] = moved_bytes
            counts[STEADY_STEPS] = steady_steps

        moving = (calling(move),)

        def add(
            caller: Any,
            action: Any,
            next_obs: Any,
            reward: Any,
            terminated: Any,
            truncated: Any,
            info: Any,
            envs: Any,
            extras: Any,
        ) -> None:
            nonlocal steady_steps
            if (
                journal.pending
                or envs is not None
                or episode_counts[NUM_OPEN] != num_lanes
                or counts[STEADY_STEPS] >= counts[WRAP_AT]
                or not no_ends(terminated, truncated)
            ):
                return add_any(
                    caller, action, next_obs, reward, terminated, truncated, info, envs, extras
                )
            np.add(pointers, one_step, moved)
            write_obs(spare_rows, next_obs)
            write_action(rows, action)
            write_reward(rows, reward)
            if extras or has_extras:
                write_extras(rows, extras)
            ids[rows] = next_ids
            slots[rows] = latest_slots
            steady_steps = counts[STEADY_STEPS] + 1
            journal.pending = moving
            move()
            journal.pending = ()

        return add

    def _steady_add_of_one(
        self, index: RowIndex, episodes: EpisodeIndex, journal: Journal, feed: Feeder
    ) -> Add:
        """The same for one lane, through memoryviews, which take a fifth of arrays' time."""
        write_action, write_obs, write_reward, write_extras, has_extras, no_ends, add_any = feed
        counts, pointers, lane_capacity = (
            self.counts,
            self._pointers.ravel().data,
            self.lane_capacity,
        )
        marks, slots, ids = (array.data for array in index)
        # With a batch axis the flags must be arrays, so then no flag may pass as a plain False.
        false = False if no_ends(False, False) else object()

        episode_counts, latest_slots = episodes.latest.counts, episodes.latest.slots.data
        row = head = steady_steps = 0

        def move() -> None:
            marks[row] = PLAIN
            marks[row + 2] = UNSTORED
            pointers[HEAD_ROW] = row + 1
            pointers[HEAD] = head + 1
            pointers[OLDEST] = head + 1 - lane_capacity
            counts[STEADY_STEPS] = steady_steps

        moving = (calling(move),)

        def add(
            caller: Any,
            action: Any,
            next_obs: Any,
            reward: Any,
            terminated: Any,
            truncated: Any,
            info: Any,
            envs: Any,
            extras: Any,
        ) -> None:
            nonlocal row, head, steady_steps
            if (
                journal.pending
                or envs is not None
                or not episode_counts[NUM_OPEN]
                or counts[STEADY_STEPS] >= counts[WRAP_AT]
                or not (terminated is truncated is false or no_ends(terminated, truncated))
            ):
                return add_any(
                    caller, action, next_obs, reward, terminated, truncated, info, envs, extras
                )
            row = pointers[HEAD_ROW]
            write_obs(row + 1, next_obs)
            write_action(row, action)
            write_reward(row, reward)
            if extras or has_extras:
                write_extras(row, extras)
            ids[row] = head = pointers[HEAD]
            slots[row] = latest_slots[0]
            steady_steps = counts[STEADY_STEPS] + 1
            journal.pending = moving
            move()
            journal.pending = ()

        return add
