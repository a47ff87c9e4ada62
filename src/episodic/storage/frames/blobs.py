"""Where encoded frames lie. A blob is the bytes of one frame."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, offsets_of
from episodic.primitives.checks import as_integers, with_shape
from episodic.primitives.mapped import by_reference, verify_mapped
from episodic.primitives.ragged import checked_offsets
from episodic.storage.frames.file_ranges import FileRanges, PiecesOf, joined_ranges, ranges_of
from episodic.storage.frames.joining import JoinedKeys, equal_runs, translating_errors
from episodic.storage.frames.store import renumbered

Blob: TypeAlias = "bytes | memoryview"


class Blobs:
    """Blobs that never change, with the keys 1 to `count`. Each method takes keys [K], never 0.

    A blob may have a base: another frame, itself without one, that its codec needs to decode it.
    """

    count: int
    is_in_files = False  # whether `ranges` can say where they are

    def read(self, keys: Index) -> list[Blob]:
        """It is quickest for sorted keys. One that cannot be read raises a FrameError."""
        raise NotImplementedError

    def sizes(self, keys: Index) -> Index:
        raise NotImplementedError

    def bases(self, keys: Index) -> Index:
        """The key of each blob's base, or 0."""
        return np.zeros(len(keys), INT)

    def verify(self, keys: Index) -> None:
        """Compare any checksums that cover these blobs."""

    def ranges(self, keys: Index) -> FileRanges:
        """Where these blobs lie, one after another. Only for blobs that are in files."""
        raise NotImplementedError

    def as_pieces(self) -> PiecesOf:
        """The bytes of all the blobs, for a state."""
        keys = np.arange(1, self.count + 1)

        def produce() -> Iterator[Array]:
            for blobs in self.read_in_pieces(keys):
                yield np.frombuffer(b"".join(blobs), np.uint8)

        return PiecesOf(self, (int(self.sizes(keys).sum()),), np.dtype(np.uint8), produce)

    def read_in_pieces(self, keys: Index) -> Iterator[list[Blob]]:
        """`read` for blobs that are to be copied: verified, and a few megabytes at a time."""
        self.verify(keys)
        piece_numbers = (self.sizes(keys) + 256).cumsum() >> 22  # each also takes a Python object
        return (self.read(keys[run]) for _, run in equal_runs(piece_numbers))


class ArrayBlobs(Blobs):
    """Blob k is `data[offsets[k - 1]:offsets[k]]`, of uint8 `data`, which may lie in files.

    >>> blobs = ArrayBlobs(np.frombuffer(b"onethree", np.uint8), [0, 3, 8])
    >>> bytes(blobs.read(np.array([2]))[0])
    b'three'
    """

    def __init__(self, data: Array | FileRanges, offsets: Any, bases: Any = None) -> None:
        if data.dtype != np.uint8 or data.ndim != 1:
            raise ValueError(f"frames' bytes must be uint8 [N], not {data.dtype}{list(data.shape)}")
        self._data = data if isinstance(data, FileRanges) else np.ascontiguousarray(data)
        self._offsets = checked_offsets(offsets, len(data))
        self.is_in_files = ranges_of(self._data) is not None
        self.count = len(self._offsets) - 1
        self._bases = None if bases is None else _checked_bases(bases, self.count)

    def read(self, keys: Index) -> list[Blob]:
        starts, stops = self._offsets[keys - 1], self._offsets[keys]
        if isinstance(self._data, FileRanges):
            return [*self._data.read(starts, stops - starts, keys)]
        data = self._data.data
        return [data[start:stop] for start, stop in zip(starts.tolist(), stops.tolist())]

    def sizes(self, keys: Index) -> Index:
        sizes: Index = self._offsets[keys] - self._offsets[keys - 1]
        return sizes

    def bases(self, keys: Index) -> Index:
        return super().bases(keys) if self._bases is None else self._bases[keys - 1]

    def verify(self, keys: Index) -> None:
        if isinstance(self._data, FileRanges):
            self._data.verify(self._offsets[keys - 1])
        else:
            verify_mapped(self._data)

    def ranges(self, keys: Index) -> FileRanges:
        whole = ranges_of(self._data)
        assert whole is not None
        return whole.chosen(self._offsets[keys - 1], self.sizes(keys))

    def __reduce__(self) -> tuple[Any, ...]:
        data = self._data if isinstance(self._data, FileRanges) else by_reference(self._data)
        return ArrayBlobs, (data, self._offsets, self._bases)

    @staticmethod
    def joined(parts: Sequence[Blobs]) -> Blobs:
        """One after another. If all are read from files, they get one table, so that a batch
        from thousands of parts costs no more than one from a few."""
        alike = [part for part in parts if isinstance(part, ArrayBlobs)]
        data = [part._data for part in alike if isinstance(part._data, FileRanges)]
        if len(data) < len(parts) or len({part._bases is None for part in alike}) > 1:
            return JoinedBlobs(parts)
        sizes = np.concatenate([part._offsets[1:] - part._offsets[:-1] for part in alike])
        bases = None
        if own_bases := [part._bases for part in alike if part._bases is not None]:
            counts = np.array([part.count for part in alike])
            bases = np.concatenate(own_bases)
            bases = np.where(bases, bases + offsets_of(counts)[:-1].repeat(counts), 0)
        return ArrayBlobs(joined_ranges(data), offsets_of(sizes), bases)


def _checked_bases(given: Any, count: int) -> Index:
    bases = with_shape("bases", as_integers("bases", given), (count,))
    named = bases[bases != 0]
    if ((named < 0) | (named > count)).any() or bases[named - 1].any():
        raise ValueError("the base of a frame must be a stored frame that has no base itself")
    return bases


class ChosenBlobs(Blobs):
    """Blob k is `source`'s blob `kept[k - 1]`. `kept` is sorted, and holds its own bases."""

    def __init__(self, source: Blobs, kept: Index) -> None:
        self._source, self._kept, self.count = source, kept, len(kept)
        self.is_in_files = source.is_in_files

    def read(self, keys: Index) -> list[Blob]:
        with translating_errors(lambda key: int(self._kept.searchsorted(key)) + 1):
            return self._source.read(self._kept[keys - 1])

    def sizes(self, keys: Index) -> Index:
        return self._source.sizes(self._kept[keys - 1])

    def bases(self, keys: Index) -> Index:
        return renumbered(self._source.bases(self._kept[keys - 1]), self._kept)

    def verify(self, keys: Index) -> None:
        self._source.verify(self._kept[keys - 1])

    def ranges(self, keys: Index) -> FileRanges:
        return self._source.ranges(self._kept[keys - 1])


class JoinedBlobs(Blobs):
    """The blobs of several sources, one after another."""

    def __init__(self, parts: Sequence[Blobs]) -> None:
        self.parts: list[Blobs] = []
        for part in parts:  # joining again and again must not nest deeper and deeper
            self.parts += part.parts if isinstance(part, JoinedBlobs) else [part]
        self._joined = JoinedKeys([part.count for part in self.parts])
        self.count = self._joined.count
        self.is_in_files = all(part.is_in_files for part in self.parts)

    def read(self, keys: Index) -> list[Blob]:
        blobs = []
        for part, _, own_keys in self._joined.by_part(keys):
            with self._joined.blaming(part):
                blobs += self.parts[part].read(own_keys)
        return blobs

    def sizes(self, keys: Index) -> Index:
        sizes = np.empty(len(keys), INT)
        for part, run, own_keys in self._joined.by_part(keys):
            sizes[run] = self.parts[part].sizes(own_keys)
        return sizes

    def bases(self, keys: Index) -> Index:
        bases = np.empty(len(keys), INT)
        for part, run, own_keys in self._joined.by_part(keys):
            own_bases = self.parts[part].bases(own_keys)
            bases[run] = np.where(own_bases, own_bases + self._joined.shifts[part], 0)
        return bases

    def verify(self, keys: Index) -> None:
        for part, _, own_keys in self._joined.by_part(keys):
            self.parts[part].verify(own_keys)

    def ranges(self, keys: Index) -> FileRanges:
        by_part = self._joined.by_part(keys)
        return joined_ranges([self.parts[part].ranges(own_keys) for part, _, own_keys in by_part])
