"""Encoding the frames of one field as they arrive, and freeing them when their steps have gone."""

from __future__ import annotations

import dataclasses
import itertools
import math
import pathlib
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from episodic.primitives.arrays import INT, Array, Index
from episodic.storage.frames import adopting
from episodic.storage.frames.blob_store import BlobStore
from episodic.storage.frames.blobs import Blob
from episodic.storage.frames.chunks import CHUNK, ChunkTable
from episodic.storage.frames.codecs import Codec, Encode, codec_from
from episodic.storage.frames.column import FrameColumn, checked_stack_axis, compacted, decode_rows
from episodic.storage.frames.scratch import Scratch
from episodic.storage.frames.settings import Frames
from episodic.storage.frames.store import LARGEST_FRAME, distinct_keys

_MOST_OPEN_CHUNKS = 128  # each has an encoder, so further lanes share them
_OPEN_BYTES = 1 << 25  # in all open chunks together
_COLLECTIONS_PER_TURN = 32  # of a full buffer, so about a 32nd of the frames are garbage
_LEAST_BLOB = 24  # the bytes of a compressed frame that holds nothing, with its offset


class _OpenChunk(NamedTuple):
    blobs: list[Blob]
    length: int  # at which it is full
    first_key: int
    encode: Encode


class FrameWriter:
    """Turns values of one `shape` and `dtype` into int64 keys of `key_shape`, and back.

    A key names its frame until `keep_only` leaves it out, and never names another. The owner
    lets one thread call at a time. Any call may be interrupted, which leaves only garbage, and
    a signal handler may call `columns` or `decode` in the middle of it.

    >>> writer = FrameWriter(Frames(stack_axis=0), "obs", (2, 1), np.uint8, 1, 100)
    >>> keys = writer.encode(np.uint8([[[7], [7]], [[7], [8]]]), np.array([0, 0]))
    >>> writer.nbytes, writer.decode([keys[1]])[0].tolist()
    (2, [[7], [8]])
    """

    def __init__(
        self,
        frames: Frames,
        name: str,
        shape: Sequence[int],
        dtype: Any,
        num_lanes: int,
        capacity: int,
        folder: pathlib.Path | None = None,
    ) -> None:
        if not isinstance(frames, Frames):
            raise ValueError(f'{name} needs settings such as ep.Frames("zstd"), not {frames!r}')
        self.name, self.shape, self.dtype = name, tuple(shape), np.dtype(dtype)
        self.stack_axis = frames.stack_axis
        self.key_shape: tuple[int, ...] = ()
        frame_shape = list(shape)
        if self.stack_axis is not None:
            self.stack_axis = checked_stack_axis(name, self.stack_axis, len(shape))
            self.key_shape = (frame_shape.pop(self.stack_axis),)
        self.frame_shape = tuple(frame_shape)
        options = {} if frames.quality is None else {"quality": frames.quality}
        codec = codec_from(frames.codec or "raw", options)
        self._encode_alone = self._checked_encoder(frames, codec)

        frame_bytes = math.prod(frame_shape) * self.dtype.itemsize
        least = frame_bytes if frames.codec is None else _LEAST_BLOB
        self.least_bytes_per_step = 0 if folder else least  # in memory, beside the keys
        scratch = None if folder is None else Scratch(folder, capacity * least)
        self.table = ChunkTable(codec.uses_bases, scratch)
        self.store = BlobStore(self.table, codec, frame_shape, self.dtype)

        layout = struct.Struct(f"{frame_bytes}s" * math.prod(self.key_shape))
        self._split: Callable[[Any], Iterable[tuple[bytes, ...]]] = layout.iter_unpack
        self._open: list[_OpenChunk | None] = [None] * min(num_lanes, _MOST_OPEN_CHUNKS)
        half_a_lane = max(8, capacity // len(self._open) // 2)
        self._chunk_length = min(CHUNK, half_a_lane, LARGEST_FRAME // frame_bytes)
        self._last_stacks: dict[int, tuple[tuple[bytes, ...], list[int]]] = {}  # by lane

        # A collection looks at every key, so they are a share of the capacity apart. Small ones
        # have a fixed cost, which a few megabytes of garbage are worth.
        few_megabytes = min(256, (1 << 22) // frame_bytes)
        self._collection_interval = max(capacity // _COLLECTIONS_PER_TURN, few_megabytes, 1)
        self._until_collection = capacity + self._collection_interval
        self.wants_collection = False

    def _checked_encoder(self, frames: Frames, codec: Codec) -> Encode:
        try:
            if self.dtype.kind not in "biufc" or 0 in self.shape:
                raise ValueError("frames must hold numbers")
            return codec.encoder(self.frame_shape, self.dtype, None)
        except ValueError as error:
            raise ValueError(
                f"{self.name} is {self.dtype}{list(self.shape)}, which does not fit {frames!r}: "
                f'{error}. "zstd" takes any shape and type of number, and stack_axis splits a stack'
            ) from None

    @property
    def nbytes(self) -> int:
        """Of the encoded frames, with any that are yet to be freed."""
        return self.table.nbytes

    def encode(self, values: Array, lanes: Index) -> Array:
        """The keys [K, *key_shape] of values [K, *shape]. Each lane's are in order of time."""
        if self.stack_axis:
            values = np.moveaxis(values, 1 + self.stack_axis, 1)
        split = self._split(np.ascontiguousarray(values))
        keys: list[Any]
        if self.key_shape:
            keys = list(map(self._add_stack, split, lanes.tolist()))
        else:
            keys = list(map(self.add_frame, itertools.chain.from_iterable(split), lanes.tolist()))
        self._count_values(len(keys))
        return np.array(keys, INT) if keys else np.zeros((0, *self.key_shape), INT)

    def _add_stack(self, frames: tuple[bytes, ...], lane: int) -> list[int]:
        held, held_keys = self._last_stacks.get(lane) or ((), [])
        if frames[:-1] == held[1:] and frames[-1] not in held:  # the usual step: one new frame
            keys = held_keys[1:]
            keys.append(self.add_frame(frames[-1], lane))
        else:
            keys = []
            for frame in frames:
                seen = held + frames[: len(keys)]
                if frame in seen:
                    keys.append((held_keys + keys)[seen.index(frame)])
                else:
                    keys.append(self.add_frame(frame, lane))
        self._last_stacks[lane] = frames, keys
        return keys

    def add_frame(self, frame: bytes, lane: int) -> int:
        """Encode one frame, and return its key."""
        number = lane % len(self._open)
        chunk = self._open[number]
        if chunk is not None:
            blobs, length, first_key, encode = chunk
            if len(blobs) < length:
                blobs.append(encode(frame))
                return first_key + len(blobs) - 1
            self.table.close(first_key, blobs)
        blobs, encode = [self._encode_alone(frame)], self._encode_alone
        if self.table.has_bases:
            encode = self.store.codec.encoder(self.frame_shape, self.dtype, frame)
        length = min(self._chunk_length, _OPEN_BYTES // len(self._open) // len(blobs[0]))
        first_key = self.table.open(blobs)
        self._open[number] = _OpenChunk(blobs, length, first_key, encode)
        return first_key

    def _count_values(self, count: int) -> None:
        self._until_collection -= count
        if self._until_collection <= 0:
            self.wants_collection = True

    def adopt(self, column: FrameColumn) -> Array:
        """The keys here of a column's rows. Each distinct frame is taken once, and is copied
        still encoded if the codec agrees."""
        return self.adopt_all([column])[0]

    def adopt_all(
        self, columns: Sequence[FrameColumn], progress: adopting.Progress | None = None
    ) -> list[Array]:
        """`adopt` for columns of one store, which go on sharing their frames."""
        keys = adopting.adopt_columns(self, columns, progress or (lambda done, total: None))
        self._last_stacks.pop(adopting.LANE, None)
        self._count_values(sum(map(len, columns)))
        return keys

    def accepts_blobs_of(self, codec: Codec) -> bool:
        """Whether its blobs can be copied as they are. To that end, a writer that holds nothing
        yet takes over the options with which they are decoded, such as JPEG's order of colours."""
        ours = self.store.codec
        if type(codec) is type(ours) and codec != ours and not self.table.chunks:
            fields = [field.name for field in dataclasses.fields(codec) if field.compare]
            ours = dataclasses.replace(ours, **{name: getattr(codec, name) for name in fields})
            encode = ours.encoder(self.frame_shape, self.dtype, None)
            self._encode_alone, self.store.codec = encode, ours
        return codec == ours

    def decode(self, keys: Sequence[Array]) -> list[Array]:
        return decode_rows(self.store, self.stack_axis, keys)

    def columns(self, keys: Sequence[Array]) -> list[FrameColumn]:
        """Columns [N, *key_shape] on one store of just their frames, which is no copy and which
        nothing that is done here later can change."""
        store = BlobStore(self.table.snapshot(), self.store.codec, self.frame_shape, self.dtype)
        return compacted([FrameColumn(each, store, self.stack_axis) for each in keys])

    def keep_only(self, keys: Iterable[Array]) -> None:
        """Free the frames that these arrays of keys do not name. `wants_collection` says when."""
        last_keys = np.array([keys for _, keys in self._last_stacks.values()], INT)
        open_keys = [chunk.first_key for chunk in self._open if chunk is not None]
        self._collect(
            distinct_keys(itertools.chain(keys, [last_keys])), open_keys, thoroughly=False
        )

    def erase_all_but(self, keys: Iterable[Array]) -> None:
        """`keep_only`, which also forgets the last stacks, and leaves no waste behind."""
        used = distinct_keys(keys)
        self._last_stacks = {
            lane: stack
            for lane, stack in self._last_stacks.items()
            if np.isin(stack[1], used).all()
        }
        self._open = [None] * len(self._open)
        self._collect(used, [], thoroughly=True)

    def _collect(self, used: Index, open_keys: list[int], thoroughly: bool) -> None:
        self.table.keep_only(used, open_keys, thoroughly)
        self._until_collection = self._collection_interval
        self.wants_collection = False
