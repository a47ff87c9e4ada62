"""The record of our own format, which the package `native` reads and writes."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from episodic.formats.native import many_files, reader, writer
from episodic.formats.options import LoadOptions
from episodic.formats.record import Format

if TYPE_CHECKING:
    from episodic.formats.evidence import Evidence


def resembles(evidence: Evidence) -> bool:
    if evidence.is_folder:
        saved = (evidence.path / name for name in evidence.names if name.endswith((".h5", ".hdf5")))
        return _was_appended_to(evidence) or any(map(many_files.is_ours, saved))
    return evidence.is_native or evidence.has_keys(".manifest")


def _was_appended_to(evidence: Evidence) -> bool:
    return any(map(many_files.APPENDED_NAME.fullmatch, evidence.names))


def doubt(evidence: Evidence) -> str | None:
    """A file of ours that was saved inside a folder of another format does not make it ours."""
    if evidence.is_folder and not _was_appended_to(evidence) and other_format_of(evidence):
        return 'To join the files of our format in it, pass format="episodic".'
    return None


def other_format_of(evidence: Evidence) -> str | None:
    from episodic.formats.table import FORMATS

    others = (each for each in FORMATS if each is not FORMAT and each.resembles(evidence))
    return next((each.name for each in others if each.doubt(evidence) is None), None)


def _read_folder(
    evidence: Evidence,
    options: LoadOptions,
    mmap: bool | str = False,
    verify: bool = False,
    folder: object = None,
) -> Any:
    if folder is not None:
        raise ValueError("folder= is for a file that holds a Buffer; for Episodes, pass mmap=True")
    paths = many_files.files_in(evidence.path)
    if not paths:
        raise ValueError("none of its files holds a dataset of its own; load one by its path")
    names = [os.path.basename(path) for path in paths]
    return many_files.read(paths, names, options, bool(mmap), verify)


def read(evidence: Evidence, options: LoadOptions, **given: Any) -> Any:
    if evidence.is_folder:
        return _read_folder(evidence, options, **given)
    if evidence.is_hdf5:
        raise ValueError(
            "it is in episodic's format, but its header is damaged, or another program rewrote it"
        )
    return reader.read(evidence.path, options, **given)


FORMAT = Format(
    name="episodic",
    resembles=resembles,
    doubt=doubt,
    read=read,
    read_options=("mmap", "verify", "folder"),
    write=writer.write,
    write_options=("link",),
    writes_only_episodes=False,
)
