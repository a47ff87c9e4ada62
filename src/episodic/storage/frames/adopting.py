"""Taking the frames of any store into a writer, a few megabytes at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from episodic.primitives.arrays import INT, Array, Index
from episodic.primitives.checks import conform
from episodic.storage.frames.blob_store import BlobStore
from episodic.storage.frames.blobs import Blob
from episodic.storage.frames.chunks import CHUNK, ChunkTable
from episodic.storage.frames.column import FrameColumn
from episodic.storage.frames.errors import FrameError
from episodic.storage.frames.joined import JoinedStore
from episodic.storage.frames.joining import equal_runs
from episodic.storage.frames.store import FrameStore, distinct_keys, renumbered

if TYPE_CHECKING:
    from episodic.storage.frames.writer import FrameWriter

Progress: TypeAlias = Callable[[int, int], object]  # the frames just done, and how many there are
LANE = -1  # in which adopted stacks are compared with each other, and with no environment's
_LARGEST_CHUNK = 1 << 22  # bytes


def adopt_columns(
    writer: FrameWriter, columns: Sequence[FrameColumn], progress: Progress
) -> list[Array]:
    """The writer's keys for the rows of each column."""
    first = columns[0]
    for column in columns:
        if column.shape[1:] != writer.shape:
            raise ValueError(
                f"{writer.name} has rows of shape {column.shape[1:]}, not {writer.shape}"
            )
    if any((each.store, each.stack_axis) != (first.store, first.stack_axis) for each in columns):
        return [adopt_columns(writer, [column], progress)[0] for column in columns]
    if first.stack_axis != writer.stack_axis:
        rows = first.with_keys(np.concatenate([column.keys for column in columns]))
        ends = np.cumsum([len(column) for column in columns])
        return np.split(_encode_rows(writer, rows, progress), ends[:-1])
    old_keys = distinct_keys(column.keys for column in columns)
    try:
        adopted = _adopt_frames(writer, first.store, old_keys, lambda n: progress(n, len(old_keys)))
    except FrameError as error:
        raise first.named_error(error) from error.__cause__
    new_keys = np.append(0, adopted)
    return [new_keys[renumbered(column.keys, old_keys)] for column in columns]


def _encode_rows(writer: FrameWriter, column: FrameColumn, progress: Progress) -> Array:
    """For rows that the writer cuts into other frames than the column does."""
    axis = None if column.stack_axis is None else 0
    _, first_rows, inverse = np.unique(column.keys, True, True, axis=axis)
    rows = np.sort(first_rows)
    keys, done = np.empty((len(column), *writer.key_shape), INT), 0
    for values in column.chosen(rows).decoded_pieces():
        values = conform(writer.name, values, writer.dtype, values.shape)
        keys[rows[done : done + len(values)]] = writer.encode(values, np.full(len(values), LANE))
        done += len(values)
        progress(len(values), len(rows))
    return keys.take(first_rows[inverse.ravel()], 0)


def _adopt_frames(
    writer: FrameWriter, store: FrameStore, keys: Index, advance: Callable[[int], object]
) -> Index:
    """The new key of each of the sorted, distinct `keys`, which are read in that order."""
    new_keys = np.empty(len(keys), INT)
    if isinstance(store, JoinedStore):
        for part, run, own_keys in store.joined_keys.by_part(keys):
            with store.joined_keys.blaming(part):
                new_keys[run] = _adopt_frames(writer, store.joined_parts[part], own_keys, advance)
        return new_keys
    same_dtype = store.dtype == writer.dtype
    if isinstance(store, BlobStore) and same_dtype and writer.accepts_blobs_of(store.codec):
        return _copy_blobs(writer.table, store, keys, advance)
    done = 0
    for frames in FrameColumn(keys, store).decoded_pieces():
        frames = conform(writer.name, frames, writer.dtype, frames.shape)
        new_keys[done : done + len(frames)] = [writer.add_frame(f.tobytes(), LANE) for f in frames]
        done += len(frames)
        advance(len(frames))
    return new_keys


def _copy_blobs(
    table: ChunkTable, store: BlobStore, keys: Index, advance: Callable[[int], object]
) -> Index:
    kept = store.with_bases(keys)
    bases = store.blobs.bases(kept)
    # A family is a base and then the frames that need it, or all frames if the codec has no bases.
    families = np.where(bases, bases, kept) if table.has_bases else bases
    order = np.lexsort((bases, families))
    was_asked_for = np.zeros(len(kept), bool)
    was_asked_for[kept.searchsorted(keys)] = True
    blobs = itertools.chain.from_iterable(store.blobs.read_in_pieces(kept[order]))
    new_keys, done = np.empty(len(kept), INT), 0
    for _, run in equal_runs(families[order]):
        for chunk_keys in _add_chunks(table, itertools.islice(blobs, run.stop - run.start)):
            places = order[done : done + len(chunk_keys)]
            new_keys[places] = chunk_keys
            done += len(places)
            advance(int(was_asked_for[places].sum()))
    return new_keys.compress(was_asked_for)


def _add_chunks(table: ChunkTable, family: Iterator[Blob]) -> Iterator[Index]:
    """Add a family of blobs, and give their keys. Its base is repeated in each further chunk."""
    repeated: list[Blob] = []
    while True:
        chunk, nbytes = repeated.copy(), 0
        for blob in family:
            chunk.append(blob)
            nbytes += len(blob)
            if len(chunk) == CHUNK or nbytes > _LARGEST_CHUNK:
                break
        if len(chunk) == len(repeated):
            return
        first_key = table.open(chunk)
        table.close(first_key, chunk)
        yield np.arange(first_key + len(repeated), first_key + len(chunk))
        repeated = chunk[:1] if table.has_bases else []
