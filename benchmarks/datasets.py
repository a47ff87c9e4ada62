"""LeRobot datasets, beside lerobot with uint8 frames and whole batches at a time.
`make bench-lerobot` runs it, by CPU time."""

import functools
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import episodic as ep
from benchmarks.harness import Call, Job

FPS, BATCH, HORIZON = 30, 32, 16
CAMERA, OUR_CAMERA = "observation.images.top", "obs/images/top"
HEIGHT, WIDTH = 480, 640
THEIR_KEYS = {"obs/state": "observation.state", "action": "action", OUR_CAMERA: CAMERA}
STATE_STEPS = {"obs/state": range(HORIZON), "action": range(HORIZON)}
IMAGE_STEPS = {"obs/state": [-1, 0], OUR_CAMERA: [-1, 0], "action": range(HORIZON)}


@functools.cache
def scratch():
    return tempfile.TemporaryDirectory()


def scene(count):
    """A camera that pans over a picture with detail at every scale, as photographs have."""
    rng, side = np.random.default_rng(0), 1024
    frequencies = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side)) + 1 / side
    noise = rng.normal(size=(1, side, side)) + 0.3 * rng.normal(size=(3, side, side))
    picture = np.fft.irfft2(np.fft.rfft2(noise) / frequencies**1.5).transpose(1, 2, 0)
    picture = (128 + 50 * (picture - picture.mean()) / picture.std()).clip(0, 255).astype(np.uint8)
    corners = (180 + 170 * np.sin(np.arange(count)[:, None] / [70, 50])).astype(int)
    return np.array([picture[y : y + HEIGHT, x : x + WIDTH] for y, x in corners])


@functools.cache
def folder(episodes, length, codec=None):
    rng, count = np.random.default_rng(0), episodes * length
    obs = {"state": rng.normal(size=(count, 14)).astype(np.float32)}
    if codec:
        obs["images"] = {"top": scene(count)}
    columns = {"obs": obs, "action": rng.normal(size=(count, 14)).astype(np.float32)}
    data = ep.Episodes(columns, np.arange(episodes + 1) * length)
    data = data.with_per_episode(task=["put the pear on the plate"] * episodes)
    path = Path(scratch().name) / f"{episodes}-{length}-{codec}"
    ep.save(path, data, format="lerobot", fps=FPS, video=codec)
    return path


def their_class():
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["HF_DATASETS_CACHE"] = str(Path(scratch().name) / "cache")
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    return partial(LeRobotDataset, "local/benchmark")


def their_batches(size, steps, backend="pyav"):
    open_dataset = their_class()
    from torch.utils.data import default_collate

    dataset = open_dataset(
        folder(*size),
        delta_timestamps={THEIR_KEYS[name]: [t / FPS for t in at] for name, at in steps.items()},
        video_backend=backend,
        return_uint8=True,
    )
    rng = np.random.default_rng(0)
    return lambda: default_collate(
        dataset.__getitems__(rng.integers(len(dataset), size=BATCH).tolist())
    )


def our_batches(size, steps, frames=None):
    data = ep.load(folder(*size))
    if frames:
        data = data.with_frames({OUR_CAMERA: frames})
    sampler = ep.Sampler(data, ep.Offsets({**steps, "task": [0]}), seed=0)
    return partial(sampler.sample, BATCH)


def decoding_alone(size):
    """The packets that a batch needs, from memory, with no colour conversion and no batch."""
    import av

    with av.open(str(next(folder(*size).rglob("*.mp4")))) as container:
        packets = [packet for packet in container.demux(video=0) if packet.size]
        source = container.streams.video[0].codec_context
        decoder = av.CodecContext.create(source.name, "r")
        decoder.extradata, decoder.thread_count = source.extradata, 1
    key_frames = np.flatnonzero([packet.is_keyframe for packet in packets])
    rng = np.random.default_rng(0)

    def run():
        rows = rng.integers(1, len(packets), size=BATCH)
        starts = key_frames[key_frames.searchsorted(rows - 1, "right") - 1]
        needed = {at for start, row in zip(starts, rows) for at in range(start, row + 1)}
        for at in sorted(needed):
            decoder.decode(packets[at])

    return run


def their_opening(size, **options):
    return partial(their_class(), folder(*size), video_backend="pyav", **options)


def their_first_opening(size, **options):
    """Before it has copied the Parquet files into its cache."""
    forget = partial(shutil.rmtree, Path(scratch().name) / "cache", ignore_errors=True)
    return Call(their_opening(size, **options), between=forget)


def our_opening(size, **options):
    return partial(ep.load, folder(*size), **options)


def jobs():
    state = (200, 300)
    yield Job(
        f"LeRobot, state only: {BATCH} samples of {HORIZON} steps",
        {"": partial(our_batches, state, STATE_STEPS)},
        {"lerobot": partial(their_batches, state, STATE_STEPS)},
        target=100,
        on_page=True,
    )
    for codec, name, frames, target in [
        ("av1", "AV1", None, 1),
        ("h264", "H.264", None, 1.3),
        ("av1", "AV1, and ours after with_frames to JPEG", ep.Frames("jpeg"), 3),
    ]:
        size = (10, 150, codec)
        yield Job(
            f"LeRobot, {BATCH} samples of 2 frames of {HEIGHT} x {WIDTH}: {name}",
            {"": partial(our_batches, size, IMAGE_STEPS, frames)},
            {
                f"lerobot, {backend}": partial(their_batches, size, IMAGE_STEPS, backend)
                for backend in ("torchcodec", "pyav")
            },
            target=target,
            floors={} if frames else {"decoding alone": partial(decoding_alone, size)},
            on_page=True,
        )
    for name, size, options in [
        ("200 episodes", state, {}),
        ("2,000 episodes", (2000, 300), {}),
        ("10 of 2,000 episodes", (2000, 300), {"episodes": list(range(1000, 1010))}),
    ]:
        for when, opening in [("first", their_first_opening), ("again", their_opening)]:
            yield Job(
                f"LeRobot, open {name} of 300 steps, {when}",
                {"": partial(our_opening, size, **options)},
                {"lerobot": partial(opening, size, **options)},
                rounds=6,
            )
