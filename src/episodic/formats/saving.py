"""One `save` for every format that we write."""

from __future__ import annotations

import os
import pathlib
from collections.abc import Callable
from typing import Any

from episodic.formats.native import writer
from episodic.formats.writers import d4rl, minari
from episodic.sources.episodes import Episodes

FORMATS = ("episodic", "d4rl", "minari")


def save(
    path: str | os.PathLike[str],
    value: Any,
    format: str = "episodic",
    *,
    lossy: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Write atomically: whatever happens, `path` holds the old file or the new one, whole.

    Our format takes sources, samplers, metrics, arrays, generators and plain values, alone or in
    dicts and lists. "d4rl" and "minari" take `Episodes`, and refuse what they cannot hold unless
    `lossy`, which warns instead. `progress(bytes just written, bytes in all)` is called as it goes.
    """
    if format not in FORMATS:
        raise ValueError(f"format must be one of {FORMATS}, not {format!r}")
    target, progress = pathlib.Path(path).expanduser(), progress or (lambda done, total: None)
    if format != "minari" and target.exists() and not target.is_file():
        raise FileExistsError(f"{target} exists and is not a regular file; give a file's path")
    if format == "episodic":
        writer.write(target, value, progress)
    elif isinstance(value, Episodes):
        (d4rl if format == "d4rl" else minari).write(target, value, lossy, progress)
    else:
        raise TypeError(
            f"{format} holds Episodes, not a {type(value).__name__}; for a Buffer, save "
            "buffer.episodes()"
        )
