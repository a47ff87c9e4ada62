"""Cutting a rollout [T, N] into the runs of rows that belong to one episode."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, read_only
from episodic.primitives.ragged import Ragged


class Cut(NamedTuple):
    """The runs of a rollout, environment after environment, each in order of time.

    An environment has one run for each of its ends, and then one unfinished run, which is empty
    if its last row is an end.
    """

    offsets: Index  # [P + 1], into the rollout laid out as [N * T]
    envs: Index  # [P]
    ended: Array  # [P], false for the last run of each environment

    def ragged(self, values: Array) -> Ragged:
        """Values [T, N, ...] with one row for each run."""
        flat = values.swapaxes(0, 1).reshape(self.offsets[-1], *values.shape[2:])
        return Ragged.unchecked(flat, self.offsets)


def cut_rollout(ends: Array) -> Cut:
    """Cut after each row where `ends` [T, N] is true.

    >>> cut = cut_rollout(np.array([[False, False], [True, False], [False, True]]))
    >>> cut.envs, cut.ragged(np.ones((3, 2))).sum()
    (array([0, 0, 1, 1]), array([2., 1., 3., 0.]))
    """
    length, num_envs = ends.shape
    stops = np.ones((num_envs, length + 1), bool)  # the extra place stops the unfinished run
    stops[:, :length] = ends.T
    places = stops.ravel().nonzero()[0]
    envs = places // (length + 1)
    ended = places - envs * (length + 1) < length
    offsets = np.zeros(len(places) + 1, INT)
    offsets[1:] = places - envs + ended
    return Cut(read_only(offsets), envs, ended)
