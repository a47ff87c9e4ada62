"""Placing the block of one add."""

from __future__ import annotations

import numpy as np

from episodic.primitives.arrays import INT, Array, copy_rows, put_rows, singly
from episodic.primitives.journal import Write
from episodic.storage import marks
from episodic.storage.blocks import OneStep
from episodic.storage.episode_index import EpisodeChange, Some
from episodic.storage.marks import LOST, UNSTORED
from episodic.storage.ring_store import RingStore

# By whether the final observation is known, and then by whether the episode terminated.
_END_MARKS = [marks.end_marks(np.array([False, True]), known).tolist() for known in (False, True)]


def place_step(ring: RingStore, step: OneStep, change: EpisodeChange) -> list[Write]:
    """The writes that commit a step whose fields are in their rows already.

    If few episodes begin or end, they are entered one at a time, which is five times as fast.
    """
    cursor, latest = ring.cursor, ring.episodes.latest
    rows, row_marks = cursor.head_rows.copy(), cursor.all_plain.copy()
    ring.ids[rows], ring.slots[rows] = cursor.next_ids, latest.slots
    for lanes in singly(step.idle) if len(step.idle) else ():
        row_marks[lanes] = UNSTORED
    if cursor.is_near_end(1):
        _wrap_observations(ring, row_marks)
    for number, lanes in enumerate(singly(step.ending)) if len(step.ending) else ():
        row_marks[lanes] = _end(ring, step, change, lanes, number)
    for lanes in singly(step.resetting) if len(step.resetting) else ():
        change.begin(lanes, ring.heads[lanes], latest.finals_added[lanes])
    return [(ring.marks, rows, row_marks), *cursor.moving_one(step.idle, ring.marks)]


def _end(ring: RingStore, step: OneStep, change: EpisodeChange, lanes: Some, number: int) -> Some:
    """End the episodes of all ending lanes, or of the one with this number. Returns their marks."""
    latest = ring.episodes.latest
    slots: Some
    rows: Some
    stops: Some
    finals_added: Some
    if type(lanes) is int:
        end_marks = _END_MARKS[step.known][step.terminated.item(number)]
        slots, rows = latest.slots.item(lanes), ring.cursor.head_rows.item(lanes)
        stops, finals_added = ring.heads.item(lanes) + 1, latest.finals_added.item(lanes)
    else:
        end_marks = marks.end_marks(step.terminated, step.known)
        slots, rows = latest.slots[lanes].astype(INT), ring.cursor.head_rows[lanes]
        stops, finals_added = ring.heads[lanes] + 1, latest.finals_added[lanes]
    for path, table in ring.finals.items():
        if step.final_obs is None:  # an unknown one is stood in for by the last step's own
            copy_rows(table, slots, ring.columns[path], rows + step.known)
        elif type(lanes) is int:
            table[slots] = step.final_obs[path][number]
        else:
            put_rows(table, slots, step.final_obs[path])
    finals_added += end_marks != LOST
    change.end(slots, stops, end_marks, step.known)
    change.note_lanes(lanes, finals_added, False)
    if step.ends_begin:
        change.begin(lanes, stops, finals_added)
    return end_marks


def _wrap_observations(ring: RingStore, row_marks: Array) -> None:
    """A next observation that was written to a mirror row belongs in the lane's first row too."""
    cursor = ring.cursor
    lanes = (cursor.head_rows == cursor.last_rows).nonzero()[0]
    first_rows = cursor.first_rows[lanes[row_marks[lanes] != UNSTORED]]
    for path in ring.obs_paths if len(first_rows) else ():
        column = ring.columns[path]
        copy_rows(column, first_rows, column, first_rows + cursor.cycle)
