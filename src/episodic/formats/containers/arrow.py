"""Parquet and Arrow IPC files, and their columns as NumPy arrays."""

from __future__ import annotations

import contextlib
import functools
import math
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from episodic.formats.containers import folders
from episodic.primitives.arrays import INT, Array, Index, offsets_of
from episodic.primitives.extras import needing
from episodic.primitives.memory import describe_bytes
from episodic.primitives.nest import Path

Column: TypeAlias = Any  # a pyarrow Array or ChunkedArray
Table: TypeAlias = Any

MOST_DEPTH = 32  # of lists and structs inside one another
_BYTES_OF_A_VALUE = 8
_BYTES_OF_A_CHARACTER = 4


@functools.cache
def pyarrow() -> Any:
    with needing("parquet"):
        import pyarrow
        import pyarrow.ipc
        import pyarrow.parquet
    return pyarrow


@contextlib.contextmanager
def parquet_file(path: pathlib.Path, as_dictionary: bool = False) -> Iterator[Any]:
    """A ParquetFile, of which only the footer has been read.

    A file holds a repeated value once. With `as_dictionary`, so do the columns of text and bytes
    that are read from it, which then cannot take much more memory than the footer declares.
    """
    library = pyarrow()
    folders.require_content(path)
    with library.OSFile(str(path)) as file:  # given a name, pyarrow might take it for a URL
        try:
            opened = library.parquet.ParquetFile(file)
        except library.ArrowInvalid as error:
            raise ValueError(f"it is not a whole Parquet file; get it again ({error})") from error
        kinds = (opened.schema.column(at).physical_type for at in range(len(opened.schema)))
        if as_dictionary and (leaves := [at for at, k in enumerate(kinds) if k == "BYTE_ARRAY"]):
            opened = library.parquet.ParquetFile(
                file, metadata=opened.metadata, read_dictionary=leaves
            )
        yield opened


def leaves_by_column(file: Any) -> dict[str, list[int]]:
    """For each column of a ParquetFile, the numbers of the leaves that it is stored as."""
    leaves: dict[str, list[int]] = {}
    for number, path in enumerate(file.reader.column_paths):
        leaves.setdefault(path[0], []).append(number)
    return leaves


def declared_bytes(file: Any, group: int, leaves: Sequence[int]) -> int:
    """About what some leaves of one row group take once they are read, from the footer."""
    chunks = map(file.metadata.row_group(group).column, leaves)
    return sum(max(c.total_uncompressed_size, c.num_values * _BYTES_OF_A_VALUE) for c in chunks)


def require_room(declared: int, max_bytes: float) -> None:
    if declared > max_bytes:
        raise ValueError(
            f"it declares {describe_bytes(declared)}, and there is room for "
            f"{describe_bytes(max_bytes)}; load fewer fields=, or raise max_bytes="
        )


def read_groups(file: Any, groups: Sequence[int], leaves: Sequence[int]) -> Table:
    """Some leaves of some row groups. pyarrow would take a dot in a name for a path."""
    return file.reader.read_row_groups(groups, column_indices=leaves, use_threads=False)


def read_table(path: pathlib.Path, max_bytes: float, names: Sequence[str] | None = None) -> Table:
    """A Parquet or Arrow IPC file, with all its columns, or with those of `names` that it has.
    Text and bytes from Parquet are dictionaries."""
    if folders.require_content(path).startswith(b"ARROW1"):
        require_room(path.stat().st_size, max_bytes)
        with pyarrow().OSFile(str(path)) as file:
            try:
                table = pyarrow().ipc.open_file(file).read_all()
            except pyarrow().ArrowInvalid as error:
                raise ValueError(f"it is not a whole Arrow file; get it again ({error})") from error
        return table.select([n for n in table.column_names if names is None or n in names])
    with parquet_file(path, as_dictionary=True) as file:
        columns = leaves_by_column(file)
        leaves = [leaf for n in columns if names is None or n in names for leaf in columns[n]]
        groups = range(file.num_row_groups)
        require_room(sum(declared_bytes(file, group, leaves) for group in groups), max_bytes)
        # Older releases of pyarrow cannot join the dictionaries of row groups inside a struct.
        tables = [read_groups(file, [group], leaves) for group in groups]
        return pyarrow().concat_tables(tables or [read_groups(file, [], leaves)])


def struct_leaves(column: Column, prefix: Path = ()) -> dict[Path, Column]:
    """The columns inside structs, by path. Any other column is its own only leaf.

    >>> list(struct_leaves(pyarrow().array([{"a": 1, "b": {"c": 2}}]), ("obs",)))
    [('obs', 'a'), ('obs', 'b', 'c')]
    """
    if not pyarrow().types.is_struct(column.type):
        return {prefix: column}
    _require_depth(len(prefix))
    leaves: dict[Path, Column] = {}
    for field, child in zip(column.type, column.flatten()):
        leaves |= struct_leaves(child, (*prefix, field.name))
    return leaves


def to_array(column: Column, max_bytes: float = math.inf) -> Array:
    """Numbers or text [N, ...], perhaps read-only. Each level of lists becomes an axis.

    Text is as wide as the longest in every row, and is refused if that takes over `max_bytes`.

    >>> to_array(pyarrow().array([[1, 2], [3, 4]])).tolist()
    [[1, 2], [3, 4]]
    """
    types, values = pyarrow().types, _plain(column)
    shape = [len(values)]
    while hasattr(values.type, "value_field"):  # a list of any kind
        _require_depth(len(shape))
        shape.append(_common_length(values))
        values = _plain(values.flatten())
    if is_text(values):
        distinct, numbers = distinct_values(values)
        texts = distinct.to_pylist()
        width = max(map(len, texts), default=0) * _BYTES_OF_A_CHARACTER
        require_room(max(len(texts), len(numbers)) * width, max_bytes)
        return np.array(texts, str)[numbers].reshape(shape)
    if types.is_dictionary(values.type):
        return to_array(values.dictionary)[to_array(values.indices)].reshape(shape)
    if not any(
        test(values.type) for test in (types.is_integer, types.is_floating, types.is_boolean)
    ):
        raise ValueError(f"it holds {values.type}, not numbers or text; leave it out with fields=")
    array: Array = values.to_numpy(zero_copy_only=False).reshape(shape)
    return array


def to_numbers(column: Column) -> Array:
    """`to_array`, which refuses text before it is spelled out in every row."""
    kind = getattr(column.type, "storage_type", column.type)
    while hasattr(kind, "value_type"):  # a list or a dictionary
        kind = getattr(kind.value_type, "storage_type", kind.value_type)
    if "string" in str(kind):
        raise ValueError("it holds text, not numbers; leave it out with fields=")
    return to_array(column)


def only_items(lists: Column) -> Column:
    """The item in each of these lists of one."""
    values = _plain(lists)
    if _common_length(values) != 1:
        raise ValueError("it holds lists, not single values; leave it out with fields=")
    return values.flatten()


def is_text(column: Column) -> bool:
    return _value_type(column) in ("string", "large_string", "string_view")


def is_binary(column: Column) -> bool:
    return _value_type(column) in ("binary", "large_binary", "binary_view")


def _value_type(column: Column) -> str:
    is_dictionary = pyarrow().types.is_dictionary(column.type)
    return str(column.type.value_type if is_dictionary else column.type)


def distinct_values(column: Column) -> tuple[Column, Index]:
    """The distinct values of a column of text or bytes, and which of them each row [N] has."""
    values = _plain(column)
    if not pyarrow().types.is_dictionary(values.type):
        values = values.dictionary_encode()
    return values.dictionary, to_array(values.indices).astype(INT)


def to_blobs(column: Column, max_bytes: float = math.inf) -> tuple[Array, Index]:
    """A column of bytes as uint8 data and offsets [N + 1], which `ArrayBlobs` takes."""
    if not is_binary(column):
        raise ValueError(f"it holds {column.type}, not bytes")
    if pyarrow().types.is_dictionary(column.type):
        distinct, numbers = distinct_values(column)
        require_room(int(np.diff(to_blobs(distinct)[1])[numbers].sum()), max_bytes)
        column = distinct.cast(pyarrow().large_binary()).take(numbers)
    values = _plain(column.cast(pyarrow().large_binary()))
    if len(values) == 0:
        return np.zeros(0, np.uint8), np.zeros(1, INT)
    _, offset_buffer, data = values.buffers()
    offsets = np.frombuffer(offset_buffer, INT, len(values) + 1, values.offset * INT.itemsize)
    return np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def from_array(values: Array) -> Column:
    """The inverse of `to_array`. One axis after the rows is a fixed-size list, as Hugging Face's
    `datasets` stores it, and more are plain lists."""
    library = pyarrow()
    column = library.array(values.ravel().tolist() if values.dtype.kind == "U" else values.ravel())
    if values.ndim == 2:
        return library.FixedSizeListArray.from_arrays(column, values.shape[1])
    for size in reversed(values.shape[1:]):
        offsets = offsets_of(np.full(len(column) // size, size))
        column = library.ListArray.from_arrays(library.array(offsets, library.int32()), column)
    return column


def _plain(column: Column) -> Column:
    """One array, of no extension type and with no missing value."""
    if isinstance(column, pyarrow().ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    column = getattr(column, "storage", column)
    if column.null_count:
        raise ValueError(f"{column.null_count:,} values are missing; leave it out with fields=")
    return column


def _common_length(lists: Column) -> int:
    if pyarrow().types.is_fixed_size_list(lists.type):
        return int(lists.type.list_size)
    lengths = np.diff(lists.offsets.to_numpy())
    if (lengths != lengths[:1]).any():
        raise ValueError(
            f"its lists have from {lengths.min()} to {lengths.max()} values, so they are no array; "
            "leave it out with fields="
        )
    return int(lengths.max(initial=0))


def _require_depth(depth: int) -> None:
    if depth >= MOST_DEPTH:
        raise ValueError(f"it is nested more than {MOST_DEPTH} deep")
