"""The videos of one camera, as one store of frames."""

from __future__ import annotations

import pathlib

import numpy as np

from episodic.formats.containers.mp4.table import PacketTable
from episodic.formats.options import LoadOptions
from episodic.formats.stored import Stored
from episodic.primitives.arrays import INT, Index
from episodic.storage.frames.files import FileBlobs
from episodic.storage.frames.store import distinct_keys, renumbered
from episodic.storage.frames.video import Depth, VideoStore, needed_packets
from episodic.storage.frames.video_decoder import Setup


class CameraVideos:
    """Call `add` for each video, and then `store`. It lists just the packets that are needed."""

    def __init__(self, name: str, options: LoadOptions) -> None:
        self._name, self._options = name, options
        self._paths: list[pathlib.Path] = []
        self._setups: dict[Setup, int] = {}
        self._parts: list[tuple[Index, ...]] = []
        self._num_packets = 0

    def add(self, path: pathlib.Path, table: PacketTable, packets: Index) -> Index:
        """The keys that the frames in these packets of a video will have in the store."""
        kept, leads = needed_packets(distinct_keys([packets + 1]), table.leads())
        keys = self._num_packets + renumbered(packets + 1, kept)
        setups = np.array([self._setups.setdefault(s, len(self._setups)) for s in table.setups])
        rows, files = kept - 1, np.full(len(kept), len(self._paths))
        part = (
            files,
            table.offsets[rows],
            table.sizes[rows],
            leads,
            setups[table.setup_numbers[rows]],
        )
        self._options.reserve([Stored(self._name, (len(part), len(kept)), INT)])
        self._paths.append(path)
        self._parts.append(part)
        self._num_packets += len(kept)
        return keys

    def store(self, depth: Depth | None = None) -> VideoStore:
        files, offsets, sizes, leads, setup_numbers = map(np.concatenate, zip(*self._parts))
        packets = FileBlobs(self._paths, files, offsets, sizes)
        return VideoStore(packets, leads, list(self._setups), setup_numbers, depth)
