"""Spreading work over the cores, from any thread and at any point in a program's life."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from episodic.primitives.helper_thread import num_threads

Item = TypeVar("Item")


def in_threads(work: Callable[[Item], None], items: Iterable[Item]) -> None:
    """Call `work` on each item, where it releases the interpreter's lock, as inflating does.

    Only the calling thread iterates over `items`, and it stays a few items ahead at most. It also
    works whenever the others are busy, so all is done even if no thread can start, as at exit.
    """
    count = num_threads() - 1
    waiting: queue.SimpleQueue[tuple[Item] | None] = queue.SimpleQueue()
    errors: list[BaseException] = []

    def serve() -> None:
        while task := waiting.get():
            try:
                if not errors:
                    work(*task)
            except BaseException as error:
                errors.append(error)

    threads = []
    try:
        with contextlib.suppress(RuntimeError):  # no thread can be started
            for _ in range(count):
                thread = threading.Thread(target=serve, daemon=True)
                thread.start()
                threads.append(thread)
        for item in items:
            if errors:
                break
            if waiting.qsize() < 2 * len(threads):
                waiting.put((item,))
            else:
                work(item)
    finally:
        for _ in range(count):
            waiting.put(None)
        for thread in threads:
            thread.join()
    if errors:
        raise errors[0]
