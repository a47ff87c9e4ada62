"""The replay chunks of official DreamerV3, from 2023 on. Each environment writes a chain of them.

Row t holds an observation and the action taken on it, but the reward that led to it. Episodes
cross chunks, and the last row of each holds its final observation.
"""

from __future__ import annotations

import math
import pathlib
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from episodic.formats.containers import folders, npz
from episodic.formats.errors import blaming
from episodic.formats.evidence import Evidence
from episodic.formats.options import LoadOptions
from episodic.formats.reading import fields, flat
from episodic.formats.reading.grouped import Arrays
from episodic.formats.record import Format
from episodic.formats.stored import Concatenated, Rows
from episodic.primitives import nest
from episodic.primitives.arrays import Array
from episodic.sources.boundaries import offsets_from_ends
from episodic.sources.episodes import Episodes

_CHUNK_NAME = re.compile(r"\d{8}T\d{6}\w*-(?P<id>\w+)-(?P<successor>\w+)-(?P<length>\d+)\.npz")
_REQUIRED = ("reward", "is_first", "is_last", "is_terminal")
_BOUNDARIES = ("is_first", "is_last", "reset")
_LED_TO_ROW = ("reward", "discount", "terminated")
_LATENT = ("enc", "dyn", "dec", "deter", "stoch")
_NOT_OBSERVED = re.compile("|".join([*_LED_TO_ROW, *_LATENT, "action", "stepid", "log", "log_.*"]))
_NAME_THE_ACTION = 'Name the key of its actions, as in format="dreamer", keys={"action": "move"}.'


class Chunk(NamedTuple):
    path: pathlib.Path
    successor: str
    length: int


def _files(evidence: Evidence) -> list[pathlib.Path]:
    paths = [evidence.path / name for name in evidence.names] or [evidence.path]
    return [path for path in paths if _CHUNK_NAME.fullmatch(path.name)]


def resembles(evidence: Evidence) -> bool:
    return bool(_files(evidence))


def read(
    evidence: Evidence, options: LoadOptions, keys: Mapping[str, str] | None = None
) -> Episodes:
    if keys is not None and list(keys) != ["action"]:
        raise ValueError(f"keys= names only the action in this format, not {list(keys)}")
    action = "action" if keys is None else keys["action"]
    chunks: list[Arrays] = []
    ends: list[Array] = []
    found, needed = 0, _episodes_needed(options.episodes)
    for chain in _chains(_files(evidence)):
        open_rows = 0  # of the episode that the last chunk left open
        for chunk in chain:
            with blaming(chunk.path.name):
                arrays = _arrays(chunk, action)
                is_first = flat.read_flags(arrays["is_first",], options)
                is_last = flat.read_flags(arrays["is_last",], options)
                chunks.append(_as_fields(arrays, action))
                nest.require_same_paths(chunks[0], chunks[-1], "unlike the first chunk, it")
            if open_rows and is_first[0]:  # the environment was reset, with no last row
                ends[-1][-1] = True
                found += open_rows > 1  # one row alone has no step
                open_rows = 0
            ends.append(is_last | np.append(is_first[1:], chunk is chain[-1]))
            stops = np.flatnonzero(ends[-1]) + 1
            found += int((np.diff(stops, prepend=-open_rows) > 1).sum())
            open_rows = chunk.length - stops[-1] if len(stops) else open_rows + chunk.length
            if found >= needed:
                return _episodes(chunks, np.concatenate(ends), options)
    return _episodes(chunks, np.concatenate(ends), options)


def _episodes(chunks: list[Arrays], ends: Array, options: LoadOptions) -> Episodes:
    """Where a chain stops inside an episode, its last row is the final observation all the same,
    since the reward of that row's action is unknown."""
    rows = offsets_from_ends(ends)
    has_steps = np.diff(rows) > 1
    if options.episodes is None and not has_steps.all():
        options.note(
            "episodes_without_steps",
            f"{np.count_nonzero(~has_steps):,} episodes are one observation, and are left out",
            "Nothing is needed: a chain of chunks may start or stop on such a row.",
        )
    arrays: Arrays = {path: Concatenated([each[path] for each in chunks]) for path in chunks[0]}
    cut = flat.cut_with_final_rows(
        arrays, rows[:-1][has_steps], rows[1:][has_steps], options, _LED_TO_ROW
    )
    return fields.as_episodes(
        cut.columns, cut.offsets, cut.finals, per_episode=fields.final_rows(cut.finals)
    )


def _episodes_needed(episodes: Any) -> float:
    """How many episodes must be found to serve `episodes=`, as nothing counts them beforehand."""
    if isinstance(episodes, slice):
        is_forward = min(episodes.start or 0, episodes.step or 1) >= 0 and (episodes.stop or 0) > 0
        return episodes.stop if is_forward else math.inf
    if isinstance(episodes, range):
        episodes = [*episodes[:1], *episodes[-1:]]
    indices = np.asarray(episodes)
    is_forward = indices.dtype.kind in "iu" and indices.size and indices.min() >= 0
    return int(indices.max()) + 1 if is_forward else math.inf


def _chains(files: list[pathlib.Path]) -> Iterator[list[Chunk]]:
    """In the order of their first chunks' times. Of a chunk saved twice, the longer counts."""
    chunks: dict[str, Chunk] = {}
    for path in files:
        name: Any = _CHUNK_NAME.fullmatch(path.name)
        chunk = Chunk(path, name["successor"], int(name["length"]))
        known = chunks.get(name["id"], Chunk(path, "", 0))
        # The 2023 release writes an id of zeros until the successor is known.
        if (chunk.length, chunk.successor.strip("0")) > (known.length, known.successor.strip("0")):
            chunks[name["id"]] = chunk
    successors = {chunk.successor for chunk in chunks.values()}
    chains = []
    for chunk_id in [chunk_id for chunk_id in chunks if chunk_id not in successors]:
        chains.append([chunks.pop(chunk_id)])
        while chains[-1][-1].successor in chunks:
            chains[-1].append(chunks.pop(chains[-1][-1].successor))
    if chunks or not chains:
        raise ValueError("its chunks are empty, or follow each other in a circle")
    return iter(chains)


def _arrays(chunk: Chunk, action: str) -> Arrays:
    """Without the rows past the chunk's length, which the 2023 release leaves uninitialized."""
    folders.require_content(chunk.path)
    arrays = npz.arrays(chunk.path, f"{chunk.path.name}:")
    fields.require(arrays, _REQUIRED, "a DreamerV3 chunk")
    if not nest.under(arrays, action):
        raise ValueError(f"it has no {action}, but {nest.names_of(arrays)}. {_NAME_THE_ACTION}")
    rows = fields.common_rows(arrays.values())
    if not 0 < chunk.length <= rows:
        raise ValueError(f"it has {rows} rows, but its name says {chunk.length}")
    if rows == chunk.length:
        return arrays
    return {path: Rows(array, [(0, chunk.length)]) for path, array in arrays.items()}


def _as_fields(arrays: Arrays, action: str) -> Arrays:
    """Every key that says nothing else is part of the observation."""
    arrays = {path: array for path, array in arrays.items() if path[0] not in _BOUNDARIES}
    arrays = fields.renamed(arrays, {"is_terminal": "terminated", "id": "stepid", action: "action"})
    return {p if _NOT_OBSERVED.fullmatch(str(p[0])) else ("obs", *p): a for p, a in arrays.items()}


FORMAT = Format(name="dreamer", resembles=resembles, read=read, read_options=("keys",))
