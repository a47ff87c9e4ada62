"""The store of frames that were compressed several at a time, as zarr's chunks are."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from episodic.primitives.arrays import Array, Index
from episodic.primitives.helper_thread import run_on_every_core
from episodic.primitives.state import State
from episodic.storage.frames.blob_store import BlobStore
from episodic.storage.frames.errors import FrameError
from episodic.storage.frames.foreign_codecs import Blosc
from episodic.storage.frames.joining import equal_runs
from episodic.storage.frames.store import FrameStore

MOST_REMEMBERED = 1 << 30  # bytes of decoded frames, in each process
_LARGEST_GAP = 1 << 18  # bytes between two wanted frames, up to which they are decoded together


class ChunkStore(FrameStore):
    """Each "frame" of `chunks` is a run of our frames, and the keys count through all of them.

    Decoding takes ten times as long as copying, so frames are remembered as they are read, if all
    of them would fit in MOST_REMEMBERED. Floats that are whole numbers from 0 to 255, as in PushT,
    are remembered as bytes.
    """

    def __init__(self, chunks: BlobStore) -> None:
        if not isinstance(chunks, BlobStore) or not chunks.shape or not chunks.shape[0]:
            raise ValueError("chunks must be blobs that hold at least one frame each")
        self.chunks, self._chunk_length = chunks, chunks.shape[0]
        super().__init__(chunks.shape[1:], chunks.dtype, chunks.count * self._chunk_length)
        self._remembered: dict[int, Array] = {}

    def read_into(self, keys: Index, out: Array) -> None:
        """Where all are remembered, repeats too are read from there, which moves fewer bytes."""
        frames = list(map(self._remembered.get, keys.tolist()))
        if any(frame is None for frame in frames):
            super().read_into(keys, out)
            return
        for row, frame in enumerate(frames):
            out[row] = frame

    def read_distinct(self, keys: Index, out: Array, rows: Index) -> None:
        is_new = np.ones(len(keys), bool)
        for at, key in enumerate(keys.tolist()):
            if (frame := self._remembered.get(key)) is not None:
                out[rows[at]], is_new[at] = frame, False
        keys, rows = keys[is_new], rows[is_new]
        run_on_every_core(
            [
                functools.partial(self._read_chunk, chunk, keys[run], out, rows[run])
                for chunk, run in equal_runs(self._chunks_of(keys))
            ]
        )

    def _chunks_of(self, keys: Index) -> Index:
        chunks: Index = (keys - 1) // self._chunk_length + 1
        return chunks

    def _read_chunk(self, chunk: int, keys: Index, out: Array, rows: Index) -> None:
        try:
            frames = self._decoded(chunk, (keys - 1) % self._chunk_length)
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # codecs raise nearly every kind on damaged input
            cause = error.cause if isinstance(error, FrameError) else str(error) or repr(error)
            raise FrameError(keys[0], cause) from error
        for key, row, frame in zip(keys.tolist(), rows.tolist(), frames):
            out[row] = frame
            self._remember(key, frame)

    def _decoded(self, chunk: int, places: Index) -> list[Array]:
        """The frames at these sorted places in one chunk."""
        codec, size = self.chunks.codec, self.frame_bytes
        if not isinstance(codec, Blosc):
            whole = self.chunks.read(np.array([chunk]))[0]
            return [whole[place] for place in places.tolist()]
        [blob], frames = self.chunks.blobs.read(np.array([chunk])), []
        gaps = (np.diff(places) - 1) * size
        for near in np.split(places, np.flatnonzero(gaps > _LARGEST_GAP) + 1):
            first, stop = int(near[0]), int(near[-1]) + 1
            part = codec.decode_part(blob, self.chunks.frame_bytes, first * size, stop * size)
            run = part.view(self.dtype).reshape(stop - first, *self.shape)
            frames += [run[place - first] for place in near.tolist()]
        return frames

    def _remember(self, key: int, frame: Array) -> None:
        if frame.size * self.count > MOST_REMEMBERED:
            return
        if self.dtype.kind == "f":
            with np.errstate(invalid="ignore"):
                narrow = frame.astype(np.uint8)
            if narrow.astype(self.dtype).tobytes() == frame.tobytes():
                self._remembered[key] = narrow
                return
        if frame.nbytes * self.count <= MOST_REMEMBERED:
            self._remembered[key] = frame.copy()

    def stored_bytes(self, keys: Index) -> int:
        return self.chunks.stored_bytes(np.unique(self._chunks_of(keys)))

    def verify(self, keys: Index) -> None:
        self.chunks.verify(np.unique(self._chunks_of(keys)))

    def for_worker(self) -> tuple[Any, ...]:
        """Without the frames that are remembered."""
        return ChunkStore, (self.chunks,)

    def only(self, keys: Index) -> tuple[FrameStore, Index]:
        chunks, kept = self.chunks.only(np.unique(self._chunks_of(keys)))
        assert isinstance(chunks, BlobStore)
        kept_keys = (kept[:, None] - 1) * self._chunk_length + np.arange(1, self._chunk_length + 1)
        return self if chunks is self.chunks else ChunkStore(chunks), kept_keys.ravel()

    def state(self) -> State:
        return {"chunks": self.chunks}

    def __setstate__(self, state: State) -> None:
        ChunkStore.__init__(self, state["chunks"])
