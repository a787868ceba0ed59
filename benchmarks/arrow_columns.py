"""How many ids a second `cuembed.from_arrow` reads, for each kind of column. See README.md."""

import argparse
import timeit
from collections.abc import Iterator
from functools import partial
from statistics import median

import numpy as np
import pyarrow as pa

import cuembed

COLUMNS, HOTNESS = 8, 10


def columns(rows: int) -> Iterator[tuple[str, pa.Array]]:
    generator = np.random.default_rng(0)
    many = generator.integers(2**40, size=rows * HOTNESS)
    ids, is_null = many[:rows], generator.random(len(many)) < 0.1
    ends = np.sort(generator.integers(len(many), size=rows - 1))
    offsets = np.concatenate([[0], ends, [len(many)]])
    few_words = pa.array(ids % 1000).cast(pa.string())
    yield "int64", pa.array(ids)
    yield "int32", pa.array(ids.astype(np.int32))
    yield "int64, a tenth null", pa.array(ids, mask=is_null[:rows])
    yield "float64, a tenth NaN", pa.array(np.where(is_null[:rows], np.nan, ids))
    yield "int64, dictionary", pa.array(ids % 1000).dictionary_encode()
    yield "lists of int64", pa.LargeListArray.from_arrays(offsets, many)
    yield (
        "lists, a tenth null",
        pa.LargeListArray.from_arrays(offsets, pa.array(many, mask=is_null)),
    )
    yield "1,000 strings, dictionary", few_words.dictionary_encode()
    yield "1,000 strings", few_words
    yield "distinct strings", pa.array(ids).cast(pa.string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[4096, 65536], help="of a batch")
    sizes = parser.parse_args().rows
    rates: dict[str, list[float]] = {}
    for rows in sizes:
        for name, column in columns(rows):
            read = partial(cuembed.from_arrow, pa.table({str(c): column for c in range(COLUMNS)}))
            count = len(read()[0])
            seconds = median(timeit.repeat(read, number=1, repeat=15))
            rates.setdefault(name, []).append(count / seconds / 1e6)
    print(f"Millions of ids a second, in batches of {COLUMNS} columns")
    print(f"{'rows':26}", *(f"{rows:8,}" for rows in sizes))
    for name, each in rates.items():
        print(f"{name:26}", *(f"{rate:8.1f}" for rate in each))


if __name__ == "__main__":
    main()
