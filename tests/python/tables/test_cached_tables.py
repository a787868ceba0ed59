"""A cache's files, lifetime, errors, threads, streams and graphs."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.ops.batches import counting_table, seeded, skewed_rows
from support.runtime.programs import run_python
from support.tables.caches import (
    assert_same,
    assert_same_state,
    cache_on,
    look_up,
    optimizer_for,
    twins,
)
from support.targets import why_no_gpu

import cuembed


def descend(target, optimizer, table, rows):
    out, t = cuembed.forward(table, target.put(rows), mode="concat", return_transpose=True)
    optimizer.step(target.put(np.ones(out.shape, np.float32)), t)


def test_saving_flushes_and_loading_invalidates(backend, tmp_path):
    cached = cache_on(backend, counting_table(), 2)
    descend(backend, cuembed.optim.SGD(cached, 1), cached, [3])
    cuembed.save(tmp_path / "trained", cached)
    saved = np.zeros((6, 4), np.float32)
    cuembed.load(tmp_path / "trained", saved)
    assert saved[:, 0].tolist() == [1, 2, 3, 3, 5, 6]
    cuembed.save(tmp_path / "nines", np.full((6, 4), 9, np.float32))
    cuembed.load(tmp_path / "nines", cached)
    assert look_up(backend, cached, [3]).tolist() == [[9] * 4]


@pytest.mark.parametrize("rule", ["rowwise", "adam"])
def test_training_resumes_between_cached_and_plain_tables(backend, rule, tmp_path):
    rng = seeded(rule)
    straight, first = twins(backend, rng, (50, 6), 16, "float16")
    second, third = twins(backend, rng, (50, 6), 30, "float16")
    reference = optimizer_for(rule, straight)
    for table in (first, second, third):
        optimizer = optimizer_for(rule, table)
        if table is not first:
            descend(backend, optimizer, table, np.arange(20))
            cuembed.load(tmp_path / "file", {"a": table}, optimizer)
        for _ in range(4):
            rows = skewed_rows(rng, 50, 30)
            descend(backend, optimizer, table, rows)
            descend(backend, reference, straight, rows)
        cuembed.save(tmp_path / "file", {"a": table}, optimizer)
    assert_same(third, straight)
    assert_same_state(optimizer, reference)


def test_a_refused_load_loses_no_update(backend, tmp_path):
    cached = cache_on(backend, counting_table(), 2)
    descend(backend, cuembed.optim.SGD(cached, 1), cached, [3])
    cuembed.save(tmp_path / "other", counting_table(rows=7))
    with pytest.raises(ValueError, match="shape"):
        cuembed.load(tmp_path / "other", cached)
    assert look_up(backend, cached, [3]).tolist() == [[3] * 4]


def test_invalidate_shows_what_was_written_to_the_host(backend):
    cached = cache_on(backend, counting_table(), 2)
    look_up(backend, cached, [3])
    cached.host_table[3] = 8
    assert look_up(backend, cached, [3])[0, 0] == 4
    cached.invalidate()
    assert look_up(backend, cached, [3])[0, 0] == 8


def test_a_deleted_cache_writes_its_rows_back(backend):
    host = counting_table()
    cached = cache_on(backend, host, 2)
    descend(backend, cuembed.optim.Adagrad(cached, 1), cached, [3])
    assert host[3, 0] == 4
    del cached
    gc.collect()
    assert host[:, 0].tolist() == [1, 2, 3, 3, 5, 6]


def test_a_mapped_file_has_its_updates_when_the_program_ends(tmp_path):
    np.save(tmp_path / "table.npy", counting_table())
    run_python(
        "-c",
        f"""
import numpy as np, cuembed
cached = cuembed.CachedTable(np.load({str(tmp_path / "table.npy")!r}, mmap_mode="r+"), 2, "cpu")
optimizer = cuembed.optim.SGD(cached, 1)
optimizer.step(*cuembed.forward(cached, [3], mode="concat", return_transpose=True))
""",
    )
    assert np.load(tmp_path / "table.npy")[:, 0].tolist() == [1, 2, 3, 0, 5, 6]


def test_a_read_only_table_is_looked_up_but_not_updated(backend):
    host = counting_table()
    host.flags.writeable = False
    cached = cache_on(backend, host, 2)
    assert look_up(backend, cached, [0, 1, 2, 5])[:, 0].tolist() == [1, 2, 3, 6]
    with pytest.raises(ValueError, match="read-only"):
        cuembed.optim.SGD(cached, 1)


@pytest.mark.parametrize("bad", [6, -2, 2**32 + 1])
def test_a_bad_index_is_reported_and_changes_nothing(backend, bad):
    cached = cache_on(backend, counting_table(), 2)
    optimizer = optimizer_for("adam", cached)
    tables = cuembed.TableSet([backend.put(counting_table()), cached], mode="sum")
    calls = [
        (lambda: descend(backend, optimizer, cached, [1, bad]), "position 1"),
        (lambda: cached.prefetch(backend.put([1, bad])), "prefetch: .* position 1"),
        (lambda: tables.forward(backend.put([[1], [bad]])), "position 1, of feature 1"),
    ]
    for call, where in calls:
        with pytest.raises(IndexError, match=f"{where}.* table of 6 rows"):
            call()
            cuembed.synchronize()
    assert_same(cached, counting_table())
    assert look_up(backend, cached, [1]).tolist() == [[2] * 4]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((counting_table(), 0, "cpu"), ValueError, "cache_rows is 0"),
        ((counting_table(), 0.1, "cpu"), TypeError, "cache_rows"),
        ((counting_table(), None, "cpu"), TypeError, "cache_rows"),
        ((counting_table(), 2, "gpu"), ValueError, "device is 'gpu'"),
        ((counting_table(), 2, "cuda:99"), ValueError, "device is 'cuda:99'"),
        (([[1.0]], 2, "cpu"), TypeError, "host_table has type list"),
        ((counting_table().T, 2, "cpu"), ValueError, "never copied"),
        ((counting_table().astype(int), 2, "cpu"), TypeError, "host_table has type int64"),
        ((np.broadcast_to(np.float32(1), (2**32, 1)), 2, "cpu"), ValueError, "fewer than 2\\^32"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        cuembed.CachedTable(*arguments)


@pytest.mark.skipif(not why_no_gpu(), reason="there is a GPU")
def test_the_default_device_says_what_it_lacks():
    with pytest.raises(ValueError, match=r"device='cpu'|CUEMBED_CUDA=ON"):
        cuembed.CachedTable(counting_table(), 2)


def test_it_is_not_copied_or_taken_for_an_array():
    cached = cuembed.CachedTable(counting_table(), 2, "cpu")
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(cached)
    with pytest.raises(TypeError, match="host_table"):
        cuembed.gemv(cached, np.ones(4, np.float32))


def test_arrays_on_the_wrong_device(gpu):
    with pytest.raises(ValueError, match="needs no cache"):
        cuembed.CachedTable(gpu.put(counting_table()), 2)
    cached = cache_on(gpu, counting_table(), 2)
    with pytest.raises(ValueError, match="cache is on device cuda"):
        cuembed.forward(cached, np.array([1]), mode="concat")
    with pytest.raises(ValueError, match="cache is on device cuda"):
        cuembed.TableSet([counting_table(), cached], mode="sum")


def test_threads_on_their_own_streams_share_a_cache(backend):
    cached = cache_on(backend, counting_table(64, 5000), 200)

    def work(seed):
        rng = seeded(seed)
        for _ in range(30):
            rows = skewed_rows(rng, 5000, 400)
            cached.prefetch(backend.put(skewed_rows(rng, 5000, 50)))
            assert (look_up(backend, cached, rows) == rows[:, None] + 1).all()

    def on_own_stream(seed):
        with backend.use(backend.new_stream()):
            work(seed)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(on_own_stream if backend.on_gpu else work, range(4)))
    assert cached.stats()["hits"] + cached.stats()["misses"] == 4 * 30 * 400


def test_a_call_on_another_stream_waits_for_the_last(gpu):
    cached = cache_on(gpu, counting_table(), 2)
    optimizer = cuembed.optim.SGD(cached, 1)
    rows, ones = gpu.put([3]), gpu.put(np.ones((1, 4), np.float32))
    _, t = cuembed.forward(cached, rows, mode="concat", return_transpose=True)
    gpu.wait()
    with gpu.use(gpu.new_stream()):
        gpu.spin()
        optimizer.step(ones, t)
    with gpu.use(gpu.new_stream()):
        assert gpu.get(cuembed.forward(cached, rows, mode="concat")).tolist() == [[3] * 4]


def test_a_graph_replays_steps_with_prefetches_in_and_between_them(gpu):
    rng = seeded("graph")
    plain, cached = twins(gpu, rng, (3000, 16), 400)
    optimizers = [optimizer_for("adam", table) for table in (plain, cached)]
    indices, coming = (gpu.put(skewed_rows(rng, 3000, 600).reshape(-1, 6)) for _ in range(2))
    stream = gpu.new_stream()
    cached.prefetch(indices)

    def step(table, optimizer):
        out, t = cuembed.forward(table, indices, mode="mean", return_transpose=True)
        if table is cached:
            cached.prefetch(coming)
        optimizer.step(out, t)
        return out

    out, replay = gpu.capture(stream, lambda: step(cached, optimizers[1]))
    with gpu.use(stream):
        for _ in range(5):
            indices[...] = coming
            coming[...] = gpu.put(skewed_rows(rng, 3000, 600).reshape(-1, 6))
            cached.prefetch(coming[::-1].copy() if hasattr(coming, "copy") else coming.flip(0))
            replay()
            assert_same(out, step(plain, optimizers[0]))
        assert_same(cached, plain)
        with pytest.raises(ValueError, match="a CUDA graph updates this cached table"):
            optimizer_for("adagrad", cached)
