"""How much memory there is, so that what cannot fit is refused before it is allocated."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator


class TooLargeError(ValueError, MemoryError):
    """A size that was asked for cannot fit in memory."""


def require_memory(needed: int, what: str, advice: str) -> None:
    """Refuse `what` if its `needed` bytes cannot fit. `advice` says what to do about it."""
    if needed > memory_size():
        printable = min(needed, 1 << 100)  # a larger number might overflow a float
        raise TooLargeError(
            f"{what} needs {describe_bytes(printable)}, and memory holds "
            f"{describe_bytes(memory_size())}; {advice}"
        )


def memory_size() -> float:
    """The bytes that this process may use: the machine's, or less under a limit of any kind."""
    if not hasattr(os, "sysconf"):
        return math.inf  # Windows commits memory as it allocates, so it refuses by itself
    import resource

    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *control_group_limits()]
    sizes += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min(size for size in sizes if size != resource.RLIM_INFINITY)


def control_group_limits(
    membership: str = "/proc/self/cgroup", root: str = "/sys/fs/cgroup"
) -> Iterator[int]:
    """The memory limits of this process's control group on Linux, and of each group above it."""
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # version 2
            top, name = root, "memory.max"
        elif "memory" in controllers.split(","):
            top, name = f"{root}/memory", "memory.limit_in_bytes"
        else:
            continue
        parts = group.rstrip("/").split("/")
        for depth in range(1, len(parts) + 1):
            limit = _read("/".join([top, *parts[1:depth], name])).strip()
            if limit.isdigit():
                yield int(limit)


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, errors="surrogateescape") as file:
        return file.read()
    return ""


def describe_bytes(count: float) -> str:
    """A size for a message.

    >>> describe_bytes(3 << 29)
    '1,610,612,736 bytes (1.5 GiB)'
    """
    return f"{int(count):,} bytes ({count / 2**30:,.1f} GiB)"
