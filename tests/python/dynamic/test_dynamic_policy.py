"""Admission and eviction, beyond the small tables of the state machine."""

import numpy as np
import pytest
from support.ops.batches import seeded
from support.tables.dynamic import contents, host, ids_of, look_up, new_table, train
from support.targets import load

import cuembed


@pytest.mark.parametrize("counters", [8, 20_000, None])
def test_an_id_is_never_admitted_late_and_seldom_early(backend, counters):
    table = new_table(backend, 1, admit_after=3, admission_counters=counters)
    optimizer, rng = cuembed.optim.SGD(table, 0), seeded(counters)
    steps = np.zeros(3000, int)
    for _ in range(6):
        ids = rng.integers(len(steps), size=1000)
        # Neither repeats within a batch nor a repeated lookup count.
        first = backend.get(look_up(backend, table, ids)[0])
        table.unpin()
        assert (train(backend, table, optimizer, ids) == first).all()
        steps[np.unique(ids)] += 1
        assert set(np.flatnonzero(steps >= 3)) <= set(ids_of(table))
    early = len(table) - np.sum(steps >= 3)
    assert early <= {8: len(steps), 20_000: 100, None: 0}[counters]


def test_more_new_ids_than_max_rows_leave_the_last_ones_out(backend):
    table = new_table(backend, max_rows=1000, init=cuembed.init.Constant(1))
    optimizer = cuembed.optim.SGD(table, 0)
    for first in (0, 10_000):
        ids = np.arange(first, first + 5000)[::-1]
        assert train(backend, table, optimizer, ids)[:, 0].tolist() == [1] * 1000 + [0] * 4000
        assert ids_of(table) == sorted(ids[:1000])
    stats = table.stats()
    assert [stats[key] for key in ("rows", "admitted", "evicted", "rejected")] == [
        1000,
        2000,
        1000,
        8000,
    ]


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_a_large_table_evicts_from_among_its_least_valued_rows(backend, evict):
    rows, parts = 400_000, 20
    table = new_table(backend, 1, max_rows=rows, evict=evict)
    optimizer, ids = cuembed.optim.SGD(table, 0), seeded(evict).permutation(rows)
    look_up(backend, table, np.arange(rows))
    train(backend, table, optimizer, [])
    for part in range(1, parts):
        start = part * rows // parts
        train(
            backend,
            table,
            optimizer,
            ids[start : start + rows // parts] if evict == "lru" else ids[start:],
        )
    if evict == "lfu":
        # This makes the rows with the fewest uses the most recent.
        train(backend, table, optimizer, ids[rows // parts :])
        train(backend, table, optimizer, ids[: rows // parts])
    train(backend, table, optimizer, np.arange(rows, rows + 1000))
    gone = np.setdiff1d(np.arange(rows), host(table.ids()))
    assert len(gone) == 1000
    assert np.isin(gone, ids[: rows // parts]).all()


def test_the_last_rows_that_are_not_pinned_are_found(backend):
    rows = 300_000
    table = new_table(backend, 1, max_rows=rows)
    train(backend, table, cuembed.optim.SGD(table, 0), np.arange(rows))
    idle = seeded(0).choice(rows, 50, replace=False)
    look_up(backend, table, np.setdiff1d(np.arange(rows), idle))
    look_up(backend, table, np.arange(-60, 0))
    assert sorted(np.setdiff1d(np.arange(rows), host(table.ids()))) == sorted(idle)
    assert ids_of(table)[:51] == [*range(-60, -10), 0 + (0 in idle)]


def test_ages_that_differ_in_high_bits_are_told_apart(backend):
    table, rng = new_table(backend, 1, max_rows=5000), seeded(2)
    table.assign(np.arange(5000).tolist(), backend.put(np.zeros((5000, 1))))
    state = {name: host(array) for name, array in table._state().items()}
    # The clock has wrapped around since some of these rows were named.
    ages, now = rng.choice(2**31, 5000, replace=False) + 1, 2**30
    state["counters"][3:5] = now
    state["usage"] = (1 << 32) | ((now - ages) % 2**32)
    table._load(state)
    look_up(backend, table, np.arange(-1234, 0))
    assert ids_of(table)[1234:] == sorted(np.argsort(ages)[:-1234])


def test_long_runs_of_insert_and_remove_need_no_more_rows(backend):
    table, zeros = new_table(backend, 1), backend.put(np.zeros((200, 1)), "float32")
    for turn in range(300):
        ids = backend.put(np.arange(200 * turn, 200 * turn + 200) << 20)
        table.assign(ids, zeros + turn)
        table.remove(ids[: 200 if turn % 10 else 199])
    assert table.capacity == 256
    assert backend.get(table.rows(table.ids()))[:, 0].tolist() == list(range(0, 300, 10))


def history_on(target):
    settings = [
        {},
        {"max_rows": 70_000},
        {"max_rows": 3000, "evict": "lfu", "admit_after": 2, "admission_counters": 50_000},
    ]
    tables = [new_table(target, 2, **own) for own in settings]
    together = cuembed.TableSet(tables, mode="concat", features=[2, 1, 0, 1])
    optimizer, rng = cuembed.optim.SGD(together, 0), seeded(3)
    for _ in range(8):
        ids = target.put((rng.random((4, 20_000, 1)) ** 3 * 400_000).astype(np.int64))
        optimizer.step(*together.forward(ids, return_transpose=True))
        tables[1].remove(ids[1, :500])
    assert all(table.stats()["evicted"] > 3000 for table in tables[1:])
    return list(map(contents, tables))


def test_every_back_end_and_thread_count_admits_and_evicts_alike(backend, set_threads):
    set_threads(4)
    found = history_on(backend)
    set_threads(1)
    assert found == history_on(load("numpy"))
