"""The rows of the chosen episodes, from the Parquet files under `data/`."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from episodic.formats.containers import arrow
from episodic.formats.errors import blaming
from episodic.formats.layouts.lerobot.catalog import Catalog
from episodic.formats.layouts.lerobot.columns import (
    ColumnBuilder,
    Images,
    Texts,
    builder_for,
    whole_numbers,
)
from episodic.formats.layouts.lerobot.folder import Folder
from episodic.formats.layouts.lerobot.info import Feature
from episodic.formats.options import LoadOptions
from episodic.primitives.arrays import INT, Index, claim, offsets_of
from episodic.primitives.runs import Runs

_PIECE = 1 << 22  # bytes of row groups that are read together
_EPISODE = "episode_index"
_ADVICE = "download it, or choose episodes= that are in other files"


class RowReader:
    """In v3.0 a file `is_shared` by many episodes, and `episode_index` tells whose each row is."""

    def __init__(
        self, folder: Folder, episodes: Catalog, is_shared: bool, options: LoadOptions
    ) -> None:
        self._episodes, self._is_shared, self._options = episodes, is_shared, options
        self._offsets = offsets_of(episodes.lengths)
        self._filled = np.zeros(len(episodes), INT)  # the rows of each episode that were read
        self._files = [
            (name, folder.file(name, _ADVICE), np.array(sorted(places, key=episodes.indices.item)))
            for name, places in episodes.files().items()
        ]

    def read(self, features: Sequence[Feature]) -> dict[str, Any]:
        """The column of each feature, by its key."""
        builders = [builder_for(f, int(self._offsets[-1]), self._options) for f in features]
        if images := [builder for builder in builders if isinstance(builder, Images)]:
            self._make_room(images)
        for name, path, places in self._files:
            with blaming(name), arrow.parquet_file(path, as_dictionary=True) as file:
                self._read_file(file, places, builders)
        columns = {}
        for builder in builders:
            with blaming(builder.feature.key):
                columns[builder.feature.key] = builder.finish()
        return columns

    def _make_room(self, images: Sequence[Images]) -> None:
        totals = [0] * len(images)
        for name, path, places in self._files:
            with blaming(name), arrow.parquet_file(path) as file:
                groups = self._groups(file, places)
                for at, builder in enumerate(images):
                    leaves = _leaves(file, [builder.feature.key])
                    totals[at] += sum(arrow.declared_bytes(file, g, leaves) for g in groups)
        for builder, total in zip(images, totals):
            builder.make_room(total)

    def _read_file(self, file: Any, places: Index, builders: Sequence[ColumnBuilder]) -> None:
        keys = [builder.feature.key for builder in builders] + [_EPISODE] * self._is_shared
        leaves = _leaves(file, keys)
        # Older releases of pyarrow cannot join the dictionaries of row groups inside a struct.
        most_bytes = (
            0 if any(isinstance(builder, Images | Texts) for builder in builders) else _PIECE
        )
        for groups, size in self._pieces(file, self._groups(file, places), leaves, most_bytes):
            table = arrow.read_groups(file, groups, leaves)
            runs = self._runs(table, len(table) if leaves else file.metadata.num_rows, places)
            for builder in builders if len(runs.lengths) else ():
                with blaming(builder.feature.key):
                    builder.put(table[builder.feature.key], runs)
            self._options.done(size)
        self._require_lengths(places, self._filled[places] != self._episodes.lengths[places])

    def _groups(self, file: Any, places: Index) -> list[int]:
        """The row groups that may hold these episodes, by the statistics in the footer."""
        groups = range(file.num_row_groups)
        if not self._is_shared or self._episodes.lengths[places].sum() == file.metadata.num_rows:
            return list(groups)
        (leaf,), indices = _leaves(file, [_EPISODE]), self._episodes.indices[places].tolist()

        def may_hold_one(group: int) -> bool:
            seen = file.metadata.row_group(group).column(leaf).statistics
            if seen is None or not seen.has_min_max:
                return True
            return bisect.bisect_left(indices, seen.min) < bisect.bisect_right(indices, seen.max)

        return list(filter(may_hold_one, groups))

    def _pieces(
        self, file: Any, groups: list[int], leaves: list[int], most_bytes: int
    ) -> Iterator[tuple[list[int], int]]:
        """Some row groups at a time, and their bytes."""
        piece, size = [], 0
        for group in groups:
            piece.append(group)
            size += arrow.declared_bytes(file, group, leaves)
            if size >= most_bytes or group == groups[-1]:
                arrow.require_room(size, self._options.max_bytes)
                yield piece, size
                piece, size = [], 0

    def _runs(self, table: arrow.Table, count: int, places: Index) -> Runs:
        """Where the rows of a piece go. `places` are those of the episodes that are wanted."""
        starts, lengths, owners = np.zeros(len(places), INT), np.full(len(places), count), places
        if self._is_shared:
            with blaming(_EPISODE):
                found = whole_numbers(arrow.to_numbers(table[_EPISODE])).reshape(count)
            starts = np.flatnonzero(np.diff(found, prepend=found[:1] - 1))
            lengths, indices = np.diff(starts, append=count), self._episodes.indices[places]
            nearest = indices.searchsorted(found[starts]).clip(max=len(places) - 1)
            wanted = indices[nearest] == found[starts]
            starts, lengths, owners = starts[wanted], lengths[wanted], places[nearest[wanted]]
        targets = self._offsets[owners] + claim(self._filled, owners, lengths)
        self._require_lengths(owners, self._filled[owners] > self._episodes.lengths[owners])
        return Runs(starts, targets, lengths)

    def _require_lengths(self, places: Index, is_wrong: Any) -> None:
        if is_wrong.any():
            place = places[is_wrong.argmax()]
            raise ValueError(
                f"it has {self._filled[place]:,} rows of episode {self._episodes.indices[place]}, "
                f"whose length in meta/ is {self._episodes.lengths[place]:,}; download both again, "
                "or leave it out with episodes="
            )


def _leaves(file: Any, keys: Sequence[str]) -> list[int]:
    columns = arrow.leaves_by_column(file)
    for key in keys:
        if key not in columns:
            raise ValueError(f"it has no column {key}; leave that out with fields=")
    return sorted({leaf for key in keys for leaf in columns[key]})
