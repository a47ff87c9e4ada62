"""The priorities of one sampler, and how they follow a buffer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import INT, Array, Index, has_false, has_true, largest, offsets_of
from episodic.primitives.checks import as_integers, conform
from episodic.primitives.journal import Write, calling, setting
from episodic.primitives.state import State
from episodic.primitives.sum_tree import WEIGHT, SumTree
from episodic.sampling.fresh import FreshQueue
from episodic.sampling.prioritized import MassFormula, Prioritized
from episodic.sampling.recent_largest import RecentLargest
from episodic.sampling.selection import Selection
from episodic.storage import marks
from episodic.storage.store import Store

_PIECE = 1 << 14  # the steps that are saved or restored at a time, so that temporaries stay small
_NO_IDS = np.zeros(0, INT)


class _Seen:
    """Where the store stood when the priorities last caught up with it."""

    __slots__ = ("clears", "frontier", "heads", "steps_added", "version")

    def __init__(self, store: Store, finished_only: bool) -> None:
        self.version, self.clears, self.steps_added = store.version, store.clears, store.steps_added
        self.heads = store.heads.copy()
        self.frontier = store.frontier(True) if finished_only else self.heads


class Priorities:
    """One mass for each row. They catch up with the buffer when they are next used.

    The tree holds the masses of eligible anchors, and zeros for the other rows. Those are never
    drawn or updated, so in the tree their large first priorities would crowd out the rest.

    Call its methods under the store's lock. `uniform` draws when every mass is zero.
    """

    def __init__(self, uniform: Selection, settings: Prioritized) -> None:
        self.store, self.settings, self._uniform = uniform.store, settings, uniform
        self._formula = MassFormula(settings)
        self._recent = RecentLargest(self.store.capacity or 1)
        self._first_mass = (0.0, 0.0)  # the priority that new steps last got, and its mass
        self._ceiling: float | None = None  # a bound on all masses; None until it is worked out
        self._drawn: tuple[int, bytes, Index] = (-1, b"", _NO_IDS)  # version, ids and rows
        self._seen = _Seen(self.store, uniform.rule.finished_only)
        self._seen.version = self._seen.clears = -1  # so the first catch-up looks at every row
        self._allocate()

    def _allocate(self) -> None:
        size = len(self.store.marks)
        self._tree = SumTree(size)
        self._fresh = FreshQueue(size, self._uniform.find) if self.settings.fresh_first else None
        self._mass = np.full(size, np.nan, WEIGHT)  # NaN until a step gets its first priority

    # Drawing and updating

    def draw(self, rng: np.random.Generator, size: int) -> tuple[Index, Array, Write | None]:
        """Rows, their masses, and a write to commit once the batch is made, if some are fresh.

        Fresh rows come first, and their mass is infinite.
        """
        if self._fresh is None:
            return *self.draw_by_mass(rng, size), None
        self.catch_up()
        fresh, write = self._fresh.taking(size)
        rows, mass = self.draw_by_mass(rng, size - len(fresh))
        infinite = np.full(len(fresh), np.inf, WEIGHT)
        return np.concatenate([fresh, rows]), np.concatenate([infinite, mass]), write

    def draw_by_mass(self, rng: np.random.Generator, size: int) -> tuple[Index, Array]:
        self.catch_up()
        rows, mass = self._tree.draw(rng, size, self._ceiling or 0.0)
        if len(rows) < size:
            return self._uniform.draw(rng, size), np.ones(size, WEIGHT)
        return rows, mass

    def remember(self, rows: Index, ids: Index) -> None:
        """The next update is nearly always for this batch, whose rows then need no search."""
        self._drawn = (self._seen.version, ids.tobytes(), rows.copy())

    def update(self, step_ids: Any, priorities: Any) -> int:
        store, ids = self.store, as_integers("ids", step_ids)
        values, top = self._formula.checked(priorities, ids.shape)
        version, drawn_ids, rows = self._drawn
        eligible = None
        if version != store.version or ids.tobytes() != drawn_ids:
            rows, stored = (found.ravel() for found in store.find(step_ids))
            if has_false(stored):
                rows, values = rows[stored], values[stored]
                top = float(values.max(initial=0))
            self.catch_up()
            eligible = self._uniform.rule.eligible_mask(store, rows)
        if len(rows):
            store.journal.commit(
                [calling(self._assign, rows, self._formula(values), eligible, top)]
            )
        return len(rows)

    def _assign(self, rows: Index, mass: Array, eligible: Array | None, top: float) -> None:
        """Set the masses of rows, whose largest priority is `top`. It may be repeated."""
        if eligible is None:  # then the leaves show the duplicates, and a draw has just cached them
            self._tree.set(rows, mass)
            self._mass[rows] = mass = _largest_wins(self._tree.leaves, rows, mass)
        else:
            self._mass[rows] = mass
            self._tree.set(rows, _largest_wins(self._mass, rows, mass) * eligible)
        self._raise_ceiling(largest(mass))
        self._recent.note(self._seen.steps_added, top)

    def _raise_ceiling(self, mass: float) -> None:
        if self._ceiling is not None and mass > self._ceiling:
            self._ceiling = mass

    def total(self) -> float:
        self.catch_up()
        return self._tree.total()

    def largest_priority(self) -> float:
        self.catch_up()
        return self._recent.at(self._seen.steps_added)

    def raise_largest_priority(self, priority: float) -> None:
        top = self._formula.checked(priority, ())[1]
        self.catch_up()
        self._recent.note(self._seen.steps_added, top)

    # Following the buffer

    def catch_up(self) -> None:
        """Give new steps their first mass, and move anchors into the tree or out of it.

        Until its last line nothing has happened, since all before it can be repeated.
        """
        store, seen = self.store, self._seen
        if seen.version == store.version or not store.has_fields:
            return
        if len(self._mass) != len(store.marks):  # a buffer has no rows before its first start
            self._allocate()
        now = _Seen(store, self._uniform.rule.finished_only)
        if now.clears != seen.clears:
            new, rows, eligible = self._review_all(seen, now)
        else:
            new, rows, eligible = self._review_changes(seen, now)
        if self._ceiling is None or self._is_new_turn(now.steps_added):
            self._ceiling = float(self._mass.max(initial=0, where=marks.stored(store.marks)))
        if self._fresh is None:
            self._seen = now
        else:
            arrivals = rows if eligible is None else rows[eligible]
            store.journal.commit([*self._queueing(new, arrivals), setting(self, "_seen", now)])

    def _review_changes(self, seen: _Seen, now: _Seen) -> tuple[Index, Index, Array | None]:
        """The rows of new steps, the rows that were reviewed, and which of those are eligible."""
        store, rule = self.store, self._uniform.rule
        behind, ahead = rule.reach
        # Anchors appear just behind the frontier, and vanish among the oldest steps.
        new, rows = store.rows_changed(seen.heads, ahead, behind)
        if rule.finished_only:
            rows = np.concatenate([rows, store.rows_between(seen.frontier, now.frontier, ahead)])
        self._give_first_masses(new, now)
        eligible, mass = rule.eligible_mask(store, rows), self._mass[rows]
        self._tree.set(rows, mass if eligible is None else mass * eligible)
        return new, rows, eligible

    def _review_all(self, seen: _Seen, now: _Seen) -> tuple[Index, Index, None]:
        store = self.store
        new = store.rows_changed(seen.heads, 0, 0)[0]
        self._mass[new] = np.nan
        self._mass[~marks.stored(store.marks)] = 0
        self._give_first_masses(np.flatnonzero(np.isnan(self._mass)), now)
        rows = self._uniform.rule.rows(store)
        self._tree.clear()
        self._tree.set(rows, self._mass[rows])
        return new, rows, None

    def _give_first_masses(self, rows: Index, now: _Seen) -> None:
        """Some of the rows may hold no step."""
        if self.settings.initial is not None:
            rows = rows[marks.stored(self.store.marks[rows])]
            mass = self._formula(self._stored_priorities(rows))
            self._raise_ceiling(float(mass.max(initial=0)))
            self._mass[rows] = mass
            return
        priority = self._recent.at(now.steps_added)
        if priority != self._first_mass[0]:
            self._first_mass = priority, self._formula(np.array([priority])).item()
        self._raise_ceiling(self._first_mass[1])
        self._mass[rows] = self._first_mass[1]

    def _stored_priorities(self, rows: Index) -> Array:
        name = self.settings.initial
        values = self._initial_column()[rows].astype(np.float64).ravel()
        refused = self._formula.refused(values)
        if has_true(refused):
            step_id = self.store.ids_of(rows[refused])[0]
            mend = "buffer.write" if self.store.live else "with_fields"
            raise ValueError(
                f"the field {name!r} of the step with id {step_id} holds "
                f"{self._formula.fault(values[refused][0])}. Correct it with {mend}"
            )
        return values

    def check_initial(self) -> None:
        """Refuse a wrong `initial` at once, and in a dataset also a wrong value."""
        self._initial_column()
        if not self.store.live:
            self._stored_priorities(np.arange(len(self.store), dtype=INT))

    def _initial_column(self) -> Array:
        """The stored field that gives first priorities."""
        name = self.settings.initial or ""
        paths = nest.matching(self.store.columns, name)
        column = self.store.columns[paths[0]]
        is_one_array = len(paths) == 1 and paths[0] not in self.store.decoders
        if not is_one_array or column.size != len(column) or column.dtype.kind not in "biuf":
            raise ValueError(f"initial={name!r} must name a field of one number for each step")
        return column

    def _is_new_turn(self, steps_added: int) -> bool:
        """Whether the buffer has begun another turn of `capacity` steps since the last catch-up.
        The ceiling is then worked out afresh, so that it can come down."""
        return steps_added // self._recent.turn != self._seen.steps_added // self._recent.turn

    def _queueing(self, new: Index, eligible_rows: Index) -> list[Write]:
        """The writes that queue the eligible steps that have not been in the fresh queue."""
        fresh = self._fresh
        assert fresh is not None
        fresh.joined[new] = False
        arrivals = eligible_rows[~fresh.joined[eligible_rows]]
        ids = self.store.ids_of(arrivals)
        # Rows behind the frontier may also be among the changed ones, and so be listed twice.
        ids = np.unique(ids) if self._uniform.rule.finished_only else np.sort(ids)
        return [(fresh.joined, arrivals, True), fresh.pushing(ids)]

    # Saving

    def state(self) -> State:
        """It does not catch up, so a signal handler may call it in the middle of any method."""
        store, fresh = self.store, self._fresh
        mass, not_yet_fresh = np.full(len(store), np.nan, WEIGHT), [_NO_IDS]
        for part, lanes, positions in _in_saved_order(store.tails(), store.heads):
            seen = positions < self._seen.heads[lanes]
            rows = store.lane_rows(lanes[seen], positions[seen])
            mass[part][seen] = self._mass[rows]
            if fresh is not None:
                seen[seen.nonzero()] = fresh.joined[rows]
                not_yet_fresh.append(store.ids_of(store.lane_rows(lanes, positions)[~seen]))
        waiting = _NO_IDS if fresh is None else fresh.waiting()
        return {
            "mass": mass,
            "largest": [list(candidate) for candidate in self._recent.candidates],
            "ceiling": None if self._is_new_turn(store.steps_added) else self._ceiling,
            "fresh": waiting[store.find(waiting)[1]],
            "not_yet_fresh": np.concatenate(not_yet_fresh),
        }

    def restore(self, state: State, positions: tuple[Index, Index] | None = None) -> None:
        """`positions` is each lane's tail and head when the state was taken, if that was not at
        the same moment as the source's. Steps that only the source has count as new."""
        store, fresh = self.store, self._fresh
        tails, heads = store.tails(), store.heads
        saved_tails, saved_heads = positions or (tails, heads)
        mass = conform("mass", state["mass"], WEIGHT, (int((saved_heads - saved_tails).sum()),))
        if ((mass < 0) | np.isinf(mass)).any():
            raise ValueError("a saved priority is negative or infinite")
        for part, lanes, at in _in_saved_order(saved_tails, saved_heads):
            stored = (at >= tails[lanes]) & (at < heads[lanes])
            rows = store.lane_rows(lanes[stored], at[stored])
            self._mass[rows] = mass[part][stored]
            if fresh is not None:
                fresh.joined[rows] = True
        self._recent = RecentLargest(self._recent.turn, state["largest"])
        self._ceiling = None if state["ceiling"] is None else float(state["ceiling"])
        self._raise_ceiling(float(np.fmax.reduce(mass, initial=0)))
        if fresh is not None:
            fresh.joined[store.find(self._still_stored(state["not_yet_fresh"]))[0]] = False
            store.journal.commit([fresh.pushing(self._still_stored(state["fresh"]))])

    def _still_stored(self, step_ids: Any) -> Index:
        store, ids = self.store, as_integers("ids", step_ids)
        positions, lanes = np.divmod(ids, store.num_lanes)
        return ids[(positions >= store.tails()[lanes]) & (positions < store.heads[lanes])]


def _largest_wins(array: Array, rows: Index, values: Array) -> Array:
    """After `array[rows] = values`, give a row that is listed twice its largest value. Returns
    what the rows then hold."""
    if array[rows].tobytes() == values.tobytes():
        return values
    np.maximum.at(array, rows, values)
    winners: Array = array[rows]
    return winners


def _in_saved_order(tails: Index, heads: Index) -> Iterator[tuple[slice, Index, Index]]:
    """The steps of one lane after another, in pieces: a slice of them, their lanes and their
    positions."""
    offsets = offsets_of(heads - tails)
    for first in range(0, offsets[-1], _PIECE):
        numbers = np.arange(first, min(first + _PIECE, offsets[-1]), dtype=INT)
        lanes = offsets.searchsorted(numbers, "right") - 1
        yield slice(first, first + _PIECE), lanes, numbers - offsets[lanes] + tails[lanes]
