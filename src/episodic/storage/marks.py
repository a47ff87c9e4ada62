"""One byte for each row, saying what follows it. The flags of a batch are read from it.

The values are ordered so that each question is one comparison.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from episodic.primitives.arrays import Array, Index, constant
from episodic.primitives.nest import Path

PLAIN = 0  # the episode goes on in the next row
TERMINAL = 1  # the same, though `terminated` is set (only in datasets)
TERMINATED = 3  # the episode's last step
TRUNCATED = 4  # the episode's last step
LOST = 6  # truncated, with an unknown final observation: the step has no `next_obs`
UNSTORED = 8  # not a step

# By mark, the rows that a step takes in its lane's stream: its own, then any final observation.
STREAM_ROWS = np.ones(UNSTORED + 1, np.int64)
STREAM_ROWS[[TERMINATED, TRUNCATED]] = 2

_ONE, _ENDS, _TRUNCATED = (constant(mark, np.uint8) for mark in (1, TERMINATED, TRUNCATED))
_IF_KNOWN: Array = np.array([TRUNCATED, TERMINATED], np.uint8)  # by whether it terminated
_IF_UNKNOWN: Array = np.array([LOST, TERMINATED], np.uint8)
_BOOL = np.dtype(bool)


def terminated(marks: Array) -> Array:
    flags: Array = (marks & _ONE).view(_BOOL)
    return flags


def truncated(marks: Array) -> Array:
    return marks >= _TRUNCATED


def ends(marks: Array) -> Array:
    """Where the next row does not hold the next step."""
    return marks >= _ENDS


def end_marks(is_terminated: Array, known: Array | bool) -> Array:
    """The marks of episodes' last steps."""
    if isinstance(known, bool):
        return (_IF_KNOWN if known else _IF_UNKNOWN).take(is_terminated)
    return np.where(known, _IF_KNOWN.take(is_terminated), _IF_UNKNOWN.take(is_terminated))


def of_steps(
    is_terminated: Array, offsets: Index, end: Array, after_terminal: Array | None
) -> Array:
    """The marks [S] of episodes that each have a step, from the marks `end` of their last steps.

    `after_terminal` [E] says that the step before an episode's first stored one was terminal.
    """
    row_marks = is_terminated.astype(np.uint8)
    row_marks[offsets[1:] - 1] = end
    return row_marks


def follows_terminal(row_marks: Array, rows: Index) -> Array:
    """Whether the step before each of `rows`, in the same episode, had `terminated` set."""
    flags: Array = row_marks[rows - 1] == TERMINAL
    return flags


def all_plain(marks: Array) -> bool:
    return marks.tobytes() == bytes(marks.size)


FLAGS: dict[Path, Callable[[Array], Array]] = {
    ("terminated",): terminated,
    ("truncated",): truncated,
}
