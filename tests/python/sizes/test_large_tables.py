"""Addresses and sizes beyond 32 bits. On the CPU, untouched zeros take no memory."""

import numpy as np
import pytest
from support.ops.checks import assert_rows

import cuembed

ROWS, WIDTH = 17_000_000, 128
LAST = ROWS - 1


@pytest.fixture
def big_zeros(backend):
    yield lambda: backend.zeros((ROWS, WIDTH), "float16")
    if backend.on_gpu:
        backend.xp.cuda.empty_cache()


def test_the_last_row_is_looked_up(backend, big_zeros):
    table = big_zeros()
    table[LAST] = 3
    indices = backend.put([LAST], "int32")
    for mode in ("sum", "mean", "max"):
        assert_rows(backend, cuembed.forward(table, indices, [0, 1], mode=mode), [3], WIDTH)
    assert_rows(backend, cuembed.forward(table, indices, mode="concat"), [3], WIDTH)
    twice = backend.put([[LAST, LAST]], "int32")
    assert_rows(backend, cuembed.forward(table, twice, mode="sum"), [6], WIDTH)
    of_weights = cuembed.weights_grad([[1] * WIDTH], table, indices, [0, 1], mode="sum")
    assert backend.get(of_weights).tolist() == [3 * WIDTH]


def test_the_last_row_gets_the_gradient(backend, big_zeros):
    t = cuembed.transpose(backend.put([[LAST]], "int32"), num_rows=ROWS, mode="sum")
    ones = backend.put(np.ones((1, WIDTH)), "float16")
    sparse = cuembed.backward(ones, t, compressed=True)
    assert backend.get(sparse.rows).tolist() == [LAST]
    assert_rows(backend, sparse.values, [1], WIDTH)

    out = cuembed.backward(ones, t, out=big_zeros(), accumulate=True)
    wrapped = LAST - 2**31 // WIDTH
    assert_rows(backend, out[[wrapped, LAST - 1, LAST]], [0, 0, 1], WIDTH)


def test_a_full_gradient_is_all_written(torch_gpu):
    torch = torch_gpu.xp
    out = torch.full((ROWS, WIDTH), 5, dtype=torch.float16, device="cuda")
    t = cuembed.transpose(torch_gpu.put([[LAST]], "int32"), num_rows=ROWS, mode="sum")
    cuembed.backward(torch_gpu.put(np.ones((1, WIDTH)), "float16"), t, out=out)
    assert out[:LAST].max() == 0
    assert_rows(torch_gpu, out[LAST:], [1], WIDTH)


def test_rows_further_apart_than_32_bits(backend, big_zeros):
    table, out = big_zeros()[::LAST], big_zeros()[::LAST]
    table[1] = 3
    cuembed.forward(table, [[0, 0], [1, 1]], mode="sum", out=out)
    assert_rows(backend, out, [0, 6], WIDTH)


def test_a_compressed_gradient_of_more_than_2_to_the_31_values(backend):
    rows, width = 9_000_000, 256
    indices = backend.put(np.arange(rows, dtype=np.int32)[None])
    t = cuembed.transpose(indices, num_rows=rows, mode="sum")
    grad = cuembed.backward(backend.put(np.ones((1, width)), "float16"), t, compressed=True)
    assert tuple(grad.values.shape) == (rows, width)
    assert int(grad.count) == rows
    assert bool((grad.rows == indices[0]).all())
    assert_rows(backend, grad.values[8_999::9_000], np.ones(1_000), width)
