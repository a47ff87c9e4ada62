"""The sampler: one view and one selection on one source."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import Index, has_false
from episodic.primitives.checks import as_integers, real_number, whole_number
from episodic.primitives.journal import locked
from episodic.primitives.nest import Nest
from episodic.primitives.process import process_token, reseed_after_fork
from episodic.primitives.state import Saveable, State
from episodic.sampling.fresh import first_servable
from episodic.sampling.priorities import Priorities
from episodic.sampling.prioritized import Prioritized, importance
from episodic.sampling.selection import selection_for
from episodic.sampling.views import base
from episodic.sampling.views.base import FlatBatch, Reader, View
from episodic.sampling.views.goals import GoalReader, Goals
from episodic.sources.buffer import Buffer
from episodic.sources.episodes import Episodes

Batch: TypeAlias = dict[str, Nest]
Shape: TypeAlias = "int | tuple[int, ...]"


class Sampler(Saveable):
    """Draws batches: plain dicts of fresh arrays, with the anchors' step ids as "id".

    `view` is `Windows`, `Transitions` or `WholeEpisodes`, or a list of one of them and any `Goals`.
    `by` is "length", "uniform", "episode", one weight for each episode, or `Prioritized`; the
    default is the view's. A copy in another process starts a fresh random stream.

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
        parts = list(view) if isinstance(view, list | tuple) else [view]
        main = [part for part in parts if isinstance(part, View)]
        self._goals = [part for part in parts if isinstance(part, Goals)]
        if len(main) != 1 or len(parts) != 1 + len(self._goals):
            raise TypeError(
                "the view must be Windows(...), Transitions() or WholeEpisodes(), "
                f"or a list of one of them and any Goals(), not {view!r}"
            )
        self.source, self.view, self.completed_only = source, main[0], bool(completed_only)
        self.rng = np.random.default_rng(seed)
        self._store = store = source.store
        rule = self.view.eligibility(store)
        self._rule = dataclasses.replace(
            rule,
            finished_only=rule.finished_only or self.completed_only or bool(self._goals),
            reads_next=rule.reads_next or any(goals.future for goals in self._goals),
        )
        self.by = self.view.default_by if by is None else by
        self._priorities: Priorities | None = None
        self.journal = store.journal
        prioritized = isinstance(by, Prioritized)
        self._selection = selection_for("uniform" if prioritized else self.by, store, self._rule)
        if prioritized:
            with store.journal.lock:
                self._priorities = Priorities(self._selection, by)
        if not isinstance(self.by, str | Prioritized):
            self.by = np.array(self.by, np.float64)

        self._read: Reader | None = None
        self._goal_readers: list[GoalReader] = []
        self._nested = False
        with store.journal.lock:
            if len(store):  # a buffer's fields are not known before its first step
                self._prepare()
        reseed_after_fork(self)

    def _prepare(self) -> Reader:
        store, view = self._store, self.view
        added = ["id", *view.added_keys(), *(["weight"] if self._priorities else [])]
        added += [key for goals in self._goals for key in goals.added_keys()]
        if len(set(added)) < len(added):
            raise ValueError(f"the keys that the sampler adds must differ, but are {added}")
        keys = [pick.key for pick in base.picks(store, getattr(view, "fields", None))]
        for name in set(added).intersection(map(base.field_of, keys)):
            raise base.name_clash(name)
        stack = getattr(view, "stack", None)
        self._goal_readers = [GoalReader(store, goals, stack) for goals in self._goals]
        keys += [key for reader in self._goal_readers for key, _ in reader.leaves]
        self._nested = not all(isinstance(key, str) for key in keys)
        self._read = view.reader(store)
        return self._read

    def __repr__(self) -> str:
        by = "weights" if isinstance(self.by, np.ndarray) else repr(self.by)
        return f"Sampler({self.source!r}, {self.view!r}, by={by})"

    def sample(
        self,
        batch_size: Shape,
        *,
        rng: np.random.Generator | None = None,
        beta: float | None = None,
    ) -> Batch:
        """A batch drawn with replacement; a shape such as (20, 256) gives that many, stacked.

        `rng` replaces the sampler's generator and `beta` that of `Prioritized`, for this call.
        """
        plain = type(batch_size) is int and batch_size > 0
        shape: Any = (batch_size,) if plain else checked_shape(batch_size)
        size = batch_size if plain else math.prod(shape)
        if rng is None:
            rng = self.rng
        elif not isinstance(rng, np.random.Generator):
            raise TypeError(f"rng must be a numpy.random.Generator, not {type(rng).__name__}")
        with self._store.journal.lock:
            if self._priorities is not None:
                if self._read is None and len(self._store):
                    self._prepare()  # it may refuse, and fresh steps must not be used up by then
                beta = self.by.beta if beta is None else real_number("beta", beta)
                rows, mass, fresh = self._priorities.draw(rng, size)
                batch = self._gather(rows, rng)
                batch["weight"] = importance(mass, shape, beta, fresh is not None)
                self._priorities.remember(rows, batch["id"])
                if fresh is not None:
                    self.journal.commit([fresh])
            elif beta is None:
                batch = self._gather(self._selection.draw(rng, size), rng)  # type: ignore[arg-type]
            else:
                raise ValueError("beta needs a sampler made with by=Prioritized(...)")
        if plain and not self._nested:
            return batch  # type: ignore[return-value]
        return _finished(batch, shape)

    def _gather(self, rows: Index, rng: np.random.Generator) -> FlatBatch:
        ids = self._store.ids_of(rows)
        batch = (self._read or self._prepare())(rows)
        for reader in self._goal_readers:
            batch |= reader(rows, rng)
        batch["id"] = ids
        return batch

    def can_sample(self) -> bool:
        with self._store.journal.lock:
            return self._selection.can_draw()

    def ids(self) -> Index:
        """The eligible anchors, oldest first."""
        with self._store.journal.lock:
            ids = self._store.ids_of(self._rule.rows(self._store))
        return np.sort(ids, kind="stable") if self._store.live else ids

    def get(self, ids: Any, *, rng: np.random.Generator | None = None) -> Batch:
        """The batch at these eligible anchors, of any shape. `rng` is for drawing goals."""
        ids = as_integers("ids", ids)
        with self._store.journal.lock:
            rows, usable = self._selection.find(ids.ravel())
            if has_false(usable):
                raise ValueError(
                    f"the id {ids.flat[usable.argmin()]} is evicted, or not an anchor that this "
                    "view can serve; see sampler.ids()"
                )
            return _finished(self._gather(rows, rng or self.rng), ids.shape)

    def epoch(
        self,
        batch_size: int,
        shuffle: bool = True,
        drop_last: bool = False,
        *,
        rng: np.random.Generator | None = None,
    ) -> Iterator[Batch]:
        """Batches that visit once each anchor that is eligible now and is not evicted meanwhile.

        `by` plays no part. A dataset that has steps but no anchor is an error.
        """
        batch_size = whole_number("batch_size", batch_size)
        return self.batches(self.epoch_ids(shuffle, rng=rng), batch_size, drop_last, rng=rng)

    def epoch_ids(self, shuffle: bool = True, *, rng: np.random.Generator | None = None) -> Index:
        """The anchors of one epoch, in its order."""
        ids = self.ids()
        if not len(ids) and len(self._store) and not self._store.live:
            raise self._selection.nothing_to_draw()
        if shuffle:
            (rng or self.rng).shuffle(ids)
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
        batch_size, ids = whole_number("batch_size", batch_size), as_integers("ids", ids)
        while len(ids):
            with self._store.journal.lock:
                rows, ids = first_servable(ids, batch_size, self._selection.find)
                if len(rows) < (batch_size if drop_last else 1):
                    return
                batch = self._gather(rows, rng or self.rng)
            yield nest.unflatten(batch) if self._nested else batch  # type: ignore[misc]

    def update(self, ids: Any, priorities: Any) -> int:
        """Set the priorities of step ids, and return how many of the ids were still stored.

        -1 and evicted ids are skipped. Of duplicates, the largest priority wins.
        """
        if self._priorities is None:
            raise ValueError("update needs a sampler made with by=Prioritized(...)")
        with self._store.journal.lock:
            return self._priorities.update(ids, priorities)

    def reseed(self, seed: Any = None) -> None:
        """Start a new random stream, by default from the system's entropy."""
        self.rng = np.random.default_rng(seed)

    def guard(self) -> AbstractContextManager[Any]:
        return self._store.journal.lock

    @locked
    def state(self) -> State:
        return {
            "source": self.source,
            "view": [self.view, *self._goals],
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
        at_home = state.get("process", process_token()) == process_token()
        rng = state["rng"] if at_home else None
        Sampler.__init__(
            self, state["source"], state["view"], state["by"], state["completed_only"], rng
        )
        if self._priorities is not None:
            self._priorities.restore(state["priorities"], state.get("positions"))


def checked_shape(batch_size: Any) -> tuple[int, ...]:
    sizes = batch_size if isinstance(batch_size, tuple | list) and batch_size else (batch_size,)
    return tuple(whole_number("batch_size", size) for size in sizes)


def _finished(batch: FlatBatch, shape: tuple[int, ...]) -> Batch:
    """With the batch axis shaped, and the nests rebuilt."""
    if len(shape) != 1:
        batch = {key: values.reshape(shape + values.shape[1:]) for key, values in batch.items()}
    return nest.unflatten(batch)
