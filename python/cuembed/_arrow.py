"""Turns columns of Arrow data into the ids and offsets that a table set takes."""

import importlib
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_Ids = NDArray[np.int64]


class _Bags(NamedTuple):
    """One column. `lengths` is None if every row has one id."""

    ids: NDArray[Any]
    lengths: NDArray[Any] | None
    rows: int


def from_arrow(data: Any, columns: Sequence[str] | None = None) -> tuple[_Ids, _Ids]:
    """The ids of some columns, as one feature for each column and one bag for each row.

    A column holds integers, strings, bytes or lists of them, plain or dictionary-encoded. A null
    or a NaN is an empty bag, or a skipped entry of a list. An integer's id is its 64 bits. That of
    a string is the XXH3-64 of its UTF-8 bytes with seed 0. Whole floats count as integers in the
    range where their type is exact, since pandas stores integers with gaps as floats.

    Args:
        data: Anything that `pyarrow.table` takes: a record batch, a pandas or Polars frame, a dict.
        columns: The columns to take, in this order. By default all, but not a pandas index.

    Returns:
        The ids, one column after another, and `columns * rows + 1` offsets. Both are new NumPy
        arrays of int64.

    Raises:
        TypeError, ValueError: A column is missing or does not hold ids. The message names it.
        ImportError: The extra `cuembed[arrow]` is not installed.
    """
    return read_columns(data, columns)[1:]


def read_columns(data: Any, columns: Sequence[str] | None) -> tuple[list[str], _Ids, _Ids]:
    """`from_arrow`, with the names of the columns first."""
    chosen = _choose(data, columns)
    each = {name: _read_column(name, column) for name, column in chosen.items()}
    first, rows = next((name, bags.rows) for name, bags in each.items())
    offsets = np.zeros(len(each) * rows + 1, np.int64)
    for (name, bags), lengths in zip(each.items(), offsets[1:].reshape(len(each), -1), strict=True):
        if bags.rows != rows:
            raise ValueError(
                f"from_arrow: column {name!r} has {bags.rows} rows, but {first!r} has {rows}"
            )
        lengths[:] = 1 if bags.lengths is None else bags.lengths
    # The unsafe cast is that of uint64, which keeps its bits.
    ids = np.concatenate([bags.ids for bags in each.values()], dtype=np.int64, casting="unsafe")
    return list(each), ids, np.cumsum(offsets, out=offsets)


def _need(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"from_arrow needs {module}: pip install 'cuembed[arrow]'") from error


def _choose(data: Any, columns: Sequence[str] | None) -> dict[str, Any]:
    """The wanted columns, unconverted, so that one that is not wanted can do no harm."""
    data, labels = _labelled(data)
    names = list(map(str, labels))
    wanted = [columns] if isinstance(columns, str) else names if columns is None else columns
    wanted = list(map(str, wanted))
    if not wanted:
        raise ValueError("from_arrow: there are no columns, expected 1 or more")
    present, asked = Counter(names), Counter(wanted)
    for name in wanted:
        if not present[name]:
            raise ValueError(f"from_arrow: there is no column {name!r}, only {names}")
        if present[name] > 1 or asked[name] > 1:
            raise ValueError(f"from_arrow: column {name!r} comes twice")
    by_name = dict(zip(names, labels, strict=True))
    return {name: data[by_name[name]] for name in wanted}


def _labelled(data: Any) -> tuple[Any, list[Any]]:
    """Something that gives a column for each of the labels."""
    pa = _need("pyarrow")
    if isinstance(data, Mapping):
        return data, list(data)
    for library in ("pandas", "polars"):
        if issubclass(type(data), getattr(sys.modules.get(library), "DataFrame", ())):
            return data, list(data.columns)
    if not isinstance(data, pa.Table | pa.RecordBatch):
        try:
            data = pa.table(data)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"from_arrow: data has type {type(data).__name__}, expected a table, a record "
                f"batch, a data frame or a dict of columns ({error})"
            ) from error
    index = (data.schema.pandas_metadata or {}).get("index_columns", [])
    return data, [name for name in data.column_names if name not in index]


def _read_column(name: str, column: Any) -> _Bags:
    pa = _need("pyarrow")
    try:
        return _bags(_as_arrow(column))
    except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
        if isinstance(error, MemoryError):
            raise
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"from_arrow: column {name!r}: {error}") from error


def _as_arrow(column: Any) -> Any:
    """A chunked array."""
    pa = _need("pyarrow")
    if isinstance(column, str | bytes | Mapping):
        raise TypeError(f"it has type {type(column).__name__}, expected a value for each row")
    # Polars would give Arrow the addresses of its objects, and Arrow would cut NumPy's text off at
    # the first zero byte.
    if type(getattr(column, "dtype", None)).__name__ == "Object":
        column = column.to_list()
    elif isinstance(column, np.ndarray) and column.dtype.kind in "SU":
        column = column.tolist()
    # A pandas series exports a stream too, but one in which NaN is not null.
    if hasattr(column, "__arrow_c_stream__") and not hasattr(column, "iloc"):
        return column if isinstance(column, pa.ChunkedArray) else pa.chunked_array(column)
    if not isinstance(column, pa.Array):
        try:
            column = pa.array(column, from_pandas=True)
        except OverflowError:
            # Arrow takes Python's integers for signed ones, but hashes use all 64 bits.
            is_nested = pa.types.is_list(pa.infer_type(column, from_pandas=True))
            kind = pa.large_list(pa.uint64()) if is_nested else pa.uint64()
            column = pa.array(column, kind, from_pandas=True)
    return column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])


def _bags(column: Any) -> _Bags:
    pc, rows = _need("pyarrow.compute"), len(column)
    column = _decoded(column)
    if not _is_list(column.type):
        ids, is_kept = _entries(column)
        return _Bags(ids, is_kept, rows)
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    ids, is_kept = _entries(_decoded(pc.list_flatten(column)))
    if is_kept is not None:
        kept_before = np.concatenate([[0], np.cumsum(is_kept)])
        lengths = np.diff(kept_before[np.cumsum(lengths)], prepend=0)
    return _Bags(ids, lengths, rows)


def _is_list(kind: Any) -> bool:
    pa = _need("pyarrow")
    views = pa.ListViewType | pa.LargeListViewType
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | views)


def _is_text(kind: Any) -> bool:
    pa = _need("pyarrow")
    plain = pa.string(), pa.binary(), pa.large_string(), pa.large_binary()
    return kind in (*plain, pa.string_view(), pa.binary_view()) or (
        pa.types.is_fixed_size_binary(kind)
    )


def _decoded(column: Any) -> Any:
    """Text keeps its dictionary, so that each distinct string is hashed once."""
    pa = _need("pyarrow")
    if not pa.types.is_dictionary(column.type) or _is_text(column.type.value_type):
        return column
    chunks = [chunk.dictionary_decode() for chunk in column.chunks]
    return pa.chunked_array(chunks, column.type.value_type)


def _entries(values: Any) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
    """The ids of the values that are not null, and which those are, unless all are."""
    pa, kind = _need("pyarrow"), values.type
    if values.null_count == len(values):
        return np.empty(0, np.int64), np.zeros(len(values), bool)
    if pa.types.is_floating(kind):
        return _whole_numbers(values.to_numpy())
    if _is_text(kind):
        values = _hashed(values.cast(pa.large_binary()).combine_chunks().dictionary_encode())
    elif pa.types.is_dictionary(kind):
        values = pa.chunked_array(map(_hashed, values.chunks), pa.uint64())
    elif not pa.types.is_integer(kind):
        raise TypeError(f"it holds {kind}, expected integers, strings, bytes or lists of them")
    if not values.null_count:
        return values.to_numpy(), None
    return values.drop_null().to_numpy(), values.is_valid().to_numpy(zero_copy_only=False)


def _hashed(encoded: Any) -> Any:
    """The hashes of a dictionary array of text, with its nulls."""
    pa, xxhash = _need("pyarrow"), _need("xxhash")
    words = encoded.dictionary.cast(pa.large_binary())
    # A batch may come with the dictionary of its whole file.
    if len(words) > len(encoded):
        return _hashed(words.take(encoded.indices).dictionary_encode())
    texts = words.fill_null(b"").to_numpy(zero_copy_only=False)
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64, len(texts))
    is_null = words.is_null().to_numpy(zero_copy_only=False) if words.null_count else None
    return pa.array(hashes, mask=is_null).take(encoded.indices)


def _whole_numbers(floats: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Arrow has put NaN where a value was null."""
    is_kept, bits = ~np.isnan(floats), np.finfo(floats.dtype).nmant + 1
    kept = floats[is_kept]
    if (is_bad := (kept != np.rint(kept)) | (np.abs(kept) >= 2.0**bits)).any():
        raise ValueError(
            f"it holds the {floats.dtype} {kept[is_bad.argmax()]}, expected whole numbers below "
            f"2^{bits}, from where on that type cannot tell integers apart; store ids as integers"
        )
    return kept.astype(np.int64), is_kept
