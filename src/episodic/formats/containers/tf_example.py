"""`tf.train.Example`: a protobuf message that maps keys to lists of strings, floats or integers.

Each of its fields is a tag byte, a length, and that many bytes. Nothing is copied to parse it, so
the place of a picture in its file is known.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, offsets_of

_FIELD_1, _FIELD_2, _FIELD_3 = 0x0A, 0x12, 0x1A  # the tags of fields that have a length
STRINGS, FLOATS, INTEGERS, NO_KIND = _FIELD_1, _FIELD_2, _FIELD_3, 0
KIND_NAMES = {STRINGS: "strings", FLOATS: "floats", INTEGERS: "integers"}
_LONGEST_INTEGER = 10  # bytes
_LARGEST_SIZE = 1 << 35
_MOST_HEADERS = 1 << 14

# Its kind, and where its strings, or its packed numbers, start and stop in the payload.
List = tuple[int, int, int]


class Parser:
    """Finds the lists that payloads have under any of `keys`.

    Three nested headers stand before a list's content, and they follow from its kind and its
    size. Sizes repeat, and comparing with headers seen before is far quicker than parsing.
    """

    def __init__(self, keys: Container[bytes]) -> None:
        self._keys = keys
        self._headers: dict[int, tuple[bytes, int]] = {}  # with the kind, by the field's bytes

    def lists_of(self, payload: bytes) -> dict[bytes, List]:
        lists = {}
        at, end = _only_field(payload, 0, len(payload))
        while at < end:
            entry_tag, entry_start, at = _field(payload, at, end)
            key_tag, key_start, key_stop = _field(payload, entry_start, at)
            start, stop = key_stop, at
            if key_tag == _FIELD_2:  # the value comes first
                start, stop = entry_start, key_stop
                key_tag, key_start, key_stop = _field(payload, stop, at)
            if entry_tag != _FIELD_1 or key_tag != _FIELD_1 or at not in (stop, key_stop):
                raise _malformed(entry_start)
            key = payload[key_start:key_stop]
            if key in self._keys:
                known = self._headers.get(stop - start)
                if known is None or not payload.startswith(known[0], start):
                    known = self._new_headers(payload, start, stop)
                lists[key] = known[1], start + len(known[0]), stop
        return lists

    def _new_headers(self, payload: bytes, at: int, end: int) -> tuple[bytes, int]:
        kind = NO_KIND
        value_tag, start, stop = _field(payload, at, end)
        if start < stop == end:
            kind, start, stop = _field(payload, start, stop)
        if value_tag != _FIELD_2 or stop != end:
            raise _malformed(at)
        if kind in (FLOATS, INTEGERS):
            start, stop = _only_field(payload, start, stop)
        if len(self._headers) < _MOST_HEADERS:
            self._headers[end - at] = payload[at:start], kind
        return payload[at:start], kind


def _field(payload: bytes, at: int, end: int) -> tuple[int, int, int]:
    """The tag of the field at `at`, and where its content starts and stops, within `end`."""
    try:
        size, start = payload[at + 1], at + 2
        if size > 127:
            size, start, top = size - 128 + (payload[start] << 7), start + 1, 1 << 14
            while size >= top and top < _LARGEST_SIZE:  # the last byte's top bit was set
                size, start, top = size - top + payload[start] * top, start + 1, top << 7
    except IndexError:
        raise _malformed(at) from None
    if start + size > end:
        raise _malformed(at)
    return payload[at], start, start + size


def _only_field(payload: bytes, at: int, end: int) -> tuple[int, int]:
    """The content of a message that is empty, or has just field 1."""
    if at == end:
        return at, end
    tag, start, stop = _field(payload, at, end)
    if tag != _FIELD_1 or stop != end:
        raise _malformed(at)
    return start, stop


def _malformed(at: int) -> ValueError:
    return ValueError(
        f"at byte {at:,}, it is not a tf.train.Example as TensorFlow Datasets writes them, with "
        "its numbers packed"
    )


def floats(packed: Sequence[bytes | memoryview]) -> tuple[Array, Index]:
    """The float32 of several lists, joined, and how many each list has."""
    counts, extra = np.divmod(np.fromiter(map(len, packed), INT, len(packed)), 4)
    if extra.any():
        raise ValueError("a list of floats ends inside a number")
    return np.frombuffer(b"".join(packed), "<f4"), counts


def integers(packed: Sequence[bytes | memoryview]) -> tuple[Array, Index]:
    r"""The int64 of several lists, joined, and how many each list has.

    A byte holds seven bits, the lowest first, and its top bit says that another byte follows.

    >>> integers([b"\x01\xac\x02", b"", b"\xff" * 9 + b"\x01"])
    (array([  1, 300,  -1]), array([2, 0, 1]))
    """
    sizes = np.fromiter(map(len, packed), INT, len(packed))
    data = np.frombuffer(b"".join(packed), np.uint8)
    is_last_byte = data < 128
    if is_last_byte.all():
        return data.astype(INT), sizes
    list_offsets, stops = offsets_of(sizes), np.flatnonzero(is_last_byte) + 1
    widths = np.diff(stops, prepend=0)
    if not is_last_byte[list_offsets[1:][sizes > 0] - 1].all() or widths.max() > _LONGEST_INTEGER:
        raise ValueError("a list of integers ends inside a number, or has one of over 64 bits")
    values = data[stops - 1].astype(INT)
    for back in range(1, widths.max()):
        longer = np.flatnonzero(widths > back)
        values[longer] = values[longer] << 7 | data[stops[longer] - 1 - back] & 127
    return values, np.diff(stops.searchsorted(list_offsets, "right"))


def string_places(payload: bytes, at: int, end: int) -> tuple[list[int], list[int]]:
    """Where the strings of a list start, and where they stop."""
    starts, stops = [], []
    while at < end:
        # Most pictures take from 128 bytes to 16 KiB, and a call for each takes a third longer.
        if at + 2 < end and payload[at + 1] > 127 >= payload[at + 2]:
            tag, start = payload[at], at + 3
            at = start + payload[at + 1] - 128 + payload[at + 2] * 128
        else:
            tag, start, at = _field(payload, at, end)
        if tag != _FIELD_1 or at > end:
            raise _malformed(start)
        starts.append(start)
        stops.append(at)
    return starts, stops


def strings(payload: bytes, at: int, end: int) -> list[bytes]:
    return [payload[start:stop] for start, stop in zip(*string_places(payload, at, end))]


def repeated_string(payload: bytes, at: int, end: int) -> tuple[bytes, int] | None:
    """The string and its count, if a list repeats just one, as an instruction is repeated."""
    if at == end:
        return None
    tag, start, stop = _field(payload, at, end)
    count = (end - at) // (stop - at)
    if tag != _FIELD_1 or payload[at:stop] * count != payload[at:end]:
        return None
    return payload[start:stop], count
