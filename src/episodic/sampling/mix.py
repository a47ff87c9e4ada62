"""Batches made of several samplers' batches, such as half offline and half online."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index
from episodic.primitives.checks import as_weights, checked_generator
from episodic.primitives.nest import Path
from episodic.primitives.ragged import Ragged
from episodic.primitives.state import Saveable, State
from episodic.sampling.batch_reader import reshaped
from episodic.sampling.batch_size import INDEX_BYTES, checked_shape, require_memory_for_batch
from episodic.sampling.prioritized import Prioritized
from episodic.sampling.sampler import Batch, Sampler, Shape
from episodic.sampling.views.base import name_clash


class Mix(Saveable):
    """Gives each sampler its share of every batch, interleaved, and adds "source" [B].

    A share that is not a whole number of rows is rounded up or down at random, so that it is
    exact on average. Fields whose dtypes differ get one that holds both.
    """

    def __init__(self, samplers: Sequence[Sampler], weights: Any = None) -> None:
        self.samplers = list(samplers)
        if not self.samplers or not all(isinstance(one, Sampler) for one in self.samplers):
            raise TypeError("Mix takes a list of at least one Sampler")
        if any(isinstance(sampler.by, Prioritized) for sampler in self.samplers):
            raise ValueError("Mix takes no prioritized samplers, whose ids would collide in update")
        count = len(self.samplers)
        self._weights = as_weights("weights", np.ones(count) if weights is None else weights, count)
        self._cumulative = self._weights.cumsum() / self._weights.sum()
        self._layouts: dict[tuple[int, ...], tuple[Index, list[Index]]] = {}

    def can_sample(self) -> bool:
        return all(one.can_sample() for one, weight in zip(self.samplers, self._weights) if weight)

    def sample(self, batch_size: Shape, *, rng: np.random.Generator | None = None) -> Batch:
        shape = checked_shape(batch_size)
        source, places = self._layouts.get(shape) or self._layout(
            shape, checked_generator(rng, self.samplers[0].rng)
        )
        drawn = [(one, at) for one, at in zip(self.samplers, places) if len(at)]
        parts = [nest.flatten(one.sample(len(at), rng=rng)) for one, at in drawn]
        for part in parts[1:]:
            if part.keys() != parts[0].keys():
                nest.require_same_paths(parts[0], part, "one sampler of the Mix (see fields=)")
        if nest.under(parts[0], "source"):
            raise name_clash("source")
        batch: dict[Any, Any] = {"source": source.reshape(shape).copy()}
        padded = set.intersection(*(one.padded_paths() for one, _ in drawn))
        places = [at for _, at in drawn]
        for path in parts[0]:
            merged = merge_leaf(path, [part[path] for part in parts], places, path in padded)
            batch[path] = merged if len(shape) == 1 else reshaped(merged, shape)
        return nest.unflatten(batch)

    def _layout(
        self, shape: tuple[int, ...], rng: np.random.Generator
    ) -> tuple[Index, list[Index]]:
        """The sampler of each row, and the rows of each sampler."""
        require_memory_for_batch(math.prod(shape), math.prod(shape) * 3 * INDEX_BYTES)
        bounds = np.round(self._cumulative * shape[-1], 9)
        exact = (bounds == np.floor(bounds)).all()
        count = math.prod(shape[:-1])
        rows = np.arange(shape[-1]) + (
            np.full((count, 1), 0.5) if exact else rng.random((count, 1))
        )
        source = bounds[:-1].searchsorted(rows, "right")
        # Sorting the rows by how far through its sampler's share each one is interleaves them.
        lows = np.append(0, bounds[:-1])[source]
        order = ((rows - lows) / np.maximum(bounds[source] - lows, 1e-9)).argsort(kind="stable")
        source = np.take_along_axis(source, order, 1).ravel()
        layout = source, [np.flatnonzero(source == number) for number in range(len(bounds))]
        if exact:
            self._layouts = {shape: layout}
        return layout

    def state(self) -> State:
        return {"samplers": self.samplers, "weights": self._weights}

    def __setstate__(self, state: State) -> None:
        Mix.__init__(self, state["samplers"], state["weights"])


def merge_leaf(path: Path, parts: list[Any], places: list[Index], padded: bool) -> Array | Ragged:
    """One leaf of the batch, with each part's rows at its places. Whole episodes that are `padded`
    get the longest length of any part."""
    if Ragged in map(type, parts):
        return _merged_ragged(path, parts, places)
    dtype = _shared_dtype(path, parts, 1 + padded)
    row = max(part.shape[1:] for part in parts) if padded else parts[0].shape[1:]
    merged = (np.zeros if padded else np.empty)((sum(map(len, parts)), *row), dtype)
    if padded and path == ("step_id",):
        merged[...] = -1
    for part, at in zip(parts, places):
        merged[(at, slice(part.shape[1])) if padded else at] = part
    return merged


def _merged_ragged(path: Path, parts: list[Any], places: list[Index]) -> Ragged:
    if not all(isinstance(part, Ragged) for part in parts):
        raise _unlike(path, "as a Ragged and as an array")
    arrays = [part.values for part in parts]
    values = np.concatenate(arrays, dtype=_shared_dtype(path, arrays, 1))
    joined = Ragged.from_lengths(values, np.concatenate([part.lengths for part in parts]))
    interleaved: Ragged = joined[np.concatenate(places).argsort()]
    return interleaved


def _shared_dtype(path: Path, arrays: list[Array], free_axes: int) -> np.dtype[Any]:
    """The dtype that holds them all. Their shapes must agree after the first `free_axes`."""
    shapes = {array.shape[free_axes:] for array in arrays}
    if len(shapes) > 1:
        raise _unlike(path, f"the shapes {shapes}")
    dtype = np.result_type(*arrays)
    if dtype.kind in "SU" and any(array.dtype.kind not in "SU" for array in arrays):
        raise _unlike(path, "as numbers and as text")
    return dtype


def _unlike(path: Path, how: str) -> ValueError:
    return ValueError(f"the samplers of the Mix give {nest.name_of(path)} {how}; make them alike")
