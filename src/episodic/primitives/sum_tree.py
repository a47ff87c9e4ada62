"""Drawing indices in proportion to weights that keep changing."""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np

from episodic.primitives.arrays import DOUBLE, INT, Array, Index, constant, largest, smallest

WEIGHT = np.dtype(np.float32)  # so that a family of 16 is one cache line
LIGHTEST, HEAVIEST = 1e-30, 1e30  # between them, no sum overflows or loses digits

_FAN = 16  # the children of one node, which are called a family
_TOP = 4096  # a level this small has no parents
_MOST_TRIES = 8  # for each draw by rejection, above which a search is faster
# 64 fixed places, whose 4 leaves each estimate the mean weight. Golden-ratio spacing keeps them
# from sharing an offset in each lane.
_PROBES = np.arange(64) * 0.6180339887 % 1
_NONE = np.zeros(0, INT)
_BYTE = np.dtype(np.uint8)
_FAN_BITS = constant(_FAN.bit_length() - 1)
_ONES = np.ones(_FAN)
_LOWER = np.tri(_FAN, dtype=WEIGHT)  # a product with a triangle of ones gives prefix sums
_UPPER = _LOWER.T.copy()


class SumTree:
    """Each node holds the sum of its 16 children, always added up afresh, so nothing drifts.

    The sums follow the leaves when they are next needed, so an interrupt leaves nothing wrong. A
    draw depends only on the leaves and its arguments.

    >>> tree = SumTree(1000)
    >>> tree.set(np.array([7]), np.array([2.0]))
    >>> tree.total(), tree.draw(np.random.default_rng(0), 3, ceiling=2.0)[0]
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
        self._probes = ((_PROBES * size).astype(INT)[:, None] + np.arange(4)).ravel() % max(size, 1)
        factor = size / len(self.leaves) / len(self._probes)
        self._probe_factors = np.full(len(self._probes), factor, WEIGHT)
        self._top_ones = _aligned_zeros(top)
        self._top_ones += 1
        self._changed: list[Index] = []  # the leaves that were set since the sums were right
        self._backlog = 0  # about how many those are
        self._most_backlog = len(self.leaves) // _FAN  # from which all sums are added up instead
        self._total = 0.0

    def set(self, indices: Index, weights: Array) -> None:
        """Change leaves. The tree keeps `indices`, so they must not be changed afterwards."""
        self._backlog += len(indices) + 16  # an array costs about as much as 16 indices
        if self._backlog < self._most_backlog:
            self._changed.append(indices)
        self.leaves[indices] = weights

    def clear(self) -> None:
        self._backlog += len(self.leaves)
        self.leaves[:] = 0

    def total(self) -> float:
        if self._backlog:
            self._add_up()
        return self._total

    def _add_up(self) -> None:
        changed, nodes = self._changed, None
        if changed and self._backlog < self._most_backlog:
            nodes = np.concatenate(changed) if len(changed) > 1 else changed[0]
        for families, parents in self._upward:
            if nodes is None or len(nodes) >= len(parents):
                for at in range(0, len(parents), _TOP):
                    parents[at : at + _TOP] = _sums_of(families[at : at + _TOP])
            else:
                nodes = nodes >> _FAN_BITS
                parents[nodes] = _sums_of(families.take(nodes, 0))
        self._total = float(self._top.dot(self._top_ones))
        self._backlog = 0
        self._changed = []

    def draw(self, rng: np.random.Generator, size: int, ceiling: float) -> tuple[Index, Array]:
        """Leaves in proportion to their weights, and those weights; none if all are zero.

        No leaf may be above `ceiling`. While the leaves are near it, they are drawn by rejection,
        and the sums are not needed. The probes only guess at that; either way is exact.
        """
        nodes = _NONE
        mean = float(self.leaves[self._probes].dot(self._probe_factors))
        if ceiling < _MOST_TRIES * mean:
            nodes = _by_rejection(rng, self.leaves, ceiling, ceiling / mean, size)
        if len(nodes) < size:
            if not self.total():
                return _NONE, self.leaves[:0]
            tops = self._draw_top(rng, size - len(nodes))
            nodes = _joined(nodes, _descend(rng, tops, self._downward))
        weights = self.leaves[nodes]
        if size and not smallest(weights):  # a matrix product need not round equal prefixes alike
            return self.draw(rng, size, ceiling)
        return nodes, weights

    def _draw_top(self, rng: np.random.Generator, size: int) -> Index:
        """Sums of many leaves are nearly equal unless one is huge, so rejection mostly serves."""
        ceiling, nodes = largest(self._top), _NONE
        tries = ceiling * len(self._top) / self._total
        if tries < _MOST_TRIES:
            nodes = _by_rejection(rng, self._top, ceiling, tries, size)
            if len(nodes) == size:
                return nodes
        # Integers add up six times as fast. A power of two scales the total to just below 2**62.
        scale = math.ldexp(1, 62 - math.frexp(self._total)[1])
        scaled = self._top * constant(scale, WEIGHT if scale < HEAVIEST else DOUBLE)
        cumulative = np.add.accumulate(scaled.astype(INT))
        spots = rng.random(size - len(nodes))
        spots *= constant(cumulative.item(-1), DOUBLE)
        return _joined(nodes, cumulative.searchsorted(spots.astype(INT), "right"))


def _descend(rng: np.random.Generator, nodes: Index, levels: list[Array]) -> Index:
    """Each level gets random numbers of its own: what is left of one number after subtracting a
    huge sibling has no digits to choose among tiny children."""
    fractions = rng.random((len(levels), len(nodes)), WEIGHT)
    for depth, families in enumerate(levels):
        nodes = (nodes << _FAN_BITS) + _child_at(families.take(nodes, 0), fractions[depth])
    return nodes


def _child_at(families: Array, fractions: Array) -> Index:
    """In each family [B, 16], the first child whose prefix sum is above that fraction of the whole.
    Counting has more overhead than searching, but no branches."""
    if len(fractions) <= 128:
        sums = families.dot(_UPPER)
        found: Index = (sums > (fractions * sums[:, -1]).repeat(_FAN).reshape(sums.shape)).argmax(1)
    else:
        sums = _LOWER.dot(families.T)
        found = np.add.reduce((sums[:-1] <= fractions * sums[-1]).view(_BYTE), 0, _BYTE).astype(INT)
    return found


def _sums_of(families: Array) -> Array:
    """Adding in float64 makes the float32 result independent of the order of the additions."""
    sums: Array = families.astype(DOUBLE).dot(_ONES)
    return sums.astype(WEIGHT)


def _joined(first: Index, second: Index) -> Index:
    return np.concatenate([first, second]) if len(first) else second


def _by_rejection(
    rng: np.random.Generator, weights: Array, ceiling: float, tries: float, size: int
) -> Index:
    """`size` indices, if about one in `tries` is kept; perhaps fewer, if that was far out."""
    nodes = _NONE
    for _ in range(3):
        wanted = size - len(nodes)
        spots = rng.random(int((wanted + 2 * wanted**0.5 + 2) * tries))
        spots *= constant(len(weights), DOUBLE)
        whole = np.floor(spots)
        spots -= whole  # the fraction is a second random number
        spots *= constant(ceiling, DOUBLE)
        proposed = whole.astype(INT)
        kept = proposed[(spots.astype(WEIGHT) < weights[proposed]).nonzero()[0][:wanted]]
        nodes = _joined(nodes, kept)
        if len(nodes) == size:
            break
    return nodes


def _aligned_zeros(size: int) -> Array:
    spare = np.zeros(size + _FAN, WEIGHT)
    skip = -spare.ctypes.data % 64 // WEIGHT.itemsize
    return spare[skip : skip + size]
