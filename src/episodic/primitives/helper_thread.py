"""One helper thread for large gathers, which wait on memory: two cores fetch twice as much."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from queue import SimpleQueue

import numpy as np

from episodic.primitives.arrays import Array, Index, row_bytes
from episodic.primitives.process import process_token

Errand = Callable[[], object]

WORTH_SHARING = 3 << 20  # bytes, from which a second thread saves more than it takes to wake it
_HEAD_START = 1 << 18  # the bytes that we copy while it wakes


def take_rows(column: Array, rows: Index) -> Array:
    """`column.take(rows, 0, mode="clip")`. The helper takes part of a large one."""
    width = row_bytes(column)
    if rows.size * width < WORTH_SHARING:
        return column.take(rows, 0, None, "clip")
    flat, cut = rows.ravel(), (rows.size + _HEAD_START // width) // 2
    values = np.empty((rows.size, *column.shape[1:]), column.dtype)
    finish = share(functools.partial(column.take, flat[cut:], 0, values[cut:], "clip"))
    column.take(flat[:cut], 0, values[:cut], "clip")
    finish()
    return values.reshape(rows.shape + column.shape[1:])


def share(errand: Errand) -> Errand:
    """Offer `errand` to the helper. Call the result to finish it, or to run it if the helper has
    not begun or has failed, so that a busy machine costs no waiting and errors are raised here.

    >>> done = []
    >>> share(lambda: done.append(1))()
    >>> done
    [1]
    """
    turn, pending = threading.Lock(), [errand]

    def finish() -> None:
        with turn:
            if pending:
                pending[0]()
                pending.clear()

    with contextlib.suppress(RuntimeError):  # no thread can be started
        _errands(process_token()).put(finish)
    return finish


@functools.lru_cache(1)
def _errands(process: bytes) -> SimpleQueue[Errand]:
    """The queue of this process's helper. A fork inherits no threads, so it starts its own."""
    errands: SimpleQueue[Errand] = SimpleQueue()

    def serve() -> None:
        while True:
            with contextlib.suppress(Exception):
                errands.get()()

    threading.Thread(target=serve, name="episodic-helper", daemon=True).start()
    return errands
