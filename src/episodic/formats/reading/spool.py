"""A flat array whose length is known only once all of it has been read."""

from __future__ import annotations

import tempfile
from typing import Any

import numpy as np

from episodic.primitives.arrays import Array

_LARGEST_GUESS = 1 << 28  # bytes
_HEADROOM = 1.1


class Spool:
    """It grows in memory, or in a file of the `scratch` folder.

    Room for `expected_appends` like the first is made at once, as large pages fill far sooner.

    >>> spool = Spool(np.dtype(np.int8), None)
    >>> spool.append(np.arange(2)); spool.append(np.arange(3))
    >>> spool.values().tolist()
    [0, 1, 0, 1, 2]
    """

    def __init__(self, dtype: np.dtype[Any], scratch: str | None) -> None:
        self.expected_appends = 1.0
        self._array, self._length = np.empty(0, dtype), 0
        self._file = None if scratch is None else tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115

    def append(self, values: Array) -> None:
        """Add values [K], which are cast to the dtype."""
        start, self._length = self._length, self._length + len(values)
        with np.errstate(all="ignore"):
            if self._file is not None:
                self._file.write(values.astype(self._array.dtype).view(np.uint8).data)
                return
            if start == 0:
                most = _LARGEST_GUESS // self._array.itemsize
                guess = min(int(len(values) * self.expected_appends * _HEADROOM), most)
                self._array = np.empty(max(guess, len(values)), self._array.dtype)
            if self._length > len(self._array):
                self._array.resize(int(self._length * _HEADROOM), refcheck=False)
            self._array[start : self._length] = values

    def values(self) -> Array:
        """All the values, without a copy. Nothing may be appended afterwards."""
        if self._file is not None and self._length:
            self._file.flush()
            return np.asarray(np.memmap(self._file, self._array.dtype, "r+"))
        if len(self._array) != self._length:
            self._array.resize(self._length, refcheck=False)
        return self._array

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
