"""Tables and outputs of more than 2^32 elements, where even an unsigned offset would wrap.

On the CPU, untouched zeros take no memory. So only the GPU writes a whole output.
"""

import numpy as np
import pytest
from support.ops.batches import counting_table
from support.ops.checks import assert_rows

import cuembed

WIDTH = 128
WRAP = 2**32 // WIDTH
ROWS = WRAP + 1000
LAST = ROWS - 1
# The last row, and where a wrapped address of it would lead.
WATCHED = [LAST - WRAP, LAST]


@pytest.fixture(autouse=True)
def give_memory_back(request):
    """Other processes may share the GPU."""
    yield
    if request.node.get_closest_marker("gpu"):
        pytest.importorskip("torch").cuda.empty_cache()


def giant(target):
    return target.zeros((ROWS, WIDTH), "float16")


def test_lookups(backend):
    table = giant(backend)
    table[LAST] = 3
    indices, ones = backend.put(WATCHED, "int32"), backend.put(np.ones((2, WIDTH)), "float16")
    layouts = [
        {"indices": indices[:, None]},
        {"indices": indices, "offsets": [0, 1, 2]},
        {"indices": indices, "bag_ids": [0, 1], "batch_size": 2},
    ]
    for bags in layouts:
        for mode in ("sum", "mean", "max"):
            assert_rows(backend, cuembed.forward(table, **bags, mode=mode), [0, 3], WIDTH)
        of_weights = cuembed.weights_grad(ones, table, **bags, mode="sum")
        assert backend.get(of_weights).ravel().tolist() == [0, 3 * WIDTH]
    assert_rows(backend, cuembed.forward(table, indices, mode="concat"), [0, 3], WIDTH)
    assert_rows(backend, cuembed.group_index_select([table], [indices])[0], [0, 3], WIDTH)


def test_updates(backend):
    table, ones = giant(backend), backend.put(np.ones((1, WIDTH)), "float16")
    last = backend.put([LAST], "int32")
    t = cuembed.transpose(last, num_rows=ROWS, mode="concat")
    sgd = cuembed.optim.SGD(table, 2)
    for update, expected in [
        (lambda: cuembed.backward(ones, t, out=table, accumulate=True), 1),
        (lambda: cuembed.group_index_add([table], [last], [ones]), 2),
        (lambda: sgd.step(ones, t), 0),
        (lambda: sgd.apply(cuembed.backward(ones, t, compressed=True)), -2),
        (lambda: cuembed.optim.RowwiseAdagrad(table, 4, eps=0).step(ones, t), -6),
    ]:
        update()
        assert_rows(backend, table[WATCHED], [0, expected], WIDTH)


def test_a_set_with_a_table_behind_the_giant(backend):
    table, small = giant(backend), backend.put(counting_table(WIDTH), "float16")
    table[LAST] = 3
    tables = cuembed.TableSet([table, small], mode="concat")
    out, t = tables.forward([*WATCHED, 4], [0, 2, 3], return_transpose=True)
    assert_rows(backend, out, [0, 3, 5], WIDTH)
    cuembed.optim.SGD(tables, 2).step(out, t)
    assert_rows(backend, table[WATCHED], [0, -3], WIDTH)
    assert_rows(backend, small, [1, 2, 3, 4, -5, 6], WIDTH)


def test_a_quantized_table(backend):
    row = cuembed.quantize(backend.put(np.full((1, WIDTH), 3), "float32"), "int8").data
    packed = backend.zeros((ROWS, row.shape[1]), "uint8")
    packed[LAST] = row[0]
    table = cuembed.QuantizedTable(packed, "int8")
    assert_rows(backend, cuembed.forward(table, [WATCHED], mode="sum"), [3], WIDTH)
    assert_rows(backend, cuembed.forward(table, WATCHED, [0, 1, 2], mode="max"), [0, 3], WIDTH)
    assert_rows(backend, cuembed.forward(table, WATCHED, mode="concat"), [0, 3], WIDTH)


def test_a_cached_table_and_its_state():
    host = np.zeros((ROWS, WIDTH), np.float16)
    host[LAST] = 3
    cached = cuembed.CachedTable(host, 32, "cpu")
    optimizer = cuembed.optim.RowwiseAdagrad(cached, 1, eps=0)
    optimizer.step(*cuembed.forward(cached, [[LAST]], mode="sum", return_transpose=True))
    assert optimizer.state_dict()["table.row_sum"][WATCHED].tolist() == [0, 9]
    assert host[WATCHED].tolist() == [[0] * WIDTH, [2] * WIDTH]


def test_outputs_and_gradients_whose_rows_lie_that_far_apart(backend):
    memory = giant(backend)
    far = memory[LAST % (WRAP // 2) :: WRAP // 2]
    table, rows = backend.put(counting_table(WIDTH), "float16"), backend.put([1, 2, 3])
    for number, bags in enumerate(
        [
            {"indices": rows, "mode": "concat"},
            {"indices": (rows + 1)[:, None], "mode": "sum"},
            {"indices": rows + 2, "offsets": [0, 1, 2, 3], "mode": "mean"},
        ]
    ):
        _, t = cuembed.forward(table, **bags, out=far, return_transpose=True)
        expected = np.add([2, 3, 4], number)
        assert_rows(backend, far, expected, WIDTH)
        assert_rows(backend, cuembed.backward(far, t, compressed=True).values, expected, WIDTH)
    scores = cuembed.gemv(far, table[0])
    assert backend.get(scores).tolist() == [4 * WIDTH, 5 * WIDTH, 6 * WIDTH]


def assert_all_but_the_last(target, array, others, last):
    """Without a temporary of the array's size."""
    rows = array.view(-1, WIDTH)
    assert len(rows) == ROWS
    assert rows[:LAST].amin() == rows[:LAST].amax() == others
    assert_rows(target, rows[LAST:], [last], WIDTH)


def test_whole_outputs(torch_gpu):
    torch, table = torch_gpu.xp, torch_gpu.put(counting_table(WIDTH), "float16")
    indices = torch_gpu.zeros((ROWS,), "int32")
    indices[LAST] = 4
    offsets = torch.arange(ROWS + 1, dtype=torch.int32, device=indices.device)
    out = giant(torch_gpu)
    for bags in [
        {"indices": indices, "mode": "concat"},
        {"indices": indices[:, None], "mode": "sum"},
        {"indices": indices, "offsets": offsets, "mode": "mean"},
    ]:
        cuembed.forward(table, **bags, out=out.fill_(-1))
        assert_all_but_the_last(torch_gpu, out, 1, 5)
    cuembed.TableSet([table], mode="sum").forward(indices, offsets, out=out.fill_(-1))
    assert_all_but_the_last(torch_gpu, out, 1, 5)

    scores = cuembed.gemv(out, table[0])
    assert scores[:LAST].amin() == scores[:LAST].amax() == WIDTH
    assert scores[LAST] == 5 * WIDTH
    t = cuembed.transpose(indices, num_rows=6, mode="concat")
    assert_rows(torch_gpu, cuembed.backward(out, t, out_dtype="float32")[4:], [5, 0], WIDTH)

    t = cuembed.transpose(torch_gpu.put([LAST]), num_rows=ROWS, mode="concat")
    cuembed.backward(table[2:3], t, out=out)
    assert_all_but_the_last(torch_gpu, out, 0, 3)


def test_whole_results_that_the_library_allocates(torch_gpu):
    torch, table = torch_gpu.xp, torch_gpu.put(counting_table(WIDTH), "float16")
    rows = torch.arange(ROWS, dtype=torch.int32, device=table.device)
    is_last = (rows == LAST).int()
    assert_all_but_the_last(torch_gpu, cuembed.group_index_select([table], [is_last])[0], 1, 2)
    torch.cuda.empty_cache()

    offsets = torch.cat([torch.zeros_like(rows), is_last[-1:]])
    dense = cuembed.jagged_to_dense(table[2:3], offsets, 1, pad=7)
    assert_all_but_the_last(torch_gpu, dense, 7, 3)
    assert_rows(torch_gpu, cuembed.dense_to_jagged(dense, offsets), [3], WIDTH)
    del dense
    torch.cuda.empty_cache()

    t = cuembed.transpose(rows[None], weights=is_last[None] + 1.0, num_rows=ROWS, mode="sum")
    grad = cuembed.backward(table[:1], t, compressed=True)
    assert torch.equal(grad.rows, rows.long())
    assert_all_but_the_last(torch_gpu, grad.values, 1, 2)
