"""The live, bounded source, fed the way an environment is driven."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import INT, Index, has_true
from episodic.primitives.autoreset import Autoreset
from episodic.primitives.checks import checked_names, conform, whole_number
from episodic.primitives.environments import autoreset_of, spaces_of
from episodic.primitives.journal import locked, setting
from episodic.primitives.nest import Nest
from episodic.primitives.state import Saveable, State
from episodic.sources import buffer_state, extending, rollout_input, schema
from episodic.sources.episodes import Episodes
from episodic.sources.feed import Feed
from episodic.sources.fields import Fields, checked_frames
from episodic.storage import marks, reading
from episodic.storage.contents import Contents
from episodic.storage.frames.settings import Frames
from episodic.storage.ring import Ring
from episodic.storage.rollout import read_rollout


class Buffer(Saveable):
    """Keeps the latest `capacity // num_envs` steps of each environment.

    Without `num_envs` there is one environment, and no input has a batch axis. With it,
    `autoreset` must say how the environments reset: "next_step", "same_step" or "disabled".
    Shapes and dtypes come from the first step, or from `spec`, a dict from field name to a nest
    of anything with `.shape` and `.dtype`. `frames` names the fields to store as `Frames`. With
    `folder`, the fields live in scratch files there, which go when the buffer does.

    Inputs are copied. A call that is refused or interrupted is made whole or not at all, and one
    thread may add while others sample.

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
        *,
        frames: Mapping[str, Frames] | None = None,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        self._autoreset = Autoreset(num_envs, autoreset)
        lanes = self._autoreset.num_envs or 1
        self.capacity = whole_number("capacity", capacity, least=lanes)
        if not isinstance(spec, Mapping | None):
            raise ValueError('spec must be a dict of fields, such as {"obs": space}')
        declared = {
            name: field for name, field in (spec or {}).items() if (name,) not in marks.FLAGS
        }
        folder = None if folder is None else os.path.abspath(os.path.expanduser(folder))
        self.store = Ring(lanes, self.capacity // lanes, folder)
        fields = Fields(self.store, schema.declared_specs(declared), checked_frames(frames))
        self.feed = Feed(self.store, self._autoreset, fields)
        self._rollout_positions = np.zeros(lanes, INT)  # of each lane's next step for `rollout`
        self.journal, self._lock = self.store.journal, self.store.journal.lock

    @classmethod
    def for_env(
        cls,
        env: Any,
        capacity: int,
        autoreset: Any = None,
        spec: Mapping[str, Any] | None = None,
        *,
        frames: Mapping[str, Frames] | None = None,
        folder: str | os.PathLike[str] | None = None,
    ) -> Buffer:
        """A buffer with the spaces, `num_envs` and autoreset mode of a Gymnasium environment, a
        Stable-Baselines3 VecEnv or a bandit. `autoreset` and `spec` override what it declares."""
        num_envs, mode = autoreset_of(env)
        mode, spec = mode if autoreset is None else autoreset, spaces_of(env) | dict(spec or {})
        return cls(capacity, num_envs, mode, spec, frames=frames, folder=folder)

    @property
    def num_envs(self) -> int | None:
        return self._autoreset.num_envs

    @property
    def autoreset(self) -> str:
        return self._autoreset.mode

    @locked
    def __len__(self) -> int:
        return len(self.store)

    @property
    def num_steps(self) -> int:
        return len(self)

    @property
    @locked
    def lengths(self) -> Index:
        """The stored steps of each episode that has any, open or not, oldest first."""
        return Contents.oldest_first(self.store, partial=True).lengths

    @property
    def num_episodes(self) -> int:
        return len(self.lengths)

    @property
    @locked
    def nbytes(self) -> int:
        return self.store.nbytes + self.feed.fields.frame_bytes

    def __repr__(self) -> str:
        envs = f"num_envs={self.num_envs}, autoreset={self.autoreset!r}"
        return f"Buffer({len(self)} of {self.capacity} steps, {envs})"

    # Feeding

    @locked
    def start(self, obs: Nest, envs: Any = None) -> None:
        """Begin episodes at `obs`, after a reset. An open episode is closed as truncated."""
        self.feed.start(obs, envs)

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
        # This is `@locked`, written out to save two calls.
        with self._lock: self.feed.add(self.feed, action, next_obs, reward, terminated, truncated, info, envs, extras)  # noqa: E501, E701  # fmt: skip

    @locked
    def add_rollout(
        self,
        action: Nest,
        next_obs: Nest,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Any = None,
        envs: Any = None,
        **extras: Nest,
    ) -> Index:
        """T calls of `add`, all or nothing, with time as the first axis of every input.

        Returns the step ids [T, N], with -1 for a reset row. In `same_step` mode, `info` is
        `{"final_obs": ...}` with the same leading axes, read only at ends, or with None there if
        they are unknown; or a list of each row's `info`. In `disabled` mode, only the last row
        may end an episode.
        """
        step = (action, next_obs, reward)
        return rollout_input.add_rollout(self.feed, step, extras, terminated, truncated, info, envs)

    @property
    @locked
    def last_ids(self) -> Index:
        """The step ids of the latest add, one for each of its rows; -1 where it stored no step."""
        ids = self.feed.last_ids()
        return ids if self.num_envs else ids[0]

    @locked
    def extend(self, episodes: Episodes) -> Index:
        """Copy whole episodes in, and return their step ids [num_steps].

        Each goes to the environment with the fewest steps, among those with no open episode.
        Episodes that fit in the free capacity, but not into single environments, are refused.
        """
        if not isinstance(episodes, Episodes):
            episodes = Episodes.from_list([episodes] if isinstance(episodes, Mapping) else episodes)
        return extending.extend(self.feed, episodes) if len(episodes) else np.zeros(0, INT)

    @locked
    def write(self, step_ids: Any, **fields: Nest) -> int:
        """Overwrite extra fields or rewards, given as `step_ids.shape + field shape`.

        Skips -1 and evicted ids, and returns how many were written.
        """
        ring, own_fields = self.store, self.feed.fields
        rows, stored = ring.find(step_ids)
        for name in fields:
            if name in ("obs", "action") or (name,) in marks.FLAGS:
                raise ValueError(f"write changes only rewards and extra fields, not {name}")
            nest.matching(ring.columns, name)
        values = own_fields.conformed(nest.flatten(fields), fields, rows.shape, "the write")
        self.feed.before_writing()
        kept, rows = {path: leaf[stored] for path, leaf in values.items()}, rows[stored]
        ring.overwrite(rows, own_fields.encoded(kept, ring.lanes_of_rows(rows)))
        return len(rows)

    @locked
    def clear(self) -> None:
        """Evict and erase every step. Open episodes go on, and keep their last 256 observations
        for `current_obs` and for the frame stacks of `rollout`."""
        if self.store.columns:
            self.feed.before_writing()
            given_up = setting(self, "_rollout_positions", self.store.heads.copy())
            self.store.clear(self.feed.is_ready(), [given_up])
            for path, encoder in self.feed.fields.encoders.items():
                encoder.erase_all_but(self.store.history.keys_in_use(path))

    # Reading

    @locked
    def episodes(self, partial: bool = False) -> Episodes:
        """A copy of the finished, fully stored episodes, oldest first. With `partial`, also what
        is stored of open ones (as truncated) and of partly evicted ones."""
        ring, contents = self.store, Contents.oldest_first(self.store, partial)
        columns, finals = self.feed.fields.as_frames(
            {path: contents.column(path) for path in ring.columns},
            {path: contents.last_obs(path) for path in ring.obs_paths},
        )
        return Episodes(
            columns | {("terminated",): contents.flags()["terminated",]},
            contents.offsets,
            finals,
            contents.known,
            first_timesteps=contents.first_timesteps,
            after_terminal=contents.after_terminal(),
        )

    @locked
    def rollout(
        self, length: int, stack: int | None = None, fields: Sequence[str] | None = None
    ) -> dict[str, Nest]:
        """The oldest `length` steps of each environment that no rollout has taken, as [length, N].

        A column with fewer steps is padded with zeros at its end. To the fields it adds `next_obs`,
        `step_id` (-1 on padding), `is_first`, `mask` (the rows to learn from) and `bootstrap` (the
        rows for which `gae` needs the value of `next_obs`). `stack` is as for `Transitions`.
        Whatever `fields` names, the rewards, discounts and flags are kept.
        """
        length = whole_number("length", length)
        stack = None if stack is None else whole_number("stack", stack)
        fields = None if fields is None else checked_names("fields", fields)
        leaves, counts = read_rollout(self.store, self._rollout_positions, length, stack, fields)
        rollout = nest.unflatten(leaves)
        self._rollout_positions = self._rollout_positions + counts
        return rollout

    @locked
    def locate(self, step_ids: Any) -> tuple[Index, Index]:
        """The episode id and the timestep of each step id; -1 for -1 and for evicted ids."""
        return reading.locate(self.store, step_ids)

    @locked
    def current_obs(self, stack: int | None = None) -> Nest:
        """A copy of the observation to act on next, or of the last `stack`, oldest first.

        Frames before the episode's start repeat its first. In `next_step` mode, an environment
        whose reset is due shows its final observation. In `disabled` mode, call `start` first.
        """
        ring, depth = self.store, whole_number("stack", 1 if stack is None else stack)
        self.feed.require_open(self.feed.lanes)
        pick = (slice(None) if self.num_envs else 0, 0 if stack is None else slice(None))
        leaves = {
            path: reading.decoded(ring, path, [stacks])[0][pick]
            for path, stacks in ring.history.current(depth).items()
        }
        return nest.unflatten(leaves)["obs"]

    # Saving

    def guard(self) -> AbstractContextManager[Any]:
        return self._lock

    @locked
    def state(self) -> State:
        return {
            "capacity": self.capacity,
            "num_envs": self.num_envs,
            "autoreset": self.autoreset,
            "frames": self.feed.fields.frames,
            "steps_rolled_out": self._rollout_positions,
        } | buffer_state.state_of(self.feed)

    def __setstate__(self, state: State) -> None:
        if "lanes" in state:  # release 0.1.0 pickled it
            from episodic.formats.native.format_1_pickles import upgraded_buffer

            state = upgraded_buffer(state)
        arguments = (state["capacity"], state["num_envs"], state["autoreset"])
        Buffer.__init__(self, *arguments, frames=state["frames"], folder=state.get("folder"))
        buffer_state.restore(self.feed, state)
        taken = state.get("steps_rolled_out", self.store.tails())
        self._rollout_positions = conform("steps_rolled_out", taken, INT, (self.store.num_lanes,))
        if has_true((self._rollout_positions < 0) | (self._rollout_positions > self.store.heads)):
            raise ValueError("steps_rolled_out counts steps that were never added")
