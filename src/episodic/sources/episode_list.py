"""Joining episodes that are given as dicts. It works field by field, since a check of each
episode in turn would take longer than copying it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import INT, Array, Index, offsets_of, ranges
from episodic.primitives.checks import as_array, as_flags, conform
from episodic.primitives.helper_thread import WORTH_SHARING, run_shared
from episodic.primitives.nest import Path
from episodic.sources import assemble
from episodic.sources.assemble import Parts
from episodic.sources.boundaries import broken_pairs, differing_rows, require_no_hidden_ends
from episodic.sources.concatenating import require_joinable
from episodic.storage.marks import FLAGS

Result = TypeVar("Result")
Episode = Mapping[str, Any]
_OPTIONAL = ("terminated", "truncated", "final_obs")


def from_list(episodes: Iterable[Episode]) -> Parts:
    listed = list(episodes)
    if not listed:
        return Parts({}, np.zeros(1, INT))
    fields = _fields(listed)
    flags = {path: _flags(listed, str(path[0])) for path in FLAGS}
    has_final = np.array([episode.get("final_obs") is not None for episode in listed])
    lengths, has_extra_obs = _lengths(fields, flags, has_final)
    offsets = offsets_of(lengths)

    obs = nest.under(fields, "obs")
    extra = np.flatnonzero(has_extra_obs).tolist()
    last_rows = {path: [arrays[number][-1] for number in extra] for path, arrays in obs.items()}
    for arrays in obs.values():
        for number in extra:
            arrays[number] = arrays[number][:-1]
    columns = {path: _concatenated(path, arrays, offsets) for path, arrays in fields.items()}
    finals = _given_finals(listed, has_final, nest.under(columns, "obs"))
    for path, rows in last_rows.items() if extra else ():
        finals[path][extra] = rows
    known = has_final | has_extra_obs

    if next_obs := assemble.take_next_obs(columns):
        finals = _finals_from_next_obs(nest.under(columns, "obs"), next_obs, offsets, finals, known)
        known = np.ones(len(listed), bool)
    given = {path: _flag_column(path, each, offsets) for path, each in flags.items() if each}
    require_no_hidden_ends(columns | given, offsets)
    return Parts(columns | given, offsets, finals, known)


def _of_episode(number: int, function: Callable[..., Result], *arguments: Any) -> Result:
    try:
        return function(*arguments)
    except ValueError as error:
        raise ValueError(f"episode {number}: {error}") from None


def _fields(episodes: list[Episode]) -> dict[Path, list[Array]]:
    """Each episode's array of each leaf, but for the flags and the final observation."""
    for number, episode in enumerate(episodes):
        if type(episode) is not dict and not isinstance(episode, Mapping):
            kind = type(episode).__name__
            raise ValueError(f"episode {number}: it must be a dict of fields, not {kind}")
    names = [name for name in episodes[0] if name not in _OPTIONAL]
    fields: dict[Path, list[Any]] = {(n,): [each.get(n) for each in episodes] for n in names}
    all_arrays = all(set(map(type, arrays)) == {np.ndarray} for arrays in fields.values())
    every_name = set().union(*episodes).difference(_OPTIONAL)
    if all_arrays and every_name == {name for name in names if isinstance(name, str)}:
        return fields
    groups = [
        _of_episode(number, assemble.as_columns, {n: e[n] for n in e if n not in _OPTIONAL})
        for number, e in enumerate(episodes)
    ]
    for number, group in enumerate(groups):
        if group.keys() != groups[0].keys():
            nest.require_same_paths(groups[0], group, f"episode {number}")
    return {path: [group[path] for group in groups] for path in groups[0]}


def _flags(episodes: list[Episode], name: str) -> dict[int, Array]:
    """By the episode's number, for those that have this flag."""
    flags = {number: episode[name] for number, episode in enumerate(episodes) if name in episode}
    for number, flag in flags.items():
        if type(flag) is not np.ndarray:
            flags[number] = _of_episode(number, as_array, name, flag)
    return flags


def _rows(arrays: Collection[Array]) -> Index:
    """The length of each, or -1 for a scalar."""
    try:
        return np.fromiter(map(len, arrays), INT, len(arrays))
    except TypeError:
        return np.array([len(array) if array.ndim else -1 for array in arrays], INT)


def _lengths(
    fields: dict[Path, list[Array]], flags: dict[Path, dict[int, Array]], has_final: Array
) -> tuple[Index, Array]:
    """The steps of each episode, and whether its `obs` has one more row than that."""
    rows = {path: _rows(arrays) for path, arrays in fields.items()}
    flag_rows = np.full((len(flags), len(has_final)), -1, INT)
    for each, given in zip(flag_rows, flags.values()):
        each[np.fromiter(given, INT, len(given))] = _rows(given.values())
    obs_rows = list(nest.under(rows, "obs").values())
    other_rows = [each for path, each in rows.items() if path[0] != "obs"]
    lengths = np.max([*flag_rows, *other_rows], 0)
    has_extra_obs = np.zeros(len(lengths), bool)
    if obs_rows:
        lengths = np.where(lengths < 0, obs_rows[0], lengths)
        has_extra_obs = (obs_rows[0] == lengths + 1) & ~has_final

    wrong = (lengths <= 0) | ((flag_rows >= 0) & (flag_rows != lengths)).any(0)
    for path, each in rows.items():
        wrong |= each != (lengths + has_extra_obs if path[0] == "obs" else lengths)
    if wrong.any():
        number = int(wrong.argmax())
        columns = {path: arrays[number] for path, arrays in fields.items()}
        columns |= {p: f[number] for p, f in flags.items() if number in f and f[number].ndim}
        if lengths[number] != 0:
            _of_episode(number, assemble.common_length, columns)
        raise ValueError(f"episode {number}: it has no steps; leave it out")
    return lengths, has_extra_obs


def _concatenated(path: Path, arrays: list[Array], offsets: Index) -> Array:
    """The helper thread copies half of a large column."""
    dtype = functools.reduce(np.promote_types, {array.dtype for array in arrays})
    column = np.empty((offsets[-1], *arrays[0].shape[1:]), dtype)
    bounds = [0, len(arrays)]
    if column.nbytes >= WORTH_SHARING and len(arrays) > 1:
        bounds.insert(1, len(arrays) // 2)
    copies = [
        functools.partial(np.concatenate, arrays[a:b], out=column[offsets[a] : offsets[b]])
        for a, b in itertools.pairwise(bounds)
    ]
    try:
        run_shared(copies)
    except ValueError:
        for number, array in enumerate(arrays):
            require_joinable({path: array}, f"episode {number}", {path: arrays[0]}, "episode 0")
        raise
    return as_array(nest.name_of(path), column)


def _flag_column(path: Path, flags: dict[int, Array], offsets: Index) -> Array:
    """One flag for a whole episode stands for its last step."""
    name = str(path[0])
    if len(flags) == len(offsets) - 1:
        with contextlib.suppress(ValueError):  # if they differ in form, they are taken one by one
            return assemble.flag_column(name, np.concatenate(list(flags.values())))
    whole = {number: flag for number, flag in flags.items() if not flag.ndim}
    by_step = {
        number: _of_episode(number, assemble.flag_column, name, flag)
        for number, flag in flags.items()
        if flag.ndim
    }
    column = np.zeros(offsets[-1], bool)
    if whole:
        column[offsets[1:][list(whole)] - 1] = as_flags(name, list(whole.values()), (len(whole),))
    if by_step:
        rows = ranges(offsets[list(by_step)], np.diff(offsets)[list(by_step)])
        column[rows] = np.concatenate(list(by_step.values()))
    return column


def _given_finals(
    episodes: list[Episode], has_final: Array, obs: dict[Path, Array]
) -> dict[Path, Array]:
    """Each episode's `final_obs`, or zeros."""
    finals = {path: np.zeros((len(episodes), *c.shape[1:]), c.dtype) for path, c in obs.items()}

    def put(number: int, final_obs: Any) -> None:
        leaves = assemble.as_columns(final_obs, ("obs",))
        nest.require_same_paths(finals, leaves, "final_obs, read as obs,")
        for path, table in finals.items():
            name = f"final_{nest.name_of(path)}"
            table[number] = conform(name, leaves[path], table.dtype, table.shape[1:])

    numbers = np.flatnonzero(has_final).tolist()
    given = [episodes[number]["final_obs"] for number in numbers]
    if ("obs",) in finals and set(map(type, given)) == {np.ndarray}:
        table = finals["obs",]
        with contextlib.suppress(ValueError):  # the loop below names the episode at fault
            table[has_final] = conform("", given, table.dtype, (len(given), *table.shape[1:]))
            return finals
    for number, final_obs in zip(numbers, given):
        _of_episode(number, put, number, final_obs)
    return finals


def _finals_from_next_obs(
    obs: dict[Path, Array],
    next_obs: dict[Path, Array],
    offsets: Index,
    finals: dict[Path, Array],
    known: Array,
) -> dict[Path, Array]:
    """The last row of each episode's `next_obs`, whose other rows must repeat `obs`."""
    last = offsets[1:] - 1
    broken = broken_pairs(obs, next_obs, offsets[-1])
    broken[last] = False
    if broken.any():
        number = last.searchsorted(broken.argmax())
        raise ValueError(
            f"episode {number}: next_obs of step {broken.argmax() - offsets[number]} is not the "
            "next step's obs, so an episode ends there; cut such steps with Episodes.from_steps"
        )
    last_rows = {path: column.take(last, 0) for path, column in next_obs.items()}
    for path, rows in last_rows.items():
        if len(differing := differing_rows(finals[path][known], rows[known])):
            raise ValueError(
                f"episode {np.flatnonzero(known)[differing[0]]}: its last next_obs is not its "
                "final observation; give only one of them"
            )
    return last_rows
