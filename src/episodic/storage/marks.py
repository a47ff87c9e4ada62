"""One byte for each row, saying what follows it. The flags of a batch are read from it.

The values are ordered so that each question is one comparison. Code outside `storage` asks these
questions, and never looks at the numbers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, constant
from episodic.primitives.nest import Path

PLAIN = 0  # the episode goes on in the next row
TERMINAL = 1  # the same, though `terminated` is set (only in episodes that came from a dataset)
TERMINATED = 5  # the episode's last step
TRUNCATED = 8  # the episode's last step
LOST = 12  # truncated, with an unknown final observation: the step has no `next_obs`
UNSTORED = 16  # not a step

# Added to the mark of the row after a TERMINAL one, which so remembers it when that is evicted.
_FOLLOWS_TERMINAL = 2

_TERMINAL, _FOLLOWS, _ENDS, _TRUNCATED, _LOST, _UNSTORED = (
    constant(mark, np.uint8)
    for mark in (TERMINAL, _FOLLOWS_TERMINAL, TERMINATED, TRUNCATED, LOST, UNSTORED)
)
_IF_KNOWN: Array = np.array([TRUNCATED, TERMINATED], np.uint8)  # by whether it terminated
_IF_UNKNOWN: Array = np.array([LOST, TERMINATED], np.uint8)
_EVERY_MARK = np.arange(UNSTORED + 1, dtype=np.uint8)
_BOOL = np.dtype(bool)


# Making marks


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
    row_marks[np.flatnonzero(row_marks == _TERMINAL) + 1] |= _FOLLOWS
    if after_terminal is not None:
        row_marks[offsets[:-1][after_terminal]] |= _FOLLOWS
    return row_marks


# Questions about each row


def terminated(marks: Array) -> Array:
    flags: Array = (marks & _TERMINAL).view(_BOOL)
    return flags


def truncated(marks: Array) -> Array:
    return marks >= _TRUNCATED


def ends(marks: Array) -> Array:
    """Where the next row does not hold the next step."""
    return marks >= _ENDS


def goes_on(marks: Array) -> Array:
    """Where a return goes on to the next step: the episode does, and `terminated` is not set."""
    flags: Array = (marks | _FOLLOWS) == _FOLLOWS
    return flags


def stored(marks: Array) -> Array:
    return marks < _UNSTORED


def has_next_obs(marks: Array) -> Array:
    return marks < _LOST


def has_final_row(marks: Array) -> Array:
    """Where a final observation follows the step in its lane's stream."""
    flags: Array = ends(marks) & has_next_obs(marks)
    return flags


def is_last(marks: Array) -> Array:
    """Where the step is its episode's last row in the stream, having no final observation."""
    return marks >= _LOST


def is_open(end: Array) -> Array:
    """By the mark of an episode's last step."""
    return end < _ENDS


def after_terminal(marks: Array) -> Array:
    """Whether the step before, in the same episode, had `terminated` set."""
    flags: Array = (marks & _FOLLOWS) == _FOLLOWS
    return flags


def table_of(function: Callable[[Array], Any], dtype: Any) -> Array:
    """What a function of marks gives for each mark. Its `take` then does the same in one step."""
    return np.asarray(function(_EVERY_MARK), dtype)


FLAGS: dict[Path, Callable[[Array], Array]] = {
    ("terminated",): terminated,
    ("truncated",): truncated,
}

# By mark, the rows that a step takes in its lane's stream: its own, then any final observation.
STREAM_ROWS = table_of(lambda marks: 1 + has_final_row(marks), INT)


# Questions about all rows, which search the bytes: on a batch, that is much faster than NumPy.


def all_plain(marks: Array) -> bool:
    """Whether no row has a flag, an end, or anything else that needs care."""
    return marks.tobytes() == bytes(marks.size)


def all_stored(marks: Array) -> bool:
    return UNSTORED not in marks.tobytes()


def all_have_next_obs(marks: Array) -> bool:
    found = marks.tobytes()
    return not (UNSTORED in found or LOST in found or LOST + _FOLLOWS_TERMINAL in found)
