"""Sharing out a rollout among the updates of one epoch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.checks import as_array, as_flags, whole_number
from episodic.primitives.helper_thread import take_rows
from episodic.primitives.nest import Nest


def minibatches(
    rollout: Mapping[str, Nest], count: int, rng: Any = None, sequences: bool = False
) -> Iterator[dict[str, Nest]]:
    """The rows where `mask` is true, shuffled into `count` batches [B, ...].

    With `sequences`, for recurrent policies, the batches are whole columns, [T, N / count, ...],
    padding and all. Either way their sizes differ by at most one. `rng` is a generator or a seed.

    >>> rollout = {"mask": np.array([[True, True], [True, False]]), "x": np.arange(4).reshape(2, 2)}
    >>> sorted(len(batch["x"]) for batch in minibatches(rollout, 2))
    [1, 2]
    """
    count = whole_number("count", count)
    leaves = {
        path: as_array(nest.name_of(path), leaf) for path, leaf in nest.flatten(rollout).items()
    }
    if ("mask",) not in leaves or leaves["mask",].ndim != 2:
        raise ValueError('the rollout needs a "mask" [T, N]; give what buffer.rollout returned')
    mask = as_flags("mask", leaves["mask",], leaves["mask",].shape)
    for path, leaf in leaves.items():
        if leaf.shape[:2] != mask.shape:
            raise ValueError(
                f"{nest.name_of(path)} has shape {leaf.shape}, which does not begin with the "
                f"rollout's {mask.shape}"
            )
    order = np.arange(mask.shape[1]) if sequences else np.flatnonzero(mask)
    if len(order) < count:
        raise ValueError(
            f"the rollout has {len(order)} {'environments' if sequences else 'steps'}, too few for "
            f"{count} minibatches; lower the count"
        )
    np.random.default_rng(rng).shuffle(order)
    flat = {path: leaf.reshape(mask.size, *leaf.shape[2:]) for path, leaf in leaves.items()}
    row_starts = np.arange(len(mask))[:, None] * mask.shape[1]
    batches = (row_starts + part if sequences else part for part in np.array_split(order, count))
    return (
        nest.unflatten({p: take_rows(leaf, rows) for p, leaf in flat.items()}) for rows in batches
    )
