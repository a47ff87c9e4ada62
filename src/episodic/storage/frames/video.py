"""The store of frames that lie in video: its packets, which are decoded when they are read."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from episodic.primitives.arrays import INT, Array, Index, offsets_of, ranges
from episodic.primitives.checks import as_integers, with_shape
from episodic.primitives.helper_thread import run_on_every_core
from episodic.primitives.state import State
from episodic.storage.frames.blobs import ArrayBlobs, Blob, Blobs, ChosenBlobs
from episodic.storage.frames.errors import FrameError
from episodic.storage.frames.recycling import recycled_empty
from episodic.storage.frames.store import FrameStore
from episodic.storage.frames.video_decoder import Decoder, Setup, decoder_for

DEPTH_CODES = 4096
_WORTH_THREADS = 1 << 18  # decoded bytes of a read
_WORTH_KEEPING = 8  # packets between key frames, from which a decoder keeps its place
_PACKETS_AT_ONCE = 32
_MOST_HELD_BACK = 32  # packets after a frame's own, by which it has come out of any decoder


@dataclasses.dataclass(frozen=True)
class Depth:
    """The 12-bit codes of depth video are evenly spaced from `depth_min` to `depth_max` metres;
    with `use_log`, in log(depth + `shift`)."""

    depth_min: float = 0.01
    depth_max: float = 10.0
    shift: float = 3.5
    use_log: bool = True

    def __post_init__(self) -> None:
        least = -self.shift if self.use_log else -math.inf
        if not least < self.depth_min < self.depth_max < math.inf:
            raise ValueError(f"{self} is no range of depths")

    @functools.cached_property
    def metres(self) -> Array:
        """The depth of each code.

        >>> Depth(1, 4, shift=0).metres[[0, -1]].tolist()
        [1.0, 4.0]
        """
        low, high, shift = self.depth_min, self.depth_max, self.shift
        if self.use_log:
            return (np.geomspace(low + shift, high + shift, DEPTH_CODES) - shift).astype(np.float32)
        return np.linspace(low, high, DEPTH_CODES, dtype=np.float32)


class VideoStore(FrameStore):
    """Frame k is the one in packet k. Packets are in the order of decoding, not of showing.

    To decode it, a decoder with `setups[setup_numbers[k - 1]]` starts `leads[k - 1]` packets
    earlier, at a key frame. Frames are uint8 [H, W, 3], or with `depth`, float32 metres [H, W, 1].
    """

    mappable = ("data",)

    def __init__(
        self,
        packets: Blobs,
        leads: Any,
        setups: Sequence[Setup],
        setup_numbers: Any,
        depth: Depth | None = None,
    ) -> None:
        sizes = {(setup.height, setup.width) for setup in setups}
        if len(sizes) != 1:
            raise ValueError(f"a camera's videos must have one size, but they have {sorted(sizes)}")
        channels, dtype = (1, np.float32) if depth else (3, np.uint8)
        super().__init__((*sizes.pop(), channels), dtype, packets.count)
        self.packets, self.setups, self.depth = packets, list(setups), depth
        self.leads = _checked("leads", leads, self.count, np.arange(1, self.count + 1))
        self.setup_numbers = _checked("setup_numbers", setup_numbers, self.count, len(setups))
        self._identity = object()  # idle decoders hold this, and so do not keep the store alive

    def read(self, keys: Index) -> Array:
        out = recycled_empty((len(keys), *self.shape), self.dtype)
        self.read_into(keys, out)
        return out

    def read_distinct(self, keys: Index, out: Array, rows: Index) -> None:
        firsts, places = runs_of(keys, self.leads)
        key_list, row_list, bounds = keys.tolist(), rows.tolist(), places.tolist()
        tasks = [
            functools.partial(self._decode, first, key_list[start:stop], out, row_list[start:stop])
            for first, start, stop in zip(firsts.tolist(), bounds, bounds[1:])
        ]
        if len(keys) * self.frame_bytes >= _WORTH_THREADS:
            run_on_every_core(tasks)
            return
        for task in tasks:
            task()

    def _decode(self, first: int, keys: list[int], out: Array, rows: list[int]) -> None:
        """Decode one run of packets, from the key frame `first` on."""
        wanted = dict(zip(keys, rows))
        try:
            setup = self.setups[self.setup_numbers[first - 1]]
            with decoder_for(setup, self._identity, first, keys) as decoder:
                for key, frame in self._frames(decoder, keys[-1]):
                    if frame.is_corrupt and key - self.leads[key - 1] >= decoder.first_key:
                        raise ValueError("the video is damaged there, or shortly before")
                    if key in wanted:
                        self._convert(decoder, frame, out[wanted[key]])
                        del wanted[key]
                        if not wanted:
                            return
                raise ValueError("its packet gives no frame")
        except FrameError as error:  # it has the key of a packet, which no row may name
            raise FrameError(min(wanted), error.cause) from error.__cause__
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # FFmpeg's errors are of many kinds
            raise FrameError(min(wanted), str(error) or repr(error)) from error

    def _frames(self, decoder: Decoder, last: int) -> Iterator[tuple[int, Any]]:
        """The frames of the packets up to `last`, in the order of showing, with their keys.

        A decoder holds some frames back. Draining it gets them for nothing, but loses its place.
        So where key frames are far apart, it is fed the next packets instead: a video that is read
        in order, a piece at a time, is then decoded only once.
        """
        keeps_place = self._has_long_lead(last)
        yield from decoder.take(last)
        if decoder.next_key is None:
            return
        for blob in self._blobs(decoder.next_key, last + 1):
            decoder.feed(blob)
            if decoder.next_key > last and not keeps_place:
                decoder.drain()
            yield from decoder.take(last)
        while (key := decoder.next_key) is not None:
            if keeps_place and key <= last + _MOST_HELD_BACK and self._goes_on_at(key):
                decoder.feed(next(self._blobs(key, key + 1)))
            else:
                decoder.drain()
            yield from decoder.take(last)

    def _has_long_lead(self, key: int) -> bool:
        """Whether this packet, or one soon after it, is far from its key frame."""
        probe = key - 1 + max(0, _WORTH_KEEPING - int(self.leads[key - 1]))
        return probe < self.count and bool(self.leads[probe] >= _WORTH_KEEPING)

    def _goes_on_at(self, key: int) -> bool:
        """Whether this packet needs the ones before it, or the next packet does."""
        leads = self.leads[key - 1 : key + 1]
        return bool((leads > np.arange(len(leads))).any())

    def _blobs(self, first: int, stop: int) -> Iterator[Blob]:
        for at in range(first, stop, _PACKETS_AT_ONCE):
            yield from self.packets.read(np.arange(at, min(at + _PACKETS_AT_ONCE, stop)))

    def _convert(self, decoder: Decoder, frame: Any, out: Array) -> None:
        pixels = decoder.pixels(frame, self.depth is not None)
        if self.depth is None:
            out[...] = pixels
        else:
            self.depth.metres.take(pixels, out=out, mode="clip")

    def stored_bytes(self, keys: Index) -> int:
        return int(self.packets.sizes(needed_packets(keys, self.leads)[0]).sum())

    def verify(self, keys: Index) -> None:
        self.packets.verify(needed_packets(keys, self.leads)[0])

    def only(self, keys: Index) -> tuple[FrameStore, Index]:
        kept, leads = needed_packets(keys, self.leads)
        if len(kept) == self.count:
            return self, kept
        packets, numbers = ChosenBlobs(self.packets, kept), self.setup_numbers[kept - 1]
        return VideoStore(packets, leads, self.setups, numbers, self.depth), kept

    def state(self) -> State:
        return {
            "data": self.packets.as_pieces(),
            "offsets": offsets_of(self.packets.sizes(np.arange(1, self.count + 1))),
            "leads": self.leads,
            "setups": [dataclasses.asdict(setup) for setup in self.setups],
            "setup_numbers": self.setup_numbers,
            "depth": dataclasses.asdict(self.depth) if self.depth else None,
        }

    def __setstate__(self, state: State) -> None:
        VideoStore.__init__(
            self,
            ArrayBlobs(state["data"], state["offsets"]),
            state["leads"],
            [Setup(**setup) for setup in state["setups"]],
            state["setup_numbers"],
            Depth(**state["depth"]) if state["depth"] else None,
        )


def runs_of(keys: Index, leads: Index) -> tuple[Index, Index]:
    """Sorted, distinct keys [K] in runs that share no packet: the first packet [R] that each run
    needs, and the runs' offsets [R + 1] in `keys`.

    >>> runs_of(np.array([2, 3, 6]), np.array([0, 1, 2, 3, 0, 1]))
    (array([1, 5]), array([0, 2, 3]))
    """
    # A frame that is shown before its key frame starts earlier than the packet before it does.
    firsts = np.minimum.accumulate((keys - leads[keys - 1])[::-1])[::-1]
    starts = np.flatnonzero(firsts > np.append(0, keys[:-1]))
    return firsts[starts], np.append(starts, len(keys))


def needed_packets(keys: Index, leads: Index) -> tuple[Index, Index]:
    """The packets that sorted, distinct keys need, and their leads in a store of only them."""
    firsts, places = runs_of(keys, leads)
    lengths = keys[places[1:] - 1] - firsts + 1
    kept = ranges(firsts, lengths)
    return kept, np.minimum(leads[kept - 1], ranges(np.zeros(len(firsts), INT), lengths))


def _checked(name: str, given: Any, count: int, stop: Any) -> Index:
    values = with_shape(name, as_integers(name, given), (count,))
    if ((values < 0) | (values >= stop)).any():
        raise ValueError(f"the {name} of a video are out of range")
    return values
