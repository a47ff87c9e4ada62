"""What must happen when an object finds itself in another process."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any

# Whoever holds several objects' locks takes this first, so that no two wait for each other.
many_locks = threading.RLock()

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_streams: weakref.WeakSet[Any] = weakref.WeakSet()
_held: list[Any] = []
_registry = threading.RLock()
_token = os.urandom(16)


def process_token() -> bytes:
    """Names this process. Unlike a pid, it never comes round again."""
    return _token


def fork_safe_lock() -> threading.RLock:
    """A lock that a fork waits for, so that the child gets whole data and a free lock."""
    lock = threading.RLock()
    with _registry:
        _locks.add(lock)
    return lock


def reseed_after_fork(owner: Any) -> None:
    """Have `owner.reseed()` called in every forked child, so that no two repeat each other."""
    with _registry:
        _streams.add(owner)


def _before_fork() -> None:
    many_locks.acquire()
    _held.append(many_locks)
    with _registry:
        locks = [*_locks, _registry]
    for lock in locks:
        lock.acquire()
        _held.append(lock)


def _after_fork() -> None:
    for lock in [_held.pop() for _ in range(len(_held))]:
        lock.release()


def _in_child() -> None:
    global _token
    _token = os.urandom(16)
    _after_fork()
    for owner in list(_streams):
        owner.reseed()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
