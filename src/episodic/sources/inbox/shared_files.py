"""Nameless files that processes share, and that show whether the other process is still there."""

from __future__ import annotations

import os
import select
import tempfile
import weakref
from multiprocessing import reduction
from typing import Any


class SharedFile:
    """An open file that can be passed to another process. It is closed when it is dropped."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def of_zeros(cls, size: int) -> SharedFile:
        """It does not lie in /dev/shm, which containers keep small. It is written at once, so a
        lack of space is an OSError here, and not a crash when a mapped page is first touched."""
        has_memfd = hasattr(os, "memfd_create")
        with open(os.memfd_create("mailbox"), "wb") if has_memfd else tempfile.TemporaryFile() as f:
            f.write(bytes(size))
            f.seek(0)
            return cls(os.dup(f.fileno()))

    def lock(self) -> bool:
        """Whether this process now holds the file's lock. The system releases it when the process
        ends in any way, and a forked child does not inherit it."""
        return self._try(os.F_TLOCK)

    def is_locked_elsewhere(self) -> bool:
        return not self._try(os.F_TEST)

    def _try(self, command: int) -> bool:
        try:
            os.lockf(self.descriptor, command, 0)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def has_hung_up(self) -> bool:
        """For the reading end of a pipe that nothing is written to: whether the other is closed."""
        poller = select.poll()
        poller.register(self.descriptor, select.POLLIN)
        return bool(poller.poll(0))

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (reduction.DupFd(self.descriptor),)


def _received(duplicate: Any) -> SharedFile:
    return SharedFile(duplicate.detach())


class Presence:
    """A pipe whose `reading_end` hangs up once this is closed or dropped, or its process ends."""

    def __init__(self, context: Any) -> None:
        reading_end, self._writing_end = context.Pipe(duplex=False)
        with reading_end:
            self.reading_end = SharedFile(os.dup(reading_end.fileno()))
        _presences.add(self)

    @property
    def is_closed(self) -> bool:
        return bool(self._writing_end.closed)

    def close(self) -> None:
        self._writing_end.close()


_presences: weakref.WeakSet[Presence] = weakref.WeakSet()


def _close_inherited_presences() -> None:
    """A forked child's copy would keep the pipe open after its parent has gone."""
    for presence in list(_presences):
        presence.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_presences)
