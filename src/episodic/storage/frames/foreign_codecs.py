"""The codecs of other people's datasets, which are only ever decoded."""

from __future__ import annotations

import dataclasses
import functools
import struct
import zlib
from typing import Any

import numpy as np

from episodic.primitives.arrays import Array
from episodic.primitives.extras import needing
from episodic.storage.frames.blobs import Blob
from episodic.storage.frames.codecs import Codec, Raw
from episodic.storage.frames.images import Jpeg, Png, jpeg_shape

_PNG_START, _JPEG_START = b"\x89PNG", b"\xff\xd8"
_PNG_HEADER = struct.Struct(">16xIIxB")  # the width, the height and the kind of colour
_PNG_CHANNELS = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}
_PNG, _TENSORFLOW_JPEG = Png(), Jpeg(fast_dct=True)

BLOSC_HEADER = struct.Struct("<2xBxIII")  # flags, and the bytes decoded, of a block, and encoded
_BLOSC_DECODED_SIZE = slice(4, 8)
_BLOSC_IS_UNCOMPRESSED = 2

_JPEG2000_SIZE_MARKER = b"\xff\x4f\xff\x51"
_JPEG2000_SIZE = struct.Struct(">8xII24xH")  # the width, the height and the channels


def picture_shape(blob: Blob) -> tuple[int, int, int]:
    """The [H, W, C] that a PNG or JPEG file declares."""
    if blob[:4] == _PNG_START and len(blob) >= _PNG_HEADER.size:
        width, height, colour = _PNG_HEADER.unpack_from(blob)
        return height, width, _PNG_CHANNELS.get(colour, 0)
    if blob[:2] != _JPEG_START:
        raise ValueError(f"a picture begins with {bytes(blob[:8])!r}, so it is no PNG or JPEG")
    return jpeg_shape(blob)


@dataclasses.dataclass(frozen=True)
class Picture(Codec):
    """PNG or JPEG, as each blob's first bytes say, with the pixels that TensorFlow decodes.
    As there, a frame of three channels may be stored in gray, or with an alpha that is dropped."""

    tag = "picture"
    threads_pay_from = Jpeg.threads_pay_from

    def decode_into(self, blob: Blob, out: Array) -> None:
        channels = picture_shape(blob)[2]
        codec = _PNG if blob[:4] == _PNG_START else _TENSORFLOW_JPEG
        if out.shape[2:] != (3,) or channels not in (1, 4):
            codec.decode_into(blob, out)
            return
        pixels = np.empty((*out.shape[:2], channels), out.dtype)
        codec.decode_into(blob, pixels)
        out[...] = pixels[:, :, :3]


@dataclasses.dataclass(frozen=True)
class Deflate(Codec):
    """A zlib or a gzip stream."""

    tag = "deflate"

    def decode_into(self, blob: Blob, out: Array) -> None:
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either header
        data = inflater.decompress(blob, out.nbytes + 1)
        if not inflater.eof:
            raise ValueError(f"it is cut short, or holds more than {out.nbytes:,} bytes")
        Raw().decode_into(data, out)


@dataclasses.dataclass(frozen=True)
class Blosc(Codec):
    """A header, the place of each block, and blocks that were compressed one by one."""

    tag = "blosc"

    def decode_into(self, blob: Blob, out: Array) -> None:
        checked_blosc_header(blob, len(blob), out.nbytes)
        _numcodecs().blosc.decompress(blob, out.reshape(-1).view(np.uint8))

    def decode_part(self, blob: Blob, nbytes: int, start: int, stop: int) -> Array:
        """Those uint8 of the `nbytes` that the blob holds. Only their blocks are decoded, by
        showing the library a header that lists no others."""
        flags, block_size = checked_blosc_header(blob, len(blob), nbytes)
        if flags & _BLOSC_IS_UNCOMPRESSED:
            return np.frombuffer(blob, np.uint8, stop - start, BLOSC_HEADER.size + start)
        # The library wants at least one block of full size, and the last may be shorter.
        first = max(0, min(start // block_size, nbytes // block_size - 1))
        end = -(-stop // block_size)
        part = np.empty(min(end * block_size, nbytes) - first * block_size, np.uint8)
        listing = bytearray(blob)
        listing[_BLOSC_DECODED_SIZE] = part.nbytes.to_bytes(4, "little")
        places = np.frombuffer(listing, "<i4", end, BLOSC_HEADER.size)
        places[: end - first] = places[first:].copy()
        _numcodecs().blosc.decompress(listing, part)
        return part[start - first * block_size : stop - first * block_size]


def checked_blosc_header(start: Blob, size: int, nbytes: int) -> tuple[int, int]:
    """The flags and the size of a block, from the start of a blob of `size` bytes that should hold
    `nbytes`. The library trusts the sizes in the header, so they are checked."""
    if len(start) < BLOSC_HEADER.size:
        raise ValueError("it is cut short; download or copy it again")
    flags, decoded, block_size, encoded = BLOSC_HEADER.unpack_from(start)
    if encoded != size or block_size == 0:
        raise ValueError("it is cut short or damaged; download or copy it again")
    if decoded != nbytes:
        raise ValueError(f"it holds {decoded:,} bytes, not {nbytes:,}")
    return flags, block_size


@dataclasses.dataclass(frozen=True)
class JpegXl(Codec):
    tag = "jpegxl"

    def decode_into(self, blob: Blob, out: Array) -> None:
        _imagecodecs().jpegxl_decode(blob, out=out, numthreads=1)  # it compares the sizes first


@dataclasses.dataclass(frozen=True)
class Jpeg2000(Codec):
    tag = "jpeg2000"

    def decode_into(self, blob: Blob, out: Array) -> None:
        marker = bytes(blob).index(_JPEG2000_SIZE_MARKER)
        width, height, channels = _JPEG2000_SIZE.unpack_from(blob, marker)
        if height * width * channels != out.size:
            raise ValueError(f"it is a picture of shape {height, width, channels}, not {out.shape}")
        _imagecodecs().jpeg2k_decode(blob, out=out, numthreads=1)


@functools.cache
def _numcodecs() -> Any:
    with needing("zarr"):
        import numcodecs.blosc
    return numcodecs


@functools.cache
def _imagecodecs() -> Any:
    with needing("zarr"):
        import imagecodecs
    return imagecodecs
