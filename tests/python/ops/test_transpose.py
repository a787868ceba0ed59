import numpy as np
import pytest
from support.ops.batches import Batch, counting_table, make_batch, seeded, small_integers
from support.ops.checks import assert_rows, check_compressed, check_coo
from support.ops.reference import Reference

import cuembed

ROW_COUNTS = [1, 2, 255, 256, 257, 65_535, 65_536, 2**22, 2**24 - 1, 2**24, 2**24 + 1]
ROW_COUNTS += [2**31 - 1, 2**31 + 1, 2**32 - 2]


@pytest.mark.parametrize("nnz", [40, 3_000, 70_000])
@pytest.mark.parametrize("num_rows", ROW_COUNTS)
def test_row_counts(backend, num_rows, nnz):
    rng = seeded(num_rows, nnz)
    indices = rng.choice(np.append(rng.integers(0, num_rows, nnz // 2), [0, num_rows - 1]), nnz)
    indices[::20] = num_rows - 1
    batch = make_batch(rng, "csr-sum-weighted", np.full(nnz // 10, 10), indices, padding_idx=-1)
    reference = Reference(batch)
    t = cuembed.transpose(**batch.on(backend), num_rows=num_rows)
    assert t.num_rows == num_rows
    check_coo(backend, t, reference)
    gradient = small_integers(rng, (nnz // 10, 4))
    grad = cuembed.backward(backend.put(gradient, "float32"), t, compressed=True)
    check_compressed(backend, grad, *reference.compressed_backward(gradient), "float32")


def test_five_million_indices(backend):
    batch = Batch(seeded(0).integers(0, 10_000_000, (80_000, 64), np.int32))
    t = cuembed.transpose(**batch.on(backend), num_rows=10_000_000)
    check_coo(backend, t, Reference(batch))


def test_to_coo_is_stable_in_the_input_order(framework):
    t = cuembed.transpose(
        framework.put([4, 1, 4, 1, 4]),
        bag_ids=[2, 1, 0, 0, 2],
        batch_size=3,
        weights=[1, 2, 3, 4, 5],
        num_rows=6,
        mode="sum",
    )
    rows, bag_ids, weights = (framework.get(array).tolist() for array in t.to_coo())
    assert (rows, bag_ids, weights) == ([1, 1, 4, 4, 4], [1, 0, 2, 0, 2], [2, 4, 1, 3, 5])


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_transpose_is_a_reusable_snapshot(mutable, mode):
    arrays = {
        "table": mutable.put(counting_table()),
        "indices": mutable.put([1, 4, 4]),
        "offsets": mutable.put([0, 2, 3]),
    }
    if mode != "max":
        arrays["weights"] = mutable.put([1, 3, 2], "float32")
    _, t = cuembed.forward(**arrays, mode=mode, return_transpose=True)
    for array in arrays.values():
        array[...] = 0
    row_1, row_4 = {"sum": (1, 5), "mean": (0.25, 1.75), "max": (0, 2)}[mode]
    for factor in (1, 2):
        grad = cuembed.backward(mutable.put(np.full((2, 4), factor), "float32"), t)
        assert_rows(mutable, grad, [0, factor * row_1, 0, 0, factor * row_4, 0])


def test_one_transpose_serves_tables_of_any_width(backend):
    t = cuembed.transpose(backend.put([[1, 1]]), num_rows=2, mode="sum")
    for width in (1, 9):
        assert_rows(backend, cuembed.backward(backend.put(np.ones((1, width))), t), [0, 2], width)
