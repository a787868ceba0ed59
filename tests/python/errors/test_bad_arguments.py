"""Wrong shapes, types and devices are refused by name before anything runs."""

import numpy as np
import pytest
from support.ops.batches import counting_table

import cuembed

CSR = {"indices": [1, 4], "offsets": [0, 2]}
COO = {"indices": [1, 4], "bag_ids": [0, 0], "batch_size": 1}

BAD_BAGS = [
    ({"mode": "median"}, ValueError, "mode is 'median', expected 'sum'"),
    ({"mode": None}, TypeError, "mode is None"),
    ({"indices": [1, 4]}, ValueError, r"indices has shape \(2,\) and nothing cuts it into bags"),
    ({"indices": None}, TypeError, "indices: got NoneType, expected integers"),
    ({"indices": np.ma.array([[1, 4]], mask=[[0, 1]])}, TypeError, "indices: got a masked array"),
    ({"indices": [["a"]]}, TypeError, "indices: .* expected integers"),
    ({"indices": [[1], [2, 3]]}, ValueError, "indices: .* flat indices and offsets"),
    ({"offsets": [0, 2]}, ValueError, r"indices has shape \(1, 2\), expected one axis"),
    ({**CSR, "offsets": []}, ValueError, "offsets is empty"),
    ({**CSR, "offsets": [[0, 2]]}, ValueError, r"offsets has shape \(1, 2\)"),
    ({**CSR, **COO}, ValueError, "both offsets and bag_ids"),
    ({**CSR, "mode": "concat"}, ValueError, "concat .* takes no offsets"),
    ({**COO, "batch_size": None}, ValueError, "bag_ids needs batch_size"),
    ({**COO, "batch_size": -1}, ValueError, "batch_size is -1"),
    ({**COO, "batch_size": 2**40}, ValueError, r"fewer than 2\^31"),
    ({**COO, "bag_ids": [0]}, ValueError, r"bag_ids has shape \(1,\), expected \(2,\)"),
    ({"batch_size": 2}, ValueError, "batch_size is 2, but the indices make 1"),
    ({**CSR, "batch_size": 2}, ValueError, "batch_size is 2, but the offsets"),
    ({"batch_size": 1.0}, TypeError, "batch_size has type float"),
    ({"weights": [1, 1]}, ValueError, r"weights has shape \(2,\), expected \(1, 2\)"),
    ({"weights": [[1j, 1]]}, TypeError, "weights: .* expected floats"),
    ({"weights": [[1, 1]], "mode": "max"}, ValueError, "mode max takes no weights"),
    ({"padding_idx": 0.0}, TypeError, "padding_idx has type float"),
    ({"padding_idx": True}, TypeError, "padding_idx has type bool"),
    ({"padding_idx": 2**64}, ValueError, "padding_idx is 18446744073709551616"),
    ({"partial": True}, ValueError, "partial applies only to bags with offsets"),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD_BAGS, ids=[b[2] for b in BAD_BAGS])
def test_bad_bags_in_every_operation(backend, changes, error, message):
    table, bags = backend.put(counting_table()), {"indices": [[1, 4]], "mode": "sum", **changes}
    with pytest.raises(error, match=f"^forward: .*{message}"):
        cuembed.forward(table, **bags)
    with pytest.raises(error, match=f"^transpose: .*{message}"):
        cuembed.transpose(**bags, num_rows=6)
    with pytest.raises(error, match=f"^weights_grad: .*{message}"):
        cuembed.weights_grad([[1] * 4], table, **bags)


def upload_arrays(target, arguments):
    return {k: target.put(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}


BAD_FORWARD = [
    ({"table": [[1.0]]}, TypeError, "table has type list, expected an array"),
    ({"table": None}, TypeError, "table has type NoneType"),
    ({"table": np.ones((6, 4), np.int32)}, TypeError, "table has type int32, expected float32"),
    ({"table": np.ones((6, 4), np.complex64)}, TypeError, "table has type complex64"),
    ({"table": np.ones(6)}, ValueError, r"table has shape \(6,\)"),
    ({"table": np.ones((6, 2, 2))}, ValueError, r"table has shape \(6, 2, 2\)"),
    ({"table": np.ones((6, 0))}, ValueError, r"table has shape \(6, 0\)"),
    ({"out": np.ones((2, 4))}, ValueError, r"out has shape \(2, 4\), expected \(1, 4\)"),
    ({"out": np.ones((1, 4), np.int64)}, TypeError, "out has type int64"),
    ({"out": [[0.0] * 4]}, TypeError, "out has type list"),
    ({"out_dtype": "int8"}, TypeError, "out_dtype is int8, expected float32"),
    ({"out_dtype": "wide"}, TypeError, "out_dtype is wide"),
    ({"out_dtype": 1.5}, TypeError, r"out_dtype is 1\.5"),
    ({"sum_dtype": "float16"}, ValueError, "sum_dtype is float16, but a float32 table"),
    ({"stream": "default"}, TypeError, "stream has type str"),
    ({"stream": -1}, ValueError, "stream is -1"),
    ({"stream": 7}, ValueError, "stream is 7"),
]


@pytest.mark.parametrize(
    ("changes", "error", "message"), BAD_FORWARD, ids=[b[2] for b in BAD_FORWARD]
)
def test_forward(backend, changes, error, message):
    arguments = upload_arrays(backend, {"table": counting_table(), **changes})
    with pytest.raises(error, match=message):
        cuembed.forward(**arguments, indices=[[1, 4]], mode="sum")


BAD_BACKWARD = [
    ({"grad_output": np.ones((2, 4))}, ValueError, r"grad_output .* \(2, 4\), expected \(1, 4\)"),
    ({"grad_output": np.ones((1, 5))}, ValueError, r"grad_output .* \(1, 5\), expected \(1, 4\)"),
    ({"grad_output": np.ones(4)}, ValueError, r"grad_output has shape \(4,\)"),
    ({"grad_output": 1.0}, ValueError, r"grad_output has shape \(\)"),
    ({"grad_output": np.ones((1, 4), np.int32)}, TypeError, "grad_output has type int32"),
    ({"t": (1, 2)}, TypeError, "t has type tuple"),
    ({"out": np.ones((7, 4))}, ValueError, r"out has shape \(7, 4\), expected \(6, 4\)"),
    ({"accumulate": True}, ValueError, "accumulate needs an out"),
    ({"capacity": 3}, ValueError, "capacity needs compressed"),
    ({"compressed": True, "out": np.ones((6, 4))}, ValueError, "not for a compressed gradient"),
    ({"compressed": True, "capacity": -1}, ValueError, "capacity is -1"),
    ({"compressed": True, "capacity": 2.0}, TypeError, "capacity has type float"),
]


@pytest.mark.parametrize(
    ("changes", "error", "message"), BAD_BACKWARD, ids=[b[2] for b in BAD_BACKWARD]
)
def test_backward(backend, changes, error, message):
    table = backend.put(counting_table())
    out, t = cuembed.forward(table, [[1, 4]], mode="sum", return_transpose=True)
    with pytest.raises(error, match=f"^backward: .*{message}"):
        cuembed.backward(**{"grad_output": out, "t": t, **upload_arrays(backend, changes)})


@pytest.mark.parametrize("num_rows", [-1, 2**32 - 1])
def test_row_counts_that_a_transpose_cannot_have(num_rows):
    with pytest.raises(ValueError, match=f"num_rows is {num_rows}"):
        cuembed.transpose([[0]], num_rows=num_rows, mode="sum")


def test_only_forward_transposes_a_maximum():
    with pytest.raises(ValueError, match="return_transpose=True"):
        cuembed.transpose([[0]], num_rows=6, mode="max")


def test_weights_grad():
    with pytest.raises(ValueError, match="mode max takes no weights"):
        cuembed.weights_grad([[1] * 4], counting_table(), [[0]], mode="max")
    with pytest.raises(ValueError, match=r"grad_output has shape \(1, 3\), expected \(1, 4\)"):
        cuembed.weights_grad([[1] * 3], counting_table(), [[0]], mode="sum")


def test_mode_has_no_default():
    with pytest.raises(TypeError, match="mode"):
        cuembed.forward(counting_table(), [[0]])


def test_too_many_indices_are_refused_before_they_are_expanded(mutable):
    indices = mutable.xp.broadcast_to(mutable.put([0], "int32"), (2**16, 2**15))
    with pytest.raises(ValueError, match=r"2147483648 entries.*fewer than 2\^31"):
        cuembed.forward(mutable.put(counting_table()), indices, mode="sum")


def test_a_stream_for_the_cpu():
    with pytest.raises(ValueError, match="a stream was given, but table is on the CPU"):
        cuembed.forward(counting_table(), [[0]], mode="sum", stream=0)


def test_arrays_on_two_devices(gpu):
    table, indices = counting_table(), np.array([[1]])
    with pytest.raises(ValueError, match="indices is on device cpu, but table is on cuda:0"):
        cuembed.forward(gpu.put(table), indices, mode="sum")
    with pytest.raises(ValueError, match="indices is on device cuda:0, but table is on cpu"):
        cuembed.forward(table, gpu.put(indices), mode="sum")
    with pytest.raises(ValueError, match="out is on device cpu"):
        cuembed.forward(gpu.put(table), [[1]], mode="sum", out=table[:1])
    with pytest.raises(ValueError, match="t is on device cpu"):
        cuembed.backward(gpu.put(table[:1]), cuembed.transpose(indices, num_rows=6, mode="sum"))
