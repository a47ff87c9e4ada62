"""The observations that a ring holds, which after `clear` are more than those of its steps.

A policy that acts on a stack of frames still needs the frames before the current one, so `clear`
leaves the last observations of each lane's latest episode in their rows.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, largest, put_rows, ranges
from episodic.primitives.journal import Write, calling
from episodic.primitives.nest import Path
from episodic.storage import reading
from episodic.storage.ring_store import RingStore

MOST_KEPT = 255  # observations before the current one
_NO_EPISODE = -2  # not even the id of slot 0, which is -1


class History:
    """Reads frame stacks from a ring, and keeps track of the observations that `clear` left."""

    def __init__(self, ring: RingStore) -> None:
        # It is weak so that a buffer's memory goes at once, and not at some later collection.
        self._ring: RingStore = weakref.proxy(ring)
        self._lanes = np.arange(ring.num_lanes)
        # For each lane, the episode that has cleared observations, and the position of the first.
        self._episode_ids = np.full(ring.num_lanes, _NO_EPISODE, INT)
        self._first = np.zeros(ring.num_lanes, INT)

    def first_held(self, slots: Index) -> Index:
        """For each episode, the position of the first observation that is still in its row."""
        ring, lanes = self._ring, self._ring.lanes_of(slots)
        has_kept = ring.episode_ids(slots) == self._episode_ids[lanes]
        first = np.where(has_kept, self._first[lanes], ring.episodes.first_added[slots])
        held: Index = np.maximum(first, ring.cursor.oldest[lanes])
        return held

    def current(self, depth: int) -> dict[Path, Array]:
        """The stack [lanes, depth, ...] that ends with each lane's current observation."""
        return self.stacks(self._ring.episodes.latest.slots.astype(INT), self._ring.heads, depth)

    def stacks(self, slots: Index, positions: Index, depth: int) -> dict[Path, Array]:
        """The last `depth` observations [B, depth, ...] up to each position in its episode.
        Before an episode's start, its first observation is repeated."""
        ring = self._ring
        places = positions[:, None] + np.arange(1 - depth, 1)
        np.maximum(places, ring.start[slots][:, None], out=places)
        if depth > 1 and len(slots):
            missing = largest(self.first_held(slots) - places[:, 0])
            if missing > 0:
                raise ValueError(
                    f"a stack of {depth} needs observations that are no longer stored; if they "
                    f"were evicted, the capacity must be at least "
                    f"{(ring.lane_capacity + missing) * ring.num_lanes:,}"
                )
        return {path: reading.observations(ring, path, slots, places) for path in ring.obs_paths}

    def recent(self) -> tuple[dict[Path, Array], Index]:
        """For each lane that has an episode, that one's cleared observations and then its current
        one; and how many each lane has."""
        ring = self._ring
        slots = ring.episodes.latest.slots.astype(INT)
        first = self.first_held(slots)
        counts = (np.maximum(ring.extent(slots)[0] - first, 0) + 1) * (ring.episode_ids(slots) >= 0)
        positions = ranges(first, counts)
        positions[counts.cumsum()[counts > 0] - 1] = ring.heads[counts > 0]
        return {
            path: reading.observations(ring, path, slots.repeat(counts), positions[:, None])[:, 0]
            for path in ring.obs_paths
        }, counts

    def keeping(self, first: Index, counts: Index, obs: Mapping[Path, Array]) -> list[Write]:
        """The writes that make `obs`, lane after lane, the history of the latest episodes."""
        ring = self._ring
        rows = ring.lane_rows(self._lanes.repeat(counts), ranges(first, counts))
        ids = np.where(counts > 0, ring.episode_ids(ring.episodes.latest.slots), _NO_EPISODE)
        writes = [calling(put_rows, ring.columns[path], rows, obs[path]) for path in obs]
        writes += [calling(ring.cursor.mirror, ring.columns[path], self._lanes) for path in obs]
        return [*writes, (self._episode_ids, ..., ids), (self._first, ..., first)]

    def erasing_all_else(self, keep: Array) -> list[Write]:
        """The writes that erase every field, except the history of the lanes in the mask."""
        ring = self._ring
        slots = ring.episodes.latest.slots.astype(INT)
        first = np.maximum(self.first_held(slots), ring.heads - MOST_KEPT)
        counts = (ring.heads + 1 - first) * keep
        rows = ring.lane_rows(self._lanes.repeat(counts), ranges(first, counts))
        writes: list[Write] = [(self._used(column), ..., 0) for column in ring.columns.values()]
        for table in ring.finals.values():
            writes += [(table, ..., 0), (table, slots[keep], table[slots[keep]])]
        kept = {path: ring.columns[path][rows] for path in ring.obs_paths}
        return writes + self.keeping(first, counts, kept)

    def keys_in_use(self, path: Path) -> Iterator[Array]:
        """For a column of frames, every key that may still be read, and a few more."""
        ring = self._ring
        yield self._used(ring.columns[path])
        if path in ring.obs_paths:
            first, stop = ring.extent(np.arange(len(ring.start)))
            yield ring.finals[path][(first < stop) & (ring.stop <= stop)]
            yield ring.finals[path][ring.episodes.latest.slots[~ring.episodes.latest.is_open]]

    def _used(self, column: Array) -> Array:
        """A view [lanes, rows, ...] of the rows that may have been written, up to the furthest
        spare row. The rest are left alone, so that they take no memory."""
        ring = self._ring
        lanes = column.reshape(ring.num_lanes, ring.cursor.width, *column.shape[1:])
        return lanes[:, : largest(ring.heads) + 2]
