"""The table of an MP4 file's packets (ISO/IEC 14496-12).

An ordinary file has an index, which is all that is read here. FFmpeg tells when frames are shown
only by reading every packet, so it is asked only about the rest: fragmented or edited files.
"""

from __future__ import annotations

import os
import pathlib
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from episodic.formats.containers.mp4.table import ENTRIES, MOST_PACKETS, PacketTable
from episodic.primitives.arrays import INT, Index, offsets_of
from episodic.storage.frames.video_decoder import DECODERS, FULL_RANGE, Setup, pyav

_LARGEST_INDEX = 1 << 28  # bytes
_ENTRY_HEADER = 78  # the bytes of a sample entry before its boxes
_CODECS = {entry: codec for codec, (entry, _) in ENTRIES.items()}
_CODECS |= {b"avc3": "h264", b"hvc1": "hevc"}
_NOT_WHOLE = "it is not a whole MP4 file; get it again"

Boxes = dict[bytes, memoryview]


def read_table(path: pathlib.Path) -> PacketTable:
    """Of the first video track. A ValueError if the file is not MP4, or is cut short."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        try:
            table = _from_index(_index_of(file, size), size)
        except (struct.error, KeyError, IndexError) as error:
            raise ValueError(f"its index is damaged; get it again ({error!r})") from error
        if table is None:
            file.seek(0)
            table = table_by_ffmpeg(file)
    if not table.is_shown.any():
        raise ValueError("the video has no frames")
    if ((table.offsets < 0) | (table.offsets > size - table.sizes)).any():
        raise ValueError(f"{_NOT_WHOLE}: its index names bytes past its end")
    return table


def _index_of(file: BinaryIO, size: int) -> memoryview:
    """The content of the `moov` box."""
    at = 0
    while at + 8 <= size:
        file.seek(at)
        name, start, stop = _header(file.read(16), size - at)
        if name == b"moov":
            if stop > _LARGEST_INDEX:
                raise ValueError(f"its index has {stop:,} bytes; the most is {_LARGEST_INDEX:,}")
            file.seek(at + start)
            return memoryview(file.read(stop - start))
        at += stop
    raise ValueError(f"{_NOT_WHOLE}: it has no index")


def _header(data: bytes | memoryview, room: int) -> tuple[bytes, int, int]:
    """The name of the box that `data` begins with, and where its content starts and stops."""
    size, name = struct.unpack_from(">I4s", data)
    start, stop = (16, struct.unpack_from(">Q", data, 8)[0]) if size == 1 else (8, size or room)
    if not start <= stop <= room:
        raise ValueError(_NOT_WHOLE)
    return name, start, stop


def _children(content: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    while len(content) >= 8:
        name, start, stop = _header(content, len(content))
        yield name, content[start:stop]
        content = content[stop:]


def _boxes(content: memoryview) -> Boxes:
    return dict(_children(content))


def _from_index(index: memoryview, file_size: int) -> PacketTable | None:
    """None for a file that only FFmpeg can make sense of."""
    tracks = (_boxes(content) for name, content in _children(index) if name == b"trak")
    track = next(filter(_is_video, tracks), None)
    if track is None:
        raise ValueError("it holds no video")
    movie, media = _boxes(index), _boxes(track[b"mdia"])
    samples = _boxes(_boxes(media[b"minf"])[b"stbl"])
    entries = list(_children(samples[b"stsd"][8:]))
    sizes = _sizes(samples[b"stsz"], file_size)
    if b"mvex" in movie or not len(sizes) or any(name not in _CODECS for name, _ in entries):
        return None

    ticks = offsets_of(_expanded(samples[b"stts"], len(sizes)))[:-1]
    if b"ctts" in samples:
        ticks += _expanded(samples[b"ctts"], len(sizes))
    seconds = _edited(ticks, track, _timescale(media[b"mdhd"]), _timescale(movie[b"mvhd"]))
    if seconds is None:
        return None
    is_key_frame = np.full(len(sizes), b"stss" not in samples)
    if b"stss" in samples:
        is_key_frame[_rows(samples[b"stss"], ">u4", 1)[:, 0] - 1] = True
    offsets, setup_numbers = _places(samples, sizes)
    if ((setup_numbers < 0) | (setup_numbers >= len(entries))).any():
        raise IndexError("a packet has no sample entry")
    setups = [_setup(_CODECS[name], content) for name, content in entries]
    is_shown = np.ones(len(sizes), bool)
    return PacketTable(offsets, sizes, seconds, is_key_frame, is_shown, setup_numbers, setups)


def _is_video(track: Boxes) -> bool:
    return bytes(_boxes(track[b"mdia"])[b"hdlr"][8:12]) == b"vide"


def _rows(box: memoryview, dtype: str, columns: int) -> Index:
    """The table [count, columns] of a box that begins with its version and that count."""
    (count,) = struct.unpack_from(">I", box, 4)
    if count * columns * np.dtype(dtype).itemsize > len(box) - 8:
        raise IndexError("a table is longer than its box")
    return np.frombuffer(box, dtype, count * columns, 8).astype(INT).reshape(count, columns)


def _sizes(box: memoryview, file_size: int) -> Index:
    common, count = struct.unpack_from(">II", box, 4)
    if count > MOST_PACKETS:
        raise ValueError(f"it declares {count:,} frames, and the most is {MOST_PACKETS:,}")
    if common * count > file_size:
        raise ValueError(_NOT_WHOLE)
    return np.full(count, common, INT) if common else _rows(box[4:], ">u4", 1)[:, 0]


def _expanded(box: memoryview, count: int) -> Index:
    """A value for each packet, from a table of (repeats, value)."""
    repeats, values = _rows(box, ">i4", 2).T
    return _repeated(values, repeats, count)


def _repeated(values: Index, repeats: Index, count: int) -> Index:
    if (repeats < 0).any() or repeats.sum() != count:
        raise IndexError("its tables differ in their number of frames")
    return values.repeat(repeats)


def _places(samples: Boxes, sizes: Index) -> tuple[Index, Index]:
    """The offset and the setup of each packet. Packets lie end to end in chunks."""
    wide = b"co64" in samples
    chunk_offsets = _rows(samples[b"co64" if wide else b"stco"], ">i8" if wide else ">u4", 1)[:, 0]
    first_chunks, packets, entries = _rows(samples[b"stsc"], ">u4", 3).T
    num_chunks = len(chunk_offsets)
    rules = _repeated(
        np.arange(len(packets)), np.diff(first_chunks, append=num_chunks + 1), num_chunks
    )
    chunks = _repeated(np.arange(num_chunks), packets[rules], len(sizes))
    bytes_before = offsets_of(sizes)
    shifts = chunk_offsets - bytes_before[offsets_of(packets[rules])[:-1]]
    return bytes_before[:-1] + shifts[chunks], entries[rules][chunks] - 1


def _timescale(box: memoryview) -> int:
    ticks_in_a_second: int = struct.unpack_from(">I", box, 20 if box[0] else 12)[0]
    if ticks_in_a_second == 0:
        raise IndexError("a second has no ticks")
    return ticks_in_a_second


def _edited(ticks: Index, track: Boxes, timescale: int, movie_timescale: int) -> Any:
    """The seconds at which frames are shown, or None if an edit does more than shift them all."""
    box = _boxes(track.get(b"edts", memoryview(b""))).get(b"elst")
    if box is None:
        return ticks / timescale
    edit = struct.Struct(">Qq4x" if box[0] else ">Ii4x")
    (count,) = struct.unpack_from(">I", box, 4)
    duration, start = edit.unpack_from(box, 8)
    delay = 0
    if count == 2 and start == -1:  # the first edit is empty, and only waits
        delay, count, (duration, start) = duration, 1, edit.unpack_from(box, 8 + edit.size)
    seconds = (ticks - start) / timescale
    if count != 1 or start < 0 or seconds.min() < 0 or seconds.max() >= duration / movie_timescale:
        return None
    return seconds + delay / movie_timescale


def _setup(codec: str, entry: memoryview) -> Setup:
    width, height = struct.unpack_from(">HH", entry, 24)
    boxes = _boxes(entry[_ENTRY_HEADER:])
    extradata = bytes(boxes[ENTRIES[codec][1]])
    if boxes.get(b"colr", b"")[:4] != b"nclx":
        return Setup(codec, extradata, height, width)
    matrix, flags = struct.unpack_from(">HB", boxes[b"colr"], 8)
    return Setup(codec, extradata, height, width, matrix, full_range=flags >= 0x80)


def table_by_ffmpeg(file: BinaryIO) -> PacketTable:
    """FFmpeg is told the container and gets no name, so the file cannot lead it to any other."""
    decoders = ",".join(DECODERS.values())
    limits = {"protocol_whitelist": "none", "codec_whitelist": decoders, "enable_drefs": "0"}
    with pyav().open(file, "r", format="mp4", container_options=limits) as container:
        stream = container.streams.video[0]
        setup = _setup_of_context(stream.codec_context)
        rows = [
            (packet.pos, packet.size, packet.pts, packet.is_keyframe, not packet.is_discard)
            for packet in container.demux(stream)
            if packet.size
        ]
        tick = float(stream.time_base)
    offsets, sizes, ticks, is_key_frame, is_shown = np.array(rows, INT).reshape(-1, 5).T
    setup_numbers = np.zeros(len(rows), INT)
    return PacketTable(
        offsets, sizes, ticks * tick, is_key_frame > 0, is_shown > 0, setup_numbers, [setup]
    )


def _setup_of_context(context: Any) -> Setup:
    if context is None:
        raise ValueError(f"its codec is unknown; encode it again as one of {', '.join(DECODERS)}")
    codec = next((codec for codec in DECODERS if DECODERS[codec] == context.name), context.name)
    extradata, colors = bytes(context.extradata or b""), int(context.colorspace)
    full_range = context.color_range == FULL_RANGE
    return Setup(codec, extradata, context.height, context.width, colors, full_range)
