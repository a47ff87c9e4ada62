"""Whole episodes into a buffer: which environment takes each."""

from __future__ import annotations

import heapq

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import INT, Index, ranges
from episodic.sources.columns import verify
from episodic.sources.episodes import Episodes
from episodic.sources.feed import Feed
from episodic.storage.blocks import Block
from episodic.storage.marks import FLAGS
from episodic.storage.ring import Ring


def extend(feed: Feed, episodes: Episodes) -> Index:
    """`Buffer.extend`."""
    ring, lengths, lead = feed.ring, episodes.lengths, (episodes.num_steps,)
    lanes = lanes_for(ring, lengths)
    columns, offsets, finals, _ = episodes.parts
    steps = {path: column for path, column in columns.items() if path not in FLAGS}
    for column in steps.values():
        verify(column)
    fields = feed.fields.fitting(nest.unflatten(steps), lead)
    steps = fields.conformed(steps, None, lead, "the dataset")
    finals = fields.conformed(finals or {}, ["obs"], (len(episodes),), "final_obs")
    feed.before_writing()
    steps, finals = fields.encoded_episodes(steps, lanes, lengths, finals)
    terminated, always = columns["terminated",], np.ones(len(episodes), bool)
    block = Block(
        lanes,
        lengths,
        always,
        always,
        terminated[offsets[1:] - 1],
        episodes.final_obs_known,
        finals,
        steps,
        offsets[:-1],
        terminals=terminated,
        first_timesteps=episodes.first_timesteps,
        after_terminal=episodes.after_terminal,
    )
    feed.adopt(fields)
    positions = ring.append(block, [feed.noting_ids(feed.last_ids())])
    assert positions is not None
    return ranges(positions * ring.num_lanes + lanes, lengths, ring.num_lanes)


def lanes_for(ring: Ring, lengths: Index) -> Index:
    """For each new episode in turn, the idle lane that holds the fewest steps.

    Episodes that fit in the buffer's free room are either all kept or refused.
    """
    idle = np.flatnonzero(~ring.is_open)
    if not len(idle):
        raise ValueError(
            "extend needs an environment with no open episode; "
            "call it before start, or after an episode ends"
        )
    if lengths.max() > ring.lane_capacity:
        raise ValueError(
            f"an episode of {lengths.max()} steps is longer than the {ring.lane_capacity} that one "
            "environment keeps; raise the capacity"
        )
    # A lane that is full counts as fuller the more steps it has had, so that they take turns.
    stored, heads = (ring.heads - ring.tails())[idle], ring.heads[idle]
    is_full = stored == ring.lane_capacity
    steps_so_far = stored + is_full * (heads - heads.min(initial=heads.max(), where=is_full))
    lanes = _each_to_emptiest(idle, steps_so_far, lengths)
    if (
        lengths.sum() > ring.capacity - len(ring)
        or _most_in_one_lane(lanes, lengths) <= ring.lane_capacity
    ):
        return lanes
    longest_first = (-lengths).argsort(kind="stable")  # this packs them more evenly
    ranks = _each_to_emptiest(np.arange(len(idle)), np.zeros_like(idle), lengths[longest_first])
    lanes[longest_first] = idle[steps_so_far.argsort(kind="stable")][ranks]
    if _most_in_one_lane(lanes, lengths) > ring.lane_capacity:
        raise ValueError(
            f"these {lengths.sum():,} steps would not all be kept: an episode lies in one "
            f"environment, each environment keeps {ring.lane_capacity:,} steps, and {len(idle)} "
            "have no open episode; raise the capacity to "
            f"{_most_in_one_lane(lanes, lengths) * ring.num_lanes:,}"
        )
    return lanes


def _each_to_emptiest(lanes: Index, steps_so_far: Index, lengths: Index) -> Index:
    if len(lanes) == 1:
        return lanes.repeat(len(lengths))
    queue, chosen = sorted(zip(steps_so_far.tolist(), lanes.tolist())), []
    for length in lengths.tolist():
        steps, lane = queue[0]
        heapq.heapreplace(queue, (steps + length, lane))
        chosen.append(lane)
    return np.array(chosen, INT)


def _most_in_one_lane(lanes: Index, lengths: Index) -> int:
    return int(np.bincount(lanes, lengths).max())
