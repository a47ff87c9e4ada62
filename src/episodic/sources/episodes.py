"""A fixed set of episodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index, along_rows, read_only
from episodic.primitives.checks import as_flags, conform, real_number
from episodic.primitives.mapped import by_reference
from episodic.primitives.nest import Nest, Path
from episodic.primitives.ragged import Ragged, checked_offsets, chosen_rows, elements_of
from episodic.primitives.state import Saveable, State
from episodic.sources import assemble
from episodic.sources.rlds import rlds_episode
from episodic.storage import reading
from episodic.storage.fixed import FixedStore
from episodic.storage.marks import FLAGS
from episodic.storage.store import Store


class Episodes(Saveable):
    """Episodes whose fields share one offsets index. The stored arrays are read-only.

    Make one with `load`, `from_list` or `from_steps`. The constructor takes columns by path,
    and keeps the arrays it is given without a copy.

    >>> data = Episodes.from_list([{"obs": [0, 1, 2], "reward": [1.0, 1.0]}])
    >>> data.returns(), data[0]["obs"], int(data[0]["final_obs"]), data[0]["truncated"]
    (array([2.]), array([0, 1]), 2, array([False,  True]))
    """

    def __init__(
        self,
        columns: Mapping[Path, Array],
        offsets: Index,
        finals: Mapping[Path, Array] | None = None,
        known: Array | None = None,
        *,
        metadata: Mapping[str, Any] | None = None,
        per_episode: Mapping[str, Nest] | None = None,
    ) -> None:
        count = assemble.common_length(columns)
        self._offsets = checked_offsets(offsets, count)
        if not self.lengths.all():
            raise ValueError(f"episode {self.lengths.argmin()} has no steps; leave it out")
        for path in columns:
            if path[0] == "final_obs" or (path[:1] in FLAGS and len(path) > 1):
                raise ValueError(f"{nest.name_of(path)} cannot be a field of every step")
        columns = {**columns, **self._flags(columns, count)}
        self._columns = {path: _frozen(column) for path, column in columns.items()}
        obs = nest.under(self._columns, "obs")
        if known is None or not (finals and obs):
            known = np.full(len(self), bool(finals and obs))
        self._known = _frozen(as_flags("known", known, (len(self),)))
        self._finals = {path: _frozen(self._final(path, finals)) for path in obs}
        self._labels = {p: _frozen(c) for p, c in assemble.as_columns(per_episode or {}).items()}
        if self._labels and assemble.common_length(self._labels) != len(self):
            raise ValueError(f"per_episode must have one row for each of {len(self)} episodes")
        self.metadata = dict(metadata or {})

    def _flags(self, columns: Mapping[Path, Array], count: int) -> dict[Path, Array]:
        """Both flags, with `truncated` on just the last step of episodes that did not terminate."""
        given = {
            path: as_flags(str(path[0]), columns[path], (count,))
            for path in FLAGS
            if path in columns
        }
        terminated = given.get(("terminated",), np.zeros(count, bool))
        last = self._offsets[1:] - 1
        if ("truncated",) in given:
            early = np.setdiff1d(np.flatnonzero(given["truncated",]), last, assume_unique=True)
            if len(early):
                raise ValueError(
                    "truncated is set before the last step of episode "
                    f"{last.searchsorted(early[0])}"
                    "; split the episode there, as Episodes.from_steps does"
                )
        truncated = np.zeros(count, bool)
        truncated[last] = ~terminated[last]
        return {("terminated",): terminated, ("truncated",): truncated}

    def _final(self, path: Path, finals: Mapping[Path, Array] | None) -> Array:
        """One leaf of the final observations, with the last observation where it is unknown."""
        column, last = self._columns[path], self._offsets[1:] - 1
        if not finals:
            return column.take(last, 0)
        shape = (len(self), *column.shape[1:])
        final = conform(f"final_{nest.name_of(path)}", finals[path], column.dtype, shape)
        if self._known.all():
            return final
        return np.where(along_rows(self._known, column.ndim), final, column.take(last, 0))

    @classmethod
    def from_list(
        cls, episodes: Iterable[Mapping[str, Any]], metadata: Mapping[str, Any] | None = None
    ) -> Episodes:
        """Copy episodes given as dicts of fields.

        `obs` has one row more than the other fields, or as many and an optional `final_obs`.
        A flag may be one boolean, which stands for the last step.
        """
        return cls(*assemble.from_list(episodes), metadata=metadata)

    @classmethod
    def from_steps(
        cls, steps: Mapping[str, Any], metadata: Mapping[str, Any] | None = None
    ) -> Episodes:
        """Copy flat steps. An episode ends at either flag, at the last row, and wherever the
        optional `next_obs` differs from the next row's `obs`."""
        parts = assemble.from_steps(assemble.as_columns(dict(steps)))
        columns = {path: column.copy() for path, column in parts.columns.items()}
        return cls(*parts._replace(columns=columns), metadata=metadata)

    @classmethod
    def concatenate(cls, datasets: Iterable[Episodes]) -> Episodes:
        """One after another, with the metadata entries on which they all agree."""
        listed = list(datasets)
        filled = [data for data in listed if len(data)] or listed[:1]
        parts = assemble.joined([data.parts for data in filled], "dataset")
        if not filled:
            return cls(*parts)
        shared = [path for path in filled[0]._labels if all(path in d._labels for d in filled)]
        labels = assemble.join_columns(
            [{p: d._labels[p] for p in shared} for d in filled], "dataset"
        )
        metadata = {
            key: value
            for key, value in filled[0].metadata.items()
            if all(key in data.metadata and _equal(value, data.metadata[key]) for data in filled)
        }
        return cls(*parts, metadata=metadata, per_episode=nest.unflatten(labels))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @property
    def num_episodes(self) -> int:
        return len(self)

    @property
    def num_steps(self) -> int:
        return int(self._offsets[-1])

    @property
    def offsets(self) -> Index:
        return self._offsets

    @property
    def lengths(self) -> Index:
        return self._offsets[1:] - self._offsets[:-1]

    @property
    def fields(self) -> list[str]:
        """The path of every leaf, such as "infos/qpos"."""
        return [nest.name_of(path) for path in self._columns]

    @property
    def final_obs_known(self) -> Array:
        """[E] bool."""
        return self._known

    @property
    def per_episode(self) -> dict[str, Nest]:
        """Arrays [E, ...] that follow their episodes, such as robomimic's masks."""
        return nest.unflatten(self._labels)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in [*self._columns.values(), *self._finals.values()])

    @property
    def parts(self) -> assemble.Parts:
        """What the constructor takes, for writers of other formats."""
        return assemble.Parts(dict(self._columns), self._offsets, dict(self._finals), self._known)

    @functools.cached_property
    def store(self) -> Store:
        """What samplers read."""
        return FixedStore(self._columns, self._offsets, self._finals, self._known)

    def __repr__(self) -> str:
        return f"Episodes({len(self)} episodes, {self.num_steps} steps, fields={self.fields})"

    def __contains__(self, name: str) -> bool:
        return any(nest.prefix_named(path, name) for path in self._columns)

    def __iter__(self) -> Iterator[dict[str, Nest]]:
        return map(self._episode, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        """A name gives a Ragged, or a nest of them; an integer, one episode as a dict of views;
        a slice, indices or a mask, a copy of those episodes."""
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
        columns = {p: c for p, c in self._columns.items() if p != ("truncated",)}  # it is implied
        return Episodes(
            {path: runs.gather(column, offsets[-1]) for path, column in columns.items()},
            offsets,
            _taken(self._finals, chosen),
            self._known[chosen],
            metadata=self.metadata,
            per_episode=nest.unflatten(_taken(self._labels, chosen)),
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

    def with_fields(self, **fields: Any) -> Episodes:
        """With copies of these fields added or replaced: Raggeds, or arrays with a row for each
        step. None removes a field. The other columns are shared."""
        if "obs" in fields:
            raise ValueError("with_fields would leave the final observations behind; use map_obs")
        columns = {path: c for path, c in self._columns.items() if path[0] not in fields}
        given = {name: field for name, field in fields.items() if field is not None}
        for path, column in assemble.as_columns(nest.map_leaves(self._flat, given)).items():
            columns[path] = column.copy()
        return self._with(columns, self._finals)

    def _flat(self, field: Any) -> Any:
        if isinstance(field, Ragged) and not np.array_equal(field.offsets, self._offsets):
            raise ValueError("a Ragged given to with_fields has other offsets than these episodes")
        return field.values if isinstance(field, Ragged) else field

    def map_obs(self, function: Callable[[Nest], Nest]) -> Episodes:
        """With `function` applied to the observations [N, ...], and again to the final ones.

        It must treat each row by itself: compute statistics such as a mean beforehand.
        """
        nest.matching(self._columns, "obs")
        obs, finals = (
            assemble.as_columns(
                function(nest.unflatten(nest.under(leaves, "obs"))["obs"]), ("obs",)
            )
            for leaves in (self._columns, self._finals)
        )
        others = {path: c for path, c in self._columns.items() if path[0] != "obs"}
        return self._with(obs | others, finals)

    def select(self, fields: Iterable[str]) -> Episodes:
        """With only these fields or paths, and the flags. The columns are shared."""
        kept = {*FLAGS, *(path for name in fields for path in nest.matching(self._columns, name))}
        return self._with({p: c for p, c in self._columns.items() if p in kept}, self._finals)

    def _with(self, columns: dict[Path, Array], finals: dict[Path, Array]) -> Episodes:
        parts = (columns, self._offsets, finals, self._known)
        return Episodes(*parts, metadata=self.metadata, per_episode=self.per_episode)

    def to_rlds(self) -> Iterator[dict[str, Nest]]:
        """Each episode as `{"steps": {...}, **metadata}`, as TensorFlow Datasets builds them."""
        return ({**self.metadata, "steps": rlds_episode(episode)} for episode in self)

    def state(self) -> State:
        return {
            "steps": nest.unflatten(self._columns),
            "offsets": self._offsets,
            "final": nest.unflatten(self._finals),
            "final_known": self._known,
            "per_episode": self.per_episode,
            "metadata": self.metadata,
        }

    def __getstate__(self) -> State:
        state = self.state()
        return state | {"steps": nest.map_leaves(by_reference, state["steps"])}

    def __setstate__(self, state: State) -> None:
        Episodes.__init__(
            self,
            nest.flatten(state["steps"]),
            state["offsets"],
            nest.flatten(state["final"]),
            state["final_known"],
            metadata=state["metadata"],
            per_episode=state["per_episode"],
        )


def _frozen(array: Array) -> Array:
    """Read-only, and laid out so that `take` need not copy it first."""
    return read_only(np.require(array, array.dtype.newbyteorder("="), ["C", "A", "E"]))


def _taken(columns: dict[Path, Array], rows: Index) -> dict[Path, Array]:
    return {path: column.take(rows, 0) for path, column in columns.items()}


def _equal(a: Nest, b: Nest) -> bool:
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    return np.array_equal(a, b)
