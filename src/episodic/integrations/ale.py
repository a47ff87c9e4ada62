"""Lost lives in ALE's vector environment.

With `life_loss_info=True` it sets `terminated` at a lost life and plays on. The environment does
not show that option, but its info tells when each game began, and so whether there was a reset.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import Array
from episodic.primitives.nest import Nest


class LifeLosses:
    """Follows the rows of one vector environment, to tell a lost life from a finished game."""

    def __init__(self) -> None:
        self._first_frames: Array | int = -1  # of each environment's game
        self._terminated: Array | bool = False  # on the latest row

    def note_reset(self, info: Any) -> None:
        first_frames = _first_frames(info)
        self._terminated = self._terminated & (first_frames == self._first_frames)
        self._first_frames = first_frames

    def without_reset(self, terminated: Array, info: Any) -> tuple[Array, Array]:
        """Take note of a row. Of the environments whose game has gone on, return those that had
        `terminated` on the row before, and those that have it on this one."""
        first_frames = _first_frames(info)
        same_game = first_frames == self._first_frames
        ended_before = same_game & self._terminated
        self._first_frames, self._terminated = first_frames, terminated.copy()
        return ended_before, same_game & terminated

    @staticmethod
    def with_final_obs(info: Any, obs: Nest, envs: Array) -> Any:
        """`info` with `obs` as the final observation of the mask `envs`, which ALE leaves unset."""
        finals = (
            [entry.get("final_obs") for entry in info]
            if isinstance(info, list)
            else list(info["final_obs"])
        )
        for env in envs.nonzero()[0]:
            finals[env] = nest.map_leaves(lambda leaf, env=env: leaf[env], obs)  # type: ignore[misc]
        return {"final_obs": finals}


def _first_frames(info: Any) -> Array:
    if isinstance(info, list):
        return np.array([entry["frame_number"] - entry["episode_frame_number"] for entry in info])
    return np.asarray(info["frame_number"] - info["episode_frame_number"])
