"""Steps with what came of them: one step on, or n."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from episodic.primitives.arrays import Index
from episodic.primitives.checks import checked_names, real_number
from episodic.sampling.eligibility import Eligibility
from episodic.sampling.settings import checked_steps
from episodic.sampling.views import base
from episodic.sampling.views.base import FlatBatch, Leaf, Reader, View
from episodic.sampling.views.n_step import MapReward, NStep
from episodic.sampling.views.stacks import Stacks
from episodic.storage.columns import TransitionColumns
from episodic.storage.rows import Rows
from episodic.storage.store import Store


@dataclass(frozen=True)
class Transitions(View):
    """Every field as [B, ...], and `next_obs`. With `gamma`, `discount` is added, and a target is
    always `reward + discount * V(next_obs)`.

    With `n_step`, `reward` is the discounted sum over up to that many steps, stopping at the
    episode's end or its first `terminated`; the flags and `next_obs` are those of the last.
    `stack=k` makes `obs` and `next_obs` [B, k, ...], oldest first. With `fields`, the batch holds
    just those named, so name `next_obs` and the flags if they are wanted.
    """

    default_by: ClassVar[str] = "uniform"

    n_step: int = 1
    gamma: float | None = None
    stack: int | None = None
    fields: Sequence[str] | None = None

    def __post_init__(self) -> None:
        self._check("n_step", checked_steps)
        self._check_if_given("gamma", real_number, most=1)
        self._check_if_given("stack", checked_steps)
        self._check_if_given("fields", checked_names)
        if self.n_step > 1 and self.gamma is None:
            raise ValueError(f"n_step={self.n_step} sums discounted rewards, so it needs gamma")

    def eligibility(self, store: Store) -> Eligibility:
        # Only a source that has observations can lack a next one.
        reads_next = bool(store.finals) if self.fields is None else base.names_next_obs(self.fields)
        return Eligibility(behind=(self.stack or 1) - 1, padded=True, reads_next=reads_next)

    def leaves(self, store: Store) -> list[Leaf]:
        return [
            leaf._replace(length=self.stack or 1) if leaf.column.path in store.obs_paths else leaf
            for leaf in base.chosen_leaves(store, self.fields, next_obs=True)
            if self.gamma is None or leaf.column.path != ("discount",)  # ours includes that one
        ]

    def added_keys(self) -> list[str]:
        return [] if self.gamma is None else ["discount"]

    def reader(self, store: Store, leaves: list[Leaf]) -> Reader:
        return _TransitionReader(store, self, leaves).read


class _TransitionReader:
    def __init__(self, store: Store, view: Transitions, leaves: list[Leaf]) -> None:
        self.store, self.sums_rewards = store, view.n_step > 1
        rewards = [leaf for leaf in leaves if (leaf.column.path or ())[:1] == ("reward",)]
        self.reward_keys = [leaf.key for leaf in rewards]
        self.returns = None
        if view.gamma is not None:
            reads_next = view.eligibility(store).reads_next
            self.returns = NStep(store, view.n_step, view.gamma, rewards, reads_next)

        stacked = [leaf for leaf in leaves if view.stack and leaf.column.path in store.obs_paths]
        self.stacks = Stacks(store, stacked, view.stack) if view.stack else None

        elsewhere = stacked + (rewards if self.sums_rewards else [])
        self.columns = TransitionColumns(
            store, {leaf.key: leaf.column for leaf in leaves if leaf not in elsewhere}
        )
        self.template: FlatBatch = dict.fromkeys(leaf.key for leaf in leaves)  # fixes the order

    def read(self, anchors: Index, map_reward: MapReward = None) -> FlatBatch:
        batch, returns = self.template.copy(), self.returns
        if returns is not None and self.sums_rewards:
            last = returns.add_to(batch, anchors, map_reward)
            self.columns.take(anchors, last, batch)
        else:
            last = Rows(self.store, anchors)
            self.columns.take(anchors, last, batch)
            if returns is not None:
                batch["discount"] = returns.one_step_discount(last)
            if map_reward is not None:
                batch.update({key: map_reward(batch[key]) for key in self.reward_keys})
        if self.stacks is not None:  # last, as copying frames empties the cache
            self.stacks.add_to(batch, anchors, last.index)
        return batch
