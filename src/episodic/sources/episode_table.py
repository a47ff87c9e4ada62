"""What a fixed set of episodes holds, and how that is saved and shown to samplers."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index
from episodic.primitives.checks import as_flags
from episodic.primitives.nest import Nest, Path
from episodic.primitives.ragged import checked_offsets
from episodic.primitives.state import Saveable, State, restored
from episodic.sources import assemble, episode_checks
from episodic.sources import columns as column_groups
from episodic.sources import per_episode as episode_values
from episodic.sources.columns import Column, Group
from episodic.sources.concatenating import Member
from episodic.sources.episode_checks import by_path, frozen, require_valid_discount
from episodic.storage.fixed import FixedStore
from episodic.storage.frames.column import FrameColumn
from episodic.storage.frames.workers import send_as_it_is, with_references
from episodic.storage.store import Store


class EpisodeTable(Saveable):
    """The base of `Episodes`: checked, read-only columns, and the tables of their episodes."""

    mappable = ("steps", "final")

    def __init__(
        self,
        columns: Mapping[Any, Column],
        offsets: Index,
        finals: Mapping[Any, Column] | None = None,
        known: Array | None = None,
        *,
        metadata: Mapping[str, Any] | None = None,
        per_episode: Mapping[str, Nest] | None = None,
        first_timesteps: Index | None = None,
        after_terminal: Array | None = None,
    ) -> None:
        self.__setstate__(
            {
                "steps": columns,
                "offsets": offsets,
                "final": finals or {},
                "final_known": known,
                "per_episode": per_episode or {},
                "metadata": metadata or {},
                "first_timesteps": first_timesteps,
                "after_terminal": after_terminal,
            }
        )
        require_valid_discount(self._columns)  # here, so that whatever was saved still opens

    def __setstate__(self, state: State) -> None:
        columns, finals = by_path(state["steps"]), by_path(state["final"])
        self._offsets = checked_offsets(state["offsets"], assemble.common_length(columns))
        if not self.lengths.all():
            raise ValueError(f"episode {self.lengths.argmin()} has no steps; leave it out")
        count, known, after_terminal = len(self), state["final_known"], state.get("after_terminal")
        has_finals = bool(finals and nest.under(columns, "obs"))
        if known is None or not has_finals:
            known = np.full(count, has_finals)
        self._known = frozen(as_flags("known", known, (count,)))
        self._groups = {
            path: episode_checks.checked_group(path, column, finals, self._offsets, self._known)
            for path, column in episode_checks.with_both_flags(columns, self._offsets).items()
        }
        self._columns, self._finals = column_groups.ungrouped(self._groups)
        self._per_episode = episode_values.checked(state["per_episode"], count)
        first_timesteps = state.get("first_timesteps")
        self._first_timesteps = episode_checks.checked_first_timesteps(first_timesteps, count)
        if after_terminal is None:
            after_terminal = np.zeros(count, bool)
        self._after_terminal = frozen(as_flags("after_terminal", after_terminal, (count,)))
        self.metadata: dict[str, Any] = dict(state["metadata"])
        if any(isinstance(column, FrameColumn) for column in self._columns.values()):
            send_as_it_is(type(self))

    def state(self) -> State:
        return self._state({p: column_groups.for_saving(g) for p, g in self._groups.items()})

    def as_member(self) -> Member:
        """For joining it to other datasets."""
        tables = (self._known, self._first_timesteps, self._after_terminal)
        return Member(self._groups, self.lengths, *tables, self._per_episode, self.metadata)

    def _state(self, groups: dict[Path, Group]) -> State:
        columns, finals = column_groups.ungrouped(groups)
        state = {
            "steps": nest.unflatten(columns),
            "offsets": self._offsets,
            "final": nest.unflatten(finals),
            "final_known": self._known,
            "per_episode": nest.unflatten(self._per_episode),
            "metadata": self.metadata,
        }
        if self._first_timesteps.any() or self._after_terminal.any():
            state["first_timesteps"] = self._first_timesteps
            state["after_terminal"] = self._after_terminal
        return state

    def for_worker(self) -> tuple[Any, ...]:
        """`__reduce__` for `multiprocessing`, which leaves data in its files."""
        return restored, (type(self), with_references(self._state(self._groups)))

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
    def first_timesteps(self) -> Index:
        """[E]. Above 0 for an episode that lacks its first steps, as a buffer's oldest may."""
        return self._first_timesteps

    @property
    def after_terminal(self) -> Array:
        """[E] bool: whether the last of the steps that an episode lacks had `terminated` set."""
        return self._after_terminal

    @property
    def per_episode(self) -> dict[str, Nest]:
        """Read-only arrays [E, ...] that follow their episodes, such as each one's task."""
        values: dict[str, Nest] = episode_values.read_only_nest(nest.unflatten(self._per_episode))
        return values

    @per_episode.setter
    def per_episode(self, values: object) -> None:
        raise AttributeError(episode_values.READ_ONLY)

    @property
    def nbytes(self) -> int:
        """Of the fields as they are stored, in memory or in files."""
        return sum(map(column_groups.stored_size, self._groups.values()))

    def sizes(self) -> dict[str, tuple[int, int]]:
        """For each leaf, with its final observations, the bytes as stored and once decoded."""
        return {
            nest.name_of(path): (column_groups.stored_size(each), column_groups.decoded_size(each))
            for path, each in self._groups.items()
        }

    @property
    def parts(self) -> assemble.Parts:
        """What the constructor takes, for writers of other formats."""
        return assemble.Parts(dict(self._columns), self._offsets, dict(self._finals), self._known)

    @functools.cached_property
    def store(self) -> Store:
        """What samplers read."""
        return FixedStore(
            {path: column_groups.keys_or_values(each) for path, each in self._columns.items()},
            self._offsets,
            {path: column_groups.keys_or_values(each) for path, each in self._finals.items()},
            self._known,
            decoders={
                p: each for p, each in self._columns.items() if isinstance(each, FrameColumn)
            },
            per_episode=self._per_episode,
            first_timesteps=self._first_timesteps,
            after_terminal=self._after_terminal,
        )
