"""Small LeRobot datasets and videos, written with pyarrow and PyAV alone.

Row t of episode e has the number 100e + t in its state, and its frame shows that number.
"""

import json
import os

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FPS = 30
CAMERA = "observation.images.top"
TOP = "obs/images/top"
TASKS = ["pick the pear", "ouvre le tiroir à gauche"]
ENCODINGS = {
    "av1": ("libsvtav1", {"g": "2", "preset": "12"}),
    "h264": ("libx264", {"g": "2"}),
    "h264 with B-frames": ("libx264", {"x264-params": "keyint=40:scenecut=0:b-adapt=0"}),
    "h264 with open groups": (
        "libx264",
        {"x264-params": "keyint=12:scenecut=0:b-adapt=0:open-gop=1"},
    ),
    "hevc": ("libx265", {"x265-params": "keyint=12:scenecut=0:b-adapt=0:log-level=none"}),
    "mpeg4": ("mpeg4", {"g": "12", "bf": "2", "qmax": "2"}),
}
os.environ.setdefault("SVT_LOG", "1")


def numbered(numbers, height=64, width=96):
    """Frames [N, H, W, 3] in which each of 12 stripes is one bit of the number."""
    bits = (np.asarray(numbers)[:, None] >> (np.arange(width) * 12 // width)) & 1
    stripes = (bits * 255).astype(np.uint8)[:, None, :, None]
    return np.ascontiguousarray(np.broadcast_to(stripes, (len(bits), height, width, 3)))


def number_shown(frames):
    _, width, _ = np.shape(frames)[-3:]
    bits = np.asarray(frames)[..., 8, width // 24 :: width // 12, 1] > 127
    return bits @ (1 << np.arange(12))


def write_video(path, frames, encoding="h264", fps=FPS, pixels="rgb24", options=None):
    encoder, settings = ENCODINGS[encoding] if isinstance(encoding, str) else encoding
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", format="mp4", options=options) as container:
        stream = container.add_stream(encoder, fps, options=dict(settings))
        context = stream.codec_context
        context.height, context.width = frames.shape[1:3]
        context.pix_fmt = "yuv420p" if pixels == "rgb24" else pixels
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, pixels)))
        container.mux(stream.encode(None))
    return path


def decoded_by_ffmpeg(path):
    with av.open(str(path)) as container:
        return np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def numbers_of(lengths, episodes=None):
    episodes = range(len(lengths)) if episodes is None else episodes
    return np.concatenate([100 * episode + np.arange(lengths[episode]) for episode in episodes])


def write_dataset(root, version="v3.0", lengths=(5, 9, 3, 7), encoding="h264"):
    """In v3.0, a data file holds three episodes and a video two. `encoding` may be None."""
    lengths, count = list(lengths), len(lengths)
    features = {
        "observation.state": {"dtype": "float32", "shape": [2]},
        "action": {"dtype": "float32", "shape": [1]},
        "episode_index": {"dtype": "int64", "shape": [1]},
        "task_index": {"dtype": "int64", "shape": [1]},
    }
    if encoding:
        features[CAMERA] = {"dtype": "video", "shape": [3, 64, 96]}
    info = {"codebase_version": version, "fps": FPS, "features": features, "chunks_size": 3}
    info |= {"total_episodes": count, "splits": {"train": "0:2", "val": "2:100"}}
    (root / "meta").mkdir(parents=True)
    write = _write_v3 if version == "v3.0" else _write_v2
    (root / "meta/info.json").write_text(
        json.dumps(info | write(root, lengths, encoding), indent=1)
    )
    return root


def _rows(lengths, episodes):
    numbers = numbers_of(lengths, episodes)
    state = np.column_stack([numbers, numbers + 0.5]).astype(np.float32)
    return pa.table(
        {
            "observation.state": pa.FixedSizeListArray.from_arrays(state.ravel(), 2),
            "action": -state[:, 0],
            "episode_index": np.repeat(episodes, [lengths[e] for e in episodes]),
            "task_index": (numbers % 100 >= 4).astype(int),
        }
    )


def _write_table(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)


def _write_v2(root, lengths, encoding):
    for e in range(len(lengths)):
        _write_table(root / f"data/{e // 3}/{e:06d}.parquet", _rows(lengths, [e]))
        if encoding:
            frames = numbered(numbers_of(lengths, [e]))
            write_video(root / f"videos/{CAMERA}/{e}.mp4", frames, encoding)
    episodes = [{"episode_index": e, "length": length} for e, length in enumerate(lengths)]
    tasks = [{"task_index": index, "task": task} for index, task in enumerate(TASKS)]
    for name, lines in (("episodes", episodes), ("tasks", tasks)):
        text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
        (root / f"meta/{name}.jsonl").write_text(text, "utf-8")
    return {
        "data_path": "data/{episode_chunk}/{episode_index:06d}.parquet",
        "video_path": "videos/{video_key}/{episode_index}.mp4",
    }


def _write_v3(root, lengths, encoding):
    episodes = np.arange(len(lengths))
    for file in range(-(-len(lengths) // 3)):
        rows = _rows(lengths, episodes[3 * file :][:3])
        _write_table(root / f"data/0/{file}.parquet", rows, row_group_size=max(4, lengths[0] - 1))
    for file in range(-(-len(lengths) // 2) if encoding else 0):
        frames = numbered(numbers_of(lengths, episodes[2 * file :][:2]))
        write_video(root / f"videos/{CAMERA}/{file}.mp4", frames, encoding)
    starts = np.where(episodes % 2, np.roll(lengths, 1), 0)
    table = {
        "episode_index": episodes,
        "length": lengths,
        "data/chunk_index": 0 * episodes,
        "data/file_index": episodes // 3,
        f"videos/{CAMERA}/chunk_index": 0 * episodes,
        f"videos/{CAMERA}/file_index": episodes // 2,
        f"videos/{CAMERA}/from_timestamp": starts / FPS,
        f"videos/{CAMERA}/to_timestamp": (starts + lengths) / FPS,
    }
    _write_table(root / "meta/episodes/chunk-000/file-000.parquet", pa.table(table))
    tasks = pa.table({"task_index": [1, 0], "__index_level_0__": TASKS[::-1]})
    _write_table(root / "meta/tasks.parquet", tasks)
    return {
        "data_path": "data/{chunk_index}/{file_index}.parquet",
        "video_path": "videos/{video_key}/{file_index}.mp4",
    }


def edit_info(root, features=None, **entries):
    info = json.loads((root / "meta/info.json").read_text())
    info["features"] |= features or {}
    (root / "meta/info.json").write_text(json.dumps(info | entries))


def edit_table(path, columns):
    """Add or replace columns, each given as a function of the table."""
    table = pq.ParquetFile(path).read()
    kept = {name: table[name] for name in table.column_names}
    pq.write_table(pa.table(kept | {name: make(table) for name, make in columns.items()}), path)


def add_feature(root, key, feature, values_of):
    """`values_of` gets the numbers of a file's rows."""
    edit_info(root, {key: feature})
    for path in root.glob("data/*/*.parquet"):
        edit_table(path, {key: lambda table: values_of(-table["action"].to_numpy().astype(int))})
