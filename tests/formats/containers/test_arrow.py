"""Parquet and Arrow columns as arrays."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from episodic.formats.containers import arrow


@pytest.mark.parametrize("shape", [(4,), (4, 3), (4, 2, 3), (4, 1, 2, 1)])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float32", "U3"])
def test_arrays_come_back_from_a_parquet_file(tmp_path, shape, dtype):
    values = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    pq.write_table(pa.table({"a.b": arrow.from_array(values)}), tmp_path / "f", row_group_size=3)
    column = arrow.read_table(tmp_path / "f", 1e6)["a.b"]
    assert arrow.to_array(column).dtype.kind == values.dtype.kind
    np.testing.assert_array_equal(arrow.to_array(column), values)
    np.testing.assert_array_equal(arrow.to_array(column.slice(1, 2)), values[1:3])


def test_only_the_named_columns_are_read_from_either_container(tmp_path):
    table = pa.table({"a": [{"b": 1}], "a.b": [2], "c": [3]})
    pq.write_table(table, tmp_path / "parquet")
    with pa.ipc.new_file(str(tmp_path / "ipc"), table.schema) as writer:
        writer.write_table(table)
    for name in ("parquet", "ipc"):
        assert arrow.read_table(tmp_path / name, 1e6, ["a.b", "z"]).to_pydict() == {"a.b": [2]}


def test_bytes_become_blobs():
    data, offsets = arrow.to_blobs(pa.chunked_array([[b"x", b"one"], [b"", b"four"]]).slice(1))
    assert data.tobytes() == b"onefour" and offsets.tolist() == [0, 3, 3, 7]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([1.0, None], "missing"),
        ([[1.0], None], "missing"),
        ([[1.0, None]], "missing"),
        ([[1], [1, 2, 3], [1, 2]], "from 1 to 3 values"),
        ([b"bytes"], "not numbers or text"),
    ],
)
def test_what_is_no_array_is_refused(rows, message):
    with pytest.raises(ValueError, match=message):
        arrow.to_array(pa.array(rows))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"", "empty"),
        (b"PAR1 and then it was cut off", "not a whole Parquet file"),
    ],
)
def test_a_file_without_its_data_is_named(tmp_path, content, message):
    (tmp_path / "f").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        arrow.read_table(tmp_path / "f", 1e6)


def test_a_small_file_that_declares_too_much_is_refused(tmp_path):
    pq.write_table(pa.table({"zeros": np.zeros(10**6)}), tmp_path / "f")
    assert (tmp_path / "f").stat().st_size < 10**5
    with pytest.raises(ValueError, match="max_bytes"):
        arrow.read_table(tmp_path / "f", 1e6)
