"""The learner's part in drawing from all shards: shuffling their rows together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from episodic.integrations.ray.drawing import Draw
from episodic.primitives.arrays import INT, Index
from episodic.primitives.nest import Path
from episodic.primitives.ragged import Ragged
from episodic.sampling.mix import merge_leaf

Leaves: TypeAlias = dict[Path, Any]


def counted_draws(draws: Sequence[Draw]) -> list[Draw]:
    """Those that have a share of the whole. Zero priorities have one only if all are zero."""
    with_mass = [draw for draw in draws if draw.mass]
    return [draw for draw in with_mass if not draw.is_flat] or with_mass


class Arrivals(NamedTuple):
    """Independent rows in random order, which still lie in the shards' read-only replies."""

    parts: tuple[Leaves, ...] = ()
    sources: Index = np.zeros(0, INT)  # for each row, the part whose next row it is

    @property
    def num_rows(self) -> int:
        return len(self.sources)

    def followed_by(self, draws: Sequence[Draw], rng: np.random.Generator) -> Arrivals:
        """If a shard has lowered its rate, the rows of the others are thinned to match."""
        rate = min((draw.rate for draw in draws), default=0.0)
        draws = [draw for draw in draws if draw.num_rows]
        counts = [rng.binomial(draw.num_rows, rate / draw.rate) for draw in draws]
        sources = rng.permutation(
            (len(self.parts) + np.arange(len(draws), dtype=INT)).repeat(counts)
        )
        parts = (*self.parts, *(draw.leaves for draw in draws))
        return Arrivals(parts, np.concatenate([self.sources, sources]))

    def split(self, count: int, most_left: int, padded_paths: set[Path]) -> tuple[Leaves, Arrivals]:
        """The first `count` rows as new arrays, and at most `most_left` of those after them."""
        sources = self.sources[:count]
        counts = np.bincount(sources, minlength=len(self.parts))
        used = counts.nonzero()[0].tolist()
        places = [np.flatnonzero(sources == part) for part in used]
        leaves = {
            path: _joined(
                path,
                [self.parts[part][path][: counts[part]] for part in used],
                places,
                path in padded_paths,
            )
            for path in self.parts[used[0]]
        }
        needed, left = np.unique(self.sources[count : count + most_left], return_inverse=True)
        parts = tuple(
            {path: leaf[counts[part] :] for path, leaf in self.parts[part].items()}
            for part in needed
        )
        return leaves, Arrivals(parts, left)


def _joined(path: Path, parts: list[Any], places: list[Index], is_padded: bool) -> Any:
    if len(parts) == 1 and not isinstance(parts[0], Ragged):
        return parts[0].copy()
    return merge_leaf(path, parts, places, is_padded)


def batch_of(leaves: Leaves, rows: slice, padded_paths: set[Path]) -> Leaves:
    """Views of some rows. Whole episodes are cut to the longest among them."""
    batch = {path: leaf[rows] for path, leaf in leaves.items()}
    if padded_paths:
        longest = batch["length",].max()
        batch |= {path: np.ascontiguousarray(batch[path][:, :longest]) for path in padded_paths}
    return batch
