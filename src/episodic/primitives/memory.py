"""How much memory there is, so that what cannot fit is refused before it is allocated."""

from __future__ import annotations

import contextlib
import math
import os

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class TooLargeError(ValueError, MemoryError):
    """A size that was asked for cannot fit in memory."""


def memory_size() -> float:
    """The bytes of the machine, or of the container if that is less."""
    if not hasattr(os, "sysconf"):
        return math.inf  # Windows commits memory as it allocates, so it refuses by itself
    size = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for limit in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError), open(limit) as file:
            size = min(size, int(file.read()))
    return size


def describe_bytes(count: float) -> str:
    """
    >>> describe_bytes(3 << 29)
    '1,610,612,736 bytes (1.5 GiB)'
    """
    return f"{int(count):,} bytes ({count / 2**30:,.1f} GiB)"
