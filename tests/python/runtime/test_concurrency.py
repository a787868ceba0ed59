"""Python threads on their own streams, beside other work on the GPU."""

import faulthandler
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
from support.ops.batches import counting_table, seeded, skewed_rows
from support.ops.checks import assert_rows
from support.tables.caches import assert_same, cache_on

import cuembed

THREADS = 4


@pytest.fixture(autouse=True)
def end_a_deadlock():
    """This watchdog needs no GIL, and a thread that hangs could not be stopped anyway."""
    faulthandler.dump_traceback_later(300, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


@contextmanager
def switch_interval(seconds):
    before = sys.getswitchinterval()
    sys.setswitchinterval(seconds)
    try:
        yield
    finally:
        sys.setswitchinterval(before)


def on_own_streams(target, work):
    """The results of `work(number, stream)` in each thread. The CPU's stream is None."""
    streams = [target.new_stream() if target.on_gpu else None for _ in range(THREADS)]
    start = threading.Barrier(THREADS)

    def run(number, stream):
        with target.use(stream) if target.on_gpu else nullcontext():
            start.wait()
            result = work(number, stream)
            cuembed.synchronize(stream)
        return result

    if target.on_gpu:
        target.wait()
    with switch_interval(1e-5), ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS), streams))


@contextmanager
def meanwhile(work):
    """Another thread repeats `work`."""
    done = threading.Event()

    def repeat():
        while not done.is_set():
            work()

    with ThreadPoolExecutor(1) as pool:
        repeating = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        repeating.result()


def lets_another_thread_run(call):
    """With no forced switches, the other thread runs only if `call` gives the GIL up."""
    turns = []

    def take_a_turn():
        turns.append(None)
        time.sleep(1e-4)

    call()  # the first may import something
    with switch_interval(1000), meanwhile(take_a_turn):
        before = len(turns)
        for _ in range(200):
            call()
            if len(turns) > before:
                return True
        return False


@pytest.mark.parametrize("name", ["forward", "cached", "transpose", "backward", "step", "gemv"])
def test_the_gil_is_released_while_the_cpu_works(name):
    table, indices = counting_table(64, 10_000), seeded(0).integers(10_000, size=(2_000, 50))
    out, t = cuembed.forward(table, indices, mode="sum", return_transpose=True)
    cached, optimizer = cuembed.CachedTable(table, 500, "cpu"), cuembed.optim.SGD(table, 0)
    calls = {
        "forward": lambda: cuembed.forward(table, indices, mode="sum"),
        "cached": lambda: cuembed.forward(cached, indices, mode="sum"),
        "transpose": lambda: cuembed.transpose(indices, num_rows=10_000, mode="sum"),
        "backward": lambda: cuembed.backward(out, t),
        "step": lambda: optimizer.step(out, t),
        "gemv": lambda: cuembed.gemv(table, out[0]),
    }
    assert lets_another_thread_run(calls[name])


def test_work_that_keeps_the_gil_is_told_apart():
    assert not lets_another_thread_run(lambda: sum(range(20_000)))


@pytest.mark.parametrize("capacity", [2, None], ids=["in_synchronize", "for_a_count"])
def test_a_wait_holds_no_other_thread_up(torch_gpu, capacity):
    slow, own, is_queued = torch_gpu.new_stream(), torch_gpu.new_stream(), threading.Event()
    table, indices = torch_gpu.put(counting_table()), torch_gpu.put([[1, 4]])

    def step(stream, spins=0):
        with torch_gpu.use(stream):
            out, t = cuembed.forward(table, indices, mode="sum", return_transpose=True)
            for _ in range(spins):
                torch_gpu.spin()
            is_queued.set()
            grad = cuembed.backward(out, t, compressed=True, capacity=capacity)
            cuembed.synchronize(stream)
            assert_rows(torch_gpu, grad.values, [7, 7])

    # The first use of a kernel, or of a stream's memory, may wait for the whole device.
    step(slow)
    step(own)
    is_queued.clear()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(step, slow, 30)
        is_queued.wait()
        for _ in range(3):
            time.sleep(0.01)
            step(own)
        assert not slow.query()
    waiting.result()


def train(target, number, is_cached):
    """The rows after some steps, whose random numbers show any change in the order of a sum."""
    rng = seeded(number)
    hosts = [rng.standard_normal((3000, 8 << number), np.float32) for _ in range(2)]
    first = cache_on(target, hosts[0], 256) if is_cached else target.put(hosts[0])
    tables = cuembed.TableSet([first, target.put(hosts[1])], mode="mean")
    optimizer = cuembed.optim.Adam(tables, 0.01)
    for size in (8, 400, 3000) * 4:
        indices = target.put(skewed_rows(rng, 3000, 2 * size * 8).reshape(2, size, 8))
        out, t = tables.forward(indices, return_transpose=True)
        if size == 400:
            optimizer.apply(tables.backward(out, t, compressed=True))
        else:
            optimizer.step(out, t)
    return target.get(tables.forward(target.put(np.tile(np.arange(3000)[:, None], (2, 1, 1)))))


@pytest.mark.parametrize("is_cached", [False, True], ids=["plain", "cached"])
def test_each_thread_trains_its_own_tables(mutable, set_threads, is_cached):
    set_threads(3)
    alone = [train(mutable, number, False) for number in range(THREADS)]
    together = on_own_streams(mutable, lambda number, _: train(mutable, number, is_cached))
    np.testing.assert_equal(together, alone)


def test_threads_share_a_table_and_a_transpose(mutable):
    table = mutable.put(counting_table(16, 500))
    rows = skewed_rows(seeded(0), 500, 30_000)
    indices, ones = mutable.put(rows.reshape(-1, 3)), mutable.put(np.ones((10_000, 16), np.float32))
    t = cuembed.transpose(indices, num_rows=500, mode="sum")

    def work(number, _):
        for _ in range(10):
            out = cuembed.forward(table, indices, mode="sum")
            grad = cuembed.backward(ones * number, t)
            assert_rows(mutable, out, (rows + 1).reshape(-1, 3).sum(1), 16)
            assert_rows(mutable, grad, np.bincount(rows, minlength=500) * number, 16)

    on_own_streams(mutable, work)


def test_threads_update_shared_caches_and_lose_nothing(backend):
    """Half of the sets name the caches in the other order, which must not cross their locks."""
    caches = [cache_on(backend, np.zeros((2000, 4), np.float32), 64) for _ in range(2)]
    rows = skewed_rows(seeded(0), 2000, THREADS * 25 * 100).reshape(THREADS, 25, 100)

    def work(number, _):
        tables = cuembed.TableSet(caches[:: 1 if number % 2 else -1], mode="sum")
        optimizer = cuembed.optim.SGD(tables, 1)
        for step, own in enumerate(rows[number]):
            indices = backend.put(np.stack([own, own])[..., None])
            out, t = tables.forward(indices, return_transpose=True)
            caches[step % 2].prefetch(indices)
            optimizer.step(backend.xp.ones_like(out), t)
            if step % 10 == number:
                caches[0].flush()

    on_own_streams(backend, work)
    for cache in caches:
        assert_same(cache, -np.bincount(rows.ravel(), minlength=2000)[:, None] * np.ones(4))


@pytest.mark.parametrize("is_cached", [False, True], ids=["plain", "cached"])
def test_no_thread_gets_anothers_error(mutable, is_cached):
    table = cache_on(mutable, counting_table(), 2) if is_cached else mutable.put(counting_table())

    def look_up(index, stream):
        out = cuembed.forward(table, mutable.put([[1, index]] * 500), mode="sum")
        cuembed.synchronize(stream)
        return out

    def work(number, stream):
        for turn in range(40):
            if number % 2:
                bad = 1000 * number + turn
                with pytest.raises(IndexError, match=f"index {bad} at"):
                    look_up(bad, stream)
            assert_rows(mutable, look_up(number, stream), [3 + number] * 500)

    on_own_streams(mutable, work)


# For each of the sort's kernels. The blocks of all but the first wait for each other.
@pytest.mark.parametrize("count", [2_000, 40_000, 300_000, 1_000_000, 2_400_000])
def test_sorts_on_several_streams_of_a_busy_gpu(torch_gpu, count):
    torch, rows = torch_gpu.xp, 100_000
    table = torch_gpu.put(counting_table(4, rows))
    load, busy = torch_gpu.zeros((4096, 4096), "float16"), torch_gpu.new_stream()

    def keep_busy():
        with torch_gpu.use(busy):
            for _ in range(10):
                torch.mm(load, load).sin_()
        busy.synchronize()

    def work(number, _):
        host = skewed_rows(seeded(number), rows, count)
        indices = torch_gpu.put(host.reshape(-1, 4))
        expected_out = torch_gpu.put((host + 1).reshape(-1, 4).sum(1)[:, None], "float32")
        expected_grad = torch_gpu.put(np.bincount(host, minlength=rows)[:, None], "float32")
        wrong = 0
        for _ in range(20):
            out, t = cuembed.forward(table, indices, mode="sum", return_transpose=True)
            grad = cuembed.backward(torch.ones_like(out), t)
            wrong += (out != expected_out).sum() + (grad != expected_grad).sum()
        return int(wrong)

    torch_gpu.wait()
    keep_busy()
    with meanwhile(keep_busy):
        assert on_own_streams(torch_gpu, work) == [0] * THREADS
