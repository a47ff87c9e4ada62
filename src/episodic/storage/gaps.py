"""Where steps are missing in the middle of a lane: before episodes that came without their first
steps. Nothing that is read may reach across a gap."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from episodic.primitives.arrays import Index, has_true
from episodic.storage.episode_index import EpisodeIndex


class Gaps:
    """At least one gap, each just before a place in its lane's stream.

    >>> gaps = Gaps(lanes=np.array([0, 1]), places=np.array([5, 2]))
    >>> first, stop = np.array([0, 0]), np.array([9, 9])
    >>> gaps.narrowed(np.array([0, 1]), np.array([3, 3]), first, stop)
    (array([0, 2]), array([5, 9]))
    """

    def __init__(self, lanes: Index, places: Index) -> None:
        self._span = int(places.max()) + 1
        keys = lanes * self._span + places
        order = keys.argsort()
        self._keys = keys[order]
        # One more entry, in no lane, stands for the gap before the first and after the last.
        self._lanes, self._places = np.append(lanes[order], -1), np.append(places[order], 0)

    def narrowed(
        self, lanes: Index, places: Index, first: Index, stop: Index
    ) -> tuple[Index, Index]:
        """The part of each stream `[first, stop)` that `places` reaches without crossing a gap."""
        keys = lanes * self._span + np.minimum(places, self._span - 1)
        after = self._keys.searchsorted(keys, "right")
        low = np.where(self._lanes[after - 1] == lanes, self._places[after - 1], first)
        high = np.where(self._lanes[after] == lanes, self._places[after], stop)
        return np.maximum(first, low), np.minimum(stop, high)


class GapFinder:
    """Keeps a ring's gaps, by looking at the episodes that have begun since it was last asked."""

    def __init__(self) -> None:
        self._gaps: Gaps | None = None  # some may have been evicted
        self._seen: tuple[Index | None, int] = (None, 0)  # the order of slots, and those taken

    def find(self, episodes: EpisodeIndex, tails: Callable[[], Index]) -> Gaps | None:
        order, seen = self._seen
        taken = episodes.latest.num_taken
        if order is episodes.order and seen == taken:
            return self._gaps
        new = episodes.order[seen:taken]
        if order is not episodes.order or has_true(
            episodes.first_added[new] != episodes.start[new]
        ):
            slots = np.flatnonzero(episodes.first_added != episodes.start)
            first_added = episodes.first_added[slots]
            slots = slots[
                (tails()[episodes.lane[slots]] < first_added) & (first_added < episodes.stop[slots])
            ]
            places = episodes.first_added[slots] + episodes.finals_before[slots]
            self._gaps = Gaps(episodes.lane[slots], places) if len(slots) else None
        self._seen = episodes.order, taken
        return self._gaps
