"""One `save` for every format that we write."""

from __future__ import annotations

import os
import pathlib
from typing import Any

from episodic.formats.layouts import native
from episodic.formats.options import Progress
from episodic.formats.record import Format
from episodic.sources.columns import verify
from episodic.sources.episodes import Episodes


def save(
    path: str | os.PathLike[str],
    value: Any,
    format: str | None = None,
    *,
    lossy: bool = False,
    link: bool = False,
    fps: float | None = None,
    video: str | None = None,
    progress: Progress | None = None,
) -> None:
    """Write atomically: whatever happens, `path` holds the old file or the new one, whole.

    Our format, "episodic", is the default. It takes sources, samplers, metrics, arrays, generators
    and plain values, alone or in dicts and lists. The others take `Episodes`, and refuse what they
    cannot hold unless `lossy`, which warns instead.

    - `link` (ours): name mapped and lazy data, instead of copying it.
    - `fps` (LeRobot): the steps in a second.
    - `video` (LeRobot): "av1" or "h264", to compress colour pictures as video, which changes them.
    - `progress(bytes just written, bytes in all)` is called as it goes.
    """
    target = pathlib.Path(path).expanduser()
    if format is None:
        require_not_npz(target)
    record = _record_of(format)
    assert record.write is not None
    given: dict[str, Any] = {"link": link or None, "fps": fps, "video": video}
    given = {name: option for name, option in given.items() if option is not None}
    for name in given.keys() - record.write_options:
        raise ValueError(f"{name}= does not apply to the {record.name} format")
    if "lossy" in record.write_options:  # a format without it loses nothing
        given["lossy"] = lossy
    if record.writes_only_episodes and not isinstance(value, Episodes):
        raise TypeError(
            f"{record.name} holds Episodes, not a {type(value).__name__}; for a Buffer, save "
            "buffer.episodes()"
        )
    _require_replaceable(target, record.writes_folder)
    if record.writes_only_episodes:  # our own writer verifies mapped data as it goes
        for column in value.parts.columns.values():
            verify(column)
    record.write(target, value, progress or (lambda done, total: None), **given)


def _record_of(format: str | None) -> Format:
    """Our own is found without the table, which imports h5py. If that import first happens in an
    exit handler, h5py misses its own clean-up and crashes the process."""
    if format in (None, native.FORMAT.name):
        return native.FORMAT
    from episodic.formats.table import WRITABLE

    if format not in WRITABLE:
        raise ValueError(f"format must be one of {tuple(WRITABLE)}, not {format!r}")
    return WRITABLE[format]


def require_not_npz(path: pathlib.Path) -> None:
    if path.suffix.lower() == ".npz":
        raise ValueError(
            f"{path.name} is named as an npz file, but our format is HDF5; end the name in .h5, or "
            'pass format="d4rl" (--to d4rl) for an npz file with D4RL\'s keys'
        )


def _require_replaceable(path: pathlib.Path, with_folder: bool) -> None:
    if not path.exists():
        return
    if with_folder and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(
            f"{path} exists, and a folder cannot be replaced in one step; remove it first"
        )
    if not with_folder and not path.is_file():
        raise FileExistsError(f"{path} exists and is not a regular file; give a file's path")
