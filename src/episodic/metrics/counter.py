"""A count that can be saved and restored."""

from __future__ import annotations

from episodic.primitives.checks import whole_number
from episodic.primitives.state import Saveable, State


class Counter(Saveable):
    """A whole number that starts at `count`, and that `add` increases.

    >>> updates = Counter()
    >>> updates.add()
    >>> updates.add(2)
    >>> updates.result()
    3
    """

    def __init__(self, count: int = 0) -> None:
        self.reset(count)

    def add(self, amount: int = 1) -> None:
        self._count += whole_number("amount", amount, least=0)

    def reset(self, count: int = 0) -> None:
        self._count: int = whole_number("count", count, least=0)

    def result(self) -> int:
        return self._count

    def state(self) -> State:
        return {"count": self._count}

    def __setstate__(self, state: State) -> None:
        self.reset(state["count"])
