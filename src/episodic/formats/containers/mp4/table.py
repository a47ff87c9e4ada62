"""Where the packets of a video lie in its file, and when their frames are shown."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from episodic.primitives.arrays import Array, Index
from episodic.storage.frames.video_decoder import Setup

MOST_PACKETS = 1 << 24  # in one file, which is six days at 30 frames a second

# For each codec, the name of its sample entry and of the box in it that holds the extradata.
ENTRIES = {
    "av1": (b"av01", b"av1C"),
    "h264": (b"avc1", b"avcC"),
    "hevc": (b"hev1", b"hvcC"),
}


class PacketTable(NamedTuple):
    """Each array has a row for each packet, in the order of decoding."""

    offsets: Index
    sizes: Index
    seconds: Array
    is_key_frame: Array
    is_shown: Array  # a video that was cut keeps hidden frames that the others need
    setup_numbers: Index
    setups: list[Setup]

    def shown_packets(self) -> Index:
        """The packets whose frames are shown, in that order."""
        order = self.seconds.argsort(kind="stable")
        shown: Index = order[self.is_shown[order]]
        return shown

    def leads(self) -> Index:
        """How many packets before each one its decoding starts."""
        packets = np.arange(len(self.sizes))
        key_frames = np.flatnonzero(self.is_key_frame | (packets == 0))
        latest = key_frames.searchsorted(packets, "right") - 1
        # A frame that is shown before its key frame may also need the frames before that.
        latest -= (self.seconds < self.seconds[key_frames[latest]]) & (latest > 0)
        leads: Index = packets - key_frames[latest]
        return leads
