"""Format 1, which release 0.1.0 wrote: its checksums, and its states in format 2's terms.

Those files never change, so neither do the numbers here, and none comes from the code that stores
steps today.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import Array, Index, offsets_of, ranges
from episodic.primitives.pieces import Unread
from episodic.primitives.state import State, generator_from

_PAGE = 4096

# A buffer held each environment's steps in a lane of rows, with a mark for each row.
_SPARE_ROWS = 2  # positions wrapped round after this many rows more than a lane kept steps
_TERMINATED_MARKS = (1, 3)  # a flag that ends no episode, and a last step
_TRUNCATED_MARKS = (4, 6)  # with a known final observation, and without
_STILL_OPEN = 0  # as an episode's "end"


# Checksums


def checksum_of(data: Array, checksum: int = 0) -> int:
    """The CRC-32 of the 64-bit sums of whole pages of bytes, and then of the bytes left over."""
    whole = len(data) - len(data) % _PAGE
    sums = np.einsum("ij->i", data[:whole].view("<u8").reshape(-1, _PAGE // 8))
    return zlib.crc32(data[whole:].data, zlib.crc32(sums.astype("<u8").data, checksum))


def checksum_runs(description: dict[str, Any], size: int) -> Iterator[tuple[int, int]]:
    """The byte ranges that an array's checksum takes in turn: one for each lane, or the whole."""
    if size:
        length = size // description["shape"][0] if "rows" in description else size
        yield from ((start, start + length) for start in range(0, size, length))


# States


def upgraded(tag: str, state: State, source: State | None) -> State:
    """The state in format 2. `source` is the format 1 state of a sampler's source.

    What a buffer or its priorities held for each row is [lanes, rows in use, ...].
    """
    if tag == "Buffer":
        return _buffer(state)
    if tag == "Sampler" and source is not None:
        priorities = state["priorities"] and _priorities(state, source)
        return state | {"rng": generator_from(state["rng"]), "priorities": priorities}
    return state


class _Steps(NamedTuple):
    """Where a buffer's stored steps lay. The arrays [S] go lane after lane, oldest first."""

    heads: Index  # for each lane, the position after its newest step
    tails: Index  # the position of its oldest
    period: int  # a position lay in the row `position % period` of its lane
    lanes: Index  # [S]
    rows: Index  # [S]
    ids: Index  # [S]


def _stored_steps(buffer: State) -> _Steps:
    heads, num_lanes = buffer["lanes"]["heads"], buffer["num_envs"] or 1
    kept = buffer["capacity"] // num_lanes
    tails = np.maximum(buffer["lanes"]["floors"], heads - kept)
    if len(heads) != num_lanes or (heads - tails).sum() > buffer["index"]["marks"].size:
        raise ValueError("its buffer counts more steps than it has rows")
    positions, lanes = ranges(tails, heads - tails), np.arange(num_lanes).repeat(heads - tails)
    period = kept + _SPARE_ROWS
    return _Steps(heads, tails, period, lanes, positions % period, positions * num_lanes + lanes)


def _buffer(old: State) -> State:
    stored, table, is_running = _stored_steps(old), old["episodes"], old["lanes"]["running"]
    heads, lane_of = stored.heads, table["lane"]
    first = np.maximum(table["floor"], stored.tails[lane_of])
    stop = np.minimum(table["stop"], heads[lane_of])
    slots = np.flatnonzero(first < stop)
    slots = slots[np.lexsort((first[slots], lane_of[slots]))]
    is_open = table["end"][slots] == _STILL_OPEN

    latest = _latest_slots(old)
    has_episode = latest >= 0
    episode_id, timestep = np.full(len(heads), -1, np.int64), np.zeros(len(heads), np.int64)
    episode_id[has_episode] = table["serial"][latest[has_episode]]
    timestep[has_episode] = heads[has_episode] - table["start"][latest[has_episode]]

    columns = nest.flatten(old["steps"])
    steps: dict[Any, Any] = {path: _InOrder(column, stored) for path, column in columns.items()}
    if columns:
        row_marks = old["index"]["marks"][stored.lanes, stored.rows]
        steps["terminated"] = np.isin(row_marks, _TERMINATED_MARKS)
        steps["truncated"] = np.isin(row_marks, _TRUNCATED_MARKS)
    finals, recent = {}, {}
    for path, by_slot in nest.flatten(old["final"]).items():
        current = np.zeros((len(heads), *by_slot.shape[1:]), by_slot.dtype)
        current[has_episode] = by_slot[latest[has_episode]]
        for lane in np.flatnonzero(is_running).tolist():
            _read_lane(columns[path], lane, heads[lane] % stored.period, current[lane : lane + 1])
        finals[path], recent[path] = by_slot[slots], current[has_episode]
        finals[path][is_open] = current[lane_of[slots[is_open]]]

    return {name: old[name] for name in ("capacity", "num_envs", "autoreset", "spec")} | {
        "has_fields": old["settled"],
        "frames": {},
        "last_ids": old["last_ids"],
        "episodes_begun": old["counts"]["num_opened"],
        "steps": nest.unflatten(steps),
        "offsets": offsets_of((stop - first)[slots]),
        "final": nest.unflatten(finals),
        "final_known": table["known"][slots],
        "episodes": {
            "env": lane_of[slots],
            "id": table["serial"][slots],
            "first_timestep": (first - table["start"])[slots],
            "after_terminal": np.zeros(len(slots), bool),  # format 1 forgot it with the step
            "is_open": is_open,
        },
        "envs": {
            "steps_added": heads,
            "finals_added": old["lanes"]["lane_finals"],
            "resetting": old["resetting"],
            "is_open": is_running,
            "episode_id": episode_id,
            "timestep": timestep,
        },
        "recent": nest.unflatten(recent),
        "recent_offsets": offsets_of(has_episode.astype(np.int64)),
    }


def _latest_slots(old: State) -> Index:
    """For each lane, the slot of its latest episode; -1 if it had none, or the slot was reused."""
    table, heads = old["episodes"], old["lanes"]["heads"]
    was_used = table["known"] | (table["stop"] > table["start"])
    slots = np.flatnonzero(was_used & (table["stop"] >= heads[table["lane"]]))
    latest = np.full(len(heads), -1, np.int64)
    for slot in slots[table["serial"][slots].argsort()].tolist():
        latest[table["lane"][slot]] = slot
    return latest


def _read_lane(column: Any, lane: int, first_row: int, out: Array) -> None:
    """Fill `out` from a column [lanes, rows, ...] that is still in the file."""
    row = lane * column.shape[1] + int(first_row)
    column.read_at(row * math.prod(column.shape[2:]) * column.dtype.itemsize, out)


class _InOrder(Unread):
    """A column [lanes, rows, ...] that reads as its stored steps [S, ...]."""

    def __init__(self, column: Unread, stored: _Steps) -> None:
        self.shape, self.dtype = (len(stored.rows), *column.shape[2:]), column.dtype
        self._column, self._stored = column, stored

    def read_rows(self, first: int, out: Array) -> None:
        lanes = self._stored.lanes[first : first + len(out)]
        rows = self._stored.rows[first : first + len(out)]
        breaks = np.flatnonzero((np.diff(lanes) != 0) | (np.diff(rows) != 1)) + 1
        for start, stop in zip([0, *breaks], [*breaks, len(out)]):
            if start < stop:
                _read_lane(self._column, int(lanes[start]), rows[start], out[start:stop])


def _priorities(sampler: State, source: State) -> State:
    """A step's mass was in "mass" while it was an eligible anchor, and in "parked" otherwise."""
    old = sampler["priorities"]
    if "lanes" in source:
        stored = _stored_steps(source)
        where, ids, steps_added = (stored.lanes, stored.rows), stored.ids, int(stored.heads.sum())
    else:
        steps_added = int(source["offsets"][-1])
        ids = np.arange(steps_added, dtype=np.int64)
        where = (np.zeros_like(ids), ids)
    is_eligible = old["eligible"][where]
    return {
        "mass": (old["mass"] + old["parked"])[where],
        "largest": [[steps_added, old["top_priority"]]],
        "ceiling": None,
        "fresh": old["fresh"][np.isin(old["fresh"], ids[is_eligible])],
        "not_yet_fresh": np.sort(ids[~is_eligible]) if sampler["by"].fresh_first else ids[:0],
    }
