"""Choosing the one format that all the evidence fits, or saying what would settle it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from episodic.formats.containers.folders import refuse_lfs_pointer
from episodic.formats.evidence import Evidence
from episodic.formats.record import Format
from episodic.formats.table import FORMATS, READABLE

_MOST_KEYS_SHOWN = 24


def format_of(evidence: Evidence, name: str | None = None) -> Format:
    """The record that reads this path, among those called `name` if that is given."""
    named = [record for record in FORMATS if name in (None, record.name)]
    resembling = [record for record in named if record.resembles(evidence)]
    if name is not None and len(resembling) == 1:
        return resembling[0]
    doubts = [record.doubt(evidence) for record in resembling]
    fitting = [record for record, doubt in zip(resembling, doubts) if doubt is None]
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        calls = " or ".join(f'format="{record.name}"' for record in fitting)
        raise ValueError(f"it fits more than one format; {_contents(evidence)}. Pass {calls}")
    _require_container(evidence)
    if name is not None and not resembling:
        others = [r.name for r in FORMATS if r.resembles(evidence) and r.doubt(evidence) is None]
        hint = f", but looks like {' or '.join(others)}" if others else ""
        raise ValueError(f"it is not in the {name} format{hint}; {_contents(evidence)}")
    advice = " ".join(filter(None, doubts)) or f"The formats are {', '.join(READABLE)}."
    raise ValueError(f"its layout is unknown; {_contents(evidence)}. {advice}")


def _require_container(evidence: Evidence) -> None:
    """Refuse a path in which nothing could be looked at, by what it is."""
    if evidence.is_folder or evidence.is_zip or evidence.is_hdf5 or evidence.is_native:
        return
    if not evidence.path.is_file():
        raise ValueError("it is not a regular file")
    if not evidence.start:
        raise ValueError("the file is empty")
    refuse_lfs_pointer(evidence.start)
    raise ValueError(
        f"it is neither HDF5 nor npz, or is incomplete: it begins with {evidence.start!r}. If "
        "it is one file of a dataset, pass the dataset's folder"
    )


def _contents(evidence: Evidence) -> str:
    if not evidence.is_folder:
        return f"its keys are: {_listed(evidence.keys)}"
    contents = f"it holds: {_listed(evidence.names, 6)}"
    if files := evidence.npz_files:
        contents += f"; the keys of {files[0].name} are: {_listed(evidence.at(files[0]).keys)}"
    return contents


def _listed(names: Iterable[object], most: int = _MOST_KEYS_SHOWN) -> str:
    first = [str(name) for name in itertools.islice(names, most + 1)]
    return ", ".join(first[:most] + ["..."] * (len(first) > most)) or "none"
