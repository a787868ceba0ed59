"""Work is ordered with the caller's.

Inputs get their values behind a kernel that spins, so work on a wrong stream reads stale ones.
Each test runs twice, as the first use of a kernel or an allocator may wait and hide a fault.
"""

import weakref

import numpy as np
import pytest
from support.ops.batches import counting_table
from support.ops.checks import assert_rows

import cuembed


class Late:
    """A table that becomes `factor` times the counting table, late on the current stream."""

    def __init__(self, target, factor):
        self._target, self._values = target, target.put(counting_table() * factor)
        self.table, self.indices = target.nans((6, 4)), target.put([[1, 4]])
        target.wait()

    def fill(self):
        self._target.spin()
        self.table[...] = self._values


def train(table, indices, **options):
    """Rows 1 and 4 of the result hold the sum of those two rows."""
    out, t = cuembed.forward(table, indices, mode="sum", return_transpose=True, **options)
    grad = cuembed.backward(out, t, compressed=True, capacity=3, **options)
    return grad.to_dense(**options)


def assert_trained(target, grad, factor):
    assert_rows(target, grad, [0, 7 * factor, 0, 0, 7 * factor, 0])


def test_work_goes_on_the_current_stream(gpu):
    stream = gpu.new_stream()
    for factor in (1, 2):
        late = Late(gpu, factor)
        with gpu.use(stream):
            late.fill()
            assert_trained(gpu, train(late.table, late.indices), factor)


class StreamProtocol:
    def __init__(self, handle):
        self._handle = handle

    def __cuda_stream__(self):
        return 0, self._handle


@pytest.mark.parametrize("spelling", ["object", "integer", "protocol"])
def test_work_goes_on_the_given_stream(gpu, spelling):
    stream, before = gpu.new_stream(), gpu.current_handle()
    for factor in (1, 2):
        late = Late(gpu, factor)
        with gpu.use(stream):
            late.fill()
            handle = gpu.current_handle()
        given = {"object": stream, "integer": handle, "protocol": StreamProtocol(handle)}[spelling]
        grad = train(late.table, [[1, 4]], stream=given)
        assert gpu.current_handle() == before
        cuembed.synchronize(given)
        assert_trained(gpu, grad, factor)


def test_a_given_stream_waits_for_the_current_one(gpu):
    current, given = gpu.new_stream(), gpu.new_stream()
    for factor in (1, 2):
        late = Late(gpu, factor)
        with gpu.use(current):
            late.fill()
            grad = train(late.table, late.indices, stream=given)
        given.synchronize()
        assert_trained(gpu, grad, factor)


def test_a_transpose_is_ready_on_any_stream(gpu):
    first, second = gpu.new_stream(), gpu.new_stream()
    for row in (1, 2):
        indices, ones = gpu.put([[row]]), gpu.put(np.ones((1, 4)))
        gpu.wait()
        with gpu.use(first):
            gpu.spin()
            t = cuembed.transpose(indices, num_rows=3, mode="sum")
        with gpu.use(second):
            assert_rows(gpu, cuembed.backward(ones, t), np.arange(3) == row)


def test_a_temporary_lives_until_a_given_stream_has_read_it(torch_gpu):
    stream, table = torch_gpu.new_stream(), torch_gpu.put(counting_table())
    for _ in range(2):
        indices = torch_gpu.put([[1, 4]])
        is_alive = weakref.ref(indices)
        with torch_gpu.use(stream):
            torch_gpu.spin()
        out = cuembed.forward(table, indices, mode="sum", stream=stream)
        del indices
        torch_gpu.zeros((1, 2), "int64")
        cuembed.synchronize(stream)
        assert_rows(torch_gpu, out, [7])
        assert is_alive() is None


def test_calls_do_not_wait(torch_gpu):
    table, indices = torch_gpu.put(counting_table()), torch_gpu.put([[1, 4]])
    train(table, indices)
    for _ in range(10):
        torch_gpu.spin()
    train(table, indices)
    assert not torch_gpu.xp.cuda.current_stream().query()


@pytest.mark.parametrize("leader", ["torch", "cupy"])
def test_two_frameworks_on_their_own_streams(torch_gpu, cupy_gpu, leader):
    host, guest = (torch_gpu, cupy_gpu) if leader == "torch" else (cupy_gpu, torch_gpu)
    host_stream, guest_stream = host.new_stream(), guest.new_stream()
    table = host.put(counting_table())
    for row in (1, 2):
        indices, late, out = guest.put([[0]]), guest.put([[row]]), guest.nans((1, 4))
        host.wait()
        with host.use(host_stream), guest.use(guest_stream):
            guest.spin()
            indices[...] = late
            assert_rows(host, cuembed.forward(table, indices, mode="sum"), [row + 1])
            host.spin()
            cuembed.forward(table, indices, mode="sum", out=out)
            assert_rows(guest, out, [row + 1])


def test_jax_calls_wait_for_their_inputs_and_results(jax_gpu):
    jax = jax_gpu.jax
    slowly = jax.jit(lambda table, n: jax.lax.fori_loop(0, n, lambda _, t: t + 1, table))
    for steps in (200, 300):
        table = slowly(jax_gpu.put(np.zeros((200_000, 4), np.float32)), steps)
        out = cuembed.forward(table, jax_gpu.put(np.ones((2_000_000, 2), np.int32)), mode="sum")
        assert_rows(jax_gpu, out[-1:], [2 * steps])
