"""Writing so that a path holds the old file or the new one, whole, whatever happens."""

from __future__ import annotations

import contextlib
import io
import os
import pathlib
import shutil
from collections.abc import Iterator
from typing import Any


class Draft(io.RawIOBase):
    """A new file that keeps a failed write to itself until `check`.

    HDF5 can crash when a write fails while it is closing a file, so it is never told.
    """

    def __init__(self, path: pathlib.Path) -> None:
        self.file = open(path, "x+b")  # noqa: SIM115  (closed by `drafting`)
        self._failure: OSError | None = None

    def _patiently(self, method: Any, *arguments: Any) -> Any:
        if self._failure is None:
            try:
                return method(*arguments)
            except OSError as error:
                self._failure = error
        return 0

    def write(self, data: Any) -> int:
        self._patiently(self.file.write, data)
        return memoryview(data).nbytes

    def readinto(self, target: Any) -> int:
        return int(self._patiently(self.file.readinto, target))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return int(self._patiently(self.file.seek, offset, whence))

    def tell(self) -> int:
        return self.file.tell()

    def truncate(self, size: int | None = None) -> int:
        return int(self._patiently(self.file.truncate, size))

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
    temporary = path.with_name(f".{path.name[:48]}.{os.urandom(6).hex()}.tmp")
    try:
        temporary.mkdir(0o700)  # nobody may read a private file's successor before its mode is set
        built = temporary / "new"
        yield built
        if path.exists():
            shutil.copymode(path, built)
        os.replace(built, path)
        sync_folder(path.parent)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def sync_folder(folder: pathlib.Path) -> None:
    if os.name == "posix":  # elsewhere a folder cannot be opened
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
