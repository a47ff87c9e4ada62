"""Normalized scores, with D4RL's reference returns (Fu et al., 2020)."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from episodic.primitives.arrays import Array

REFERENCES = {
    "halfcheetah": (-280.178953, 12135.0),
    "hopper": (-20.272305, 3234.3),
    "walker2d": (1.629008, 4592.3),
    "ant": (-325.6, 3879.7),
    "antmaze": (0.0, 1.0),
    "kitchen": (0.0, 4.0),
    "pen": (96.262799, 3076.8331017826877),
    "hammer": (-274.856578, 12794.134825156867),
    "door": (-56.512833, 2880.5693087298737),
    "relocate": (-6.425911, 4233.877797728884),
    "maze2d-umaze-v1": (23.85, 161.86),
    "maze2d-medium-v1": (13.13, 277.39),
    "maze2d-large-v1": (6.7, 273.99),
    "maze2d-umaze-dense-v1": (68.537689, 193.66285642381482),
    "maze2d-medium-dense-v1": (44.264742, 297.4552547777125),
    "maze2d-large-dense-v1": (30.569041, 303.4857382709002),
}


def normalized_score(task: str | Mapping[str, Any], returns: Any) -> Array:
    """`100 * (returns - low) / (high - low)`, not clipped.

    `task` is a D4RL task or file name, or the metadata of a Minari dataset, which has its own.

    >>> float(normalized_score("hopper-medium-v2", 3234.3))
    100.0
    """
    if isinstance(task, Mapping):
        if "ref_min_score" not in task or "ref_max_score" not in task:
            raise ValueError(
                'the metadata has no reference scores; give a task name, such as "hopper"'
            )
        low, high = task["ref_min_score"], task["ref_max_score"]
    else:
        low, high = REFERENCES[_task_of(task)]
    scores: Array = (np.asarray(returns, np.float64) - low) / (high - low) * 100
    return scores


def _task_of(name: str) -> str:
    words = re.split(r"[-_.]", name.lower())
    if words[0] == "maze2d" and "v1" in words:
        task = "-".join([*words[:2], *["dense"] * ("dense" in words), "v1"])
    else:
        task = words[0]
    if task not in REFERENCES:
        raise ValueError(
            f"there are no reference scores for {name!r}; the tasks are {', '.join(REFERENCES)}"
        )
    return task
