"""Drawing indices in proportion to weights that keep changing."""

from __future__ import annotations

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, constant

_FAN = 16
_TOP = 512  # a level this small is searched directly
_BYTE = np.dtype(np.uint8)


class SumTree:
    """Each node holds the sum of its 16 children, always added up afresh, so nothing drifts.

    Write to `leaves`, and tell `touch` which; the sums follow before the next draw.

    >>> tree = SumTree(1000)
    >>> tree.leaves[7] = 2.0
    >>> tree.touch(np.array([7]))
    >>> tree.total(), tree.draw(np.random.default_rng(0), 3)[0]
    (2.0, array([7, 7, 7]))
    """

    def __init__(self, size: int) -> None:
        depth = 0
        while size > _TOP * _FAN**depth:
            depth += 1
        top = max(1, -(-size // _FAN**depth))
        self.levels = [np.zeros(top * _FAN**below) for below in range(depth, -1, -1)]
        self.leaves = self.levels[0]
        self._families = [level.reshape(-1, _FAN) for level in self.levels[:-1]]
        self._prefix, self._ones = np.tri(_FAN), np.ones(_FAN)
        self._fan = constant(_FAN)
        self._touched: list[Index] = []
        self._backlog = 0
        self._cumulative = np.zeros(top)

    def touch(self, indices: Index | None = None) -> None:
        """These leaves have changed, or by default any."""
        self._backlog += len(self.leaves) if indices is None else len(indices) + 16
        if indices is None or self._backlog * _FAN >= len(self.leaves):
            self._touched.clear()
        else:
            self._touched.append(indices)

    def total(self) -> float:
        if self._backlog:
            self._add_up()
        total: float = self._cumulative.item(-1)
        return total

    def _add_up(self) -> None:
        touched = self._touched
        nodes = None if not touched else touched[0] if len(touched) == 1 else np.concatenate(touched)
        for families, parents in zip(self._families, self.levels[1:]):
            if nodes is None or len(nodes) >= len(parents):
                families.dot(self._ones, out=parents)
            else:
                nodes = nodes // self._fan
                parents[nodes] = families.take(nodes, 0).dot(self._ones)
        self._cumulative = self.levels[-1].cumsum()
        self._touched, self._backlog = [], 0

    def draw(self, rng: np.random.Generator, size: int) -> tuple[Index, Array]:
        """Leaves in proportion to their weights, and those weights. The total must be above zero.

        Each level gets random numbers of its own: what is left of one number after subtracting a
        huge sibling has no digits to choose among tiny children.
        """
        total = self.total()
        uniform = rng.random((len(self.levels), size))
        nodes: Index = self._cumulative.searchsorted(uniform[0] * total, "right")
        for families, shares in zip(reversed(self._families), uniform[1:]):
            sums: Array = self._prefix.dot(families.take(nodes, 0).T)  # prefix sums, as a product
            nodes *= self._fan
            nodes += np.add.reduce((sums[:-1] <= shares * sums[-1]).view(_BYTE), 0, _BYTE).astype(INT)
        return nodes, self.leaves[nodes]
