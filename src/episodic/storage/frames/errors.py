"""The error for a frame that cannot be decoded."""

from __future__ import annotations

from typing import Any

from episodic.formats.errors import FormatError, printable


class FrameError(FormatError):
    """The frame with this `key` is damaged or missing. `place` says where it is used."""

    def __init__(self, key: int, cause: str, place: str | None = None) -> None:
        self.key, self.cause, self.place = int(key), cause, place
        super().__init__(printable(f"{place or f'frame {key}'} does not decode: {cause}"))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrameError, (self.key, self.cause, self.place)
