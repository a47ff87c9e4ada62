"""Arrays that Minari stored as one JPEG file in each row. They become frames, still encoded."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from episodic.formats.errors import blaming
from episodic.formats.layouts.minari.spaces import Space
from episodic.formats.options import LoadOptions
from episodic.formats.reading.grouped import Joined
from episodic.formats.reading.spool import Spool
from episodic.formats.stored import Rows, Stored
from episodic.primitives import nest
from episodic.primitives.arrays import INT, Array, Index, offsets_of
from episodic.primitives.nest import Path
from episodic.storage.frames.blob_store import BlobStore
from episodic.storage.frames.blobs import ArrayBlobs
from episodic.storage.frames.column import FrameColumn
from episodic.storage.frames.images import Jpeg

_SIGNATURE = b"\xff\xd8\xff\xe0\x00\x10JFIF"
Files = tuple[Array, Index]  # their bytes, one after another, and the size of each


class Jpegs:
    """Stands integer keys in for each episode's files, which it gathers as the keys are read.

    Use it in a `with` block, and give the joined episodes to `with_frames` inside it.
    """

    def __init__(self, options: LoadOptions) -> None:
        self._options = options
        self._cameras: dict[Path, _Camera] = {}

    def __enter__(self) -> Jpegs:
        return self

    def __exit__(self, *error: object) -> None:
        for camera in self._cameras.values():
            camera.data.close()

    def from_hdf5(self, path: Path, array: Stored, space: Space | None) -> Stored:
        """Keys, if the space is an image's and the stored rows have another shape.

        Minari 0.5.3 also made JPEG files of other uint8 arrays, such as a console's memory. That
        changed their values, so they are refused.
        """
        if not (array.dtype.hasobject or array.dtype == np.uint8):
            return array
        shape = _uint8_shape(space)
        if array.shape[1:] == shape:
            return array
        if shape is not None and len(shape) > 1:
            if not _has_rows_of_bytes(array):
                raise ValueError(f"{array.name} has shape {array.shape}, but its space {shape}")
            return _Keys(array.name, array.shape[0], self._camera(path, shape), self._reader(array))
        if _starts_as_jpeg(array, self._options):
            raise _undeclared(array.name)
        return array

    def from_arrow(self, path: Path, space: Space | None, data: Array, offsets: Index) -> Stored:
        name, shape = nest.name_of(path), _uint8_shape(space)
        if shape is None or len(shape) < 2:
            raise _undeclared(name)
        files = data, np.diff(offsets)
        return _Keys(name, len(offsets) - 1, self._camera(path, shape), lambda: files)

    def _camera(self, path: Path, shape: tuple[int, ...]) -> _Camera:
        if path not in self._cameras:
            self._cameras[path] = _Camera(nest.name_of(path), shape, self._options)
        return self._cameras[path]

    def _reader(self, array: Stored) -> Callable[[], Files]:
        def read() -> Files:
            rows = LoadOptions(max_bytes=self._options.max_bytes).read_one(array)
            return np.concatenate(list(rows)), np.fromiter(map(len, rows), INT, len(rows))

        return read

    def with_frames(self, joined: Joined) -> Joined:
        """With columns of frames in place of their keys."""
        columns: dict[Path, Any] = dict(joined.columns)
        spares: dict[Path, Any] = dict(joined.spares)
        for path, camera in self._cameras.items():
            store = camera.store()
            for table in (columns, spares):
                if path in table:
                    table[path] = FrameColumn(table[path], store)
        return Joined(columns, joined.offsets, spares)


class _Camera:
    """The files of one field, from all episodes."""

    def __init__(self, name: str, shape: tuple[int, ...], options: LoadOptions) -> None:
        self._name, self._shape, self._options = name, shape, options
        self.data = Spool(np.dtype(np.uint8), options.scratch)
        self._sizes: list[Index] = []
        self._count = 0

    def add(self, data: Array, sizes: Index) -> Index:
        """Returns the keys of these files."""
        self._options.reserve([Stored(self._name, data.shape, data.dtype)])
        self.data.append(data)
        self._options.done(data.nbytes)
        self._sizes.append(sizes)
        self._count += len(sizes)
        return np.arange(self._count - len(sizes), self._count) + 1

    def store(self) -> BlobStore:
        """The first frame is decoded, to know that the files fit their space."""
        blobs = ArrayBlobs(self.data.values(), offsets_of(np.concatenate(self._sizes)))
        with blaming(self._name):
            store = BlobStore(blobs, Jpeg(), self._shape, np.uint8)
            store.read(np.array([1]))
        return store


class _Keys(Stored):
    def __init__(self, name: str, count: int, camera: _Camera, read: Callable[[], Files]) -> None:
        super().__init__(name, (count,), INT)
        self._camera, self._read = camera, read

    def read_into(self, out: Array) -> None:
        out[...] = self._camera.add(*self._read())


def _uint8_shape(space: Space | None) -> tuple[int, ...] | None:
    return tuple(space.get("shape", ())) if space and space.get("dtype") == "uint8" else None


def _has_rows_of_bytes(array: Stored) -> bool:
    if array.dtype.hasobject:
        return len(array.shape) == 1 and getattr(array, "vlen", None) == np.uint8
    return len(array.shape) == 2


def _starts_as_jpeg(array: Stored, options: LoadOptions) -> bool:
    if not _has_rows_of_bytes(array) or array.shape[0] == 0:
        return False
    first = LoadOptions(max_bytes=options.max_bytes).read_one(Rows(array, [(0, 1)]))[0]
    return bytes(first).startswith(_SIGNATURE)


def _undeclared(name: str) -> ValueError:
    return ValueError(
        f"{name} is not declared as an image, but Minari stored it as JPEG, which loses its "
        "values; leave it out with fields=, or collect it again with Minari 0.5.4 or later"
    )
