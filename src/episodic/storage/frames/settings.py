"""How a field's frames are to be stored."""

from __future__ import annotations

import numbers

from episodic.primitives.checks import whole_number
from episodic.primitives.state import Saveable, State

_CODECS = (None, "zstd", "png", "jpeg")


class Frames(Saveable):
    """Stores a field as frames, for `Buffer(frames=...)` and `Episodes.with_frames`.

    `codec` is None (not compressed), "zstd", "png" or "jpeg". Only "jpeg" loses anything, and
    `quality`, from 1 to 100, says how little; it is 90 by default. With `stack_axis`, each value
    is a stack of frames along that axis, and a frame that the last stack held is not stored again.

    >>> Frames("zstd", stack_axis=0)
    Frames('zstd', stack_axis=0)
    """

    def __init__(
        self, codec: str | None = None, stack_axis: int | None = None, quality: int | None = None
    ) -> None:
        if codec not in _CODECS:
            raise ValueError(f'codec must be None, "zstd", "png" or "jpeg", not {codec!r}')
        if isinstance(stack_axis, bool) or not isinstance(stack_axis, numbers.Integral | None):
            raise ValueError(f"stack_axis must be None or an axis, such as 0, not {stack_axis!r}")
        if quality is not None and codec != "jpeg":
            raise ValueError(f'quality is only for "jpeg"; leave it out, as {codec!r} is exact')
        if quality is not None and whole_number("quality", quality) > 100:
            raise ValueError(f"quality must be from 1 to 100, not {quality!r}")
        self.codec = codec
        self.stack_axis = None if stack_axis is None else int(stack_axis)
        self.quality = None if quality is None else int(quality)

    def __repr__(self) -> str:
        options = {"stack_axis": self.stack_axis, "quality": self.quality}
        given = [f"{name}={value}" for name, value in options.items() if value is not None]
        return f"Frames({', '.join([repr(self.codec), *given])})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Frames) and self.state() == other.state()

    def __hash__(self) -> int:
        return hash((self.codec, self.stack_axis, self.quality))

    def state(self) -> State:
        return {"codec": self.codec, "stack_axis": self.stack_axis, "quality": self.quality}

    def __setstate__(self, state: State) -> None:
        Frames.__init__(self, state["codec"], state["stack_axis"], state["quality"])
