"""A camera's column: which packet of which video holds the frame of each row.

Frames are counted from the one at which an episode starts. The rows' own timestamps are not used:
some start a frame late, some come from a hardware clock, and float32 blurs the later ones.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from episodic.formats.containers.folders import require_content
from episodic.formats.containers.mp4.camera import CameraVideos
from episodic.formats.containers.mp4.reader import read_table
from episodic.formats.errors import blaming
from episodic.formats.layouts.lerobot.catalog import Catalog
from episodic.formats.layouts.lerobot.folder import Folder
from episodic.formats.layouts.lerobot.info import Feature
from episodic.formats.options import LoadOptions
from episodic.formats.reading.new_columns import reserved_zeros
from episodic.primitives.arrays import INT, Array, Index, offsets_of, ranges
from episodic.storage.frames.column import FrameColumn
from episodic.storage.frames.video import Depth

_ADVICE = "download it again, or leave out its episodes with episodes= or the camera with fields="
_RATE_TOLERANCE = 0.1


def video_column(
    folder: Folder, camera: Feature, episodes: Catalog, fps: float, options: LoadOptions
) -> FrameColumn:
    """Only the index of each video is read."""
    offsets, (starts, stops) = offsets_of(episodes.lengths), episodes.video_times(camera.key)
    keys = reserved_zeros(camera.key, (int(offsets[-1]),), INT, options)
    videos = CameraVideos(camera.key, options)
    for name, places in episodes.files(camera.key).items():
        path = folder.file(name, _ADVICE)
        with blaming(name):
            require_content(path)
            table = read_table(path)
            shown, own = table.shown_packets(), episodes.take(np.array(places))
            times = _Times(table.seconds[shown], starts[places], stops[places], fps)
            packets = shown[ranges(times.first_frames(own, options), own.lengths)]
        keys[ranges(offsets[places], own.lengths)] = videos.add(path, table, packets)
    with blaming(camera.key):
        return FrameColumn(keys, videos.store(_depth_of(camera)))


@dataclasses.dataclass
class _Times:
    """The seconds at which a video's frames are shown, and at which episodes start and stop."""

    frames: Array
    starts: Array
    stops: Array
    fps: float

    def first_frames(self, episodes: Catalog, options: LoadOptions) -> Index:
        """The frame [E] at which each episode starts, if all its frames are really there."""
        firsts = self._nearest(self.starts)
        period = 1 / self.fps
        off_by = np.maximum(self.starts, self.frames[0]) - self.frames[firsts]
        available = np.where(np.abs(off_by) < period, len(self.frames) - firsts, 0)
        if (at := _first(available < episodes.lengths)) is not None:
            raise ValueError(
                f"episode {episodes.indices[at]} needs {episodes.lengths[at]:,} frames from "
                f"{self.starts[at]:.3f} s on, but the video has only {available[at]:,}; {_ADVICE}"
            )
        order = firsts.argsort()
        gaps = np.diff(firsts[order])
        if (at := _first((gaps > 0) & (gaps < episodes.lengths[order[:-1]] - 1))) is not None:
            raise ValueError(
                f"episode {episodes.indices[order[at]]} has {episodes.lengths[order[at]]:,} rows, "
                f"but the next one's from_timestamp leaves it only {gaps[at]:,} frames; {_ADVICE}"
            )
        spanned = self.frames.searchsorted(self.stops - period / 2) - firsts
        self._check_spare_frames(episodes, firsts, spanned, options)
        return firsts

    def _nearest(self, seconds: Array) -> Index:
        midpoints: Array = (self.frames[1:] + self.frames[:-1]) / 2
        return midpoints.searchsorted(seconds)

    def _check_spare_frames(
        self, episodes: Catalog, firsts: Index, spanned: Index, options: LoadOptions
    ) -> None:
        """With more frames than rows, counting is right only if both come at the same rate."""
        has_spare, steps = spanned > episodes.lengths, episodes.lengths - 1
        periods = (self.frames[firsts + steps] - self.frames[firsts]) * self.fps
        drifts = np.abs(periods - steps) > _RATE_TOLERANCE * steps
        if (at := _first(has_spare & drifts)) is not None:
            raise ValueError(
                f"it has {spanned[at]:,} frames for the {episodes.lengths[at]:,} rows of episode "
                f"{episodes.indices[at]}, at another rate than fps, which is {self.fps}; encode it "
                "again with a frame for each row, or leave the camera out with fields="
            )
        if has_spare.any():
            options.note(
                "spare_frames",
                "some episodes have more video frames than rows; their last frames are not read",
                "Nothing is needed, unless rows were removed from the start or the middle.",
            )


def _first(flags: Array) -> int | None:
    return int(flags.argmax()) if flags.any() else None


def _depth_of(camera: Feature) -> Depth | None:
    if not camera.details.get("is_depth_map"):
        return None
    names = [field.name for field in dataclasses.fields(Depth)]
    return Depth(**{name: camera.details[name] for name in names if name in camera.details})
