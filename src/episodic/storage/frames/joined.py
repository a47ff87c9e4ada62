"""Several stores as one, so that datasets are joined without copying their frames."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from episodic.primitives.arrays import Array, Index
from episodic.primitives.state import State
from episodic.storage.frames.blob_store import BlobStore
from episodic.storage.frames.blobs import ArrayBlobs
from episodic.storage.frames.joining import JoinedKeys
from episodic.storage.frames.rows import RowStore
from episodic.storage.frames.store import FrameStore


def joined_store(stores: Sequence[FrameStore]) -> FrameStore:
    """The frames of stores of one shape and dtype, one store after another.

    Neighbours of one kind become one store, which is read and saved in one go.
    """
    flat = [part for each in stores for part in getattr(each, "joined_parts", [each])]
    merged: list[FrameStore] = []
    for _, group in itertools.groupby(flat, _kind):
        first, *others = parts = list(group)
        if others and type(first) is RowStore:
            merged.append(RowStore([array for part in parts for array in part.arrays], first.dtype))
        elif others and type(first) is BlobStore:
            blobs = ArrayBlobs.joined([part.blobs for part in parts])
            merged.append(BlobStore(blobs, first.codec, first.shape, first.dtype))
        else:
            merged += parts
    return merged[0] if len(merged) == 1 else JoinedStore(merged)


def _kind(store: FrameStore) -> object:
    """Blobs in files are kept apart from those in memory, so that a save can link to them."""
    return (store.codec, store.blobs.is_in_files) if type(store) is BlobStore else type(store)


class JoinedStore(FrameStore):
    """Stores of different kinds, one after another. Make one with `joined_store`."""

    def __init__(self, parts: Sequence[FrameStore]) -> None:
        if len({(part.shape, part.dtype) for part in parts}) != 1:
            raise ValueError("stores that are joined must have frames of one shape and dtype")
        self.joined_parts = list(parts)
        self.joined_keys = JoinedKeys([part.count for part in parts])
        super().__init__(parts[0].shape, parts[0].dtype, self.joined_keys.count)

    def read_distinct(self, keys: Index, out: Array, rows: Index) -> None:
        for part, run, own_keys in self.joined_keys.by_part(keys):
            with self.joined_keys.blaming(part):
                self.joined_parts[part].read_distinct(own_keys, out, rows[run])

    def stored_bytes(self, keys: Index) -> int:
        by_part = self.joined_keys.by_part(keys)
        return sum(self.joined_parts[part].stored_bytes(own) for part, _, own in by_part)

    def verify(self, keys: Index) -> None:
        for part, _, own_keys in self.joined_keys.by_part(keys):
            self.joined_parts[part].verify(own_keys)

    def only(self, keys: Index) -> tuple[FrameStore, Index]:
        if len(keys) == 0:
            return super().only(keys)
        stores, kept = [], []
        for part, _, own_keys in self.joined_keys.by_part(keys):
            store, own_kept = self.joined_parts[part].only(own_keys)
            stores.append(store)
            kept.append(own_kept + self.joined_keys.shifts[part])
        return joined_store(stores), np.concatenate(kept)

    def state(self) -> State:
        return {"parts": self.joined_parts}

    def __setstate__(self, state: State) -> None:
        JoinedStore.__init__(self, state["parts"])
