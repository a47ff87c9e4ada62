"""Summing a rollout into episodes."""

from __future__ import annotations

import numpy as np

from episodic.primitives.arrays import Array, Index


def tally(signals: Array, ended: Array, running: Array) -> tuple[Array, Array, Index]:
    """A rollout's totals [S]; the sums [S, K] of the episodes that end in it, in order; and their
    environments [K].

    `signals` is [S, T, E] and `ended` [T, E]. `running` [S, E] holds the sums of the unfinished
    episodes, before and after.

    >>> running = np.array([[10.0]])
    >>> tally(np.ones((1, 3, 1)), np.array([[False], [True], [False]]), running)[1], running
    (array([[12.]]), array([[1.]]))
    """
    count, length, width = signals.shape
    times, envs = np.divmod(ended.ravel().nonzero()[0], width)
    carried = running.copy()
    by_env = np.ones(length) @ signals
    running += by_env
    if not len(envs):
        return by_env.sum(1), np.zeros((count, 0)), envs

    # Each environment in which an episode ends becomes one run: its carried sum, its steps, and a
    # zero, so that what follows its last end is never empty. The runs are then cut at the ends.
    lanes = np.bincount(envs).nonzero()[0]
    runs = np.zeros((count, len(lanes), length + 2))
    runs[:, :, 0] = carried[:, lanes]
    runs[:, :, 1:-1] = signals.take(lanes, 2).transpose(0, 2, 1)
    firsts = np.arange(len(lanes) + 1) * (length + 2)
    stops = firsts[lanes.searchsorted(envs)] + times + 2
    cuts = np.sort(np.concatenate([firsts[:-1], stops]))
    sums = np.add.reduceat(runs.reshape(count, -1), cuts, 1)
    running[:, lanes] = sums[:, cuts.searchsorted(firsts[1:]) - 1]
    return by_env.sum(1), sums[:, cuts.searchsorted(stops) - 1], envs
