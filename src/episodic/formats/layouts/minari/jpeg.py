"""Arrays that Minari stored as one JPEG file in each row."""

from __future__ import annotations

import io
import math

import numpy as np

from episodic.formats.layouts.minari.spaces import Space
from episodic.formats.options import LoadOptions
from episodic.formats.stored import Rows, Stored
from episodic.primitives.arrays import Array
from episodic.primitives.extras import needing

_SIGNATURE = b"\xff\xd8\xff\xe0\x00\x10JFIF"


def decoded(array: Stored, space: Space | None, options: LoadOptions) -> Stored:
    """The array in the shape of its space, if that is an image's and the stored rows have another.

    Minari 0.5.3 also made JPEG files of other uint8 arrays, such as a console's memory. That
    changed their values, so they are refused.
    """
    if not (array.dtype.hasobject or array.dtype == np.uint8):
        return array
    shape = tuple(space.get("shape", ())) if space and space.get("dtype") == "uint8" else None
    if array.shape[1:] == shape:
        return array
    if shape is not None and len(shape) > 1:
        return _Jpegs(array, shape)
    if _starts_as_jpeg(array, options):
        raise ValueError(
            f"{array.name} is not declared as an image, but Minari stored it as JPEG, which loses "
            "its values; leave it out with fields=, or collect it again with Minari 0.5.4 or later"
        )
    return array


def _starts_as_jpeg(array: Stored, options: LoadOptions) -> bool:
    has_rows_of_bytes = len(array.shape) == 2 or getattr(array, "vlen", None) == np.uint8
    if not has_rows_of_bytes or array.shape[:1] in ((), (0,)):
        return False
    return bytes(
        LoadOptions(max_bytes=options.max_bytes).read_one(Rows(array, [(0, 1)]))[0]
    ).startswith(_SIGNATURE)


class _Jpegs(Stored):
    def __init__(self, files: Stored, shape: tuple[int, ...]) -> None:
        if not all(isinstance(size, int) and size > 0 for size in shape):
            raise ValueError(f"the space of {files.name} has the shape {shape}")
        self._files, self.name = files, files.name
        self.shape, self.dtype = (*files.shape[:1], *shape), np.dtype(np.uint8)

    @property
    def nbytes(self) -> int:
        return max(math.prod(self.shape), self._files.nbytes)

    def read_into(self, out: Array) -> None:
        with needing("jpeg"):
            from PIL import Image
        for frame, file in zip(out, self._files.read()):
            with Image.open(io.BytesIO(file.tobytes()), formats=["JPEG"]) as image:
                if (image.height, image.width) != frame.shape[:2]:
                    raise ValueError(
                        f"a frame is {image.size}, but its space has shape {frame.shape}"
                    )
                frame[...] = np.asarray(image).reshape(frame.shape)
