"""What a path shows of itself, from which its format is told and then read."""

from __future__ import annotations

import contextlib
import functools
import os
import pathlib
import re
import zipfile
from collections.abc import Collection
from typing import Any

import h5py

from episodic.formats.containers import hdf5, npz
from episodic.formats.number_order import in_number_order
from episodic.formats.options import LoadOptions
from episodic.formats.stored import Stored
from episodic.primitives.nest import Path


class Evidence:
    """A file or a folder. Each part is opened when it is first asked for, and only once.

    Any question may be put to any path: a folder has no `keys`, and a file has no `files`.
    Use it in a `with` block, whose end closes all that was opened.
    """

    def __init__(self, path: pathlib.Path, max_bytes: float | None = None) -> None:
        self.path, self._max_bytes = path, max_bytes
        self._closing = contextlib.ExitStack()
        self._others: dict[pathlib.Path, Evidence] = {}

    def __enter__(self) -> Evidence:
        return self

    def __exit__(self, *error: object) -> None:
        self._closing.close()

    def at(self, path: pathlib.Path) -> Evidence:
        """The evidence of a file that belongs with this one, which stays open as long as it."""
        if path == self.path:
            return self
        if path not in self._others:
            self._others[path] = self._closing.enter_context(Evidence(path, self._max_bytes))
        return self._others[path]

    def options(self) -> LoadOptions:
        """For reading the few values that a format is told by, within the caller's limit."""
        return LoadOptions() if self._max_bytes is None else LoadOptions(max_bytes=self._max_bytes)

    @functools.cached_property
    def is_folder(self) -> bool:
        return self.path.is_dir()

    def has_file(self, name: str) -> bool:
        """Whether it is a folder with this file in it, such as "meta/info.json"."""
        return self.is_folder and (self.path / name).is_file()

    @functools.cached_property
    def names(self) -> list[str]:
        """What a folder holds that is not hidden, in the order of the numbers in the names."""
        names = os.listdir(self.path) if self.is_folder else []
        return sorted((name for name in names if not name.startswith(".")), key=in_number_order)

    def files(self, pattern: str) -> list[pathlib.Path]:
        """The files directly in a folder whose whole names match a regular expression, in order."""
        matching = filter(re.compile(pattern).fullmatch, self.names)
        return [self.path / name for name in matching if (self.path / name).is_file()]

    @functools.cached_property
    def npz_files(self) -> list[pathlib.Path]:
        return self.files(r".*\.npz")

    @functools.cached_property
    def start(self) -> bytes:
        """The first bytes of a file."""
        if not self.path.is_file():
            return b""
        with open(self.path, "rb") as file:
            return file.read(32)

    @functools.cached_property
    def is_native(self) -> bool:
        """Whether it is a file in our own format, which the HDF5 library is never shown."""
        return self.start.startswith(b"episodic")

    @functools.cached_property
    def is_hdf5(self) -> bool:
        return bool(self.start) and not (self.is_native or self.is_zip) and h5py.is_hdf5(self.path)

    @functools.cached_property
    def hdf5(self) -> hdf5.Hdf5:
        if not self.is_hdf5:
            raise ValueError(f"{self.path.name} is not an HDF5 file: it begins with {self.start!r}")
        return self._closing.enter_context(hdf5.opened(self.path))

    @property
    def is_zip(self) -> bool:
        return self.start.startswith(b"PK")

    @functools.cached_property
    def zip(self) -> zipfile.ZipFile:
        return self._closing.enter_context(npz.opened(self.path))

    @functools.cached_property
    def is_npz(self) -> bool:
        return self.is_zip and any(name.endswith(".npy") for name in self.zip.namelist())

    @functools.cached_property
    def keys(self) -> Collection[str | int]:
        """The top-level keys of an HDF5 or npz file. `in` is quick, however many there are."""
        if self.is_hdf5:
            return self.hdf5.root
        names = self.zip.namelist() if self.is_npz else []
        return dict.fromkeys(npz.path_of(name)[0] for name in names if name.endswith(".npy"))

    def has_keys(self, *keys: str) -> bool:
        return all(key in self.keys for key in keys)

    @functools.cached_property
    def arrays(self) -> dict[Path, Stored]:
        """Every array of an HDF5 or npz file by path, still unread. Copy it before changing it."""
        return npz.arrays(self.path) if self.is_npz else self.hdf5.root.arrays()

    @property
    def attributes(self) -> dict[str, Any]:
        """Those of an HDF5 file's root."""
        return self.hdf5.attributes() if self.is_hdf5 else {}
