"""Checking what an environment returned, and then committing it to a ring."""

from __future__ import annotations

from typing import Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import INT, Array, Index, has_false, singly
from episodic.primitives.autoreset import Autoreset
from episodic.primitives.checks import as_array, as_flags
from episodic.primitives.nest import Nest, Path
from episodic.sources import final_obs, schema
from episodic.sources.schema import Spec
from episodic.sources.writers import StepWriter, StepWriters
from episodic.storage import marks
from episodic.storage.ring import Ring

_ALL = slice(None)


class Feed:
    """Every method first checks and writes to rows that hold no step, and only then commits."""

    def __init__(self, ring: Ring, autoreset: Autoreset, specs: dict[Path, Spec]) -> None:
        self.ring, self.autoreset, self.specs = ring, autoreset, specs
        self.settled = False  # whether a step has fixed the fields
        self.steady: StepWriter | None = None  # set while every environment is in mid-episode
        # The latest add: None if every environment stepped, else its ids, or its lanes and mask.
        self.last: Array | tuple[Index, Array] | None = np.full(ring.num_lanes, -1)
        self._lanes = np.arange(ring.num_lanes)
        self._writers: dict[tuple[int, ...], StepWriters] = {}
        self._none_idle = False

    def start(self, obs: Nest, envs: Any) -> None:
        ring, lead = self.ring, self.autoreset.lead
        lanes: Any = self._lanes if lead else 0
        if envs is not None:
            lanes, masked = self.autoreset.chosen(envs)
            obs, lead = self._masked({"obs": obs}, lanes)["obs"] if masked else obs, (len(lanes),)
        if ring.columns:
            self._writers_for(lead).obs(ring.spare_rows[lanes], obs)
        else:
            specs = schema.completed_specs(self.specs, {"obs": obs}, lead)
            ring.require_room(specs)
            columns = ring.with_columns(nest.under(specs, "obs"))
            StepWriters.of(columns, lead).obs(ring.spare_rows[lanes], obs)
            self.adopt(specs, columns, settled=False)
        for some in singly(lanes):
            ring.restart(some)
        self.autoreset.restart(lanes)
        self.note_state()

    def add(
        self,
        step: tuple[Nest, Nest, Any],
        extras: dict[str, Nest],
        terminated: Any,
        truncated: Any,
        info: Any,
        envs: Any,
    ) -> None:
        """Any add. `step` is the action, the next observation and the reward."""
        ring, lanes, masked = self.ring, self._lanes, False
        where: Any = _ALL  # the same as `lanes`, but a slice is faster
        given = lead = self.autoreset.lead
        if envs is not None:
            lanes, masked = self.autoreset.chosen(envs)
            where, lead = lanes, (len(lanes),)
            given = given if masked else lead
        terminated = as_flags("terminated", terminated, given).ravel()
        ended = terminated | as_flags("truncated", truncated, given).ravel()
        if masked:
            step = tuple(self._masked(dict(zip(schema.OWN, step)), lanes).values())
            extras, terminated, ended = self._masked(extras, lanes), terminated[lanes], ended[lanes]

        resets = self.autoreset.reset_rows(where, ended)
        if not self._none_idle:
            self.require_open(where)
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
        self.last = None if stepping is None else (self._lanes if masked else lanes, stepping)
        if resets is not None:
            for some in singly(lanes[resets]):
                ring.open(some)
        if len(ends):
            self._end_episodes(lanes[ends], *endings)
        self.autoreset.advance(where, ended)
        self.note_state(idleness=self.autoreset.mode == "disabled")

    def require_open(self, lanes: Index | slice) -> None:
        ready = self.ring.running[lanes] | self.autoreset.resetting[lanes]
        if has_false(ready):
            env = self._lanes[lanes][ready.argmin()]
            who = f"environment {env}" if self.autoreset.lead else "the buffer"
            raise ValueError(
                f"{who} has no open episode (autoreset={self.autoreset.mode!r}); "
                "call start(obs) after every env.reset()"
            )

    def _endings(
        self, info: Any, rows: Index, lead: tuple[int, ...], terminated: Array
    ) -> tuple[Array, dict[Path, Array] | None, bool]:
        """For the rows that ended: their marks, final observations, and if those are known."""
        if self.autoreset.mode != "same_step":
            if self.autoreset.mode == "next_step":
                final_obs.require_absent(info, rows)
            return marks.end_marks(terminated, True), None, True
        finals = final_obs.final_observations(info, rows, lead)
        if finals is not None:
            finals = schema.conformed_leaves(finals, self.ring.finals, (len(rows),), "final_obs")
        known = finals is not None
        return (
            marks.end_marks(final_obs.with_time_limits(info, rows, terminated), known),
            finals,
            known,
        )

    def _end_episodes(
        self, lanes: Index, ends: Array, finals: dict[Path, Array] | None, known: bool
    ) -> None:
        for number, some in enumerate(singly(lanes)):
            picks = number if isinstance(some, int) else np.arange(len(lanes))
            self.ring.close(some, ends[picks], known, finals, picks)
            if self.autoreset.mode == "same_step":
                self.ring.open(some)

    def _write(
        self,
        rows: Index,
        obs_rows: Index,
        step: tuple[Nest, Nest, Any],
        extras: dict[str, Nest],
        lead: tuple[int, ...],
    ) -> None:
        if self.settled:
            self._writers_for(lead).write(rows, obs_rows, *step, extras)
            return
        if "obs" in extras:
            raise ValueError("obs is not an extra field: it comes from start and next_obs")
        specs, columns = self.proposed(dict(zip(schema.OWN, step)) | extras, lead)
        StepWriters.of(columns, lead).write(rows, obs_rows, *step, extras)
        self.adopt(specs, columns)

    def proposed(
        self, fields: dict[str, Nest], lead: tuple[int, ...]
    ) -> tuple[dict[Path, Spec], dict[Path, Array]]:
        """The specs and the columns that there will be if these values are accepted."""
        if self.settled:
            return self.specs, self.ring.columns
        specs = schema.completed_specs(self.specs, fields, lead)
        return specs, self.ring.with_columns(specs)

    def adopt(
        self, specs: dict[Path, Spec], columns: dict[Path, Array], settled: bool = True
    ) -> None:
        if not self.settled:
            self.ring.install(columns)
            self.specs, self._writers, self.settled = specs, {}, settled
            self.ring.has_fields = settled

    def _writers_for(self, lead: tuple[int, ...]) -> StepWriters:
        if lead not in self._writers:
            self._writers[lead] = StepWriters.of(self.ring.columns, lead)
        return self._writers[lead]

    def note_state(self, idleness: bool = True) -> None:
        """Work out which checks the next add can skip."""
        all_running = not has_false(self.ring.running)
        self.steady = (
            self._writers_for(self.autoreset.lead).write if all_running and self.settled else None
        )
        if idleness:
            self._none_idle = all_running or not has_false(
                self.ring.running | self.autoreset.resetting
            )

    def _masked(self, fields: dict[str, Nest], lanes: Index) -> dict[str, Nest]:
        """The rows `lanes` of a whole batch."""
        picked = {}
        for path, leaf in nest.flatten(fields).items():
            array = as_array(nest.name_of(path), leaf)
            if array.shape[:1] != self.autoreset.lead:
                raise ValueError(
                    f"{nest.name_of(path)} has shape {array.shape}; with a mask as envs, give all "
                    f"{self.autoreset.num_envs} rows, or else give envs as integers"
                )
            picked[path] = array[lanes]
        return nest.unflatten(picked)

    def last_ids(self) -> Index:
        if isinstance(self.last, np.ndarray):
            return self.last.copy()
        ids: Index = self.ring.next_ids - self.ring.num_lanes
        if self.last is not None:
            lanes, stepping = self.last
            ids = np.where(stepping, ids, -1)[lanes]
        return ids
