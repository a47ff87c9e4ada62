"""The cameras of a real robot's recording, which are `videos/<episode>/<camera>.mp4`."""

from __future__ import annotations

import pathlib

import numpy as np

from episodic.formats.containers import folders
from episodic.formats.containers.mp4.camera import CameraVideos
from episodic.formats.containers.mp4.reader import read_table
from episodic.formats.errors import blaming
from episodic.formats.evidence import Evidence
from episodic.formats.options import LoadOptions
from episodic.primitives.arrays import Array, Index
from episodic.primitives.nest import Path
from episodic.storage.frames.column import FrameColumn

_USUAL_NAMES = r"\d+\.mp4"
_TOLERANCE = 1e-3  # seconds, by which a frame may come early
_ADVICE = "download it again, or leave out its episode with episodes= or the camera with fields="


def cameras(recording: Evidence) -> dict[Path, str]:
    """The names of the first episode's videos, by Diffusion Policy's names for them."""
    videos = recording.at(recording.path / "videos")
    folders.refuse_broken_link(videos.path)
    files = videos.at(videos.path / videos.names[0]).files(r".*\.mp4") if videos.names else []
    return {("obs", f"camera_{file.stem}"): file.name for file in files}


def column(
    recording: pathlib.Path,
    camera: str,
    episodes: Index,
    times: Array,
    lengths: Index,
    options: LoadOptions,
) -> FrameColumn:
    """A video starts with its episode, and may run at a higher rate. As in Diffusion Policy, a step
    gets the first frame that is not earlier. `times` [N] are the steps' own, in seconds."""
    folder, videos = folders.Folder(recording, _USUAL_NAMES), CameraVideos(camera, options)
    keys = []
    for episode, own_times in zip(episodes.tolist(), np.split(times, lengths.cumsum()[:-1])):
        name = f"videos/{episode}/{camera}"
        path = folder.file(name, _ADVICE)
        with blaming(name):
            folders.require_content(path)
            table = read_table(path)
            shown = table.shown_packets()
            seconds = table.seconds[shown] - table.seconds[shown[0]]
            frames = seconds.searchsorted(own_times - own_times[0] - _TOLERANCE)
            if frames.max() == len(shown):
                raise ValueError(f"it ends at {seconds[-1]:.2f} s, before its episode; {_ADVICE}")
        keys.append(videos.add(path, table, shown[frames]))
    with blaming(camera):
        return FrameColumn(np.concatenate(keys), videos.store())
