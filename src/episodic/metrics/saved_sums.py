"""The sums of an `EpisodeStats` as a state, and back."""

from __future__ import annotations

import numpy as np

from episodic.metrics.episode_sums import LENGTH, EpisodeSums
from episodic.metrics.signals import Signals
from episodic.primitives.arrays import Array
from episodic.primitives.checks import conform
from episodic.primitives.state import State


def state_of(sums: EpisodeSums, signals: Signals | None) -> State:
    order = _saved_order(signals)
    return {
        "signals": list(signals.extras) if signals else None,
        "reward_shape": list(signals.reward_shape) if signals else [],
        "recent": sums.recent.values.T[order],
        "running": sums.running[order],
        "totals": sums.totals[order],
        "counted": sums.counted,
        "resetting": sums.resetting,
        "environment_steps": sums.num_steps,
        "number_of_episodes": sums.num_episodes,
    }


def signals_in(state: State) -> Signals | None:
    if state["signals"] is None:
        return None
    return Signals(tuple(state.get("reward_shape", ())), tuple(state["signals"]))


def sums_in(state: State, empty: EpisodeSums) -> EpisodeSums:
    """A copy of the saved sums, which must have the shapes of `empty`."""
    order = np.argsort(_saved_order(signals_in(state)))

    def saved(name: str) -> Array:
        like = getattr(empty, name)
        return conform(name, state[name], like.dtype, like.shape).copy()

    return EpisodeSums(
        saved("running")[order],
        saved("resetting"),
        empty.recent.extended(state["recent"][order].T),
        saved("totals")[order],
        saved("counted"),
        state["environment_steps"],
        state["number_of_episodes"],
    )


def _saved_order(signals: Signals | None) -> list[int]:
    """A saved state has the rewards first, then the length, and then the extra signals."""
    signals = signals or Signals()
    rows = list(range(1, 1 + signals.num_signals))
    return [*rows[: signals.num_objectives], LENGTH, *rows[signals.num_objectives :]]
