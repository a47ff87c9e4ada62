"""The steps that a writer has accepted, and which of them it has sent."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from episodic.primitives.arrays import INT, Index, largest, offsets_of
from episodic.primitives.journal import Write, setting
from episodic.primitives.state import restored
from episodic.sources.buffer import Buffer
from episodic.sources.inbox.message import Message, WriterSettings
from episodic.storage import marks, reading

_BLOCKS_KEPT = 2  # one would do, but the adds at which a ring wraps around are slow


class _Sent(NamedTuple):
    positions: Index  # for each lane, that of its first step that has not been sent
    episode_ids: Index  # for each lane, that of its latest episode that has been announced
    version: int  # of the ring, when nothing was left to send


class Outbox:
    """Add to `buffer` only while the unsent steps fit in it."""

    def __init__(self, settings: WriterSettings) -> None:
        self._block_rows = settings.block_rows
        self.buffer = settings.new_buffer(_BLOCKS_KEPT * settings.block_rows)
        nothing = np.zeros(settings.num_lanes, INT)
        self._sent = _Sent(nothing, nothing - 1, self.buffer.store.version)

    def is_empty(self) -> bool:
        self.buffer.journal.finish()
        return self._sent.version == self.buffer.store.version

    def grow_to(self, rows: int) -> None:
        """Make an empty outbox large enough for so many steps of each environment."""
        ring = self.buffer.store
        if rows > ring.lane_capacity:
            state = self.buffer.__getstate__() | {"capacity": rows * ring.num_lanes}
            self.buffer, self._sent = restored(Buffer, state), self._sent._replace(version=-1)

    def next_message(self) -> tuple[Message, Write]:
        """The oldest unsent steps, at most a block, and the write that notes them as sent."""
        ring, sent = self.buffer.store, self._sent
        until = np.minimum(ring.heads, sent.positions + self._block_rows)
        slots = ring.slots_in_order()
        lanes, ids, stops = ring.lanes_of(slots), ring.episode_ids(slots), ring.stop[slots]
        first = np.maximum(ring.start[slots], sent.positions[lanes])
        stop = np.minimum(stops, until[lanes])
        begins = ids > sent.episode_ids[lanes]
        # An episode with no step yet is sent too, since it ends the one before it.
        has_just_begun = begins & (first == stop) & (stops > ring.heads[lanes])
        chosen = ((first < stop) | has_just_begun).nonzero()[0]
        slots, lanes, first, stop = slots[chosen], lanes[chosen], first[chosen], stop[chosen]

        lengths, ends = stop - first, stop == stops[chosen]
        parts = [
            lanes,
            lengths,
            first - ring.start[slots],
            begins[chosen],
            ends,
            marks.terminated(ring.end[slots]) & ends,
            ring.known[slots] | ~ends,
        ]
        offsets = offsets_of(lengths)
        runs = ring.runs(slots, first, lengths, offsets[:-1])
        values, last_obs = self.buffer.feed.fields.as_frames(
            {path: runs.gather(column, offsets[-1]) for path, column in ring.columns.items()},
            {
                path: reading.observations(ring, path, slots, stop[:, None])[:, 0]
                for path in ring.finals
            },
        )

        episode_ids = sent.episode_ids.copy()
        np.maximum.at(episode_ids, lanes, ids[chosen])
        version = -1 if largest(ring.heads - until) else ring.version
        noting = setting(self, "_sent", _Sent(until, episode_ids, version))
        return Message(np.array(parts, INT), values, last_obs), noting
