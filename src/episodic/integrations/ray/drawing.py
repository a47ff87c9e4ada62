"""A shard's part in drawing from all shards.

Each shard knows its mass M, the sum of its anchors' masses. Given one rate, each draws
Poisson(rate * M) rows. Then every anchor of every shard comes Poisson(rate * its mass) times, so
the rows, shuffled together, are independent draws from the whole. The rate sets only their number.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from episodic.integrations.ray.ids import own_ids
from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index
from episodic.primitives.nest import Path
from episodic.primitives.ragged import Ragged
from episodic.sampling.prioritized import Prioritized
from episodic.sampling.sampler import Sampler

MASS: Path = ("weight",)  # where a prioritized row's mass travels, until its batch is known


class Request(NamedTuple):
    key: str  # names the sampler, on every shard and in checkpoints
    arguments: tuple[Any, Any, bool]  # its views, `by` and `completed_only`
    rate: float
    most_rows: float  # on average; a shard whose mass has grown lowers its rate to keep to it
    seed: int
    updates: tuple[Index, Array] | None  # ids and their priorities, to set before the draw
    largest_priority: float  # of those updates, on any shard


class Draw(NamedTuple):
    first_id: int  # which changes when the shard restarts
    mass: float
    is_flat: bool  # all its priorities are zero, so each anchor is given the mass 1
    rate: float
    leaves: dict[Path, Any]  # empty if there are no rows
    padded_paths: set[Path]
    largest_priority: float  # that its new steps get

    @property
    def num_rows(self) -> int:
        return len(self.leaves["id",]) if self.leaves else 0


def answer(sampler: Sampler, request: Request, first_id: int) -> Draw:
    is_prioritized = isinstance(sampler.by, Prioritized)
    if request.updates is not None:
        _update(sampler, *request.updates, first_id)
    if request.largest_priority:
        sampler.raise_largest_priority(request.largest_priority)
    mass = sampler.total_mass()
    is_flat = not mass and sampler.can_sample()
    if is_flat:
        mass = len(sampler.ids())
    rate = min(request.rate, request.most_rows / mass) if mass else request.rate
    rng, leaves = np.random.default_rng(request.seed), {}
    if count := rng.poisson(rate * mass):
        batch, masses = sampler.sample_with_masses(count, rng)
        leaves = nest.flatten(batch) | ({MASS: masses} if is_prioritized else {})
        for path in _id_paths(sampler, request) & leaves.keys():
            leaves[path] = _with_shard(leaves[path], first_id)
    largest = sampler.largest_priority() if is_prioritized else 0.0
    return Draw(first_id, mass, is_flat, rate, leaves, sampler.padded_paths(), largest)


def _update(sampler: Sampler, ids: Index, priorities: Array, first_id: int) -> None:
    ring = sampler.source.store
    own, is_ours = own_ids(ids, first_id)
    positions, lanes = np.divmod(own, ring.num_lanes)
    is_ours &= positions < ring.heads[lanes]
    sampler.update(own[is_ours], priorities[is_ours])


def _id_paths(sampler: Sampler, request: Request) -> set[Path]:
    if nest.under(sampler.source.store.columns, "step_id"):  # a stored field hides the ids
        return {("id",)}
    return {("id",), *((getattr(view, "prefix", "") + "step_id",) for view in request.arguments[0])}


def _with_shard(ids: Any, first_id: int) -> Any:
    if isinstance(ids, Ragged):
        return ids + first_id
    return np.where(ids < 0, ids, ids + first_id)
