"""Inputs that break embedding libraries, with results worked out by hand.

Row r of the table holds r + 1, and gradients are 1.
"""

import ctypes

import numpy as np
import pytest
from support.ops.batches import counting_table
from support.ops.checks import assert_rows, reported

import cuembed


def step(target, indices, offsets=None, *, width=4, mode="sum", weights=None, **options):
    """The output and the table's gradient, both written over NaN where that is possible."""

    def output(rows):
        return target.nans((rows, width)) if target.is_mutable else None

    bags = len(indices) if offsets is None else len(offsets) - 1
    out, t = cuembed.forward(
        target.put(counting_table(width)),
        target.put(indices, "int32"),
        None if offsets is None else target.put(offsets, "int32"),
        mode=mode,
        weights=None if weights is None else target.put(weights, "float32"),
        out=output(bags),
        return_transpose=True,
        **options,
    )
    return out, cuembed.backward(target.put(np.ones((bags, width)), "float32"), t, out=output(6))


@pytest.mark.parametrize("width", [1028, 2052, 4100])
def test_wide_rows(framework, width):
    out, grad = step(framework, [[1, 4]], width=width)
    assert_rows(framework, out, [7], width)
    assert_rows(framework, grad, [0, 1, 0, 0, 1, 0], width)


def test_empty_bags(framework):
    out, grad = step(framework, [1, 3], [0, 0, 2, 2], mode="mean")
    assert_rows(framework, out, [0, 3, 0])
    assert_rows(framework, grad, [0, 0.5, 0, 0.5, 0, 0])


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("bags", [2, 0])
def test_nothing_at_all(framework, bags, mode):
    out, grad = step(framework, [], [0] * (bags + 1), mode=mode)
    assert_rows(framework, out, [0] * bags)
    assert_rows(framework, grad, [0] * 6)


@pytest.mark.parametrize("weights", [[0, 0], [1.5, -1.5]], ids=str)
def test_zero_weight_total(framework, weights):
    out, grad = step(framework, [[2, 4]], mode="mean", weights=[weights])
    assert_rows(framework, out, [0])
    assert_rows(framework, grad, [0] * 6)
    table = framework.put(counting_table())
    of_weights = cuembed.weights_grad([[1] * 4], table, [[2, 4]], mode="mean", weights=[weights])
    assert framework.get(of_weights).tolist() == [[0, 0]]


def test_short_offsets_need_partial(framework):
    table, indices = framework.put(counting_table()), framework.put([0, 1, 2, 5, 5], "int32")
    with reported(ValueError, "offset 3 at position 2 is the last, but there are 5 indices"):
        cuembed.forward(table, indices, [0, 2, 3], mode="sum")
    out, grad = step(framework, [0, 1, 2, 5, 5], [0, 2, 3], partial=True)
    assert_rows(framework, out, [3, 3])
    assert_rows(framework, grad, [1, 1, 1, 0, 0, 0])


def test_padding_in_a_mean(framework):
    out, grad = step(framework, [3, 0, 0, 5, 0, 0], [0, 4, 6], mode="mean", padding_idx=0)
    assert_rows(framework, out, [5, 0])
    assert_rows(framework, grad, [0, 0, 0, 0.5, 0, 0.5])


def test_padding_is_compared_as_given(framework):
    out, grad = step(framework, [5, -1, 0], mode="concat", padding_idx=-1)
    assert_rows(framework, out, [6, 0, 1])
    assert_rows(framework, grad, [1, 0, 0, 0, 0, 1])


def test_padding_beyond_32_bits_matches_no_int32_index(backend):
    out, _ = step(backend, [[1, 4]], padding_idx=2**32 + 1)
    assert_rows(backend, out, [7])


def test_weighted_mean_divides_by_the_weights(framework):
    out, grad = step(framework, [[0, 4]], mode="mean", weights=[[3, 1]])
    assert_rows(framework, out, [2])
    assert_rows(framework, grad, [0.75, 0, 0, 0, 0.25, 0])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_sums_do_not_stall(framework, dtype):
    t = cuembed.transpose(framework.put(np.full((4096, 1), 2)), num_rows=6, mode="sum")
    grad = cuembed.backward(framework.put(np.ones((4096, 4)), dtype), t)
    assert_rows(framework, grad, [0, 0, 4096, 0, 0, 0])
    out = cuembed.forward(framework.put(counting_table(), dtype), [[0] * 4096], mode="sum")
    assert_rows(framework, out, [4096])


def test_half_a_million_lookups_of_one_row(backend):
    out, grad = step(backend, np.full((500_000, 1), 3), width=8)
    assert_rows(backend, out, np.full(500_000, 4), 8)
    assert_rows(backend, grad, [0, 0, 0, 500_000, 0, 0], 8)


@pytest.mark.parametrize("order", ["spread", "sorted"])
def test_half_a_million_lookups_of_all_rows(backend, order):
    indices = np.arange(500_000) % 6
    indices = np.sort(indices) if order == "sorted" else indices
    out, grad = step(backend, indices[:, None], width=8)
    assert_rows(backend, out, indices + 1, 8)
    assert_rows(backend, grad, [83_334] * 2 + [83_333] * 4, 8)


def test_a_step_changes_a_float64_table_in_place(mutable):
    table = mutable.put(counting_table(), "float64")
    t = cuembed.transpose(mutable.put([[1, 4]]), num_rows=6, mode="sum")
    cuembed.optim.SGD(table, 1).step(mutable.put(np.ones((1, 4)), "float32"), t)
    assert_rows(mutable, table, [1, 1, 3, 4, 4, 6])


def test_a_column_major_table_gets_no_optimizer(mutable):
    table = mutable.put(counting_table().T).T
    with pytest.raises(ValueError, match=r"table has shape \(6, 4\) .* never copied"):
        cuembed.optim.SGD(table, 1)


class ReadOnly:
    """An array that DLPack marks as read-only, which PyTorch never does to its own."""

    def __init__(self, array):
        self._array = array

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options):
        capsule = self._array.__dlpack__(**options | {"max_version": (1, 0)})
        prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address_of = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
        # The flags follow the version, the context and the deleter.
        ctypes.c_uint64.from_address(address_of(capsule, b"dltensor_versioned") + 24).value |= 1
        return capsule


def test_read_only_arrays(backend):
    given = [counting_table(), [1, 4], [0, 2], [1.0, 1.0], np.ones((1, 4), np.float32)]
    table, indices, offsets, weights, ones = (ReadOnly(backend.put(each)) for each in given)
    out, grad = backend.nans((1, 4)), backend.nans((6, 4))
    _, t = cuembed.forward(
        table, indices, offsets, mode="sum", weights=weights, out=out, return_transpose=True
    )
    assert_rows(backend, out, [7])
    assert_rows(backend, cuembed.backward(ones, t, out=grad), [0, 1, 0, 0, 1, 0])
    with pytest.raises(ValueError, match="out is read-only"):
        cuembed.forward(table, indices, offsets, mode="sum", out=ones)


@pytest.mark.parametrize("mode", ["sum", "mean", "max", "concat"])
def test_absent_entries_do_not_touch_their_row_or_gradient(backend, mode):
    table = counting_table()
    table[0] = np.nan
    out, t = cuembed.forward(
        backend.put(table), [[0], [2]], mode=mode, padding_idx=0, return_transpose=True
    )
    assert_rows(backend, out.reshape(2, 4), [0, 3])
    gradient = backend.put([[np.inf] * 4, [1] * 4], "float32").reshape(out.shape)
    assert_rows(backend, cuembed.backward(gradient, t), [0, 0, 1, 0, 0, 0])


def test_a_table_without_rows(backend):
    table = backend.put(np.zeros((0, 4), np.float32))
    out, t = cuembed.forward(table, [[-1]], mode="sum", padding_idx=-1, return_transpose=True)
    assert_rows(backend, out, [0])
    assert_rows(backend, cuembed.backward(out, t), [])
