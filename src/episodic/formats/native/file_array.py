"""One array of a file that is being loaded: read whole, read in parts, or mapped."""

from __future__ import annotations

import functools
import io
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from episodic.formats.errors import blaming
from episodic.formats.native import format_1, layout
from episodic.formats.native.checksums import bytes_of, checksum_of, checksum_while, joined
from episodic.primitives.arrays import INT, Array
from episodic.primitives.mapped import MappedBytes, Unverified
from episodic.primitives.pieces import Unread
from episodic.storage.frames.file_ranges import FileRanges
from episodic.storage.frames.known_file import KnownFile

_READ_SIZE = 1 << 22  # bytes, of what is read only to be verified


class FileArray(Unread):
    """It keeps the checksums of what was read, so `verify` has to read only the rest."""

    checksum_of = staticmethod(checksum_of)

    def __init__(
        self,
        file: io.BufferedReader,
        description: dict[str, Any],
        table_row: list[int],
        report: Callable[[int], None],
    ) -> None:
        self._file, self._report, self._description = file, report, description
        self._offset, self.nbytes, self._checksum = table_row
        self.name, self.dtype = description["name"], np.dtype(description["dtype"])
        self.shape = tuple(description["shape"])
        if (
            self.dtype.kind not in layout.ARRAY_KINDS
            or min(self.shape, default=0) < 0
            or math.prod(self.shape) * self.dtype.itemsize != self.nbytes
        ):
            raise ValueError(f"the description of {self.name} does not fit its {self.nbytes} bytes")
        self.row_bytes: int = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._runs: list[tuple[int, int, int]] = []  # the start, stop and checksum of bytes read
        self._is_verified = False

    def load(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        self.read_at(0, array)
        self._is_verified = self._runs == [(0, self.nbytes, self._checksum)]
        if not self._is_verified:
            self.verify()
        return array

    def read_rows(self, first: int, out: Array) -> None:
        fits = out.dtype == self.dtype and out.shape[1:] == self.shape[1:]
        if not (fits and out.flags.c_contiguous and 0 <= first <= self.shape[0] - len(out)):
            raise ValueError(
                f"{self.name} is {self.dtype}{list(self.shape)}, which does not hold "
                f"{out.dtype}{list(out.shape)} from row {first}"
            )
        self.read_at(int(first) * self.row_bytes, out)

    def map(self, whole_file: MappedBytes) -> Array:
        """A view of the file. If `verify` has not been called, `verify_mapped` will do its work."""
        whole_file.unverified += self.unverified(str(whole_file.filename))
        return np.ndarray(self.shape, self.dtype, whole_file, self._offset)

    def in_place(self, file: KnownFile) -> FileRanges:
        """`map` for a file that is to be neither open nor mapped."""
        file.unverified += self.unverified(file.path)
        table = np.array([[0, self._offset, self.nbytes]], INT)
        return FileRanges([file], table, self.shape, self.dtype)

    def unverified(self, path: str) -> list[Unverified]:
        """What it takes to verify the array later, unless that has been done."""
        if self._is_verified or not self.nbytes:
            return []
        name = f"{path}: {self.name}"
        verify = functools.partial(_verify_bytes, name, self.checksum_of, self._checksum)
        return [Unverified(self._offset, self._offset + self.nbytes, verify)]

    def verify(self) -> None:
        """Refuse the array if any of it is damaged, whichever parts were read."""
        if self._whole_checksum() != self._checksum:
            raise ValueError(f"{self.name}: {layout.DAMAGED}")
        self._is_verified = True

    def read_at(self, start: int, out: Array) -> None:
        """Fill the contiguous `out` with the array's bytes from `start` on."""
        run_start, checksum = start, 0
        if self._runs and self._runs[-1][1] == start:
            run_start, _, checksum = self._runs.pop()
        self._file.seek(self._offset + start)
        checksum = checksum_while(self._fill, bytes_of(out), checksum)
        self._runs.append((run_start, start + out.nbytes, checksum))

    def _fill(self, chunk: Array) -> None:
        if self._file.readinto(chunk.data) != len(chunk):
            raise ValueError(f"{self.name}: the file was cut short while it was being read")
        self._report(len(chunk))

    def _whole_checksum(self) -> int:
        checksum = covered = 0
        for start, stop, of_run in [*sorted(self._runs), (self.nbytes, self.nbytes, 0)]:
            if start >= covered:
                for chunk in self._empty_chunks(covered, start):
                    checksum = checksum_while(self._fill, chunk, checksum)
                checksum, covered = joined(checksum, of_run, stop - start), stop
        return checksum

    def _empty_chunks(self, start: int, stop: int) -> Iterator[Array]:
        """Seek to `start`, and give scratch space for the bytes up to `stop`, a chunk at a time."""
        scratch = np.empty(min(stop - start, _READ_SIZE), np.uint8)
        self._file.seek(self._offset + start)
        return (scratch[: stop - at] for at in range(start, stop, _READ_SIZE))


class Format1Array(FileArray):
    """Its checksum cannot be put together from parts, so it gets a pass of its own."""

    checksum_of = staticmethod(format_1.checksum_of)

    def read_at(self, start: int, out: Array) -> None:
        self._file.seek(self._offset + start)
        self._fill(bytes_of(out))

    def _whole_checksum(self) -> int:
        checksum = 0
        for start, stop in format_1.checksum_runs(self._description, self.nbytes):
            for chunk in self._empty_chunks(start, stop):
                self._file.readinto(chunk.data)
                checksum = format_1.checksum_of(chunk, checksum)
        return checksum


def _verify_bytes(name: str, checksum_of: Callable[[Array], int], wanted: int, data: Array) -> None:
    with blaming(name):
        if checksum_of(np.asarray(data)) != wanted:
            raise ValueError(layout.DAMAGED)
