"""The priority that new steps get: the largest that was given during one turn of the buffer.

A turn is as many steps as the buffer holds.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any


class RecentLargest:
    """A sliding maximum that is never below 1. Time counts the steps added to the source.

    `candidates` holds the (time, priority) pairs that may yet be the largest: later ones are
    smaller. Each change is one statement, so an interrupt never finds it half made.

    >>> recent = RecentLargest(turn=10)
    >>> recent.note(0, 9.0), recent.note(5, 3.0)
    (None, None)
    >>> recent.at(9), recent.at(10), recent.at(15)
    (9.0, 3.0, 1.0)
    """

    def __init__(self, turn: int, candidates: Iterable[Sequence[Any]] = ()) -> None:
        self.turn = turn
        self.candidates = [(int(time), float(priority)) for time, priority in candidates]

    def note(self, now: int, priority: float) -> None:
        """Noting the same priority again changes nothing."""
        candidates, kept = self.candidates, len(self.candidates)
        while kept and candidates[kept - 1][1] <= priority:
            kept -= 1
        outlasted = kept and candidates[kept - 1][0] >= now
        if priority > 1 and not outlasted:
            candidates[kept:] = [(now, priority)]

    def at(self, now: int) -> float:
        candidates = self.candidates
        while candidates and candidates[0][0] + self.turn <= now:
            del candidates[0]
        return candidates[0][1] if candidates else 1.0
