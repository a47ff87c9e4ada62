"""An MP4 file made of packets that are already encoded, so that no frame changes."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np

from episodic.formats.containers.mp4.table import ENTRIES
from episodic.primitives.arrays import Index
from episodic.storage.frames.blobs import Blob
from episodic.storage.frames.video_decoder import UNSPECIFIED_MATRIX, Setup

_ONE = 1 << 16  # in the format's fixed-point numbers
_UPRIGHT = struct.pack(">9I", _ONE, 0, 0, 0, _ONE, 0, 0, 0, 1 << 30)
_VERSION_0, _VERSION_1 = bytes(4), b"\1\0\0\0"  # version 1 has times of 64 bits
_UNDETERMINED_LANGUAGE = 0x55C4
_LONG_HEADER = struct.Struct(">I4sQ")


class Mp4Writer:
    """One video track at a constant rate, in an open binary file. Call `finish` at the end."""

    def __init__(self, file: Any, setup: Setup, fps: float) -> None:
        self._file, self.setup = file, setup
        rate = Fraction(fps).limit_denominator(10_000)
        self._timescale, self._frame_ticks = rate.numerator, rate.denominator
        self._sizes: list[int] = []
        self._places: list[Index] = []
        self._key_frames: list[Index] = []
        file.write(_box(b"ftyp", b"isom", struct.pack(">I", 512), b"isom", b"iso2", b"mp41"))
        self._data_start = file.tell() + _LONG_HEADER.size
        file.write(bytes(_LONG_HEADER.size))

    @property
    def num_frames(self) -> int:
        return len(self._sizes)

    def add(self, packets: Iterable[Blob], places: Index, is_key_frame: Any) -> None:
        """Packets in the order of decoding, with the place [P] of each in the order of showing."""
        self._places.append(self.num_frames + places)
        self._key_frames.append(self.num_frames + np.flatnonzero(is_key_frame))
        for packet in packets:
            self._file.write(packet)
            self._sizes.append(len(packet))

    def finish(self) -> None:
        self._file.write(self._index())
        self._file.seek(self._data_start - _LONG_HEADER.size)
        self._file.write(_LONG_HEADER.pack(1, b"mdat", _LONG_HEADER.size + sum(self._sizes)))

    def _index(self) -> bytes:
        # No frame may be shown before it is decoded, so all are delayed, and an edit undoes that.
        delays = (np.concatenate(self._places) - np.arange(self.num_frames)) * self._frame_ticks
        shift = -int(delays.min())
        duration = self.num_frames * self._frame_ticks
        times = _VERSION_1 + struct.pack(">16xIQ", self._timescale, duration)
        edit = _box(b"elst", _VERSION_1, struct.pack(">IQqI", 1, duration, shift, _ONE))
        in_this_file = _box(b"dref", _VERSION_0, struct.pack(">I", 1), _box(b"url ", b"\0\0\0\1"))
        media = _box(
            b"mdia",
            _box(b"mdhd", times, struct.pack(">H2x", _UNDETERMINED_LANGUAGE)),
            _box(b"hdlr", _VERSION_0, struct.pack(">4x4s13x", b"vide")),
            _box(
                b"minf",
                _box(b"vmhd", b"\0\0\0\1", bytes(8)),
                _box(b"dinf", in_this_file),
                self._samples(delays + shift),
            ),
        )
        size = struct.pack(">II", self.setup.width * _ONE, self.setup.height * _ONE)
        enabled = b"\1\0\0\3"
        track = _box(b"tkhd", enabled, struct.pack(">16xI4xQ16x", 1, duration), _UPRIGHT, size)
        speed_and_volume, next_track = struct.pack(">IH10x", _ONE, 256), struct.pack(">24xI", 2)
        return _box(
            b"moov",
            _box(b"mvhd", times, speed_and_volume, _UPRIGHT, next_track),
            _box(b"trak", track, _box(b"edts", edit), media),
        )

    def _samples(self, delays: Index) -> bytes:
        """All the packets are one chunk."""
        count = self.num_frames
        return _box(
            b"stbl",
            _box(b"stsd", _VERSION_0, struct.pack(">I", 1), _sample_entry(self.setup)),
            _table(b"stts", [[count, self._frame_ticks]]),
            _table(b"ctts", np.column_stack([np.ones_like(delays), delays])) * bool(delays.any()),
            _table(b"stss", np.concatenate(self._key_frames) + 1),
            _table(b"stsc", [[1, count, 1]]),
            _table(b"stsz", self._sizes, before=bytes(4)),
            _table(b"stco", [self._data_start]),
        )


def _sample_entry(setup: Setup) -> bytes:
    name, extradata_name = ENTRIES[setup.codec]
    dpi, frames_in_a_packet, bits = 72 * _ONE, 1, 24
    fields = struct.pack(
        ">6xH16xHHII4xH32xHh", 1, setup.width, setup.height, dpi, dpi, frames_in_a_packet, bits, -1
    )
    boxes = [_box(extradata_name, setup.extradata)]
    if setup.full_range or setup.color_matrix != UNSPECIFIED_MATRIX:
        colors = (UNSPECIFIED_MATRIX, UNSPECIFIED_MATRIX, setup.color_matrix, setup.full_range << 7)
        boxes.append(_box(b"colr", b"nclx", struct.pack(">HHHB", *colors)))
    return _box(name, fields, *boxes)


def _table(name: bytes, rows: Any, before: bytes = b"") -> bytes:
    count = struct.pack(">I", len(rows))
    return _box(name, _VERSION_0, before, count, np.asarray(rows).astype(">u4").tobytes())


def _box(name: bytes, *parts: bytes) -> bytes:
    return b"".join([struct.pack(">I4s", 8 + sum(map(len, parts)), name), *parts])
