"""Reads who rated what, and when, from a Parquet or CSV file."""

import argparse
import csv
import io
import re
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
import pyarrow.dataset

import cuembed

DELIMITERS = ",;\t|"
# A spreadsheet may have a title and notes above its header.
MOST_LINES_BEFORE_HEADER = 30
MISSING = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "\\N"]
TIME_TYPES = [pa.int64(), pa.float64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")]
NUMBER_OR_DATE = re.compile(r"[-\d .,:/]+")

Parser = Callable[[pa.ChunkedArray], pa.ChunkedArray]


class Ratings(NamedTuple):
    """Oldest first. An id is the file's own integer, or the 64-bit hash of its text."""

    users: np.ndarray
    items: np.ndarray


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a Parquet file or folder, or CSV with a header")
    parser.add_argument("--user", required=True, metavar="COLUMN", help="integers or text")
    parser.add_argument("--item", required=True, metavar="COLUMN", help="integers or text")
    parser.add_argument(
        "--time", metavar="COLUMN", help="numbers or ISO dates (default: the rows are in order)"
    )
    parser.add_argument("--time-format", metavar="FORMAT", help="of other dates, as %%d/%%m/%%Y")
    parser.add_argument("--rating", metavar="COLUMN", help="numbers, for --min-rating")
    parser.add_argument("--min-rating", type=float, help="leave out the rows that are rated lower")
    parser.add_argument(
        "--quotes",
        choices=["cells", "text"],
        help="whether they enclose cells or are text (default: cells, but stop if in doubt)",
    )


def read(options: argparse.Namespace) -> Ratings:
    """Ends the program with a message if the file is not what the options say."""
    if (options.rating is None) != (options.min_rating is None):
        sys.exit("--rating and --min-rating go together")
    names = [name for name in (options.user, options.item, options.time, options.rating) if name]
    if len(set(names)) != len(names):
        sys.exit("--user, --item, --time and --rating must name different columns")
    try:
        table = complete_rows(read_columns(options.file, names, options.quotes))
        if options.rating:
            stars = parsed(
                table, options.rating, [partial(pc.cast, target_type=pa.float64())], "numbers"
            )
            table = table.filter(pc.greater_equal(stars, options.min_rating))
        if options.time:
            parsers: list[Parser] = [partial(pc.cast, target_type=kind) for kind in TIME_TYPES]
            parsers.append(utc_times)
            if options.time_format:
                parsers = [partial(pc.strptime, format=options.time_format, unit="s")]
            times = parsed(table, options.time, parsers, "numbers, ISO dates or the --time-format")
            table = table.take(pc.sort_indices(times))
        return Ratings(ids_of(table, options.user), ids_of(table, options.item))
    except (OSError, TypeError, ValueError, csv.Error, pa.ArrowException) as error:
        sys.exit(f"{options.file}: {error}")


def read_columns(path: Path, names: list[str], quotes: str | None) -> pa.Table:
    if not path.is_dir():
        with pa.input_stream(path) as stream:
            start = stream.read(4)
        if start.startswith(b"PK"):
            raise ValueError("it is a workbook or a zip archive; save it as CSV")
        if start == b"\xfd7zX":
            raise ValueError("it is compressed with xz; unpack it, or use gzip, bzip2 or zstd")
        if start != b"PAR1":
            return read_csv(path, names, quotes)
    files = pa.dataset.dataset(path, partitioning="hive")
    present = files.schema.names
    if missing := [name for name in names if name not in present]:
        raise ValueError(f"there is no column {missing[0]!r}, only {present}")
    # Without pandas's metadata, an index is a column like the others.
    return files.to_table(columns=names).replace_schema_metadata()


def read_csv(path: Path, names: list[str], quotes: str | None) -> pa.Table:
    """Every cell is read as text, so that the ids 007 and 7 stay apart."""
    import charset_normalizer

    with pa.input_stream(path) as stream:
        text = charset_normalizer.from_bytes(stream.read()).best()
    if text is None:
        raise ValueError("it is not Parquet, text, or text in a .gz, .bz2, .lz4 or .zst file")
    lines = io.StringIO(str(text), newline=None)
    header, delimiter = find_header(lines, names)
    columns = [str(header.index(plain(name))) for name in names]
    # Blank lines stand for those up to the header, so that the others keep their numbers.
    body = "\n" * lines.getvalue().count("\n", 0, lines.tell()) + lines.read()
    if quotes is None and '"' in body:
        refuse_stray_quotes(body.split("\n"), delimiter, len(header), list(map(int, columns)))
    table = pa.csv.read_csv(
        pa.BufferReader(f"\n{body}".encode()),
        # A thread of Arrow's that still holds the Python handler at exit aborts the process.
        pa.csv.ReadOptions(column_names=list(map(str, range(len(header)))), use_threads=False),
        pa.csv.ParseOptions(
            delimiter=delimiter,
            quote_char=False if quotes == "text" else '"',
            newlines_in_values=True,
            invalid_row_handler=skip_if_blank,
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


def refuse_stray_quotes(lines: list[str], delimiter: str, width: int, columns: list[int]) -> None:
    """A stray quote makes one cell of all the lines up to the next quote.

    Such a cell seldom ends as the standard asks. If it does, one of its lines looks like a row.
    """
    csv.field_size_limit(2**31 - 1)
    rows, end = csv.reader(lines, delimiter=delimiter), 0
    for row in rows:
        start, end = end, rows.line_num
        if end == start + 1:
            continue
        numbers = [i for i in columns if i < len(row) and NUMBER_OR_DATE.fullmatch(row[i])]
        suspects = [
            at
            for at in range(start + 1, end)
            if looks_like_a_row(lines[at].split(delimiter), width, numbers)
        ]
        try:
            next(csv.reader(lines[start:end], delimiter=delimiter, strict=True))
        except csv.Error:
            suspects.append(start + 1)
        if suspects:
            raise ValueError(
                f"a quote on line {start + 1} opens a cell that takes in line {suspects[0] + 1}, "
                f"which may be a row: {lines[suspects[0]][:80]!r}. Remove the quote, or pass "
                "--quotes text if no quote encloses a cell, or --quotes cells if this one does"
            )


def looks_like_a_row(cells: list[str], width: int, numbers: list[int]) -> bool:
    """Unlike prose, even a damaged row has a number in one of the columns that hold them."""
    if not numbers:
        return len(cells) >= width
    return len(cells) > 1 and any(
        NUMBER_OR_DATE.fullmatch(cells[i]) for i in numbers if i < len(cells)
    )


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


def utc_times(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.replace_substring(column, " UTC", "Z").cast(pa.timestamp("ns", "UTC"))


def ids_of(table: pa.Table, name: str) -> np.ndarray:
    column = table[name]
    if column.type == pa.uuid() or pa.types.is_fixed_size_binary(column.type):
        column = column.cast(pa.binary(column.type.byte_width)).cast(pa.binary())
    elif pa.types.is_decimal(column.type):
        column = column.cast(pa.string())
    elif column.type == pa.string():
        if rounded := column.filter(pc.match_substring_regex(column, r"^\d[.,]\d+[eE]\+\d+$")):
            raise ValueError(f"column {name!r} has the id {rounded[0]}, which was saved rounded")
        # pandas writes 7 as 7.0 once a column has a gap. Among ids such as 1.1, the 1.0 is a name.
        whole = pc.replace_substring_regex(column, r"^(-?\d+)[.,]00?$", r"\1")
        if not pc.any(pc.match_substring_regex(whole, r"^-?\d+[.,]\d+$")).as_py():
            column = whole
    ids, offsets = cuembed.from_arrow(pa.table({name: column}), [name])
    if (np.diff(offsets) != 1).any():
        raise ValueError(f"column {name!r} must hold one id in every row")
    return ids
