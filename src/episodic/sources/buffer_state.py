"""A buffer's steps as they are saved: each environment's episodes, oldest first.

Nothing here depends on where a step lies in the ring. Loading appends the episodes again.
`docs/saving.md` describes the entries.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import INT, Array, Index, offsets_of, ranges
from episodic.primitives.checks import as_flags, as_integers, whole_number, with_shape
from episodic.primitives.nest import Path
from episodic.primitives.ragged import checked_offsets
from episodic.primitives.state import State
from episodic.sources import schema
from episodic.sources.feed import Feed
from episodic.sources.fields import Fields
from episodic.storage import marks
from episodic.storage.blocks import Block
from episodic.storage.contents import Contents, latest_episodes
from episodic.storage.ring import Ring

_FLAG_NAMES = ("is_open", "resetting", "after_terminal")


def state_of(feed: Feed) -> State:
    ring, fields = feed.ring, feed.fields
    contents = Contents.lane_by_lane(ring)
    steps = {
        path: contents.column(path) if path in fields.encoders else contents.column_in_pieces(path)
        for path in ring.columns
    }
    finals = {
        path: contents.last_obs(path)
        if path in fields.encoders
        else contents.last_obs_in_pieces(path)
        for path in ring.obs_paths
    }
    recent, counts = ring.history.recent() if ring.columns else ({}, np.zeros(ring.num_lanes, INT))
    groups = fields.as_frames(steps | (contents.flags() if steps else {}), finals, recent)
    return {
        "spec": [
            [list(path), list(shape), dtype.str] for path, (shape, dtype) in fields.specs.items()
        ],
        "has_fields": fields.is_complete,
        "last_ids": feed.last_ids(),
        "episodes_begun": ring.num_begun,
        **dict(zip(("steps", "final", "recent"), map(nest.unflatten, groups))),
        "offsets": contents.offsets,
        "final_known": contents.known,
        "recent_offsets": offsets_of(counts),
        "episodes": {
            "env": contents.lanes,
            "id": contents.ids,
            "first_timestep": contents.first_timesteps,
            "after_terminal": contents.after_terminal(),
            "is_open": contents.is_open,
        },
        "envs": latest_episodes(ring) | {"resetting": feed.resetting},
    }


def restore(feed: Feed, state: State) -> None:
    """Fill a new buffer."""
    ring = feed.ring
    specs = schema.declared_specs(
        nest.unflatten({tuple(p): schema.Spec(shape, dtype) for p, shape, dtype in state["spec"]})
    )
    feed.fields = Fields(ring, specs, feed.fields.frames)
    envs = _table("envs", state["envs"], ring.num_lanes)
    last_ids = as_integers("last_ids", state["last_ids"]).copy()
    ring.journal.commit(
        [feed.noting_resets(feed.lanes, envs["resetting"]), feed.noting_ids(last_ids)]
    )
    if not state["steps"]:
        return
    feed.adopt(feed.fields.allocated(specs, bool(state["has_fields"])))

    saved = _Saved(feed.fields, state, envs)
    steps, finals, recent = feed.fields.encoded_episodes(
        saved.steps, saved.episodes["env"], saved.lengths, saved.finals, saved.recent
    )
    stored, stepless = saved.stored_episodes(steps, finals), saved.stepless_episodes(ring, recent)

    # The ring counts on from the steps and final observations that had been evicted.
    finals_evicted = envs["finals_added"].copy()
    for block in (stored, stepless):
        has_final = block.ends & marks.has_final_row(marks.end_marks(block.terminated, block.known))
        finals_evicted -= np.bincount(block.lanes[has_final], minlength=ring.num_lanes)
    num_begun = whole_number("episodes_begun", state["episodes_begun"], least=0)
    ring.resume(envs["steps_added"] - saved.steps_by_env, finals_evicted, num_begun)
    ring.append(stored)
    ring.append(stepless)
    ring.collect()  # to put the episodes of the two blocks in order

    kept = np.maximum(saved.recent_counts - 1, 0)  # by `clear`, before the current observation
    earlier = {path: obs[ranges(saved.recent_offsets[:-1], kept)] for path, obs in recent.items()}
    ring.journal.commit(ring.history.keeping(ring.tails() - kept, kept, earlier))


class _Saved:
    """The arrays of a state, once they are seen to agree with each other."""

    def __init__(self, fields: Fields, state: State, envs: dict[str, Array]) -> None:
        steps, self.envs = nest.flatten(state["steps"]), envs
        self.steps = {path: column for path, column in steps.items() if path not in marks.FLAGS}
        self.finals, self.recent = nest.flatten(state["final"]), nest.flatten(state["recent"])
        terminated = steps["terminated",]
        self.terminated = as_flags("terminated", terminated, terminated.shape[:1])
        self.offsets = checked_offsets(state["offsets"], len(terminated))
        self.lengths = np.diff(self.offsets)
        self.episodes = _table("episodes", state["episodes"], len(self.lengths))
        self.known = as_flags("final_known", state["final_known"], self.lengths.shape)
        offsets = with_shape(
            "recent_offsets", state["recent_offsets"], (fields.ring.num_lanes + 1,)
        )
        self.recent_offsets = checked_offsets(offsets, int(offsets[-1]))
        self.recent_counts = np.diff(self.recent_offsets)

        _require_columns(fields, "steps", self.steps, len(terminated))
        _require_columns(fields, "final", self.finals, len(self.lengths))
        _require_columns(fields, "recent", self.recent, int(offsets[-1]))
        self.steps_by_env = _stored_steps(
            fields.ring.lane_capacity, envs, self.episodes, self.lengths, self.recent_counts
        )

    def stored_episodes(self, steps: dict[Path, Any], finals: dict[Path, Any]) -> Block:
        episodes = self.episodes
        return Block(
            lanes=episodes["env"],
            lengths=self.lengths,
            begins=np.ones(len(self.lengths), bool),
            ends=~episodes["is_open"],
            terminated=self.terminated[self.offsets[1:] - 1],
            known=self.known,
            last_obs=finals,
            values=steps,
            sources=self.offsets[:-1],
            terminals=self.terminated,
            episode_ids=episodes["id"],
            first_timesteps=episodes["first_timestep"],
            after_terminal=episodes["after_terminal"],
        )

    def stepless_episodes(self, ring: Ring, recent: dict[Path, Array]) -> Block:
        """The latest episodes that have no stored step, being just begun or cleared."""
        envs = self.envs
        is_missing = (envs["episode_id"] >= 0) & ~np.isin(envs["episode_id"], self.episodes["id"])
        lanes = (is_missing & (envs["is_open"] | (self.steps_by_env == 0))).nonzero()[0]
        always, no_steps = np.ones(len(lanes), bool), np.zeros(len(lanes), INT)
        return Block(
            lanes=lanes,
            lengths=no_steps,
            begins=always,
            ends=~envs["is_open"][lanes],
            terminated=~always,
            known=always,
            last_obs={
                path: obs[self.recent_offsets[lanes + 1] - 1] for path, obs in recent.items()
            },
            values={path: column[:0] for path, column in ring.columns.items()},
            sources=no_steps,
            episode_ids=envs["episode_id"][lanes],
            first_timesteps=envs["timestep"][lanes],
        )


def _table(name: str, arrays: Mapping[str, Any], count: int) -> dict[str, Array]:
    return {
        key: as_flags(f"{name}/{key}", array, (count,))
        if key in _FLAG_NAMES
        else with_shape(f"{name}/{key}", as_integers(f"{name}/{key}", array), (count,))
        for key, array in arrays.items()
    }


def _require_columns(fields: Fields, name: str, group: dict[Path, Any], count: int) -> None:
    wanted = fields.columns if name == "steps" else nest.under(fields.columns, "obs")
    nest.require_same_paths(wanted, group, name)
    for path, column in group.items():
        shape, dtype = fields.specs[path]
        if (column.shape, column.dtype) != ((count, *shape), dtype):
            raise ValueError(
                f"{name}/{nest.name_of(path)} is {column.dtype}{list(column.shape)}, "
                f"not {dtype}{[count, *shape]}"
            )


def _stored_steps(
    lane_capacity: int,
    envs: dict[str, Array],
    episodes: dict[str, Array],
    lengths: Index,
    recent_counts: Index,
) -> Index:
    """The number of steps of each environment, once the tables are seen to agree."""
    lanes, num_lanes = episodes["env"], len(recent_counts)
    if (np.diff(lanes, prepend=0, append=num_lanes - 1) < 0).any() or not lengths.all():
        raise ValueError("its episodes are empty, or are not listed environment after environment")
    stored: Index = np.bincount(lanes, lengths, num_lanes).astype(INT)
    held = stored + np.maximum(recent_counts - 1, 0)
    if (held > np.minimum(envs["steps_added"], lane_capacity)).any():
        raise ValueError("an environment has more steps than were added, or than it can keep")
    open_lanes, ids = lanes[episodes["is_open"]], episodes["id"]
    if (
        (episodes["is_open"] & (np.diff(lanes, append=num_lanes) == 0)).any()
        or not envs["is_open"][open_lanes].all()
        or (envs["episode_id"][open_lanes] != ids[episodes["is_open"]]).any()
        or ((recent_counts > 0) != (envs["episode_id"] >= 0)).any()
        or (envs["is_open"] & (envs["resetting"] | (envs["episode_id"] < 0))).any()
    ):
        raise ValueError("its open episodes are not the latest ones of their environments")
    if (
        len(np.unique(ids)) < len(ids)
        or min(ids.min(initial=0), episodes["first_timestep"].min(initial=0)) < 0
    ):
        raise ValueError("its episodes have repeated or negative ids, or negative timesteps")
    return stored
