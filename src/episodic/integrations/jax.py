"""Batches go into `jax.jit` and `lax.scan` as they are. This moves one to a device beforehand."""

from __future__ import annotations

from typing import Any

import numpy as np

from episodic.integrations.leaves import converted, is_text
from episodic.primitives.arrays import Array
from episodic.primitives.extras import needing

with needing("jax"):
    import jax


def to_jax(batch: Any, device: Any = None) -> Any:
    """`jax.device_put`, but it refuses numbers that do not fit in JAX's 32 bits.

    Text stays as it is, and a `Ragged` becomes the named tuple `(values, offsets)`.
    """

    def checked(path: Any, leaf: Any) -> Any:
        return leaf if isinstance(leaf, jax.Array) else converted(leaf, lambda x: _fitted(path, x))

    leaves, structure = jax.tree.flatten(jax.tree_util.tree_map_with_path(checked, batch))
    numbers = {place: leaf for place, leaf in enumerate(leaves) if not is_text(leaf)}
    for place, moved in jax.device_put(numbers, device).items():  # one call is the fastest
        leaves[place] = moved
    return jax.tree.unflatten(structure, leaves)


def _fitted(path: Any, array: Array) -> Array:
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if narrow == array.dtype:
        return array
    with np.errstate(over="ignore"):
        fitted = array.astype(narrow)
    changed = fitted != array if array.dtype.kind in "iu" else np.isinf(fitted) != np.isinf(array)
    if changed.any():
        raise ValueError(
            f"batch{jax.tree_util.keystr(path)} does not fit in {narrow}; "
            "keep it on the host, or set jax_enable_x64"
        )
    return fitted
