"""Batches go into `jax.jit` and `lax.scan` as they are. This moves one to a device beforehand."""

from __future__ import annotations

from typing import Any

import numpy as np

from episodic.primitives.extras import needing
from episodic.sampling.sampler import Batch

with needing("jax"):
    import jax


def to_jax(batch: Batch, device: Any = None) -> Batch:
    """`jax.device_put`, but it refuses integers that JAX would silently wrap around."""
    for path, leaf in jax.tree_util.tree_leaves_with_path(batch):
        narrow = jax.dtypes.canonicalize_dtype(leaf.dtype)
        if (
            leaf.dtype.kind in "iu"
            and narrow != leaf.dtype
            and not np.array_equal(leaf.astype(narrow), leaf)
        ):
            raise ValueError(
                f"batch{jax.tree_util.keystr(path)} does not fit in {narrow}; "
                "keep it on the host, or set jax_enable_x64"
            )
    moved: Batch = jax.device_put(batch, device)
    return moved
