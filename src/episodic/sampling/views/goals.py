"""Goals for hindsight relabelling (Andrychowicz et al., 2017) and goal-conditioned learning."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import INT, Index
from episodic.primitives.checks import real_number
from episodic.sampling.eligibility import Eligibility
from episodic.sampling.selection import Uniform
from episodic.sampling.settings import Settings
from episodic.sampling.views.base import FlatBatch, key_of
from episodic.storage import reading
from episodic.storage.store import Store

_KINDS = ("anchor", "future", "final", "random")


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
            self._check_if_given(kind, real_number)
        self._check_if_given("gamma", real_number, most=1)
        if not isinstance(self.name, str):
            raise ValueError(f"name must be a string, not {self.name!r}")
        if self.gamma == 1:
            raise ValueError("gamma must be below 1; gamma=None draws later steps uniformly")
        if not any(getattr(self, kind) for kind in _KINDS):
            raise ValueError(f"one of {_KINDS} must be above 0")

    def added_keys(self) -> list[str]:
        return [self.name, f"{self.name}_offset"]


class GoalReader:
    def __init__(self, store: Store, goals: Goals, stack: int | None) -> None:
        self.store, self.goals, self.stack = store, goals, stack
        name = "obs" if goals.key is None else f"obs/{goals.key}"
        paths = nest.matching(store.columns, name)
        depth = len(nest.prefix_named(paths[0], name) or ())
        self.leaves = [(key_of((goals.name, *path[depth:])), path) for path in paths]
        shares = np.cumsum([getattr(goals, kind) for kind in _KINDS])
        self.thresholds = shares[:-1] / shares[-1]
        self.frames = np.arange(1 - (stack or 1), 1)
        rule = Eligibility(behind=len(self.frames) - 1, padded=True, finished_only=True)
        self.anywhere = Uniform(store, rule)

    def __call__(self, rows: Index, rng: np.random.Generator) -> FlatBatch:
        store, goals = self.store, self.goals
        slots, positions = store.place(rows)
        remaining = store.stop[slots] - ~store.known[slots] - positions
        if goals.gamma is None:
            offsets = (rng.random(len(rows)) * remaining).astype(INT) + 1
        else:
            offsets = rng.geometric(1 - goals.gamma, len(rows)).astype(INT, copy=False)
        np.minimum(offsets, remaining, out=offsets)
        elsewhere = np.zeros(0, INT)
        if goals.anchor or goals.final or goals.random:
            kinds = self.thresholds.searchsorted(rng.random(len(rows)), "right")
            offsets = np.where(kinds == 1, offsets, remaining * (kinds == 2) - (kinds == 3))
            elsewhere = (kinds == 3).nonzero()[0]
        positions = positions + offsets
        if len(elsewhere):
            slots[elsewhere], positions[elsewhere] = store.place(
                self.anywhere.draw(rng, len(elsewhere))
            )

        places = positions[:, None]
        if self.stack is not None:
            places = np.maximum(places + self.frames, store.start[slots][:, None])
        batch: FlatBatch = {f"{goals.name}_offset": offsets}
        for key, path in self.leaves:
            frames = reading.observations(store, path, slots, places)
            batch[key] = frames[:, 0] if self.stack is None else frames
        return batch
