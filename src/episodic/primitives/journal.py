"""Changing an object in one step, whatever line an exception or a signal handler lands on.

A change is first worked out as a list of writes, without touching anything. Noting that list as
pending is the commit. Each write stores a value that is already known, so it can be repeated, and
whoever finds writes pending simply makes them all again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

from episodic.primitives.process import fork_safe_lock

Write: TypeAlias = tuple[Any, Any, Any]  # stands for `target[key] = value`
Method = TypeVar("Method", bound=Callable[..., Any])


class Journal:
    """The lock of one object, and its pending writes. Take the lock, then call `finish`.

    A key or a value must not be a view of anything that the writes change.

    >>> journal, counts = Journal(), [0, 0]
    >>> journal.commit([(counts, 0, 5), (counts, 1, 7)])
    >>> counts
    [5, 7]
    """

    __slots__ = ("_committing", "lock", "pending")

    def __init__(self) -> None:
        self.lock = fork_safe_lock()
        self.pending: Sequence[Write] = ()
        self._committing = False

    def commit(self, writes: Sequence[Write]) -> None:
        try:
            self._committing, self.pending = True, writes
            for target, key, value in writes:  # `_make`, without the call
                target[key] = value
            self._committing, self.pending = False, ()
        except BaseException:
            try:  # to finish now, since the caller may go on to reuse the arrays that it gave us
                _make(self.pending)
                self.pending = ()
            finally:
                self._committing = False
            raise

    def finish(self) -> None:
        if not self.pending:
            return
        if self._committing:
            # We are in a signal handler. The commit below us will repeat some of the writes, so
            # they stay pending until it is done.
            _make(self.pending)
        else:
            self.commit(self.pending)


def _make(writes: Sequence[Write]) -> None:
    for target, key, value in writes:
        target[key] = value


class _Caller:
    def __setitem__(self, function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        function(*arguments)


_CALLER = _Caller()


def calling(function: Callable[..., object], *arguments: Any) -> Write:
    """A write that calls a function, which must be safe to repeat."""
    return _CALLER, function, arguments


def setting(owner: object, name: str, value: Any) -> Write:
    """A write that sets an attribute."""
    return owner.__dict__, name, value


def locked(method: Method) -> Method:
    """Run a method under the lock of `self.journal`, with no writes pending."""

    def finish_and_call(self: Any, arguments: Any, options: Any) -> Any:
        self.journal.finish()
        return method(self, *arguments, **options)

    @functools.wraps(method)
    def locking(self: Any, /, *arguments: Any, **options: Any) -> Any:
        # On one line, not even a debugger can raise between the call and the lock's release.
        with self.journal.lock: return finish_and_call(self, arguments, options)  # noqa: E701  # fmt: skip

    return cast(Method, locking)
