"""`meta/info.json`: the version, the features, and our names for them."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from episodic.formats.errors import blaming
from episodic.formats.layouts.lerobot.folder import Folder, checked_template
from episodic.primitives.checks import whole_number
from episodic.primitives.nest import Path

INFO = "meta/info.json"
INDEX_KEYS = ("frame_index", "episode_index", "index", "task_index")
DONE, TRUNCATED, REWARD = "next.done", "next.truncated", "next.reward"
_VERSIONS = ("v2.0", "v2.1", "v3.0")
_OUR_NAMES = ("obs", "final_obs", "terminated", "truncated", "task")
_LONGEST_KEY = 255
_MOST_KEY_PARTS = 32


@dataclass(frozen=True)
class Feature:
    """`details` has what `info.json` says of a camera, without the prefix "video."."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    details: dict[str, Any]


class Info:
    def __init__(self, folder: Folder) -> None:
        self.content = folder.json(INFO)
        with blaming(INFO):
            self._check_kind()
            self.is_v3: bool = self.content["codebase_version"] == "v3.0"
            self.fps = self._entry("fps", (int, float))
            if not 0 < self.fps < math.inf:
                raise ValueError(f"fps must be a positive number, not {self.fps}")
            entries = self._entry("features", (dict,))
            self.features = {key: _feature(key, entry) for key, entry in entries.items()}

    def _check_kind(self) -> None:
        version = self.content.get("codebase_version") if isinstance(self.content, dict) else None
        if version not in _VERSIONS:
            raise ValueError(
                f"its codebase_version is {version!r}, and only {', '.join(_VERSIONS)} are read; "
                "convert the dataset with lerobot"
            )
        if (storage := self.content.get("storage_format")) not in (None, "lerobot"):
            raise ValueError(
                f"its storage_format is {storage!r}, and only Parquet with MP4 is read; convert "
                "the dataset with lerobot"
            )

    def _entry(self, name: str, kinds: tuple[type, ...]) -> Any:
        if type(self.content.get(name)) not in kinds:
            raise ValueError(f"it needs {name}, as {' or '.join(k.__name__ for k in kinds)}")
        return self.content[name]

    def template(self, name: str) -> str:
        """`data_path` or `video_path`."""
        fields = ["chunk_index", "file_index"] if self.is_v3 else ["episode_chunk", "episode_index"]
        fields += ["video_key"] if name == "video_path" else []
        with blaming(INFO):
            return checked_template(name, self.content.get(name), fields)

    def split_range(self, split: Any) -> tuple[float, float]:
        """The first `episode_index` of a split, and the one after its last."""
        splits = self.content.get("splits") or {}
        if not isinstance(split, str) or split not in splits:
            raise ValueError(
                f"split= must name one of its splits, which are: {', '.join(splits) or 'none'}; "
                "data.split(fraction) makes one"
            )
        with blaming(f"{INFO}: the split {split} is {splits[split]!r}, not a range like '0:50'"):
            first, stop = splits[split].split(":")
            return int(first or 0), int(stop) if stop else math.inf


def _feature(key: str, entry: Any) -> Feature:
    if len(key) > _LONGEST_KEY or key.count(".") >= _MOST_KEY_PARTS:
        raise ValueError(
            f"a feature's name has at most {_LONGEST_KEY} characters and {_MOST_KEY_PARTS} parts"
        )
    if not isinstance(entry, dict) or not isinstance(entry.get("dtype"), str):
        raise ValueError(f"the feature {key} has no dtype")
    if not isinstance(entry.get("shape") or [], list):
        raise ValueError(f"the shape of {key} must be a list, not {entry['shape']!r}")
    shape = tuple(whole_number(f"a size of {key}", size, 0) for size in entry.get("shape") or ())
    given = {**(entry.get("video_info") or {}), **(entry.get("info") or {})}
    details = {name.removeprefix("video."): v for name, v in given.items() if v is not None}
    return Feature(key, entry["dtype"], shape, details)


def field_paths(keys: Collection[str]) -> dict[str, Path]:
    """Our path for each of their keys. Observations are nested at the dots, as far as no other key
    is in the way. A key that would take one of our own names gets a prefix.

    >>> list(field_paths(["observation.arm", "observation.arm.x", "next.reward", "task"]).values())
    [('obs', 'arm'), ('obs', 'arm.x'), ('reward',), ('lerobot.task',)]
    """
    paths: dict[str, Path] = {}
    for key in keys:
        if key == "observation" or (key.startswith("observation.") and "observation" not in keys):
            paths[key] = _observation_path(key, keys)
        elif key in _OUR_NAMES or (key == "reward" and REWARD in keys):
            paths[key] = (f"lerobot.{key}",)
        else:
            paths[key] = ("reward",) if key == REWARD else (key,)
    if len(set(paths.values())) < len(paths):
        raise ValueError(f"two of its features would be the same field: {', '.join(keys)}")
    return paths


def _observation_path(key: str, keys: Collection[str]) -> Path:
    _, *parts = key.split(".")
    for count in range(1, len(parts)):
        if ".".join(["observation", *parts[:count]]) in keys:  # that is a field, so it is no group
            return ("obs", *parts[: count - 1], ".".join(parts[count - 1 :]))
    return ("obs", *parts)
