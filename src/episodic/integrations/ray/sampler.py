"""The sampler of a sharded buffer, which lives in a learner."""

from __future__ import annotations

import math
import time
from typing import Any

import numpy as np

from episodic.integrations.ray.calls import Deadline
from episodic.integrations.ray.cluster import Cluster
from episodic.integrations.ray.drawing import MASS, Draw
from episodic.integrations.ray.fetching import Calls, Fetcher
from episodic.integrations.ray.ids import checked_ids
from episodic.integrations.ray.rows import Arrivals, Leaves, batch_of
from episodic.primitives import nest
from episodic.primitives.checks import real_number
from episodic.primitives.nest import Path
from episodic.primitives.ragged import Ragged
from episodic.primitives.sum_tree import WEIGHT
from episodic.sampling.batch_reader import reshaped
from episodic.sampling.batch_size import checked_shape
from episodic.sampling.prioritized import MassFormula, Prioritized, importance
from episodic.sampling.sampler import Batch, Shape
from episodic.sources.inbox.inbox import checked_timeout

# A fetch is large enough once it has so many rows for each shard, or so many bytes in all.
_FETCH_ROWS, _FETCH_BYTES = 4096, 1 << 24
_LONGEST_PAUSE = 0.1  # seconds, between two looks while there is nothing to draw


class ShardedSampler:
    """Draws as a `Sampler` would from one buffer that held the steps of all shards.

    It fetches up to `prefetch` batches at a time, and asks for the next ones while those are in
    use. So a batch may miss the steps and the updates of the last `lag` batches. A copy shares the
    priorities, and has a random stream of its own. Use each copy from one thread.
    """

    def __init__(
        self,
        cluster: Cluster,
        key: str,
        arguments: tuple[Any, Any, bool],
        prefetch: int,
        seed: Any = None,
    ) -> None:
        self._cluster, self._key, self._arguments = cluster, key, arguments
        self.by, self.prefetch, self.rng = arguments[1], prefetch, np.random.default_rng(seed)
        self._formula = MassFormula(self.by) if isinstance(self.by, Prioritized) else None
        self._fetcher = Fetcher(cluster, key, arguments)
        self._padded_paths: set[Path] = set()
        self._row_bytes: float | None = None
        self._permitted_rows = 0  # by the rate limiter
        self._forget_rows()

    def _forget_rows(self) -> None:
        self._calls: Calls | None = None  # of the fetch that is under way
        self._arrivals = Arrivals()
        self._ready: tuple[Leaves, int, int] = ({}, 0, 0)  # rows, and the range that is unused

    @property
    def lag(self) -> int:
        """The most batches of one size that can follow an update and not show it."""
        return 2 * self.prefetch + 1 if self.prefetch else 0

    def __repr__(self) -> str:
        return f"ShardedSampler({self._arguments[0]!r}, by={self.by!r})"

    # Drawing

    def sample(
        self, batch_size: Shape, *, beta: float | None = None, timeout: float | None = None
    ) -> Batch:
        """As `Sampler.sample`, but it waits for `min_steps`, for an anchor, and for the limiter.

        After `timeout` seconds, by default the buffer's, it raises `TimeoutError`.
        """
        is_plain = type(batch_size) is int and batch_size > 0
        shape: Any = (batch_size,) if is_plain else checked_shape(batch_size)
        size = math.prod(shape)
        if self._formula is not None:
            beta = self.by.beta if beta is None else real_number("beta", beta)
        elif beta is not None:
            raise ValueError("beta needs a sampler made with by=Prioritized(...)")
        deadline = Deadline(self._cluster.timeout if timeout is None else checked_timeout(timeout))
        if self._ready[1] + size > self._ready[2]:
            self._fetch(size, deadline)
        if self._cluster.is_limited:
            self._wait_for_limiter(size, deadline)
        leaves, first, stop = self._ready
        self._ready = (leaves, first + size, stop)
        batch = batch_of(leaves, slice(first, first + size), self._padded_paths)
        if len(shape) > 1:
            batch = {path: reshaped(leaf, shape) for path, leaf in batch.items()}
        if beta is not None:
            batch[MASS] = importance(batch[MASS].astype(WEIGHT), shape, beta, False)
        return nest.unflatten(batch)

    def can_sample(self) -> bool:
        """Whether there are `min_steps` and an anchor, and the limiter allows a batch."""
        deadline = Deadline(self._cluster.timeout)
        if self._ready[1] == self._ready[2] and not self._call_shards(deadline):
            self._note_nothing_to_draw()
            return False
        if not self._cluster.is_limited or self._permitted_rows:
            return True
        call = self._cluster.coordinator.allows_sampling.remote()
        return bool(deadline.result(call, "the rate limiter"))

    def _fetch(self, size: int, deadline: Deadline) -> None:
        """Make at least `size` rows ready, and ask for the next ones."""
        while True:
            calls, self._calls = self._calls or self._ask(size), None
            draws = self._fetcher.collect(calls, deadline)
            self._arrivals = self._arrivals.followed_by(draws, self.rng)
            self._note_form(draws)
            if self._arrivals.num_rows >= size:
                break
            if not draws:
                self._note_nothing_to_draw()
                deadline.check(
                    f"something to draw: min_steps={self._cluster.min_steps} steps, and a live "
                    "shard with an anchor that the view can serve"
                )
                time.sleep(min(deadline.waited / 4, _LONGEST_PAUSE))
        count = size * min(self._arrivals.num_rows // size, self._batches_at_once(size))
        most_left = size if self.prefetch else 0
        arrivals, self._arrivals = self._arrivals, Arrivals()
        if self.prefetch:  # first, so that the shards work while the rows are copied
            self._calls = self._ask(size, min(arrivals.num_rows - count, most_left))
        leaves, self._arrivals = arrivals.split(count, most_left, self._padded_paths)
        self._ready = (leaves, 0, count)

    def _ask(self, size: int, left_over: int = 0) -> Calls:
        """For enough rows, nearly always: two standard deviations more than are missing."""
        rows = size * self._batches_at_once(size)
        missing = max(rows - self._arrivals.num_rows - left_over, 1)
        return self._fetcher.ask(missing + 2 * math.sqrt(missing), self.rng)

    def _batches_at_once(self, size: int) -> int:
        if self._row_bytes is None:
            return 1
        rows = min(_FETCH_ROWS * len(self._cluster.shards), _FETCH_BYTES / self._row_bytes)
        return max(1, min(self.prefetch, int(rows / size)))

    def _note_form(self, draws: list[Draw]) -> None:
        for draw in [draw for draw in draws if draw.num_rows][:1]:
            arrays = [x.values if isinstance(x, Ragged) else x for x in draw.leaves.values()]
            self._row_bytes = sum(array.nbytes for array in arrays) / draw.num_rows
            self._padded_paths = draw.padded_paths

    def _wait_for_limiter(self, size: int, deadline: Deadline) -> None:
        if self._permitted_rows < size:
            most = (self._ready[2] - self._ready[1]) // size
            what = "more steps, as samples_per_insert demands"
            sample = self._cluster.coordinator.sample
            self._permitted_rows += size * deadline.permission(sample, size, most, what=what)
        self._permitted_rows -= size

    def _note_nothing_to_draw(self) -> None:
        if self._cluster.is_limited:
            call = self._cluster.coordinator.note_nothing_to_draw.remote()
            Deadline(self._cluster.timeout).result(call, "the rate limiter")

    # Priorities

    def update(self, ids: Any, priorities: Any) -> None:
        """As `Sampler.update`, and ids from before a shard's restart are skipped too. While rows
        are being fetched ahead, updates are held back to travel with the next fetch."""
        if self._formula is None:
            raise ValueError("update needs a sampler made with by=Prioritized(...)")
        ids = checked_ids(ids, len(self._cluster.shards))
        values = self._formula.checked(priorities, ids.shape)[0]
        self._fetcher.updates.append((ids.ravel(), values * (ids.ravel() >= 0)))
        if self._calls is None or len(self._fetcher.updates) > self.lag:
            self.send_updates()

    def send_updates(self) -> None:
        """Wait until the shards have the updates that were held back."""
        if self._fetcher.updates:
            self._call_shards(Deadline(self._cluster.timeout))

    def flush(self) -> None:
        """Send the updates, and drop the rows that were fetched ahead: the next batch is new."""
        self._forget_rows()
        self._call_shards(Deadline(self._cluster.timeout))

    def _call_shards(self, deadline: Deadline) -> list[Draw]:
        """A fetch of no rows."""
        return self._fetcher.collect(self._fetcher.ask(0, self.rng), deadline)

    def __reduce__(self) -> tuple[Any, ...]:
        self.send_updates()
        return ShardedSampler, (self._cluster, self._key, self._arguments, self.prefetch)
