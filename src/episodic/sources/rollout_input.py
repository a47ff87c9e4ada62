"""Checking T rows of N environments at once, and appending them to a ring."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import INT, Array, Index, has_false, has_true, true_before
from episodic.primitives.nest import Nest, Path
from episodic.sources import final_obs, schema
from episodic.sources.feed import Feed
from episodic.sources.fields import Fields
from episodic.sources.rollout_layout import (
    Layout,
    by_cell,
    checked_flags,
    endings_of,
    last_obs_of,
    layout_of,
)
from episodic.storage.blocks import Block, Rollout


def add_rollout(
    feed: Feed,
    step: tuple[Nest, Nest, Any],
    extras: dict[str, Nest],
    terminated: Any,
    truncated: Any,
    info: Any,
    envs: Any,
) -> Index:
    """`Buffer.add_rollout`. `step` is the actions, the next observations and the rewards."""
    ring, mode = feed.ring, feed.autoreset.mode
    lanes, is_masked = (feed.lanes, False) if envs is None else feed.autoreset.chosen(envs)
    given = feed.autoreset.lead if envs is None or is_masked else (len(lanes),)
    terminated, ended = checked_flags(terminated, truncated, given)
    shape, in_given = (len(ended), *given), lanes if is_masked else np.arange(len(lanes))
    lead = shape
    if is_masked:
        step = feed.masked_step(*step, lanes, 1)
        extras, lead = feed.masked(extras, lanes, 1), (len(ended), len(lanes))
        terminated, ended = terminated[:, lanes], ended[:, lanes]
    feed.require_open(lanes)
    if not ended.size:
        return np.full(shape, -1, INT)

    fields = feed.fields_for(step, extras, lead)
    leaves = nest.flatten(dict(zip(schema.OWN, step)) | extras)
    values = by_cell(fields.conformed(leaves, None, lead, "the rollout"), lead)
    feed.before_writing()
    if fields.encoders:
        values = fields.encoded(values, np.tile(lanes, len(ended)))
    parts = resets = None
    if has_true(ended) or len(feed.resets):
        resetting = feed.resetting[lanes]
        layout = layout_of(ended, mode, resetting, lanes, (ended.any(0) | resetting).nonzero()[0])
        endings = endings_of(layout, mode, info, terminated, shape, in_given)
        parts, resets = _parts(feed, fields, lanes, layout, values, *endings), layout.resets

    own_ids = ids = _step_ids(feed, lanes, len(ended), resets)
    if is_masked:
        ids = np.full(shape, -1, INT)
        ids[:, lanes] = own_ids
    also = [feed.noting_ids(ids[-1].copy())]
    if mode == "next_step" and parts is not None:
        also.append(feed.noting_resets(lanes, ended[-1]))
    grids = {path: flat.reshape(ended.shape + flat.shape[1:]) for path, flat in values.items()}
    feed.adopt(fields)
    ring.append(Rollout(lanes, grids, own_ids, resets, parts), also)
    return ids.reshape(shape)


def _parts(
    feed: Feed,
    fields: Fields,
    lanes: Index,
    layout: Layout,
    values: Mapping[Path, Array],
    terminated: Array,
    known: Array,
    endings: final_obs.Endings | None,
) -> Block:
    """The parts of `layout` as the ring takes them, with their last observations and their ids."""
    if endings is not None and endings.leaves:
        owners = lanes[layout.columns[layout.ends & known]]
        finals = fields.conformed(endings.leaves, ["obs"], (len(owners),), "final_obs")
        endings = endings._replace(leaves=fields.encoded(finals, owners))
    current = {}
    if has_false(known):
        current = {path: stack[lanes, 0] for path, stack in feed.ring.history.current(1).items()}
    last_obs = last_obs_of(layout, nest.under(values, "obs"), current, endings)
    # Episodes get their ids in order of time, as they would from single adds.
    ids, new = np.zeros(len(known), INT), layout.begins.nonzero()[0]
    ids[new[layout.first_cells[new].argsort()]] = feed.ring.num_begun + np.arange(len(new))
    about = (lanes[layout.columns], layout.lengths, layout.begins, layout.ends, terminated, known)
    return Block(*about, last_obs, {}, layout.first_cells, episode_ids=ids)


def _step_ids(feed: Feed, lanes: Index, length: int, resets: Array | None) -> Index:
    """The ids [T, K] that the steps will get, with -1 at the resets."""
    newest, num_lanes = feed.ring.newest_ids()[lanes], feed.ring.num_lanes
    if resets is None:
        return (
            newest + np.arange(num_lanes, (length + 1) * num_lanes, num_lanes, dtype=INT)[:, None]
        )
    ids = true_before(~resets)[1:]
    ids *= num_lanes
    ids += newest
    ids[resets] = -1
    return ids
