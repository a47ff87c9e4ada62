"""Blobs that stay in other people's files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from episodic.primitives.arrays import offsets_of
from episodic.primitives.checks import as_integers, with_shape
from episodic.storage.frames.blobs import ArrayBlobs
from episodic.storage.frames.errors import FrameError
from episodic.storage.frames.file_ranges import FileRanges
from episodic.storage.frames.known_file import KnownFile


class FileBlobs(ArrayBlobs):
    """Blob k is the `sizes[k - 1]` bytes at `offsets[k - 1]` of the file `paths[files[k - 1]]`."""

    def __init__(
        self, paths: Sequence[str | os.PathLike[str]], files: Any, offsets: Any, sizes: Any
    ) -> None:
        columns = [
            with_shape(name, as_integers(name, values), (len(files),))
            for name, values in (("files", files), ("offsets", offsets), ("sizes", sizes))
        ]
        table, positions = np.stack(columns, 1), offsets_of(columns[2])
        known = [KnownFile(path) for path in paths]
        data = FileRanges(known, table, (int(positions[-1]),), np.dtype(np.uint8))
        if (at := data.first_outside()) is not None:
            number, offset, size = table[at].tolist()
            cause = f"{known[number].path} is too short to hold {size:,} bytes at offset {offset:,}"
            raise FrameError(at + 1, cause)
        super().__init__(data, positions)
