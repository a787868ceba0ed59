"""Inputs at the edges of the GPU's schedules, which ordinary small batches never reach."""

from contextlib import contextmanager

import numpy as np
import pytest
from support.ops.batches import seeded, small_integers
from support.tables.sets import check_set, make_model, make_set_batch, set_bags
from support.targets import drain_errors

import cuembed
from cuembed import _core

BY_TABLE = {
    "table_sort.set_keys": 1,
    "table_sort.lone_keys": 1,
    "table_sort.feature_keys": 0,
    "overlap.max_set_keys": 0,
}
AS_ONE_TABLE = {"table_sort.most_tables": 0}
AFTER_POOLING = AS_ONE_TABLE | {"overlap.max_set_keys": 0}
# One to four passes of the sort, and the counts of rows at which a key takes one more bit.
SORTED_SHAPES = [(255, 4), (70_000, 4), (256, 4), (1, 4), (9, 4), (65_536, 4), (5_000, 4)]


@contextmanager
def tuned(changes):
    knobs = _core.tuning_for(90)
    _core.use_tuning(knobs | changes)
    try:
        yield
    finally:
        _core.use_tuning(knobs)


def lengths_of(rng, kind, count):
    if kind == "even":
        return np.full(count, 5)
    if kind == "mostly-empty":
        return rng.integers(1, 9, count) * (rng.random(count) < 0.02)
    if kind == "around-the-reach":
        return rng.choice([0, 1, 31, 32, 33, 64, 65, 66, 127, 128, 129], count)
    if kind == "rising":
        return np.arange(count) ** 2 * 60 // count**2
    lengths = rng.integers(0, 3, count)
    lengths[[0, count // 2, count // 2 + 1, -1]] = 20_000, 700, 30_000, 9_000
    return lengths


KINDS = ["even", "mostly-empty", "around-the-reach", "rising", "giants"]


def pooled(table, indices, lengths):
    totals = np.concatenate([np.zeros((1, table.shape[1])), table[indices].cumsum(axis=0)])
    return np.diff(totals[np.concatenate([[0], lengths.cumsum()])], axis=0)


@pytest.mark.parametrize("width", [1, 4, 24, 68])
@pytest.mark.parametrize("count", [700, 5_000])
@pytest.mark.parametrize("kind", KINDS)
def test_chunks_of_bags_of_any_lengths(backend, kind, count, width):
    rng = seeded(kind, count, width)
    lengths, table = lengths_of(rng, kind, count), small_integers(rng, (300, width), 4)
    indices = rng.integers(300, size=lengths.sum())
    offsets = np.concatenate([[0], lengths.cumsum()])
    out = backend.nans((count, width))
    arrays = backend.put(table, "float32"), backend.put(indices), backend.put(offsets, "int32")
    cuembed.forward(*arrays, mode="sum", out=out)
    np.testing.assert_array_equal(backend.get(out), pooled(table, indices, lengths))


@pytest.mark.parametrize("kind", ["random", "falling", "alternating", "huge"])
def test_wild_offsets_are_an_error_and_no_more(backend, kind):
    rng, count = seeded(kind), 300_000
    offsets = {
        "random": rng.integers(-5, 2 * count, count + 1),
        "falling": np.arange(count, -1, -1),
        "alternating": np.arange(count + 1) % 2 * count,
        "huge": np.arange(count + 1) + (np.arange(count + 1) % 7 == 3) * 2**32,
    }[kind]
    tables = [backend.put(np.ones((9, 4)), "float32") for _ in range(40)]
    table_set, bags = cuembed.TableSet(tables, mode="sum"), [np.zeros(count, np.int64), offsets]
    optimizer = cuembed.optim.SGD(table_set, 1)
    with pytest.raises(ValueError, match="offset"):
        out, t = table_set.forward(*map(backend.put, bags), return_transpose=True)
        optimizer.step(backend.put(np.ones(out.shape), "float32"), t)
        cuembed.synchronize()
    drain_errors()
    with pytest.raises(ValueError, match="offset"):
        cuembed.forward(tables[0], *map(backend.put, bags), mode="sum")
        cuembed.synchronize()
    assert all((backend.get(table) == 1).all() for table in tables)


def test_a_bad_offset_that_moves_ids_to_a_smaller_table_is_reported_as_an_offset(backend):
    tables = [backend.put(np.ones((rows, 4)), "float32") for rows in (2, 900)]
    indices, offsets = np.repeat([1, 899], 5_000), np.arange(10_001)
    offsets[5_000] = 7_000
    with pytest.raises(ValueError, match="offset"):
        cuembed.TableSet(tables, mode="sum").forward(
            backend.put(indices), backend.put(offsets), return_transpose=True
        )
        cuembed.synchronize()


@pytest.mark.parametrize("index_type", ["int32", "int64"])
@pytest.mark.parametrize("hotness", range(2, 19))
def test_fixed_bags_of_each_length_skip_padding_and_find_bad_indices(backend, hotness, index_type):
    rng = seeded(hotness)
    for width in (3, 6, 20):
        table, indices = small_integers(rng, (7, width), 4), rng.integers(7, size=(333, hotness))
        ours = backend.put(table, "float32")
        out = cuembed.forward(ours, backend.put(indices, index_type), mode="sum", padding_idx=2)
        np.testing.assert_array_equal(
            backend.get(out), (table[indices] * (indices != 2)[..., None]).sum(axis=1)
        )
    bad = 2**32 + 1 if index_type == "int64" else -3
    indices[200, -1] = bad
    with pytest.raises(IndexError, match=f"index {bad} at position {201 * hotness - 1}"):
        cuembed.forward(ours, backend.put(indices, index_type), mode="sum")
        cuembed.synchronize()


def sorted_batch(rng, model, layout, **options):
    """Its tables have from no entry up to several tiles of them."""
    samples = 1_100
    lengths = np.full((len(model.features), samples), 4)
    if layout == "csr":
        kinds = ["even", "mostly-empty", "rising", "even", "around-the-reach"]
        lengths = np.array([lengths_of(rng, kinds[f % 5], samples) for f in range(len(lengths))])
        lengths[-1] = 0
    return make_set_batch(rng, model, layout, lengths, **options)


@pytest.mark.parametrize("padding", [None, "of the call", "of each table"])
@pytest.mark.parametrize(
    ("modes", "weighted"),
    [("sum", False), ("sum+mean", True), ("max+sum", False), ("concat", False)],
)
@pytest.mark.parametrize("layout", ["fixed", "csr"])
@pytest.mark.parametrize("sort", [BY_TABLE, AFTER_POOLING, {}], ids=["by-table", "after", "beside"])
def test_each_way_to_sort_a_set(torch_gpu, sort, layout, modes, weighted, padding):
    rng = seeded(layout, modes)
    model = make_model(rng, SORTED_SHAPES, modes, features=[2, 0, 1, 3, 5, 2, 1, 6])
    if padding == "of each table":
        model.padding = [0, None, 255, 0, None, 0, None]
    options = {"weighted": weighted, "padding_idx": 0 if padding == "of the call" else None}
    with tuned(sort):
        check_set(torch_gpu, model, sorted_batch(rng, model, layout, **options))


@pytest.mark.parametrize("rows", [1, 300, 70_000, 2**24 + 5, 2**32 - 2])
def test_both_sorts_give_the_same_transpose(torch_gpu, rows):
    rng = seeded(rows)
    lengths = lengths_of(rng, "giants", 9_000)
    indices = torch_gpu.put(rng.integers(-1, rows, lengths.sum() + 9))
    offsets = torch_gpu.put(4 + np.concatenate([[0], lengths.cumsum()]))
    weights = torch_gpu.put(rng.random(len(indices)), "float32")
    found = []
    for changes in (BY_TABLE, AS_ONE_TABLE):
        with tuned(changes):
            options = {"weights": weights, "padding_idx": -1, "partial": True}
            t = cuembed.transpose(indices, offsets, num_rows=rows, mode="sum", **options)
        found.append([torch_gpu.get(array) for array in t.to_coo()])
    assert len(found[0][0]) > 0
    for ours, expected in zip(*found, strict=True):
        np.testing.assert_array_equal(ours, expected)


def test_a_bad_index_in_a_table_sorted_by_itself_stops_the_update(torch_gpu):
    rng = seeded(0)
    model = make_model(rng, SORTED_SHAPES)
    batch = sorted_batch(rng, model, "fixed")
    batch.indices.flat[2 * 4_400 + 17] = 256
    tables = model.on(torch_gpu)
    gradient = torch_gpu.put(np.ones((1_100, 4 * len(SORTED_SHAPES))), "float32")
    optimizer = cuembed.optim.SGD(tables, 1)
    with (
        tuned(BY_TABLE),
        pytest.raises(IndexError, match="index 256 at position 8817, of feature 2"),
    ):
        optimizer.step(gradient, tables.transpose(**set_bags(torch_gpu, model, batch)))
        cuembed.synchronize()
    for ours, before in zip(tables.tables.values(), model.tables, strict=True):
        np.testing.assert_array_equal(torch_gpu.get(ours), before)


def test_a_full_gradient_of_wide_rows_clears_those_that_are_not_named(torch_gpu):
    rng, rows = seeded(1), 70_001
    indices, gradient = rng.integers(3, rows - 2, (5_000, 8)), small_integers(rng, (5_000, 1), 4)
    t = cuembed.transpose(torch_gpu.put(indices), num_rows=rows, mode="sum")
    out = torch_gpu.nans((rows, 257))
    cuembed.backward(torch_gpu.put(gradient.repeat(257, axis=1), "float32"), t, out=out)
    expected = np.bincount(indices.ravel(), gradient.repeat(8), rows)
    assert (torch_gpu.get(out) == expected[:, None]).all()
