"""Whether an episode's last row is a step, or holds only its final observation.

The standard says the latter, and many robot datasets do the former.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index, offsets_of, row_bytes
from episodic.primitives.nest import Path
from episodic.storage.frames.column import FrameColumn

CHOICES = ("step", "final_obs")
TELLING_FIELDS = ("is_last", "action", "reward")
_WORTH_MOVING = 2048  # bytes of a run of rows
_ADVICE = (
    'Pass last_row="step" if that action was really taken, as in most robot datasets: every row is '
    'then a step, and final observations are unknown. Pass last_row="final_obs" if the row holds '
    "only the final observation, as the RLDS standard says: its action and reward are then dropped"
)


class _LastRows:
    """What is set in the last rows of episodes of `rows` [E] rows."""

    def __init__(self, columns: Mapping[Path, Any], rows: Index) -> None:
        last = rows.cumsum()[rows > 0] - 1
        actions = nest.under(columns, "action")
        # Writers often leave a switch, such as a gripper's, as it was, and clear only the motion.
        motions = {path: action for path, action in actions.items() if action.dtype.kind == "f"}
        self.flagged = _is_set(nest.under(columns, "is_last"), last)
        self.acted = _is_set(motions or actions, last)
        self.rewarded = _is_set(nest.under(columns, "reward"), last)

    def allowed(self) -> str:
        if self.flagged.all() and not (self.acted | self.rewarded).any():
            return "final_obs"
        if not self.flagged.any():
            return "step"
        raise self.unsettled()

    def unsettled(self, more: str = "") -> ValueError:
        return ValueError(
            f"it does not settle what an episode's last row is: of the {len(self.flagged):,} "
            f"looked at, {self.flagged.sum():,} have is_last, {self.acted.sum():,} an action and "
            f"{self.rewarded.sum():,} a reward{more}. {_ADVICE}"
        )


def allowed_by(columns: Mapping[Path, Any], rows: Index) -> str:
    """The only choice that these episodes, of `rows` [E] rows, leave open."""
    return _LastRows(columns, rows).allowed()


def told_from(columns: Mapping[Path, Any], rows: Index, first_says: str | None) -> str:
    """The choice that these episodes settle. It must be what the dataset's first record allows."""
    last = _LastRows(columns, rows)
    if not rows.any():
        return first_says or "step"
    choice = last.allowed()
    if choice == "step" and not last.acted.any():
        raise last.unsettled()
    if first_says not in (None, choice):
        raise last.unsettled(", unlike the dataset's first record")
    return choice


def _is_set(columns: Mapping[Path, Any], rows: Index) -> Array:
    """Whether each of these rows holds any number but zero and NaN."""
    found = np.zeros(len(rows), bool)
    for column in columns.values():
        if column.dtype.kind in "biuf":
            values = column[rows]
            found |= ((values != 0) & (values == values)).any(tuple(range(1, values.ndim)))
    return found


def without_final_rows(
    columns: Mapping[Path, Any], rows: Index
) -> tuple[dict[Path, Any], dict[Path, Any]]:
    """The steps of episodes of `rows` [E] rows, and the final rows of those that have a step.

    Arrays are changed in place. A step is terminated if the row after it is terminal.
    """
    offsets = offsets_of(rows)
    firsts, lasts = offsets[:-1][rows > 0], offsets[1:][rows > 0] - 1
    final_rows = lasts[lasts > firsts]
    steps: dict[Path, Any] = {}
    finals: dict[Path, Any] = {}
    for path, column in columns.items():
        spare_rows = firsts if path == ("terminated",) else lasts
        if isinstance(column, FrameColumn):
            finals[path] = column.chosen(final_rows)
            steps[path] = column.with_keys(np.delete(column.keys, spare_rows, 0))
        else:
            finals[path] = column.take(final_rows, 0)
            steps[path] = _without_rows(column, spare_rows)
    return steps, finals


def _without_rows(column: Array, rows: Index) -> Array:
    """`np.delete`, for sorted rows. Long runs are moved up in place, so nothing is held twice."""
    if column.nbytes <= _WORTH_MOVING * len(rows):
        return np.delete(column, rows, 0)
    data, size = column.reshape(-1).view(np.uint8).data, row_bytes(column)
    bounds = [*(rows * size).tolist(), column.nbytes]
    filled = bounds[0]
    for gap, stop in itertools.pairwise(bounds):
        run = data[gap + size : stop]
        data[filled : filled + len(run)] = run
        filled += len(run)
    return column[: len(column) - len(rows)]
