"""Whole episodes, padded to the longest in the batch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from episodic.primitives.arrays import Index
from episodic.primitives.checks import checked_names
from episodic.sampling.eligibility import Eligibility
from episodic.sampling.views import base
from episodic.sampling.views.base import FlatBatch, Pick, Reader, View
from episodic.storage import reading
from episodic.storage.marks import FLAGS, LOST
from episodic.storage.store import Store


@dataclass(frozen=True)
class WholeEpisodes(View):
    """Finished, fully stored episodes: every field as [B, longest, ...], padded with zeros, with
    `mask` [B, longest] and `length` [B]. The anchor is the episode's first step."""

    default_by: ClassVar[str] = "episode"

    fields: Sequence[str] | None = None

    def __post_init__(self) -> None:
        self._check_if_given("fields", checked_names)

    def eligibility(self, store: Store) -> Eligibility:
        reads_next = base.names_next_obs(self.fields or ())
        return Eligibility(reads_next=reads_next, finished_only=True, whole=True)

    def added_keys(self) -> list[str]:
        return ["mask", "length"]

    def reader(self, store: Store) -> Reader:
        return functools.partial(
            _read, store, base.picks(store, self.fields), self.eligibility(store).reads_next
        )


def _read(store: Store, picks: list[Pick], reads_next: bool, rows: Index) -> FlatBatch:
    slots, first = store.place(rows)
    lengths = store.stop[slots] - first
    if reads_next:
        lengths -= store.end[slots] == LOST
    timesteps = np.arange(lengths.max(initial=0))
    mask = timesteps < lengths[:, None]
    targets = np.arange(len(rows)) * len(timesteps)
    runs = store.runs(slots, first, lengths, targets)
    step_marks = runs.gather(store.marks, mask.size).reshape(mask.shape)

    batch: FlatBatch = {"mask": mask, "length": lengths}
    for key, kind, path, _ in picks:
        if kind == "flag":
            batch[key] = FLAGS[path](step_marks)
        elif kind == "timestep":
            batch[key] = timesteps * mask
        elif kind == "step_id":
            batch[key] = np.where(
                mask, store.ids_of(rows)[:, None] + timesteps * store.num_lanes, -1
            )
        else:
            column = store.columns[path]
            if kind == "column":
                values = runs.gather(column, mask.size)
            else:
                following = store.runs(slots, first + 1, lengths - 1, targets)
                final = reading.observations(store, path, slots, (first + lengths)[:, None])
                values = following.gather(column, mask.size)
                values[targets + lengths - 1] = final[:, 0]
            batch[key] = values.reshape(mask.shape + column.shape[1:])
    return batch
