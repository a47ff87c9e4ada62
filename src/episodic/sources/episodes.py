"""A fixed set of episodes: how one is made and read, and how others are made from it."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index
from episodic.primitives.checks import checked_names, real_number
from episodic.primitives.nest import Nest, Path
from episodic.primitives.ragged import Ragged, chosen_rows, elements_of
from episodic.primitives.state import restored
from episodic.sources import assemble
from episodic.sources import columns as column_groups
from episodic.sources import per_episode as episode_values
from episodic.sources.boundaries import require_no_hidden_ends
from episodic.sources.columns import Group
from episodic.sources.concatenating import joined_state
from episodic.sources.episode_checks import by_path, require_valid_discount
from episodic.sources.episode_table import EpisodeTable
from episodic.sources.rlds import rlds_episode
from episodic.storage import reading
from episodic.storage.frames.column import FrameColumn
from episodic.storage.frames.settings import Frames
from episodic.storage.marks import FLAGS


class Episodes(EpisodeTable):
    """Episodes whose fields share one offsets index. The stored arrays are read-only.

    Make one with `load`, `from_list`, `from_steps` or `from_rollout`. The constructor takes
    columns by name or by path, and keeps the arrays it is given without a copy.

    >>> data = Episodes.from_list([{"obs": [0, 1, 2], "reward": [1.0, 1.0]}])
    >>> data.returns(), data[0]["obs"], int(data[0]["final_obs"]), data[0]["truncated"]
    (array([2.]), array([0, 1]), 2, array([False,  True]))
    """

    @classmethod
    def from_list(
        cls,
        episodes: Iterable[Mapping[str, Any]],
        metadata: Mapping[str, Any] | None = None,
        *,
        per_episode: Mapping[str, Nest] | None = None,
    ) -> Episodes:
        """Copy episodes given as dicts of fields.

        `obs` has one row more than the other fields, or as many and an optional `final_obs` or
        `next_obs`. A flag may be one boolean, which stands for the last step.
        """
        from episodic.sources.episode_list import from_list

        data = cls(*from_list(episodes), metadata=metadata)
        return data if per_episode is None else data._with_per_episode(per_episode)

    @classmethod
    def from_steps(
        cls, steps: Mapping[str, Any], metadata: Mapping[str, Any] | None = None
    ) -> Episodes:
        """Copy flat steps. An episode ends at either flag, at the last row, and wherever the
        optional `next_obs` differs from the next row's `obs`."""
        given = assemble.as_columns(dict(steps))
        parts = assemble.from_steps(given)
        require_no_hidden_ends(given, parts.offsets)
        columns = {path: column.copy() for path, column in parts.columns.items()}
        return cls(*parts._replace(columns=columns), metadata=metadata)

    @classmethod
    def from_rollout(
        cls,
        obs: Nest,
        action: Nest,
        next_obs: Nest,
        reward: Any,
        terminated: Any,
        truncated: Any,
        *,
        autoreset: Any,
        info: Any = None,
        **extras: Nest,
    ) -> Episodes:
        """Copy a block [T, N, ...], as `Buffer.add_rollout` takes it, that follows `obs` [N, ...].

        Episodes come in order of their beginning, and unfinished ones are truncated.
        """
        from episodic.sources.rollout_episodes import episodes_from_rollout

        steps = (obs, action, next_obs, reward, terminated, truncated)
        return cls(*episodes_from_rollout(*steps, autoreset=autoreset, info=info, **extras))

    @classmethod
    def concatenate(cls, datasets: Iterable[Episodes]) -> Episodes:
        """One after another, with the metadata and the `per_episode` values that all share.

        Frames and the wide fields of mapped data stay where they are.
        """
        members = [data.as_member() for data in datasets]
        if not members:
            return cls({}, np.zeros(1, np.int64))
        names = [f"dataset {number}" for number in range(len(members))]
        joined: Episodes = restored(Episodes, joined_state(members, names))
        return joined

    def __repr__(self) -> str:
        return f"Episodes({len(self)} episodes, {self.num_steps} steps, fields={self.fields})"

    def __contains__(self, name: str) -> bool:
        return any(nest.prefix_named(path, name) for path in self._columns)

    def __iter__(self) -> Iterator[dict[str, Nest]]:
        return map(self._episode, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        """A name gives a Ragged, or a nest of them. An integer gives one episode as a dict of
        views, with its frames decoded. A slice, indices or a mask give those episodes, copied
        but for frames and the wide fields of mapped data."""
        if isinstance(key, str):
            paths = nest.matching(self._columns, key)
            depth = len(nest.prefix_named(paths[0], key) or ())
            leaves = {
                (key, *path[depth:]): Ragged.unchecked(self._columns[path], self._offsets)
                for path in paths
            }
            return nest.unflatten(leaves)[key]
        chosen = chosen_rows(key, len(self))
        if isinstance(chosen, int):
            return self._episode(chosen)
        runs, offsets = elements_of(self._offsets, chosen)
        groups = {
            path: column_groups.chosen(path, group, runs, offsets[-1], chosen)
            for path, group in self._groups.items()
            if path != ("truncated",)  # it is implied
        }
        return self._with(
            groups,
            offsets=offsets,
            final_known=self._known[chosen],
            first_timesteps=self._first_timesteps[chosen],
            after_terminal=self._after_terminal[chosen],
            per_episode=nest.unflatten({p: c[chosen] for p, c in self._per_episode.items()}),
        )

    def _episode(self, index: int) -> dict[str, Nest]:
        rows = slice(*self._offsets[index : index + 2].tolist())
        episode = nest.unflatten({path: column[rows] for path, column in self._columns.items()})
        finals = self._finals if self._known[index] else {}
        episode["final_obs"] = nest.unflatten({p: c[index] for p, c in finals.items()}).get("obs")
        return episode

    def returns(self, gamma: float = 1.0) -> Array:
        """The discounted sum of each episode's rewards [E], in float64."""
        sums: Array = nest.map_leaves(lambda reward: reward.discounted_sum(gamma), self["reward"])
        return sums

    def stats(self, fields: Iterable[str] | None = None) -> dict[str, dict[str, Array]]:
        """For each leaf of `fields`, by its path: mean, std, min, max, q01 and q99 over the steps.

        Each has the shape of a row. For images it is [C], over the pixels of a sample.
        """
        from episodic.sources.field_stats import field_stats

        if fields is None:
            paths = [p for p, c in self._columns.items() if c.dtype.kind in "iuf"]
        else:
            paths = self._paths(fields)
        return {nest.name_of(p): field_stats(nest.name_of(p), self._columns[p]) for p in paths}

    def _paths(self, fields: Iterable[str]) -> list[Path]:
        names = checked_names("fields", fields)
        return [path for name in names for path in nest.matching(self._columns, name)]

    def locate(self, step_ids: Any) -> tuple[Index, Index]:
        """The episode and the timestep of each step id; -1 for -1."""
        return reading.locate(self.store, step_ids)

    def split(self, fraction: float, seed: Any = None) -> tuple[Episodes, Episodes]:
        """The rest, then a random `fraction` of the episodes. Both keep their order.

        A fraction strictly between 0 and 1 leaves neither part empty, given two episodes.
        """
        count = round(real_number("fraction", fraction, most=1) * len(self))
        if 0 < fraction < 1 and len(self) > 1:
            count = min(max(count, 1), len(self) - 1)
        held_out = np.random.default_rng(seed).permutation(len(self)) < count
        return self[~held_out], self[held_out]

    def with_fields(self, /, **fields: Any) -> Episodes:
        """With copies of these fields added or replaced: Raggeds, or arrays with a row for each
        step. None removes a field. The other columns are shared."""
        if "obs" in fields:
            raise ValueError("with_fields would leave the final observations behind; use map_obs")
        groups = {path: group for path, group in self._groups.items() if path[0] not in fields}
        given = {name: field for name, field in fields.items() if field is not None}
        added = by_path(nest.map_leaves(self._flat, given))
        require_valid_discount(added)
        for path, column in added.items():
            if not isinstance(column, FrameColumn):
                column_groups.verify(column)
                column = column.copy()
            groups[path] = [column]
        return self._with(groups)

    def _flat(self, field: Any) -> Any:
        if isinstance(field, Ragged) and not np.array_equal(field.offsets, self._offsets):
            raise ValueError("a Ragged given to with_fields has other offsets than these episodes")
        return field.values if isinstance(field, Ragged) else field

    def with_per_episode(self, /, **values: Any) -> Episodes:
        """With copies of these values [E, ...] added or replaced, which may be text. None removes
        one. The columns are shared."""
        return self._with_per_episode(values)

    def _with_per_episode(self, values: Mapping[str, Nest]) -> Episodes:
        added = episode_values.checked(
            {n: v for n, v in values.items() if v is not None}, len(self)
        )
        for path in added:
            if str(path[0]) in self:
                raise ValueError(f"{path[0]} is a field of every step; give this another name")
        kept = {path: each for path, each in self._per_episode.items() if path[0] not in values}
        kept |= {path: array.copy() for path, array in added.items()}
        return self._with(self._groups, per_episode=nest.unflatten(kept))

    def with_frames(
        self,
        frames: Mapping[str, Frames | None],
        *,
        progress: Callable[[int, int], object] | None = None,
        folder: str | os.PathLike[str] | None = None,
    ) -> Episodes:
        """With these fields or paths stored as frames, or decoded into memory for None.

        With `folder`, the encoded frames lie in scratch files there until the result is gone.
        It calls `progress(rows just done, rows in all)`. The other columns are shared.
        """
        from episodic.sources.recoding import with_frames

        return self._with(with_frames(self._groups, self._offsets, frames, progress, folder))

    def map_obs(self, function: Callable[[Nest], Nest]) -> Episodes:
        """With `function` applied to the observations [N, ...], and again to the final ones.

        It must treat each row by itself: compute statistics such as a mean beforehand. Frames
        are given to it decoded, some at a time, and stay encoded if it returns them unchanged.
        """
        from episodic.sources.recoding import mapped_obs

        nest.matching(self._columns, "obs")
        obs = mapped_obs(function, nest.under(self._columns, "obs"))
        groups = column_groups.groups_of(obs, mapped_obs(function, self._finals))
        return self._with(groups | {p: g for p, g in self._groups.items() if p[0] != "obs"})

    def select(self, fields: Iterable[str]) -> Episodes:
        """With only these fields or paths, and the flags. The columns are shared."""
        kept = {*FLAGS, *self._paths(fields)}
        return self._with({path: group for path, group in self._groups.items() if path in kept})

    def _with(self, groups: dict[Path, Group], **changes: Any) -> Episodes:
        """With these columns, and these entries of the state."""
        data: Episodes = restored(Episodes, self._state(groups) | changes)
        return data

    def __copy__(self) -> Episodes:
        return self._with(self._groups)

    def __deepcopy__(self, memo: dict[int, Any]) -> Episodes:
        return self._with(self._groups, metadata=copy.deepcopy(self.metadata, memo))

    def to_rlds(self) -> Iterator[dict[str, Nest]]:
        """Each episode as `{"steps": {...}, **metadata}`, as TensorFlow Datasets builds them."""
        return ({**self.metadata, "steps": rlds_episode(episode)} for episode in self)
