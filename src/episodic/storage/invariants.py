"""What is always true of a ring between calls. Tests check it after every operation."""

from __future__ import annotations

import numpy as np

from episodic.primitives.arrays import INT, Array, ranges
from episodic.storage import marks
from episodic.storage.contents import stored_slots
from episodic.storage.episode_index import NEVER, NUM_OPEN
from episodic.storage.ring_store import RingStore


def broken_invariants(ring: RingStore) -> list[str]:
    """The statements that do not hold; none, for a sound ring."""
    if not len(ring.marks):
        return ["a ring without rows has no steps"] if len(ring) else []
    holds = _of_cursor(ring) | _of_rows(ring) | _of_episodes(ring)
    return [statement for statement, is_true in holds.items() if not np.all(is_true)]


def _of_cursor(ring: RingStore) -> dict[str, Array | bool]:
    cursor, lanes = ring.cursor, np.arange(ring.num_lanes)
    room = cursor.lane_capacity - (cursor.head_rows - cursor.first_rows).max()
    return {
        "no writes are pending": not ring.journal.pending,
        "the head row is that of the head": cursor.head_rows == cursor.rows_of(lanes, ring.heads),
        "the next id is that of the head": cursor.next_ids == ring.heads * ring.num_lanes + lanes,
        "the oldest position trails the head": cursor.oldest == ring.heads - cursor.lane_capacity,
        "the shortcut stops before a lane wraps around": cursor.is_near_end(room + 1),
    }


def _of_rows(ring: RingStore) -> dict[str, Array | bool]:
    cursor, counts = ring.cursor, ring.heads - ring.tails()
    lanes, positions = np.arange(ring.num_lanes).repeat(counts), ranges(ring.tails(), counts)
    rows = ring.lane_rows(lanes, positions)
    slots, is_stored = ring.slots[rows].astype(INT), np.zeros(len(ring.marks), bool)
    is_stored[rows] = True
    first, stop = ring.extent(slots)
    is_last = positions == ring.stop[slots] - 1
    mirrored = cursor.first_rows[ring.marks[cursor.first_rows + cursor.cycle - 1] == marks.PLAIN]
    return {
        "just the rows of stored steps are marked so": is_stored == (ring.marks != marks.UNSTORED),
        "a row's id is that of its position": ring.ids[rows] == positions * ring.num_lanes + lanes,
        "a step lies in its episode": (first <= positions) & (positions < stop),
        "an episode lies in one lane": ring.lanes_of(slots) == lanes,
        "just the last step of a finished episode is an end": is_last
        == marks.ends(ring.marks[rows]),
        "a mirror row repeats its lane's first observation": all(
            ring.columns[path][mirrored].tobytes()
            == ring.columns[path][mirrored + cursor.cycle].tobytes()
            for path in ring.obs_paths
        ),
    }


def _of_episodes(ring: RingStore) -> dict[str, Array | bool]:
    episodes, latest, slots = ring.episodes, ring.episodes.latest, stored_slots(ring)
    first, stop = ring.extent(slots)
    open_slots = np.flatnonzero(episodes.stop == NEVER)
    in_use = np.union1d(slots, latest.slots)
    ordered = slots[np.lexsort((first, episodes.lane[slots]))]
    finals_after = episodes.finals_before[ordered] + ~np.isin(
        episodes.end[ordered], (marks.PLAIN, marks.LOST)
    )
    is_followed = np.diff(episodes.lane[ordered]) == 0
    return {
        "the episodes hold just the stored steps": (stop - first).sum() == len(ring),
        "the open episodes are their lanes' latest": np.array_equal(
            open_slots, np.sort(latest.slots[latest.is_open])
        ),
        "the open episodes are counted": len(open_slots) == latest.counts[NUM_OPEN],
        "an open episode has no end": episodes.end[open_slots] == marks.PLAIN,
        "no slot in use is free": ~np.isin(in_use, episodes.order[latest.num_taken :]),
        "an id leads to its slot": episodes.slots_of(episodes.ids[in_use]) == in_use,
        "episode ids are distinct": len(np.unique(episodes.ids[in_use])) == len(in_use),
        "episode ids have been issued": episodes.ids[in_use] < latest.num_begun,
        "final observations are counted along each lane": (
            finals_after[:-1] == episodes.finals_before[ordered[1:]]
        )[is_followed],
    }
