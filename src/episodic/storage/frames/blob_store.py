"""The store of frames that were encoded one by one: blobs, and their codec."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from episodic.primitives.arrays import Array, Index, offsets_of
from episodic.primitives.helper_thread import num_threads, run_on_every_core
from episodic.primitives.state import State
from episodic.storage.frames.blobs import ArrayBlobs, Blob, Blobs, ChosenBlobs
from episodic.storage.frames.codecs import Codec, Decode, Raw, Zstd, codec_from
from episodic.storage.frames.errors import FrameError
from episodic.storage.frames.joining import equal_runs
from episodic.storage.frames.store import FrameStore, distinct_keys

_WORTH_THREADS = 1 << 18  # decoded bytes of a read
_LARGEST_JOIN = 4096  # frames
_LARGEST_TASK = 1 << 24  # decoded bytes, which bounds the blobs that are in memory at once


class BlobStore(FrameStore):
    """Frame k is blob k, decoded by `codec`.

    >>> blobs = ArrayBlobs(np.arange(4, dtype=np.uint8), [0, 2, 4])
    >>> BlobStore(blobs, Raw(), (2,), np.uint8).read(np.array([2, 0])).tolist()
    [[2, 3], [0, 0]]
    """

    mappable = ("data",)

    def __init__(self, blobs: Blobs, codec: Codec, shape: Iterable[int], dtype: Any) -> None:
        super().__init__(shape, dtype, blobs.count)
        self.blobs, self.codec = blobs, codec

    def read_distinct(self, keys: Index, out: Array, rows: Index) -> None:
        total = len(keys) * self.frame_bytes
        threads_pay = total >= _WORTH_THREADS and self.frame_bytes >= self.codec.threads_pay_from
        num_tasks = max(1 + total // _LARGEST_TASK, 4 * num_threads() if threads_pay else 1)
        step = -(-len(keys) // num_tasks)
        tasks = [
            functools.partial(self._decode, keys[at : at + step], out, rows[at : at + step])
            for at in range(0, len(keys), step)
        ]
        if threads_pay:
            run_on_every_core(tasks)
            return
        for task in tasks:
            task()

    def _decode(self, keys: Index, out: Array, rows: Index) -> None:
        frames = list(zip(keys.tolist(), self.blobs.read(keys), rows.tolist()))
        alone = self.codec.decoder(None)
        groups = [(0, slice(0, len(keys)))]
        if self.codec.uses_bases:
            groups = list(equal_runs(self.blobs.bases(keys)))
        base_keys = [base for base, _ in groups if base]
        base_blobs = iter(self.blobs.read(np.array(base_keys)) if base_keys else ())
        base_frame = np.empty((1, *self.shape), self.dtype)
        for base, run in groups:
            if base:  # if it is damaged, the first frame that needs it is blamed
                _decode_each(alone, [(frames[run.start][0], next(base_blobs), 0)], base_frame)
            _decode_each(self.codec.decoder(base_frame) if base else alone, frames[run], out)

    def read(self, keys: Index) -> Array:
        """A shortcut for a batch of small frames whose codec gives bytes: they are joined in one
        call, repeats and all. Whatever goes wrong in it is left for `read_into` to explain."""
        codec = self.codec
        is_small = self.frame_bytes < codec.threads_pay_from and len(keys) <= _LARGEST_JOIN
        if is_small and type(codec) in (Raw, Zstd):
            with contextlib.suppress(Exception):
                frames = (
                    self._decompressed(codec, keys) if isinstance(codec, Zstd) else self._raw(keys)
                )
                if set(map(len, frames)) == {self.frame_bytes}:
                    return np.ndarray(
                        (len(keys), *self.shape), self.dtype, bytearray().join(frames)
                    )
        return super().read(keys)

    def _raw(self, keys: Index) -> list[Blob]:
        if np.count_nonzero(keys) == len(keys):
            return self.blobs.read(keys)
        stored, zeros = iter(self.blobs.read(keys[keys != 0])), bytes(self.frame_bytes)
        return [next(stored) if key else zeros for key in keys.tolist()]

    def _decompressed(self, codec: Zstd, keys: Index) -> list[Blob]:
        named = keys[keys != 0]
        needed = distinct_keys([np.concatenate([named, self.blobs.bases(named)])])
        blobs = self.blobs.read(needed)
        if codec.declared_sizes(blobs) != {self.frame_bytes}:
            return []
        frames = {0: bytes(self.frame_bytes)}
        alone = decompress = codec.decompressor(None)
        loaded_base = 0
        for key, base, blob in zip(needed.tolist(), self.blobs.bases(needed).tolist(), blobs):
            if base and base != loaded_base:  # a base has a lower key than its frames
                del decompress  # so that the next one gets its memory, which is in the cache
                decompress, loaded_base = codec.decompressor(frames[base]), base
            frames[key] = decompress(blob) if base else alone(blob)
        return list(map(frames.__getitem__, keys.tolist()))

    def stored_bytes(self, keys: Index) -> int:
        return int(self.blobs.sizes(self.with_bases(keys)).sum())

    def verify(self, keys: Index) -> None:
        self.blobs.verify(keys)

    def with_bases(self, keys: Index) -> Index:
        """The sorted, distinct `keys`, and the others that are needed to decode them."""
        return distinct_keys([keys, self.blobs.bases(keys)]) if self.codec.uses_bases else keys

    def only(self, keys: Index) -> tuple[FrameStore, Index]:
        kept = keys if len(keys) == self.count else self.with_bases(keys)
        if len(kept) == self.count:
            return self, kept
        return BlobStore(ChosenBlobs(self.blobs, kept), self.codec, self.shape, self.dtype), kept

    def state(self) -> State:
        keys = np.arange(1, self.count + 1)
        return {
            "codec": self.codec.tag,
            "options": dataclasses.asdict(self.codec),
            "shape": list(self.shape),
            "dtype": self.dtype.str,
            "data": self.blobs.as_pieces(),
            "offsets": offsets_of(self.blobs.sizes(keys)),
            "bases": self.blobs.bases(keys) if self.codec.uses_bases else None,
        }

    def __setstate__(self, state: State) -> None:
        blobs = ArrayBlobs(state["data"], state["offsets"], state["bases"])
        codec = codec_from(state["codec"], state["options"])
        BlobStore.__init__(self, blobs, codec, state["shape"], state["dtype"])


def _decode_each(decode: Decode, frames: list[tuple[int, Blob, int]], out: Array) -> None:
    """Decode each (key, blob, row) into that row of `out`."""
    for key, blob, row in frames:
        try:
            decode(blob, out[row, ...])
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # codecs raise nearly every kind on damaged input
            raise FrameError(key, str(error) or repr(error)) from error
