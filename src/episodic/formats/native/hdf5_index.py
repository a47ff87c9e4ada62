"""The HDF5 structures that name a file's arrays, so that other programs can read them.

They are written here, and not by h5py, because a save must be safe anywhere. The HDF5 library
cannot be entered again by a signal handler, and h5py's clean-up swallows Ctrl-C. We need only
groups and contiguous datasets, as version 2.0 of the HDF5 File Format Specification gives them.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from episodic.formats.native.layout import USER_BLOCK

SUPERBLOCK_SIZE = 48

_UNDEFINED = 2**64 - 1  # as an address
_MOST_AXES = 32
_DATASPACE, _LINK_INFO, _DATATYPE, _FILL_VALUE, _LINK, _LAYOUT, _GROUP_INFO = 1, 2, 3, 5, 6, 8, 10
_INTEGER, _FLOAT, _STRING, _COMPOUND, _ENUM = 0, 1, 3, 6, 8
_WORD = 0xFFFFFFFF


class Dataset(NamedTuple):
    name: str  # such as "/steps/obs", in ASCII
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int  # of its bytes in the file


def index_of(datasets: Iterable[Dataset], offset: int) -> tuple[bytes, bytes]:
    """The superblock, which follows the user block, and the object headers, which are to lie at
    `offset` and end the file. HDF5 counts addresses from the end of the user block."""
    headers = bytearray()

    def add_header(messages: list[tuple[int, bytes]]) -> int:
        address = offset + len(headers) - USER_BLOCK
        body = b"".join(struct.pack("<BHB", kind, len(data), 0) + data for kind, data in messages)
        headers.extend(_with_checksum(struct.pack("<4sBBI", b"OHDR", 2, 2, len(body)) + body))
        return address

    def add_group(members: dict[str, Any]) -> int:
        messages = [(_LINK_INFO, struct.pack("<2xQQ", _UNDEFINED, _UNDEFINED))]
        messages.append((_GROUP_INFO, bytes(2)))
        for name, member in members.items():
            address = add_group(member) if isinstance(member, dict) else member
            link = struct.pack(f"<BBH{len(name)}sQ", 1, 1, len(name), name.encode(), address)
            messages.append((_LINK, link))
        return add_header(messages)

    root: dict[str, Any] = {}
    for dataset in datasets:
        *parents, name = dataset.name.split("/")[1:]
        group = root
        for parent in parents:
            group = group.setdefault(parent, {})
        group[name] = add_header(_dataset_messages(dataset))
    root_address = add_group(root)
    addresses = (USER_BLOCK, _UNDEFINED, offset + len(headers), root_address)
    superblock = struct.pack("<8s4B4Q", b"\x89HDF\r\n\x1a\n", 2, 8, 8, 0, *addresses)
    return _with_checksum(superblock), bytes(headers)


def _dataset_messages(dataset: Dataset) -> list[tuple[int, bytes]]:
    _, shape, dtype, offset = dataset
    size = math.prod(shape) * dtype.itemsize
    if dtype.kind == "U":  # HDF5 has no UTF-32, so it is shown the code points
        shape, dtype = (*shape, dtype.itemsize // 4), np.dtype(f"{dtype.byteorder}u4")
    elif dtype.char in "gG" or not dtype.itemsize:  # long doubles differ by machine: as bytes
        shape, dtype = (*shape, dtype.itemsize), np.dtype(np.uint8)
    if len(shape) > _MOST_AXES:
        shape = (math.prod(shape),)
    return [
        (_DATASPACE, struct.pack(f"<4B{len(shape)}Q", 2, len(shape), 0, bool(shape), *shape)),
        (_DATATYPE, _datatype(dtype)),
        (_FILL_VALUE, bytes([3, 0b101])),  # allocated at once, and never filled
        (_LAYOUT, struct.pack("<BBQQ", 3, 1, offset - USER_BLOCK if size else _UNDEFINED, size)),
    ]


def _datatype(dtype: np.dtype[Any]) -> bytes:
    """Booleans and complex numbers follow h5py: an enum, and a compound of `r` and `i`."""
    bits, big_endian = 8 * dtype.itemsize, int(dtype.str[0] == ">")

    def start(kind: int, flags: int, version: int = 1) -> bytes:
        return struct.pack("<II", kind | version << 4 | flags << 8, dtype.itemsize)

    if dtype.kind in "iu":
        return start(_INTEGER, big_endian | (dtype.kind == "i") << 3) + struct.pack("<HH", 0, bits)
    if dtype.kind == "f":
        about = np.finfo(dtype.newbyteorder("="))
        fields = (0, bits, about.nmant, about.nexp, 0, about.nmant, about.maxexp - 1)
        implied_one, sign_position = 2 << 4, (bits - 1) << 8
        flags = big_endian | implied_one | sign_position
        return start(_FLOAT, flags) + struct.pack("<HH4BI", *fields)
    if dtype.kind == "b":
        return start(_ENUM, 2, 3) + _datatype(np.dtype(np.int8)) + b"FALSE\0TRUE\0" + bytes([0, 1])
    if dtype.kind == "c":
        half = dtype.itemsize // 2
        part = _datatype(np.dtype(f"{dtype.byteorder}f{half}"))
        return start(_COMPOUND, 2, 3) + b"r\0" + bytes([0]) + part + b"i\0" + bytes([half]) + part
    return start(_STRING, 1)  # padded with zeros


def _with_checksum(data: bytes) -> bytes:
    """HDF5 ends each structure with Bob Jenkins's lookup3 hash of it.

    >>> _with_checksum(b"Four score and seven years ago")[-4:][::-1].hex()
    '17770551'
    """
    a = b = c = (0xDEADBEEF + len(data)) & _WORD
    *blocks, last = struct.iter_unpack("<3I", data + bytes(-len(data) % 12))
    for x, y, z in blocks:
        a, b, c = (a + x) & _WORD, (b + y) & _WORD, (c + z) & _WORD
        for turn in (4, 6, 8, 16, 19, 4):
            a, b, c = b, (c + b) & _WORD, ((a - c) ^ (c << turn | c >> 32 - turn)) & _WORD
    a, b, c = (a + last[0]) & _WORD, (b + last[1]) & _WORD, (c + last[2]) & _WORD
    target, following, source = c, a, b
    for turn in (14, 11, 25, 16, 4, 14, 24):
        mixed = ((target ^ source) - (source << turn | source >> 32 - turn)) & _WORD
        target, following, source = following, source, mixed
    return data + struct.pack("<I", source)
