"""The episode files of DreamerV2, dreamerv3-torch, DrQ-v2 and ExORL.

A file has T + 1 rows. Row t holds observation t, with the action and the reward that led to it,
so row 0's are dummies.
"""

from __future__ import annotations

import pathlib
import re
from collections.abc import Iterator, Mapping

import numpy as np

from episodic.formats.containers import npz
from episodic.formats.errors import blaming
from episodic.formats.evidence import Evidence
from episodic.formats.layouts import dreamer_v3
from episodic.formats.options import LoadOptions
from episodic.formats.reading import fields, grouped
from episodic.formats.reading.grouped import Arrays
from episodic.formats.reading.per_episode import PerEpisode, whole_episode_paths
from episodic.formats.reading.usual_names import BOUNDARY_NAMES, USUAL_NAMES
from episodic.formats.record import Format
from episodic.formats.stored import Stored
from episodic.primitives import nest
from episodic.primitives.arrays import Array
from episodic.primitives.nest import Path
from episodic.sources.episodes import Episodes

_EPISODE_NAME = re.compile(r"\d{8}T\d{6}[-_]\w+[-_]\d+\.npz$")  # the time, an id and the length
_LED_TO_ROW = ("action", "reward", "discount", "logprob", "terminated")
_NOT_OBSERVED = re.compile("|".join([*_LED_TO_ROW, "log", "log_.*"]))
_MARKERS = ("is_first", "is_last", "is_terminal", "discount")  # each writer has some of these
_FOREIGN_KEYS = {*USUAL_NAMES["next_obs"], *BOUNDARY_NAMES} - {*_MARKERS}
_ADVICE = 'If row t holds the action and the reward that led to it, pass format="dreamer".'


def _files(evidence: Evidence) -> list[pathlib.Path]:
    return [evidence.path] if evidence.is_npz else evidence.npz_files


def resembles(evidence: Evidence) -> bool:
    files = _files(evidence)
    if not files or dreamer_v3.resembles(evidence):
        return False
    with blaming(files[0].name):
        first = evidence.at(files[0])
        return first.has_keys("action") and not first.has_keys("stepid")


def doubt(evidence: Evidence) -> str | None:
    """The first file is judged here, and each of the others as it is read."""
    first = _files(evidence)[0]
    return (
        None
        if _is_dreamers(first.name, evidence.at(first).arrays, {}, evidence.options())
        else _ADVICE
    )


def _is_dreamers(
    name: str, arrays: Arrays, first_rows: Mapping[Path, Array], options: LoadOptions
) -> bool:
    """Whether row 0 is a dummy. Many home-made files have these keys and a step on every row.

    `first_rows` has those that have been read already.
    """

    def starts_with_zeros(path: Path) -> bool:
        if arrays[path].dtype.kind not in "biuf" or arrays[path].shape[:1] in ((), (0,)):
            return False
        row = first_rows[path] if path in first_rows else options.read_one(arrays[path])[0]
        return not row.any()

    keys = {path[0] for path in arrays}
    actions, rewards = nest.under(arrays, "action"), nest.under(arrays, "reward")
    if keys & _FOREIGN_KEYS or not (actions and rewards and all(map(starts_with_zeros, rewards))):
        return False
    has_dreamers_name = bool(_EPISODE_NAME.search(name))
    if "discount" in keys and has_dreamers_name:
        return True
    has_usual_obs = not keys.isdisjoint(USUAL_NAMES["obs"])
    if all(array.dtype.kind == "f" for array in actions.values()):
        has_a_sign = not (has_usual_obs and keys.isdisjoint(_MARKERS))
    else:
        # Any episode may begin with action 0 of a few choices, so that is no sign of a dummy.
        # Nor is `is_first` beside `observation`: RLDS has those, with the dummy in its last row.
        has_a_sign = has_dreamers_name or ("is_first" in keys and not has_usual_obs)
    return has_a_sign and all(map(starts_with_zeros, actions))


def read(evidence: Evidence, options: LoadOptions) -> Episodes:
    files, episodes, lengths = _files(evidence), {}, {}
    names = np.array([file.name for file in files])[options.indices_to_read(len(files))]
    for file in options.chosen(files):
        with blaming(file.name):
            arrays = npz.arrays(file, f"{file.name}:")
            fields.require(arrays, ["action", "reward"], "an episode file")
            _require_one_episode(arrays, options)
            lengths[file.name] = fields.common_rows(nest.under(arrays, "action").values()) - 1
            episodes[file.name] = arrays

    samples = [(episodes[name], lengths[name]) for name in grouped.extremes(lengths)]
    whole = {path for path in whole_episode_paths(samples) if not _is_known(path)}
    labels = PerEpisode(len(episodes), options)

    def steps() -> Iterator[Arrays]:
        for number, arrays in enumerate(episodes.values()):
            labels.add_arrays(number, {path: arrays.pop(path) for path in whole & arrays.keys()})
            named = _as_fields(arrays)
            chosen = [*nest.under(named, "action"), *options.wanted(named)]
            fields.common_rows(named[path] for path in chosen)
            yield named

    def spare(path: Path) -> int:
        return grouped.FIRST if path[0] in _LED_TO_ROW else grouped.LAST

    columns, offsets, spares = grouped.join(steps(), lengths, options, spare, threads=True)
    for number, (name, arrays) in enumerate(episodes.items() if options.format is None else ()):
        first_rows = {path: rows[number] for path, rows in spares.items()}
        if not _is_dreamers(name, arrays, first_rows, options):
            raise ValueError(f"{name}, unlike the first file, has no dummy first row. {_ADVICE}")
    finals = {path: rows for path, rows in spares.items() if path[0] not in _LED_TO_ROW}
    per_episode = {**labels.arrays(), "name": names}
    return fields.as_episodes(
        columns, offsets, finals, per_episode=per_episode | fields.final_rows(finals)
    )


def _is_known(path: Path) -> bool:
    return path[0] in (*_LED_TO_ROW, *_MARKERS, "obs", "observation", "image")


def _require_one_episode(arrays: Arrays, options: LoadOptions) -> None:
    for key, inner_rows in (("is_first", slice(1, None)), ("is_last", slice(-1))):
        if (key,) in arrays and np.ravel(options.read_one(arrays[key,]))[inner_rows].any():
            raise ValueError(
                f"{key} is set on an inner row, so it is a chunk, as in official DreamerV3, not an "
                "episode"
            )


def _as_fields(arrays: Arrays) -> Arrays:
    """`observation` is the observation; without it, every key that says nothing else is."""
    arrays = {path: a for path, a in arrays.items() if path[0] not in ("is_first", "is_last")}
    if ("is_terminal",) not in arrays and ("discount",) in arrays:
        arrays["is_terminal",] = _EndsOnZero(arrays["discount",])
    arrays = fields.renamed(arrays, {"observation": "obs", "is_terminal": "terminated"})
    if nest.under(arrays, "obs"):
        return arrays
    return {p if _NOT_OBSERVED.fullmatch(str(p[0])) else ("obs", *p): a for p, a in arrays.items()}


class _EndsOnZero(Stored):
    """Flags that are set on the last row if its discount is 0."""

    def __init__(self, discount: Stored) -> None:
        super().__init__(discount.name, discount.shape[:1], np.dtype(bool))
        self._discount = discount

    @property
    def nbytes(self) -> int:
        return self._discount.nbytes

    def read_into(self, out: Array) -> None:
        out[:] = False
        out[-1] = not self._discount.last_row().any()


FORMAT = Format(name="dreamer", resembles=resembles, doubt=doubt, read=read)
