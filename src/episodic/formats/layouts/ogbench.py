"""OGBench's npz files. `terminals` marks the row that holds an episode's final observation."""

from __future__ import annotations

import numpy as np

from episodic.formats.evidence import Evidence
from episodic.formats.options import LoadOptions
from episodic.formats.reading import fields
from episodic.formats.reading.fields import compacted
from episodic.formats.record import Format
from episodic.primitives import nest
from episodic.sources import assemble
from episodic.sources.boundaries import offsets_from_ends
from episodic.sources.episodes import Episodes

NAMES = {"observations": "obs", "actions": "action"}


def resembles(evidence: Evidence) -> bool:
    return evidence.is_npz and evidence.has_keys(*NAMES, "terminals")


def doubt(evidence: Evidence) -> str | None:
    return "OGBench's files have no rewards." if evidence.has_keys("rewards") else None


def read(evidence: Evidence, options: LoadOptions) -> Episodes:
    arrays = evidence.arrays
    fields.require(arrays, [*NAMES, "terminals"], "an OGBench file")
    count = fields.common_rows(arrays.values())
    arrays = fields.renamed(arrays, NAMES)
    terminals = arrays.pop(("terminals",))
    chosen = {path: fields.as_field(arrays[path], options) for path in options.wanted(arrays)}
    columns = options.read(chosen | {("terminals",): terminals})
    ends = assemble.flag_column("terminals", columns.pop(("terminals",)))

    rows = offsets_from_ends(ends)
    last = rows[1:] - 1
    if count and not ends[-1]:
        fields.note_unflagged_tail(options, count - rows[-2])
    if (last == rows[:-1]).any():
        raise ValueError(
            f"row {last[last == rows[:-1]][0]} is an episode of one observation and no step"
        )
    is_step = np.ones(count, bool)
    is_step[last] = False
    finals = {path: column.take(last, 0) for path, column in columns.items() if path[0] != "action"}
    columns = {path: compacted(column, is_step) for path, column in columns.items()}
    columns["terminated",] = np.zeros(count - len(last), bool)
    others = {("final", *path): final for path, final in finals.items() if path[0] != "obs"}
    data = fields.as_episodes(
        columns,
        rows - np.arange(len(rows)),
        nest.under(finals, "obs"),
        per_episode=nest.unflatten(others),
    )
    return data if options.episodes is None else data[options.chosen_indices(len(data))]


FORMAT = Format(name="ogbench", resembles=resembles, doubt=doubt, read=read)
