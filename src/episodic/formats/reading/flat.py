"""Cutting arrays that hold all episodes end to end."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from episodic.formats.options import LoadOptions
from episodic.formats.reading import fields
from episodic.formats.stored import Rows, Stored
from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index, offsets_of, pieces, ranges
from episodic.primitives.checks import as_array, as_flags, whole_number
from episodic.primitives.nest import Path
from episodic.sources.boundaries import broken_pairs, offsets_from_ends


class Cut(NamedTuple):
    """The episodes that were read, which are `indices` of the `total` in the file."""

    columns: dict[Path, Array]
    offsets: Index
    finals: dict[Path, Array]
    indices: Index
    total: int


def read_flags(array: Stored, options: LoadOptions) -> Array:
    """Booleans [N], from booleans or zeros and ones, of shape [N] or [N, 1]."""
    values = fields.one_number_a_step(options.read_one(fields.as_field(array, options)))
    return as_flags(array.name, values, values.shape[:1])


class Steps:
    """Arrays whose row t holds an observation, the action taken on it and its reward.

    `arrays` have our names, and may include `next_obs`. `flags` are the arrays that mark where
    episodes end, by any names, of which "terminated" and "truncated" mean what they do in ours.
    `not_steps` are the file's other arrays, which `fields` may name too.
    """

    def __init__(
        self,
        arrays: Mapping[Path, Stored],
        flags: Mapping[str, Stored],
        options: LoadOptions,
        not_steps: Collection[Path] = (),
    ) -> None:
        self._options, options.split_flags = options, tuple(flags)
        next_obs = nest.under(arrays, "next_obs")
        named = options.wanted(path for path in [*arrays, *not_steps] if path not in next_obs)
        self._wanted = [path for path in named if path in arrays]
        # Observations also decide where episodes end, which must not depend on `fields`.
        self._pairs = [*nest.under(arrays, "obs"), *next_obs] if next_obs else []
        self._arrays = {
            path: fields.as_field(arrays[path], options) for path in [*self._wanted, *self._pairs]
        }
        self.count = fields.common_rows([*self._arrays.values(), *flags.values()])
        self._flags = {name: read_flags(array, options) for name, array in flags.items()}

    def flag(self, name: str) -> Array:
        """[N] bool, and false throughout if the file has no such flag."""
        return self._flags[name] if name in self._flags else np.zeros(self.count, bool)

    def cut(self, ends: Array, split: Any = None, max_episode_steps: int | None = None) -> Cut:
        """Read the chosen episodes, which stop at `ends` [N] unless `split` says otherwise, and
        wherever `next_obs` is not the next row's `obs`."""
        if max_episode_steps is not None:
            max_episode_steps = whole_number("max_episode_steps", max_episode_steps)
        if split is not None:
            ends = self._ends_of_split(split, max_episode_steps is not None)
        columns, offsets, finals = self._read_pairs(ends, max_episode_steps)
        columns["terminated",] = self.flag("terminated")
        total = len(offsets) - 1
        indices = self._options.indices_to_read(total)
        if total - 1 in indices and not ends[-1] and split is None and max_episode_steps is None:
            note_unflagged_tail(self._options, self.count - offsets[-2])

        unread = {path: self._arrays[path] for path in self._wanted if path not in columns}
        if self._options.episodes is not None:
            starts, lengths = offsets[indices], np.diff(offsets)[indices]
            columns = {path: column[ranges(starts, lengths)] for path, column in columns.items()}
            finals = {path: final[indices] for path, final in finals.items()}
            unread, offsets = _only_rows(unread, starts, lengths), offsets_of(lengths)
        columns |= self._options.read(unread)
        in_order = {path: columns[path] for path in [*self._wanted, ("terminated",)]}
        return Cut(in_order, offsets, finals, indices, total)

    def _read_pairs(
        self, ends: Array, max_length: int | None
    ) -> tuple[dict[Path, Array], Index, dict[Path, Array]]:
        """The observations, the offsets and the final observations. Without `next_obs`, only the
        offsets. It is let go before the other fields are read."""
        pairs = self._options.read({path: self._arrays[path] for path in self._pairs})
        obs = nest.under(pairs, "obs")
        next_obs = {("obs", *path[1:]): c for path, c in nest.under(pairs, "next_obs").items()}
        offsets = offsets_from_ends(ends | broken_pairs(obs, next_obs, self.count), max_length)
        finals = {path: column.take(offsets[1:] - 1, 0) for path, column in next_obs.items()}
        return obs, offsets, finals

    def _ends_of_split(self, split: Any, cuts_by_count: bool) -> Array:
        if not isinstance(split, str):
            ends = as_array("split", split)
            if ends.dtype != bool or ends.shape != (self.count,):
                raise ValueError(
                    f"split must be a boolean for each of {self.count} rows, not "
                    f"{ends.dtype}{list(ends.shape)}"
                )
            return ends
        if split != "timeouts":
            raise ValueError(
                f'split must be "timeouts" or a boolean array of episode ends, not {split!r}'
            )
        if "truncated" not in self._flags and not cuts_by_count:
            raise ValueError("it has no timeouts to split on; pass max_episode_steps= as well")
        return self.flag("truncated")


def cut_with_final_rows(
    arrays: Mapping[Path, Stored],
    starts: Index,
    stops: Index,
    options: LoadOptions,
    led_to_row: Collection[str] = (),
) -> Cut:
    """Read episodes of T steps that each fill T + 1 rows, from `starts` [E] to `stops` [E].

    The last row holds the final observation, and goes to `finals` for every field but those in
    `led_to_row`. Those describe the step before their row, so their first row is dropped.
    """
    total, indices = len(starts), options.indices_to_read(len(starts))
    starts, lengths = starts[indices], (stops - starts)[indices]
    chosen = {path: fields.as_field(arrays[path], options) for path in options.wanted(arrays)}
    if options.episodes is not None or lengths.sum() != fields.common_rows(chosen.values()):
        chosen = _only_rows(chosen, starts, lengths)
    columns, finals, rows = options.read(chosen), {}, offsets_of(lengths)
    for path, column in columns.items():
        is_step = np.ones(rows[-1], bool)
        if path[0] in led_to_row:
            is_step[rows[:-1]] = False
        else:
            is_step[rows[1:] - 1] = False
            finals[path] = column.take(rows[1:] - 1, 0)
        columns[path] = _compacted(column, is_step)
    columns.setdefault(("terminated",), np.zeros(rows[-1] - len(lengths), bool))
    return Cut(columns, offsets_of(lengths - 1), finals, indices, total)


def _only_rows(arrays: Mapping[Path, Stored], starts: Index, lengths: Index) -> dict[Path, Stored]:
    runs = list(zip(starts.tolist(), (starts + lengths).tolist()))
    return {path: Rows(array, runs) for path, array in arrays.items()}


def _compacted(column: Array, keep: Array) -> Array:
    """`column[keep]` for a mask, moved up in place so that nothing is held twice."""
    filled = 0
    for rows in pieces(column):
        kept = column[rows][keep[rows]]
        column[filled : filled + len(kept)] = kept
        filled += len(kept)
    return column[:filled]


def note_unflagged_tail(options: LoadOptions, rows: int) -> None:
    options.note(
        "unflagged_tail",
        f"the last {rows:,} rows have no end flag, and are read as a truncated episode",
        "If recording was cut off, data[:-1] leaves it out.",
    )
