"""Small datasets in the robot formats. A value of `1000 * episode + row` shows its origin, and so
does a frame, whose pixels are its episode, its row and 200."""

import gzip
import io
import itertools
import json
import struct
import zlib

import google_crc32c
import h5py
import numcodecs
import numpy as np
from PIL import Image

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


def numbers(episode, rows):
    return (1000 * episode + np.arange(rows, dtype=np.float32))[:, None]


def frames(episode, rows, side=20):
    pixels = np.array([[episode, row, 200] for row in range(rows)], np.uint8).reshape(-1, 3)
    return np.tile(pixels[:, None, None], (1, side, side, 1))


def picture_file(frame, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(frame).save(file, kind, quality=100, subsampling=0)
    return file.getvalue()


def varint(number):
    number &= 2**64 - 1
    groups = [number >> shift & 127 for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([group | 128 for group in groups[:-1]] + groups[-1:])


def field(number, content):
    return bytes([number << 3 | 2]) + varint(len(content)) + content


def example(lists):
    """A tf.train.Example of arrays, and of lists of bytes."""
    entries = []
    for key, values in lists.items():
        if isinstance(values, list):
            feature = field(1, b"".join(field(1, value) for value in values))
        elif values.dtype.kind == "f":
            feature = field(2, field(1, values.astype("<f4").tobytes()) if values.size else b"")
        else:
            packed = b"".join(varint(int(value)) for value in values.flat)
            feature = field(3, field(1, packed) if packed else b"")
        entries.append(field(1, field(1, key.encode()) + field(2, feature)))
    return field(1, b"".join(entries))


def with_checksum(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def record(payload):
    return with_checksum(struct.pack("<Q", len(payload))) + with_checksum(payload)


def tensor(dtype, *shape, **more):
    return {"tensor": {"dtype": dtype, "shape": {"dimensions": list(map(str, shape))}, **more}}


def image(*shape, dtype="uint8"):
    return {"image": tensor(dtype, *shape)["tensor"]}


def sequence(feature, length=-1):
    return {"sequence": {"feature": feature, "length": str(length)}}


def features(children):
    return {"featuresDict": {"features": children}}


TEXT = {"text": {}}


def write_rlds(folder, steps, splits, others=None):
    """`splits` maps a name to shards, each a list of payloads."""
    folder.mkdir(exist_ok=True, parents=True)
    tree = features({"steps": sequence(features(steps)), **(others or {})})
    listed = [{"name": n, "shardLengths": [str(len(s)) for s in splits[n]]} for n in splits]
    (folder / "features.json").write_text(json.dumps(tree, indent=1))
    (folder / "dataset_info.json").write_text(
        json.dumps({"name": "toy", "splits": listed}, indent=1)
    )
    for name, shards in splits.items():
        for index, shard in enumerate(shards):
            file = folder / f"toy-{name}.tfrecord-{index:05d}-of-{len(shards):05d}"
            file.write_bytes(b"".join(map(record, shard)))
    return folder


ROBOT_STEPS = {
    "observation": features({"state": tensor("float32", 1), "image": image(20, 20, 3)}),
    "action": tensor("float32", 1),
    "reward": tensor("float32"),
    "is_last": tensor("bool"),
    "is_terminal": tensor("bool"),
    "language_instruction": TEXT,
}


def robot_episode(episode, rows, is_last=True, last_action=0.0, last_reward=0.0):
    """By default, as the standard has it. Even episodes end in a terminal state."""
    last = np.arange(rows) == rows - 1
    return {
        "steps/observation/state": numbers(episode, rows),
        "steps/observation/image": [picture_file(frame) for frame in frames(episode, rows)],
        "steps/action": np.where(last, last_action, numbers(episode, rows)[:, 0] + 0.5),
        "steps/reward": np.where(last, last_reward, 1.0),
        "steps/is_last": last & is_last,
        "steps/is_terminal": last & (episode % 2 == 0),
        "steps/language_instruction": [f"tâche {episode}".encode()] * rows,
        "about/id": np.array(episode),
    }


def write_robot_rlds(folder, rows=(5, 3, 4, 6), **options):
    """Two episodes to a shard."""
    payloads = [example(robot_episode(e, count, **options)) for e, count in enumerate(rows)]
    splits = {
        "train": [payloads[at : at + 2] for at in range(0, len(rows), 2)],
        "val": [[example(robot_episode(9, 3, **options))]],
    }
    return write_rlds(folder, ROBOT_STEPS, splits, {"about": features({"id": tensor("int32")})})


COMPRESS = {
    None: bytes,
    "blosc": lambda data: numcodecs.blosc.compress(data, b"zstd", 5, 2, 2048),
    "zlib": zlib.compress,
    "gzip": gzip.compress,
    "zstd": numcodecs.Zstd().encode,
}


def write_zarr_array(folder, values, chunks=None, codec="blosc", order="C", separator="."):
    chunks = chunks or (4, *values.shape[1:])
    folder.mkdir(parents=True, exist_ok=True)
    (folder.parent / ".zgroup").write_text('{"zarr_format": 2}')
    header = {"shape": values.shape, "chunks": chunks, "dtype": values.dtype.str, "order": order}
    header |= {"compressor": codec and {"id": codec}, "filters": None, "fill_value": 0}
    (folder / ".zarray").write_text(
        json.dumps(header | {"dimension_separator": separator}, indent=1)
    )
    for corner in itertools.product(*map(range, itertools.repeat(0), values.shape, chunks)):
        part = values[tuple(slice(at, at + size) for at, size in zip(corner, chunks))]
        chunk = np.zeros(chunks, values.dtype)
        chunk[tuple(map(slice, part.shape))] = part
        file = folder / separator.join(str(at // size) for at, size in zip(corner, chunks))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(COMPRESS[codec](chunk.tobytes(order)))


def write_zarr(folder, rows=(5, 3, 4, 6), codec="blosc", frames_in_chunk=4, dtype=np.float32):
    state = np.concatenate([numbers(*each) for each in enumerate(rows)])
    images = np.concatenate([frames(*each) for each in enumerate(rows)]).astype(dtype)
    write_zarr_array(folder / "meta/episode_ends", np.cumsum(rows), codec=codec)
    write_zarr_array(folder / "data/state", state, codec=codec)
    write_zarr_array(folder / "data/action", state + 0.5, codec=codec)
    write_zarr_array(folder / "data/image", images, (frames_in_chunk, 20, 20, 3), codec)
    return folder


def write_aloha(folder, rows=(5, 3, 4, 6), jpeg=False, **storage):
    """The episodes' numbers are 0, 5, 10 and so on, so that their names sort in another order."""
    folder.mkdir(exist_ok=True)
    for episode, count in enumerate(rows):
        images = frames(episode, count)
        if jpeg:
            files = [picture_file(frame[:, :, ::-1].copy(), "JPEG") for frame in images]
            width = max(map(len, files)) + episode
            images = np.array([list(file.ljust(width, b"\0")) for file in files], np.uint8)
        with h5py.File(folder / f"episode_{5 * episode}.hdf5", "w") as file:
            file.attrs.update(sim=False, compress=jpeg)
            file["observations/qpos"] = numbers(episode, count)
            file["action"] = numbers(episode, count) + 0.5
            layout = {"chunks": (1, *images.shape[1:])} | storage
            file.create_dataset("observations/images/top", data=images, **layout)
    return folder


def write_maniskill(path, rows=(5, 3, 4, 6)):
    with h5py.File(path, "w") as file:
        for episode, count in enumerate(rows):
            group = file.create_group(f"traj_{5 * episode}")
            group["obs/state"] = group["env_states/actors/cube"] = numbers(episode, count + 1)
            group.create_dataset("obs/rgb", data=frames(episode, count + 1), compression="gzip")
            group["actions"], group["rewards"] = numbers(episode, count) + 0.5, np.ones(count)
            group["terminated"] = group["success"] = np.arange(count) % 2 == 0
            group["truncated"] = np.arange(count) >= 3
    entries = [{"episode_id": 5 * e, "episode_seed": e, "success": True} for e in range(len(rows))]
    about = {"env_info": {"env_id": "Toy-v1"}, "episodes": entries[::-1]}
    path.with_suffix(".json").write_text(json.dumps(about, indent=1))
    return path


def write_d3rlpy(path, rows=(5, 3, 4, 6), tuples=False):
    with h5py.File(path, "w") as file:
        file["columns"] = ["observations", "actions", "rewards", "terminated"]
        file["num_episodes"], file["version"] = len(rows), "2.1"
        for episode, count in enumerate(rows):
            file[f"observations_{episode}" + "_0" * tuples] = numbers(episode, count)
            if tuples:
                file[f"observations_{episode}_1"] = frames(episode, count)
            file[f"actions_{episode}"] = numbers(episode, count) + 0.5
            file[f"rewards_{episode}"] = np.ones((count, 1), np.float32)
            file[f"terminated_{episode}"] = episode % 2 == 0
    return path


def write_dreamer_chain(folder, rows=(5, 3, 4, 6), first=0, size=4, release=2025, action="action"):
    """One environment's episodes, numbered from `first`. Each reward is the action before it."""
    folder.mkdir(exist_ok=True)
    vector = np.concatenate([numbers(*each) for each in enumerate(rows, first)])
    is_first = vector[:, 0] % 1000 == 0
    is_last = np.roll(is_first, -1)
    stream = {
        "vector": vector,
        "image": np.concatenate([frames(*each) for each in enumerate(rows, first)]),
        action: np.where(is_last[:, None], 0, vector + 0.5),
        "reward": np.where(is_first, 0, vector[:, 0] - 0.5),
        "is_first": is_first,
        "is_last": is_last,
        "is_terminal": is_last & (vector[:, 0] // 1000 % 2 == 0),
    }
    stream |= {"reset": is_last} if release == 2023 else {"dyn/deter": -vector}
    paths = []
    for number, start in enumerate(range(0, len(vector), size)):
        chunk = {key: values[start : start + size] for key, values in stream.items()}
        length, successor = len(chunk["vector"]), f"e{first}c{number + 1}"
        if release == 2023:
            chunk = {
                k: np.concatenate([v, np.ones_like(v[:1]).repeat(size, 0)])[:size]
                for k, v in chunk.items()
            }
            successor = successor if length == size else "0" * 22
        name = f"20250101T1200{number:02d}F{first:06d}-e{first}c{number}-{successor}-{length}.npz"
        np.savez_compressed(folder / name, **chunk)
        paths.append(folder / name)
    return paths
