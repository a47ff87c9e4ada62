"""The episode files of DreamerV2, dreamerv3-torch, DrQ-v2 and ExORL.

A file has T + 1 rows. Row t holds observation t, with the action and the reward that led to it,
so row 0's are dummies.
"""

from __future__ import annotations

import pathlib
import re

import numpy as np

from episodic.formats.containers import npz
from episodic.formats.errors import blaming
from episodic.formats.evidence import Evidence
from episodic.formats.options import LoadOptions
from episodic.formats.reading import fields, grouped
from episodic.formats.record import Format
from episodic.formats.stored import Stored
from episodic.primitives import nest
from episodic.primitives.nest import Path
from episodic.sources import assemble
from episodic.sources.episodes import Episodes

_V3_CHUNK = re.compile(r"\d{8}T\d{6}\w*-\w+-\w+-\d+\.npz")
_LED_HERE = ("action", "reward", "discount", "logprob", "terminated")


def _files(evidence: Evidence) -> list[pathlib.Path]:
    return [evidence.path] if evidence.is_npz else evidence.files(r".*\.npz")


def resembles(evidence: Evidence) -> bool:
    files = _files(evidence)
    if not files or any(_V3_CHUNK.fullmatch(file.name) for file in files):
        return False
    first = evidence.at(files[0])
    return first.has_keys("action") and not first.has_keys("stepid")


def read(evidence: Evidence, options: LoadOptions) -> Episodes:
    groups, lengths = {}, {}
    for file in options.chosen(_files(evidence)):
        with blaming(file.name):
            arrays = npz.arrays(file, f"{file.name}:")
            fields.require(arrays, ["action", "reward"], "an episode file")
            lengths[file.name] = fields.common_rows(arrays.values()) - 1
            groups[file.name] = _as_fields(arrays, options)

    def spare(path: Path) -> int:
        return grouped.FIRST if path[0] in _LED_HERE else grouped.LAST

    columns, offsets, spares = grouped.join(groups.values(), lengths, options, spare, threads=True)
    others = {("final", *p): c for p, c in spares.items() if p[0] not in ("obs", *_LED_HERE)}
    labels = {"name": np.array(list(groups), str), **nest.unflatten(others)}
    if ("terminated",) in columns:
        columns["terminated",] = assemble.flag_column("is_terminal", columns["terminated",])
    return fields.as_episodes(columns, offsets, nest.under(spares, "obs"), per_episode=labels)


def _as_fields(arrays: dict[Path, Stored], options: LoadOptions) -> dict[Path, Stored]:
    """`observation` is the observation; without it, every key that says nothing else is."""
    arrays.pop(("is_last",), None)
    if ("is_first",) in arrays and options.read({0: arrays.pop(("is_first",))})[0][1:].any():
        raise ValueError(
            "is_first is set after row 0, so it is a chunk, as in official DreamerV3, not an "
            "episode"
        )
    if ("is_terminal",) not in arrays and ("discount",) in arrays:
        arrays["is_terminal",] = _EndsOnZero(arrays["discount",])
    arrays = fields.renamed(arrays, {"observation": "obs", "is_terminal": "terminated"})
    if nest.under(arrays, "obs"):
        return arrays
    apart = re.compile("|".join([*_LED_HERE, "log", "log_.*"]))
    return {p if apart.fullmatch(str(p[0])) else ("obs", *p): array for p, array in arrays.items()}


class _EndsOnZero(Stored):
    """Flags that are set on the last row if its discount is 0."""

    def __init__(self, discount: Stored) -> None:
        self._discount, self.name = discount, discount.name
        self.shape, self.dtype = discount.shape[:1], np.dtype(bool)

    @property
    def nbytes(self) -> int:
        return self._discount.nbytes

    def read_into(self, out: np.ndarray[tuple[int], np.dtype[np.bool_]]) -> None:
        out[:] = False
        out[-1] = not self._discount.last_row().any()


FORMAT = Format(name="dreamer", resembles=resembles, read=read)
