"""Damage to a saved file is refused by name, and never gets a valid checksum."""

import pickle
import struct
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import episodic as ep
from episodic.formats.native import classes
from episodic.primitives.pieces import Pieces
from episodic.primitives.state import Saveable

REWARDS = np.random.default_rng(0).random(2048)


def dataset():
    steps = {"obs": np.arange(2048), "action": np.ones(2048), "cost": REWARDS}
    return ep.Episodes.from_steps(steps | {"reward": np.ones(2048), "terminated": REWARDS < 0.01})


def buffer():
    made = ep.Buffer(2048)
    made.extend(dataset())
    return made


def damage(path, values):
    whole = path.read_bytes()
    assert REWARDS.tobytes() in whole
    path.write_bytes(whole.replace(REWARDS.tobytes(), values.tobytes()))


def test_every_flipped_byte_and_every_cut_is_noticed(tmp_path):
    path = tmp_path / "small.h5"
    ep.save(path, {"x": np.arange(6), "y": "text"})
    whole = path.read_bytes()
    damaged = [
        whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in range(len(whole))
    ]
    for content in [*damaged, *(whole[:at] for at in range(0, len(whole), 37)), whole + b"\0"]:
        path.write_bytes(content)
        with pytest.raises(ep.FormatError, match="small.h5"):
            ep.load(path)


def test_the_cause_is_named(tmp_path):
    path = tmp_path / "run.h5"
    ep.save(path, dataset())
    with pytest.raises(ep.FormatError, match="max_bytes"):
        ep.load(path, max_bytes=100)
    whole = path.read_bytes()
    for content, cause in (
        (whole[:8] + struct.pack("<I", 3) + whole[12:], "version 3, newer.*upgrade"),
        (whole[:8] + struct.pack("<I", 1) + whole[12:], "damaged"),
        (whole[:-9], "incomplete"),
    ):
        path.write_bytes(content)
        with pytest.raises(ep.FormatError, match=cause):
            ep.load(path)


@pytest.mark.parametrize(
    "values",
    [-REWARDS, REWARDS[::-1], REWARDS.reshape(-1, 64)[[1, 0, *range(2, 32)]]],
    ids=["negated", "reversed", "two sectors swapped"],
)
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (buffer, {}),
        (dataset, {}),
        (dataset, {"mmap": True, "verify": True}),
        (dataset, {"episodes": [0]}),
    ],
)
def test_changes_that_keep_the_sums_are_refused(tmp_path, values, make, options):
    ep.save(tmp_path / "x.h5", make())
    damage(tmp_path / "x.h5", values)
    with pytest.raises(ep.FormatError, match="/steps/cost: its checksum"):
        ep.load(tmp_path / "x.h5", **options)


@pytest.mark.parametrize(
    "derive",
    [
        lambda data: data,
        lambda data: data.select(["cost"]),
        lambda data: data.with_fields(obs_copy=data["obs"]),
        lambda data: data.with_fields(price=data["cost"]).select(["price"]),
        lambda data: data.split(0.5),
        lambda data: ep.Buffer(2048).extend(data),
        lambda data: {"part": data[1]["cost"][::-1]},
        lambda data: pickle.loads(ForkingPickler.dumps(data)),
        lambda data: pickle.loads(pickle.dumps(data)),
    ],
)
def test_damage_in_a_mapped_file_is_not_saved_again(tmp_path, derive):
    ep.save(tmp_path / "x.h5", dataset())
    damage(tmp_path / "x.h5", -REWARDS)
    mapped = ep.load(tmp_path / "x.h5", mmap=True, fields=["obs", "cost"])
    with pytest.raises(ep.FormatError, match="x.h5: /steps/cost: its checksum"):
        ep.save(tmp_path / "y.h5", derive(mapped))
    assert not (tmp_path / "y.h5").exists()
    ep.save(tmp_path / "y.h5", mapped.select(["obs"]))
    assert ep.load(tmp_path / "y.h5")["obs"].values.tolist() == list(range(2048))


def test_damage_in_a_mapped_file_is_not_written_in_another_format(tmp_path):
    ep.save(tmp_path / "x.h5", dataset())
    damage(tmp_path / "x.h5", -REWARDS)
    with pytest.raises(ep.FormatError, match="/steps/cost: its checksum"):
        ep.save(tmp_path / "y.hdf5", ep.load(tmp_path / "x.h5", mmap=True), "d4rl", lossy=True)


class PartReader(Saveable):
    """Stands where a Buffer does, and reads only the runs of rows in `runs`."""

    runs = ()

    def state(self):
        pieces = Pieces(REWARDS.shape, REWARDS.dtype, lambda: np.array_split(REWARDS, 5))
        return {"steps": {"cost": pieces}, "final": {}}

    def __setstate__(self, state):
        self.read = [np.empty(stop - first) for first, stop in self.runs]
        for (first, _), out in zip(self.runs, self.read):
            state["steps"]["cost"].read_rows(first, out)


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.integers(0, 8), min_size=2, max_size=2).map(sorted), max_size=4),
    st.integers(0, 2047),
)
def test_an_array_is_verified_in_full_whichever_parts_are_read(tmp_path_factory, eighths, at):
    path, runs = tmp_path_factory.getbasetemp() / "parts.h5", (256 * np.array(eighths)).tolist()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(classes, "class_of", lambda tag: PartReader)
        patch.setattr(classes, "tag_of", lambda kind: "Buffer")
        patch.setattr(PartReader, "runs", runs)
        ep.save(path, PartReader())
        assert [part.tolist() for part in ep.load(path).read] == [
            REWARDS[first:stop].tolist() for first, stop in runs
        ]
        damage(path, np.where(np.arange(2048) == at, 0, REWARDS))
        with pytest.raises(ep.FormatError, match="/steps/cost: its checksum"):
            ep.load(path)
