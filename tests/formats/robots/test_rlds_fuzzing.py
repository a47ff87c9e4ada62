"""Damaged RLDS folders, in a process with little memory and time. Only FormatError may come out.

For a longer run: python test_rlds_fuzzing.py FOLDER SEED ROUNDS
"""

import json
import pathlib
import random
import sys
import time
import warnings
import zlib

import numpy as np
import pytest
import robot_writers as write
from robot_writers import TEXT, example, sequence, tensor

import episodic as ep

MORE_STEPS = {
    "words": sequence(TEXT),
    "grid": tensor("int16", -1, -1, encoding="zlib"),
    "raw": tensor("float64", 1, encoding="bytes"),
    "big": tensor("uint64", optional=True),
}
MORE_LISTS = {
    "steps/words/ragged_flat_values": [b"a", b"bb", b"c"],
    "steps/words/ragged_row_lengths_0": np.array([1, 0, 2]),
    "steps/grid/value": [zlib.compress(bytes(4))] * 3,
    "steps/grid/shape": np.array([[1, 2], [2, 1], [1, 2]]),
    "steps/raw": [bytes(8)] * 3,
    "steps/big": np.array([1, -1, 300]),
}
ODD_NUMBERS = [-1, 0, 1, 2, 3, 127, 128, 2**15, 2**31 - 1, 2**31, 2**62, -(2**63)]
ODD_JSON = [*ODD_NUMBERS, "-1", "0", "2147483647", None, "", [], {}, TEXT, "zlib", "bytes", "bool"]


def damaged_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, size = rng.randrange(len(data) + 1), rng.choice([0, 1, 1, 1, 4, 200])
        new = [rng.randbytes(size), write.varint(rng.choice(ODD_NUMBERS)), b"", data[:size]]
        data[at : at + size] = rng.choice(new)
    return bytes(data)


def damaged_lists(lists, rng):
    """A well-formed message, with one list changed or missing."""
    lists, key = dict(lists), rng.choice(list(lists))
    old = lists.pop(key)
    odd = np.array([rng.choice(ODD_NUMBERS) for _ in range(np.size(old))])
    strings = [damaged_bytes(each, rng) for each in old] if isinstance(old, list) else []
    choices = [odd, odd.astype(float), strings, rng.choice(list(lists.values())), odd[1:]]
    return lists | {key: rng.choice(choices)} if rng.random() < 0.9 else lists


def damaged_json(value, rng):
    if not (isinstance(value, dict | list) and value and rng.random() < 0.95):
        return rng.choice(ODD_JSON)
    place = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[place] = damaged_json(value[place], rng)
    return value


def write_damaged(folder, rng):
    lists = [write.robot_episode(episode, 3) | MORE_LISTS for episode in range(2)]
    kind = rng.choice(["file", "payload", "payload", "lists", "lists", "features", "dataset_info"])
    payloads = [example(each) for each in lists]
    if kind in ("payload", "lists"):  # the checksums are then valid
        payloads[rng.randrange(2)] = (
            damaged_bytes(payloads[0], rng)
            if kind == "payload"
            else example(damaged_lists(lists[0], rng))
        )
    write.write_rlds(folder, write.ROBOT_STEPS | MORE_STEPS, {"train": [payloads]})
    if kind == "file":
        [shard] = folder.glob("*.tfrecord*")
        shard.write_bytes(damaged_bytes(shard.read_bytes(), rng))
    elif kind in ("features", "dataset_info"):
        file = folder / f"{kind}.json"
        file.write_text(json.dumps(damaged_json(json.loads(file.read_text()), rng)))


def fuzz(folder, seed, rounds):
    import resource

    ep.load(write.write_robot_rlds(folder / "whole"))["obs/image"].values[:]  # imports the extras
    in_use = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**29, in_use + 2**29))
    warnings.simplefilter("error", RuntimeWarning)
    refused = 0
    for number in range(rounds):
        rng = random.Random(f"{seed} {number}")
        write_damaged(folder, rng)
        began = time.process_time()
        try:
            data = ep.load(folder, last_row=rng.choice([None, "step"]), max_bytes=2**26)
            for column in data.parts.columns.values():
                np.asarray(column)
        except ep.FormatError as error:
            refused += 1
            assert "MemoryError" not in str(error) and "Warning" not in str(error), (number, error)
        assert time.process_time() - began < 1, number
    return refused


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
def test_damage_gives_only_format_errors(tmp_path):
    from support import output_of

    assert 150 < int(output_of([__file__, tmp_path, 0, 250])) < 250


if __name__ == "__main__":
    print(fuzz(pathlib.Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])))
