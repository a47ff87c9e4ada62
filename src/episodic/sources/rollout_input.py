"""Taking T steps of N environments at once: into a buffer, or as a dataset."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import INT, Array, Index, has_false, has_true, offsets_of
from episodic.primitives.autoreset import Autoreset, reset_rows
from episodic.primitives.checks import as_array, as_flags
from episodic.primitives.cut import cut_rollout
from episodic.primitives.nest import Nest, Path
from episodic.primitives.runs import Runs
from episodic.sources import final_obs, schema
from episodic.sources.assemble import Parts
from episodic.sources.feed import Feed
from episodic.sources.fields import Fields
from episodic.sources.schema import Spec
from episodic.storage.blocks import Block, Rollout


class _Layout(NamedTuple):
    """The parts of episodes in a rollout [T, K], by column. A cell is `row * K + column`."""

    columns: Index  # [P]
    first_cells: Index  # [P], of its first step
    last_cells: Index  # [P], of the row that holds the observation after its last step
    lengths: Index  # [P], without a reset row
    begins: Array  # [P]
    ends: Array  # [P]
    resets: Array | None  # [T, K]


def _layout(ended: Array, mode: str, resetting: Array, envs: Index, wanted: Index) -> _Layout:
    """The parts of the columns `wanted`. `envs` names the environment of every column."""
    length, width = ended.shape
    if mode == "disabled" and has_true(ended[:-1]):
        row, column = np.argwhere(ended[:-1])[0]
        raise ValueError(
            f"terminated or truncated is set in row {row} of environment {envs[column]}, but under "
            "autoreset='disabled' only the last row may end an episode; end the block there and "
            "call start, or use the mode 'same_step' or 'next_step'"
        )
    resets = reset_rows(resetting, ended, envs) if mode == "next_step" else None
    cut = cut_rollout(ended.take(wanted, 1))
    columns, ends, origins = wanted[cut.envs], cut.ended, cut.envs * length
    first, stop = cut.offsets[:-1] - origins, cut.offsets[1:] - origins
    begins = np.zeros(len(ends), bool)
    begins[1:] = ends[:-1]
    if resets is not None:
        begins |= resetting[columns]
        first += begins  # the reset row is no step
    # After an end in the last row, only "same_step" has shown the next episode already.
    parts = (~begins if mode == "disabled" else first <= stop).nonzero()[0]
    columns, first, stop = columns[parts], first[parts], stop[parts]
    cells = first * width + columns, (stop - 1) * width + columns
    return _Layout(columns, *cells, stop - first, begins[parts], ends[parts], resets)


def _flags(terminated: Any, truncated: Any, lead: tuple[int, ...]) -> tuple[Array, Array]:
    """`terminated`, and where either flag is set, as [T, K]."""
    terminated = as_array("terminated", terminated)
    if terminated.ndim != len(lead) + 1 or terminated.shape[1:] != lead:
        wanted = ", ".join(["T", *map(str, lead)])
        raise ValueError(
            f"terminated has shape {terminated.shape}, not [{wanted}]; put time first, and for "
            "one step use add"
        )
    shape = terminated.shape
    terminated = as_flags("terminated", terminated, shape)
    ended = terminated | as_flags("truncated", truncated, shape)
    flat = (shape[0], lead[0] if lead else 1)
    return terminated.reshape(flat), ended.reshape(flat)


def _flat(values: Mapping[Path, Array], lead: tuple[int, ...]) -> dict[Path, Array]:
    """With one row for each cell."""
    count = math.prod(lead)
    return {p: leaf.reshape(count, *leaf.shape[len(lead) :]) for p, leaf in values.items()}


def _last_obs(
    layout: _Layout,
    following: Mapping[Path, Array],
    current: Mapping[Path, Array],
    endings: final_obs.Endings | None,
) -> dict[Path, Array]:
    """The observation after each part, from those after each cell and those before the rollout."""
    last_obs = {path: leaf.take(layout.last_cells, 0) for path, leaf in following.items()}
    if endings is None:
        return last_obs
    ends = layout.ends.nonzero()[0]
    unknown = ends[~endings.known]
    for path, leaf in endings.leaves.items():
        last_obs[path][ends[endings.known]] = leaf
    for path, leaf in last_obs.items() if len(unknown) else ():
        # The last step's own observation stands in for an unknown one.
        before = layout.last_cells[unknown] - len(current[path])
        leaf[unknown] = following[path].take(before, 0, mode="clip")
        leaf[unknown[before < 0]] = current[path][layout.columns[unknown[before < 0]]]
    return last_obs


def _endings(
    layout: _Layout, mode: str, info: Any, terminated: Array, shape: tuple[int, ...], columns: Index
) -> tuple[Array, Array, final_obs.Endings | None]:
    """Whether each part terminated, and whether its final observation is known; and what `info`
    says under "same_step". There, the rollout has this `shape`, and ours are its `columns`."""
    is_terminated = terminated.ravel()[layout.last_cells] & layout.ends
    known, ends = np.ones(len(is_terminated), bool), layout.ends.nonzero()[0]
    rows, columns = layout.last_cells[ends] // terminated.shape[1], columns[layout.columns[ends]]
    if mode == "next_step" and len(ends):
        final_obs.require_absent_in_rollout(info, rows, columns, shape)
    if mode != "same_step" or not len(ends):
        return is_terminated, known, None
    endings = final_obs.in_rollout(info, rows, columns, shape, is_terminated[ends])
    is_terminated[ends], known[ends] = endings.terminated, endings.known
    return is_terminated, known, endings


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
    terminated, ended = _flags(terminated, truncated, given)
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
    values = _flat(fields.conformed(leaves, None, lead, "the rollout"), lead)
    feed.before_writing()
    if fields.encoders:
        values = fields.encoded(values, np.tile(lanes, len(ended)))
    parts = resets = None
    if has_true(ended) or len(feed.resets):
        resetting = feed.resetting[lanes]
        layout = _layout(ended, mode, resetting, lanes, (ended.any(0) | resetting).nonzero()[0])
        endings = _endings(layout, mode, info, terminated, shape, in_given)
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
    layout: _Layout,
    values: Mapping[Path, Array],
    terminated: Array,
    known: Array,
    endings: final_obs.Endings | None,
) -> Block:
    if endings is not None and endings.leaves:
        owners = lanes[layout.columns[layout.ends & known]]
        finals = fields.conformed(endings.leaves, ["obs"], (len(owners),), "final_obs")
        endings = endings._replace(leaves=fields.encoded(finals, owners))
    current = {}
    if has_false(known):
        current = {path: stack[lanes, 0] for path, stack in feed.ring.history.current(1).items()}
    last_obs = _last_obs(layout, nest.under(values, "obs"), current, endings)
    # Episodes get their ids in order of time, as they would from single adds.
    ids, new = np.zeros(len(known), INT), layout.begins.nonzero()[0]
    ids[new[layout.first_cells[new].argsort()]] = feed.ring.num_begun + np.arange(len(new))
    about = (lanes[layout.columns], layout.lengths, layout.begins, layout.ends, terminated, known)
    return Block(*about, last_obs, {}, layout.first_cells, episode_ids=ids)


def _step_ids(feed: Feed, lanes: Index, length: int, resets: Array | None) -> Index:
    newest, num_lanes = feed.ring.newest_ids()[lanes], feed.ring.num_lanes
    if resets is None:
        return (
            newest + np.arange(num_lanes, (length + 1) * num_lanes, num_lanes, dtype=INT)[:, None]
        )
    ids: Index = (~resets).cumsum(0, dtype=INT)
    ids *= num_lanes
    ids += newest
    ids[resets] = -1
    return ids


def episodes_from_rollout(
    obs: Nest,
    action: Nest,
    next_obs: Nest,
    reward: Any,
    terminated: Any,
    truncated: Any,
    *,
    autoreset: Any,
    info: Any = None,
    **extras: Nest,
) -> Parts:
    """`Episodes.from_rollout`. Episodes come in order of their beginning, and unfinished ones are
    truncated. Flags of shape [T] stand for one environment, with no batch axis."""
    given = as_array("terminated", terminated).shape[1:2]
    mode = Autoreset(given[0] if given else None, autoreset).mode
    terminated, ended = _flags(terminated, truncated, given)
    shape, envs = (len(ended), *given), np.arange(ended.shape[1])
    leaves = nest.flatten({"obs": next_obs, "action": action, "reward": reward} | extras)
    arrays = {path: as_array(nest.name_of(path), leaf) for path, leaf in leaves.items()}
    specs = {path: Spec(array.shape[len(shape) :], array.dtype) for path, array in arrays.items()}

    def conformed(leaves: Mapping[Path, Any], lead: tuple[int, ...]) -> dict[Path, Array]:
        return _flat({p: schema.conformed(p, v, specs[p], lead) for p, v in leaves.items()}, lead)

    def conformed_obs(leaves: Mapping[Path, Any], lead: tuple[int, ...], name: str) -> Any:
        nest.require_same_paths(nest.under(specs, "obs"), leaves, name)
        return conformed(leaves, lead)

    values = conformed(arrays, shape)
    current = conformed_obs(nest.flatten(obs, ("obs",)), given, "the first obs")
    if not ended.size:
        return Parts(values, np.zeros(1, INT))
    layout = _layout(ended, mode, np.zeros(len(envs), bool), envs, envs)
    is_terminated, known, endings = _endings(layout, mode, info, terminated, shape, envs)
    if endings is not None and endings.leaves:
        count = int(np.count_nonzero(endings.known))
        endings = endings._replace(leaves=conformed_obs(endings.leaves, (count,), "final_obs"))
    finals = _last_obs(layout, nest.under(values, "obs"), current, endings)

    parts = layout.lengths.nonzero()[0]
    parts = parts[layout.first_cells[parts].argsort()]
    cells, lengths, width = layout.first_cells[parts], layout.lengths[parts], len(envs)
    offsets = offsets_of(lengths)
    steps = Runs(cells, offsets[:-1], lengths, width)
    # A step's observation is in the row before it. The first `width` episodes begin at `obs`.
    is_first = cells < width
    earlier = Runs(cells - width * ~is_first, offsets[:-1] + is_first, lengths - is_first, width)
    columns = {
        p: (earlier if p in current else steps).gather(v, offsets[-1]) for p, v in values.items()
    }
    for path, first in current.items():
        columns[path][offsets[:width]] = first
    columns["terminated",] = np.zeros(offsets[-1], bool)
    columns["terminated",][offsets[1:] - 1] = is_terminated[parts]
    return Parts(columns, offsets, {p: leaf[parts] for p, leaf in finals.items()}, known[parts])
