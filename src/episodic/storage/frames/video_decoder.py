"""Decoding packets of video with FFmpeg, through PyAV. No container and no file is involved."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from episodic.primitives.arrays import Array
from episodic.primitives.extras import needing
from episodic.storage.frames.blobs import Blob

# A file names its codec, so only these of FFmpeg's decoders are ever run.
DECODERS = {"av1": "libdav1d", "h264": "h264", "hevc": "hevc", "vp9": "vp9", "mpeg4": "mpeg4"}
UNSPECIFIED_MATRIX = 2
FULL_RANGE = 2  # as FFmpeg numbers it
_ROOM_FOR_PADDING = 512  # pixels that a codec may add to each side
_MOST_IDLE = 16


@dataclasses.dataclass(frozen=True)
class Setup:
    """What a decoder must know before the first packet. `color_matrix` is H.273's number."""

    codec: str
    extradata: bytes
    height: int
    width: int
    color_matrix: int = UNSPECIFIED_MATRIX
    full_range: bool = False

    def __post_init__(self) -> None:
        if self.codec not in DECODERS:
            raise ValueError(
                f"its codec is {self.codec!r}; encode it again as one of {', '.join(DECODERS)}"
            )


@functools.cache
def pyav() -> Any:
    with needing("video"):
        import av
    return av


class Decoder:
    """One thread's decoder. It keeps its place, so a later read can go on from where it stopped.

    A packet and the frame that it holds have the same key. It starts no thread, so a forked child
    can use the ones that it inherits.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._context = pyav().CodecContext.create(DECODERS[setup.codec], "r")
        self._context.thread_count = 1
        self._context.extradata = setup.extradata or None
        self._context.height, self._context.width = setup.height, setup.width
        if setup.color_matrix != UNSPECIFIED_MATRIX:
            self._context.colorspace = setup.color_matrix
        if setup.full_range:
            self._context.color_range = FULL_RANGE
        most_pixels = (setup.height + _ROOM_FOR_PADDING) * (setup.width + _ROOM_FOR_PADDING)
        self._context.options = {"max_pixels": str(most_pixels)}
        self._converter = pyav().video.reformatter.VideoReformatter()
        self._owner: object = None
        self.first_key = 0
        self.next_key: int | None = None  # None once it has been drained
        self._inside: set[int] = set()  # fed, and yet to come out
        self._ready: dict[int, Any] = {}  # come out, and yet to be taken

    @property
    def is_finished(self) -> bool:
        return self.next_key is None and not self._ready

    def restart(self, owner: object, first_key: int) -> None:
        """Get ready for the packets of `owner`, from a key frame on."""
        if self._owner is not None:
            self._context.flush_buffers()
        self._owner, self.first_key, self.next_key = owner, first_key, first_key
        self._inside, self._ready = set(), {}

    def can_reach(self, owner: object, first_key: int, keys: Collection[int]) -> bool:
        """Whether it gets to frames that need the packets from `first_key` on without a restart."""
        if owner is not self._owner or first_key < self.first_key:
            return False
        next_key = self.next_key or 0
        return all(
            key in self._ready or key in self._inside or first_key <= next_key <= key
            for key in keys
        )

    def feed(self, blob: Blob) -> None:
        """Decode the packet `next_key`. Its frame may come out some packets later."""
        assert self.next_key is not None
        if len(blob) == 0:  # FFmpeg would take it for the end
            raise ValueError("a packet of the video is empty")
        packet = pyav().Packet(len(blob))  # this adds the padding that decoders read into
        packet.update(blob)
        packet.pts = self.next_key
        self._inside.add(self.next_key)
        self.next_key += 1
        self._ready |= {frame.pts: frame for frame in self._context.decode(packet)}

    def drain(self) -> None:
        """Make every frame come out. Nothing more can be fed until a restart."""
        self._ready |= {frame.pts: frame for frame in self._context.decode(None)}
        self._inside, self.next_key = set(), None

    def take(self, last_key: int) -> Iterator[tuple[int, Any]]:
        """The keys and frames that have come out, up to `last_key`. Later ones wait for a read."""
        for key in [key for key in self._ready if key <= last_key]:
            self._inside.discard(key)
            yield key, self._ready.pop(key)

    def pixels(self, frame: Any, depth: bool) -> Array:
        """A view [H, W, 3] of red, green and blue, or [H, W, 1] of the 12-bit codes of depth."""
        height, width = self.setup.height, self.setup.width
        if (frame.height, frame.width) != (height, width):
            raise ValueError(f"it is {frame.height} x {frame.width}, not {height} x {width}")
        name, dtype, channels = ("gray12le", "<u2", 1) if depth else ("rgb24", "u1", 3)
        plane = self._converter.reformat(frame, format=name, **_one_thread()).planes[0]
        lines = np.frombuffer(plane, dtype).reshape(height, -1)
        return lines[:, : width * channels].reshape(height, width, channels)


@functools.cache
def _one_thread() -> dict[str, int]:
    """Recent releases of PyAV convert colours on several threads unless told not to."""
    about = pyav().video.reformatter.VideoReformatter.reformat.__doc__ or ""
    return {"threads": 1} if "threads" in about else {}


_idle: collections.deque[Decoder] = collections.deque(maxlen=_MOST_IDLE)


@contextlib.contextmanager
def decoder_for(
    setup: Setup, owner: object, first_key: int, keys: Collection[int]
) -> Iterator[Decoder]:
    """A decoder that is on its way to these frames, or else one at `first_key`.

    Each operation on the deque is atomic, so there is no lock to be caught by a fork or an
    interrupt. A decoder that met an exception is not used again.
    """
    fitting = [decoder for decoder in reversed(_idle.copy()) if decoder.setup == setup]
    on_the_way = [decoder for decoder in fitting if decoder.can_reach(owner, first_key, keys)]
    finished = [decoder for decoder in fitting if decoder.is_finished]
    # One that stopped part of the way is taken only when there is no room for another.
    unfinished = fitting[-1:] if len(_idle) == _MOST_IDLE else []
    decoder = next(filter(_claim, on_the_way + finished + unfinished), None) or Decoder(setup)
    if not decoder.can_reach(owner, first_key, keys):
        decoder.restart(owner, first_key)
    yield decoder
    _idle.append(decoder)


def _claim(decoder: Decoder) -> bool:
    try:
        _idle.remove(decoder)
    except ValueError:  # another thread has it
        return False
    return True
