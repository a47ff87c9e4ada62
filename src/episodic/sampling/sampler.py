"""The sampler: one view and one selection on one source."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import numpy as np

from episodic.primitives.arrays import Array, Index, has_false
from episodic.primitives.checks import as_integers, checked_generator, real_number, whole_number
from episodic.primitives.journal import locked
from episodic.primitives.nest import Nest, Path
from episodic.primitives.process import process_token, reseed_after_fork
from episodic.primitives.state import Saveable, State
from episodic.sampling.batch_reader import BatchReader
from episodic.sampling.batch_size import checked_shape
from episodic.sampling.eligibility import Eligibility
from episodic.sampling.fresh import first_servable
from episodic.sampling.priorities import Priorities
from episodic.sampling.prioritized import Prioritized, importance
from episodic.sampling.selection import selection_for
from episodic.sampling.settings import checked_flag
from episodic.sampling.view_list import joint_eligibility, split_views
from episodic.sampling.views.base import View
from episodic.sampling.views.goals import Goals
from episodic.sampling.views.n_step import MapReward
from episodic.sources.buffer import Buffer
from episodic.sources.episodes import Episodes

Batch: TypeAlias = dict[str, Nest]
Shape: TypeAlias = "int | tuple[int, ...]"


class Sampler(Saveable):
    """Draws batches: plain dicts of fresh arrays, with the anchors' step ids as "id".

    `view` is `Windows`, `Transitions`, `WholeEpisodes` or `Offsets`, or a list of one of them and
    any `Offsets` and `Goals`. `by` is "length", "uniform", "episode", one weight for each episode,
    or `Prioritized`; the default is the view's. A copy in another process starts a fresh random
    stream.

    >>> import episodic as ep
    >>> data = ep.Episodes.from_list([{"tokens": [0, 1, 2]}, {"tokens": [100, 101]}])
    >>> sampler = Sampler(data, ep.Windows(2), seed=0)
    >>> sampler.get(sampler.ids())["tokens"].tolist()
    [[0, 1], [1, 2], [100, 101]]
    """

    def __init__(
        self,
        source: Episodes | Buffer,
        view: View | Sequence[View | Goals],
        by: Any = None,
        completed_only: bool = False,
        seed: Any = None,
    ) -> None:
        if not isinstance(source, Episodes | Buffer):
            raise TypeError(f"the source must be Episodes or a Buffer, not {type(source).__name__}")
        self.source, self._store, self.journal = source, source.store, source.store.journal
        self.view, self._followers = split_views(view)
        self.completed_only = checked_flag("completed_only", completed_only)
        self.rng = np.random.default_rng(seed)
        self.by: Any = self.view.default_by if by is None else by
        self._reader: BatchReader | None = None
        self._set_up()
        reseed_after_fork(self)

    @locked
    def _set_up(self) -> None:
        prioritized = isinstance(self.by, Prioritized)
        by = "uniform" if prioritized else self.by
        self._selection = selection_for(by, self._store, self._eligibility())
        self._priorities = Priorities(self._selection, self.by) if prioritized else None
        if not isinstance(by, str):
            self.by = np.array(by, np.float64)
        self._prepare()

    def _eligibility(self) -> Eligibility:
        return joint_eligibility(self._store, self.view, self._followers, self.completed_only)

    def _prepare(self) -> BatchReader | None:
        """The reader, once the source's fields are known: a buffer's come with its first step."""
        store = self._store
        if self._reader is None and store.has_fields and (store.live or len(store)):
            if store.live:
                self._selection.use_rule(self._eligibility())
            if self._priorities is not None and self.by.initial is not None:
                self._priorities.check_initial()
            own_keys = ["id"] if self._priorities is None else ["id", "weight"]
            self._reader = BatchReader(self._selection, self.view, self._followers, own_keys)
        return self._reader

    def __repr__(self) -> str:
        by = "weights" if isinstance(self.by, np.ndarray) else repr(self.by)
        views = [self.view, *self._followers] if self._followers else self.view
        return f"Sampler({self.source!r}, {views!r}, by={by})"

    # Drawing

    def sample(
        self,
        batch_size: Shape,
        *,
        rng: np.random.Generator | None = None,
        beta: float | None = None,
        map_reward: MapReward = None,
    ) -> Batch:
        """A batch drawn with replacement; a shape such as (20, 256) gives that many, stacked.

        `rng` replaces the sampler's generator and `beta` that of `Prioritized`, for this call.
        For `Transitions`, `map_reward` is applied to each step's reward before any sum. It takes
        an array of rewards with any leading axes, and returns one of the same shape.
        """
        is_one_number = type(batch_size) is int and batch_size > 0
        shape = (batch_size,) if is_one_number else checked_shape(batch_size)
        rng = self.rng if rng is None else checked_generator(rng, self.rng)
        # This is what `locked` does, without its two calls.
        with self.journal.lock: return self._sample(shape, rng, beta, map_reward)  # noqa: E701  # fmt: skip

    def _sample(
        self, shape: Any, rng: np.random.Generator, beta: float | None, map_reward: MapReward
    ) -> Batch:
        if self.journal.pending:
            self.journal.finish()
        size = shape[0] if len(shape) == 1 else math.prod(shape)
        reader, priorities = self._reader, self._priorities
        if reader is None or size > reader.surely_fits:
            reader = self._reader_for(size)
        if priorities is None:
            if beta is not None:
                raise ValueError("beta needs a sampler made with by=Prioritized(...)")
            return reader.read(self._selection.draw(rng, size), shape, rng, map_reward)
        beta = self.by.beta if beta is None else real_number("beta", beta)
        rows, mass, taking_fresh = priorities.draw(rng, size)
        batch = reader.read(rows, shape, rng, map_reward)
        batch["weight"] = importance(mass, shape, beta, taking_fresh is not None)
        priorities.remember(rows, batch["id"])
        if taking_fresh is not None:  # last, so that an error does not use the fresh steps up
            self.journal.commit([taking_fresh])
        return batch

    def _reader_for(self, size: int) -> BatchReader:
        reader = self._prepare()
        if reader is None:
            raise self._selection.nothing_to_draw()
        reader.require_memory(size)
        return reader

    @locked
    def can_sample(self) -> bool:
        return self._prepare() is not None and self._selection.can_draw()

    # Reading given anchors

    @locked
    def ids(self) -> Index:
        """The eligible anchors, oldest first."""
        self._prepare()
        return self._sorted_ids(self._selection.rule.rows(self._store))

    def _sorted_ids(self, rows: Index) -> Index:
        ids = self._store.ids_of(rows)
        return np.sort(ids, kind="stable") if self._store.live else ids

    @locked
    def get(self, ids: Any, *, rng: np.random.Generator | None = None) -> Batch:
        """The batch at these eligible anchors, of any shape. `rng` is for drawing goals."""
        reader = self._prepare()
        rows, usable = self._selection.find(ids)
        ids = as_integers("ids", ids)
        if has_false(usable):
            raise ValueError(
                f"the id {ids.flat[usable.argmin()]} is evicted, or not an anchor that this "
                "view can serve; see sampler.ids()"
            )
        if reader is None:  # there are no steps, so nothing is known of their fields
            return {"id": ids.copy()}
        reader.require_memory(len(rows))
        return reader.read(rows, ids.shape, checked_generator(rng, self.rng))

    def epoch(
        self,
        batch_size: int,
        shuffle: bool = True,
        drop_last: bool = False,
        *,
        rng: np.random.Generator | None = None,
    ) -> Iterator[Batch]:
        """Batches that visit once each anchor that is eligible now and is not evicted meanwhile.

        Episodes to which `by` gives a weight of 0 are left out; it plays no other part. A dataset
        that has steps but no anchor is an error.
        """
        batch_size = whole_number("batch_size", batch_size)
        return self.batches(self.epoch_ids(shuffle, rng=rng), batch_size, drop_last, rng=rng)

    @locked
    def epoch_ids(self, shuffle: bool = True, *, rng: np.random.Generator | None = None) -> Index:
        """The anchors of one epoch, in its order."""
        self._prepare()
        ids = self._sorted_ids(self._selection.epoch_rows())
        if not len(ids) and len(self._store) and not self._store.live:
            raise self._selection.nothing_to_draw()
        if shuffle:
            checked_generator(rng, self.rng).shuffle(ids)
        return ids

    def batches(
        self,
        ids: Index,
        batch_size: int,
        drop_last: bool = False,
        *,
        rng: np.random.Generator | None = None,
    ) -> Iterator[Batch]:
        """`ids` in batches and in their order, without those that are not eligible by then."""
        batch_size = whole_number("batch_size", batch_size)
        given: Any = ids
        ids = as_integers("ids", given).ravel()
        if getattr(given, "dtype", ids.dtype) != ids.dtype:
            self.get(given.reshape(-1)[:0])  # refuses a dtype that the ids have outgrown
        while len(ids):
            batch, ids = self._next_batch(ids, batch_size, batch_size if drop_last else 1, rng)
            if batch is not None:
                yield batch

    @locked
    def _next_batch(self, ids: Index, most: int, least: int, rng: Any) -> tuple[Any, Index]:
        """A batch, or None if the ids run out too soon, and the ids after it."""
        self._prepare()
        rows, ids = first_servable(ids, most, self._selection.find)
        if len(rows) < least:
            return None, ids
        reader = self._reader_for(len(rows))
        return reader.read(rows, rows.shape, checked_generator(rng, self.rng)), ids

    # Priorities

    def update(self, ids: Any, priorities: Any) -> int:
        """Set the priorities of step ids, and return how many of the ids were still stored.

        -1 and evicted ids are skipped. Of duplicates, the largest priority wins.
        """
        with self.journal.lock: return self._prioritized().update(ids, priorities)  # noqa: E701  # fmt: skip

    def _prioritized(self) -> Priorities:
        if self._priorities is None:
            raise ValueError("update needs a sampler made with by=Prioritized(...)")
        if self._reader is None or self.journal.pending:
            self.journal.finish()
            self._prepare()
        return self._priorities

    # For what joins several samplers, such as `Mix` and the sampler over shards

    @locked
    def total_mass(self) -> float:
        """The sum of the masses of all eligible anchors; 0 if there are none.

        An anchor's chance is its mass over this. If all priorities are zero it is 0 too.
        """
        if self._prepare() is None:
            return 0.0
        return self._priorities.total() if self._priorities else self._selection.total_mass()

    @locked
    def sample_with_masses(self, size: int, rng: Any = None) -> tuple[Batch, Array]:
        """A batch without "weight", and each row's float64 mass. It hands out no fresh steps."""
        rng, reader = checked_generator(rng, self.rng), self._reader_for(whole_number("size", size))
        if self._priorities is None:
            rows = self._selection.draw(rng, size)
            mass = self._selection.masses(rows)
        else:
            rows, mass = self._priorities.draw_by_mass(rng, size)
        return reader.read(rows, rows.shape, rng), mass.astype(np.float64)

    @locked
    def largest_priority(self) -> float:
        """The priority that a new step gets."""
        return self._prioritized().largest_priority()

    @locked
    def raise_largest_priority(self, priority: float) -> None:
        """Count a priority that was given elsewhere, for one turn of the buffer from now."""
        self._prioritized().raise_largest_priority(priority)

    def padded_paths(self) -> set[Path]:
        """The leaves whose second axis is as long as the longest episode in the batch."""
        return set() if self._reader is None else self._reader.padded_paths

    # Copying and saving

    def reseed(self, seed: Any = None) -> None:
        """Start a new random stream, by default from the system's entropy."""
        self.rng = np.random.default_rng(seed)

    def guard(self) -> AbstractContextManager[Any]:
        return self._store.journal.lock

    @locked
    def state(self) -> State:
        return {
            "source": self.source,
            "view": [self.view, *self._followers],
            "by": self.by,
            "completed_only": self.completed_only,
            "rng": self.rng,
            "priorities": self._priorities.state() if self._priorities else None,
        }

    @locked
    def __getstate__(self) -> State:
        # `pickle` takes the source at another moment, so say which steps the priorities are for.
        positions = (self._store.tails(), self._store.heads.copy())
        return self.state() | {"process": process_token(), "positions": positions}

    def __setstate__(self, state: State) -> None:
        is_same_process = state.get("process", process_token()) == process_token()
        rng = state["rng"] if is_same_process else None
        Sampler.__init__(
            self, state["source"], state["view"], state["by"], state["completed_only"], rng
        )
        if self._priorities is not None:
            self._priorities.restore(state["priorities"], state.get("positions"))
