"""Holding several locks at once, and what must happen to objects when the process forks."""

from __future__ import annotations

import functools
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

Result = TypeVar("Result")
TakeLock: TypeAlias = Callable[[Any], None]

_WAIT_SECONDS = 0.05  # for one more lock, while others are held
_NO_TIMEOUT = -1

# Weak references. A WeakSet would forget them in Python code, which swallows a Ctrl-C.
_locks: set[weakref.ref[Any]] = set()
_to_reseed: set[weakref.ref[Any]] = set()
_registry_lock = threading.RLock()
_held_for_fork: dict[int, list[Any]] = {}  # by the thread that forks
_modules_at_last_hook = 0
_token = os.urandom(16)


def process_token() -> bytes:
    """Names this process. Unlike a pid, it never comes round again."""
    return _token


def fork_safe_lock() -> threading.RLock:
    """A lock that a fork waits for, so that the child gets whole data and a free lock."""
    lock = threading.RLock()
    with _registry_lock:
        _locks.add(weakref.ref(lock, _locks.discard))
    return lock


def reseed_after_fork(owner: Any) -> None:
    """Have `owner.reseed()` called in every forked child, so that no two repeat each other."""
    _to_reseed.add(weakref.ref(owner, _to_reseed.discard))


# Several locks


def with_locks(work: Callable[[TakeLock], Result]) -> Result:
    """Run `work(take)`. Each `take(lock)` holds that lock until the work ends.

    No order of locks can rule out a deadlock, since a signal handler starts with whichever lock
    it interrupted. So if a lock stays busy, all are released and the work starts again.

    >>> with_locks(lambda take: take(fork_safe_lock()) or "done")
    'done'
    """
    _put_fork_hook_first()
    held: list[Any] = []
    try:
        result = _run_until_locked(work, held)
        _release(held)
    except BaseException:
        _release(held)
        raise
    return result


class _BusyError(Exception):
    """Its argument is a lock that another thread holds."""


def _run_until_locked(work: Callable[[TakeLock], Result], held: list[Any]) -> Result:
    def take(lock: Any, timeout: float = _WAIT_SECONDS) -> None:
        count = len(held)
        # One call into C acquires the lock and notes it, so no interrupt can come between.
        held.extend(filter(operator.methodcaller("acquire", timeout=timeout), [lock]))
        if len(held) == count:
            raise _BusyError(lock)

    while True:
        try:
            return work(take)
        except _BusyError as busy:
            _release(held)
            take(busy.args[0], _NO_TIMEOUT)


def _release(held: list[Any]) -> None:
    """Empty the list and release its locks, in one call into C."""
    list(map(operator.methodcaller("release"), map(held.pop, [-1] * len(held))))


# Forks


def _put_fork_hook_first() -> None:
    """Have a fork wait for our locks before it takes those of other libraries.

    h5py and `logging` take their own lock before a fork, and a thread that holds ours may need
    theirs. The latest hook runs first, so ours is registered again after any import.
    """
    global _modules_at_last_hook
    if hasattr(os, "register_at_fork") and len(sys.modules) > _modules_at_last_hook:
        os.register_at_fork(before=_before_fork)
        _modules_at_last_hook = len(sys.modules)


def _alive(references: set[weakref.ref[Any]]) -> list[Any]:
    return [target for reference in references.copy() if (target := reference()) is not None]


def _take_every_lock(take: TakeLock) -> None:
    take(_registry_lock)
    for lock in _alive(_locks):
        take(lock)


def _before_fork() -> None:
    held = _held_for_fork.setdefault(threading.get_ident(), [])
    if not held:
        _run_until_locked(_take_every_lock, held)


def _after_fork() -> None:
    _release(_held_for_fork.pop(threading.get_ident(), []))


def _in_child() -> None:
    global _token
    _token = os.urandom(16)
    _after_fork()
    _held_for_fork.clear()
    if sys.version_info < (3, 12):
        _free_cached_properties()
    for owner in _alive(_to_reseed):
        owner.reseed()


def _free_cached_properties() -> None:
    """Before Python 3.12, all instances share a `cached_property`'s lock. A thread that was in one
    at the fork, say to open a file, would hold it in the child for ever."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("episodic.")]
    values = (value for module in modules for value in vars(module).values())
    for kind in {value for value in values if isinstance(value, type)}:
        for attribute in vars(kind).values() if kind.__module__.startswith("episodic.") else ():
            if isinstance(attribute, functools.cached_property):
                vars(attribute)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
