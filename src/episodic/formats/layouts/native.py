"""The record of our own format, which the package `native` reads and writes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from episodic.formats.native import reader, writer
from episodic.formats.options import LoadOptions
from episodic.formats.record import Format

if TYPE_CHECKING:
    from episodic.formats.evidence import Evidence


def resembles(evidence: Evidence) -> bool:
    return evidence.is_native or evidence.has_keys(".manifest")


def read(evidence: Evidence, options: LoadOptions, **given: Any) -> Any:
    if evidence.is_hdf5:
        raise ValueError(
            "it is in episodic's format, but its header is damaged, or another program rewrote it"
        )
    return reader.read(evidence.path, options, **given)


FORMAT = Format(
    name="episodic",
    resembles=resembles,
    read=read,
    read_options=("mmap", "verify", "folder"),
    write=writer.write,
    write_options=("link",),
    writes_only_episodes=False,
)
