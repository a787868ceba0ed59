"""Which rows a cache holds, as its statistics show."""

import numpy as np
import pytest
from support.ops.batches import counting_table, seeded, skewed_rows
from support.tables.caches import cache_on, counted, look_up, optimizer_for
from support.targets import load

import cuembed


def misses(target, cached, rows):
    return counted(cached, lambda: look_up(target, cached, rows))["misses"]


def test_a_missing_row_is_fetched_once_a_batch(backend):
    cached = cache_on(backend, counting_table(rows=1000), 64)
    look_up(backend, cached, [5, 7, 5, 5, 9, 7] * 3000)
    assert cached.stats() == {
        "hits": 17_997,
        "misses": 3,
        "bypasses": 0,
        "prefetches": 0,
        "evictions": 0,
        "write_backs": 0,
    }


@pytest.mark.parametrize("rows", [1, 31, 33, 1000, 4097])
def test_a_cache_as_large_as_its_table_holds_all_of_it(backend, rows):
    cached = cache_on(backend, counting_table(rows=rows), 10**12)
    assert rows <= cached.cache_rows < rows + 32
    assert [misses(backend, cached, np.arange(rows)) for _ in range(2)] == [rows, 0]
    assert cached.stats()["evictions"] == cached.stats()["bypasses"] == 0


@pytest.mark.parametrize("stride", [1, 32, 128, 1024])
def test_no_stride_crowds_a_set(backend, stride):
    cached = cache_on(backend, counting_table(1, 1024 * 1024), 4096)
    look_up(backend, cached, np.arange(1024) * stride)
    assert cached.stats()["bypasses"] == 0


def test_rows_without_a_slot_are_counted_and_only_changed_rows_are_written(backend):
    cached = cache_on(backend, counting_table(), 2)
    optimizer = optimizer_for("sgd", cached)
    out, t = cuembed.forward(cached, backend.put([0, 1, 2]), mode="concat", return_transpose=True)
    assert counted(cached, lambda: optimizer.step(out, t))["write_backs"] == 1
    assert counted(cached, cached.flush)["write_backs"] == 2
    look_up(backend, cached, [4, 5])
    assert cached.stats() == {
        "hits": 0,
        "misses": 5,
        "bypasses": 1,
        "prefetches": 0,
        "evictions": 2,
        "write_backs": 3,
    }


@pytest.mark.parametrize("scan_batch", [100, 5000])
def test_a_scan_does_not_flush_the_rows_that_came_back(backend, scan_batch):
    cached = cache_on(backend, counting_table(1, 60_000), 1024)
    hot = seeded("hot").choice(10_000, 600, replace=False)
    for _ in range(20):
        look_up(backend, cached, hot)
    for first in range(10_000, 60_000, scan_batch):
        look_up(backend, cached, np.arange(first, first + scan_batch))
    assert misses(backend, cached, hot) < 12


def test_new_hot_rows_displace_the_old(backend):
    cached = cache_on(backend, counting_table(1, 10_000), 256)
    for rows in (np.arange(256), np.arange(5000, 5256)):
        for _ in range(300):
            look_up(backend, cached, rows)
    assert misses(backend, cached, rows) < 12


def test_hits_are_near_those_of_the_most_likely_rows(backend):
    rng = seeded("skew")
    cached = cache_on(backend, counting_table(1, 100_003), 10_000)
    for _ in range(60):
        look_up(backend, cached, skewed_rows(rng, 100_003, 10_000))
    best = np.log(10_001) / np.log(100_003)
    assert 1 - misses(backend, cached, skewed_rows(rng, 100_003, 10_000)) / 10_000 > best - 0.04


def test_prefetched_rows_are_hits(backend):
    cached = cache_on(backend, counting_table(rows=5000), 1024)
    rows = backend.put(np.r_[np.arange(0, 900, 3), -1, 0, 3])
    assert counted(cached, lambda: cached.prefetch(rows, padding_idx=-1))["prefetches"] == 300
    assert misses(backend, cached, np.arange(0, 900, 3)) == 0


def test_a_prefetch_evicts_no_row_in_use_nor_one_for_the_next_batch(backend):
    cached = cache_on(backend, counting_table(rows=5000), 256)
    cached.prefetch(backend.put(np.arange(64, 128)))
    look_up(backend, cached, np.arange(64))
    cached.prefetch(backend.put(np.arange(1000, 5000)))
    assert cached.stats()["prefetches"] == 64 + 128
    assert misses(backend, cached, np.arange(128)) == 0


def test_the_back_ends_and_any_thread_count_hold_the_same_rows(backend, set_threads):
    def history(target, threads):
        set_threads(threads)
        rng = seeded("same")
        cached = cache_on(target, counting_table(2, 300_000), 5000)
        for _ in range(6):
            cached.prefetch(target.put(skewed_rows(rng, 300_000, 3000)))
            look_up(target, cached, skewed_rows(rng, 300_000, 150_000))
        return cached.stats()

    expected = history(load("numpy"), 1)
    assert expected["bypasses"] > 0 and expected["evictions"] > 0
    assert history(backend, 7) == expected
