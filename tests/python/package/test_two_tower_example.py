"""The recommender example, on ratings that are made up here."""

import argparse
import gzip
import lzma
import re
import runpy
import uuid
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from support.runtime.programs import run_python

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
pytest.importorskip("xxhash")

FOLDER = Path(__file__).parents[3] / "examples" / "two_tower"


def test_it_beats_the_popular_items(pytorch, tmp_path):
    pytest.importorskip("tqdm")
    # Each user goes round 100 items in steps of 1 or 2, so only the history tells the next one.
    generator = np.random.default_rng(0)
    starts, steps = generator.integers(100, size=(200, 1)), generator.integers(1, 3, (200, 12))
    users, times = np.indices(steps.shape).reshape(2, -1)
    films = [f"film {number}" for number in ((starts + steps.cumsum(1)) % 100).flat]
    table = pa.table({"who": users * 2**40, "what": films, "when": times})
    pq.write_table(table.take(generator.permutation(len(table))), tmp_path / "ratings.parquet")
    columns = "--user", "who", "--item", "what", "--time", "when"
    options = *columns, "-k", "5", "--width", "16", "--batch", "128", "--epochs", "15"
    arguments = tmp_path / "ratings.parquet", "--device", str(pytorch.device), *options
    text = run_python(FOLDER / "train.py", *arguments, OMP_NUM_THREADS="1")
    assert "2,400 ratings of 100 items by 200 users" in text
    ours, popular = re.search(r"recall@5: (\S+)%, most popular items: (\S+)%", text).groups()
    assert float(ours) > 70 and float(popular) < 15
    served = re.search(r"recall@5 in int8: (\S+)%, with 24 bytes a row in place of 64", text)[1]
    assert abs(float(served) - float(ours)) <= 2


def test_no_example_sees_its_own_item_or_a_later_one(monkeypatch):
    pytest.importorskip("torch")
    pytest.importorskip("tqdm")
    monkeypatch.syspath_prepend(FOLDER)
    example = runpy.run_path(str(FOLDER / "train.py"))
    rated = example["ratings"].Ratings(
        np.array([-9, 1, -9, -9, -9, -9]), np.array([3, 3, 1, 2, 0, 3])
    )
    training, held_out = example["make_examples"](rated, history=2)
    assert training.to_pydict() == {
        "user": [-9, -9, -9, 1],
        "history": [[], [3], [3, 1], []],
        "latest": [[], [3], [1], []],
        "item": [3, 1, 2, 3],
        "count": [2, 1, 1, 2],
    }
    last = {"user": -9, "history": [1, 2], "latest": [2], "item": 0, "seen": [3, 1, 2]}
    assert held_out.to_pylist() == [last]


CLEAN = "user,film,stars,day\n7,Léon,4.5,2024-03-01\n007,Up,2,2024-01-05\n8,Up,4,2024-02-01\n"
CLEAN += "007,Léon,5,2023-12-31\n"


def reviewed(*reviews, delimiter=","):
    """The clean file with a column of free text."""
    rows = zip(CLEAN.replace(",", delimiter).splitlines(), ["review", *reviews], strict=True)
    return "".join(f"{row}{delimiter}{review}\n" for row, review in rows)


def read(path, content, *options):
    """For the users and for the items, the first row that has each row's id."""
    pytest.importorskip("charset_normalizer")
    reader, parser = runpy.run_path(FOLDER / "ratings.py"), argparse.ArgumentParser()
    reader["add_arguments"](parser)
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    columns = "--user=user", "--item=film", "--time=day", "--rating=stars", "--min-rating=4"
    ids = [
        own.tolist() for own in reader["read"](parser.parse_args([str(path), *columns, *options]))
    ]
    return [list(map(own.index, own)) for own in ids]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace("4.5", "4,5").encode("cp1252"),
        f"Ratings, spring\n\n{CLEAN},,,\n \n",
        CLEAN.replace(",", ", ").replace("user", "User"),
        CLEAN.replace("é", "e\u0301", 1),
        CLEAN + "9,,5,2024-01-01\n",
        re.sub(r"(-\d\d)\n", r"\1 10:00:00 UTC\n", CLEAN),
        reviewed('"Long.\n\nSlow, dull, grey, wet, and ""cold"""', '"Up" is fun', '12" disc', ""),
    ],
)
def test_files_as_people_save_them(content, tmp_path):
    assert read(tmp_path / "ratings.csv", content) == [[0, 1, 2], [0, 1, 0]]


def test_dates_in_a_format_that_is_named(tmp_path):
    content = re.sub(r"(\d+)-(\d+)-(\d+)", r"\3/\2/\1", CLEAN)
    assert read(tmp_path / "r.csv", content, "--time-format", "%d/%m/%Y") == [[0, 1, 2], [0, 1, 0]]


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize(
    "reviews",
    [
        ("ok", '"Great', "ok", "ok"),
        ("ok", '"Great', "ok", '"Poor'),
        ("ok", '"Great', "ok", 'On a 12"'),
        ("ok", '"Great', 'On a 12"', "ok"),
        ("ok", '"Great' + " film" * 30_000, "ok", "ok"),
    ],
)
def test_a_stray_quote_swallows_no_row(reviews, delimiter, tmp_path):
    content = reviewed(*reviews, delimiter=delimiter)
    with pytest.raises(SystemExit, match=r"quote on line 3 .* line 4.*--quotes text"):
        read(tmp_path / "r.csv", content)
    assert read(tmp_path / "r.csv", content, "--quotes=text") == [[0, 1, 2], [0, 1, 0]]


@pytest.mark.parametrize(
    "swallowed",
    [
        "9,Up,5,2024-01-01\n",
        "9;Up;5;2024-01-01;ok\n",
        'guest,Up,,,"Poor" film\n',
        '9,Up,n/a,2024-01-01,On a 12"\n',
        '9,Up,5,On a 12"\n',
    ],
)
def test_a_stray_quote_swallows_no_malformed_row(swallowed, tmp_path):
    with pytest.raises(SystemExit, match=r"quote on line 5 .* line 6"):
        read(tmp_path / "r.csv", reviewed("ok", "ok", "ok", '"Great') + swallowed)


def test_a_quoted_cell_may_hold_what_looks_like_a_row(tmp_path):
    content = reviewed('"I typed\n9,Up,5,2024-01-01,ok"', "", "", "")
    assert read(tmp_path / "r.csv", content, "--quotes=cells") == [[0, 1, 2], [0, 1, 0]]


@pytest.mark.parametrize(
    ("users", "expected"),
    [("7 7.0 8.00 8 007", [0, 0, 2, 2, 4]), ("1 1.0 1.1 1.10", [0, 1, 2, 3])],
)
def test_whole_numbers_are_one_id_with_or_without_decimals(users, expected, tmp_path):
    rows = "".join(f"{user},Up,5,{day}\n" for day, user in enumerate(users.split()))
    assert read(tmp_path / "r.csv", "user,film,stars,day\n" + rows)[0] == expected


@pytest.mark.parametrize("kind", [int, Decimal, lambda number: uuid.UUID(int=number).bytes])
def test_a_parquet_folder_with_ids_of_any_type(kind, tmp_path):
    users = pa.array(map(kind, [7, 8, 7]))
    if users.type == pa.binary():
        users = users.cast(pa.binary(16)).cast(pa.uuid())
    table = pa.table({"user": users, "film": ["a", "b", "b"], "stars": [5] * 3, "day": [10, 9, 8]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["day"])
    assert read(tmp_path, None) == [[0, 1, 0], [0, 0, 2]]


def test_a_compressed_file(tmp_path):
    assert read(tmp_path / "r.csv.gz", gzip.compress(CLEAN.encode())) == [[0, 1, 2], [0, 1, 0]]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.replace("film", "movie"), "no header has.*movie"),
        (CLEAN.replace("2024-02-01", "01/02/2024"), "'day'.*01/02/2024"),
        (CLEAN.replace("4.5", "#DIV/0!"), "'stars'.*#DIV"),
        (CLEAN.replace(",2,", ",two,"), "'stars'.*two"),
        (CLEAN + "9,Up,5,2024-01-01,extra\n", "extra"),
        ("", "no header"),
        (CLEAN.replace("8,", "1.23457E+11,"), "'user'.*1.23457E.*rounded"),
        (lzma.compress(CLEAN.encode()), "xz; unpack"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(content, words, tmp_path):
    with pytest.raises(SystemExit, match=words):
        read(tmp_path / "ratings.csv", content)
