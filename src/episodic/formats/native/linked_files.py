"""The record of a file that a save links to, and finding that file again.

A record holds the SHA-256 of bytes from all over the file. Only someone who has the file can work
that out, so a link from a stranger cannot name a private file of ours.
"""

from __future__ import annotations

import hashlib
import io
import os
import pathlib
import weakref
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO, TypeAlias

from episodic.formats.errors import blaming
from episodic.formats.native import layout
from episodic.primitives.mapped import Unverified
from episodic.storage.frames.known_file import KnownFile

Record: TypeAlias = dict[str, Any]
Checksums: TypeAlias = Callable[[io.BufferedReader], list[Unverified]]  # of a file of our format

_BLOCKS, _BLOCK_SIZE = 16, 4096  # that are hashed; a smaller file is hashed whole
_MOST_CHECKSUMMED = 1 << 30  # bytes of other people's files, up to which a save reads them whole
_READ_SIZE = 1 << 22

_proofs: weakref.WeakKeyDictionary[KnownFile, Record] = weakref.WeakKeyDictionary()


def records_of(files: list[KnownFile], saved: pathlib.Path) -> list[Record]:
    """For a save to the path `saved`. A file that has changed since it was loaded is refused."""
    with_checksums = sum(file.size for file in files) <= _MOST_CHECKSUMMED
    records = []
    for file in files:
        if not (os.path.exists(file.path) and file.matches(os.stat(file.path))):
            raise ValueError(f"{file.path} has changed or gone since it was loaded; load it again")
        if file not in _proofs:
            with file.open() as stream:
                needs_checksum = with_checksums and not _is_ours(stream)
                checksum = _checksum(stream) if needs_checksum else None
                _proofs[file] = {"sample": _sample(stream, file.size), "checksum": checksum}
        folder, name = os.path.split(file.path)
        path = os.path.join(os.path.realpath(folder), name)  # a hub's cache is made of links
        same_drive = pathlib.Path(path).drive == saved.drive
        paths = [pathlib.Path(os.path.relpath(path, saved.parent)).as_posix()] if same_drive else []
        records.append(
            {"paths": [*paths, path], "size": file.size, "time": file.time} | _proofs[file]
        )
    return records


def found(record: Record, folder: pathlib.Path, verify: bool, checksums: Checksums) -> KnownFile:
    """The file of a record, beside the `folder` of the linking file or where it first was."""
    paths = list(dict.fromkeys(os.path.normpath(folder / path) for path in record["paths"][:2]))
    errors = []
    for path in filter(os.path.isfile, paths):
        try:
            with blaming(f"it links to {path}"):
                return _checked(path, record, verify, checksums)
        except ValueError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    raise ValueError(f"it links to {' or '.join(paths)}, which is missing; put that file back")


def _checked(path: str, record: Record, verify: bool, checksums: Checksums) -> KnownFile:
    changed = "that file has changed since the link was saved; put the old one back"
    if os.path.getsize(path) != record["size"]:
        raise ValueError(changed)
    with open(path, "rb") as stream:
        file = KnownFile(path, os.fstat(stream.fileno()))
        if _sample(stream, file.size) != record["sample"]:
            raise ValueError(changed)
        was_touched = file.time != record["time"]
        if _is_ours(stream):
            file.unverified = checksums(stream)
            if verify or was_touched:
                file.verify()
        elif record["checksum"] is None:
            if was_touched:
                raise ValueError(f"{changed}, or copy it with its time, as `cp -p` does")
        elif (verify or was_touched) and _checksum(stream) != record["checksum"]:
            raise ValueError(changed)
    _proofs[file] = {"sample": record["sample"], "checksum": record["checksum"]}
    return file


def _is_ours(stream: BinaryIO) -> bool:
    stream.seek(0)
    return stream.read(len(layout.MAGIC)) == layout.MAGIC


def _sample(stream: BinaryIO, size: int) -> str:
    digest, last = hashlib.sha256(), max(size - _BLOCK_SIZE, 0)
    for block in range(_BLOCKS):
        stream.seek(last * block // (_BLOCKS - 1))
        digest.update(stream.read(_BLOCK_SIZE))
    return digest.hexdigest()


def _checksum(stream: BinaryIO) -> int:
    stream.seek(0)
    checksum = 0
    while chunk := stream.read(_READ_SIZE):
        checksum = zlib.crc32(chunk, checksum)
    return checksum
