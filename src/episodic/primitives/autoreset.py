"""Which rows of an environment's output are steps, under each way of resetting.

| mode      | after an episode ends                                                      |
|-----------|----------------------------------------------------------------------------|
| next_step | the next row is a reset: it shows the first observation, and is not a step |
| same_step | the ending row already shows the next episode's first observation          |
| disabled  | nothing, until the user resets the environment and calls `start`           |
"""

from __future__ import annotations

from typing import Any

import numpy as np

from episodic.primitives.arrays import Array, Index, has_true
from episodic.primitives.checks import as_array, as_flags, as_integers, whole_number

MODES = ("next_step", "same_step", "disabled")
_FALSE, _BOOLS = np.False_, (bool, np.bool_)
_ONE_FLAG = (np.zeros(1, bool), np.ones(1, bool))


class Autoreset:
    """The mode and the number of environments, and the checks that depend on them.

    `lead` is the leading shape of every input: () for one environment with no batch axis.
    """

    def __init__(self, num_envs: int | None, mode: Any) -> None:
        if num_envs is not None and mode is None:
            raise ValueError(
                f"autoreset is required with num_envs, as one of {MODES}, since a wrong guess "
                "corrupts data silently; Gymnasium's vector environments default to 'next_step'"
            )
        self.mode = "disabled" if mode is None else str(getattr(mode, "name", mode)).lower()
        if self.mode not in MODES:
            raise ValueError(f"autoreset must be one of {MODES}, not {mode!r}")
        self.num_envs = None if num_envs is None else whole_number("num_envs", num_envs)
        self.lead = () if self.num_envs is None else (self.num_envs,)
        self._no_flags = bytes(self.num_envs or 1)

    def no_ends(self, terminated: Any, truncated: Any) -> bool:
        """True if both flags are well formed and all false; False if they need a closer look."""
        if not self.lead:
            return (terminated is False or terminated is _FALSE) and (
                truncated is False or truncated is _FALSE
            )
        return (
            type(terminated) is type(truncated) is np.ndarray
            and terminated.tobytes() == truncated.tobytes() == self._no_flags
            and terminated.shape == truncated.shape == self.lead
        )

    def flags(self, terminated: Any, truncated: Any, lead: tuple[int, ...]) -> tuple[Array, Array]:
        """`terminated`, and where either flag is set, as flat arrays that must not be changed."""
        if not lead and type(terminated) in _BOOLS and type(truncated) in _BOOLS:
            return _ONE_FLAG[bool(terminated)], _ONE_FLAG[bool(terminated or truncated)]
        terminated = as_flags("terminated", terminated, lead)
        ended = terminated | as_flags("truncated", truncated, lead)
        return (terminated, ended) if len(lead) == 1 else (terminated.ravel(), ended.ravel())

    def chosen(self, envs: Any) -> tuple[Index, bool]:
        """The environments that `envs=` names, and whether it is a mask over a whole batch."""
        if self.num_envs is None:
            raise ValueError("envs= needs num_envs; there is one environment, with no batch axis")
        array = as_array("envs", envs)
        if array.dtype == bool:
            if array.shape != self.lead:
                raise ValueError(f"the mask envs has shape {array.shape}, not {self.lead}")
            return array.nonzero()[0], True
        lanes = as_integers("envs", array)
        listed = lanes.tolist() if lanes.ndim == 1 else None
        if listed is None or len(set(listed)) != len(listed):
            raise ValueError(f"envs must be a list of distinct integers or a mask, not {envs!r}")
        if listed and (min(listed) < 0 or max(listed) >= self.num_envs):
            raise ValueError(f"envs must lie from 0 to {self.num_envs - 1}, not {envs!r}")
        return lanes.copy(), False


def reset_rows(resetting: Array, ended: Array, envs: Index) -> Array:
    """Under "next_step", which rows of `ended`, [K] or [T, K], are resets.

    `resetting` [K] says where the row before these ended, and `envs` [K] names the columns.
    """
    resets = resetting if ended.ndim == 1 else np.concatenate([resetting[None], ended])[:-1]
    if has_true(resets & ended):
        *row, column = np.argwhere(resets & ended)[0]
        where = f" (row {row[0]})" if row else ""
        raise ValueError(
            f"terminated or truncated is set on the row after environment {envs[column]} ended"
            f"{where}, which under autoreset='next_step' is a reset; is the mode 'same_step' or "
            "'disabled'?"
        )
    return resets
