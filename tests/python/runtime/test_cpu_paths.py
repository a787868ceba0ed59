"""Inputs on either side of each choice that the CPU back end makes by size, width or order."""

import time

import numpy as np
import pytest
from support.ops.batches import counting_table, make_batch, make_table, seeded, skewed_rows
from support.ops.checks import check_step
from support.targets import load

import cuembed


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize("variant", ["csr-sum-weighted", "csr-mean", "csr-max"])
def test_every_way_to_cut_a_row_into_tiles(variant, dtype):
    lengths, wide = np.array([2, 0, 300, 1, 5]), [89, 95, 96, 100, 127, 129, 185, 192, 227]
    for width in [*range(1, 20), 24, 31, 33, 40, 47, 56, 63, 64, 65, 72, 77, *wide]:
        rng = seeded(variant, width)
        batch = make_batch(rng, variant, lengths, skewed_rows(rng, 40, lengths.sum()), 0)
        check_step(load("numpy"), make_table(rng, 40, width, variant), batch, dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_rows_of_whole_vectors_get_the_bits_of_any_other_row(mode, dtype):
    # AVX-512 takes only widths that are multiples of 16, so one more column turns it off.
    numpy, rng = load("numpy"), seeded(mode)
    offsets = np.cumsum([0, 2, 0, 40, 1, 5])
    indices, weights = rng.integers(30, size=48), rng.random(48).astype(np.float32)
    for width in [*range(16, 304, 16), 528]:
        table = numpy.put(rng.normal(size=(30, width + 1)), dtype)
        narrow, wide = (
            numpy.get(cuembed.forward(rows, indices, offsets, weights=weights, mode=mode))
            for rows in (table[:, :width], table)
        )
        np.testing.assert_array_equal(narrow, wide[:, :width])


@pytest.mark.parametrize("rows", [1_000, 50_000, 600_000])
@pytest.mark.parametrize("padding_idx", [None, 3])
def test_tables_in_and_beyond_the_caches(rows, padding_idx):
    rng = seeded(rows)
    table = np.add.outer(np.arange(rows, dtype=np.float32) % 1009, np.arange(20, dtype=np.float32))
    indices = np.where(rng.random((3_000, 7)) < 0.2, 3, rng.integers(rows, size=(3_000, 7)))
    out = cuembed.forward(table, indices, mode="sum", padding_idx=padding_idx)
    np.testing.assert_array_equal(
        out, (table[indices] * (indices != padding_idx)[..., None]).sum(1)
    )


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("width", [7, 50, 136])
def test_uneven_bags_on_any_threads_and_into_any_type(set_threads, width, dtype, mode):
    # The lengths change abruptly, so that the guess at a chunk's first bag errs both ways.
    rng = seeded(width)
    lengths = np.concatenate([[1] * 3_000, [5_000], [0] * 3_000, rng.integers(300, size=60), [0]])
    offsets = np.concatenate([[0], lengths.cumsum()])
    indices = rng.integers(100, size=offsets[-1])
    table = rng.integers(-4, 5, (100, width)).astype(dtype)
    totals = np.vstack([np.zeros(width), table[indices].cumsum(0, np.float64)])
    exact = np.diff(totals[offsets], axis=0).astype(np.float32)
    if mode == "mean":
        exact /= np.maximum(lengths, 1).astype(np.float32)[:, None]
    for threads in (1, 2, 7):
        set_threads(threads)
        for out_dtype in (np.float32, np.float16):
            padded = np.full((len(lengths), width + 1), np.nan, out_dtype)
            cuembed.forward(table, indices, offsets, mode=mode, out=padded[:, :width])
            np.testing.assert_array_equal(padded[:, :width], exact.astype(out_dtype))
            assert np.isnan(padded[:, -1]).all()


@pytest.mark.parametrize(("shift", "gap"), [(0, 0), (4, 0), (1, 0), (0, 3)])
def test_a_plain_lookup_too_large_to_cache(shift, gap):
    rows, width = 70_000, 64
    table = np.arange(100 * width, dtype=np.float32).reshape(100, width)
    indices = seeded(shift, gap).integers(-1, 100, rows)
    memory = np.full(shift + rows * (width + gap), np.nan, np.float32)
    padded = memory[shift:].reshape(rows, width + gap)
    cuembed.forward(table, indices, mode="concat", padding_idx=-1, out=padded[:, :width])
    assert np.array_equal(padded[:, :width], table[indices] * (indices >= 0)[:, None])
    assert np.isnan(padded[:, width:]).all() and np.isnan(memory[:shift]).all()


def test_a_plain_lookup_of_every_short_row():
    indices = np.array([2, 0, 2, 1])
    for width in range(1, 70):
        table = np.arange(3 * width, dtype=np.float16).reshape(3, width)
        padded = np.full((4, width + 1), np.nan, np.float16)
        cuembed.forward(table, indices, mode="concat", out=padded[:, :width])
        assert np.array_equal(padded[:, :width], table[indices]) and np.isnan(padded[:, -1]).all()


@pytest.mark.parametrize("id_type", [np.int32, np.int64])
@pytest.mark.parametrize("swapped", [None, 0, 4_095, 4_096, 19_998])
def test_bag_ids_in_order_or_all_but(id_type, swapped):
    rng = seeded(swapped)
    bag_ids = (np.arange(20_000) * 3 + 2).astype(id_type)
    if swapped is not None:
        bag_ids[[swapped, swapped + 1]] = bag_ids[[swapped + 1, swapped]]
    indices = rng.integers(6, size=20_000)
    out = cuembed.forward(counting_table(), indices, mode="sum", bag_ids=bag_ids, batch_size=70_000)
    np.testing.assert_array_equal(out[:, 0], np.bincount(bag_ids, indices + 1, 70_000))


@pytest.mark.parametrize("integers", [np.int32, np.int64])
def test_no_extreme_integer_passes_a_check(integers):
    table, limits = counting_table(), np.iinfo(integers)
    for bad in (limits.min, limits.min + 5, -1, limits.max - 1, limits.max):
        entries = np.zeros(10_000, integers)
        entries[[5_000, 9_000]] = bad
        match = f" {bad} at position 5000"
        with pytest.raises(IndexError, match=match):
            cuembed.forward(table, entries, mode="concat")
        with pytest.raises(ValueError, match=match):
            cuembed.forward(table, [1], entries, mode="sum", partial=True)
        with pytest.raises(ValueError, match=match):
            cuembed.forward(
                table, np.zeros_like(entries), mode="sum", bag_ids=entries, batch_size=1
            )


def test_a_padding_idx_is_not_cut_to_the_indices_type():
    with pytest.raises(IndexError, match="index 7 at position 0"):
        cuembed.forward(counting_table(), np.int32([[7]]), mode="sum", padding_idx=2**32 + 7)


def test_small_and_large_tables_of_a_set_on_any_threads(set_threads):
    rng = seeded(1)
    lengths = np.repeat([2] * 20 + [300] + [3] * 19, 128)
    offsets = np.concatenate([[0], lengths.cumsum()])
    indices = rng.integers(200, size=offsets[-1])
    arrays = [rng.normal(size=(200, 8 << t % 3)).astype(np.float32) for t in range(40)]
    cuts = [offsets[t * 128 : t * 128 + 129] for t in range(40)]
    alone = [
        cuembed.forward(array, indices, cut, mode="sum", partial=True)
        for array, cut in zip(arrays, cuts, strict=True)
    ]
    updated = []
    for threads in (1, 2, 16):
        set_threads(threads)
        copies = [array.copy() for array in arrays]
        tables = cuembed.TableSet(copies, mode="sum")
        out, t = tables.forward(indices, offsets, return_transpose=True)
        np.testing.assert_array_equal(out, np.hstack(alone))
        with pytest.raises(ValueError, match=r"its capacity is 5$"):
            tables.backward(out, t, compressed=True, capacity=[200] * 20 + [5] + [6] * 19)
        cuembed.optim.Adagrad(tables, 0.1).step(out, t)
        updated.append(np.hstack(copies))
    assert not np.array_equal(updated[0], np.hstack(arrays))
    np.testing.assert_array_equal(updated[1:], updated[:-1])


def test_workers_that_fall_asleep_between_calls(set_threads):
    set_threads(8)
    indices = np.ones((20_000, 3), np.int32)
    for pause in np.linspace(0, 1e-3, 100):
        time.sleep(pause)
        assert (cuembed.forward(counting_table(), indices, mode="sum") == 6).all()
