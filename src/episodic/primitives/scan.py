"""The backward recurrence behind discounted returns, without a loop over steps."""

from __future__ import annotations

from typing import Any

import numpy as np

from episodic.primitives.arrays import DOUBLE, Array, along_rows

_BLOCK = 8


def discounted_scan(values: Array, linked: Array, factor: float | Array) -> Array:
    """`y[i] = values[i] + factor * y[i + 1]` where `linked[i]`, else `values[i]`, in float64.

    The steps are cut into blocks, which are all solved side by side; what each block hands to the
    one before it is the same recurrence, an eighth as long. Nothing is divided by a power of
    `factor` or subtracted from a running total, so long rows stay accurate, and a NaN stays in
    its own row. The last step must not be linked. `factor` may have one value for each step.

    >>> discounted_scan(np.ones(3), np.array([True, False, False]), 0.5)
    array([1.5, 1. , 1. ])
    """
    dtype = np.result_type(values, np.float64)
    if len(values) <= 1:
        return values.astype(dtype)
    sums = _side_by_side(values, dtype)
    reaches_end = _side_by_side(linked, linked.dtype)
    where = along_rows(reaches_end, sums.ndim)
    # Each becomes the product of the factors from its step to the end of its block.
    products: Any = [factor] * _BLOCK
    if isinstance(factor, np.ndarray):
        products = _side_by_side(along_rows(factor, values.ndim), DOUBLE)
    for step in range(_BLOCK - 2, -1, -1):
        np.add(sums[step], products[step] * sums[step + 1], out=sums[step], where=where[step])
        reaches_end[step] &= reaches_end[step + 1]
        products[step] *= products[step + 1]
    sums[0] = discounted_scan(sums[0], reaches_end[0], products[0])
    for step in range(1, _BLOCK):
        product = products[step][:-1] if isinstance(factor, np.ndarray) else products[step]
        np.add(sums[step, :-1], product * sums[0, 1:], out=sums[step, :-1], where=where[step, :-1])
    return sums.swapaxes(0, 1).reshape(sums.shape[1] * _BLOCK, *values.shape[1:])[: len(values)]


def _side_by_side(values: Array, dtype: np.dtype[np.generic]) -> Array:
    """[N, ...] as [block size, blocks, ...], filled up with zeros."""
    blocks = np.zeros((_BLOCK, -(-len(values) // _BLOCK), *values.shape[1:]), dtype)
    for step in range(_BLOCK):
        every = values[step::_BLOCK]
        blocks[step, : len(every)] = every
    return blocks
