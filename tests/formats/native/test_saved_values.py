"""Arrays, generators and plain values come back as they were, or are refused when saved."""

import collections
import json
import sys
from typing import NamedTuple

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import assert_same

import episodic as ep

DTYPES = ["?", "u1", "i8", ">i2", ">u4", "f2", "f4", ">f8", "c8", ">c16", "S3", "U2", "g"]
SHAPES = arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
KEYS = st.text(max_size=3) | st.integers(-1, 2) | st.sampled_from(["0", None, 0.5, (1, "a"), b"k"])
LEAVES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.binary()
    | arrays.arrays(st.sampled_from(DTYPES), SHAPES)
)


class Moments(NamedTuple):
    count: int
    mean: object


@pytest.fixture(scope="module")
def round_trip(tmp_path_factory):
    def saved_and_loaded(value):
        ep.save(saved_and_loaded.path, value)
        return ep.load(saved_and_loaded.path)

    saved_and_loaded.path = tmp_path_factory.mktemp("values") / "value.h5"
    return saved_and_loaded


def containers(inner):
    dicts = st.dictionaries(KEYS, inner)
    return dicts | dicts.map(collections.OrderedDict) | st.tuples(inner, inner) | st.lists(inner)


@settings(max_examples=80)
@given(st.recursive(LEAVES, containers, max_leaves=6))
def test_any_plain_value_survives(round_trip, value):
    with np.printoptions(floatmode="unique"):
        assert repr(round_trip(value)) == repr(value)
    with h5py.File(round_trip.path) as file:
        listed = json.loads(file[".manifest"][()])["arrays"]
        assert all(isinstance(file[array["name"]], h5py.Dataset) for array in listed)


@pytest.mark.parametrize("dtype", DTYPES[:-2])
def test_h5py_reads_every_dtype_and_shape(round_trip, dtype):
    numbers = np.arange(-2, 4).reshape(2, 3)
    values = (numbers * (1 + 2j) if "c" in dtype else numbers).astype(dtype)
    saved = {"whole": values, "strided": values.T, "one": values[0, 0, ...], "none": values[:0]}
    assert_same(round_trip(saved), saved)
    with h5py.File(round_trip.path) as file:
        assert_same({name: file[name][...] for name in saved}, saved)


def test_many_entries_and_long_keys_are_saved(round_trip):
    value = {"é" * 30_000: np.arange(2)} | {str(n): np.int8(n % 100) for n in range(300)}
    assert_same(round_trip(value), value)
    with h5py.File(round_trip.path) as file:
        assert len(file) == 303 and file["299"][()] == 99


def test_named_tuples_and_counters_keep_their_class(round_trip):
    moments, milestones = round_trip([Moments(1, Moments(2, 3)), collections.Counter([30, 30])])
    assert type(moments) is type(moments.mean) is Moments and moments == (1, (2, 3))
    assert list(milestones.elements()) == [30, 30]


def test_a_named_tuple_whose_class_is_unknown_keeps_its_fields_and_imports_nothing(round_trip):
    kind = collections.namedtuple("State", "count mean", module="this")
    ep.save(round_trip.path, kind(1, 2))
    kind.__qualname__ = "Gone"
    loaded = ep.load(round_trip.path)
    assert repr(loaded) == "State(count=1, mean=2)" and type(loaded) is not kind
    assert "this" not in sys.modules


@pytest.mark.parametrize("bits", ["PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_generators_draw_and_spawn_as_unbroken_ones(round_trip, bits):
    seeds = [1, 2**100, np.array([3, 4]), np.random.SeedSequence(5).spawn(2)[1]]
    unbroken = [np.random.Generator(getattr(np.random, bits)(seed)) for seed in seeds]
    for rng in unbroken:
        rng.spawn(2), rng.integers(9, dtype=np.uint32)
    loaded, wanted = (
        [(rng.integers(2**32, dtype=np.uint32), rng.spawn(1)[0].random()) for rng in generators]
        for generators in (round_trip(unbroken), unbroken)
    )
    assert loaded == wanted and len({child for _, child in loaded}) == 4


def holding_itself():
    value = []
    value.append(value)
    return value


class MyBuffer(ep.Buffer):
    pass


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"net": object()}, "/net is a object, which cannot be saved"),
        ({frozenset(): 2}, "has the key frozenset"),
        (np.array([None]), "array of object"),
        ({"x": np.ma.array([1, 2], mask=[0, 1])}, "/x is a masked array"),
        (MyBuffer(3), "MyBuffer, which cannot be saved.*use pickle"),
        (holding_itself(), "holds itself"),
    ],
)
def test_what_would_not_come_back_is_refused(tmp_path, value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ep.save(tmp_path / "x.h5", value)
    assert not list(tmp_path.iterdir())
