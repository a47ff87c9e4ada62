"""The hidden folders in which saves build their files, and removing those of killed saves.

A save holds a lock on a file in its folder, and the system frees that lock when the process dies.
Not every file system shows one machine another's locks, so a folder's name says where it was made.
"""

from __future__ import annotations

import contextlib
import os
import pathlib
import re
import shutil
import sys
import time
import zlib
from collections.abc import Iterator
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

NEW = "new"  # the name, in the folder, of what is being built

_LOCK = "lock"
_NAME = re.compile(r"\..+\.(?P<machine>[0-9a-f]{8}-)?[0-9a-f]{12}\.tmp", re.DOTALL)
_ABANDONED_AFTER = 3600  # seconds with no write, for a folder whose lock tells us nothing
_NAMES_PER_SAVE = 1000  # a folder with more is searched less often, so that saves stay as quick

_saves_to_skip: dict[pathlib.Path, int] = {}


@contextlib.contextmanager
def folder_beside(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """A new folder that no other save will remove, and that is gone after the block."""
    while True:
        folder = path.with_name(f".{path.name[:48]}.{_this_machine()}{os.urandom(6).hex()}.tmp")
        try:
            folder.mkdir(0o700)  # nobody may read a private file's successor before its mode is set
            lock = _open_lock(folder)
            if lock is not None:
                with lock:
                    if _try_to_lock(lock) is not False:  # else another save is removing the folder
                        yield folder
                        return
        finally:
            with contextlib.suppress(OSError):
                _empty(folder)
                folder.rmdir()


def remove_abandoned(parent: pathlib.Path) -> None:
    """Remove the folders in `parent` whose saves were killed. One that resists is left."""
    if to_skip := _saves_to_skip.pop(parent, 0):
        _saves_to_skip[parent] = to_skip - 1
        return
    try:
        names = os.listdir(parent)
    except PermissionError:  # we may write there, but not look
        return
    if len(names) > _NAMES_PER_SAVE:
        _saves_to_skip[parent] = len(names) // _NAMES_PER_SAVE
    for match in filter(None, map(_NAME.fullmatch, names)):
        with contextlib.suppress(OSError):
            _remove_if_abandoned(parent / match[0], match["machine"] == _this_machine())


def _remove_if_abandoned(folder: pathlib.Path, made_here: bool) -> None:
    if folder.is_symlink() or not set(os.listdir(folder)) <= {NEW, _LOCK}:
        return  # it only has the name of one of ours
    last_write = max(path.lstat().st_mtime for path in [folder, *folder.rglob("*")])
    is_idle = time.time() - last_write > _ABANDONED_AFTER
    if not (made_here or is_idle) or (lock := _open_lock(folder)) is None:
        return
    with lock:
        got_lock = _try_to_lock(lock)
        if not (is_idle if got_lock is None else got_lock):
            return
        _empty(folder)
    folder.rmdir()  # only now, since NFS keeps a file for as long as it is open


def _empty(folder: pathlib.Path) -> None:
    """`rmtree` can lose a Ctrl-C, so it is used only where a folder was being built."""
    if (folder / NEW).is_dir():
        shutil.rmtree(folder / NEW)
    for name in (NEW, _LOCK):
        (folder / name).unlink(missing_ok=True)


def _open_lock(folder: pathlib.Path) -> BinaryIO | None:
    """None if the folder has just been removed."""
    try:
        return open(folder / _LOCK, "ab", buffering=0)
    except FileNotFoundError:
        return None


def _try_to_lock(lock: BinaryIO) -> bool | None:
    """False if another save has the lock or has removed it, and None where there are no locks."""
    if sys.platform == "win32":
        return None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name))
    except (BlockingIOError, FileNotFoundError):
        return False
    except OSError:
        return None


def _this_machine() -> str:
    name = "" if sys.platform == "win32" else os.uname().nodename
    return f"{zlib.crc32(os.fsencode(name)):08x}-"
