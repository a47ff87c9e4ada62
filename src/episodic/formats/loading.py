"""One `load` for every format, which it tells from the content."""

from __future__ import annotations

import dataclasses
import errno
import itertools
import os
import pathlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from episodic.formats import detection
from episodic.formats.errors import FormatError, blaming
from episodic.formats.evidence import Evidence
from episodic.formats.native import many_files
from episodic.formats.options import LoadOptions
from episodic.formats.table import FORMATS, READABLE
from episodic.primitives.checks import checked_names
from episodic.sources.episodes import Episodes

Location = str | os.PathLike[str]


def load(
    path: Location | Sequence[Location],
    format: str | None = None,
    *,
    fields: Iterable[str] | None = None,
    episodes: Any = None,
    max_bytes: float | None = None,
    keys: Mapping[str, str | None] | None = None,
    split: Any = None,
    max_episode_steps: int | None = None,
    mask: str | None = None,
    last_row: str | None = None,
    mmap: bool = False,
    verify: bool = False,
    folder: Location | None = None,
) -> Any:
    """`Episodes` from a dataset, or whatever `save` was given. A list of datasets is joined, and
    so are the files that `append` has added to a folder.

    - `format`: a name such as "d4rl", for a file whose content does not settle it.
    - `fields`: the names or paths to read. The flags are always kept.
    - `episodes`: a range, a slice or indices. The result is that of `load(path)[episodes]`.
    - `max_bytes`: refuse a file that declares more than this; by default, the size of memory.

    The others belong to some formats, and the rest refuse them:

    - `keys` (steps): our names for the file's own, such as `{"action": "acts"}`.
    - `split` (D4RL, steps): "timeouts", or a boolean array of episode ends, instead of both flags.
      For LeRobot and RLDS, the name of one of the dataset's splits.
    - `max_episode_steps` (D4RL, steps): also cut by count, restarting at each end.
    - `mask` (robomimic): only the demonstrations of this mask.
    - `last_row` (RLDS): whether an episode's last row is a "step" or its "final_obs".
    - `mmap` (ours): map datasets' fields. Their checksums are then checked only with `verify`.
    - `folder` (ours): restore buffers with their fields in files there.

    A file that cannot be read as it should raises `FormatError`. No code in a file is ever run.
    """
    names = None if fields is None else list(checked_names("fields", fields))
    options = LoadOptions(fields=names, episodes=episodes, format=format)
    if max_bytes is not None:
        options.max_bytes = max_bytes
    given = {
        "keys": keys,
        "split": split,
        "max_episode_steps": max_episode_steps,
        "mask": mask,
        "last_row": last_row,
        "mmap": mmap or None,
        "verify": (mmap and verify) or None,
        "folder": folder,
    }
    if isinstance(path, str | os.PathLike):
        return read(path, options, given)
    return _read_joined(list(path), options, given)


def read(
    path: Location,
    options: LoadOptions,
    given: Mapping[str, Any],
    where_possible: Mapping[str, Any] | None = None,
) -> Any:
    """`load`, for a caller that makes the options itself, and reads their notes afterwards.

    `given` holds the format's own options, with None for those left out. `where_possible` holds
    more of them, which are dropped if the format does not take them.
    """
    given = {name: value for name, value in given.items() if value is not None}
    if options.format is None and "keys" in given:
        options.format = "steps"
    if options.format not in (None, *READABLE):
        raise ValueError(f"format must be one of {READABLE}, not {options.format!r}")
    location = pathlib.Path(path).expanduser()
    if not location.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
    with blaming(os.fspath(path)), Evidence(location, options.max_bytes) as evidence:
        record = detection.format_of(evidence, options.format)
        for name in given.keys() - record.read_options:
            hint = "; run `episodic convert` first" if name == "mmap" else ""
            raise ValueError(f"{name}= does not apply to the {record.name} format{hint}")
        possible = {n: v for n, v in (where_possible or {}).items() if n in record.read_options}
        options.format_read = record.name
        value = record.read(evidence, options, **possible | given)
        return value if options.arrangement is None else value[options.arrangement]


def _read_joined(paths: list[Location], options: LoadOptions, given: Mapping[str, Any]) -> Episodes:
    """The datasets one after another. `episodes` counts through them all.

    In a list of several formats, each path gets the options of its own.
    """
    if not paths:
        raise ValueError("the list of paths is empty")
    may_be_ours = options.format in (None, "episodic")
    are_ours = [may_be_ours and many_files.is_ours(os.path.expanduser(path)) for path in paths]
    asked = {name: value for name, value in given.items() if value is not None}
    mmap, verify = "mmap" in asked, "verify" in asked
    is_one_run = all(are_ours)
    of_each = dataclasses.replace(options, episodes=options.episodes if is_one_run else None)
    datasets, formats = [], {"episodic"} if any(are_ours) else set()
    for is_ours, run in itertools.groupby(zip(paths, are_ours), lambda pair: pair[1]):
        names = [os.path.expanduser(path) for path, _ in run]
        if is_ours:
            datasets.append(many_files.read(names, names, of_each, mmap, verify))
            continue
        for name in names:
            of_each.format = options.format
            datasets.append(read(name, of_each, {"keys": asked.get("keys")}, asked))
            formats.add(of_each.format_read)
            if not isinstance(datasets[-1], Episodes):
                raise ValueError(f"{name} does not hold one Episodes, so it cannot be joined")
    taken = {name for each in FORMATS if each.name in formats for name in each.read_options}
    for name in asked.keys() - (taken - {"folder"}):
        raise FormatError(f"{name}= does not apply to a list of {' and '.join(sorted(formats))}")
    if is_one_run:
        return datasets[0]
    data = Episodes.concatenate(datasets)
    return data if options.episodes is None else data[options.chosen_indices(len(data))]
