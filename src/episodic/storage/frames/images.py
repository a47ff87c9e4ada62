"""The codecs for pictures. A frame is [H, W], [H, W, C] or, if only that fits, [C, H, W]."""

from __future__ import annotations

import dataclasses
import functools
import io
from typing import Any

import numpy as np

from episodic.primitives.arrays import Array
from episodic.primitives.extras import needing
from episodic.storage.frames.blobs import Blob
from episodic.storage.frames.codecs import Codec, Encode

_MOST_CHANNELS = 4
_LONGEST_JPEG_SIDE = 65500
_PNG_BIT_DEPTH = 24  # the place of that byte in the file


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """The axis of a picture's channels, or None if the shape has no such axis.

    >>> channel_axis((84, 84, 3)), channel_axis((3, 84, 84)), channel_axis((84, 84))
    (2, 0, None)
    """
    if len(shape) != 3 or min(shape[0], shape[2]) > _MOST_CHANNELS:
        return None
    return 2 if shape[2] <= _MOST_CHANNELS else 0


def _picture(frame: Array) -> Array:
    """A view [H, W, C]."""
    if frame.ndim == 2:
        return frame[:, :, None]
    axis = channel_axis(frame.shape)
    if axis is None:
        raise ValueError(f"a picture has shape [H, W], [H, W, C] or [C, H, W], not {frame.shape}")
    return frame if axis == 2 else frame.transpose(1, 2, 0)


def _picture_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(_picture(np.broadcast_to(0, shape)).shape)


def _require_shape(found: tuple[int, ...], picture: Array) -> None:
    if found != picture.shape:
        raise ValueError(f"it is a picture of shape {found}, not {picture.shape}")


@dataclasses.dataclass(frozen=True)
class Png(Codec):
    """uint8 with up to four channels, or one channel of uint16 or float32. A float32 is held as
    the four bytes of an RGBA pixel, as TensorFlow Datasets holds depth."""

    tag = "png"

    def decode_into(self, blob: Blob, out: Array) -> None:
        picture = _picture(out)
        if out.dtype == np.float32 and picture.shape[2] == 1:
            picture = picture.view(np.uint8)
        image = _pillow().PngImagePlugin.PngImageFile(io.BytesIO(blob))  # reads only the header
        _require_shape((image.height, image.width, picture.shape[2]), picture)
        bits = max(8, blob[_PNG_BIT_DEPTH])
        if bits == 16 and not image.mode.startswith("I"):
            raise ValueError("a 16-bit PNG is read only if it has one channel")
        if picture.dtype != f"uint{bits}":
            raise ValueError(f"it is a PNG of uint{bits}, not {out.dtype}")
        if image.mode in ("1", "P"):
            image = image.convert("L" if image.mode == "1" else "RGBA"[: max(3, picture.shape[2])])
        pixels = np.atleast_3d(np.asarray(image))
        _require_shape(pixels.shape, picture)
        picture[...] = pixels

    def encoder(self, shape: tuple[int, ...], dtype: np.dtype[Any], base: bytes | None) -> Encode:
        channels = _picture_shape(shape)[2]
        if dtype != np.uint8 and (channels > 1 or dtype not in (np.uint16, np.float32)):
            raise ValueError("PNG takes uint8, or one channel of uint16 or float32")
        from_array = _pillow().Image.fromarray

        def encode(frame: bytes) -> bytes:
            picture = _picture(np.frombuffer(frame, dtype).reshape(shape))
            picture = picture.view(np.uint8) if dtype == np.float32 else picture
            file = io.BytesIO()
            image = from_array(picture[:, :, 0] if picture.shape[2] == 1 else picture)
            image.save(file, "PNG", compress_level=1)
            return file.getvalue()

        return encode


@dataclasses.dataclass(frozen=True)
class Jpeg(Codec):
    """uint8 with one channel or three. `fast_dct` gives the pixels that TensorFlow decodes, and
    `bgr` those of OpenCV. Bytes after the end of the picture are ignored."""

    tag = "jpeg"
    threads_pay_from = 1 << 13

    fast_dct: bool = False
    bgr: bool = False
    quality: int = dataclasses.field(default=90, compare=False)  # only for encoding

    def decode_into(self, blob: Blob, out: Array) -> None:
        picture = _picture(out)
        _require_shape(jpeg_shape(blob), picture)
        if out.dtype != np.uint8:
            raise ValueError(f"it is a JPEG of uint8, not {out.dtype}")
        buffer = picture if picture.flags.c_contiguous else None
        pixels = _simplejpeg().decode_jpeg(
            blob, self._colorspace(picture), fastdct=self.fast_dct, buffer=buffer
        )
        if buffer is None:
            picture[...] = pixels

    def encoder(self, shape: tuple[int, ...], dtype: np.dtype[Any], base: bytes | None) -> Encode:
        height, width, channels = _picture_shape(shape)
        if dtype != np.uint8 or channels not in (1, 3) or max(height, width) > _LONGEST_JPEG_SIDE:
            raise ValueError("JPEG takes uint8 pictures with one channel or three")
        encode_jpeg, subsampling = _simplejpeg().encode_jpeg, "Gray" if channels == 1 else "420"

        def encode(frame: bytes) -> bytes:
            picture = np.ascontiguousarray(_picture(np.frombuffer(frame, dtype).reshape(shape)))
            blob: bytes = encode_jpeg(
                picture, self.quality, self._colorspace(picture), subsampling, fastdct=False
            )
            return blob

        return encode

    def _colorspace(self, picture: Array) -> str:
        if picture.shape[2] == 1:
            return "GRAY"
        return "BGR" if self.bgr else "RGB"


def jpeg_shape(blob: Blob) -> tuple[int, int, int]:
    """The [H, W, C] that a JPEG file declares."""
    height, width, colorspace, _ = _simplejpeg().decode_jpeg_header(blob)
    return height, width, 1 if colorspace == "Gray" else 3


@functools.cache
def _pillow() -> Any:
    with needing("png"):
        import PIL.Image
        import PIL.PngImagePlugin
    return PIL


@functools.cache
def _simplejpeg() -> Any:
    with needing("jpeg"):
        import simplejpeg
    return simplejpeg
