"""Returns, lengths and counts of episodes as they finish."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from episodic.metrics import saved_sums
from episodic.metrics.episode_sums import LENGTH, EpisodeSums
from episodic.metrics.signals import Signals, shape_of_update
from episodic.metrics.staging import Staging
from episodic.primitives.arrays import INT, Array, Index, has_false, has_true
from episodic.primitives.autoreset import Autoreset, reset_rows
from episodic.primitives.checks import as_flags, whole_number
from episodic.primitives.environments import autoreset_of
from episodic.primitives.journal import Journal, locked
from episodic.primitives.ragged import Ragged
from episodic.primitives.state import Saveable, State
from episodic.sources.episodes import Episodes


class _Progress(NamedTuple):
    """Everything that changes. A call commits by replacing it, or by staging one more step.

    Reading leaves the staged steps in place, so a signal handler may read during an update.
    """

    signals: Signals | None  # None until an update has shown them
    sums: EpisodeSums
    staging: Staging
    num_summed: int  # how many of the staged steps are in the sums


class _Rollout(NamedTuple):
    signals: Signals
    values: Array  # [S, T, K]
    ended: Array  # [T, K]
    envs: Index | None  # [K], or None for all


class EpisodeStats(Saveable):
    """Averages over the last `window` episodes (all, if None), and totals since `reset`.

    `num_envs` and `autoreset` are as for `Buffer`. With `episodes_per_env`, for evaluation, just
    the first so many episodes of each environment count, all of them whatever the window, so
    that short episodes are not favoured; `done` says when they are in.

    >>> stats = EpisodeStats()
    >>> stats.update_rollout([1.0, 1.0, 5.0], [False, True, False], [False, False, False])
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
        self.journal = Journal()
        self._lock = self.journal.lock
        self._autoreset = Autoreset(num_envs, autoreset)
        self._has_reset_rows = self.autoreset == "next_step"
        self._envs = np.arange(self.num_envs or 1)
        self._no_ends = bytes(len(self._envs))
        self._progress = self._new_progress(None, 0)

    @classmethod
    def for_env(
        cls,
        env: Any,
        window: int | None = 100,
        episodes_per_env: int | None = None,
        autoreset: Any = None,
    ) -> EpisodeStats:
        """With the environment's `num_envs`, and its autoreset mode unless one is given."""
        num_envs, declared = autoreset_of(env)
        return cls(window, num_envs, declared if autoreset is None else autoreset, episodes_per_env)

    def _new_progress(self, signals: Signals | None, num_steps: int) -> _Progress:
        count = (signals or Signals()).num_signals
        window = None if self.episodes_per_env else self.window
        sums = EpisodeSums.empty(count, len(self._envs), window)._replace(num_steps=num_steps)
        staging = Staging.allocate(count, self._autoreset.lead, signals == Signals())
        return _Progress(signals, sums, staging, 0)

    @property
    def num_envs(self) -> int | None:
        return self._autoreset.num_envs

    @property
    def autoreset(self) -> str:
        return self._autoreset.mode

    # Feeding

    @locked
    def start(self, envs: Any = None) -> None:
        """Call after every `env.reset()`. It drops unfinished episodes."""
        chosen = slice(None) if envs is None else self._autoreset.chosen(envs)[0]
        signals, _, staging, _ = self._progress
        # If these environments ended on the latest step, they have nothing to drop.
        may_have_ended = staging.ends and not self._has_reset_rows
        if not may_have_ended or has_false(np.frombuffer(staging.ends[-1], bool)[chosen]):
            self._progress = _Progress(
                signals, self._sums().restarted(chosen), staging.emptied(), 0
            )

    def update(
        self,
        reward: Any,
        terminated: Any = None,
        truncated: Any = None,
        *,
        envs: Any = None,
        **signals: Any,
    ) -> None:
        """Take one step, a rollout [T, num_envs], or an `Episodes` alone.

        Extra signals have the flags' shape, and are summed for each episode. A reward with a
        further axis gives a return for each objective.
        """
        # This is `locked` written out, which takes a third of the time.
        with self._lock: self._update(reward, terminated, truncated, envs, signals)  # noqa: E701  # fmt: skip

    @locked
    def update_rollout(
        self, reward: Any, terminated: Any, truncated: Any, *, envs: Any = None, **signals: Any
    ) -> None:
        """As `update`, with a leading time axis: [T, num_envs], or [T] with no `num_envs`."""
        self._take(self._checked(reward, terminated, truncated, envs, signals, is_rollout=True))

    def prepare(self, reward: Any, terminated: Any, truncated: Any) -> Callable[[], None]:
        """Check one step, and return a function that takes it. Nothing else may feed meanwhile.

        This lets `record` give a step to a buffer and to its statistics, or to neither.
        """
        staging = self._progress.staging
        if not staging.put_reward(reward):
            self._checked(reward, terminated, truncated, None, {})
            return functools.partial(self.update, reward, terminated, truncated)
        ends = self._no_ends
        if not self._autoreset.no_ends(terminated, truncated):
            ends = self._checked_ends(terminated, truncated, self._autoreset.lead).tobytes()
        return functools.partial(staging.ends.append, ends)

    def _update(
        self, reward: Any, terminated: Any, truncated: Any, envs: Any, extras: dict[str, Any]
    ) -> None:
        staging = self._progress.staging
        if envs is None and not extras and staging.put_reward(reward):
            if self._autoreset.no_ends(terminated, truncated):
                staging.ends.append(self._no_ends)
            else:
                ended = self._checked_ends(terminated, truncated, self._autoreset.lead)
                staging.ends.append(ended.tobytes())
        elif isinstance(reward, Episodes):
            self._take_episodes(reward, extras)
        else:
            self._take(self._checked(reward, terminated, truncated, envs, extras))

    def _checked(
        self,
        reward: Any,
        terminated: Any,
        truncated: Any,
        envs: Any,
        extras: dict[str, Any],
        is_rollout: bool = False,
    ) -> _Rollout:
        envs, masked = (None, False) if envs is None else self._autoreset.chosen(envs)
        lead = self._autoreset.lead if envs is None or masked else (len(envs),)
        shape = shape_of_update(terminated, lead, is_rollout)
        columns = envs if masked else None
        signals = self._progress.signals or Signals.of(reward, extras, shape)
        values = signals.stacked(reward, extras, shape, columns)
        ended = self._checked_ends(terminated, truncated, shape, envs, columns)
        rows = (1 if shape == lead else shape[0], len(self._envs if envs is None else envs))
        return _Rollout(signals, values.reshape(len(values), *rows), ended.reshape(rows), envs)

    def _checked_ends(
        self,
        terminated: Any,
        truncated: Any,
        shape: tuple[int, ...],
        envs: Index | None = None,
        columns: Index | None = None,
    ) -> Array:
        """Where an episode ends, [K] or [T, K]. A reset row cannot end one."""
        ended: Array = as_flags("terminated", terminated, shape)
        ended = ended | as_flags("truncated", truncated, shape)
        if self.num_envs is None:
            ended = ended[..., None]
        elif columns is not None:
            ended = ended.take(columns, -1)
        if self._has_reset_rows:
            _, sums, staging, _ = self._progress
            if ended.ndim == 1 and staging.ends and staging.ends[-1] is self._no_ends:
                return ended
            resetting = np.frombuffer(staging.ends[-1], bool) if staging.ends else sums.resetting
            if envs is None:
                reset_rows(resetting, ended, self._envs)
            else:
                reset_rows(resetting[envs], ended, envs)
        return ended

    def _take(self, rollout: _Rollout) -> None:
        signals, values, ended, envs = rollout
        staging = self._progress.staging
        if len(ended) == 1 and envs is None and self._progress.signals:
            if staging.is_full:
                staging = staging.emptied()
                self._progress = _Progress(signals, self._sums(), staging, 0)
            staging.signals[:, len(staging.ends)] = values[:, 0]
            staging.ends.append(ended.tobytes())
        elif ended.size:
            sums, staging = self._summed_for(signals)
            sums = sums.with_rollout(
                values, ended, envs, self._has_reset_rows, self.episodes_per_env
            )
            self._progress = _Progress(signals, sums, staging, 0)

    def _take_episodes(self, episodes: Episodes, extras: dict[str, Any]) -> None:
        if self.episodes_per_env:
            raise ValueError(
                "Episodes belong to no environment, so episodes_per_env cannot count them"
            )
        if not len(episodes):
            return
        reward, shape = episodes["reward"].values, (episodes.num_steps,)
        extras = {
            name: extra.values if isinstance(extra, Ragged) else extra
            for name, extra in extras.items()
        }
        signals = self._progress.signals or Signals.of(reward, extras, shape)
        finished = [
            Ragged.unchecked(values, episodes.offsets).sum()
            for values in signals.stacked(reward, extras, shape)
        ]
        sums, staging = self._summed_for(signals)
        sums = sums.with_episodes(np.array([episodes.lengths, *finished]))
        self._progress = _Progress(signals, sums, staging, 0)

    def _summed_for(self, signals: Signals) -> tuple[EpisodeSums, Staging]:
        """The sums of every step so far, and an empty staging, both laid out for `signals`."""
        if self._progress.signals:
            return self._sums(), self._progress.staging.emptied()
        progress = self._new_progress(signals, self._progress.sums.num_steps)
        return progress.sums, progress.staging

    @locked
    def reset(self, environment_steps: int = 0) -> None:
        """Clear the results, and count on from `environment_steps`. Running episodes go on."""
        num_steps = whole_number("environment_steps", environment_steps, least=0)
        sums = self._sums().without_results(num_steps)
        self._progress = self._progress._replace(sums=sums)

    # Reading

    def _sums(self) -> EpisodeSums:
        """The sums, once every staged step has been added to them."""
        signals, sums, staging, num_summed = self._progress
        num_staged = len(staging.ends)
        if num_summed < num_staged:
            rollout = staging.rollout(num_summed, num_staged)
            sums = sums.with_rollout(*rollout, None, self._has_reset_rows, self.episodes_per_env)
            self._progress = _Progress(signals, sums, staging, num_staged)
        return sums

    @property
    @locked
    def returns(self) -> Array:
        """The returns of the episodes in the window, oldest first: [E], or [E, objectives]."""
        signals, recent = self._progress.signals or Signals(), self._sums().recent.values
        returns = recent[:, 1 : 1 + signals.num_objectives]
        return returns.reshape(len(returns), *signals.reward_shape).copy()

    @property
    @locked
    def lengths(self) -> Index:
        return self._sums().recent.values[:, LENGTH].astype(INT)

    @property
    @locked
    def done(self) -> bool:
        """Whether every environment has finished its `episodes_per_env`."""
        wanted = self.episodes_per_env
        return wanted is not None and not has_true(self._sums().counted < wanted)

    @locked
    def result(self) -> dict[str, Any]:
        """Python numbers; for vector rewards, the returns are lists of one for each objective.

        Averages and extremes are NaN until an episode ends. A signal's total counts every step.
        """
        return self._sums().result(self._progress.signals or Signals())

    # Saving

    def guard(self) -> AbstractContextManager[Any]:
        return self._lock

    @locked
    def state(self) -> State:
        arguments = [self.window, self.num_envs, self.autoreset, self.episodes_per_env]
        return {"arguments": arguments} | saved_sums.state_of(self._sums(), self._progress.signals)

    def __setstate__(self, state: State) -> None:
        EpisodeStats.__init__(self, *state["arguments"])
        progress = self._new_progress(saved_sums.signals_in(state), 0)
        self._progress = progress._replace(sums=saved_sums.sums_in(state, progress.sums))
