"""The live, bounded source, fed the way an environment is driven."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import INT, Index, put_rows
from episodic.primitives.autoreset import Autoreset
from episodic.primitives.checks import whole_number
from episodic.primitives.environments import autoreset_of, spaces_of
from episodic.primitives.nest import Nest
from episodic.primitives.state import Saveable, State
from episodic.sources import schema, transfer
from episodic.sources.episodes import Episodes
from episodic.sources.feed import Feed
from episodic.sources.schema import Spec
from episodic.storage import marks, reading
from episodic.storage.ring import Ring

_ALL = slice(None)


class Buffer(Saveable):
    """Keeps the latest `capacity // num_envs` steps of each environment.

    Without `num_envs` there is one environment, and no input has a batch axis. With it,
    `autoreset` must say how the environments reset: "next_step", "same_step" or "disabled".
    Shapes and dtypes come from the first step, or from `spec`, a dict from field name to a nest
    of anything with `.shape` and `.dtype`. Inputs are copied, a refused call changes nothing,
    and one thread may add while others sample.

    >>> buffer = Buffer(100)
    >>> buffer.start(0.0)
    >>> buffer.add(1, 0.5, 10, False, True)
    >>> episode = buffer.episodes()[0]
    >>> len(buffer), episode["reward"], float(episode["final_obs"])
    (1, array([10.], dtype=float32), 0.5)
    """

    def __init__(
        self,
        capacity: int,
        num_envs: int | None = None,
        autoreset: Any = None,
        spec: Mapping[str, Any] | None = None,
    ) -> None:
        self._autoreset = Autoreset(num_envs, autoreset)
        lanes = self._autoreset.num_envs or 1
        self.capacity = whole_number("capacity", capacity, least=lanes)
        if not isinstance(spec, Mapping | None):
            raise ValueError('spec must be a dict of fields, such as {"obs": space}')
        declared = {
            name: field for name, field in (spec or {}).items() if (name,) not in marks.FLAGS
        }
        self.store = Ring(lanes, self.capacity // lanes)
        self._feed = Feed(self.store, self._autoreset, schema.declared_specs(declared))
        self._lock, self._lead = self.store.journal.lock, self._autoreset.lead

    @classmethod
    def for_env(
        cls, env: Any, capacity: int, autoreset: Any = None, spec: Mapping[str, Any] | None = None
    ) -> Buffer:
        """A buffer with the spaces, `num_envs` and autoreset mode of a Gymnasium environment, a
        Stable-Baselines3 VecEnv or a bandit. `autoreset` and `spec` override what it declares."""
        num_envs, mode = autoreset_of(env)
        return cls(
            capacity,
            num_envs,
            mode if autoreset is None else autoreset,
            spaces_of(env) | dict(spec or {}),
        )

    @property
    def num_envs(self) -> int | None:
        return self._autoreset.num_envs

    @property
    def autoreset(self) -> str:
        return self._autoreset.mode

    def __len__(self) -> int:
        with self._lock:
            return len(self.store)

    @property
    def num_steps(self) -> int:
        return len(self)

    @property
    def lengths(self) -> Index:
        """The stored steps of each episode that has any, open or not, oldest first."""
        with self._lock:
            return transfer.stored_episodes(self.store, partial=True)[2]

    @property
    def num_episodes(self) -> int:
        return len(self.lengths)

    @property
    def nbytes(self) -> int:
        return self.store.nbytes

    def __repr__(self) -> str:
        envs = f"num_envs={self.num_envs}, autoreset={self.autoreset!r}"
        return f"Buffer({len(self)} of {self.capacity} steps, {envs})"

    # Feeding

    def start(self, obs: Nest, envs: Any = None) -> None:
        """Begin episodes at `obs`, after a reset. An open episode is closed as truncated."""
        with self._lock:
            self._feed.start(obs, envs)

    def add(
        self,
        action: Nest,
        next_obs: Nest,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Any = None,
        *,
        envs: Any = None,
        **extras: Nest,
    ) -> None:
        """Store the action and what `env.step(action)` returned, with any extra fields.

        `envs` is distinct integers with one row each, or a mask with the whole batch. `info` is
        read only in `same_step` mode, for the final observations.
        """
        ring, feed = self.store, self._feed
        self._lock.acquire()  # `with` would add a tenth to the time
        try:
            write = feed.steady
            if (
                write is None
                or envs is not None
                or not self._autoreset.no_ends(terminated, truncated)
            ):
                feed.add((action, next_obs, reward), extras, terminated, truncated, info, envs)
                return
            # Nearly every add is this one: all environments step, and no episode begins or ends.
            if ring.num_lanes == 1:
                row = ring.cursor_items[0]
                write(row, row + 1, action, next_obs, reward, extras)
                ring.advance_single(row)
            else:
                write(ring.rows, ring.spare_rows, action, next_obs, reward, extras)
                ring.advance()
            feed.last = None
        finally:
            self._lock.release()

    @property
    def last_ids(self) -> Index:
        """The step ids of the latest add, one for each of its rows; -1 where it stored no step."""
        with self._lock:
            ids = self._feed.last_ids()
        return ids if self._lead else ids[0]

    def extend(self, episodes: Episodes) -> Index:
        """Copy whole episodes in, and return their step ids [num_steps].

        Each goes to the environment with the fewest steps, among those with no open episode.
        """
        if not isinstance(episodes, Episodes):
            episodes = Episodes.from_list([episodes] if isinstance(episodes, Mapping) else episodes)
        if not len(episodes):
            return np.zeros(0, INT)
        with self._lock:
            feed, source, lead = self._feed, episodes.store, (episodes.num_steps,)
            lanes = transfer.lanes_for(self.store, episodes.lengths)
            specs, columns = feed.proposed(nest.unflatten(source.columns), lead)
            values = schema.conformed_leaves(source.columns, columns, lead, "the dataset")
            obs = nest.under(columns, "obs")
            finals = schema.conformed_leaves(source.finals, obs, (len(episodes),), "final_obs")
            feed.adopt(specs, columns)
            feed.last = feed.last_ids()
            return transfer.copy_in(self.store, lanes, source, values, finals)

    def write(self, step_ids: Any, **fields: Nest) -> int:
        """Overwrite extra fields or rewards, given as `step_ids.shape + field shape`.

        Skips -1 and evicted ids, and returns how many were written.
        """
        with self._lock:
            rows, stored = self.store.find(step_ids)
            for name in fields:
                if name in ("obs", "action") or (name,) in marks.FLAGS:
                    raise ValueError(f"write changes only rewards and extra fields, not {name}")
                nest.matching(self.store.columns, name)
            columns = {path: c for path, c in self.store.columns.items() if path[0] in fields}
            values = schema.conformed_leaves(nest.flatten(fields), columns, rows.shape, "the write")
            for path, column in columns.items():
                put_rows(column, rows[stored], values[path][stored])
            return int(np.count_nonzero(stored))

    def clear(self) -> None:
        """Evict every step. Open episodes go on from their current observation."""
        with self._lock:
            self.store.clear()

    # Reading

    def episodes(self, partial: bool = False) -> Episodes:
        """A copy of the finished, fully stored episodes, oldest first. With `partial`, also what
        is stored of open ones (as truncated) and of partly evicted ones."""
        with self._lock:
            return Episodes(*transfer.copy_out(self.store, partial))

    def locate(self, step_ids: Any) -> tuple[Index, Index]:
        """The episode id and the timestep of each step id; -1 for -1 and for evicted ids."""
        with self._lock:
            return reading.locate(self.store, step_ids)

    def current_obs(self, stack: int | None = None) -> Nest:
        """A copy of the observation to act on next, or of the last `stack`, oldest first.

        Frames before the episode's first stored one repeat it. An environment that has ended and
        not yet reset shows its final observation.
        """
        with self._lock:
            ring = self.store
            self._feed.require_open(_ALL)
            back = np.arange(1 - whole_number("stack", 1 if stack is None else stack), 1)
            slots = ring.current.astype(INT)
            first, stop = ring.extent(slots)
            positions = np.maximum(stop[:, None] + back, np.minimum(first, stop)[:, None])
            pick = (_ALL if self._lead else 0, 0 if stack is None else _ALL)
            frames = {
                path: reading.observations(ring, path, slots, positions)[pick]
                for path in ring.finals
            }
        return nest.unflatten(frames)["obs"]

    # Saving

    def guard(self) -> AbstractContextManager[Any]:
        return self._lock

    def state(self) -> State:
        return self.store.state() | {
            "capacity": self.capacity,
            "num_envs": self.num_envs,
            "autoreset": self.autoreset,
            "resetting": self._autoreset.resetting,
            "spec": [
                [list(path), list(shape), dtype.str]
                for path, (shape, dtype) in self._feed.specs.items()
            ],
            "settled": self._feed.settled,
            "last_ids": self._feed.last_ids(),
        }

    def __setstate__(self, state: State) -> None:
        Buffer.__init__(self, state["capacity"], state["num_envs"], state["autoreset"])
        self.store.restore(state)
        self._autoreset.advance(_ALL, state["resetting"])
        self._feed.specs = {
            tuple(path): Spec(tuple(shape), np.dtype(dtype)) for path, shape, dtype in state["spec"]
        }
        self._feed.settled, self._feed.last = state["settled"], state["last_ids"]
        self.store.has_fields = state["settled"]
        self._feed.note_state()
