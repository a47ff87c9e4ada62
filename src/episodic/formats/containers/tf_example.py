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

List = tuple[int, int, int]  # its kind, and where its content starts and stops in the payload


def lists_of(payload: bytes, keys: Container[bytes]) -> dict[bytes, List]:
    """The lists that the payload has under any of `keys`."""
    lists = {}
    at, end = _only_field(payload, 0, len(payload))
    while at < end:
        entry_tag, entry_start, at = _field(payload, at, end)
        key_tag, key_start, key_stop = _field(payload, entry_start, at)
        value_tag, start, stop = _field(payload, key_stop, at)
        if (entry_tag, key_tag, value_tag, stop) != (_FIELD_1, _FIELD_1, _FIELD_2, at):
            if (entry_tag, key_tag, value_tag, stop) != (_FIELD_1, _FIELD_2, _FIELD_1, at):
                raise _malformed(entry_start)
            key_start, key_stop, start, stop = start, stop, key_start, key_stop
        key = payload[key_start:key_stop]
        if key in keys:
            found = _field(payload, start, stop) if start < stop else (NO_KIND, start, stop)
            if found[2] != stop:
                raise _malformed(start)
            lists[key] = found
    return lists


def _field(payload: bytes, at: int, end: int) -> tuple[int, int, int]:
    """The tag of the field at `at`, and where its content starts and stops, within `end`."""
    try:
        size, start = payload[at + 1], at + 2
        if size > 127:
            size, shift = size & 127, 7
            while (byte := payload[start]) > 127 and shift < 35:
                size, shift, start = size | (byte & 127) << shift, shift + 7, start + 1
            size, start = size | byte << shift, start + 1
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


def packed_numbers(payload: bytes, start: int, stop: int) -> bytes:
    """The bytes of a list's floats or integers."""
    start, stop = _only_field(payload, start, stop)
    return payload[start:stop]


def floats(packed: Sequence[bytes]) -> tuple[Array, Index]:
    """The float32 of several lists, joined, and how many each list has."""
    counts, extra = np.divmod(np.fromiter(map(len, packed), INT, len(packed)), 4)
    if extra.any():
        raise ValueError("a list of floats ends inside a number")
    return np.frombuffer(b"".join(packed), "<f4"), counts


def integers(packed: Sequence[bytes]) -> tuple[Array, Index]:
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


def string_places(payload: bytes, at: int, end: int) -> list[tuple[int, int]]:
    """Where each string of a list starts and stops."""
    places = []
    while at < end:
        tag, start, at = _field(payload, at, end)
        if tag != _FIELD_1:
            raise _malformed(start)
        places.append((start, at))
    return places


def repeated_string(payload: bytes, at: int, end: int) -> tuple[bytes, int] | None:
    """The string and its count, if a list repeats just one, as an instruction is repeated."""
    if at == end:
        return None
    tag, start, stop = _field(payload, at, end)
    count = (end - at) // (stop - at)
    if tag != _FIELD_1 or payload[at:stop] * count != payload[at:end]:
        return None
    return payload[start:stop], count
