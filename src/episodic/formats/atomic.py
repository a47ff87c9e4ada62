"""Writing so that a path holds the old file or the new one, whole, whatever happens."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import pathlib
import shutil
from collections.abc import Iterator
from typing import Any

from episodic.formats import temporary

_ANYONE_WRITES = 0o222
_CANNOT_SYNC = (
    errno.EINVAL,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.ENOSYS,
    errno.EBADF,
    errno.EACCES,
    errno.EPERM,
)


class Draft(io.RawIOBase):
    """A new file that keeps a failed write to itself until `check`.

    HDF5 can crash when a write fails while it is closing a file, so it is never told.
    """

    def __init__(self, path: pathlib.Path) -> None:
        self.file = open(path, "x+b")  # noqa: SIM115  (closed by `drafting`)
        self._failure: OSError | None = None

    def _noting_failure(self, method: Any, *arguments: Any) -> Any:
        if self._failure is None:
            try:
                return method(*arguments)
            except OSError as error:
                self._failure = error
        return 0

    def write(self, data: Any) -> int:
        self._noting_failure(self.file.write, data)
        return memoryview(data).nbytes

    def readinto(self, target: Any) -> int:
        return int(self._noting_failure(self.file.readinto, target))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return int(self._noting_failure(self.file.seek, offset, whence))

    def tell(self) -> int:
        return self.file.tell()

    def truncate(self, size: int | None = None) -> int:
        return int(self._noting_failure(self.file.truncate, size))

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure


@contextlib.contextmanager
def drafting(path: pathlib.Path) -> Iterator[Draft]:
    """A new file, which is on the disk once the block ends."""
    draft = Draft(path)
    with draft.file as file:
        try:
            yield draft
        finally:
            draft.check()  # a failed write is the true cause of any error that followed it
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """A path beside `path` to build a file or a folder at. It becomes `path` if all goes well."""
    path = path.resolve()  # through a symbolic link, as open() would write
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent} to save in")
    _require_writable(path)
    temporary.remove_abandoned(path.parent)
    with temporary.folder_beside(path) as folder:
        built = folder / temporary.NEW
        yield built
        if path.exists():
            shutil.copymode(path, built)
        os.replace(built, path)
        sync_folder(path.parent)


def _require_writable(path: pathlib.Path) -> None:
    """A rename would replace a read-only file without a word. So would the superuser's write."""
    if path.exists() and not (path.stat().st_mode & _ANYONE_WRITES and os.access(path, os.W_OK)):
        message = "the file is read-only; make it writable, or save to another path"
        raise PermissionError(errno.EACCES, message, str(path))


def sync_folder(folder: pathlib.Path) -> None:
    """Put the folder's list of names on the disk, where the file system has a way to."""
    if os.name != "posix":  # elsewhere a folder cannot be opened
        return
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
