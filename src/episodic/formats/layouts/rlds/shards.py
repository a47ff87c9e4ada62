"""`dataset_info.json`, which lists the files of each split, and the records in them."""

from __future__ import annotations

import contextlib
import pathlib
import re
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy as np

from episodic.formats.containers import tf_example, tfrecord
from episodic.formats.containers.folders import Folder, require_content
from episodic.formats.errors import blaming
from episodic.primitives.arrays import INT, Index, offsets_of
from episodic.storage.frames.joining import equal_runs

MOST_EPISODES = 1 << 24  # in a split
_USUAL_NAMES = r".*\.tfrecord.*"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


class Record(NamedTuple):
    episode: int  # its index in the split
    shard: int
    place: int  # of the payload in its file
    payload: bytes
    view: memoryview  # of the payload, to slice without copying
    lists: dict[bytes, tf_example.List]


class Split:
    """The shards of the split called `name`; by default, of "train" or of the only one."""

    def __init__(self, folder: pathlib.Path, info: dict[str, Any], name: Any) -> None:
        if (file_format := info.get("fileFormat") or "tfrecord") != "tfrecord":
            raise ValueError(
                f"its files are in the {file_format} format, and only tfrecord is read; build it "
                "again with `tfds build --file_format=tfrecord`"
            )
        splits = {str(split["name"]): split for split in info.get("splits", [])}
        self.names = list(splits)
        if name is None:
            name = self.names[0] if len(splits) == 1 else "train"
        if not isinstance(name, str) or name not in splits:
            raise ValueError(
                f"it has no split {name!r}; pass one of {self.names} as split=, and choose a part "
                "of it with episodes="
            )
        self.name, self._dataset = name, str(info["name"])
        self._folder = Folder(folder, _USUAL_NAMES)
        self._template = splits[name].get("filepathTemplate") or _TEMPLATE
        self._counts = [int(count) for count in splits[name].get("shardLengths", [])]
        self.num_episodes = sum(self._counts)
        if min(self._counts, default=0) < 0 or not 0 < self.num_episodes <= MOST_EPISODES:
            raise ValueError(
                f"the shardLengths of {name} must add up to between 1 and {MOST_EPISODES:,} "
                "episodes"
            )
        self._offsets = offsets_of(np.array(self._counts, INT))

    def first_episodes(self) -> Iterator[int]:
        """That of each shard which is there, as only part of a dataset may have been downloaded."""
        for shard in np.flatnonzero(self._counts).tolist():
            try:
                require_content(self.file(shard))
            except ValueError:
                continue
            yield int(self._offsets[shard])

    def name_of(self, shard: int) -> str:
        count = f"{len(self._counts):05d}"
        index = str(shard).zfill(len(count))
        parts = {
            "DATASET": self._dataset,
            "SPLIT": self.name,
            "FILEFORMAT": "tfrecord",
            "SHARD_INDEX": index,
            "NUM_SHARDS": count,
            "SHARD_X_OF_Y": f"{index}-of-{count}",
        }

        def part(match: re.Match[str]) -> str:
            if match[1] not in parts:
                raise ValueError(f"its filepathTemplate has {match[0]}, not one of {list(parts)}")
            return parts[match[1]]

        return re.sub(r"\{([^{}]*)\}", part, self._template)

    def file(self, shard: int) -> pathlib.Path:
        first, last = self._offsets[shard], self._offsets[shard + 1] - 1
        advice = f"download it, or use episodes= to leave out episodes {first} to {last}"
        return self._folder.file(self.name_of(shard), advice)

    def records(self, episodes: Index, keys: Container[bytes]) -> Iterator[Record]:
        """These sorted episodes. Only their shards are needed, and all are looked for first."""
        runs = dict(equal_runs(self._offsets.searchsorted(episodes, "right") - 1))
        files = {shard: self.file(shard) for shard in runs}
        parser = tf_example.Parser(keys)
        for shard, run in runs.items():
            first, count = int(self._offsets[shard]), self._counts[shard]
            numbers = map(int, episodes[run] - first)
            with blaming(self.name_of(shard)):
                for number, place, payload in tfrecord.payloads(files[shard], numbers, count):
                    try:
                        lists = parser.lists_of(payload)
                    except ValueError as error:
                        raise ValueError(f"record {number}: {error}") from None
                    yield Record(first + number, shard, place, payload, memoryview(payload), lists)


def first_episodes_of_shards(
    folder: pathlib.Path, info: dict[str, Any]
) -> Iterator[tuple[Split, int]]:
    """Through all the splits that have episodes, in the order in which they are listed."""
    for entry in info["splits"]:
        with contextlib.suppress(ValueError):
            split = Split(folder, info, str(entry["name"]))
            yield from ((split, episode) for episode in split.first_episodes())
