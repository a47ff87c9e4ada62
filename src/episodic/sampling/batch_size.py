"""How large a batch is, so that one which cannot fit is refused before it is allocated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from episodic.primitives.checks import whole_number
from episodic.primitives.memory import require_memory
from episodic.sampling.views.base import Leaf
from episodic.storage import reading
from episodic.storage.store import Store

WORTH_CHECKING = 1 << 26  # bytes, below which a batch fits on any machine
INDEX_BYTES = 24  # about what the indices of one row take while a batch is read


def checked_shape(batch_size: Any) -> tuple[int, ...]:
    sizes = batch_size if isinstance(batch_size, tuple | list) and batch_size else (batch_size,)
    return tuple(whole_number("batch_size", size) for size in sizes)


def bytes_per_anchor(store: Store, leaves: Sequence[Leaf]) -> int:
    total = INDEX_BYTES * max((leaf.length for leaf in leaves), default=1)
    for _, column, length in leaves:
        total += length * column.row_bytes
        if column.path is not None and column.path in store.decoders:
            blank_keys = np.zeros_like(store.columns[column.path][:1])
            total += length * reading.decoded(store, column.path, [blank_keys])[0].nbytes
    return total


def require_memory_for_batch(anchors: int, needed: int) -> None:
    if needed > WORTH_CHECKING:
        advice = "draw a smaller batch, or read fewer steps or fields for each anchor"
        require_memory(needed, f"a batch of {anchors:,}", advice)
