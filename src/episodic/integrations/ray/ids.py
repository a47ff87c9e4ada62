"""Step ids over all shards. From the highest bits on: an incarnation, a shard, and its own id.

A shard that restarts gives its own ids to other steps, so each of its lives, an incarnation, has a
number. The id holds that number's remainder, which is never 0 as it is in a plain buffer's ids.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from episodic.primitives.arrays import Array, Index, has_true
from episodic.primitives.checks import as_integers

_OWN_BITS, _SHARD_BITS, _INCARNATION_BITS = 40, 10, 13
MOST_SHARDS = 1 << _SHARD_BITS


def first_id(shard: int, incarnation: int) -> int:
    """What a shard adds to its own ids.

    >>> int(shards_of(np.array(first_id(shard=3, incarnation=7) + 12)))
    3
    """
    remainder = 1 + incarnation % ((1 << _INCARNATION_BITS) - 1)
    return (remainder << _SHARD_BITS | shard) << _OWN_BITS


def shards_of(ids: Index) -> Index:
    return ids >> _OWN_BITS & (MOST_SHARDS - 1)


def own_ids(ids: Index, first: int) -> tuple[Index, Array]:
    """The ids less `first`, and the mask of those that this incarnation of this shard gave out."""
    own = ids - first
    return own, own >> _OWN_BITS == 0


def checked_ids(given: Any, num_shards: int) -> Index:
    """A copy of ids that came from a sharded buffer's batches, or are -1."""
    ids = as_integers("ids", given)
    is_foreign = (ids < 1 << (_OWN_BITS + _SHARD_BITS)) | (shards_of(ids) >= num_shards)
    is_foreign &= ids != -1
    if has_true(np.asarray(is_foreign)):
        raise ValueError(
            f"the id {ids[is_foreign].flat[0]} was never issued; use the ids of a batch, and keep "
            "them as int64, which JAX narrows to int32"
        )
    return ids.copy()
