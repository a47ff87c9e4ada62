"""The signs by which each format is told from its content."""

from __future__ import annotations

import os
import pathlib
from collections.abc import Collection

from episodic.formats.containers.hdf5 import Group
from episodic.formats.native.layout import MAGIC


def is_native(path: str | os.PathLike[str]) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def minari_main_file(path: pathlib.Path) -> pathlib.Path | None:
    """From a dataset's folder, its data folder, or its metadata.json."""
    folder = path.parent if path.name == "metadata.json" else path
    candidates = (folder / "main_data.hdf5", folder / "data" / "main_data.hdf5")
    return next((file for file in candidates if folder.is_dir() and file.is_file()), None)


def npz_format(keys: Collection[object]) -> str | None:
    if "observations" in keys:
        return "d4rl" if "rewards" in keys else "ogbench"
    return "dreamer" if "action" in keys else None


def hdf5_format(root: Group, has_minari_metadata: bool) -> str | None:
    keys = set(map(str, root.links))
    if ".manifest" in keys:
        raise ValueError(
            "it is in episodic's format, but its header is damaged, or another program rewrote it"
        )
    if keys & {"observations", "rewards"}:
        return "d4rl"
    if has_minari_metadata or any(key.startswith("episode_") for key in keys):
        return "minari"
    data = root.open("data")
    if isinstance(data, Group) and any("actions" in demo.links for _, demo in data.groups()):
        return "robomimic"
    return None
