"""One round of calls to all shards, which takes updates to them and brings rows back."""

from __future__ import annotations

import warnings
from typing import Any, TypeAlias

import numpy as np

from episodic.integrations.ray.calls import Deadline, is_down
from episodic.integrations.ray.cluster import Cluster
from episodic.integrations.ray.drawing import Draw, Request
from episodic.integrations.ray.ids import shards_of
from episodic.integrations.ray.rows import counted_draws
from episodic.integrations.ray.shard import ShardStatus
from episodic.primitives.arrays import Array, Index

Calls: TypeAlias = dict[int, Any]  # by shard

_MOST_ROWS = 2  # times the rows wanted, from one shard


class Fetcher:
    """Remembers what the shards last said, and says when one has died or come back."""

    def __init__(self, cluster: Cluster, key: str, arguments: tuple[Any, Any, bool]) -> None:
        self._cluster, self._key, self._arguments = cluster, key, arguments
        self.total_mass = 0.0  # 0 while nothing may be drawn
        self.updates: list[tuple[Index, Array]] = []  # that are yet to be sent, oldest first
        self._has_min_steps = False
        self._first_ids: dict[int, set[int]] = {}  # by shard, one for each incarnation seen
        self._dead: set[int] = set()
        self._priority_to_repeat = 0.0  # to a shard that has restarted

    def ask(self, rows: float, rng: np.random.Generator) -> Calls:
        """Call every live shard, for about so many rows from all together."""
        shards, updates = self._cluster.shards, _by_shard(self.updates)
        largest = max((float(values.max(initial=0)) for _, values in self.updates), default=0.0)
        rate = rows / self.total_mass if self.total_mass else 0.0
        seeds = rng.integers(1 << 62, size=len(shards)).tolist() if rate else [0] * len(shards)
        common = (self._key, self._arguments, rate, _MOST_ROWS * rows)
        largest = max(largest, self._priority_to_repeat)
        calls = {
            number: shard.draw.remote(Request(*common, seeds[number], updates.get(number), largest))
            for number, shard in enumerate(shards)
            if number not in self._dead or not is_down(shard)
        }
        self.updates, self._priority_to_repeat = [], 0.0
        return calls

    def collect(self, calls: Calls, deadline: Deadline) -> list[Draw]:
        """The draws that count. A slow shard is waited for, and a dead one is left out."""
        replies: dict[int, tuple[ShardStatus, Draw]] = {}
        shards = self._cluster.shards
        for number, call in calls.items():
            if reply := deadline.result_unless_dead(shards[number], call, f"shard {number}"):
                replies[number] = reply
        if len(replies) < len(shards):
            self._note_deaths(set(range(len(shards))) - replies.keys())
        self._dead -= replies.keys()
        for number, (status, draw) in replies.items():
            if draw.first_id not in self._first_ids.setdefault(number, {draw.first_id}):
                self._first_ids[number].add(draw.first_id)
                self._priority_to_repeat = max(one.largest_priority for _, one in replies.values())
                _warn_of_return(number, status)
        steps_added = sum(status.steps_added for status, _ in replies.values())
        self._has_min_steps |= steps_added >= self._cluster.min_steps
        draws = counted_draws([draw for _, draw in replies.values()] if self._has_min_steps else [])
        self.total_mass = sum(draw.mass for draw in draws)
        return draws

    def _note_deaths(self, dead: set[int]) -> None:
        new = dead - self._dead
        if new or len(dead) == len(self._cluster.shards):  # this raises if the buffer is closed
            call = self._cluster.coordinator.ping.remote()
            Deadline(self._cluster.timeout).result(call, "the coordinator")
        self._dead |= dead
        for number in sorted(new):
            message = f"shard {number} is dead; until it is back, batches come from the others"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def _warn_of_return(number: int, status: ShardStatus) -> None:
    warnings.warn(
        f"shard {number} is back with {status.steps:,} steps, and has lost {status.steps_lost:,} "
        f"up to its restart number {status.restarts}",
        RuntimeWarning,
        stacklevel=1,
    )


def _by_shard(updates: list[tuple[Index, Array]]) -> dict[int, tuple[Index, Array]]:
    """Several updates as one for each shard. A later one replaces an earlier one's priority."""
    if not updates:
        return {}
    ids, priorities = (np.concatenate(parts) for parts in zip(*updates))
    calls = np.arange(len(updates)).repeat([len(part) for part, _ in updates])
    distinct, inverse = np.unique(ids, return_inverse=True)
    latest_calls = np.zeros(len(distinct), calls.dtype)
    np.maximum.at(latest_calls, inverse, calls)
    kept = (calls == latest_calls[inverse]) & (ids >= 0)
    ids, priorities = ids[kept], priorities[kept]
    shards = shards_of(ids)
    return {
        shard: (ids[shards == shard], priorities[shards == shard])
        for shard in np.bincount(shards).nonzero()[0].tolist()
    }
