"""The one actor that all others share: the rate limiter, and what shards forget when they die."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import NamedTuple


class RateLimit(NamedTuple):
    samples_per_insert: float
    tolerance: float  # in samples


@dataclasses.dataclass
class History:
    """Of one shard."""

    incarnation: int
    restarts: int = 0
    steps_added: int = 0  # as it last reported
    steps_lost: int = 0


class Coordinator:
    """With D = samples_per_insert * (inserts - min_steps) - samples, blocks wait while D is above
    the tolerance, and batches while it is below minus that. If this actor restarts, D is 0."""

    def __init__(self, limit: RateLimit | None) -> None:
        self._ratio, self._tolerance = limit or (0.0, 0.0)
        self._samples_due = 0.0  # D
        self._learner_has_nothing = False
        self._changed = asyncio.Condition()
        self._histories: dict[int, History] = {}

    # Shards

    async def begin_incarnation(self, shard: int, steps_added: int) -> History:
        """For a shard that has started, with so many steps from its checkpoint."""
        # The clock keeps numbers rising where an earlier run, or an earlier coordinator, left off.
        last = self._histories.get(shard, History(time.time_ns() // 1_000_000, restarts=-1))
        lost = last.steps_lost + max(last.steps_added - steps_added, 0)
        self._histories[shard] = History(last.incarnation + 1, last.restarts + 1, steps_added, lost)
        return self._histories[shard]

    async def report(self, shard: int, history: History) -> None:
        known = self._histories.setdefault(shard, history)
        if known.incarnation == history.incarnation:
            known.steps_added = max(known.steps_added, history.steps_added)

    async def ping(self) -> None:
        """It fails only if the buffer is closed."""

    # The rate limiter

    async def expect(self, steps: int) -> None:
        """So many steps are still missing from `min_steps`."""
        self._samples_due = -self._ratio * steps

    async def insert(self, steps: int, wait: float) -> bool:
        """Whether a block may be sent."""
        async with self._changed:
            if not await self._until(self._may_insert, wait):
                return False
            self._samples_due += self._ratio * steps
            self._learner_has_nothing = False
            self._changed.notify_all()
            return True

    async def sample(self, size: int, most: int, wait: float) -> int:
        """How many batches of this size may be handed out, up to `most`."""
        async with self._changed:
            if not await self._until(self._may_sample, wait):
                return 0
            batches = min(most, 1 + int((self._samples_due + self._tolerance) // size))
            self._samples_due -= batches * size
            self._changed.notify_all()
            return batches

    async def allows_sampling(self) -> bool:
        return self._may_sample()

    async def note_nothing_to_draw(self) -> None:
        """Let one more block pass, or the writers and a learner would wait for each other."""
        async with self._changed:
            self._learner_has_nothing = True
            self._changed.notify_all()

    def _may_insert(self) -> bool:
        return self._samples_due <= self._tolerance or self._learner_has_nothing

    def _may_sample(self) -> bool:
        return self._samples_due >= -self._tolerance

    async def _until(self, condition: Callable[[], bool], wait: float) -> bool:
        if not condition():
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait_for(condition), wait)
        return condition()
