"""What a ring is given to append: checked values, in the dtypes of its columns.

A *block* is the steps of one call. It has one of three forms: `Block`, `Rollout` or `OneStep`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from episodic.primitives.arrays import Array, Index
from episodic.primitives.nest import Path
from episodic.primitives.pieces import Unread


class Block(NamedTuple):
    """Any steps for any lanes, as P parts. A part is consecutive steps of one episode.

    The parts of a lane are listed in order of time. Only the last may leave its episode open, and
    one that ends an episode that was open before has a step. If a lane's first part begins an
    episode, the one that was open there is truncated.
    """

    lanes: Index  # [P]
    lengths: Index  # [P]
    begins: Array  # [P]; if false, the part goes on with its lane's open episode
    ends: Array  # [P]
    terminated: Array  # [P], for a part that ends
    known: Array  # [P]; false if the part ends and its final observation is unknown
    # The observation after each part's last step, or if that is unknown, the step's own.
    last_obs: Mapping[Path, Array | Unread]  # [P, ...]
    values: Mapping[Path, Array | Unread]  # the fields of the steps, without the flags
    sources: Index  # [P], the row of each part's first step in `values`

    # `terminated` of every step, part after part. It is needed only if one is set before an end.
    terminals: Array | None = None
    episode_ids: Index | None = None  # [P], for a part that begins; by default, the next ones
    first_timesteps: Index | None = None  # [P], for a part that begins; by default 0
    after_terminal: Array | None = None  # [P]: the missing step before it had `terminated` set


class Rollout(NamedTuple):
    """A block of T rows for each of K lanes. A row holds a step and the observation that it led
    to, or is a reset, which holds only the first observation of an episode."""

    lanes: Index  # [K]
    values: Mapping[Path, Array]  # [T, K, ...]
    ids: Index  # [T, K]; it means nothing at a reset
    resets: Array | None  # [T, K]
    # The parts of the lanes in which an episode begins or ends, if there are any, with no `values`.
    parts: Block | None


@dataclass(slots=True)
class OneStep:
    """A block of at most one step for each lane, already written to `Ring.rows_for_step`."""

    idle: Index  # the lanes that take no step
    ending: Index  # the lanes whose step ends their episode
    terminated: Array  # for each of those
    known: bool  # whether their final observations are known
    final_obs: Mapping[Path, Array] | None  # None if they are the observations that were written
    ends_begin: bool  # whether the observations written there are the first of new episodes
    resetting: Index  # the idle lanes whose written observation is the first of a new episode


Add: TypeAlias = Callable[..., None]  # it takes the caller, and then the arguments of `Buffer.add`


class Feeder(NamedTuple):
    """What `Ring.steady_add` needs from its caller. Each writer takes rows and a value."""

    write_action: Callable[[Any, Any], None]
    write_obs: Callable[[Any, Any], None]
    write_reward: Callable[[Any, Any], None]
    write_extras: Callable[[Any, Any], None]
    has_extras: bool
    no_ends: Callable[[Any, Any], bool]
    add_any: Add
