"""Steps at given distances from anchors, which may lie outside their episodes."""

from __future__ import annotations

import numpy as np

from episodic.primitives.arrays import Array, Index
from episodic.storage import marks, reading
from episodic.storage.columns import Column, ObsColumn
from episodic.storage.rows import Rows
from episodic.storage.store import Store


def usable_stops(store: Store, slots: Index, reads_next: bool) -> Index:
    """The position after each episode's last step, or after the last that has a `next_obs`."""
    stop: Index = store.stop[slots]
    return stop - ~marks.has_next_obs(store.end[slots]) if reads_next else stop


class Surroundings:
    """The episodes of some anchors [B]. A step outside its episode is padding."""

    def __init__(self, store: Store, anchors: Index, reads_next: bool, pad: str | None) -> None:
        self.store, self.pad = store, pad
        self.slots, positions = store.slots_and_positions(anchors)
        self.positions, self.start = positions[:, None], store.start[self.slots][:, None]
        self.last = usable_stops(store, self.slots, reads_next)[:, None] - 1

    def rows(self, steps: Index) -> tuple[Rows, Array]:
        """The nearest rows [B, k] to `steps` [k] from each anchor, and which are padding."""
        inside, padding = self._nearest(steps, self.last)
        return Rows(self.store, self.store.rows_at(self.slots[:, None], inside)), padding

    def read(self, column: Column, rows: Rows, padding: Array) -> Array:
        values = column.take(rows)
        column.pad(values, padding, self.pad)
        return values

    def read_up_to_final_obs(self, column: ObsColumn, steps: Index) -> Array:
        """Observations, of which an episode has one more than it has steps."""
        inside, padding = self._nearest(steps, self.last + 1)
        values = reading.observations(self.store, column.path, self.slots, inside)
        column.pad(values, padding, self.pad)
        return values

    def _nearest(self, steps: Index, last: Index) -> tuple[Index, Array]:
        wanted = self.positions + steps
        inside = np.minimum(np.maximum(wanted, self.start), last)
        return inside, inside != wanted
