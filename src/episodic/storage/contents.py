"""The episodes that a ring holds, read out of it whole."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, offsets_of, row_bytes
from episodic.primitives.nest import Path
from episodic.primitives.pieces import Pieces
from episodic.storage import marks, reading
from episodic.storage.ring_store import RingStore

_PIECE_BYTES = 1 << 22


class Contents:
    """Some episodes' stored steps, one episode after another. Valid until the ring changes."""

    def __init__(self, ring: RingStore, slots: Index, since: Index | None = None) -> None:
        """`since` leaves out the steps before a position in each lane."""
        first, stop = ring.extent(slots)
        self.lanes, self.ids = ring.lanes_of(slots), ring.episode_ids(slots)
        self._first = first if since is None else np.maximum(first, since[self.lanes])
        self._ring, self._slots, self._stop = ring, slots, stop
        self.lengths = stop - self._first
        self.offsets = offsets_of(self.lengths)
        self.first_timesteps = self._first - ring.start[slots]
        self.known, self.is_open = ring.known[slots], marks.is_open(ring.end[slots])
        self._runs = ring.runs(slots, self._first, self.lengths, self.offsets[:-1])

    @classmethod
    def oldest_first(cls, ring: RingStore, partial: bool) -> Contents:
        """Those that have a stored step, or without `partial`, the finished and whole ones."""
        slots = stored_slots(ring)
        if not partial:
            is_whole = ring.extent(slots)[0] == ring.start[slots]
            slots = slots[is_whole & ~marks.is_open(ring.end[slots])]
        return cls(ring, slots[ring.episode_ids(slots).argsort()])

    @classmethod
    def lane_by_lane(cls, ring: RingStore) -> Contents:
        slots = stored_slots(ring)
        return cls(ring, slots[np.lexsort((ring.extent(slots)[0], ring.lanes_of(slots)))])

    def after_terminal(self) -> Array:
        """Whether the step before each episode's first one here had `terminated` set."""
        rows = self._ring.rows_at(self._slots, self._first)
        return marks.after_terminal(self._ring.marks[rows]) & (self.first_timesteps > 0)

    def flags(self) -> dict[Path, Array]:
        step_marks = self._runs.gather(self._ring.marks, self.offsets[-1])
        return {path: np.array(flag(step_marks)) for path, flag in marks.FLAGS.items()}

    def column(self, path: Path) -> Array:
        return self._runs.gather(self._ring.columns[path], self.offsets[-1])

    def column_in_pieces(self, path: Path) -> Pieces:
        column = self._ring.columns[path]
        shape = (int(self.offsets[-1]), *column.shape[1:])
        return Pieces(shape, column.dtype, lambda: self._runs.pieces(column))

    def last_obs(self, path: Path, episodes: slice = slice(None)) -> Array:
        """The observation after each episode's last step here."""
        slots, stop = self._slots[episodes], self._stop[episodes]
        return reading.observations(self._ring, path, slots, stop[:, None])[:, 0]

    def last_obs_in_pieces(self, path: Path) -> Pieces:
        column, count = self._ring.columns[path], len(self._slots)
        size = max(1, _PIECE_BYTES // max(1, row_bytes(column)))

        def produce() -> Iterator[Array]:
            return (self.last_obs(path, slice(at, at + size)) for at in range(0, count, size))

        return Pieces((count, *column.shape[1:]), column.dtype, produce)


def stored_slots(ring: RingStore) -> Index:
    """The slots of the episodes that have a stored step."""
    first, stop = ring.extent(np.arange(len(ring.start), dtype=INT))
    return np.flatnonzero(first < stop)


def latest_episodes(ring: RingStore) -> dict[str, Array]:
    """For each lane, facts about its latest episode and its stream."""
    latest = ring.episodes.latest
    ids, timesteps = np.full(ring.num_lanes, -1, INT), np.zeros(ring.num_lanes, INT)
    if len(ring.start):
        ids = ring.episodes.ids[latest.slots]
        timesteps = (ring.heads - ring.start[latest.slots]) * (ids >= 0)
    return {
        "steps_added": ring.heads.copy(),
        "finals_added": latest.finals_added.copy(),
        "is_open": latest.is_open.copy(),
        "episode_id": ids,
        "timestep": timesteps,
    }
