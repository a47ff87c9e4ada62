"""What the `Episodes` constructor makes of its arguments: read-only columns that fit each other."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from episodic.primitives import nest
from episodic.primitives.arrays import INT, Array, Index, read_only
from episodic.primitives.checks import as_array, as_flags, as_integers, conform, with_shape
from episodic.primitives.mapped import verify_mapped
from episodic.primitives.nest import Path
from episodic.sources.columns import ALWAYS_ARRAYS, Column, Group, keys_or_values, on_one_store
from episodic.storage.frames.column import FrameColumn
from episodic.storage.marks import FLAGS


def frozen(array: Array) -> Array:
    """Read-only, and laid out so that `take` need not copy it first."""
    return read_only(np.require(array, array.dtype.newbyteorder("="), ["C", "A", "E"]))


def by_path(fields: Mapping[Any, Any]) -> dict[Path, Column]:
    """The leaves of fields whose keys are paths or names. A name may hold a nest."""
    columns: dict[Path, Column] = {}
    for key, field in fields.items():
        prefix = (key,) if isinstance(key, str) else key
        if not isinstance(prefix, tuple) or not prefix or not isinstance(prefix[0], str):
            raise ValueError(f"a field needs a name, such as 'action', not the key {key!r}")
        for path, leaf in nest.flatten(field, prefix).items():
            if path in columns:
                raise ValueError(f"{nest.name_of(path)} is given twice")
            stays_encoded = isinstance(leaf, FrameColumn) and path[0] not in ALWAYS_ARRAYS
            columns[path] = leaf if stays_encoded else as_array(nest.name_of(path), leaf)
    return columns


def require_valid_discount(columns: Mapping[Path, Array]) -> None:
    for path, discount in nest.under(columns, "discount").items():
        if discount.dtype.kind not in "if" or discount.size == 0:
            continue
        if not 0 <= discount.min() <= discount.max() < np.inf:
            place = tuple(np.argwhere(~((discount >= 0) & (discount < np.inf)))[0])
            raise ValueError(
                f"{nest.name_of(path)} is {discount[place]} in row {place[0]}; "
                "it must be finite and not negative"
            )


def with_both_flags(columns: dict[Path, Column], offsets: Index) -> dict[Path, Column]:
    """With `truncated` on just the last step of each episode that did not terminate."""
    for path in columns:
        if path[0] == "final_obs" or (path[:1] in FLAGS and len(path) > 1):
            raise ValueError(f"{nest.name_of(path)} cannot be a field of every step")
    count, last = int(offsets[-1]), offsets[1:] - 1
    given = {
        path: as_flags(str(path[0]), columns[path], (count,)) for path in FLAGS if path in columns
    }
    terminated = given.get(("terminated",), np.zeros(count, bool))
    flagged = given.get(("truncated",))
    if flagged is not None and np.count_nonzero(flagged) > np.count_nonzero(flagged[last]):
        early = np.setdiff1d(np.flatnonzero(flagged), last)[0]
        raise ValueError(
            f"truncated is set before the last step of episode {last.searchsorted(early)}; "
            "split the episode there, as Episodes.from_steps does"
        )
    truncated = np.zeros(count, bool)
    truncated[last] = ~terminated[last]
    return columns | {("terminated",): terminated, ("truncated",): truncated}


def checked_group(
    path: Path, column: Column, finals: dict[Path, Column], offsets: Index, known: Array
) -> Group:
    """A column and, for a leaf of `obs`, its final observations."""
    group: Group = [column if isinstance(column, FrameColumn) else frozen(column)]
    if path[0] == "obs":
        if finals and path not in finals:
            raise ValueError(f"the final observations lack {nest.name_of(path)}")
        group = _with_finals(
            f"final_{nest.name_of(path)}", group[0], finals.get(path), offsets, known
        )
    if not isinstance(group[0], FrameColumn):
        return [group[0], *map(frozen, group[1:])]
    place_of = functools.partial(_place_of, path, [each.keys for each in group], offsets)
    group = [each.with_keys(each.keys) for each in group]
    for each in group:
        each.place_of = place_of
    return group


def _with_finals(name: str, column: Column, given: Column, offsets: Index, known: Array) -> Group:
    """An episode's last observation stands in for a final one that is unknown."""
    last, has_frames = offsets[1:] - 1, isinstance(column, FrameColumn)
    if given is None or not known.any():
        return [column, column.chosen(last) if has_frames else column.take(last, 0)]
    shape = (len(last), *column.shape[1:])
    if has_frames and isinstance(given, FrameColumn) and given.dtype == column.dtype:
        with_shape(name, given, shape)  # type: ignore[arg-type]
    else:
        given = frozen(conform(name, given, column.dtype, shape))
    if has_frames:
        column, given = on_one_store([column, given])
    final = keys_or_values(given)
    if not known.all():
        verify_mapped(final)
        final = final.copy()
        final[~known] = keys_or_values(column).take(last[~known], 0)
    return [column, column.with_keys(final) if has_frames else final]


def _place_of(path: Path, keys: list[Array], offsets: Index, key: int) -> str:
    """Where a frame is first used, from the keys of the steps and of the final observations."""
    steps, *finals = (np.nonzero(each == key)[0] for each in keys)
    field = f"the frame of {nest.name_of(path)}"
    if len(steps):
        episode = offsets.searchsorted(steps[0], "right") - 1
        return f"{field} in episode {episode} at step {steps[0] - offsets[episode]}"
    if finals and len(finals[0]):
        return f"{field} at the end of episode {finals[0][0]}"
    return field


def checked_first_timesteps(given: Any, count: int) -> Index:
    if given is None:
        return frozen(np.zeros(count, INT))
    timesteps = with_shape("first_timesteps", as_integers("first_timesteps", given), (count,))
    if (timesteps < 0).any():
        raise ValueError(f"first_timesteps holds {timesteps.min()}; it must not be negative")
    return frozen(timesteps)
