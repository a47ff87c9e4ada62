"""The codec for depth maps that LeRobot stores as images."""

from __future__ import annotations

import dataclasses
import io
from typing import Any

import numpy as np

from episodic.primitives.arrays import Array
from episodic.primitives.extras import needing
from episodic.storage.frames.blobs import Blob
from episodic.storage.frames.codecs import Codec, Encode


@dataclasses.dataclass(frozen=True)
class Tiff(Codec):
    """[H, W, 1] of uint16 or float32."""

    tag = "tiff"

    def decode_into(self, blob: Blob, out: Array) -> None:
        with needing("png"):
            from PIL.TiffImagePlugin import TiffImageFile
        image = TiffImageFile(io.BytesIO(blob))  # reads only the header
        if (image.height, image.width, 1) != out.shape:
            raise ValueError(f"it is a picture of {image.height} x {image.width}, not {out.shape}")
        np.copyto(out, np.asarray(image).reshape(out.shape), casting="equiv")

    def encoder(self, shape: tuple[int, ...], dtype: np.dtype[Any], base: bytes | None) -> Encode:
        if shape[2:] != (1,) or dtype not in (np.uint16, np.float32):
            raise ValueError("TIFF takes [H, W, 1] of uint16 or float32")
        with needing("png"):
            from PIL.Image import fromarray

        def encode(frame: bytes) -> bytes:
            file = io.BytesIO()
            fromarray(np.frombuffer(frame, dtype).reshape(shape[:2])).save(file, "TIFF")
            return file.getvalue()

        return encode
