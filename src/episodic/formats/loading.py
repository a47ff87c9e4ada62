"""One `load` for every format, which it tells from the content."""

from __future__ import annotations

import errno
import json
import os
import pathlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from episodic.formats.errors import blaming
from episodic.primitives.checks import checked_names

if TYPE_CHECKING:
    from episodic.formats.intake import Intake

_OPTIONS = {
    "episodic": ("mmap", "verify"),
    "d4rl": ("split", "max_episode_steps"),
    "minari": (),
    "robomimic": ("mask",),
    "ogbench": (),
    "dreamer": (),
}
FORMATS = tuple(_OPTIONS)


def load(
    path: str | os.PathLike[str],
    format: str | None = None,
    *,
    fields: Iterable[str] | None = None,
    split: Any = None,
    max_episode_steps: int | None = None,
    mask: str | None = None,
    mmap: bool = False,
    verify: bool = False,
    max_bytes: float | None = None,
) -> Any:
    """`Episodes` from a dataset, or whatever `save` was given.

    - `format`: "episodic", "d4rl", "minari", "robomimic", "ogbench" or "dreamer".
    - `fields`: the names or paths to read. The flags are always kept.
    - `split` (D4RL): "timeouts", or a boolean array of episode ends, instead of both flags.
    - `max_episode_steps` (D4RL): also cut by count, restarting at each end.
    - `mask` (robomimic): only the demonstrations of this mask.
    - `mmap` (ours): map datasets' fields. Their checksums are then checked only with `verify`.
    - `max_bytes`: refuse a file that declares more than this; by default, the size of memory.

    A file that cannot be read as it should raises `FormatError`. No code in a file is ever run.
    """
    from episodic.formats.intake import Intake

    intake = Intake(None if fields is None else list(checked_names("fields", fields)))
    if max_bytes is not None:
        intake.max_bytes = max_bytes
    given = {"split": split, "max_episode_steps": max_episode_steps, "mask": mask}
    return read(path, format, intake, **given, mmap=mmap or None, verify=(mmap and verify) or None)


def read(path: str | os.PathLike[str], format: str | None, intake: Intake, **options: Any) -> Any:
    """`load`, for a caller that sets up the intake itself. Options that are None are not given."""
    if format not in (None, *FORMATS):
        raise ValueError(f"format must be one of {FORMATS}, not {format!r}")
    given = pathlib.Path(path).expanduser()
    if not given.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
    with blaming(os.fspath(path)):
        return _read(given, format, intake, {k: v for k, v in options.items() if v is not None})


def is_native(path: str | os.PathLike[str]) -> bool:
    from episodic.formats.native.layout import MAGIC

    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def _read(path: pathlib.Path, format: str | None, intake: Intake, options: dict[str, Any]) -> Any:
    import h5py

    from episodic.formats.containers import hdf5, npz
    from episodic.formats.native import reader
    from episodic.formats.readers import d4rl, dreamer, minari, ogbench, robomimic

    def settle(found: str | None, possible: tuple[str, ...], keys: Iterable[Any] = ()) -> str:
        intake.format = format or found or ""
        if not intake.format:
            listed = ", ".join(sorted(map(str, keys))[:12]) or "none"
            raise ValueError(
                f"its layout is unknown, and none of {FORMATS}; its keys are: {listed}"
            )
        if intake.format not in possible:
            raise ValueError(
                f"it is not in the {format} format" + (f", but looks like {found}" if found else "")
            )
        for name in options.keys() - _OPTIONS[intake.format]:
            hint = "; run `episodic convert` first" if name == "mmap" else ""
            raise ValueError(f"{name}= does not apply to the {intake.format} format{hint}")
        return intake.format

    path = _minari_main_file(path) or path
    if path.is_dir():
        files = [file for file in path.glob("*.npz") if not file.name.startswith(".")]
        if not files:
            raise ValueError(
                "the folder holds neither Minari's data/main_data.hdf5 nor npz episodes"
            )
        settle("dreamer", ("dreamer",))
        return dreamer.read(files, intake)
    if not path.is_file():
        raise ValueError("it is not a regular file")
    if is_native(path):
        settle("episodic", ("episodic",))
        return reader.read(path, intake, **options)

    with open(path, "rb") as stream:
        start = stream.read(32)
    if start.startswith(b"PK"):
        arrays = npz.arrays(path)
        keys = {name[0] for name in arrays}
        flat = "d4rl" if "rewards" in keys else "ogbench"
        found = flat if "observations" in keys else "dreamer" if "action" in keys else None
        chosen = settle(found, ("d4rl", "ogbench", "dreamer"), keys)
        if chosen == "d4rl":
            return d4rl.read(arrays, {}, intake, **options)
        return ogbench.read(arrays, intake) if chosen == "ogbench" else dreamer.read([path], intake)
    if not h5py.is_hdf5(path):
        raise ValueError(
            f"it is neither HDF5 nor npz, or is incomplete: it begins with {start!r}"
            if start
            else "the file is empty"
        )

    with hdf5.opened(path) as file:
        keys = {name[0] for name in file.arrays}
        if ".manifest" in keys:
            raise ValueError(
                "it is in episodic's format, but its header is damaged, or another program "
                "rewrote it"
            )
        beside = path.with_name("metadata.json")
        has_metadata = path.name == "main_data.hdf5" and beside.is_file()
        if keys & {"observations", "rewards"}:
            found = "d4rl"
        elif has_metadata or any(str(key).startswith("episode_") for key in keys):
            found = "minari"
        else:
            found = (
                "robomimic"
                if any(p[0] == "data" and p[2:3] == ("actions",) for p in file.arrays)
                else None
            )
        chosen = settle(found, ("d4rl", found or "d4rl"), keys)
        if chosen == "d4rl":
            return d4rl.read(file.arrays, file.attributes(), intake, **options)
        if chosen == "robomimic":
            return robomimic.read(file, intake, **options)
        with blaming(beside.name):
            metadata = dict(json.loads(beside.read_bytes())) if has_metadata else {}
        return minari.read(file, metadata, intake)


def _minari_main_file(path: pathlib.Path) -> pathlib.Path | None:
    """From a dataset's folder, its data folder, or its metadata.json."""
    folder = path.parent if path.name == "metadata.json" else path
    candidates = (folder / "main_data.hdf5", folder / "data" / "main_data.hdf5")
    return next((file for file in candidates if folder.is_dir() and file.is_file()), None)
