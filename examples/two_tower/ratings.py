"""Reads who rated what, and when, from a Parquet or CSV file."""

import argparse
import csv
import io
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

import cuembed

DELIMITERS = ",;\t|"
# A spreadsheet may have a title and notes above its header.
MOST_LINES_BEFORE_HEADER = 30
MISSING = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "\\N"]
TIME_TYPES = [pa.int64(), pa.float64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")]

Parser = Callable[[pa.ChunkedArray], pa.ChunkedArray]


class Ratings(NamedTuple):
    """Oldest first. An id is the file's own integer, or the 64-bit hash of its text."""

    users: np.ndarray
    items: np.ndarray


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="Parquet, or CSV with a header, compressed or not")
    parser.add_argument("--user", required=True, metavar="COLUMN", help="integers or text")
    parser.add_argument("--item", required=True, metavar="COLUMN", help="integers or text")
    parser.add_argument(
        "--time", metavar="COLUMN", help="numbers or ISO dates (default: the rows are in order)"
    )
    parser.add_argument("--time-format", metavar="FORMAT", help="of other dates, as %%d/%%m/%%Y")
    parser.add_argument("--rating", metavar="COLUMN", help="numbers, for --min-rating")
    parser.add_argument("--min-rating", type=float, help="leave out the rows that are rated lower")


def read(options: argparse.Namespace) -> Ratings:
    """Ends the program with a message if the file is not what the options say."""
    if (options.rating is None) != (options.min_rating is None):
        sys.exit("--rating and --min-rating go together")
    names = [name for name in (options.user, options.item, options.time, options.rating) if name]
    if len(set(names)) != len(names):
        sys.exit("--user, --item, --time and --rating must name different columns")
    try:
        table = complete_rows(read_columns(options.file, names))
        if options.rating:
            stars = parsed(
                table, options.rating, [partial(pc.cast, target_type=pa.float64())], "numbers"
            )
            table = table.filter(pc.greater_equal(stars, options.min_rating))
        if options.time:
            parsers = [partial(pc.cast, target_type=kind) for kind in TIME_TYPES]
            if options.time_format:
                parsers = [partial(pc.strptime, format=options.time_format, unit="s")]
            times = parsed(table, options.time, parsers, "numbers, ISO dates or the --time-format")
            table = table.take(pc.sort_indices(times))
        return Ratings(ids_of(table, options.user), ids_of(table, options.item))
    except (OSError, TypeError, ValueError, csv.Error, pa.ArrowException) as error:
        sys.exit(f"{options.file}: {error}")


def read_columns(path: Path, names: list[str]) -> pa.Table:
    with pa.input_stream(path) as stream:
        start = stream.read(4)
    if start.startswith(b"PK"):
        raise ValueError("it is a workbook or a zip archive; save it as CSV")
    if start != b"PAR1":
        return read_csv(path, names)
    present = pa.parquet.read_schema(path).names
    if missing := [name for name in names if name not in present]:
        raise ValueError(f"there is no column {missing[0]!r}, only {present}")
    # Without pandas's metadata, an index is a column like the others.
    return pa.parquet.read_table(path, columns=names).replace_schema_metadata()


def read_csv(path: Path, names: list[str]) -> pa.Table:
    """Every cell is read as text, so that the ids 007 and 7 stay apart."""
    import charset_normalizer

    with pa.input_stream(path) as stream:
        text = charset_normalizer.from_bytes(stream.read()).best()
    if text is None:
        raise ValueError("it is neither Parquet nor text")
    lines = io.StringIO(str(text), newline=None)
    header, delimiter = find_header(lines, names)
    columns = [str(header.index(plain(name))) for name in names]
    table = pa.csv.read_csv(
        pa.BufferReader(f"\n{lines.read()}".encode()),
        pa.csv.ReadOptions(column_names=list(map(str, range(len(header))))),
        pa.csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=True, invalid_row_handler=skip_if_blank
        ),
        pa.csv.ConvertOptions(
            include_columns=columns, column_types=dict.fromkeys(columns, pa.string())
        ),
    )
    cells = [pc.utf8_normalize(pc.utf8_trim_whitespace(own), "NFC") for own in table.columns]
    cells = [pc.if_else(pc.is_in(own, pa.array(MISSING)), None, own) for own in cells]
    return pa.table(cells, names)


def plain(name: str) -> str:
    return " ".join(name.split()).casefold()


def find_header(lines: io.StringIO, names: list[str]) -> tuple[list[str], str]:
    """Reads up to the first line that has all the names, whichever delimiter parts them."""
    for line in islice(lines, MOST_LINES_BEFORE_HEADER):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            counts = [list(map(plain, cells)).count(plain(name)) for name in names]
            if min(counts) and max(counts) > 1:
                raise ValueError(f"two columns are named {names[np.argmax(counts)]!r}")
            if min(counts):
                return list(map(plain, cells)), delimiter
    lines.seek(0)
    raise ValueError(f"no header has the columns {names}; the file begins {lines.readline(200)!r}")


def skip_if_blank(row: pa.csv.InvalidRow) -> str:
    return "error" if row.text.strip(DELIMITERS + " \x1a") else "skip"


def complete_rows(table: pa.Table) -> pa.Table:
    gaps = np.array([column.is_null(nan_is_null=True).to_numpy() for column in table.columns])
    # A row with nothing in it is no rating, and needs no mention.
    if count := np.count_nonzero(gaps.any(0) & ~gaps.all(0)):
        print(f"Left out {count:,} rows that lack one of {table.column_names}", file=sys.stderr)
    return table.filter(~gaps.any(0))


def parsed(table: pa.Table, name: str, parsers: list[Parser], expected: str) -> pa.ChunkedArray:
    """A column of text, by the first parser that takes it all. Any other column stays as it is."""
    column = table[name]
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if kind not in (pa.string(), pa.large_string(), pa.string_view()):
        return column.cast(kind)
    # Before three digits, a comma may as well part thousands.
    column = pc.replace_substring_regex(column.cast(pa.string()), r"^(-?\d+),(\d\d?)$", r"\1.\2")
    reason = f"it begins with {column[:1].to_pylist()}"
    for parse in parsers:
        with suppress(pa.ArrowInvalid):
            # Only a parser that takes the first row can tell which of the others is wrong.
            parse(column[:1])
            try:
                return parse(column)
            except pa.ArrowInvalid as error:
                reason = str(error)
    raise ValueError(f"column {name!r} must hold {expected}: {reason}")


def ids_of(table: pa.Table, name: str) -> np.ndarray:
    ids, offsets = cuembed.from_arrow(table, [name])
    if (np.diff(offsets) != 1).any():
        raise ValueError(f"column {name!r} must hold one id in every row")
    return ids
