"""Whole episodes, padded to the longest in the batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from episodic.primitives.arrays import Index
from episodic.primitives.checks import checked_names
from episodic.sampling.eligibility import Eligibility
from episodic.sampling.views import base
from episodic.sampling.views.base import FlatBatch, Reader, View
from episodic.sampling.views.windows import read_windows
from episodic.sources.marks import LOST
from episodic.sources.store import Store


@dataclass(frozen=True)
class WholeEpisodes(View):
    """Finished, fully stored episodes: every field as [B, longest, ...], padded with zeros, with
    `mask` [B, longest] and `length` [B]. The anchor is the episode's first step."""

    default_by: ClassVar[str] = "episode"

    fields: Sequence[str] | None = None

    def __post_init__(self) -> None:
        self._settle("fields", checked_names)

    def eligibility(self, store: Store) -> Eligibility:
        reads_next = base.names_next_obs(self.fields or ())
        return Eligibility(reads_next=reads_next, finished_only=True, whole=True)

    def added_keys(self) -> list[str]:
        return ["mask", "length"]

    def reader(self, store: Store) -> Reader:
        picks, reads_next = base.picks(store, self.fields), self.eligibility(store).reads_next

        def read(rows: Index) -> FlatBatch:
            slots, first = store.place(rows)
            lengths = store.stop[slots] - first
            if reads_next:
                lengths -= store.end[slots] == LOST
            batch = read_windows(store, picks, rows, lengths.max(initial=0), 0, "zero", reads_next)
            batch["length"] = lengths
            return batch

        return read
