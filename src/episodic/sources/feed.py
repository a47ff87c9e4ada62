"""Checking what environments returned for one step, and appending it to a ring."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import INT, Array, Index, has_false, has_true
from episodic.primitives.autoreset import Autoreset, reset_rows
from episodic.primitives.checks import as_array, as_flags
from episodic.primitives.journal import Write, calling, setting
from episodic.primitives.nest import Nest, Path
from episodic.sources import final_obs, schema
from episodic.sources.fields import Fields
from episodic.storage.blocks import OneStep
from episodic.storage.cursor import Add, Feeder
from episodic.storage.ring import Ring

_ALL = slice(None)
_NO_LANES, _NO_FLAGS = np.zeros(0, INT), np.zeros(0, bool)


class LatestAdd(NamedTuple):
    """Enough to work out the step ids of an add, which few callers ask for."""

    steady_steps: int  # once the ring has counted more, the latest add was a steady one
    lanes: Any = _ALL  # the lane of each row
    stepping: Array | None = None  # the mask of the lanes that took a step; None for all
    ids: Index | None = None  # if they are known already


class Feed:
    """Every method checks, writes to rows that hold no step, and then commits once."""

    def __init__(self, ring: Ring, autoreset: Autoreset, fields: Fields) -> None:
        self.ring, self.autoreset, self.fields = ring, autoreset, fields
        self.lanes = np.arange(ring.num_lanes, dtype=INT)
        self.resetting: Array | None = None  # the mask of lanes whose next row is a reset, if any
        self.latest_add = LatestAdd(0, ids=np.full(ring.num_lanes, -1, INT))
        self.add: Add = self._add_any  # or the ring's shortcut, once the fields are complete

    def _add_any(
        self,
        action: Nest,
        next_obs: Nest,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Any,
        envs: Any,
        extras: dict[str, Nest],
    ) -> None:
        if self.ring.journal.pending:
            self.ring.journal.finish()
        step = (action, next_obs, reward)
        ring, lanes, is_masked, mode = self.ring, self.lanes, False, self.autoreset.mode
        where: Any = _ALL  # the same as `lanes`, but a slice is faster
        given = lead = self.autoreset.lead
        if envs is not None:
            lanes, is_masked = self.autoreset.chosen(envs)
            where, lead = lanes, (len(lanes),)
            given = given if is_masked else lead
        terminated = as_flags("terminated", terminated, given).ravel()
        ended = terminated | as_flags("truncated", truncated, given).ravel()
        if is_masked:
            picked = self.masked(dict(zip(schema.OWN, step)), lanes)
            step = (picked["action"], picked["obs"], picked["reward"])
            extras, terminated, ended = self.masked(extras, lanes), terminated[lanes], ended[lanes]

        is_step = None  # for each row, if some are resets
        if self.resetting is not None:
            is_step = ~reset_rows(self.resetting[where], ended, lanes)
        self.require_open(where)
        fields = self.fields if self.fields.is_complete else self.fields_for(step, extras, lead)
        self.before_writing()
        ends, terminated_ends, known, finals = ended.nonzero()[0], _NO_FLAGS, True, None
        if len(ends):
            terminated_ends, in_info = terminated[ends], lanes[ends] if is_masked else ends
            if mode == "same_step":
                finals = self._final_obs(fields, info, in_info, given, lanes[ends])
                known = finals is not None
                terminated_ends = final_obs.with_time_limits(info, in_info, terminated_ends)
            elif mode == "next_step" and info is not None:
                final_obs.require_absent(info, in_info)
        rows, obs_rows = ring.rows_for_step(where if lead or is_step is not None else 0, is_step)
        write = fields.writers(lead)
        write.obs(obs_rows, step[1])
        write.action(rows, step[0])
        write.reward(rows, step[2])
        if extras or write.has_extras:
            write.extras(rows, extras)

        # Nothing below can be refused.
        stepping, ending = is_step, ends if envs is None else lanes[ends]
        if envs is not None:
            stepping = np.zeros(ring.num_lanes, bool)
            stepping[lanes] = True if is_step is None else is_step
        beginning = ending if mode == "same_step" else _NO_LANES
        latest = LatestAdd(ring.steady_steps, _ALL if is_masked else where, stepping)
        also = [setting(self, "latest_add", latest)]
        if mode == "next_step" and (len(ends) or is_step is not None):
            beginning = beginning if is_step is None else lanes[~is_step]
            also.append(self.noting_resets(where, ended))
        self.adopt(fields)
        ring.append(OneStep(stepping, ending, terminated_ends, known, finals, beginning), also)

    def _final_obs(
        self, fields: Fields, info: Any, rows: Index, lead: tuple[int, ...], lanes: Index
    ) -> dict[Path, Array] | None:
        leaves = final_obs.final_observations(info, rows, lead)
        if leaves is None:
            return None
        return fields.encoded(fields.conformed(leaves, ["obs"], (len(rows),), "final_obs"), lanes)

    def start(self, obs: Nest, envs: Any) -> None:
        fields, lead = self.fields, self.autoreset.lead
        lanes: Any = self.lanes if lead else 0
        if envs is not None:
            lanes, is_masked = self.autoreset.chosen(envs)
            obs, lead = self.masked({"obs": obs}, lanes)["obs"] if is_masked else obs, (len(lanes),)
        if not fields.columns:
            fields = fields.allocated(
                schema.completed_specs(fields.specs, {"obs": obs}, lead), False
            )
        self.before_writing()
        fields.writers(lead).obs(self.ring.rows_for_step(lanes)[1], obs)
        self.adopt(fields)
        self.ring.restart(
            lanes, () if self.resetting is None else [self.noting_resets(lanes, False)]
        )

    # What all ways of feeding share

    def require_open(self, lanes: Index | slice) -> None:
        is_ready = self.is_ready()[lanes]
        if has_false(is_ready):
            env = self.lanes[lanes][is_ready.argmin()]
            who = f"environment {env}" if self.autoreset.lead else "the buffer"
            raise ValueError(
                f"{who} has no open episode (autoreset={self.autoreset.mode!r}); "
                "call start(obs) after every env.reset()"
            )

    def is_ready(self) -> Array:
        """For each lane, whether it can take a row: a step, or the reset that is due."""
        return self.ring.is_open if self.resetting is None else self.ring.is_open | self.resetting

    def noting_resets(self, lanes: Any, are_due: Any) -> Write:
        """The write that says whether the next row of each of these lanes is a reset."""
        resetting = (
            np.zeros(len(self.lanes), bool) if self.resetting is None else self.resetting.copy()
        )
        resetting[lanes] = are_due
        return setting(self, "resetting", resetting if has_true(resetting) else None)

    def fields_for(
        self, step: tuple[Nest, ...], extras: dict[str, Nest], lead: tuple[int, ...]
    ) -> Fields:
        """The fields that there will be if this step is accepted."""
        if "obs" in extras:
            raise ValueError("obs is not an extra field: it comes from start and next_obs")
        return self.fields.fitting(dict(zip(schema.OWN, step)) | extras, lead)

    def before_writing(self) -> None:
        self.ring.before_writing()
        if self.fields.encoders:
            self.fields.free_evicted_frames()

    def adopt(self, fields: Fields) -> None:
        if fields is not self.fields:
            fields.install([setting(self, "fields", fields), calling(self._choose_add)])

    def _choose_add(self) -> None:
        if not self.fields.is_complete:
            return
        writers = self.fields.writers(self.autoreset.lead)
        if self.fields.encoders or self.ring.folder is not None:
            write_obs = writers.obs

            def prepare_and_write(rows: Any, obs: Nest) -> None:  # it is the first to be called
                self.before_writing()
                write_obs(rows, obs)

            writers = writers._replace(obs=prepare_and_write)
        self.add = self.ring.steady_add(Feeder(*writers, self.autoreset.no_ends, self._add_any))

    def masked(self, fields: Mapping[str, Nest], lanes: Index, axis: int = 0) -> dict[str, Nest]:
        """The rows `lanes` of a whole batch, whose environments lie along `axis`."""
        picked = {}
        for path, leaf in nest.flatten(fields).items():
            array = as_array(nest.name_of(path), leaf)
            if array.shape[axis : axis + 1] != self.autoreset.lead:
                raise ValueError(
                    f"{nest.name_of(path)} has shape {array.shape}; with a mask as envs, give all "
                    f"{self.autoreset.num_envs} rows, or else give envs as integers"
                )
            picked[path] = array.take(lanes, axis)
        return nest.unflatten(picked)

    def last_ids(self) -> Index:
        latest, ids = self.latest_add, self.ring.newest_ids()
        if latest.steady_steps != self.ring.steady_steps:
            return ids
        if latest.ids is not None:
            return latest.ids.copy()
        if latest.stepping is not None:
            ids[~latest.stepping] = -1
        of_rows: Index = ids[latest.lanes]
        return of_rows

    def noting_ids(self, ids: Index) -> Write:
        """The write that makes these the ids of the latest add."""
        return setting(self, "latest_add", LatestAdd(self.ring.steady_steps, ids=ids))
