"""Summing rollouts into episodes."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from episodic.metrics.recent import LastRows
from episodic.metrics.signals import Signals
from episodic.primitives.arrays import INT, Array, Index, claim
from episodic.primitives.cut import Cut, cut_rollout

LENGTH = 0  # an episode's sums are its length and then its S signals


class EpisodeSums(NamedTuple):
    """All that is known of the episodes of N environments. Methods give a changed copy."""

    running: Array  # [1 + S, N], the sums of the unfinished episodes
    resetting: Array  # [N], where the next row is a reset
    recent: LastRows  # [K, 1 + S], the sums of the finished episodes in the window
    totals: Array  # [1 + S], over every step
    counted: Index  # [N], the finished episodes, if there is a limit on them
    num_steps: int
    num_episodes: int

    @classmethod
    def empty(cls, num_signals: int, num_envs: int, window: int | None) -> EpisodeSums:
        size = 1 + num_signals
        running, resetting = np.zeros((size, num_envs)), np.zeros(num_envs, bool)
        recent = LastRows(np.zeros((0, size)), 0, window)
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
        gained[1:] = signals[:, 0] if len(ended) == 1 else np.ones(len(ended)) @ signals
        if envs is None:
            running = self.running + gained
        else:
            running = self.running.copy()
            for now, gain in zip(running, gained):  # one axis at a time is much faster
                now[envs] += gain

        # That was all for most environments. Only those with an end or a reset row are cut.
        columns = (np.logical_or.reduce(ended) | self.resetting[chosen]).nonzero()[0]
        resetting, counted, finished = self.resetting, self.counted, running[:, :0]
        if len(columns):
            envs, ended = columns if envs is None else envs[columns], ended.take(columns, 1)
            cut = cut_rollout(ended)
            firsts = cut.envs.searchsorted(np.arange(len(envs)))  # each environment's first run
            after_end = np.zeros_like(cut.ended)
            if has_reset_rows:
                after_end[1:], after_end[firsts] = cut.ended[:-1], resetting[envs]
                resetting = resetting.copy()
                resetting[envs] = ended[-1]
            sums = _sums_of_runs(cut, signals.take(columns, 2), after_end)
            lasts = (~cut.ended).nonzero()[0]
            for gain, now, before, of_runs in zip(gained, running, self.running, sums):
                gain[columns] = np.add.reduceat(of_runs, firsts)
                of_runs[firsts] += before[envs]
                now[envs] = of_runs[lasts]
            runs = _in_order_of_ending(cut, len(ended))
            if episodes_per_env:
                counted = counted.copy()
                earlier = claim(counted, envs[cut.envs[runs]], np.ones_like(runs))
                runs = runs[earlier < episodes_per_env]
            finished = sums.take(runs, 1)
        recent, totals, num_steps, num_episodes = self._counts_with(gained.sum(1), finished)
        return EpisodeSums(running, resetting, recent, totals, counted, num_steps, num_episodes)

    def with_episodes(self, finished: Array) -> EpisodeSums:
        """After whole episodes [1 + S, E] that belong to no environment."""
        recent, totals, steps, episodes = self._counts_with(finished.sum(1), finished)
        return self._replace(recent=recent, totals=totals, num_steps=steps, num_episodes=episodes)

    def _counts_with(self, gained: Array, finished: Array) -> tuple[LastRows, Array, int, int]:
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

    def result(self, signals: Signals) -> dict[str, Any]:
        recent = self.recent.values.T.copy()  # NumPy reduces fastest along the last axis
        recent = recent if recent.size else np.full((len(recent), 1), math.nan)
        means = recent.sum(1) / recent.shape[1]
        rewards = slice(1, 1 + signals.num_objectives)
        extras = list(enumerate(signals.extras, rewards.stop))
        return {
            "average_return": means[rewards].reshape(signals.reward_shape).tolist(),
            "average_episode_length": means.item(LENGTH),
            **{f"average_{name}": means.item(row) for row, name in extras},
            "environment_steps": self.num_steps,
            "number_of_episodes": self.num_episodes,
            "min_return": recent[rewards].min(1).reshape(signals.reward_shape).tolist(),
            "max_return": recent[rewards].max(1).reshape(signals.reward_shape).tolist(),
            **{f"total_{name}": self.totals.item(row) for row, name in extras},
        }


def _sums_of_runs(cut: Cut, signals: Array, has_reset_row: Array) -> Array:
    """[1 + S, P], from `signals` [S, T, K], which it changes. A reset row is no step, so it is
    left out where `has_reset_row` [P] says that a run begins with one.

    >>> cut = cut_rollout(np.array([[True], [False], [False]]))
    >>> _sums_of_runs(cut, np.array([[[1.0], [2.0], [4.0]]]), np.array([False, True]))
    array([[1., 1.],
           [1., 4.]])
    """
    starts = cut.offsets[:-1]
    lengths = cut.offsets[1:] - starts
    has_reset_row = has_reset_row & (lengths > 0)
    sums = np.empty((1 + len(signals), len(lengths)))
    sums[LENGTH] = lengths - has_reset_row
    for row, signal in enumerate(signals, 1):
        runs = cut.ragged(signal)
        runs.values[starts[has_reset_row]] = 0
        sums[row] = runs.sum()
    return sums


def _in_order_of_ending(cut: Cut, num_rows: int) -> Index:
    """The runs that end an episode."""
    runs = cut.ended.nonzero()[0]
    last_rows = (cut.offsets[runs + 1] - 1) % num_rows
    ordered: Index = runs[last_rows.argsort(kind="stable")]
    return ordered
