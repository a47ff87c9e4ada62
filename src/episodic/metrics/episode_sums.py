"""Summing rollouts into episodes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from episodic.metrics.recent import Tail
from episodic.primitives.arrays import INT, Array, Index, claim
from episodic.primitives.autoreset import reset_rows
from episodic.primitives.cut import cut_rollout

LENGTH = 0  # an episode's sums are its length and then its S signals


class EpisodeSums(NamedTuple):
    """All that is known of the episodes of N environments. Methods give a changed copy."""

    running: Array  # [1 + S, N], the sums of the unfinished episodes
    resetting: Array  # [N], where the next row is a reset
    recent: Tail  # [K, 1 + S], the sums of the finished episodes in the window
    totals: Array  # [1 + S], over every step
    counted: Index  # [N], the finished episodes, if there is a limit on them
    num_steps: int
    num_episodes: int

    @classmethod
    def empty(cls, num_signals: int, num_envs: int, window: int | None) -> EpisodeSums:
        size = 1 + num_signals
        running, resetting = np.zeros((size, num_envs)), np.zeros(num_envs, bool)
        recent = Tail(np.zeros((0, size)), 0, window)
        return cls(running, resetting, recent, np.zeros(size), np.zeros(num_envs, INT), 0, 0)

    def with_rollout(
        self,
        signals: Array,
        ended: Array,
        envs: Index | None,
        has_reset_rows: bool,
        episodes_per_env: int | None,
    ) -> EpisodeSums:
        """After `signals` [S, T, K] and `ended` [T, K] of the environments `envs` [K], or all."""
        chosen = slice(None) if envs is None else envs
        gained = np.empty((1 + len(signals), ended.shape[1]))
        gained[LENGTH] = len(ended)
        np.matmul(np.ones(len(ended)), signals, out=gained[1:])
        running = self.running.copy()
        running[:, chosen] += gained

        # That was all for most environments. Only those with an end or a reset row are cut.
        columns = (ended.any(0) | self.resetting[chosen]).nonzero()[0]
        resetting, counted, finished = self.resetting, self.counted, running[:, :0]
        if len(columns):
            envs, ended = columns if envs is None else envs[columns], ended.take(columns, 1)
            steps = np.ones((len(running), *ended.shape))
            steps[1:] = signals.take(columns, 2)
            if has_reset_rows:
                steps *= ~reset_rows(resetting[envs], ended, envs)
                resetting = resetting.copy()
                resetting[envs] = ended[-1]
            gained[:, columns] = np.ones(len(ended)) @ steps
            finished, owners, running[:, envs] = _episodes(steps, ended, self.running[:, envs])
            if episodes_per_env:
                counted = counted.copy()
                earlier = claim(counted, envs[owners], np.ones_like(owners))
                finished = finished[:, earlier < episodes_per_env]
        counts = self._counts_with(gained.sum(1), finished)
        return EpisodeSums(running, resetting, counts[0], counts[1], counted, *counts[2:])

    def with_episodes(self, finished: Array) -> EpisodeSums:
        """After whole episodes [1 + S, E] that belong to no environment."""
        recent, totals, steps, episodes = self._counts_with(finished.sum(1), finished)
        return self._replace(recent=recent, totals=totals, num_steps=steps, num_episodes=episodes)

    def _counts_with(self, gained: Array, finished: Array) -> tuple[Tail, Array, int, int]:
        return (
            self.recent.extended(finished.T) if finished.size else self.recent,
            self.totals + gained,
            self.num_steps + int(gained[LENGTH]),
            self.num_episodes + finished.shape[1],
        )

    def restarted(self, envs: Index | slice) -> EpisodeSums:
        running, resetting = self.running.copy(), self.resetting.copy()
        running[:, envs], resetting[envs] = 0, False
        return self._replace(running=running, resetting=resetting)

    def without_results(self, num_steps: int) -> EpisodeSums:
        totals, counted = np.zeros_like(self.totals), np.zeros_like(self.counted)
        recent = self.recent.emptied()
        return EpisodeSums(self.running, self.resetting, recent, totals, counted, num_steps, 0)


def _episodes(steps: Array, ended: Array, running: Array) -> tuple[Array, Index, Array]:
    """The sums [S, E] of the episodes that end in a rollout [S, T, K], in the order in which they
    end; their columns [E]; and the sums [S, K] of the unfinished ones, which were `running`.

    >>> _episodes(np.ones((1, 3, 1)), np.array([[False], [True], [False]]), np.array([[10.0]]))
    (array([[12.]]), array([0]), array([[1.]]))
    """
    cut = cut_rollout(ended)
    sums = np.array([cut.ragged(signal).sum() for signal in steps])
    sums[:, cut.envs.searchsorted(np.arange(ended.shape[1]))] += running
    finished = cut.ended.nonzero()[0]
    last_rows = (cut.offsets[finished + 1] - 1) % len(ended)
    finished = finished[last_rows.argsort(kind="stable")]
    return sums.take(finished, 1), cut.envs[finished], sums.compress(~cut.ended, 1)
