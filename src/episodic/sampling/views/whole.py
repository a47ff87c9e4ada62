"""Whole episodes: padded to the longest in the batch, or ragged."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from episodic.primitives.arrays import Index, offsets_of, read_only
from episodic.primitives.checks import checked_names
from episodic.primitives.ragged import Ragged
from episodic.sampling.batch_size import bytes_per_anchor, require_memory_for_batch
from episodic.sampling.eligibility import Eligibility
from episodic.sampling.settings import checked_flag
from episodic.sampling.views import base
from episodic.sampling.views.base import FlatBatch, Leaf, Reader, View
from episodic.sampling.views.padding import usable_stops
from episodic.storage.rows import EpisodeRuns
from episodic.storage.store import Store


@dataclass(frozen=True)
class WholeEpisodes(View):
    """Finished, fully stored episodes: every field as [B, longest, ...], padded with zeros, with
    `mask` [B, longest] and `length` [B]. The anchor is the episode's first step.

    With `ragged`, every field is a `Ragged` of B rows instead, with no padding and no `mask`.
    """

    default_by: ClassVar[str] = "episode"

    fields: Sequence[str] | None = None
    ragged: bool = False

    def __post_init__(self) -> None:
        self._check_if_given("fields", checked_names)
        self._check("ragged", checked_flag)

    def eligibility(self, store: Store) -> Eligibility:
        reads_next = base.names_next_obs(self.fields or ())
        return Eligibility(reads_next=reads_next, finished_only=True, whole=True)

    def leaves(self, store: Store) -> list[Leaf]:
        return base.chosen_leaves(store, self.fields)

    def added_keys(self) -> list[str]:
        return ["length"] if self.ragged else ["mask", "length"]

    def reader(self, store: Store, leaves: list[Leaf]) -> Reader:
        return functools.partial(self._read, store, leaves, bytes_per_anchor(store, leaves))

    def _read(self, store: Store, leaves: list[Leaf], step_bytes: int, anchors: Index) -> FlatBatch:
        slots, first = store.slots_and_positions(anchors)
        lengths = usable_stops(store, slots, base.names_next_obs(self.fields or ())) - first
        longest = int(lengths.max(initial=0))
        steps = int(lengths.sum()) if self.ragged else len(anchors) * longest
        require_memory_for_batch(len(anchors), steps * step_bytes)
        runs = EpisodeRuns(store, anchors, lengths, self.ragged)
        batch: FlatBatch = {key: column.take_runs(runs) for key, column, _ in leaves}
        if self.ragged:
            offsets = read_only(offsets_of(lengths))
            batch = {key: Ragged.unchecked(values, offsets) for key, values in batch.items()}
        else:
            batch["mask"] = np.arange(longest) < lengths[:, None]
        batch["length"] = lengths
        return batch
