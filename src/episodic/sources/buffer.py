"""The live, bounded source, fed the way an environment is driven."""

from __future__ import annotations

import heapq
import inspect
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import INT, Array, Index, has_false, put_rows
from episodic.primitives.autoreset import Autoreset, autoreset_of
from episodic.primitives.checks import as_array, as_flags, whole_number
from episodic.primitives.nest import Nest, Path
from episodic.primitives.state import Saveable, State
from episodic.sources import final_obs, marks, schema
from episodic.sources.episodes import Episodes
from episodic.sources.ring import Ring, SomeLanes
from episodic.sources.schema import Spec, StepWriters

_ALL = slice(None)
_FEW = 5  # up to this many episodes end faster one at a time than as arrays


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
        self._specs = schema.declared_specs(
            {k: v for k, v in (spec or {}).items() if (k,) not in marks.FLAGS}
        )
        self.store = Ring(lanes, self.capacity // lanes)
        self._lock = self.store.lock
        self._lead = self._autoreset.lead
        self._lanes = np.arange(lanes)
        self._settled = False  # whether a step has fixed the fields
        self._writers: dict[tuple[int, ...], StepWriters] = {}
        self._steady: StepWriters | None = None  # set while every environment is mid-episode
        # The latest add: None if every environment stepped, else its ids, or its lanes and mask.
        self._last: Array | tuple[Index, Array] | None = np.full(lanes, -1)

    @classmethod
    def for_env(
        cls, env: Any, capacity: int, autoreset: Any = None, spec: Mapping[str, Any] | None = None
    ) -> Buffer:
        """A buffer with the spaces, `num_envs` and autoreset mode of a Gymnasium environment, a
        Stable-Baselines3 VecEnv or a bandit. `autoreset` and `spec` override what it declares."""
        num_envs, mode = autoreset_of(env)
        declared = {}
        for field, name in (("obs", "observation"), ("action", "action"), ("reward", "reward")):
            for attribute in (f"single_{name}_space", f"{name}_space", f"{name}_spec"):
                found = getattr(env, attribute, None)
                if found is not None and not inspect.isroutine(found):
                    declared[field] = found
                    break
        return cls(
            capacity,
            num_envs,
            mode if autoreset is None else autoreset,
            declared | dict(spec or {}),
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
            return self.store.stored_episodes(partial=True)[2]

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
            ring = self.store
            lanes: Any = self._lanes if self._lead else 0
            lead = self._lead
            if envs is not None:
                lanes, masked = self._autoreset.chosen(envs)
                obs, lead = (
                    self._masked({"obs": obs}, lanes)["obs"] if masked else obs,
                    (len(lanes),),
                )
            if ring.finals or self._settled:
                self._writers_for(lead).obs(ring.spare_rows[lanes], obs)
            else:
                specs = schema.completed_specs(self._specs, {"obs": obs}, lead)
                ring.require_room(specs)
                columns = ring.with_columns(nest.under(specs, "obs"))
                schema.writer(columns, ("obs",), lead)(ring.spare_rows[lanes], obs)
                self._adopt(specs, columns)
            for some in _singly(lanes):
                ring.restart(some)
            self._autoreset.restart(lanes)
            self._note_steady()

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
        with self._lock:
            ring, writers = self.store, self._steady
            if (
                writers is None
                or envs is not None
                or not self._autoreset.no_ends(terminated, truncated)
            ):
                step = {"action": action, "obs": next_obs, "reward": reward}
                self._add_with_events(step, extras, terminated, truncated, info, envs)
                return
            rows: Any
            if self._lead:
                rows, spare_rows = ring.rows, ring.spare_rows
            else:
                rows = ring.rows.item()
                spare_rows = rows + 1
            write_obs, write_action, write_reward, write_extras, has_extras = writers
            write_obs(spare_rows, next_obs)
            write_action(rows, action)
            write_reward(rows, reward)
            if extras or has_extras:
                write_extras(rows, extras)
            if ring.num_lanes == 1:
                ring.advance_single()
            else:
                ring.advance()
            self._last = None

    def _add_with_events(
        self,
        step: dict[str, Nest],
        extras: dict[str, Nest],
        terminated: Any,
        truncated: Any,
        info: Any,
        envs: Any,
    ) -> None:
        """An add in which episodes may end or begin, or only some environments take part."""
        ring, lanes, masked = self.store, self._lanes, False
        where: Any = _ALL  # the same as `lanes`, but a slice is faster
        given = lead = self._lead
        if envs is not None:
            lanes, masked = self._autoreset.chosen(envs)
            where, lead = lanes, (len(lanes),)
            given = given if masked else lead
        terminated = as_flags("terminated", terminated, given).ravel()
        ended = terminated | as_flags("truncated", truncated, given).ravel()
        if masked:
            step, extras = self._masked(step, lanes), self._masked(extras, lanes)
            terminated, ended = terminated[lanes], ended[lanes]

        resets = self._autoreset.reset_rows(where, ended)
        if self._steady is None:
            self._require_open(where, resets)
        ends = ended.nonzero()[0]
        if len(ends):
            endings = self._endings(info, lanes[ends] if masked else ends, given, terminated[ends])
        rows, obs_rows, stepping = ring.rows[where], ring.spare_rows[where], None
        if resets is not None:  # a reset is no step: its observation becomes the current one
            stepping = ~resets
            obs_rows = rows + stepping.astype(INT)
        self._write(rows, obs_rows, step, extras, lead)

        # Nothing below can be refused.
        if envs is not None:
            chosen = np.zeros(ring.num_lanes, bool)
            chosen[lanes] = True if stepping is None else stepping
            stepping = chosen
        ring.advance(stepping)
        self._last = None if stepping is None else (self._lanes if masked else lanes, stepping)
        if resets is not None:
            for some in _singly(lanes[resets]):
                ring.open(some)
        if len(ends):
            self._end_episodes(lanes[ends], *endings)
        self._autoreset.advance(where, ended)
        self._note_steady()

    def _require_open(self, lanes: Index | slice, resets: Array | None) -> None:
        ready = self.store.running[lanes] if resets is None else self.store.running[lanes] | resets
        if has_false(ready):
            who = (
                f"environment {self._lanes[lanes][ready.argmin()]}" if self._lead else "the buffer"
            )
            raise ValueError(
                f"{who} has no open episode (autoreset={self.autoreset!r}); "
                "call start(obs) after every env.reset()"
            )

    def _endings(
        self, info: Any, rows: Index, lead: tuple[int, ...], terminated: Array
    ) -> tuple[Array, dict[Path, Array] | None, bool]:
        """For the rows that ended: their marks, final observations, and if those are known."""
        finals, known = None, True
        if self.autoreset == "same_step":
            leaves = final_obs.final_observations(info, rows, lead)
            terminated, known = (
                final_obs.with_time_limits(info, rows, terminated),
                leaves is not None,
            )
            if leaves is not None:
                finals = schema.conformed_leaves(
                    leaves, self.store.finals, (len(rows),), "final_obs"
                )
        elif self.autoreset == "next_step" and final_obs.mentions_final_obs(info, rows):
            raise ValueError(
                "info holds a final observation, so this environment has already reset, which "
                "contradicts autoreset='next_step'; use autoreset='same_step'"
            )
        return marks.end_marks(terminated, known), finals, known

    def _end_episodes(
        self, lanes: Index, ends: Array, finals: dict[Path, Array] | None, known: bool
    ) -> None:
        for number, some in enumerate(_singly(lanes)):
            picks = number if isinstance(some, int) else np.arange(len(lanes))
            self.store.close(some, ends[picks], known, finals, picks)
            if self.autoreset == "same_step":
                self.store.open(some)

    def _write(
        self,
        rows: Index,
        obs_rows: Index,
        step: dict[str, Nest],
        extras: dict[str, Nest],
        lead: tuple[int, ...],
    ) -> None:
        if self._settled:
            writers = self._writers_for(lead)
        else:
            if "obs" in extras:
                raise ValueError("obs is not an extra field: it comes from start and next_obs")
            specs = schema.completed_specs(self._specs, step | extras, lead)
            columns = self.store.with_columns(specs)
            writers = StepWriters.of(columns, lead)
        writers.obs(obs_rows, step["obs"])
        writers.action(rows, step["action"])
        writers.reward(rows, step["reward"])
        if extras or writers.has_extras:
            writers.extras(rows, extras)
        if not self._settled:
            self._adopt(specs, columns)
            self._settled = True

    def _adopt(self, specs: dict[Path, Spec], columns: dict[Path, Array]) -> None:
        self.store.install(columns)
        self._specs, self._writers = specs, {}

    def _writers_for(self, lead: tuple[int, ...]) -> StepWriters:
        if lead not in self._writers:
            self._writers[lead] = StepWriters.of(self.store.columns, lead)
        return self._writers[lead]

    def _note_steady(self) -> None:
        steady = self._settled and not has_false(self.store.running)
        self._steady = self._writers_for(self._lead) if steady else None

    def _masked(self, fields: dict[str, Nest], lanes: Index) -> dict[str, Nest]:
        """The rows `lanes` of a whole batch."""
        picked = {}
        for path, leaf in nest.flatten(fields).items():
            array = as_array(nest.name_of(path), leaf)
            if array.shape[:1] != self._lead:
                raise ValueError(
                    f"{nest.name_of(path)} has shape {array.shape}; with a mask as envs, give all "
                    f"{self.num_envs} rows, or else give envs as integers"
                )
            picked[path] = array[lanes]
        return nest.unflatten(picked)

    @property
    def last_ids(self) -> Index:
        """The step ids of the latest add, one for each of its rows; -1 where it stored no step."""
        with self._lock:
            if isinstance(self._last, np.ndarray):
                ids = self._last.copy()
            else:
                ids = self.store.next_ids - self.store.num_lanes
                if self._last is not None:
                    lanes, stepping = self._last
                    ids = np.where(stepping, ids, -1)[lanes]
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
            ring, source = self.store, episodes.store
            lanes = self._lanes_for(episodes.lengths)
            specs, lead = self._specs, (episodes.num_steps,)
            if not self._settled:
                specs = schema.completed_specs(specs, nest.unflatten(source.columns), lead)
            columns = ring.columns if self._settled else ring.with_columns(specs)
            values = schema.conformed_leaves(source.columns, columns, lead, "the episodes")
            obs = nest.under(columns, "obs")
            finals = schema.conformed_leaves(source.finals, obs, (len(episodes),), "final_obs")
            if not self._settled:
                self._adopt(specs, columns)
                self._settled = True
            self._last = np.atleast_1d(self.last_ids)
            return ring.append(lanes, source, values, finals)

    def _lanes_for(self, lengths: Index) -> Index:
        ring = self.store
        idle = np.flatnonzero(~ring.running)
        if not len(idle):
            raise ValueError(
                "extend needs an environment with no open episode; "
                "call it before start, or after an episode ends"
            )
        if lengths.max() > ring.share:
            raise ValueError(
                f"an episode of {lengths.max()} steps is longer than the {ring.share} that one "
                "environment keeps; raise the capacity"
            )
        if len(idle) == 1:
            return idle.repeat(len(lengths))
        queue = sorted(zip((ring.heads - ring.floors)[idle].tolist(), idle.tolist()))
        lanes = []
        for length in lengths.tolist():
            steps, lane = queue[0]
            heapq.heapreplace(queue, (steps + length, lane))
            lanes.append(lane)
        return np.array(lanes, INT)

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
            return Episodes(*self.store.copy_out(partial))

    def locate(self, step_ids: Any) -> tuple[Index, Index]:
        """The episode id and the timestep of each step id; -1 for -1 and for evicted ids."""
        return self.store.locate(step_ids)

    def current_obs(self, stack: int | None = None) -> Nest:
        """A copy of the observation to act on next, or of the last `stack`, oldest first.

        Frames before the episode's first stored one repeat it. An environment that has ended and
        not yet reset shows its final observation.
        """
        with self._lock:
            ring = self.store
            self._require_open(_ALL, self._autoreset.resetting)
            back = np.arange(1 - whole_number("stack", 1 if stack is None else stack), 1)
            slots = ring.current.astype(INT)
            first, stop = ring.extent(slots)
            positions = np.maximum(stop[:, None] + back, np.minimum(first, stop)[:, None])
            pick = (_ALL if self._lead else 0, 0 if stack is None else _ALL)
            frames = {path: ring.observations(path, slots, positions)[pick] for path in ring.finals}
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
                [list(path), list(shape), dtype.str] for path, (shape, dtype) in self._specs.items()
            ],
            "settled": self._settled,
            "last_ids": np.atleast_1d(self.last_ids),
        }

    def __setstate__(self, state: State) -> None:
        Buffer.__init__(self, state["capacity"], state["num_envs"], state["autoreset"])
        self.store.restore(state)
        self._autoreset.resetting[:] = state["resetting"]
        self._specs = {
            tuple(path): Spec(tuple(shape), np.dtype(dtype)) for path, shape, dtype in state["spec"]
        }
        self._settled, self._last = state["settled"], state["last_ids"]
        self._note_steady()


def _singly(lanes: SomeLanes) -> list[SomeLanes]:
    """A few lanes as integers, or many as one array."""
    if isinstance(lanes, int) or len(lanes) > _FEW:
        return [lanes]
    singles: list[SomeLanes] = lanes.tolist()
    return singles
