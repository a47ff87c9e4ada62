"""The HDF5 files of d3rlpy before 1.0, which have D4RL's keys but another alignment.

An episode of T steps has T + 1 rows. Row t holds observation t and the action taken on it, but the
reward and the terminal flag that led to it. Files from 1.0 on have a `version`.
"""

from __future__ import annotations

import numpy as np

from episodic.formats.evidence import Evidence
from episodic.formats.layouts.d4rl.reader import ENDS, NAMES
from episodic.formats.options import LoadOptions
from episodic.formats.reading import fields, flat
from episodic.formats.record import Format
from episodic.sources.boundaries import offsets_from_ends
from episodic.sources.episodes import Episodes

_REQUIRED = ("observations", "actions", "rewards", "terminals")


def resembles(evidence: Evidence) -> bool:
    is_d3rlpy = evidence.has_keys("create_mask") or evidence.has_keys("discrete_action")
    return is_d3rlpy and evidence.has_keys("observations") and not evidence.has_keys("version")


def doubt(evidence: Evidence) -> str | None:
    has_foreign_keys = evidence.has_keys("timeouts") or evidence.has_keys("next_observations")
    if evidence.has_keys("create_mask") and not has_foreign_keys:
        return None
    return 'If each reward led to its own row, as in d3rlpy before 1.0, pass format="d3rlpy".'


def read(evidence: Evidence, options: LoadOptions) -> Episodes:
    fields.require(evidence.arrays, _REQUIRED, "a d3rlpy file")
    arrays = fields.renamed(evidence.arrays, {key: NAMES[key] for key in _REQUIRED})
    about = {path: arrays.pop(path) for path in list(arrays) if not arrays[path].shape}
    marks_ends = arrays.pop((ENDS,), arrays["terminated",])
    fields.common_rows([*(arrays[path] for path in options.wanted(arrays)), marks_ends])
    ends = flat.read_flags(marks_ends, options)
    rows = offsets_from_ends(ends)
    has_steps = np.diff(rows) > 1
    if not has_steps.all():
        options.note(
            "episodes_without_steps",
            f"{np.count_nonzero(~has_steps):,} episodes are one observation, and are left out",
            "Nothing is needed: d3rlpy finds no transition in them either.",
        )
    if not ends[-1:].all() and has_steps[-1]:
        flat.note_unflagged_tail(options, rows[-1] - rows[-2])
    cut = flat.cut_with_final_rows(
        arrays, rows[:-1][has_steps], rows[1:][has_steps], options, ("reward", "terminated")
    )
    return fields.as_episodes(
        cut.columns,
        cut.offsets,
        cut.finals,
        metadata=evidence.attributes | fields.read_metadata(about, options),
        per_episode=fields.final_rows(cut.finals),
    )


FORMAT = Format(name="d3rlpy", resembles=resembles, doubt=doubt, read=read)
