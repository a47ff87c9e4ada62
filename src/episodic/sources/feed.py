"""Checking what environments returned for one step, and appending it to a ring."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import INT, Array, Index, has_false
from episodic.primitives.autoreset import Autoreset, reset_rows
from episodic.primitives.checks import as_array
from episodic.primitives.journal import Write, calling, setting
from episodic.primitives.nest import Nest, Path
from episodic.sources import final_obs, schema
from episodic.sources.fields import Fields
from episodic.storage.blocks import Add, Feeder, OneStep
from episodic.storage.ring import Ring

_ALL = slice(None)
_NO_LANES = np.zeros(0, INT)


class Feed:
    """Every method checks, writes to rows that hold no step, and then commits once."""

    def __init__(self, ring: Ring, autoreset: Autoreset, fields: Fields) -> None:
        self.ring, self.autoreset, self.fields = ring, autoreset, fields
        self.lanes = np.arange(ring.num_lanes, dtype=INT)
        self._needs_preparing = bool(fields.frames or ring.folder)
        self.resets = _NO_LANES  # the lanes whose next row is a reset
        # The ring's count of steady adds, and the ids of the latest other add. Until someone asks
        # for those, they are kept as the lanes of its rows and the lanes that took no step.
        self._latest_add: tuple[int, Any] = (0, np.full(ring.num_lanes, -1, INT))
        # This becomes the ring's shortcut once the fields are complete. It takes the feed as its
        # first argument, since a cycle of references would keep a dropped buffer in memory.
        self.add: Add = Feed._add_any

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
        """`Buffer.add` in every case. The steady shortcut hands on to this what it cannot do."""
        ring, lanes, mode = self.ring, self.lanes, self.autoreset.mode
        if ring.journal.pending:
            ring.journal.finish()
        given_lead = lead = self.autoreset.lead
        listed: Any = _ALL  # the lanes of the rows that the caller gave
        idle = resets = self.resets
        if envs is None:
            terminated, ended = self.autoreset.flags(terminated, truncated, lead)
            # `ends` counts among the chosen rows, `ending` in lanes, and `info_rows` in `info`.
            ends = ending = info_rows = ended.nonzero()[0]
        else:
            lanes, is_masked = self.autoreset.chosen(envs)
            lead = (len(lanes),)
            given_lead, listed = (given_lead, _ALL) if is_masked else (lead, lanes)
            terminated, ended = self.autoreset.flags(terminated, truncated, given_lead)
            if is_masked:
                action, next_obs, reward = self.masked_step(action, next_obs, reward, lanes)
                extras, terminated, ended = (
                    self.masked(extras, lanes),
                    terminated[lanes],
                    ended[lanes],
                )
            ends, resets = ended.nonzero()[0], lanes[self.resetting[lanes]]
            ending, info_rows = lanes[ends], lanes[ends] if is_masked else ends
            is_idle = np.ones(ring.num_lanes, bool)
            is_idle[lanes] = self.resetting[lanes]
            idle = is_idle.nonzero()[0]
        if len(resets) and len(ends):
            reset_rows(self.resetting[lanes], ended, lanes)  # it refuses a reset that ends
        if ring.num_open + len(self.resets) < ring.num_lanes:
            self.require_open(lanes)

        fields = self.fields
        if not fields.is_complete:
            fields = self.fields_for((action, next_obs, reward), extras, lead)
        if self._needs_preparing:
            self.before_writing()
        finals = None
        if len(ends):
            terminated = terminated[ends]
            if mode == "same_step":
                finals = self._final_obs(fields, info, info_rows, given_lead, ending)
                terminated = final_obs.with_time_limits(info, info_rows, terminated)
            elif mode == "next_step" and info is not None:
                final_obs.require_absent(info, info_rows)
        rows, obs_rows = ring.rows_for_step((_ALL if lead else 0) if envs is None else lanes, idle)
        write = fields.writers(lead)
        write.obs(obs_rows, next_obs)
        write.action(rows, action)
        write.reward(rows, reward)
        if extras or write.has_extras:
            write.extras(rows, extras)

        # Nothing below can be refused.
        also = [setting(self, "_latest_add", (ring.steady_steps, (listed, idle)))]
        if mode == "next_step":
            is_all = envs is None
            also.append(
                setting(self, "resets", ending) if is_all else self.noting_resets(lanes, ended)
            )
        known = mode != "same_step" or finals is not None
        if fields is not self.fields:
            self.adopt(fields)
        ring.append(
            OneStep(idle, ending, terminated, known, finals, mode == "same_step", resets), also
        )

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
        if self._needs_preparing:
            self.before_writing()
        fields.writers(lead).obs(self.ring.rows_for_step(lanes, _NO_LANES)[1], obs)
        self.adopt(fields)
        self.ring.restart(lanes, [self.noting_resets(lanes, False)] if len(self.resets) else ())

    # What all ways of feeding share

    def require_open(self, lanes: Index) -> None:
        is_ready = self.is_ready()[lanes]
        if has_false(is_ready):
            env = lanes[is_ready.argmin()]
            who = f"environment {env}" if self.autoreset.lead else "the buffer"
            raise ValueError(
                f"{who} has no open episode (autoreset={self.autoreset.mode!r}); "
                "call start(obs) after every env.reset()"
            )

    def is_ready(self) -> Array:
        """For each lane, whether it can take a row: a step, or the reset that is due."""
        return self.ring.is_open | self.resetting

    @property
    def resetting(self) -> Array:
        """`resets` as a new mask."""
        mask = np.zeros(len(self.lanes), bool)
        mask[self.resets] = True
        return mask

    def noting_resets(self, lanes: Any, are_due: Any) -> Write:
        """The write that says whether the next row of each of these lanes is a reset."""
        resetting = self.resetting
        resetting[lanes] = are_due
        return setting(self, "resets", resetting.nonzero()[0])

    def fields_for(
        self, step: tuple[Nest, ...], extras: dict[str, Nest], lead: tuple[int, ...]
    ) -> Fields:
        """The fields that there will be if this step is accepted."""
        if "obs" in extras:
            raise ValueError("obs is not an extra field: it comes from start and next_obs")
        return self.fields.fitting(dict(zip(schema.OWN, step)) | extras, lead)

    def before_writing(self) -> None:
        self.fields.before_writing()

    def adopt(self, fields: Fields) -> None:
        """Make these the buffer's fields, if they are not already."""
        if fields is not self.fields:
            fields.install([setting(self, "fields", fields), calling(self._choose_add)])

    def _choose_add(self) -> None:
        """Once the fields are complete, make `add` the ring's shortcut."""
        if not self.fields.is_complete:
            return
        writers = self.fields.writers(self.autoreset.lead)
        if self._needs_preparing:
            write_obs, before_writing = writers.obs, self.fields.before_writing

            def prepare_and_write(rows: Any, obs: Nest) -> None:  # it is the first to be called
                before_writing()
                write_obs(rows, obs)

            writers = writers._replace(obs=prepare_and_write)
        self.add = self.ring.steady_add(Feeder(*writers, self.autoreset.no_ends, Feed._add_any))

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

    def masked_step(
        self, action: Nest, next_obs: Nest, reward: Any, lanes: Index, axis: int = 0
    ) -> tuple[Nest, Nest, Any]:
        picked = self.masked({"action": action, "obs": next_obs, "reward": reward}, lanes, axis)
        return picked["action"], picked["obs"], picked["reward"]

    def last_ids(self) -> Index:
        (steady_steps, latest), ids = self._latest_add, self.ring.newest_ids()
        if steady_steps != self.ring.steady_steps:  # then the latest add was a steady one
            return ids
        if isinstance(latest, np.ndarray):
            return latest.copy()
        listed, idle = latest
        ids[idle] = -1
        of_rows: Index = ids[listed]
        return of_rows

    def noting_ids(self, ids: Index) -> Write:
        """The write that makes these the ids of the latest add."""
        return setting(self, "_latest_add", (self.ring.steady_steps, ids))
