"""Decoding on several threads, which pays because the codecs release the interpreter's lock."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from episodic.primitives.process import process_token

Task = Callable[[], object]
_MOST_THREADS = 8


def num_threads() -> int:
    """The threads that decode, with the caller's: one for each core that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


def run_all(tasks: Sequence[Task]) -> None:
    """Run the tasks here and on helper threads. The caller takes whatever no helper has begun,
    and repeats what failed there, so a busy machine costs no waiting and errors are raised here.

    >>> done = []
    >>> run_all([lambda: done.append(1), lambda: done.append(2)])
    >>> sorted(done)
    [1, 2]
    """
    pending = dict(enumerate(tasks))
    locks = [threading.Lock() for _ in tasks]
    unclaimed = iter(range(len(tasks)))

    def finish(number: int) -> None:
        with locks[number]:
            if task := pending.get(number):
                task()
                pending.pop(number, None)

    def claim_tasks() -> None:
        for number in unclaimed:
            finish(number)

    try:
        with contextlib.suppress(RuntimeError):  # no thread can be started
            for helper in range(min(num_threads(), len(tasks)) - 1):
                _helper(process_token(), helper).put(claim_tasks)
        claim_tasks()
        for number in range(len(tasks)):
            finish(number)
    finally:
        pending.clear()


@functools.lru_cache(_MOST_THREADS)
def _helper(process: bytes, number: int) -> SimpleQueue[Task]:
    """The queue of one helper. A fork inherits no threads, so each process starts its own."""
    queue: SimpleQueue[Task] = SimpleQueue()
    threading.Thread(target=_serve, args=[queue], name="episodic-decoder", daemon=True).start()
    return queue


def _serve(queue: SimpleQueue[Task]) -> None:
    while True:
        with contextlib.suppress(Exception):
            queue.get()()
