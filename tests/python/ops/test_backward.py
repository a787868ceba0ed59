"""Where a gradient goes: `out`, `accumulate` and `capacity`."""

import numpy as np
import pytest
from support.ops.batches import make_table, random_batch, seeded, small_integers
from support.ops.checks import assert_matches, assert_rows, reported
from support.ops.reference import Reference
from support.targets import FLOATS

import cuembed


def three_rows(target):
    """Gradients of 2, 1 and 1 for rows 1, 3 and 4."""
    t = cuembed.transpose(target.put([[4, 1], [1, 3]]), num_rows=6, mode="sum")
    return target.put(np.ones((2, 4)), "float32"), t


def test_out_is_all_written_and_returned(mutable):
    out = mutable.nans((6, 4))
    assert cuembed.backward(*three_rows(mutable), out=out) is out
    assert_rows(mutable, out, [0, 2, 0, 1, 1, 0])


def test_accumulate_leaves_the_other_rows_alone(mutable):
    out = mutable.put(np.repeat([[np.nan], [10], [7], [10], [10], [np.inf]], 4, 1), "float32")
    assert cuembed.backward(*three_rows(mutable), out=out, accumulate=True) is out
    assert_rows(mutable, out, [np.nan, 12, 7, 11, 11, np.inf])


@pytest.mark.parametrize("out_type", ["float32", "float64"])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("variant", ["csr-sum-weighted", "fixed-max"])
def test_accumulate_adds_once_to_rows_that_span_chunks(backend, variant, dtype, out_type):
    rng = seeded(variant)
    table, batch = make_table(rng, 900, 24), random_batch(rng, variant, 900, bags=1_500)
    gradient = small_integers(rng, (1_500, 24))
    _, t = cuembed.forward(backend.put(table, dtype), **batch.on(backend), return_transpose=True)
    out = backend.put(table, out_type)
    cuembed.backward(backend.put(gradient, dtype), t, out=out, accumulate=True)
    assert_matches(backend.get(out), table + Reference(batch, table).backward(gradient, 900).values)


@pytest.mark.parametrize("capacity", [3, 4, 100_000])
def test_capacity_fixes_the_shape(framework, capacity):
    grad = cuembed.backward(*three_rows(framework), compressed=True, capacity=capacity)
    spare = capacity - 3
    assert framework.get(grad.rows).tolist() == [1, 3, 4] + [-1] * spare
    assert_rows(framework, grad.values, [2, 1, 1] + [0] * spare)
    assert grad.count.shape == () and int(grad.count) == 3
    assert int(grad._faulty) == 0


@pytest.mark.parametrize("capacity", [0, 2])
def test_too_small_a_capacity(framework, capacity):
    with reported(ValueError, f"backward: .* 3 distinct rows, but its capacity is {capacity}"):
        cuembed.backward(*three_rows(framework), compressed=True, capacity=capacity)


@pytest.mark.parametrize("capacity", [None, 0, 2])
def test_an_empty_compressed_gradient(framework, capacity):
    t = cuembed.transpose(framework.put([], "int32"), [0, 0], num_rows=6, mode="mean")
    ones = framework.put(np.ones((1, 4)), "float32")
    grad = cuembed.backward(ones, t, compressed=True, capacity=capacity)
    assert int(grad.count) == 0
    assert framework.get(grad.rows).tolist() == [-1] * (capacity or 0)
    assert_rows(framework, grad.values, [0] * (capacity or 0))
    assert_rows(framework, grad.to_dense(), [0] * 6)
    assert float(grad.norm()) == 0
