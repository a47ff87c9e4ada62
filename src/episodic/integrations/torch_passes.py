"""Counting the passes over a dataset, of which each `DataLoader` worker has only a copy."""

from __future__ import annotations

import os
import weakref
from typing import Any

from episodic.primitives.extras import needing
from episodic.primitives.process import process_token

with needing("torch"):
    import torch
    from torch.utils.data import get_worker_info

_MOST_WORKERS = 1024
_KEYS = 2**23  # an entry is `passes * _KEYS + key`, so that both are written at once
_counters: weakref.WeakSet[PassCounter] = weakref.WeakSet()


class PassCounter:
    """A table in shared memory, with an entry for each worker.

    An entry holds the number of passes begun, and a key that the workers of one pass have in
    common. A worker that missed a pass therefore still joins the others on the next one.
    """

    def __init__(self) -> None:
        self._table = torch.zeros(_MOST_WORKERS, dtype=torch.int64)
        self._owner: bytes | None = None
        _counters.add(self)

    def own(self) -> None:
        """Share the table with this process's workers alone, not with its parent or other ranks."""
        if self._owner != process_token() and get_worker_info() is None:
            self._table, self._owner = self._table.clone().share_memory_(), process_token()

    def set_next(self, number: int) -> None:
        self.own()
        self._table.fill_(number * _KEYS)

    def begin(self) -> int:
        """The number of the pass that begins now, counted from 0."""
        self.own()
        info = get_worker_info()
        # A worker's seed is the loader's seed for this pass plus the worker's id.
        worker, key = (0, 0) if info is None else (info.id, info.seed - info.id + info.num_workers)
        key %= _KEYS
        entries = self._table.tolist()
        latest: int = max(entries) // _KEYS
        joins = entries[worker] // _KEYS < latest and latest * _KEYS + key in entries
        begun = latest if joins and info is not None else latest + 1
        self._table[worker] = begun * _KEYS + key
        return begun - 1

    def __getstate__(self) -> dict[str, Any]:
        self.own()
        return {"table": self._table}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._table, self._owner = state["table"], None
        _counters.add(self)


def _before_fork() -> None:
    for counter in list(_counters):
        counter.own()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
