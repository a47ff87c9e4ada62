"""Writing pictures: as images in the rows, or as video that is copied or encoded."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import pathlib
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from episodic.formats import writing
from episodic.formats.containers.mp4.reader import read_table
from episodic.formats.containers.mp4.table import ENTRIES
from episodic.formats.containers.mp4.writer import Mp4Writer
from episodic.primitives.arrays import INT, Array, Index
from episodic.primitives.helper_thread import run_on_every_core
from episodic.sources.columns import Column
from episodic.storage.frames.blob_store import BlobStore
from episodic.storage.frames.column import FrameColumn
from episodic.storage.frames.files import FileBlobs
from episodic.storage.frames.images import Jpeg, Png, channel_axis
from episodic.storage.frames.joined import JoinedStore
from episodic.storage.frames.tiff import Tiff
from episodic.storage.frames.video import VideoStore
from episodic.storage.frames.video_decoder import Setup, pyav

# lerobot's own settings. A key frame in every two makes any frame quick to decode.
ENCODERS = {
    "av1": ("libsvtav1", {"g": "2", "crf": "30", "preset": "12"}),
    "h264": ("libx264", {"g": "2", "crf": "30"}),
}
_SMALLEST_PICTURE = 16  # pixels on a side; a smaller array is more likely a grid of numbers
_SMALLEST_VIDEO = 64  # that SVT-AV1 takes


class Clip(NamedTuple):
    """The frames of one episode, as keys of a store in the order in which they are shown."""

    store: VideoStore
    keys: Index

    @property
    def setup(self) -> Setup:
        setup: Setup = self.store.setups[self.store.setup_numbers[self.keys[0] - 1]]
        return setup

    def add_to(self, writer: Mp4Writer) -> None:
        packets = np.sort(self.keys)
        blobs = itertools.chain.from_iterable(self.store.packets.read_in_pieces(packets))
        writer.add(blobs, self.keys.argsort(), self.store.leads[packets - 1] == 0)

    def details(self) -> dict[str, Any]:
        """For `info.json`."""
        height, width, channels = self.store.shape
        depth = dataclasses.asdict(self.store.depth) if self.store.depth else {}
        details = {
            "height": height,
            "width": width,
            "channels": channels,
            "codec": self.setup.codec,
        }
        details |= {"pix_fmt": "gray12le" if depth else "yuv420p", **depth}
        marks = {"is_depth_map": True, "depth_unit": "m"} if depth else {"is_depth_map": False}
        return {f"video.{name}": value for name, value in details.items()} | marks


def picture_shape(column: Column) -> tuple[int, ...] | None:
    """[H, W, C], if the rows are pictures."""
    shape: tuple[int, ...] = column.shape[1:]
    axis = channel_axis(shape)
    if axis is None:
        return None
    return shape if axis == 2 else (*shape[1:], shape[0])


def is_picture(column: Column) -> bool:
    """Whether an image holds each row exactly: colour or grey in uint8, or one channel of depth."""
    shape = picture_shape(column)
    if shape is None or (min(shape[:2]) < _SMALLEST_PICTURE and not _is_encoded(column)):
        return False
    return (column.dtype.name, shape[2]) in [
        ("uint8", 3),
        ("uint8", 1),
        ("uint16", 1),
        ("float32", 1),
    ]


def _is_encoded(column: Column) -> bool:
    store = getattr(column, "store", None)
    return isinstance(store, BlobStore) and store.codec in (Png(), Jpeg(), Tiff())


def pictures(column: Column, rows: Any) -> Array:
    """[K, H, W, C]"""
    frames: Array = column[rows]
    return frames if frames.shape[1:] == picture_shape(column) else frames.transpose(0, 2, 3, 1)


def images(column: Column, rows: slice) -> list[bytes]:
    """An image file for each row. Those that are stored as such are not encoded again."""
    codec = Tiff() if column.dtype == np.float32 else Png()
    is_usable = _is_encoded(column) and column.store.codec in (codec, Jpeg())
    if is_usable and column.stack_axis is None and column.keys[rows].all():
        return list(map(bytes, column.store.blobs.read(column.keys[rows])))
    frames = pictures(column, rows)
    encode, files = codec.encoder(frames.shape[1:], frames.dtype, None), [b""] * len(frames)

    def encode_one(at: int) -> None:
        files[at] = encode(frames[at].tobytes())

    run_on_every_core([functools.partial(encode_one, at) for at in range(len(frames))])
    return files


def can_be_copied(column: Column, offsets: Index) -> bool:
    """Whether each episode is whole packets of a video, which need no others."""
    if not isinstance(column, FrameColumn) or column.stack_axis is not None:
        return False
    depths = set()
    for clip in stored_clips(column, offsets):
        if clip is None:
            return False
        depths.add(clip.store.depth)
    return len(depths) == 1


def stored_clips(column: FrameColumn, offsets: Index) -> Iterator[Clip | None]:
    """Of each episode, or None for one that is not a clip."""
    for first, stop in zip(offsets[:-1].tolist(), offsets[1:].tolist()):
        store, keys = column.store, column.keys[first:stop]
        if isinstance(store, JoinedStore) and keys.all():
            part = next(store.joined_keys.by_part(keys[:1]))[0]
            keys = keys - store.joined_keys.shifts[part]
            store = store.joined_parts[part]
        yield Clip(store, keys) if isinstance(store, VideoStore) and _is_clip(store, keys) else None


def _is_clip(store: VideoStore, keys: Index) -> bool:
    packets = np.arange(keys[0], keys[0] + len(keys))
    if keys[0] < 1 or packets[-1] > store.count or not np.array_equal(np.sort(keys), packets):
        return False
    setups = store.setup_numbers[packets - 1]
    is_writable = store.setups[setups[0]].codec in ENTRIES and (setups == setups[0]).all()
    return bool(is_writable and (packets - store.leads[packets - 1] >= packets[0]).all())


def can_be_encoded(column: Column) -> bool:
    height, width, channels = picture_shape(column) or (0, 0, 0)
    has_even_sides = height % 2 == width % 2 == 0
    is_colour = column.dtype == np.uint8 and channels == 3
    return is_colour and has_even_sides and min(height, width) >= _SMALLEST_VIDEO


def encoded_clips(
    column: Column, offsets: Index, codec: str, fps: float, scratch: pathlib.Path
) -> Iterator[Clip]:
    """Each episode, encoded into the file `scratch`. A clip lasts until the next is asked for."""
    os.environ.setdefault("SVT_LOG", "1")  # or the encoder prints twenty lines for each episode
    for first, stop in zip(offsets[:-1].tolist(), offsets[1:].tolist()):
        _encode(column, first, stop, codec, fps, scratch)
        table = read_table(scratch)
        packets = FileBlobs([scratch], np.zeros(len(table.sizes), INT), *table[:2])
        store = VideoStore(packets, table.leads(), table.setups, table.setup_numbers)
        yield Clip(store, table.seconds.argsort() + 1)
    scratch.unlink()


def _encode(column: Column, first: int, stop: int, codec: str, fps: float, path: Any) -> None:
    encoder, options = ENCODERS[codec]
    with open(path, "wb") as file, pyav().open(file, "w", format="mp4") as container:
        stream = container.add_stream(
            encoder, Fraction(fps).limit_denominator(1001), options=options
        )
        context = stream.codec_context
        context.height, context.width, _ = picture_shape(column) or (0, 0, 0)
        context.pix_fmt = "yuv420p"
        for rows in writing.row_slices(column, first, stop):
            for picture in pictures(column, rows):
                frame = pyav().VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")
                container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
