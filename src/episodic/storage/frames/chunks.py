"""Blobs that come and go, in chunks of consecutive keys.

Key k is at place `k % CHUNK` of chunk `k // CHUNK`. No key is used twice. A chunk is a plain list
while it is open, and only grows. Once closed it never changes, but is replaced by a thinner one,
so a copy of the table of chunks is a snapshot. Each change to the table is one assignment.
"""

from __future__ import annotations

import array
import collections
import itertools
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

from episodic.primitives.arrays import INT, Index
from episodic.storage.frames.blobs import Blob, Blobs
from episodic.storage.frames.errors import FrameError
from episodic.storage.frames.joining import equal_runs
from episodic.storage.frames.scratch import Scratch, ScratchFile

CHUNK = 64
_WORTH_PACKING = 2048  # bytes of a blob, below which a Python object for each costs too much


class LooseChunk(list[Blob]):
    """A closed chunk of large blobs, which are read fastest as they are. A freed one is empty."""

    __slots__ = ("held", "nbytes")
    held: int  # the blobs that are not freed
    nbytes: int
    file = None


class PackedChunk:
    """A closed chunk whose blobs lie end to end, in memory or in a scratch `file`."""

    __slots__ = ("_data", "_offsets", "file", "held", "nbytes")
    file: ScratchFile | None
    _data: Blob

    def __init__(self, blobs: Sequence[Blob], held: int, scratch: Scratch | None) -> None:
        data = b"".join(blobs)
        self._offsets = array.array("I", [0, *itertools.accumulate(map(len, blobs))])
        self.file, self._data = (None, data) if scratch is None else scratch.append(data)
        self.held, self.nbytes = held, len(data)

    def __getitem__(self, place: int) -> Blob:
        return self._data[self._offsets[place] : self._offsets[place + 1]]

    def sizes(self) -> Index:
        offsets = np.frombuffer(self._offsets, np.uintc)
        return offsets[1:] - offsets[:-1]

    def __reduce__(self) -> tuple[Any, ...]:
        blobs = [bytes(self[place]) for place in range(len(self._offsets) - 1)]
        return PackedChunk, (blobs, self.held, None)


Chunk: TypeAlias = "list[Blob] | LooseChunk | PackedChunk"
_CLOSED = (LooseChunk, PackedChunk)


class ChunkBlobs(Blobs):
    """The blobs of a table of chunks. With `has_bases`, a chunk's first is the others' base."""

    def __init__(self, chunks: dict[int, Chunk], count: int, has_bases: bool) -> None:
        self.chunks, self.count, self.has_bases = chunks, count, has_bases

    def read(self, keys: Index) -> list[Blob]:
        chunks = self.chunks
        try:
            return [chunks[key // CHUNK][key % CHUNK] for key in keys.tolist()]
        except KeyError as error:
            raise FrameError(keys[keys // CHUNK == error.args[0]][0], "it was freed") from None

    def sizes(self, keys: Index) -> Index:
        sizes, places = np.empty(len(keys), INT), keys % CHUNK
        for number, run in equal_runs(keys // CHUNK):
            chunk = self.chunks[number]
            every = (
                chunk.sizes() if isinstance(chunk, PackedChunk) else np.array([*map(len, chunk)])
            )
            sizes[run] = every[places[run]]
        return sizes

    def bases(self, keys: Index) -> Index:
        if not self.has_bases:
            return super().bases(keys)
        places = keys % CHUNK
        return np.where(places, keys - places, 0)


class ChunkTable(ChunkBlobs):
    """The table that a writer changes."""

    def __init__(self, has_bases: bool, scratch: Scratch | None) -> None:
        super().__init__({}, CHUNK - 1, has_bases)
        self._scratch = scratch

    def snapshot(self) -> ChunkBlobs:
        return ChunkBlobs(self.chunks.copy(), self.count, self.has_bases)

    @property
    def nbytes(self) -> int:
        return sum(
            chunk.nbytes if isinstance(chunk, _CLOSED) else sum(map(len, chunk))
            for chunk in self.chunks.copy().values()
        )

    def open(self, blobs: list[Blob]) -> int:
        """Add a chunk to which the caller may append, and return its first key."""
        self.count += CHUNK
        number = self.count // CHUNK
        self.chunks[number] = blobs
        return number * CHUNK

    def close(self, first_key: int, blobs: list[Blob]) -> None:
        self.chunks[first_key // CHUNK] = self._closed(blobs, len(blobs))

    def _closed(self, blobs: list[Blob], held: int) -> Chunk:
        nbytes = sum(map(len, blobs))
        if self._scratch is not None or nbytes < held * _WORTH_PACKING:
            return PackedChunk(blobs, held, self._scratch)
        chunk = LooseChunk(map(bytes, blobs))
        chunk.held, chunk.nbytes = held, nbytes
        return chunk

    def keep_only(self, keys: Index, open_keys: Collection[int], thoroughly: bool) -> None:
        """Free all but the sorted, distinct `keys`, their bases, and the chunks of `open_keys`."""
        runs = dict(equal_runs(keys // CHUNK))
        still_open = {key // CHUNK for key in open_keys}
        for number in self.chunks.keys() - runs.keys() - still_open:
            del self.chunks[number]
        if thoroughly and self._scratch is not None:
            self._scratch.current = None
        leaving = self._files_to_leave(thoroughly)
        first_keys = keys[[run.start for run in runs.values()]]
        lacks_base = (self.bases(first_keys) != 0).tolist()
        for (number, run), extra in zip(runs.items(), lacks_base):
            if number in still_open:
                continue
            chunk, held = self.chunks[number], run.stop - run.start + extra
            if isinstance(chunk, _CLOSED) and held == chunk.held and chunk.file not in leaving:
                continue
            places = [0] * extra + (keys[run] % CHUNK).tolist()
            blobs: list[Blob] = [b""] * (places[-1] + 1)
            for place in places:
                blobs[place] = chunk[place]
            self.chunks[number] = self._closed(blobs, held)

    def _files_to_leave(self, thoroughly: bool) -> set[ScratchFile]:
        """Files empty by themselves as old steps go, unless a lane stalls and pins them. Once
        they are mostly waste, what is left in the emptiest ones moves on."""
        if self._scratch is None:
            return set()
        used: collections.Counter[ScratchFile] = collections.Counter()
        for chunk in self.chunks.values():
            if isinstance(chunk, _CLOSED) and chunk.file and chunk.file != self._scratch.current:
                used[chunk.file] += chunk.nbytes
        if thoroughly:
            return set(used)
        if sum(file.filled for file in used) < 1.5 * used.total():
            return set()
        return {file for file, nbytes in used.items() if 1.5 * nbytes <= file.filled}
