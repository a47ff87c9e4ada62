import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from episodic import Ragged

ROWS = st.lists(st.lists(st.integers(-9, 9), max_size=20), max_size=8)


@given(ROWS, st.sampled_from([0, 0.5, 0.99, 1]))
def test_segment_operations_match_lists(rows, gamma):
    r = Ragged.from_list(rows)
    assert [row.tolist() for row in r] == rows
    assert r.sum().tolist() == [sum(row) for row in rows]
    for ours, plain in ((r.mean, np.mean), (r.min, min), (r.max, max)):
        np.testing.assert_allclose(ours(), [plain(row) if row else np.nan for row in rows])
    to_go = [
        [sum(x * gamma**k for k, x in enumerate(row[t:])) for t in range(len(row))] for row in rows
    ]
    np.testing.assert_allclose(r.to_go(gamma).values, [x for row in to_go for x in row], atol=1e-9)
    np.testing.assert_allclose(
        r.discounted_sum(gamma), [row[0] if row else 0 for row in to_go], atol=1e-9
    )
    padded, mask = r.pad(-1)
    assert padded.tolist() == [row + [-1] * (max(map(len, rows)) - len(row)) for row in rows]
    assert mask.sum(1).tolist() == [len(row) for row in rows]
    assert not np.shares_memory(padded, r.values)


@given(ROWS.filter(len), st.data())
def test_indexing_matches_lists(rows, data):
    r, count = Ragged.from_list(rows), len(rows)
    indices = data.draw(st.lists(st.integers(-count, count - 1)))
    part = data.draw(st.slices(count))
    mask = data.draw(st.lists(st.booleans(), min_size=count, max_size=count))
    assert (
        [r[i].tolist() for i in indices]
        == [row.tolist() for row in r[indices]]
        == [rows[i] for i in indices]
    )
    assert [row.tolist() for row in r[part]] == rows[part]
    assert [row.tolist() for row in r[mask]] == [row for row, keep in zip(rows, mask) if keep]
    for bad in (count, [-count - 1], [True] * (count + 1)):
        with pytest.raises(IndexError):
            r[bad]


def test_rows_may_hold_vectors():
    r = Ragged.from_lengths(np.arange(6.0).reshape(3, 2), [2, 0, 1])
    assert r.sum().tolist() == [[2, 4], [0, 0], [4, 5]]
    assert r.to_go(0.5).values.tolist() == [[1, 2.5], [2, 3], [4, 5]]
    assert (r - np.array([1, 2]))[2].tolist() == [[3, 3]]
    assert r.pad()[0].shape == (3, 2, 2)


def test_sums_do_not_lose_digits_or_overflow():
    assert Ragged.from_list([np.array([1e8, 1, -1e8], np.float32)]).sum().tolist() == [1]
    assert Ragged.from_list([np.full(3, 200, np.uint8)]).sum().tolist() == [600]
    assert Ragged.from_list([[True, True]]).sum().tolist() == [2]


@pytest.mark.parametrize("gamma", [0.5, 0.99, 0.999999])
def test_to_go_is_accurate_over_a_million_steps(gamma):
    remaining = np.arange(10**6, 0, -1)
    ours = Ragged(np.ones(10**6, np.float32), [0, 10**6]).to_go(gamma).values
    np.testing.assert_allclose(ours, -np.expm1(remaining * np.log(gamma)) / (1 - gamma), rtol=1e-9)


def test_a_nan_stays_in_its_row():
    r = Ragged.from_list([[1.0] * 30, [np.nan, np.inf], [1.0]])
    assert np.isfinite(r.to_go(0.9)[0]).all() and r.sum()[2] == 1


def test_arithmetic_keeps_the_offsets():
    r = Ragged.from_list([[1, 2], [3]])
    assert (1 - r * 10 + r)[0].tolist() == [-8, -17]
    assert (np.float32(2) * np.abs(-r) > 3).sum().tolist() == [1, 1]
    assert r.to_go(0.5).astype(np.float32)[0].dtype == np.float32
    assert pickle.loads(pickle.dumps(r)).offsets.tolist() == [0, 2, 3]
    assert Ragged.from_list([[1], []]).max(empty=-1).tolist() == [1, -1]
    with pytest.raises(ValueError, match="different offsets"):
        r + Ragged.from_list([[1], [2, 3]])
    with pytest.raises(ValueError, match="one row for each element"):
        r + np.ones((3, 1))


@pytest.mark.parametrize(
    ("offsets", "cause"),
    [
        ([], "starts with 0"),
        ([1, 3], "from 0"),
        ([0, 2], "number of values, 3"),
        ([0, 2, 1, 3], "decrease"),
        ([0.0, 3.0], "integers"),
        ([[0, 3]], "one axis"),
    ],
)
def test_bad_offsets_are_refused(offsets, cause):
    with pytest.raises(ValueError, match=cause):
        Ragged([1, 2, 3], offsets)
