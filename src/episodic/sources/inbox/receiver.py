"""Appending writers' messages to a buffer."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, offsets_of
from episodic.primitives.journal import Write, calling
from episodic.sources.buffer import Buffer
from episodic.sources.inbox.message import BEGINS, Message, fix_fields
from episodic.storage.blocks import Block


class Receiver:
    """Writer `i` owns the `lanes_each` lanes from `i * lanes_each` on. Call its methods under the
    buffer's lock. `also` is the caller's own writes, which join the commit."""

    def __init__(self, buffer: Buffer, lanes_each: int) -> None:
        fix_fields(buffer)
        self._feed, self._ring, self._lanes_each = buffer.feed, buffer.store, lanes_each
        # Where the last message left each lane: its latest episode's id, and its head.
        self._left_at = self._places(self._feed.lanes)

    def append(self, writer: int, message: Message, also: Sequence[Write] = ()) -> None:
        feed = self._feed
        own_lanes, lengths, first_timesteps = message.parts[:BEGINS]
        begins, ends, terminated, known = message.parts[BEGINS:].astype(bool)
        lanes = own_lanes + writer * self._lanes_each
        # Steps are never joined to an episode that something else has changed or ended.
        begins |= self._has_moved(lanes)
        feed.before_writing()
        values, last_obs = feed.fields.encoded_episodes(
            message.values, lanes, lengths, message.last_obs
        )
        block = Block(
            lanes,
            lengths,
            begins,
            ends,
            terminated,
            known,
            last_obs,
            values,
            offsets_of(lengths)[:-1],
            first_timesteps=first_timesteps,
        )
        writes = [feed.noting_ids(feed.last_ids()), calling(self._note_places, lanes), *also]
        if feed.autoreset.mode == "next_step":
            writes.append(feed.noting_resets(lanes, ends))  # a lane's last part decides
        self._ring.append(block, writes)

    def truncate(self, writer: int, also: Sequence[Write] = ()) -> None:
        """End a writer's open episodes. If it goes on with them, they count as new ones."""
        feed = self._feed
        lanes = np.arange(self._lanes_each, dtype=INT) + writer * self._lanes_each
        feed.before_writing()
        self._ring.truncate(lanes, [feed.noting_resets(lanes, False), *also])

    def _places(self, lanes: Index) -> Index:
        ring = self._ring
        return np.array([ring.episode_ids(ring.episodes.latest.slots[lanes]), ring.heads[lanes]])

    def _has_moved(self, lanes: Index) -> Array:
        differences = self._places(lanes) != self._left_at[:, lanes]
        moved: Array = differences[0] | differences[1] | ~self._ring.is_open[lanes]
        return moved

    def _note_places(self, lanes: Index) -> None:
        self._left_at[:, lanes] = self._places(lanes)
