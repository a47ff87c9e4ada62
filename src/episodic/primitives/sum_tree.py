"""Drawing indices in proportion to weights that keep changing."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, constant, largest, smallest

WEIGHT = np.dtype(np.float32)  # so that a family of 16 is one cache line
LIGHTEST, HEAVIEST = 1e-30, 1e30  # between them, no sum overflows or loses digits

_FAN = 16
_TOP = 4096  # a level this small has no parents
_MOST_TRIES = 8  # for each draw from the top level, above which searching it is faster
_BYTE, _DOUBLE = np.dtype(np.uint8), np.dtype(np.float64)


class SumTree:
    """Each node holds the sum of its 16 children, always added up afresh, so nothing drifts.

    Write to `leaves`, and tell `touch` which; the sums follow before the next draw. A draw
    depends only on the leaves and the generator.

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
        levels = [_aligned_zeros(top * _FAN**below) for below in range(depth, -1, -1)]
        self.leaves, self._top = levels[0], levels[-1]
        self._upward = [(low.reshape(-1, _FAN), high) for low, high in pairwise(levels)]
        self._downward = [families for families, _ in reversed(self._upward)]
        self._prefix, self._ones = np.tri(_FAN, dtype=WEIGHT), np.ones(_FAN)
        self._fan, self._num_top = constant(_FAN), constant(top, _DOUBLE)
        self._top_ones = _aligned_zeros(top)
        self._top_ones += 1
        self._touched: list[Index] = []
        self._backlog = 0
        self._total = 0.0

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
        return self._total

    def _add_up(self) -> None:
        # Summing in float64 makes the float32 result independent of the order of the additions.
        touched = self._touched
        nodes = (
            None if not touched else touched[0] if len(touched) == 1 else np.concatenate(touched)
        )
        for families, parents in self._upward:
            if nodes is None or len(nodes) >= len(parents):
                for at in range(0, len(parents), _TOP):
                    parents[at : at + _TOP] = (
                        families[at : at + _TOP].astype(_DOUBLE).dot(self._ones)
                    )
            else:
                nodes = nodes // self._fan
                parents[nodes] = (
                    families.take(nodes, 0).astype(_DOUBLE).dot(self._ones).astype(WEIGHT)
                )
        self._total = float(self._top.dot(self._top_ones))
        self._touched, self._backlog = [], 0

    def draw(self, rng: np.random.Generator, size: int) -> tuple[Index, Array]:
        """Leaves in proportion to their weights, and those weights. `total()` must be above zero.

        Each level gets random numbers of its own: what is left of one number after subtracting a
        huge sibling has no digits to choose among tiny children.
        """
        nodes = self._draw_top(rng, size)
        shares = rng.random((len(self._downward), size), WEIGHT)
        for families, share in zip(self._downward, shares):
            sums: Array = self._prefix.dot(families.take(nodes, 0).T)  # prefix sums, as a product
            nodes = nodes * self._fan
            nodes += _first_above(sums, share * sums[-1])
        weights = self.leaves[nodes]
        if smallest(weights) == 0:  # a matrix product need not round equal prefixes alike
            return self.draw(rng, size)
        return nodes, weights

    def _draw_top(self, rng: np.random.Generator, size: int) -> Index:
        """Sums of many leaves are nearly equal unless one is huge, so rejection beats a search."""
        top, total = self._top, self.total()
        ceiling = largest(top)
        tries = ceiling * len(top) / total
        if tries > _MOST_TRIES:
            cumulative = top.cumsum(dtype=_DOUBLE)
            found: Index = cumulative.searchsorted(rng.random(size) * cumulative[-1], "right")
            return found
        spots = rng.random(int((size + 3 * size**0.5 + 2) * tries))
        spots *= self._num_top
        nodes = spots.astype(INT)
        spots -= nodes  # the fraction is a second random number
        spots *= ceiling
        nodes = nodes[(spots < top[nodes]).nonzero()[0][:size]]
        return (
            nodes
            if len(nodes) == size
            else np.append(nodes, self._draw_top(rng, size - len(nodes)))
        )


def _first_above(sums: Array, thresholds: Array) -> Index:
    """In each rising column. Counting has more overhead than searching, but no branches."""
    if len(thresholds) <= 64:
        found: Index = (sums > thresholds).argmax(0)
    else:
        found = np.add.reduce((sums[:-1] <= thresholds).view(_BYTE), 0, _BYTE).astype(INT)
    return found


def _aligned_zeros(size: int) -> Array:
    spare = np.zeros(size + _FAN, WEIGHT)
    skip = -spare.ctypes.data % 64 // WEIGHT.itemsize
    return spare[skip : skip + size]
