"""OGBench's npz files. `terminals` marks the row that holds an episode's final observation."""

from __future__ import annotations

import re

import numpy as np

from episodic.formats.evidence import Evidence
from episodic.formats.options import LoadOptions
from episodic.formats.reading import fields, flat
from episodic.formats.reading.usual_names import BOUNDARY_NAMES, USUAL_NAMES
from episodic.formats.record import Format
from episodic.primitives.arrays import Array, Index
from episodic.sources.boundaries import offsets_from_ends
from episodic.sources.episodes import Episodes

NAMES = {"observations": "obs", "actions": "action"}
# A file with one of these was written by something else, which may keep a step on every row.
_FOREIGN_KEYS = {*USUAL_NAMES["reward"], *USUAL_NAMES["next_obs"], *BOUNDARY_NAMES} - {"terminals"}
_FILE_NAME = re.compile(r"[-a-z0-9]+-(navigate|stitch|explore|play|noisy)-v[0-9]+(-[-\w]+)?\.npz$")


def resembles(evidence: Evidence) -> bool:
    has_pairs = evidence.has_keys("next_observations")
    return evidence.is_npz and evidence.has_keys(*NAMES, "terminals") and not has_pairs


def doubt(evidence: Evidence) -> str | None:
    if not any(map(evidence.has_keys, [*_FOREIGN_KEYS, "infos", "metadata", "discrete_action"])):
        ends = _ends(evidence, evidence.options())
        lengths = np.diff(offsets_from_ends(ends))
        if ends[-1:].all() and (lengths > 1).all() and _has_a_sign_of_ogbench(evidence, lengths):
            return None
    return 'If the last row of an episode only holds its final observation, pass format="ogbench".'


def _has_a_sign_of_ogbench(evidence: Evidence, lengths: Index) -> bool:
    """The three keys prove nothing: demonstrations with no rewards have them, and a step on every
    row. OGBench's MuJoCo files also have `qpos`. Its Powderworld files have no other key, but every
    episode is a round number of steps and one more row, such as 1,001.
    """
    if evidence.has_keys("qpos") or evidence.has_keys("valids"):
        return True
    has_one_length = len(np.unique(lengths)) == 1
    return has_one_length and bool(lengths[0] % 100 == 1 or _FILE_NAME.match(evidence.path.name))


def _ends(evidence: Evidence, options: LoadOptions) -> Array:
    """In OGBench's compact form, `terminals` marks two rows, and `valids` is 0 on the last."""
    fields.require(evidence.arrays, [*NAMES, "terminals"], "an OGBench file")
    if ("valids",) in evidence.arrays:
        return ~flat.read_flags(evidence.arrays["valids",], options)
    return flat.read_flags(evidence.arrays["terminals",], options)


def read(evidence: Evidence, options: LoadOptions) -> Episodes:
    ends = _ends(evidence, options)
    arrays = fields.renamed(evidence.arrays, NAMES | {"rewards": "reward"})
    about = {path: arrays.pop(path) for path in list(arrays) if not arrays[path].shape}
    flags = [arrays.pop((key,)) for key in ("terminals", "valids") if (key,) in arrays]
    fields.common_rows([*(arrays[path] for path in options.wanted(arrays)), *flags])
    rows = offsets_from_ends(ends)
    if len(alone := rows[:-1][np.diff(rows) == 1]):
        raise ValueError(f"row {alone[0]} is an episode of one observation and no step")
    if not ends[-1:].all():
        flat.note_unflagged_tail(options, rows[-1] - rows[-2])
    cut = flat.cut_with_final_rows(arrays, rows[:-1], rows[1:], options)
    return fields.as_episodes(
        cut.columns,
        cut.offsets,
        cut.finals,
        metadata=fields.read_metadata(about, options),
        per_episode=fields.final_rows(cut.finals),
    )


FORMAT = Format(name="ogbench", resembles=resembles, doubt=doubt, read=read)
