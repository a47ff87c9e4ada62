"""Gathering what the records hold under one key, a batch of records at a time."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic.formats.containers import tf_example
from episodic.formats.containers.tf_example import FLOATS, INTEGERS, NO_KIND, STRINGS
from episodic.formats.layouts.rlds.features import Feature
from episodic.formats.layouts.rlds.shards import Record
from episodic.formats.options import LoadOptions
from episodic.formats.reading.spool import Spool
from episodic.formats.stored import Stored
from episodic.primitives.arrays import INT, Array, Index
from episodic.storage.frames.foreign_codecs import picture_shape

_ABSENT = (NO_KIND, 0, 0)


class Collector:
    """The values of all records as one flat array, and each record's share of it.

    An optional feature that a record lacks has a share of 0.
    """

    def __init__(
        self, key: str, feature: Feature, dtype: np.dtype[Any], options: LoadOptions
    ) -> None:
        self.name, self.key = key, key.encode()
        self.feature, self.dtype, self._options = feature, dtype, options
        self._counts: list[Index] = []
        self.spool = Spool(dtype, options.scratch)

    def add(self, records: list[Record]) -> None:
        raise NotImplementedError

    def counts(self) -> Index:
        """How many values each record had [E]."""
        return np.concatenate(self._counts)

    def values(self) -> Array:
        return self.spool.values()

    def _append(self, values: Array) -> None:
        self._options.reserve([Stored(self.name, values.shape, self.dtype)])
        self.spool.append(values)
        self._options.done(values.size * self.dtype.itemsize)

    def _lists(self, records: list[Record], kind: int) -> list[tf_example.List]:
        """This key's list in each record, which is empty or of that kind."""
        key = self.key
        lists = [record.lists.get(key, _ABSENT) for record in records]
        for at in [at for at, found in enumerate(lists) if found[0] != kind]:
            found_kind, start, stop = lists[at]
            episode = records[at].episode
            if lists[at] is _ABSENT and not self.feature.optional:
                raise ValueError(f"episode {episode} lacks it; leave it out with fields=")
            if found_kind != NO_KIND or start < stop:
                raise ValueError(
                    f"episode {episode} does not hold {tf_example.KIND_NAMES[kind]} there, as "
                    "features.json says"
                )
        return lists

    def _strings(self, records: list[Record]) -> Iterator[tuple[bytes, int, int]]:
        """Each record's payload, and the start and stop of this key's strings in it."""
        for record, (_, start, stop) in zip(records, self._lists(records, STRINGS)):
            yield record.payload, start, stop


class Numbers(Collector):
    def add(self, records: list[Record]) -> None:
        kind = FLOATS if self.dtype.kind == "f" else INTEGERS
        lists = zip(records, self._lists(records, kind))
        packed = [record.view[start:stop] for record, (_, start, stop) in lists]
        values, counts = (tf_example.floats if kind == FLOATS else tf_example.integers)(packed)
        self._append(values)
        self._counts.append(counts)


class Texts(Collector):
    """The values are places in `vocabulary`, of which the first is the empty text."""

    def __init__(self, key: str, feature: Feature, options: LoadOptions) -> None:
        super().__init__(key, feature, np.dtype(np.int32), options)
        self.vocabulary = {b"": 0}

    def add(self, records: list[Record]) -> None:
        runs: list[tuple[bytes, int]] = []  # a text, and how often it repeats
        counts = []
        for payload, start, stop in self._strings(records):
            if run := tf_example.repeated_string(payload, start, stop):
                runs.append(run)
                counts.append(run[1])
                continue
            texts = tf_example.strings(payload, start, stop)
            runs += [(text, 1) for text in texts]
            counts.append(len(texts))
        codes = [self.vocabulary.setdefault(text, len(self.vocabulary)) for text, _ in runs]
        self._append(np.array(codes, self.dtype).repeat([count for _, count in runs]))
        self._counts.append(np.array(counts, INT))


class Tensors(Collector):
    """Tensors that are each one string of raw or deflated bytes. `counts` counts those strings,
    and `sizes` has the numbers in each."""

    def __init__(self, key: str, feature: Feature, options: LoadOptions) -> None:
        super().__init__(key, feature, feature.dtype, options)
        self.sizes: list[int] = []

    def add(self, records: list[Record]) -> None:
        counts = []
        for payload, start, stop in self._strings(records):
            tensors = tf_example.strings(payload, start, stop)
            if self.feature.encoding == "zlib":
                tensors = self._inflated(tensors)
            if any(len(tensor) % self.dtype.itemsize for tensor in tensors):
                raise ValueError(f"a tensor's bytes are no whole number of {self.dtype}")
            written = np.dtype(np.uint8) if self.dtype == bool else self.dtype.newbyteorder("<")
            self._append(np.frombuffer(b"".join(tensors), written))
            self.sizes += [len(tensor) // self.dtype.itemsize for tensor in tensors]
            counts.append(len(tensors))
        self._counts.append(np.array(counts, INT))

    def _inflated(self, tensors: list[bytes]) -> list[bytes]:
        room = int(min(self._options.max_bytes - self._options.declared, 1 << 62))
        shape = self.feature.shape
        largest = room if None in shape else math.prod(filter(None, shape)) * self.dtype.itemsize
        inflated = []
        for tensor in tensors:
            inflater = zlib.decompressobj()
            inflated.append(inflater.decompress(tensor, max(0, min(room, largest)) + 1))
            room -= len(inflated[-1])
            if not inflater.eof or room < 0:
                raise ValueError(
                    "a deflated tensor is cut short, or exceeds its shape or max_bytes"
                )
        return inflated


class Pictures(Collector):
    """The values are the shard, the place and the size of each picture, which is not kept."""

    def __init__(self, key: str, feature: Feature, options: LoadOptions) -> None:
        super().__init__(key, feature, INT, options)
        self.shape: tuple[int, ...] | None = None  # known from the first picture on

    def add(self, records: list[Record]) -> None:
        counts, starts, stops = [], [], []
        for record, (payload, start, stop) in zip(records, self._strings(records)):
            own_starts, own_stops = tf_example.string_places(payload, start, stop)
            if None in self.feature.shape:
                num_looked_at = len(own_starts)
            else:  # the others are compared with the declared shape when they are decoded
                num_looked_at = 1 if self.shape is None else 0
            for first, last in zip(own_starts[:num_looked_at], own_stops):
                self._admit(payload[first:last], record.episode)
            counts.append(len(own_starts))
            starts += own_starts
            stops += own_stops
        shards, places = np.array([(r.shard, r.place) for r in records], INT).repeat(counts, 0).T
        firsts, lasts = np.array([starts, stops], INT)
        self._append(np.stack([shards, places + firsts, lasts - firsts], 1).ravel())
        self._counts.append(np.array(counts, INT))

    def _admit(self, picture: bytes, episode: int) -> None:
        """Take the sizes that features.json leaves open from the pictures themselves."""
        found = picture_shape(picture)
        shape = tuple(size or own for size, own in zip(self.feature.shape, found))
        if shape[:2] != found[:2] or self.shape not in (None, shape):
            raise ValueError(
                f"episode {episode} has a picture of shape {found}, not {self.shape or shape}; "
                "leave it out with fields= or episodes="
            )
        self.shape = shape
