"""Entering the parts of a block in the episode index."""

from __future__ import annotations

import numpy as np

from episodic.primitives.arrays import (
    INT,
    Index,
    claim,
    copy_rows,
    has_true,
    largest,
)
from episodic.primitives.journal import Write, calling
from episodic.primitives.pieces import Unread
from episodic.primitives.runs import Runs
from episodic.storage import marks
from episodic.storage.blocks import Block
from episodic.storage.episode_index import NUM_BEGUN, EpisodeChange
from episodic.storage.marks import LOST, PLAIN, TRUNCATED, UNSTORED
from episodic.storage.ring_store import RingStore


class Parts:
    """Where the parts of a block will lie."""

    def __init__(self, ring: RingStore, block: Block) -> None:
        self._ring, self.block, self.heads = ring, block, ring.heads.copy()
        self.positions = claim(self.heads, block.lanes, block.lengths)  # of their first steps
        self.stops = self.positions + block.lengths
        # The first position of each that is not evicted at once by later ones.
        oldest = self.heads[block.lanes] - ring.lane_capacity
        self.first_kept = np.minimum(np.maximum(self.positions, oldest), self.stops)
        self.kept = self.stops > oldest
        self.new = (block.begins & self.kept).nonzero()[0]  # the parts that need a slot
        self.end_marks = marks.end_marks(block.terminated, block.known)
        self.end_marks[~block.ends] = PLAIN
        self.slots = ring.episodes.latest.slots[block.lanes].astype(INT)

    def enter(self, change: EpisodeChange) -> None:
        """Begin and end their episodes, and fill in `slots`. An evicted new one is only counted."""
        ring, block, lanes = self._ring, self.block, self.block.lanes
        finals_added = ring.episodes.latest.finals_added.copy()
        truncate(ring, self._interrupted(), change, finals_added)
        has_final = block.ends & (self.end_marks != LOST)
        finals_before = claim(finals_added, lanes, has_final.astype(INT))
        ids, next_id = block.episode_ids, change.counts[NUM_BEGUN]
        if ids is None:
            ids = block.begins.cumsum(dtype=INT) + (next_id - 1)
        if has_true(block.begins):
            change.counts[NUM_BEGUN] = max(next_id, largest(ids[block.begins]) + 1)
            new = self.new[ids[self.new].argsort(kind="stable")]
            timesteps = None if block.first_timesteps is None else block.first_timesteps[new]
            places = (lanes[new], self.positions[new], finals_before[new])
            self.slots[new] = change.begin(*places, ids[new], timesteps)
        ending = (block.ends & (self.kept | ~block.begins)).nonzero()[0]
        stops, known = self.stops[ending], block.known[ending]
        change.end(self.slots[ending], stops, self.end_marks[ending], known)
        change.note_lanes(lanes, finals_added[lanes], ~block.ends)  # a lane's last part decides

        kept = self.kept.nonzero()[0]
        for path, table in ring.finals.items():  # it is not read while an episode is open
            last_obs = block.last_obs[path]
            if isinstance(last_obs, Unread) or last_obs.nbytes > 1 << 20:  # with no second copy
                Runs(kept, self.slots[kept], np.ones_like(kept)).copy(last_obs, table)
            else:
                copy_rows(table, self.slots[kept], last_obs, kept)

    def _interrupted(self) -> Index:
        """The lanes whose open episode the block does not go on with."""
        ring, block = self._ring, self.block
        has_parts = np.zeros(ring.num_lanes, bool)
        has_parts[block.lanes] = True
        has_parts[block.lanes[~block.begins]] = False
        lanes: Index = (has_parts & ring.episodes.latest.is_open).nonzero()[0]
        return lanes


def truncate(ring: RingStore, lanes: Index, change: EpisodeChange, finals_added: Index) -> None:
    """End the open episodes of these lanes at their current observations, and count those in the
    caller's copy of `finals_added`."""
    if not len(lanes):
        return
    slots, heads = ring.episodes.latest.slots[lanes].astype(INT), ring.heads[lanes]
    for path, table in ring.finals.items():
        copy_rows(table, slots, ring.columns[path], ring.cursor.head_rows[lanes])
    has_steps = (
        ring.episodes.first_added[slots] < heads
    )  # otherwise it leaves nothing in the stream
    change.end(slots, heads, np.where(has_steps, TRUNCATED, LOST), True)
    finals_added[lanes] += has_steps
    change.note_lanes(lanes, finals_added[lanes], False)
    change.writes.append((ring.marks, ring.cursor.rows_of(lanes, heads - 1)[has_steps], TRUNCATED))


def moving_heads(ring: RingStore, lanes: Index, heads: Index) -> list[Write]:
    """The last writes of a block to these lanes, after which all lanes have these heads."""
    cursor = ring.cursor
    return [
        *cursor.moving(heads - ring.heads, ring.marks),
        (ring.marks, cursor.rows_of(lanes, heads[lanes]), UNSTORED),
        *(calling(cursor.mirror, ring.columns[path], lanes) for path in ring.obs_paths),
    ]
