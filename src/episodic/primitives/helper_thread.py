"""Helper threads. Large gathers wait on memory and use one; decoding uses one for each core."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import TypeVar

import numpy as np

from episodic.primitives.arrays import Array, Index, row_bytes
from episodic.primitives.process import process_token

Result = TypeVar("Result")

WORTH_SHARING = 3 << 20  # bytes, from which a second thread saves more than it takes to wake it
_HEAD_START = 1 << 18  # the bytes that we copy while it wakes
_MOST_THREADS = 8


def num_threads() -> int:
    """The threads worth using, with the caller's: one for each core that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


def share(task: Callable[[], object], helper: int = 0) -> Callable[[], None]:
    """Offer `task` to a helper. Call the result once, to finish it, or to run it if the helper
    has not begun or has failed, so that a busy machine costs no waiting and errors are raised here.

    >>> done = []
    >>> share(lambda: done.append(1))()
    >>> done
    [1]
    """
    turn, pending = threading.Lock(), [task]

    def offer() -> None:
        if turn.acquire(blocking=False):
            with contextlib.suppress(Exception):
                pending[0]()
                pending.clear()
            turn.release()

    def finish() -> None:
        turn.acquire()  # waits for the helper, or keeps it from starting
        if pending:
            pending.pop()()

    with contextlib.suppress(RuntimeError):  # no thread can be started
        _offers(process_token(), helper).put(offer)
    return finish


def run_shared(tasks: Sequence[Callable[[], Result]], threads: int = 2) -> list[Result]:
    """The result of each task. We work from the first on, and the helpers from the last back.

    >>> run_shared([lambda: 1, lambda: 2])
    [1, 2]
    """
    waiting = deque(range(len(tasks)))
    results: dict[int, Result] = {}

    def work(next_number: Callable[[], int]) -> None:
        while True:
            try:
                number = next_number()
            except IndexError:
                return
            results[number] = tasks[number]()

    from_the_back, helpers = functools.partial(work, waiting.pop), min(threads, len(tasks)) - 1
    try:
        finishers = [share(from_the_back, helper) for helper in range(helpers)]
        work(waiting.popleft)
    finally:
        waiting.clear()  # after an error, the helpers begin nothing more
    for finish in finishers:
        finish()
    return [results[at] if at in results else task() for at, task in enumerate(tasks)]


def run_on_every_core(tasks: Sequence[Callable[[], object]]) -> None:
    """For codecs, which release the interpreter's lock. Errors are raised here."""
    run_shared(tasks, num_threads())


def take_rows(column: Array, rows: Index) -> Array:
    """`column.take(rows, 0, mode="clip")`. The helper takes part of a large one."""
    width = row_bytes(column)
    if rows.size * width < WORTH_SHARING:
        return column.take(rows, 0, None, "clip")
    flat, cut = rows.ravel(), (rows.size + _HEAD_START // width) // 2
    values = np.empty((rows.size, *column.shape[1:]), column.dtype)
    halves = (slice(cut), slice(cut, None))
    run_shared([functools.partial(column.take, flat[at], 0, values[at], "clip") for at in halves])
    return values.reshape(rows.shape + column.shape[1:])


@functools.lru_cache(_MOST_THREADS)
def _offers(process: bytes, helper: int) -> SimpleQueue[Callable[[], None]]:
    """The queue of one helper. A fork inherits no threads, so each process starts its own."""
    offers: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def serve() -> None:
        while True:
            offers.get()()

    threading.Thread(target=serve, name="episodic-helper", daemon=True).start()
    return offers
