"""Batches that cross the boundaries of rounds, warps, blocks, chunks and sort tiles."""

import numpy as np
import pytest
from support.ops.batches import make_batch, make_table, seeded, skewed_rows
from support.ops.checks import check_step

RAGGED = ["csr-sum", "csr-mean-weighted", "csr-max", "coo-sum-weighted", "coo-mean", "coo-max"]
ROWS = 1500


def run(target, variant, lengths, width, dtype="float32", rows=skewed_rows, padding_idx=None):
    rng = seeded(variant, width, len(lengths))
    batch = make_batch(rng, variant, lengths, rows(rng, ROWS, np.sum(lengths)), padding_idx)
    check_step(target, make_table(rng, ROWS, width, variant), batch, dtype)


def surrounded(before, middle, after):
    return np.concatenate([np.zeros(before, int), middle, np.zeros(after, int)])


def heavy_tailed(bags):
    return np.minimum(np.exp(seeded(bags).normal(2, 1.5, bags)), 8192).astype(int)


LENGTHS = {
    "one_giant_bag": np.array([70_001]),
    "giants_among_small": np.array([3, 0, 20_000, 1, 1, 0, 9_000, 12_345, 2]),
    "mostly_empty": (seeded(1).random(40_000) < 0.01) * 5,
    "empty_at_both_ends": surrounded(9_000, [700, 1, 3_000], 9_000),
    "all_empty": np.zeros(10_000, int),
    "single_entries": np.ones(9_000, int),
    "ends_on_rounds": np.tile([127, 128, 31, 32, 511, 512, 0, 129], 8),
    "heavy_tailed": heavy_tailed(2_000),
}


@pytest.mark.parametrize(("width", "dtype"), [(1, "float64"), (8, "float16"), (12, "float32")])
@pytest.mark.parametrize("variant", RAGGED)
@pytest.mark.parametrize("lengths", LENGTHS)
def test_ragged_bags(backend, lengths, variant, width, dtype):
    run(backend, variant, LENGTHS[lengths], width, dtype)


@pytest.mark.parametrize(("width", "dtype"), [(67, "float32"), (136, "float32"), (264, "bfloat16")])
@pytest.mark.parametrize("variant", ["csr-sum", "csr-mean-weighted", "coo-max"])
def test_long_bags_in_column_slices(backend, variant, width, dtype):
    run(backend, variant, surrounded(300, [2, 3_000, 0, 700, 1], 300), width, dtype, padding_idx=0)


@pytest.mark.parametrize(
    "nnz", [1, 31, 32, 33, 127, 128, 129, 511, 512, 513, 2047, 2048, 2049, 4096, 4097, 8193, 16385]
)
@pytest.mark.parametrize("variant", ["csr-sum-weighted", "coo-mean", "csr-max"])
def test_index_counts(backend, variant, nnz):
    cuts = np.sort(seeded(nnz).integers(0, nnz + 1, nnz // 9))
    run(backend, variant, np.diff(cuts, prepend=0, append=nnz), 4)


@pytest.mark.parametrize(
    ("bags", "hotness"),
    [(1, 1), (1, 30_000), (3, 1_000), (5, 129), (33, 128), (129, 33), (700, 2), (5_000, 1)],
)
@pytest.mark.parametrize(("width", "dtype"), [(2, "float16"), (32, "float32")])
@pytest.mark.parametrize("variant", ["fixed-sum", "fixed-mean-weighted", "fixed-max"])
def test_hotness(backend, variant, width, dtype, bags, hotness):
    run(backend, variant, np.full(bags, hotness), width, dtype, padding_idx=-1)


ROW_PATTERNS = {
    "one_row": lambda rng, rows, count: np.full(count, rows - 1),
    "two_rows": lambda rng, rows, count: np.arange(count) % 2 * (rows - 1),
    "uniform": lambda rng, rows, count: rng.integers(0, rows, count),
    "sorted": lambda rng, rows, count: np.sort(rng.integers(0, rows, count)),
    "all_padding": lambda rng, rows, count: np.full(count, -1),
}


@pytest.mark.parametrize("variant", ["fixed-sum", "csr-mean", "coo-max", "fixed-concat-weighted"])
@pytest.mark.parametrize("pattern", ROW_PATTERNS)
def test_hot_and_spread_rows(backend, pattern, variant):
    run(backend, variant, np.full(4_000, 13), 8, rows=ROW_PATTERNS[pattern], padding_idx=-1)


@pytest.mark.parametrize(
    "variant", ["fixed-sum", "csr-sum-weighted", "coo-mean-weighted", "csr-max"]
)
def test_more_indices_than_the_blocks_of_a_sort_hold_at_once(backend, variant):
    lengths = np.full(40_000, 33) if variant == "fixed-sum" else heavy_tailed(55_000)
    run(backend, variant, lengths, 2)


def test_more_work_than_one_chunk_for_each_warp(backend):
    run(backend, "csr-sum", heavy_tailed(4_000), 128, "bfloat16")
