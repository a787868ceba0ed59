"""A request past a limit is refused before it allocates: the memory here would not allow that."""

import numpy as np
import pytest
from support.ops.batches import counting_table
from support.ops.checks import assert_rows
from support.runtime.memory import MB, memory_limit
from support.targets import load

import cuembed

MOST_ROWS = 2**32 - 2


class Giants:
    """Arrays of any size that take no memory."""

    def __init__(self, target):
        self.target = target
        self.table = target.put(counting_table())
        # Expanding these, or making a result for them, would run into the memory limit.
        self.many = self.integers(2**15, 2**15)
        self.tall = self.rows(MOST_ROWS + 1)
        self.halves = [self.rows(2**31), self.rows(2**31 - 1)]

    def integers(self, *shape):
        return self.target.xp.broadcast_to(self.target.put(0, "int32"), shape)

    def rows(self, *shape):
        return self.target.xp.broadcast_to(self.table[0], (*shape, 4))

    def pair(self, tables):
        return cuembed.TableSet(tables, mode="sum")


INDICES, BAGS, ROWS = r"fewer than 2\^31", r"fewer than 2\^31 - 1 bags", r"fewer than 2\^32 - 1"
REQUESTS = {
    "indices of a transpose": (
        lambda g: cuembed.transpose(g.integers(2**31), num_rows=6, mode="concat"),
        INDICES,
    ),
    "indices of a set": (
        lambda g: g.pair([g.table] * 2).forward(g.integers(2, 2**15, 2**15)),
        INDICES,
    ),
    "indices of a prefetch": (
        lambda g: cuembed.CachedTable(
            counting_table(), 2, "cuda" if g.target.on_gpu else "cpu"
        ).prefetch(g.integers(2**31)),
        INDICES,
    ),
    "indices of a group in all": (
        lambda g: cuembed.group_index_select([g.table] * 2, [g.integers(2**30)] * 2),
        INDICES,
    ),
    "bags without indices": (
        lambda g: cuembed.forward(g.table, g.integers(2**31 - 1, 0), mode="sum"),
        BAGS,
    ),
    "bags by batch_size": (
        lambda g: cuembed.forward(g.table, [0], bag_ids=[0], batch_size=2**31 - 1, mode="sum"),
        BAGS,
    ),
    "bags of a set in all": (
        lambda g: g.pair([g.table] * 2).forward([0], bag_ids=[0], batch_size=2**30),
        BAGS,
    ),
    "rows of a transpose": (
        lambda g: cuembed.transpose(g.many, num_rows=MOST_ROWS + 1, mode="sum"),
        ROWS,
    ),
    "rows of forward's transpose": (
        lambda g: cuembed.forward(g.tall, g.many, mode="sum", return_transpose=True),
        ROWS,
    ),
    "rows of a set's transpose": (lambda g: g.pair(g.halves).transpose(g.many), ROWS),
    "rows of a set's forward and transpose": (
        lambda g: g.pair(g.halves).forward(g.many, return_transpose=True),
        ROWS,
    ),
    "rows of an optimizer's table": (lambda g: cuembed.optim.Adam(g.tall, 1), ROWS),
    "capacity": (
        lambda g: cuembed.backward(
            g.table[:1],
            cuembed.transpose(g.target.put([[0]]), num_rows=6, mode="sum"),
            compressed=True,
            capacity=2**31,
        ),
        r"below 2\^31",
    ),
    "max_length": (lambda g: cuembed.jagged_to_dense(g.table, [0, 6], 2**31), r"below 2\^31"),
    "length of a dense batch": (
        lambda g: cuembed.dense_to_jagged(g.rows(1, 2**31), [0, 2**31]),
        r"0 to 2\^31 - 1",
    ),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_past_a_limit(backend, name):
    call, message = REQUESTS[name]
    giants = Giants(backend)
    with memory_limit(backend, 256 * MB), pytest.raises(ValueError, match=message):
        call(giants)


def test_the_most_rows_are_not_refused(backend):
    table = Giants(backend).rows(MOST_ROWS)
    out, t = cuembed.forward(table, [[MOST_ROWS - 1] * 2], mode="sum", return_transpose=True)
    assert_rows(backend, out, [2])
    assert backend.get(cuembed.backward(out, t, compressed=True).rows).tolist() == [MOST_ROWS - 1]


# These cannot be views, so they are the CPU's untouched zeros.
def test_too_many_rows_to_add_to():
    target, count = np.zeros((2**30, 1), np.float16), 2**28
    indices, values = np.broadcast_to(0, count), np.broadcast_to(1.0, (count, 1))
    with memory_limit(load("numpy"), 256 * MB), pytest.raises(ValueError, match=ROWS):
        cuembed.group_index_add([target] * 4, [indices] * 4, [values] * 4)


def test_too_many_sequences():
    offsets = np.zeros(2**31, np.int32)
    for call in (
        lambda: cuembed.jagged_to_dense(counting_table(), offsets, 1),
        lambda: cuembed.bag_ids(offsets, total=2**30),
    ):
        with memory_limit(load("numpy"), 256 * MB), pytest.raises(ValueError, match="sequences"):
            call()


def test_too_wide_a_row():
    wide = np.zeros((1, 2**30 + 1), np.float16)
    packed = np.zeros((1, 2**30 + 9), np.uint8)
    for call in (
        lambda: cuembed.forward(wide, [[0]], mode="sum"),
        lambda: cuembed.backward(wide, cuembed.transpose([[0]], num_rows=1, mode="sum")),
        lambda: cuembed.optim.Adagrad(wide, 1),
        lambda: cuembed.group_index_select([wide], [[0]]),
        lambda: cuembed.jagged_to_dense(wide, [0, 1], 1),
        lambda: cuembed.gemv(np.broadcast_to(wide, (2, 2**30 + 1)).T, [1, 1]),
        lambda: cuembed.quantize(wide, "int8"),
        lambda: cuembed.QuantizedTable(packed, "int8").dequantize(),
    ):
        with memory_limit(load("numpy"), 256 * MB), pytest.raises(ValueError, match=r"1 to 2\^30"):
            call()
