"""What a codec does, the table of codecs, and the two that take frames of any kind."""

from __future__ import annotations

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import numpy as np

from episodic.primitives.arrays import Array
from episodic.primitives.extras import needing
from episodic.storage.frames.blobs import Blob

Decode: TypeAlias = Callable[[Blob, Array], None]
Encode: TypeAlias = Callable[[bytes], bytes]

# Saved files name a codec by its tag, so a tag never changes. Each has its module in this package.
_CODECS = {
    "raw": ("codecs", "Raw"),
    "zstd": ("codecs", "Zstd"),
    "png": ("images", "Png"),
    "jpeg": ("images", "Jpeg"),
    "picture": ("foreign_codecs", "Picture"),
    "deflate": ("foreign_codecs", "Deflate"),
    "blosc": ("foreign_codecs", "Blosc"),
    "jpegxl": ("foreign_codecs", "JpegXl"),
    "jpeg2000": ("foreign_codecs", "Jpeg2000"),
    "tiff": ("tiff", "Tiff"),
}


@dataclasses.dataclass(frozen=True)
class Codec:
    """A subclass is a frozen dataclass with a line in the table above, and writes `decode_into`.

    Its fields are saved, so they are plain data. Equal codecs decode a blob to the same frame.
    """

    tag: ClassVar[str]
    uses_bases: ClassVar[bool] = False
    threads_pay_from: ClassVar[int] = 1 << 14  # the bytes of a decoded frame

    def decode_into(self, blob: Blob, out: Array) -> None:
        """Fill `out`, one contiguous frame, or raise any exception. Any thread may call it.

        A size that the blob declares must be compared with `out` before memory is given to it.
        """
        raise NotImplementedError

    def decoder(self, base: Array | None) -> Decode:
        """`decode_into`, for one thread and for blobs with this base."""
        return self.decode_into

    def encoder(self, shape: tuple[int, ...], dtype: np.dtype[Any], base: bytes | None) -> Encode:
        """What turns a frame's bytes into a blob. A ValueError if such frames do not fit."""
        raise NotImplementedError


def codec_from(tag: str, options: dict[str, Any]) -> Codec:
    if tag not in _CODECS:
        raise ValueError(f"its frames have the unknown codec {tag!r}; upgrade episodic")
    module, name = _CODECS[tag]
    codec: Codec = getattr(importlib.import_module(f"{__package__}.{module}"), name)(**options)
    return codec


@dataclasses.dataclass(frozen=True)
class Raw(Codec):
    """The frame's own bytes."""

    tag = "raw"
    threads_pay_from = 1 << 20

    def decode_into(self, blob: Blob, out: Array) -> None:
        _require_size(len(blob), out)
        out.data.cast("B")[:] = blob

    def encoder(self, shape: tuple[int, ...], dtype: np.dtype[Any], base: bytes | None) -> Encode:
        return bytes


@dataclasses.dataclass(frozen=True)
class Zstd(Codec):
    """Zstandard at level 1. A recent frame as the base, which Zstandard calls a raw-content
    dictionary, makes the frames of a game up to four times as small."""

    tag = "zstd"
    uses_bases = True
    threads_pay_from = 1 << 16

    def decode_into(self, blob: Blob, out: Array) -> None:
        self.decoder(None)(blob, out)

    def decoder(self, base: Array | None) -> Decode:
        decompress = self.decompressor(None if base is None else base.tobytes())

        def decode_into(blob: Blob, out: Array) -> None:
            _require_size(_zstandard().frame_content_size(blob), out)
            out.data.cast("B")[:] = decompress(blob)

        return decode_into

    def decompressor(self, base: bytes | None) -> Callable[[Blob], bytes]:
        """It trusts the size that a blob declares, so compare `declared_sizes` first."""
        decompressor = _zstandard().ZstdDecompressor(None if base is None else _dictionary(base))
        decompress: Callable[[Blob], bytes] = decompressor.decompress
        return decompress

    def declared_sizes(self, blobs: list[Blob]) -> set[int]:
        return set(map(_zstandard().frame_content_size, blobs))

    def encoder(self, shape: tuple[int, ...], dtype: np.dtype[Any], base: bytes | None) -> Encode:
        dictionary = None if base is None else _dictionary(base)
        compress = _zstandard().ZstdCompressor(1, dictionary).compress
        # Its result keeps the memory of the worst case, so it is copied.
        return lambda frame: memoryview(compress(frame)).tobytes()


@functools.cache
def _zstandard() -> Any:
    with needing("zstd"):
        import zstandard
    return zstandard


def _dictionary(frame: bytes) -> Any:
    return _zstandard().ZstdCompressionDict(frame, _zstandard().DICT_TYPE_RAWCONTENT)


def _require_size(size: int, out: Array) -> None:
    if size != out.nbytes:
        raise ValueError(f"it holds {size:,} bytes, not the {out.nbytes:,} of shape {out.shape}")
