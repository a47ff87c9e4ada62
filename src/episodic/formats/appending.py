"""Adding episodes to a folder, one file at a time."""

from __future__ import annotations

import contextlib
import errno
import os
import pathlib
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from episodic.formats import atomic, temporary
from episodic.formats.errors import FormatError, blaming
from episodic.formats.layouts import native
from episodic.formats.native import many_files, reader, writer
from episodic.formats.options import LoadOptions
from episodic.primitives import nest
from episodic.primitives.nest import Path
from episodic.sources.concatenating import Member, require_joinable
from episodic.sources.episodes import Episodes

if sys.platform != "win32":
    import fcntl

_LONGEST_WAIT = 5  # seconds, for another process's first append


class _Layout(NamedTuple):
    """For each path, an array with no rows."""

    columns: dict[Path, Any]
    per_episode: dict[Path, Any]

    @classmethod
    def of(cls, member: Member) -> _Layout:
        columns, per_episode = (
            {path: np.empty((0, *each.shape[1:]), each.dtype) for path, each in arrays.items()}
            for arrays in (member.columns, member.per_episode)
        )
        return cls(columns, per_episode)


@dataclass
class _Folder:
    """What this process remembers of a folder, so that it lists the folder only once."""

    latest: int = 0  # the largest number in a name
    example: str = ""  # one of its files
    layout: _Layout | None = None  # of that file
    status: tuple[int, int] = (0, 0)  # its size and time


_folders: dict[pathlib.Path, _Folder] = {}


def append(folder: str | os.PathLike[str], episodes: Episodes | Mapping[str, Any]) -> None:
    """Add `Episodes`, or one episode's dict, to a folder that `load` reads as one dataset.

    They are on the disk, as one new file, when it returns. If it fails or is killed, the folder
    holds all of them or none. Several processes may append at once.
    """
    data = Episodes.from_list([episodes]) if isinstance(episodes, Mapping) else episodes
    if not isinstance(data, Episodes):
        raise TypeError(
            f"append takes Episodes or one episode's dict, not a {type(data).__name__}; use "
            "Episodes.from_list for a list, or buffer.episodes() for a Buffer"
        )
    path, layout = _made(folder), _Layout.of(data.as_member())
    if not len(data):
        return
    known = _folders.setdefault(path, _Folder())
    is_first = not _fits_a_file(path, known, layout)
    with temporary.folder_beside(path / "append") as workspace:
        writer.write_new(workspace / temporary.NEW, data)
        with _turn(path) if is_first else contextlib.nullcontext():
            if is_first:  # another process may have been quicker, with other fields
                _fits_a_file(path, known, layout)
            known.latest = number = max(time.time_ns() // 1000, known.latest + 1)
            os.rename(workspace / temporary.NEW, path / f"{number:016}-{os.urandom(4).hex()}.h5")
        atomic.sync_folder(path)


def _made(folder: str | os.PathLike[str]) -> pathlib.Path:
    path = pathlib.Path(folder).expanduser().resolve()
    if path.is_file():
        raise NotADirectoryError(errno.ENOTDIR, "append needs a folder, not a file", str(path))
    if not path.is_dir():
        new = [each for each in (path, *path.parents) if not each.exists()]
        path.mkdir(parents=True, exist_ok=True)
        for each in new:
            atomic.sync_folder(each.parent)
    return path


def _fits_a_file(path: pathlib.Path, known: _Folder, layout: _Layout) -> bool:
    """False if the folder has no episodes yet. A layout that does not fit theirs is refused."""
    if _status_of(known.example) != known.status:
        _survey(path, known)
    if known.layout is None:
        return False
    for ours, theirs in zip(layout, known.layout):
        require_joinable(ours, "what is appended", theirs, str(path))
    for leaf, column in layout.columns.items():
        stored = known.layout.columns[leaf].dtype
        if column.ndim > 2 and column.dtype.kind != stored.kind:  # such as pixels from 0 to 1
            raise ValueError(
                f"{nest.name_of(leaf)} is {column.dtype} in what is appended, but {stored} in "
                f"{path}; convert it first"
            )
    return True


def _status_of(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns


def _survey(path: pathlib.Path, known: _Folder) -> None:
    """List the folder, and take its layout from its first file that is whole and has episodes."""
    temporary.remove_abandoned(path)
    files = many_files.files_in(path)
    if files and (last := many_files.APPENDED_NAME.fullmatch(os.path.basename(files[-1]))):
        known.latest = max(known.latest, int(last[1]))
    for file in files:
        with contextlib.suppress(FormatError, FileNotFoundError), blaming(file):
            member = reader.read_member(file, LoadOptions(), may_map=False, verify=False)
            if len(member.lengths):
                known.layout = _Layout.of(member)
                known.example, known.status = file, _status_of(file) or (0, 0)
                return
    known.example, known.layout = "", None
    if not files and any(name[0] != "." for name in os.listdir(path)):
        _require_no_other_format(path)


def _require_no_other_format(path: pathlib.Path) -> None:
    from episodic.formats.evidence import Evidence  # here, since an append needs no h5py

    with Evidence(path) as evidence:
        if name := native.other_format_of(evidence):
            raise ValueError(f"{path} holds a {name} dataset; append to another folder")


@contextlib.contextmanager
def _turn(folder: pathlib.Path) -> Iterator[None]:
    """One process at a time, where folders can be locked. The wait is bounded, since a signal
    handler may have interrupted the append that has the turn."""
    if sys.platform == "win32":
        yield
        return
    descriptor, deadline = os.open(folder, os.O_RDONLY), time.monotonic() + _LONGEST_WAIT
    try:
        while time.monotonic() < deadline:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.001)
            except OSError:
                break
        yield
    finally:
        os.close(descriptor)
