"""Returns, lengths and counts of episodes as they finish."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from episodic.metrics.recent import Recent
from episodic.metrics.staging import LENGTH, REWARD, Staging
from episodic.metrics.tally import tally
from episodic.primitives import nest
from episodic.primitives.arrays import INT, Array, Index, claim, has_false
from episodic.primitives.autoreset import Autoreset
from episodic.primitives.checks import as_array, as_flags, conform, finite, whole_number
from episodic.primitives.environments import autoreset_of
from episodic.primitives.process import fork_safe_lock
from episodic.primitives.ragged import Ragged
from episodic.primitives.state import Saveable, State
from episodic.sources.episodes import Episodes

_OWN = ("return", "episode_length")  # the names of the first two signals
_DOUBLE = np.dtype(np.float64)
_ALL = slice(None)


class EpisodeStats(Saveable):
    """Averages over the last `window` episodes (all, if None), and totals since `reset`.

    `num_envs` and `autoreset` are as for `Buffer`. With `episodes_per_env`, for evaluation, just
    the first so many episodes of each environment count, all of them whatever the window, so
    that short episodes are not favoured; `done` says when they are in.

    >>> stats = EpisodeStats()
    >>> stats.update([1.0, 1.0, 5.0], [False, True, False], [False, False, False])
    >>> stats.result()["average_return"], stats.result()["environment_steps"]
    (2.0, 3)
    """

    def __init__(
        self,
        window: int | None = 100,
        num_envs: int | None = None,
        autoreset: Any = None,
        episodes_per_env: int | None = None,
    ) -> None:
        self.window = None if window is None else whole_number("window", window)
        self.episodes_per_env = (
            None if episodes_per_env is None else whole_number("episodes_per_env", episodes_per_env)
        )
        self._autoreset = Autoreset(num_envs, autoreset)
        self._lock = fork_safe_lock()
        self._counted = np.zeros(num_envs or 1, INT)
        self._steps = self._episodes = 0
        self._settled = False  # whether an update has fixed the extra signals
        self._steady = False  # whether it fixed them as none
        self._allocate(())

    @classmethod
    def for_env(
        cls, env: Any, window: int | None = 100, episodes_per_env: int | None = None
    ) -> EpisodeStats:
        """With the `num_envs` and the autoreset mode that the environment declares."""
        return cls(window, *autoreset_of(env), episodes_per_env)

    def _allocate(self, extras: tuple[str, ...]) -> None:
        self._extras, count, width = extras, len(_OWN) + len(extras), len(self._counted)
        capacity = None if self.episodes_per_env else self.window
        self._recent = [Recent(capacity) for _ in range(count)]
        self._running, self._totals = np.zeros((count, width)), np.zeros(count)
        self._staged = Staging(count, self._autoreset.lead)

    @property
    def num_envs(self) -> int | None:
        return self._autoreset.num_envs

    @property
    def autoreset(self) -> str:
        return self._autoreset.mode

    def start(self, envs: Any = None) -> None:
        """Call after every `env.reset()`. It drops unfinished episodes."""
        with self._lock:
            lanes = _ALL if envs is None else self._autoreset.chosen(envs)[0]
            if self._staged.count and not self._staged.just_ended(lanes):
                self._sum_waiting()
            if not self._staged.count:
                self._running[:, lanes] = 0
            self._autoreset.restart(lanes)

    def update(
        self,
        reward: Any,
        terminated: Any = None,
        truncated: Any = None,
        *,
        envs: Any = None,
        **signals: Any,
    ) -> None:
        """Take one step [E], a rollout [T, E], or an `Episodes` alone; with no `num_envs`, there
        is no axis E. Extra signals have the reward's shape, and are summed for each episode."""
        self._lock.acquire()  # `with` would add a tenth to the time
        try:
            if self._steady and envs is None and not signals and self._staged.put_reward(reward):
                self._stage(terminated, truncated)
            elif isinstance(reward, Episodes):
                self._update_episodes(reward, signals)
            else:
                self._update_steps(reward, terminated, truncated, envs, signals)
        finally:
            self._lock.release()

    def _stage(self, terminated: Any, truncated: Any) -> None:
        """Commit the next waiting row, whose values are in place."""
        autoreset, staged = self._autoreset, self._staged
        if not autoreset.no_ends(terminated, truncated):
            ended = _ended(terminated, truncated, autoreset.lead).ravel()
            resets = autoreset.reset_rows(_ALL, ended)
            if resets is not None:
                staged.resets[staged.count] = resets
            staged.ends[staged.count] = ended
            autoreset.advance(_ALL, ended)
        elif autoreset.pending:
            staged.resets[staged.count] = autoreset.resetting
            autoreset.restart(_ALL)
        staged.count += 1
        if staged.count == staged.room:
            self._sum_waiting()

    def _update_steps(
        self, reward: Any, terminated: Any, truncated: Any, envs: Any, signals: dict[str, Any]
    ) -> None:
        lanes, masked = (_ALL, False) if envs is None else self._autoreset.chosen(envs)
        lead = self._autoreset.lead if isinstance(lanes, slice) or masked else (len(lanes),)
        shape = as_array("reward", reward).shape
        if lead not in (shape, shape[1:]):
            raise ValueError(
                f"reward has shape {shape}; give one step {lead} or a rollout, for "
                f"num_envs={self.num_envs}"
            )
        rollout = (1 if shape == lead else shape[0], math.prod(lead))
        picked = lanes if masked else _ALL
        ended = _ended(terminated, truncated, shape).reshape(rollout)[:, picked]
        values = [
            finite(name, conform(name, value, _DOUBLE, shape).reshape(rollout)[:, picked])
            for name, value in ({"reward": reward} | self._in_order(signals)).items()
        ]
        resets = self._autoreset.reset_rows(lanes, ended)

        self._settle(signals)
        if shape == lead and envs is None:
            for number, value in zip([REWARD, *range(len(_OWN), len(self._running))], values):
                self._staged.signals[number, self._staged.count] = value[0]
            self._stage(terminated, truncated)
        elif len(ended):
            block = np.zeros((len(self._running), len(ended), len(self._counted)))
            block_ends = np.zeros(block.shape[1:], bool)
            for signal, value in zip(block, [values[0], np.ones(1), *values[1:]]):
                signal[:, lanes] = value if resets is None else value * ~resets
            block_ends[:, lanes] = ended
            self._sum_waiting()
            self._sum(block, block_ends)
            self._autoreset.advance(lanes, ended[-1])

    def _update_episodes(self, episodes: Episodes, signals: dict[str, Any]) -> None:
        if self.episodes_per_env:
            raise ValueError(
                "Episodes belong to no environment, so episodes_per_env cannot count them"
            )
        if not len(episodes):
            return
        sums = []
        for name, signal in ({"reward": episodes["reward"]} | self._in_order(signals)).items():
            values = signal.values if isinstance(signal, Ragged) else signal
            values = finite(name, conform(name, values, _DOUBLE, (episodes.num_steps,)))
            sums.append(Ragged.unchecked(values, episodes.offsets).sum())
        self._settle(signals)
        self._sum_waiting()
        finished = np.array([sums[0], episodes.lengths, *sums[1:]])
        self._note(finished.sum(1), finished)

    def _in_order(self, signals: dict[str, Any]) -> dict[str, Any]:
        if self._settled and signals.keys() != set(self._extras):
            nest.require_same_paths(
                [("reward",), *zip(self._extras)], [("reward",), *zip(signals)], "the update"
            )
        for name in signals.keys() & _OWN:
            raise ValueError(f"average_{name} is a result already; give the signal another name")
        return {name: signals[name] for name in (self._extras if self._settled else signals)}

    def _settle(self, signals: dict[str, Any]) -> None:
        if not self._settled:
            self._allocate(tuple(signals))
            self._settled, self._steady = True, not signals

    def _sum_waiting(self) -> None:
        if self._staged.count:
            with self._staged.drained() as rollout:
                self._sum(*rollout)

    def _sum(self, signals: Array, ended: Array) -> None:
        totals, finished, envs = tally(signals, ended, self._running)
        if self.episodes_per_env:
            earlier = claim(self._counted, envs, np.ones_like(envs))
            finished = finished[:, earlier < self.episodes_per_env]
        self._note(totals, finished)

    def _note(self, totals: Array, finished: Array) -> None:
        self._totals += totals
        self._steps += int(totals[LENGTH])
        self._episodes += finished.shape[1]
        for recent, sums in zip(self._recent, finished):
            recent.extend(sums)

    def _latest(self, signal: int) -> Array:
        with self._lock:
            self._sum_waiting()
            return self._recent[signal].values

    @property
    def returns(self) -> Array:
        """Of the episodes in the window, oldest first."""
        return self._latest(REWARD)

    @property
    def lengths(self) -> Index:
        return self._latest(LENGTH).astype(INT)

    @property
    def done(self) -> bool:
        """Whether every environment has finished its `episodes_per_env`."""
        with self._lock:
            self._sum_waiting()
            return self.episodes_per_env is not None and not has_false(
                self._counted >= self.episodes_per_env
            )

    def result(self) -> dict[str, float]:
        """Python numbers. Averages and extremes are NaN until an episode ends; a signal's total
        counts every step, as `environment_steps` does."""
        with self._lock:
            returns = self._latest(REWARD)
            means = {
                f"average_{name}": recent.mean()
                for name, recent in zip(_OWN + self._extras, self._recent)
            }
            return means | {
                "environment_steps": self._steps,
                "number_of_episodes": self._episodes,
                "min_return": float(returns.min()) if len(returns) else float("nan"),
                "max_return": float(returns.max()) if len(returns) else float("nan"),
                **{
                    f"total_{name}": total
                    for name, total in zip(self._extras, self._totals[2:].tolist())
                },
            }

    def reset(self, environment_steps: int = 0) -> None:
        """Clear the results, and count on from `environment_steps`. Running episodes go on."""
        environment_steps = whole_number("environment_steps", environment_steps, least=0)
        with self._lock:
            self._sum_waiting()
            self._steps, self._episodes = environment_steps, 0
            self._totals[:], self._counted[:] = 0, 0
            for recent in self._recent:
                recent.clear()

    def guard(self) -> AbstractContextManager[Any]:
        return self._lock

    def state(self) -> State:
        self._sum_waiting()
        return {
            "arguments": [self.window, self.num_envs, self.autoreset, self.episodes_per_env],
            "signals": list(self._extras) if self._settled else None,
            "recent": np.array([recent.values for recent in self._recent]),
            "running": self._running,
            "totals": self._totals,
            "counted": self._counted,
            "resetting": self._autoreset.resetting,
            "environment_steps": self._steps,
            "number_of_episodes": self._episodes,
        }

    def __setstate__(self, state: State) -> None:
        EpisodeStats.__init__(self, *state["arguments"])
        if state["signals"] is not None:
            self._settle(dict.fromkeys(state["signals"]))
        self._note(state["totals"], state["recent"])
        self._running, self._counted = state["running"], state["counted"]
        self._steps, self._episodes = state["environment_steps"], state["number_of_episodes"]
        self._autoreset.advance(_ALL, state["resetting"])


def _ended(terminated: Any, truncated: Any, shape: tuple[int, ...]) -> Array:
    terminated = as_flags("terminated", terminated, shape)
    ended: Array = terminated | as_flags("truncated", truncated, shape)
    return ended
