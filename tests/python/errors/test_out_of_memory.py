"""A call that runs out of memory raises, changes nothing, and works once there is room."""

import numpy as np
import pytest
from support.ops.batches import counting_table
from support.ops.checks import assert_rows
from support.runtime.memory import MB, memory_limit, out_of_memory
from support.tables.caches import cache_on, to_host
from support.targets import load

import cuembed

# An array of 4 bytes for each is more than any allocator keeps in reserve.
COUNT = 20_000_000


def zeros(target, shape, dtype="float32"):
    return target.zeros(shape, dtype) if hasattr(target, "zeros") else target.xp.zeros(shape, dtype)


def test_a_result(mutable):
    table = mutable.put(counting_table(1024))
    indices = zeros(mutable, (2**18,), "int32")
    t = cuembed.transpose(indices[:1], num_rows=len(indices), mode="concat")
    for call in (
        lambda: cuembed.forward(table, indices, mode="concat"),
        lambda: cuembed.backward(table[:1], t),
        lambda: cuembed.backward(table[:1], t, compressed=True, capacity=len(indices)),
        lambda: cuembed.group_index_select([table, table], [indices[:1], indices]),
        lambda: cuembed.jagged_to_dense(table, [0, 6], len(indices)),
    ):
        with memory_limit(mutable, 64 * MB):
            with out_of_memory(mutable):
                call()
            assert_rows(mutable, cuembed.forward(table, [[1, 4]], mode="sum"), [7], 1024)
            assert_rows(mutable, cuembed.backward(table[:1], t, compressed=True).values, [1], 1024)


def test_an_optimizers_state(mutable):
    table = zeros(mutable, (2**18, 256), "float16")
    with memory_limit(mutable, 64 * MB):
        with out_of_memory(mutable):
            cuembed.optim.Adam(table, 1)
        optimizer = cuembed.optim.RowwiseAdagrad(table, 1, eps=0)
        out, t = cuembed.forward(table, [[5]], mode="sum", return_transpose=True)
        optimizer.step(out + 2, t)
    assert_rows(mutable, table[4:7], [0, -1, 0], 256)


def with_more_and_more_memory(target, call, check_failure):
    """What `call` gives at last. Each of its large allocations has been the one to fail."""
    for spare in range(40 * MB, 64 * COUNT, 70 * MB):
        # Only the failure is looked for under the limit, which a check might itself run into.
        try:
            with memory_limit(target, spare):
                result = call()
        except (MemoryError, RuntimeError):
            with out_of_memory(target):
                raise
        else:
            assert spare > 40 * MB, "nothing ran out of memory"
            return result
        check_failure()
    pytest.fail("no amount of memory was enough")


@pytest.mark.parametrize("is_cached", [False, True], ids=["plain", "cached"])
def test_the_transpose_and_scratch_of_a_forward(backend, is_cached):
    host = counting_table(1, 1000)
    table = cache_on(backend, host, 64) if is_cached else backend.put(host)
    indices = zeros(backend, (COUNT // 100, 100), "int32")
    indices[:, 0] = 999

    def check_small_lookup():
        assert_rows(backend, cuembed.forward(table, indices[:1], mode="sum"), [1099], 1)

    out, t = with_more_and_more_memory(
        backend,
        lambda: cuembed.forward(table, indices, mode="sum", return_transpose=True),
        check_small_lookup,
    )
    assert_rows(backend, out, np.full(len(indices), 1099), 1)
    grad = cuembed.backward(backend.xp.ones_like(out), t, compressed=True, out_dtype="float64")
    assert backend.get(grad.rows).tolist() == [0, 999]
    assert to_host(grad.values)[1] == len(indices)


def test_an_update_is_whole_or_not_at_all(backend):
    tables = [zeros(backend, (rows, 1)) for rows in (3, COUNT)]
    grads = [backend.xp.ones_like(table) for table in tables]
    optimizer = cuembed.optim.SGD(cuembed.TableSet(tables, mode="sum"), 1)

    def check_steps(steps):
        assert [(float(table.min()), float(table.max())) for table in tables] == [(-steps,) * 2] * 2
        assert int(optimizer.state_dict()["step"]) == steps

    with_more_and_more_memory(backend, lambda: optimizer.apply(grads), lambda: check_steps(0))
    check_steps(1)


@pytest.mark.parametrize("call", ["step", "apply"])
def test_so_is_one_whose_later_table_needs_more_scratch(call):
    cpu, wide = load("numpy"), 2**24
    tables = [zeros(cpu, (1, width)) for width in (1, wide)]
    both = cuembed.TableSet(tables, mode="sum")
    optimizer, t = cuembed.optim.SGD(both, 1), both.transpose([[0], [0]])
    grad_output = np.ones((1, 1 + wide), np.float32)
    given = (grad_output, t) if call == "step" else [both.backward(grad_output, t)]

    def check_steps(steps):
        assert [table[0, -1] for table in tables] == [-steps] * 2

    with_more_and_more_memory(cpu, lambda: getattr(optimizer, call)(*given), lambda: check_steps(0))
    check_steps(1)


def test_a_failure_on_a_given_stream_leaves_the_current_one_current(gpu):
    table, indices = gpu.put(counting_table(1024)), zeros(gpu, (2**18,), "int32")
    stream, before = gpu.new_stream(), gpu.current_handle()
    with memory_limit(gpu, 64 * MB), out_of_memory(gpu):
        cuembed.forward(table, indices, mode="concat", stream=stream)
    assert gpu.current_handle() == before
    out = cuembed.forward(table, [[1, 4]], mode="sum", stream=stream)
    cuembed.synchronize(stream)
    assert_rows(gpu, out, [7], 1024)
