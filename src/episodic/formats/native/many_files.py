"""Many files of our format as one dataset, with none of them left open or mapped."""

from __future__ import annotations

import os
import pathlib
import re
from collections.abc import Sequence

from episodic.formats.errors import blaming
from episodic.formats.native import layout, reader
from episodic.formats.native.links import MOST_MAPPED
from episodic.formats.number_order import in_number_order
from episodic.formats.options import LoadOptions
from episodic.primitives.state import restored
from episodic.sources.concatenating import joined_state
from episodic.sources.episodes import Episodes

# The microseconds since 1970 keep the order of appends, and the rest keeps the names apart.
APPENDED_NAME = re.compile(r"([0-9]{16})-[0-9a-f]{8}\.h5")


def is_ours(path: str | os.PathLike[str]) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb", buffering=0) as file:
        return file.read(len(layout.MAGIC)) == layout.MAGIC


def files_in(folder: pathlib.Path) -> list[str]:
    """In order, the appended files, and any other .h5 or .hdf5 file of ours that holds one dataset
    and does not link to others. Everything else in the folder is no part of its data."""
    names = os.listdir(folder)
    chosen = list(filter(APPENDED_NAME.fullmatch, names))
    for name in set(names).difference(chosen):
        if name[0] != "." and name.endswith((".h5", ".hdf5")) and is_ours(folder / name):
            with blaming(name):
                chosen += [name] * reader.holds_own_dataset(folder / name)
    return [os.path.join(folder, name) for name in sorted(chosen, key=_order)]


def _order(name: str) -> tuple[bool, str]:
    """What was saved there, by the numbers in its name, comes before what was appended."""
    if APPENDED_NAME.fullmatch(name):
        return True, name
    return False, in_number_order(name)


def read(
    paths: Sequence[str], names: Sequence[str], options: LoadOptions, mmap: bool, verify: bool
) -> Episodes:
    """The files' datasets, one after another. An error calls each file by its name."""
    members, may_map = [], mmap and len(paths) <= MOST_MAPPED
    for path, name in zip(paths, names):
        with blaming(name):
            members.append(reader.read_member(path, options, may_map, verify))
    data: Episodes = restored(Episodes, joined_state(members, names))
    del members
    if options.episodes is not None:
        data = data[options.chosen_indices(len(data))]
    return data if mmap else reader.copied_to_memory(data, options)
