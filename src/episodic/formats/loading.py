"""One `load` for every format, which it tells from the content."""

from __future__ import annotations

import errno
import json
import os
import pathlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import h5py

from episodic.formats import detection
from episodic.formats.containers import hdf5, npz
from episodic.formats.errors import blaming
from episodic.formats.intake import Intake
from episodic.formats.native import reader
from episodic.formats.readers import d4rl, dreamer, minari, ogbench, robomimic
from episodic.primitives.checks import checked_names
from episodic.sources.episodes import Episodes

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
    options = {name: value for name, value in options.items() if value is not None}
    with blaming(os.fspath(path)):
        return _Load(detection.minari_main_file(given) or given, format, intake, options).result()


@dataclass
class _Load:
    """Opens the container, settles the format, and hands over to its reader."""

    path: pathlib.Path
    asked: str | None
    intake: Intake
    options: dict[str, Any]

    def result(self) -> Any:
        if self.path.is_dir():
            return self._folder()
        if not self.path.is_file():
            raise ValueError("it is not a regular file")
        if detection.is_native(self.path):
            self._settle("episodic")
            return reader.read(self.path, self.intake, **self.options)
        with open(self.path, "rb") as stream:
            start = stream.read(32)
        if not start:
            raise ValueError("the file is empty")
        if start.startswith(b"PK"):
            return self._npz()
        if h5py.is_hdf5(self.path):
            return self._hdf5()
        raise ValueError(f"it is neither HDF5 nor npz, or is incomplete: it begins with {start!r}")

    def _folder(self) -> Episodes:
        files = [file for file in self.path.glob("*.npz") if not file.name.startswith(".")]
        if not files:
            raise ValueError(
                "the folder holds neither Minari's data/main_data.hdf5 nor npz episodes"
            )
        self._settle("dreamer")
        return dreamer.read(files, self.intake)

    def _npz(self) -> Episodes:
        arrays = npz.arrays(self.path)
        keys = {path[0] for path in arrays}
        chosen = self._settle(detection.npz_format(keys), ("d4rl", "ogbench", "dreamer"), keys)
        if chosen == "d4rl":
            return d4rl.read(arrays, {}, self.intake, **self.options)
        if chosen == "ogbench":
            return ogbench.read(arrays, self.intake)
        return dreamer.read([self.path], self.intake)

    def _hdf5(self) -> Episodes:
        beside = self.path.with_name("metadata.json")
        has_metadata = self.path.name == "main_data.hdf5" and beside.is_file()
        with hdf5.opened(self.path) as file:
            found = detection.hdf5_format(file.root, has_metadata)
            chosen = self._settle(found, ("d4rl",), file.root.links)
            if chosen == "d4rl":
                return d4rl.read(file.root.arrays(), file.attributes(), self.intake, **self.options)
            if chosen == "robomimic":
                return robomimic.read(file, self.intake, **self.options)
            with blaming(beside.name):
                metadata = dict(json.loads(beside.read_bytes())) if has_metadata else {}
            return minari.read(file, metadata, self.intake)

    def _settle(
        self, found: str | None, also: tuple[str, ...] = (), keys: Iterable[object] = ()
    ) -> str:
        """The format that was found, or one of `also` if that was asked for."""
        chosen = self.asked or found
        if chosen is None:
            some = ", ".join(sorted(map(str, keys))[:12]) or "none"
            raise ValueError(f"its layout is unknown, and none of {FORMATS}; its keys are: {some}")
        if chosen not in (found, *also):
            hint = f", but looks like {found}" if found else ""
            raise ValueError(f"it is not in the {chosen} format{hint}")
        for name in self.options.keys() - _OPTIONS[chosen]:
            hint = "; run `episodic convert` first" if name == "mmap" else ""
            raise ValueError(f"{name}= does not apply to the {chosen} format{hint}")
        self.intake.format = chosen
        return chosen
