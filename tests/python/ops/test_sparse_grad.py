import math

import numpy as np
import pytest
from support.ops.checks import assert_rows
from support.targets import load, type_name

import cuembed


def gradient(target, indices, capacity=None, dtype="float32", num_rows=6, value=1):
    t = cuembed.transpose(target.put([indices]), num_rows=num_rows, mode="sum")
    values = target.put(np.full((1, 4), value), dtype)
    return cuembed.backward(values, t, compressed=True, capacity=capacity)


@pytest.mark.parametrize("capacity", [None, 4])
def test_to_dense_leaves_the_last_row_to_no_unused_slot(framework, capacity):
    grad = gradient(framework, [4, 1, 1], capacity)
    assert grad.shape == (6, 4)
    assert_rows(framework, grad.to_dense(), [0, 2, 0, 0, 1, 0])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sum_is_ascending_and_distinct(framework, dtype):
    total = gradient(framework, [5, 1, 1], dtype=dtype) + gradient(framework, [0, 5], dtype=dtype)
    assert framework.get(total.rows).tolist() == [0, 1, 5]
    assert_rows(framework, total.values, [1, 2, 2])
    assert int(total.count) == 3 and type_name(total.values) == dtype


def test_a_sum_keeps_a_capacity(framework):
    total = gradient(framework, [5, 1], capacity=3) + gradient(framework, [1])
    assert framework.get(total.rows).tolist() == [1, 5, -1, -1]
    assert_rows(framework, total.values, [2, 1, 0, 0])
    assert int(total.count) == 2
    assert len((total + total).rows) == 6


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_scaling_keeps_the_type_and_the_original(framework, dtype):
    grad = gradient(framework, [4, 1, 1], dtype=dtype)
    scalars = [2, 2.0, np.float64(2), np.float32(2), framework.put(2, "float32")]
    for scaled in [*(grad * scalar for scalar in scalars), 2 * grad, np.float64(2) * grad]:
        assert type_name(scaled.values) == dtype
        assert_rows(framework, scaled.to_dense(), [0, 4, 0, 0, 2, 0])
    assert_rows(framework, grad.values, [2, 1])


def test_scaling_keeps_unused_slots_zero(framework):
    scaled = gradient(framework, [3], capacity=2) * math.inf
    assert_rows(framework, scaled.values, [math.inf, 0])


@pytest.mark.parametrize("capacity", [None, 5])
def test_norm(framework, capacity):
    norm = gradient(framework, [4] * 3 + [1] * 4, capacity).norm()
    assert framework.get(norm).tolist() == 10 and type_name(norm) == "float32"


def test_norm_of_16_bit_values_does_not_overflow(framework):
    assert float(gradient(framework, [2], dtype="float16", value=60_000).norm()) == 120_000


def test_clipping_by_norm(framework):
    grad = gradient(framework, [4] * 4, capacity=2)
    assert_rows(framework, (grad * (1 / grad.norm())).values, [0.5, 0])


def test_operands_that_do_not_fit(backend):
    grad = gradient(backend, [1])
    with pytest.raises(ValueError, match=r"shapes \(6, 4\) and \(7, 4\)"):
        grad + gradient(backend, [1], num_rows=7)
    with pytest.raises(TypeError):
        grad + 1
    for factor in (grad, "2", [2], np.ones(4), 1j, np.array(1j)):
        with pytest.raises(TypeError):
            grad * factor


def test_gradients_of_two_frameworks_are_not_added(pytorch):
    with pytest.raises(ValueError, match=r"torch.*numpy"):
        gradient(pytorch, [1]) + gradient(load("numpy"), [1])
