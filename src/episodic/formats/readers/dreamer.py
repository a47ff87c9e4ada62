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
from episodic.formats.intake import Intake, Stored
from episodic.formats.readers import fields, grouped
from episodic.primitives import nest
from episodic.primitives.nest import Path
from episodic.sources import assemble
from episodic.sources.episodes import Episodes

_V3_CHUNK = re.compile(r"\d{8}T\d{6}\w*-\w+-\w+-\d+\.npz")
_LED_HERE = ("action", "reward", "discount", "logprob", "terminated")


def read(files: list[pathlib.Path], intake: Intake) -> Episodes:
    groups, lengths = {}, {}
    for file in sorted(files, key=lambda file: grouped.in_number_order(file.name)):
        with blaming(file.name):
            arrays = npz.arrays(file, f"{file.name}:")
            if _V3_CHUNK.fullmatch(file.name) or ("stepid",) in arrays:
                raise ValueError(
                    "it is a chunk of official DreamerV3's replay, not an episode; those are not "
                    "read"
                )
            fields.require(arrays, ["action", "reward"], "an episode file")
            lengths[file.name] = fields.common_rows(arrays.values()) - 1
            groups[file.name] = _as_fields(arrays, intake)

    def spare(path: Path) -> int:
        return grouped.FIRST if path[0] in _LED_HERE else grouped.LAST

    columns, offsets, spares = grouped.join(groups.values(), lengths, intake, spare, threads=True)
    columns = fields.squeezed(columns, "reward", "discount")
    others = {("final", *p): c for p, c in spares.items() if p[0] not in ("obs", *_LED_HERE)}
    labels = {"name": np.array(list(groups), str), **nest.unflatten(others)}
    if ("terminated",) in columns:
        columns["terminated",] = assemble.flag_column("is_terminal", columns["terminated",])
    return Episodes(columns, offsets, nest.under(spares, "obs"), per_episode=labels)


def _as_fields(arrays: dict[Path, Stored], intake: Intake) -> dict[Path, Stored]:
    """`observation` is the observation; without it, every key that says nothing else is."""
    arrays.pop(("is_last",), None)
    if ("is_first",) in arrays and intake.read({0: arrays.pop(("is_first",))})[0][1:].any():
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
