"""Goals for hindsight relabelling (Andrychowicz et al., 2017) and goal-conditioned learning."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import INT, Index
from episodic.primitives.checks import real_number
from episodic.sampling.eligibility import Eligibility
from episodic.sampling.selection import Selection
from episodic.sampling.settings import Settings, checked_text
from episodic.sampling.views.base import FlatBatch, Leaf, key_of
from episodic.storage import reading
from episodic.storage.columns import ObsColumn
from episodic.storage.store import Store

_KINDS = ("anchor", "future", "final", "random")
_RANDOM = _KINDS.index("random")


@dataclass(frozen=True)
class Goals(Settings):
    """Adds `name`, an observation (or its part `key`), and `name + "_offset"`, in steps.

    In the given proportions, it is the observation at the anchor, at a later step up to the last
    known one (uniform, or with `gamma` geometric and clipped), at the episode's end, or at any
    step of a finished episode (offset -1). It is listed after a view, and relabels nothing.
    """

    name: str = "goal"
    key: str | None = None
    anchor: float = 0
    future: float = 1
    final: float = 0
    random: float = 0
    gamma: float | None = None

    def __post_init__(self) -> None:
        for kind in _KINDS:
            self._check(kind, real_number)
        self._check_if_given("gamma", real_number, most=1)
        self._check("name", checked_text)
        if self.gamma == 1:
            raise ValueError("gamma must be below 1; gamma=None draws later steps uniformly")
        if not any(getattr(self, kind) for kind in _KINDS):
            raise ValueError(f"one of {_KINDS} must be above 0")

    def added_keys(self) -> list[str]:
        return [self.name, f"{self.name}_offset"]


class GoalReader:
    """Draws and reads goals. No random goal comes from an episode that `selection` leaves out."""

    def __init__(self, store: Store, goals: Goals, stack: int | None, selection: Selection) -> None:
        self.store, self.goals, self.stack = store, goals, stack
        name = "obs" if goals.key is None else f"obs/{goals.key}"
        self.paths = nest.matching(store.columns, name)
        depth = len(nest.prefix_named(self.paths[0], name) or ())
        self.leaves = [
            Leaf(key_of((goals.name, *path[depth:])), ObsColumn(store, path), stack or 1)
            for path in self.paths
        ]
        shares = np.array([getattr(goals, kind) for kind in _KINDS], np.float64)
        shares = (shares / shares.max()).cumsum()
        self.thresholds = shares[:-1] / shares[-1]
        rule = Eligibility(behind=(stack or 1) - 1, padded=True, finished_only=True)
        self.anywhere = selection.uniform_over(rule)

    def __call__(self, rows: Index, rng: np.random.Generator) -> FlatBatch:
        store, goals = self.store, self.goals
        slots, positions = store.slots_and_positions(rows)
        remaining = store.stop[slots] - ~store.known[slots] - positions
        if goals.gamma is None:
            offsets = (rng.random(len(rows)) * remaining).astype(INT) + 1
        else:
            offsets = rng.geometric(1 - goals.gamma, len(rows)).astype(INT, copy=False)
        np.minimum(offsets, remaining, out=offsets)
        elsewhere = np.zeros(0, INT)
        if goals.anchor or goals.final or goals.random:
            kinds = self.thresholds.searchsorted(rng.random(len(rows)), "right")
            offsets = np.choose(kinds, [0, offsets, remaining, -1])
            elsewhere = (kinds == _RANDOM).nonzero()[0]
        positions = positions + offsets
        if len(elsewhere):
            slots[elsewhere], positions[elsewhere] = store.slots_and_positions(
                self.anywhere.draw(rng, len(elsewhere))
            )

        places = positions[:, None]
        if self.stack is not None:
            frames = np.arange(1 - self.stack, 1, dtype=INT)
            places = np.maximum(places + frames, store.start[slots][:, None])
        batch: FlatBatch = {f"{goals.name}_offset": offsets}
        for leaf, path in zip(self.leaves, self.paths):
            values = reading.observations(store, path, slots, places)
            batch[leaf.key] = values[:, 0] if self.stack is None else values
        return batch
