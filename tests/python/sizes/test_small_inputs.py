"""Indices, offsets, weights and gradients as people have them."""

import array

import numpy as np
import pytest
from support.ops.batches import counting_table
from support.ops.checks import assert_rows, reported
from support.targets import load, type_name

import cuembed


def test_lists_go_to_the_tables_device(framework):
    table = framework.put(counting_table(), "float16")
    bags = {"indices": [1, 4, 2], "offsets": (0, 2, 3), "weights": [1, 0.5, 2], "mode": "sum"}
    out, t = cuembed.forward(table, **bags, return_transpose=True)
    assert_rows(framework, out, [4.5, 6])
    grad = cuembed.backward([[1] * 4] * 2, t)
    assert_rows(framework, grad, [0, 1, 2, 0, 0.5, 0])
    of_weights = cuembed.weights_grad([[1] * 4] * 2, table, **bags)
    assert framework.get(of_weights).tolist() == [8, 20, 12]
    assert type_name(out) == type_name(grad) == type_name(of_weights) == "float16"


def test_empty_lists(framework):
    table = framework.put(counting_table())
    assert_rows(framework, cuembed.forward(table, [], [0, 0], weights=[], mode="mean"), [0])
    assert_rows(framework, cuembed.forward(table, [[], []], mode="max"), [0, 0])
    assert_rows(framework, cuembed.forward(table, [], bag_ids=[], batch_size=1, mode="sum"), [0])
    assert_rows(framework, cuembed.forward(table, [], mode="concat"), [])


@pytest.mark.parametrize(
    "indices", [range(1, 5, 3), (np.int8(1), np.uint64(4)), array.array("h", [1, 4])], ids=repr
)
def test_other_sequences(backend, indices):
    assert_rows(
        backend, cuembed.forward(backend.put(counting_table()), indices, [0, 2], mode="sum"), [7]
    )


@pytest.mark.parametrize("index", [3, np.int32(3)], ids=repr)
def test_a_single_index(backend, index):
    assert_rows(backend, cuembed.forward(backend.put(counting_table()), index, mode="concat"), 4)


def test_only_lists_give_numpy():
    t = cuembed.transpose([[1, 1]], num_rows=2, mode="sum")
    assert_rows(load("numpy"), cuembed.backward([[1] * 4], t), [0, 2])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "uint32", "uint64"])
def test_other_integer_types(framework, dtype):
    table = framework.put(counting_table())
    indices, cuts = framework.put([1, 4], dtype), framework.put([0, 2], dtype)
    assert_rows(framework, cuembed.forward(table, indices, cuts, mode="sum"), [7])
    out = cuembed.forward(table, indices, bag_ids=cuts, batch_size=3, mode="sum")
    assert_rows(framework, out, [2, 0, 5])


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
def test_the_largest_unsigned_number_is_not_minus_one(framework, dtype):
    indices = framework.put(np.array([[1, np.iinfo(dtype).max]], dtype))
    with reported(IndexError, "at position 1"):
        cuembed.forward(framework.put(counting_table()), indices, mode="sum", padding_idx=-1)


@pytest.mark.parametrize("index", [2**32 + 1, 2**63 + 1, 2**64 + 1, -(2**64) + 1])
def test_no_integer_of_a_list_wraps(framework, index):
    table = framework.put(counting_table())
    with reported(IndexError, f"{index} at position 1"):
        cuembed.forward(table, [[1, index]], mode="sum")
    with reported(ValueError, f"{index} at position 1"):
        cuembed.forward(table, [1], [0, index], mode="sum")


@pytest.mark.parametrize("dtype", ["float32", "bool"])
@pytest.mark.parametrize("name", ["indices", "offsets"])
def test_floats_and_bools_are_no_integers(framework, name, dtype):
    values = np.array([0, 1], dtype)
    for given in (values.tolist(), framework.put(values)):
        bags = {"indices": [1], "offsets": [0, 1], name: given}
        with pytest.raises(TypeError, match=f"forward: {name}.*(float|bool).*expected integers"):
            cuembed.forward(framework.put(counting_table()), **bags, mode="sum")


def test_strided_views(mutable):
    table = mutable.put(counting_table())
    indices, offsets = mutable.put([1, 9, 4, 9, 2, 9])[::2], mutable.put([0, 9, 2, 9, 3])[::2]
    weights = mutable.put([1, 9, 2, 9, 3], "float32")[::2]
    out = cuembed.forward(table, indices, offsets, weights=weights, mode="sum")
    assert_rows(mutable, out, [12, 9])
    assert_rows(
        mutable, cuembed.forward(table, mutable.put([[0, 1], [4, 5]]).T, mode="sum"), [6, 8]
    )


def test_broadcast_views(mutable):
    indices = mutable.xp.broadcast_to(mutable.put([1, 4]), (3, 2))
    weights = mutable.xp.broadcast_to(mutable.put([2], "float16"), (3, 2))
    out = cuembed.forward(mutable.put(counting_table()), indices, weights=weights, mode="sum")
    assert_rows(mutable, out, [14] * 3)


@pytest.mark.parametrize("shape", [(1, 1), (1, 4), (2, 1)], ids=str)
def test_a_broadcast_gradient(framework, shape):
    ones = framework.xp.broadcast_to(framework.put(np.ones(shape), "float32"), (2, 4))
    t = cuembed.transpose(framework.put([1, 1, 4]), [0, 2, 3], num_rows=6, mode="sum")
    assert_rows(framework, cuembed.backward(ones, t), [0, 2, 0, 0, 1, 0])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_column_major_gradient_keeps_its_type(mutable, dtype):
    gradient = mutable.put([[1, 2]] * 4, dtype).T
    t = cuembed.transpose(mutable.put([[1], [0]]), num_rows=2, mode="sum")
    grad = cuembed.backward(gradient, t)
    assert_rows(mutable, grad, [2, 1])
    assert type_name(grad) == dtype


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_a_gradient_of_another_type_than_the_table(backend, dtype):
    gradient, table = backend.put(np.ones((1, 16)), dtype), backend.put(counting_table(16))
    of_weights = cuembed.weights_grad(gradient, table, [[1, 4]], mode="sum")
    assert backend.get(of_weights).tolist() == [[32, 80]]


def test_numpy_arrays_that_dlpack_cannot_describe():
    records = np.array([(0, 1, 2), (0, 4, 1)], [("flag", "u1"), ("id", "i4"), ("weight", "f4")])
    for indices, weights in [
        (records["id"], records["weight"]),
        (records["id"].astype(">i8"), records["weight"].astype(">f4")),
        (records["id"][::-1].copy()[::-1], records["weight"].astype(np.longdouble)),
    ]:
        out = cuembed.forward(counting_table(), indices, [0, 2], weights=weights, mode="sum")
        assert_rows(load("numpy"), out, [9])


def test_sizes_as_numpy_integers(backend):
    table, one = backend.put(counting_table()), np.int32(1)
    out = cuembed.forward(table, [[1, 4]], mode="sum", padding_idx=one, batch_size=one)
    assert_rows(backend, out, [5])
