"""What samplers may ask of a source's storage, whether it is fixed or a ring.

| word     | meaning                                                                       |
|----------|-------------------------------------------------------------------------------|
| lane     | one environment's stream of steps; a dataset is one lane                      |
| position | a step's place in its lane, counted for ever                                  |
| row      | where the step lies now, in every column                                      |
| id       | `position * lanes + lane`                                                     |
| slot     | an episode's place in the episode table (`start`, `stop`, `end`, `finals`...) |
| head     | the position after a lane's newest step                                       |
| tail     | the position of a lane's oldest stored step                                   |

In shapes, R is the number of rows.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

from episodic.primitives.arrays import Array, Index
from episodic.primitives.journal import Journal
from episodic.primitives.nest import Path
from episodic.primitives.runs import Runs
from episodic.storage.gaps import Gaps


class Decoder(Protocol):
    """Turns the integers that a frame column stores, its keys, into frames."""

    def decode(self, keys: Sequence[Array]) -> list[Array]:
        """The frames of each array of keys, which may have any leading axes. Key 0 gives zeros."""


class Store(Protocol):
    """Hold `journal.lock` and call `journal.finish()` before reading. Never write to its arrays.

    The arrays of the episode table may be strided and may be replaced by any add: index them with
    `[]`, since `take` would copy them whole, and do not keep them.
    """

    live: bool  # whether steps come and go
    num_lanes: int
    capacity: int  # the most steps that it holds
    journal: Journal
    clears: int  # how often it has been cleared
    has_fields: bool  # whether `columns` is complete, as a buffer's is not before its first step

    columns: dict[Path, Array]  # [R, ...]; the two flags are not among them, but in `marks`
    obs_paths: Collection[Path]  # those of `columns` that are leaves of the observation
    marks: Array  # [R] uint8
    slots: Array  # [R] int32
    heads: Index  # for each lane, the position after its newest step

    # The episode table, by slot:
    start: Index  # the position of the episode's timestep 0, stored or not
    stop: Index  # the position after its last step; beyond every position while it is open
    end: Array  # the mark of its last step, as any integer type; PLAIN while it is open
    finals: dict[Path, Array]  # its final observation, or its last one if that is unknown
    known: Array  # whether the final observation is known
    finals_before: Index  # the final observations that come before it in its lane's stream
    per_episode: dict[Path, Array]  # values that belong to a whole episode

    @property
    def decoders(self) -> Mapping[Path, Decoder]:
        """For the paths at which `columns` and `finals` hold the keys of frames."""

    @property
    def version(self) -> int:
        """It changes whenever the stored steps do."""

    @property
    def steps_added(self) -> int:
        """How many steps it has ever been given."""

    @property
    def gaps(self) -> Gaps | None:
        """Where steps are missing, apart from those before each lane's tail."""

    def __len__(self) -> int:
        """The number of stored steps."""

    def tails(self) -> Index:
        """For each lane, the position of its oldest stored step."""

    def frontier(self, finished_only: bool) -> Index:
        """A copy of the heads. With `finished_only`, an open episode's start replaces its head."""

    def random_rows(self, uniform: Array) -> Index:
        """Turn numbers in [0, 1) into rows, every stored step as likely. Some may hold no step."""

    def random_slots(self, uniform: Array) -> Index:
        """Turn numbers in [0, 1) into slots, every stored episode as likely. Some may hold none.

        Which episode a number gives depends on the contents alone, and not on their slots.
        """

    def extent(self, slots: Index) -> tuple[Index, Index]:
        """The stored positions `[first, stop)` of episodes. An evicted one has `first >= stop`."""

    def lanes_of(self, slots: Index) -> Index:
        """The lane of each episode."""

    def rows_at(self, slots: Index, positions: Index) -> Index:
        """The rows of positions in these episodes' lanes. It may return `positions` itself."""

    def lane_rows(self, lanes: Index, positions: Index) -> Index:
        """The rows of positions in these lanes. It may return `positions` itself."""

    def rows_between(self, low: Index, high: Index, before: int = 0, after: int = 0) -> Index:
        """The distinct rows of each lane's positions `[low - before, high + after)`."""

    def rows_changed(self, heads: Index, before: int, after: int) -> tuple[Index, Index]:
        """The rows of the steps that were added since the lanes had these heads; and those again
        with the `before` steps before them, the rows that were evicted, and the `after` oldest.

        Both may include rows that hold no step, and the second also other steps. Neither lists a
        row twice.
        """

    def runs(self, slots: Index, first: Index, lengths: Index, targets: Index) -> Runs:
        """The runs that copy each episode's steps from position `first` on to `targets`."""

    def rows_after(self, rows: Index, steps: Index) -> Index:
        """The rows [B, T] that lie `steps` [T] further along each row's lane."""

    def ids_of(self, rows: Index) -> Index:
        """The ids of the steps in these rows. It may return `rows` itself."""

    def slots_and_positions(self, rows: Index) -> tuple[Index, Index]:
        """The slot and the position of each row."""

    def episode_ids(self, slots: Index) -> Index:
        """The id of each episode. Ids count episodes in the order in which they began."""

    def slots_in_order(self) -> Index:
        """Every slot that may hold a step, in order of their episodes' ids."""

    def find(self, step_ids: Any) -> tuple[Index, Array]:
        """The rows of ids of any shape, and which are stored: -1 and evicted ids are not.

        Pass the user's own ids and not a converted copy, since too narrow a dtype is refused.
        """


def never_issued(ids: Index) -> ValueError:
    return ValueError(f"the id {ids.flat[0]} was never issued; use the ids of a batch or an add")
