"""Generalized advantage estimation (Schulman et al., 2016), with stored discounts d:

error[t]     = reward[t] + gamma * d[t] * V(next_obs[t]) - value[t]
advantage[t] = error[t] + gamma * lam * d[t] * advantage[t + 1],  within one episode
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from episodic.primitives.arrays import DOUBLE, Array, along_rows
from episodic.primitives.checks import as_array, as_flags, conform, finite, real_number
from episodic.primitives.cut import cut_rollout
from episodic.primitives.scan import discounted_scan


def gae(
    rollout: Mapping[str, Any], value: Any, next_value: Any, gamma: float = 0.99, lam: float = 0.95
) -> Array:
    """The advantages of what `Buffer.rollout` gave: float32 [T, N], 0 where `mask` is false.

    `value` [T, N] is that of each `obs`. `next_value` is that of each `next_obs`: either [T, N],
    read only where `rollout["bootstrap"]` is true, or just those rows, in order. The returns that
    the critic learns are `advantage + value`.

    >>> import episodic as ep
    >>> buffer = ep.Buffer(10)
    >>> buffer.start(0)
    >>> _ = buffer.add_rollout([0, 0], [1, 2], [1.0, 1.0], [False, False], [False, True])
    >>> gae(buffer.rollout(2), np.zeros((2, 1)), [8.0], gamma=0.5, lam=1).tolist()
    [[3.5], [5.0]]
    """
    gamma, lam = real_number("gamma", gamma, most=1), real_number("lam", lam, most=1)
    for name in ("reward", "terminated", "mask", "bootstrap"):
        if name not in rollout:
            raise ValueError(f"the rollout has no {name!r}; give what buffer.rollout returned")
    reward = as_array("reward", rollout["reward"])
    if reward.ndim < 2:
        raise ValueError(f"reward has shape {reward.shape}; give a whole rollout, as [T, N]")
    terminated, mask, bootstrap = (
        as_flags(name, rollout[name], reward.shape[:2])
        for name in ("terminated", "mask", "bootstrap")
    )
    value = _values("value", value, reward.shape)
    following = _following_values(value, next_value, terminated | ~mask, bootstrap)
    factor: Any = gamma
    if "discount" in rollout:
        factor = gamma * _values("discount", rollout["discount"], mask.shape)
    following *= factor if factor is gamma else along_rows(factor, reward.ndim)
    errors = following + reward - value
    errors[~mask] = 0
    finite("the sum of reward, value and next_value", errors)

    cut = cut_rollout(terminated | bootstrap | ~mask)
    linked = np.ones(mask.size, bool)
    linked[cut.offsets[cut.offsets > 0] - 1] = False
    decay = gamma * lam if factor is gamma else cut.ragged(factor * lam).values
    sums = discounted_scan(cut.ragged(errors).values, linked, decay)
    by_env = sums.reshape(errors.swapaxes(0, 1).shape)
    return np.ascontiguousarray(by_env.swapaxes(0, 1), np.float32)


def _following_values(value: Array, next_value: Any, has_none: Array, bootstrap: Array) -> Array:
    """The value after each step: the next row's, or a given one, or none."""
    given, count = as_array("next_value", next_value), int(np.count_nonzero(bootstrap))
    if given.shape[: value.ndim] == value.shape:
        given = _values("next_value", given, value.shape)[bootstrap]
    elif given.shape[:1] != (count,):
        raise ValueError(
            f"next_value has shape {given.shape}; give {value.shape}, or one value for each of the "
            f'{count} rows of rollout["next_obs"][rollout["bootstrap"]]'
        )
    following = np.zeros_like(value)
    following[:-1] = value[1:]
    following[has_none] = 0
    following[bootstrap] = _values("next_value", given, (count, *value.shape[2:]))
    return following


def _values(name: str, values: Any, shape: tuple[int, ...]) -> Array:
    """In float64, and without the last axis of size 1 that a critic's output often has."""
    array = as_array(name, values)
    return conform(name, array[..., 0] if array.shape == (*shape, 1) else array, DOUBLE, shape)
