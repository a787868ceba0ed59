"""`from_arrow`, against the same reading done one value at a time in Python."""

import datetime
import decimal
import sys
import uuid
from itertools import accumulate

import numpy as np
import pytest

import cuembed
from cuembed import from_arrow

pa = pytest.importorskip("pyarrow")
xxhash = pytest.importorskip("xxhash")


def id_of(value):
    if isinstance(value, str | bytes):
        value = xxhash.xxh3_64_intdigest(value.encode() if isinstance(value, str) else value)
    return (int(value) + 2**63) % 2**64 - 2**63


def assert_reads(data, *columns, names=None):
    rows = [row if isinstance(row, list) else [row] for column in columns for row in column]
    bags = [[id_of(value) for value in row if value is not None and value == value] for row in rows]
    ids, offsets = from_arrow(data, names)
    assert ids.dtype == offsets.dtype == np.int64 and ids.flags.writeable
    assert ids.tolist() == [each for bag in bags for each in bag]
    assert offsets.tolist() == [0, *accumulate(map(len, bags))]


def test_known_answers():
    data = {"user": [7, None, -1], "tags": [["", None], None, ["a"]]}
    ids, offsets = from_arrow(data)
    # The last two are XXH3-64's published values.
    assert ids.view(np.uint64).tolist() == [7, 2**64 - 1, 0x2D06800538D394C2, 0xE6C632B61E964E1F]
    assert offsets.tolist() == [0, 1, 1, 2, 3, 3, 4]


WORDS = ["b", "", "naïve ☃", "b", "a word that is longer than a view's prefix"]
VALUES = {
    pa.int8(): [-128, 0, 127],
    pa.uint32(): [2**32 - 1, 0, 5],
    pa.int64(): [-(2**63), 2**63 - 1, 2**53 + 1],
    pa.uint64(): [2**64 - 1, 2**63, 3],
    pa.float32(): [1 - 2.0**24, float("nan"), 2.0**24 - 1],
    pa.float64(): [2.0**53 - 1, float("nan"), -0.0],
    pa.string(): WORDS,
    pa.large_string(): WORDS,
    pa.string_view(): WORDS,
    pa.binary(): [b"\xff\x00", b"", b"\x00"],
    pa.binary_view(): [b"\xff\x00", b"", b"\x00"],
    pa.binary(2): [b"ab", b"\x00\x00", b"ab"],
}


def layouts(array):
    """The same values, as they may lie in memory."""
    yield array
    yield pa.chunked_array([array[:1], array[1:1], array[1:]])
    yield pa.concat_arrays([array, array, array])[len(array) : 2 * len(array)]


@pytest.mark.parametrize("nulls", [[], [None]])
@pytest.mark.parametrize("kind", VALUES, ids=str)
def test_one_value_a_row(kind, nulls):
    rows = [*nulls, *VALUES[kind], *nulls]
    for column in layouts(pa.array(rows, kind)):
        assert_reads(pa.table({"x": column}), rows)


@pytest.mark.parametrize("nest", [pa.list_, pa.large_list, pa.list_view])
@pytest.mark.parametrize("kind", VALUES, ids=str)
def test_lists(kind, nest):
    values = VALUES[kind]
    for rows in ([values, [], values[1:]], [None, [None, *values], [], [None], values[:1], None]):
        for column in layouts(pa.array(rows, nest(kind))):
            assert_reads(pa.table({"x": column}), rows)


def test_a_null_list_hides_the_values_under_it():
    rows = [[1, 2], None, [5, None]]
    hiding = pa.ListArray.from_arrays(
        [0, 2, 4, 6], [1, 2, 3, 4, 5, None], mask=pa.array([False, True, False])
    )
    for column in (*layouts(hiding), *layouts(pa.array(rows, pa.list_(pa.int32(), 2)))):
        assert_reads({"x": column}, rows)


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("words", [["a", None, "c", "d", "e"], [4, None, 6, 7, 8], [[1], None, []]])
def test_dictionaries(words, repeats):
    first = pa.DictionaryArray.from_arrays([2, None, 1, 0] * repeats, words)
    second = pa.DictionaryArray.from_arrays([0, 0], words[::-1])
    rows = [words[2], None, None, words[0]] * repeats + [words[-1]] * 2
    assert_reads({"x": pa.chunked_array([first, second])}, rows)
    if not isinstance(words[0], list):
        lists = pa.ListArray.from_arrays([0, 3, 3, 4], first)
        assert_reads({"x": lists}, [rows[:3], [], rows[3:4]])


@pytest.mark.parametrize("kind", [pa.null(), pa.string(), pa.list_(pa.null()), pa.float64()])
@pytest.mark.parametrize("count", [0, 3])
def test_nothing_but_nulls(kind, count):
    data = pa.table({"x": pa.nulls(count, kind), "y": pa.array(range(count), pa.int64())})
    assert_reads(data, [None] * count, range(count))
    assert_reads(pa.Table.from_batches([], data.schema), [], [])


def test_pythons_integers_keep_all_their_bits():
    flat, nested, gaps = [2**64 - 1, None], [[], [2**63, 1]], [2**60 + 1, float("nan")]
    assert_reads({"a": flat, "b": nested, "c": gaps}, flat, nested, gaps)


def test_columns_are_chosen_and_the_others_not_read():
    data = {"a": [1, 2], "junk": [object(), 0.5], "b": [[3], []]}
    assert_reads(data, data["b"], data["a"], names=["b", "a"])


def test_pandas_and_its_files(tmp_path):
    pd, pq = pytest.importorskip("pandas"), pytest.importorskip("pyarrow.parquet")
    columns = {"gaps": [1, None, 3], "text": ["a", None, "b"], "lists": [[1, 2], None, []]}
    frame = pd.DataFrame(columns, index=pd.Index([9, 4, 7], name="row"))
    frame["kinds"] = pd.Categorical(["x", "y", None])
    frame["large"] = pd.array([2**62 + 1, None, 0], "Int64")
    expected = *columns.values(), ["x", "y", None], [2**62 + 1, None, 0]
    frame.to_parquet(tmp_path / "frame.parquet")
    batch = next(pq.ParquetFile(tmp_path / "frame.parquet").iter_batches())
    for data in (frame, pa.table(frame), batch, pd.read_parquet(tmp_path / "frame.parquet")):
        assert_reads(data, *expected)
        with pytest.raises(ValueError, match="no column 'row'"):
            from_arrow(data, ["row"])
    assert_reads(pd.DataFrame([[1, 2]]), [2], names=[1])


def test_polars():
    pl = pytest.importorskip("polars")
    columns = {"id": [1, None], "text": [None, "a"], "lists": [["a", None], []], "none": [None] * 2}
    frame = pl.DataFrame(columns).with_columns(
        kinds=pl.col("text").cast(pl.Categorical),
        many=pl.col("lists").cast(pl.List(pl.Categorical)),
    )
    for data in (frame, frame.to_arrow()):
        assert_reads(data, *columns.values(), columns["text"], columns["lists"])


def test_a_stream_of_batches():
    table = pa.table({"x": [1, 2, 3]})
    assert_reads(table.to_reader(max_chunksize=2), [1, 2, 3])


@pytest.mark.parametrize(
    ("column", "error", "words"),
    [
        ([1.0, 2.5], ValueError, "2.5"),
        ([[1.0], [float("inf")]], ValueError, "inf"),
        ([2.0**53, 0], ValueError, r"2\^53"),
        (np.array([-(2**24), 0], np.float32), ValueError, r"2\^24"),
        ([True, False], TypeError, "bool"),
        ([[[1]], []], TypeError, "list"),
        ([{"a": 1}, None], TypeError, "struct"),
        ([datetime.date(2020, 1, 1)] * 2, TypeError, "date"),
        ([decimal.Decimal(1)] * 2, TypeError, "decimal"),
        ([1, "a"], ValueError, "'a'"),
        ([2**64, 1], ValueError, "too (large|big)"),
        ([2**63, -1], ValueError, "negative"),
        ("ab", TypeError, "str"),
        (7, TypeError, "int"),
        ([1, 2, 3], ValueError, "3 rows"),
    ],
)
def test_a_bad_column_is_named(column, error, words):
    with pytest.raises(error, match=f"column 'bad'.*{words}"):
        from_arrow({"good": [1, 2], "bad": column})


def test_bad_arguments():
    twice = pa.table([[1], [2], [3]], names=["a", "a", "b"])
    assert_reads(twice, [3], names=["b"])
    for columns, words in [(None, "'a' comes twice"), (["b"] * 2, "twice"), ([], "no columns")]:
        with pytest.raises(ValueError, match=words):
            from_arrow(twice, columns)
    with pytest.raises(TypeError, match="data has type str"):
        from_arrow("ratings.parquet")


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"cuembed\[arrow\]"):
        from_arrow({"a": [1]})


def test_a_set_takes_the_result():
    tables = cuembed.TableSet([np.eye(3, dtype=np.float32)] * 2, mode="sum")
    out = tables.forward(*from_arrow({"a": [2, None], "b": [[0, 0], [1]]}))
    assert out.tolist() == [[0, 0, 1, 2, 0, 0], [0, 0, 0, 0, 1, 0]]


def test_polars_objects_are_read_by_value():
    pl = pytest.importorskip("polars")
    for values in ([10**6, int("1000000"), None], ["ab", "".join("ab"), "c"]):
        assert_reads(pl.DataFrame({"id": pl.Series(values, dtype=pl.Object)}), values)
    with pytest.raises((TypeError, ValueError), match="column 'id'"):
        from_arrow(pl.DataFrame({"id": [uuid.UUID(int=1)]}))


@pytest.mark.parametrize("values", [[b"a\0b", b"a\0c", b"\0d"], ["a\0b", "a\0c", "é"]])
def test_numpy_text_may_hold_zero_bytes(values):
    assert_reads({"id": np.array(values)}, values)
    assert_reads({"id": [np.array(values)]}, [values])
