"""One thread reads a dynamic table while another trains it, and evicts its ids."""

import copy
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.tables.dynamic import host, look_up, new_table, put_ids

import cuembed

IDS, OPTIONS = 1000, {"width": 1, "max_rows": 200, "init": cuembed.init.Normal(1), "name": "t"}


def rows_by_id(table):
    return table.ids(), table.rows(table.ids())


def saved(target, table, path):
    cuembed.save(path, table)
    cuembed.load(path, other := new_table(target, **OPTIONS))
    return rows_by_id(other)


def copied(target, table, path):
    return rows_by_id(copy.deepcopy(table))


def quantized(target, table, path):
    small = cuembed.quantize(table, "int8")
    return small.ids, small.dequantize()


def searched(target, table, path):
    return cuembed.top_k(table, target.put([1], "float32"), 150)[::-1]


@pytest.mark.parametrize(
    ("read", "times"), [(saved, 40), (copied, 40), (quantized, 40), (searched, 1000)]
)
def test_each_id_comes_with_its_own_row(backend, read, times, tmp_path):
    # The gradients are zero, so an id always has its first row.
    expected = OPTIONS["init"].fill(np.empty((IDS, 1), np.float32), seed=0, name="t")[:, 0]
    table, done = new_table(backend, **OPTIONS), threading.Event()
    table.assign(put_ids(backend, range(200)), backend.put(expected[:200, None], "float32"))
    optimizer, batches = cuembed.optim.SGD(table, 1), np.arange(IDS).reshape(-1, 50)

    def keep_training():
        for ids in itertools.takewhile(lambda _: not done.is_set(), itertools.cycle(batches)):
            out, t = look_up(backend, table, ids)
            optimizer.step(out * 0, t)
            # The reader then gets to start between two steps, and is overtaken by the next.
            time.sleep(1e-4)

    with ThreadPoolExecutor(1) as pool:
        trainer = pool.submit(keep_training)
        try:
            while not trainer.done() and (times > 0 or table.stats()["evicted"] < IDS):
                times -= 1
                ids, rows = map(host, read(backend, table, tmp_path / "table"))
                np.testing.assert_array_equal(rows.ravel(), expected[ids])
        finally:
            done.set()
        trainer.result()
