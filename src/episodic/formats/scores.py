"""Normalized scores, with D4RL's reference returns (Fu et al., 2020)."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from episodic.primitives.arrays import Array


def normalized_score(task: str | os.PathLike[str] | Mapping[str, Any], returns: Any) -> Array:
    """`100 * (returns - low) / (high - low)`, not clipped.

    `task` is a D4RL task or file name, or the metadata of a Minari dataset, which has its own.
    A name must be one that D4RL lists: "pen-binary-v0" is not scored as "pen" is.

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
        low, high = _references_of(os.fspath(task))
    scores: Array = (np.asarray(returns, np.float64) - low) / (high - low) * 100
    return scores


def _references_of(task: str) -> tuple[float, float]:
    from episodic.formats import d4rl_references  # only now, to keep `import episodic` quick

    name = d4rl_references.spelling(os.path.basename(task))
    stem = re.sub(r"\.(hdf5|h5|npz|pkl)$", "", name)
    found = d4rl_references.by_name().get(name) or d4rl_references.by_name().get(stem, set())
    if len(found) > 1:
        raise ValueError(
            f"there are no reference scores for {task!r} alone, as they differ between its "
            f"versions; add one, as in {stem}-v1"
        )
    if not found:
        raise ValueError(
            f"there are no reference scores for {task!r}; give the name of one of D4RL's tasks or "
            'files, such as "hopper", "hopper-medium-v2" or "hopper_medium-v2.hdf5"'
        )
    return next(iter(found))
