"""Any flat npz or HDF5 file whose row t holds an observation, the action taken on it and its
reward; or a folder of such npz files, each of which ends an episode."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from episodic.formats.containers import npz
from episodic.formats.errors import blaming
from episodic.formats.evidence import Evidence
from episodic.formats.options import LoadOptions
from episodic.formats.reading import fields, flat
from episodic.formats.reading.usual_names import (
    BOUNDARY_NAMES,
    USUAL_NAMES,
    key_with_other_ends,
    suggested_keys,
)
from episodic.formats.record import Format
from episodic.formats.stored import Concatenated, Stored
from episodic.primitives import nest
from episodic.primitives.arrays import Array
from episodic.primitives.nest import Path
from episodic.sources.episodes import Episodes

Keys = Mapping[str, str | None]
_NAMES = (*USUAL_NAMES, "discount")
_FLAGS = ("terminated", "truncated", "is_first")
_ANY_END = ("done", "dones", "is_done")


def _first_file(evidence: Evidence) -> Evidence:
    return evidence.at(evidence.npz_files[0]) if evidence.npz_files else evidence


def resembles(evidence: Evidence) -> bool:
    return evidence.is_hdf5 or _first_file(evidence).is_npz


def doubt(evidence: Evidence) -> str | None:
    """Only our own names settle it, as other writers align the same rows in other ways."""
    keys = _first_file(evidence).keys
    has_ends = any(name in keys for name in ("terminated", "truncated", "next_obs"))
    unused_ends = [name for name in BOUNDARY_NAMES if name in keys and name not in _FLAGS[:2]]
    has_both_flags = "terminated" in keys and "truncated" in keys
    if "obs" in keys and "action" in keys and has_ends and (has_both_flags or not unused_ends):
        return None
    return (
        "If row t holds an observation, the action taken on it and its reward, pass "
        f"{suggested_keys(keys, {})}."
    )


def read(
    evidence: Evidence,
    options: LoadOptions,
    keys: Keys | None = None,
    split: Any = None,
    max_episode_steps: int | None = None,
) -> Episodes:
    keys = _checked_keys({} if keys is None else keys)
    stored = _arrays_of_folder(evidence) if evidence.is_folder else evidence.arrays
    arrays = _with_our_names(stored, keys)
    action = next(iter(nest.under(arrays, "action").values()))
    # What has no row for each step may have one for each episode, which is known only later.
    others = {
        path: arrays.pop(path)
        for path, array in list(arrays.items())
        if path[0] == "metadata" or (path[0] not in _NAMES and array.shape[:1] != action.shape[:1])
    }
    flags = {name: arrays.pop((name,)) for name in _FLAGS if (name,) in arrays}
    steps = flat.Steps(arrays, flags, options, not_steps=others)

    if keys.get("terminated") in _ANY_END:
        _leave_out_time_limits(steps.flag("terminated"), steps.flag("truncated"))
    ends = _ends(steps, action, "is_first" in flags)
    has_all_ends = split is not None or {"truncated", "is_first"} & {*flags, *keys}
    if not has_all_ends and (key := key_with_other_ends(arrays, ends, options)):
        raise _joined_episodes_error(key, keys, stored)
    cut = steps.cut(ends, split, max_episode_steps)

    about = {p: a for p, a in others.items() if p[0] == "metadata" or not a.shape}
    labels = {p: a for p, a in others.items() if p not in about and a.shape[0] == cut.total}
    for path in options.wanted([*arrays, *others]):
        if path in others and path not in about and path not in labels:
            raise ValueError(
                f"{others[path].name} has {others[path].shape[0]:,} rows, for {steps.count:,} "
                f"steps in {cut.total:,} episodes; leave it out with fields="
            )
    metadata = fields.read_metadata(about, options)
    inner = metadata.pop("metadata") if isinstance(metadata.get("metadata"), dict) else {}
    return fields.as_episodes(
        cut.columns,
        cut.offsets,
        cut.finals,
        metadata=evidence.attributes | metadata | inner,
        per_episode=fields.read_rows(labels, cut.indices, options),
    )


def _checked_keys(keys: Keys) -> Keys:
    if not isinstance(keys, Mapping) or not all(isinstance(k, str | None) for k in keys.values()):
        raise ValueError(f'keys must be a dict such as {{"action": "acts"}}, not {keys!r}')
    for ours in keys.keys() - set(_NAMES):
        raise ValueError(
            f"keys= maps our names to the file's, and {ours!r} is none of {', '.join(_NAMES)}"
        )
    return keys


def _arrays_of_folder(evidence: Evidence) -> dict[Path, Stored]:
    files: list[dict[Path, Stored]] = []
    for file in evidence.npz_files:
        with blaming(file.name):
            files.append(npz.arrays(file, f"{file.name}:"))
            nest.require_same_paths(files[0], files[-1], "it, unlike the first file,")
    return {path: Concatenated([arrays[path] for arrays in files]) for path in files[0]}


def _with_our_names(stored: Mapping[Path, Stored], keys: Keys) -> dict[Path, Stored]:
    """A value of `keys` may name a group, or a path inside one. Other arrays keep their names."""
    arrays: dict[Path, Stored] = {}
    used = set()
    for ours, theirs in keys.items():
        for path in nest.matching(stored, theirs) if theirs is not None else ():
            depth = len(nest.prefix_named(path, str(theirs)) or ())
            arrays[(ours, *path[depth:])] = stored[path]
            used.add(path)
    for path in (path for path in stored if path not in used):
        if path[0] in keys:  # the name has been given to another array, or to none
            arrays[(f"file_{path[0]}", *path[1:])] = stored[path]
        else:
            arrays[path] = stored[path]
    for name in ("obs", "action"):
        if not nest.under(arrays, name) and (name == "action" or name not in keys):
            raise ValueError(
                f"it has no {name}; its keys are: {nest.names_of(stored)}. Pass "
                f"{suggested_keys([nest.name_of(path) for path in stored], keys)}"
            )
    return arrays


def _leave_out_time_limits(done: Array, timeouts: Array) -> None:
    """A `done` that is set on every time limit marks all ends, as in Gym and Stable-Baselines3.
    Only the others are terminations."""
    if done[timeouts].all():
        done[timeouts] = False


def _ends(steps: flat.Steps, action: Stored, has_starts: bool) -> Array:
    """[N] bool. With `is_first`, a terminal flag that no first row follows ends no episode."""
    if has_starts:
        ends = np.append(steps.flag("is_first")[1:], True)[: steps.count]
    else:
        ends = steps.flag("terminated").copy()
    ends |= steps.flag("truncated")
    if isinstance(action, Concatenated) and steps.count:
        ends[action.offsets[1:] - 1] = True
    return ends


def _joined_episodes_error(key: str, keys: Keys, stored: Mapping[Path, Stored]) -> ValueError:
    call = suggested_keys([nest.name_of(path) for path in stored], keys)
    if f'"{key}"' not in call:  # such as a column of episode numbers
        call = "split= a boolean array of the ends"
    return ValueError(
        f"{key} ends episodes where no flag does; pass {call}, or if it marks no ends, add "
        '"truncated": None to keys='
    )


FORMAT = Format(
    name="steps",
    resembles=resembles,
    doubt=doubt,
    read=read,
    read_options=("keys", "split", "max_episode_steps"),
)
