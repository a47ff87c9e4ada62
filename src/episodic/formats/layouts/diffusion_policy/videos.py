"""The cameras of a real robot's recording, which are `videos/<episode>/<camera>.mp4`."""

from __future__ import annotations

import pathlib

import numpy as np

from episodic.formats.containers import folders
from episodic.formats.containers.mp4.reader import read_table
from episodic.formats.errors import blaming
from episodic.formats.evidence import Evidence
from episodic.formats.layouts.lerobot.folder import Folder
from episodic.primitives.arrays import INT, Array, Index
from episodic.primitives.nest import Path
from episodic.storage.frames.column import FrameColumn
from episodic.storage.frames.files import FileBlobs
from episodic.storage.frames.video import VideoStore
from episodic.storage.frames.video_decoder import Setup

_TOLERANCE = 1e-3  # seconds, by which a frame may come early
_ADVICE = "download it again, or leave out its episode with episodes= or the camera with fields="


def cameras(recording: Evidence) -> dict[Path, str]:
    """The names of the first episode's videos, by Diffusion Policy's names for them."""
    videos = recording.at(recording.path / "videos")
    files = videos.at(videos.path / videos.names[0]).files(r".*\.mp4") if videos.names else []
    return {("obs", f"camera_{file.stem}"): file.name for file in files}


def column(
    recording: pathlib.Path, camera: str, episodes: Index, times: Array, lengths: Index
) -> FrameColumn:
    """A video starts with its episode, and may run at a higher rate. As in Diffusion Policy, a step
    gets the first frame that is not earlier. `times` [N] are the steps' own, in seconds."""
    folder, paths, count = Folder(recording), [], 0
    parts: list[tuple[Index, ...]] = []
    setups: dict[Setup, int] = {}
    for episode, own_times in zip(episodes.tolist(), np.split(times, lengths.cumsum()[:-1])):
        name = f"videos/{episode}/{camera}"
        paths.append(folder.file(name, _ADVICE))
        with blaming(name):
            folders.require_real(paths[-1])
            table = read_table(paths[-1])
            shown = table.shown_packets()
            seconds = table.seconds[shown] - table.seconds[shown[0]]
            frames = seconds.searchsorted(own_times - own_times[0] - _TOLERANCE)
            if frames.max() == len(shown):
                raise ValueError(f"it ends at {seconds[-1]:.2f} s, before its episode; {_ADVICE}")
        numbers = np.array([setups.setdefault(setup, len(setups)) for setup in table.setups])
        places = (np.full(len(table.sizes), len(parts), INT), table.offsets, table.sizes)
        parts.append(
            (count + shown[frames] + 1, *places, table.leads(), numbers[table.setup_numbers])
        )
        count += len(table.sizes)
    keys, files, offsets, sizes, leads, setup_numbers = map(np.concatenate, zip(*parts))
    packets = FileBlobs(paths, files, offsets, sizes)
    return FrameColumn(keys, VideoStore(packets, leads, list(setups), setup_numbers))
