"""One episode as RLDS steps, in which the final observation is a step of its own."""

from __future__ import annotations

import numpy as np

from episodic.primitives import nest
from episodic.primitives.nest import Nest


def rlds_episode(episode: dict[str, Nest]) -> dict[str, Nest]:
    """The `steps` of an episode of T rows: T + 1, or T if it is truncated at an unknown place."""
    fields = dict(episode)
    final, terminated = fields.pop("final_obs"), fields.pop("terminated")
    del fields["truncated"]
    count = len(terminated) + bool(terminated[-1] or final is not None)
    finals = {} if final is None else nest.flatten(final, ("obs",))
    fields["discount"] = np.where(terminated, np.float32(0), fields.get("discount", np.float32(1)))

    steps = {}
    for path, column in nest.flatten(fields).items():
        values = np.zeros((count, *column.shape[1:]), column.dtype)
        values[: len(column)] = column
        if path in finals:
            values[-1] = finals[path]
        steps[("observation", *path[1:]) if path[0] == "obs" else path] = values
    timesteps = np.arange(count)
    return nest.unflatten(steps) | {
        "is_first": timesteps == 0,
        "is_last": timesteps == count - 1,
        "is_terminal": np.append(False, terminated)[:count],
    }
