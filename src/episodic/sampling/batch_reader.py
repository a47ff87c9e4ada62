"""From anchors to a batch: the view, then the offsets and goals after it, and last the frames."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index
from episodic.primitives.nest import Nest, Path
from episodic.primitives.ragged import Ragged
from episodic.sampling.batch_size import WORTH_CHECKING, bytes_per_anchor, require_memory_for_batch
from episodic.sampling.selection import Selection
from episodic.sampling.views import base
from episodic.sampling.views.base import FlatBatch, Key, Leaf, View
from episodic.sampling.views.goals import GoalReader, Goals
from episodic.sampling.views.n_step import MapReward
from episodic.sampling.views.offsets import Offsets
from episodic.sampling.views.transitions import Transitions
from episodic.sampling.views.whole import WholeEpisodes
from episodic.storage import reading
from episodic.storage.columns import PerEpisodeColumn
from episodic.storage.rows import Rows


class BatchReader:
    """Reads batches from a store whose fields are known. `own_keys` are the sampler's."""

    def __init__(
        self,
        selection: Selection,
        view: View,
        followers: Sequence[Offsets | Goals],
        own_keys: list[str],
    ) -> None:
        self.store = store = selection.store
        fields = view.leaves(store)
        # `Offsets` reads every field at its steps. Other views give an episode's values once.
        self._per_episode = [
            leaf._replace(length=1)
            for leaf in fields
            if isinstance(leaf.column, PerEpisodeColumn) and not isinstance(view, Offsets)
        ]
        read_once = {leaf.key for leaf in self._per_episode}
        main = [leaf for leaf in fields if leaf.key not in read_once]
        offsets = [(part, part.leaves(store)) for part in followers if isinstance(part, Offsets)]
        fields = [*main, *self._per_episode, *(leaf for _, own in offsets for leaf in own)]
        added = [key for part in (view, *followers) for key in part.added_keys()]
        _require_distinct_keys(fields, own_keys + added, followers)

        stack = getattr(view, "stack", None)
        self._goals = [
            GoalReader(store, part, stack, selection)
            for part in followers
            if isinstance(part, Goals)
        ]
        leaves = fields + [leaf for goals in self._goals for leaf in goals.leaves]
        self._bytes_per_anchor = bytes_per_anchor(store, leaves)
        self.surely_fits = WORTH_CHECKING // self._bytes_per_anchor  # a number of anchors
        self.require_memory(1)

        self._view, self._read = view, view.reader(store, main)
        self._offsets = [part.reader(store, own) for part, own in offsets]
        self._frame_keys: dict[Path, list[Key]] = {}
        for key, column, _ in leaves:
            if column.path is not None and column.path in store.decoders:
                self._frame_keys.setdefault(column.path, []).append(key)
        self._has_more = bool(followers or self._per_episode or self._frame_keys)

        has_masks = bool(offsets) or isinstance(view, Offsets)
        self._is_nested = has_masks or not all(isinstance(leaf.key, str) for leaf in leaves)
        self.padded_paths: set[Path] = set()  # the leaves as long as the batch's longest episode
        if isinstance(view, WholeEpisodes) and not view.ragged:
            self.padded_paths = {("mask",), *(base.path_of(leaf.key) for leaf in main)}

    def require_memory(self, anchors: int) -> None:
        require_memory_for_batch(anchors, anchors * self._bytes_per_anchor)

    def read(
        self,
        anchors: Index,
        shape: tuple[int, ...],
        rng: np.random.Generator,
        map_reward: MapReward = None,
    ) -> dict[str, Nest]:
        """The batch at the rows `anchors` [B], with `shape` in place of its batch axis."""
        if map_reward is None:
            batch = self._read(anchors)
        elif isinstance(self._view, Transitions):
            batch = self._read(anchors, map_reward)  # type: ignore[call-arg]
        else:
            raise ValueError("map_reward needs a sampler of Transitions")
        if self._has_more:
            self._read_more(anchors, rng, batch)
        batch["id"] = self.store.ids_of(anchors)
        if len(shape) != 1:
            batch = {key: reshaped(values, shape) for key, values in batch.items()}
        return nest.unflatten(batch) if self._is_nested else batch  # type: ignore[return-value]

    def _read_more(self, anchors: Index, rng: np.random.Generator, batch: FlatBatch) -> None:
        for key, column, _ in self._per_episode:
            batch[key] = column.take(Rows(self.store, anchors))
        for read_offsets in self._offsets:
            batch.update(read_offsets(anchors))
        for read_goals in self._goals:
            batch.update(read_goals(anchors, rng))
        for path, keys in self._frame_keys.items():
            # One call for all the leaves of a column, so that each distinct frame is decoded once.
            found = [batch[key] for key in keys]
            values = [each.values if isinstance(each, Ragged) else each for each in found]
            for key, each, frames in zip(keys, found, reading.decoded(self.store, path, values)):
                is_ragged = isinstance(each, Ragged)
                batch[key] = Ragged.unchecked(frames, each.offsets) if is_ragged else frames


def reshaped(values: Array | Ragged, shape: tuple[int, ...]) -> Array:
    """A leaf with `shape` in place of its batch axis."""
    if isinstance(values, Ragged):
        raise ValueError(
            f"a ragged batch has one axis of episodes, not the shape {shape}; ask for one number "
            "of them, or for a list of ids"
        )
    return values.reshape(shape + values.shape[1:])


def _require_distinct_keys(
    fields: list[Leaf], added: list[str], followers: Sequence[Offsets | Goals]
) -> None:
    fix = "give Goals another name, or Offsets a prefix"
    paths = [base.path_of(leaf.key) for leaf in fields]
    names = {path[0] for path in paths}
    theirs = {key for part in followers for key in part.added_keys()}
    for key in added:
        if added.count(key) > 1 or (key in names and key in theirs):
            raise ValueError(f"the batch would hold the key {key!r} twice; {fix}")
        if key in names:
            raise base.name_clash(key)
    in_order = sorted(paths, key=lambda path: [str(part) for part in path])
    for path, following in itertools.pairwise(in_order):
        if following[: len(path)] == path:
            raise ValueError(f"the batch would hold {nest.name_of(path)!r} twice; {fix}")
