"""What the tests of dynamic tables share."""

import numpy as np

import cuembed

from ..targets import numpy_type

EXTREMES = [0, -1, 1, -(2**63), 2**63 - 1, -2, -3, 2**32, 2**31, -(2**31), 2**32 - 1]


def new_table(target, width=4, **options):
    return cuembed.DynamicTable(width, device="cuda" if target.on_gpu else "cpu", **options)


def host(array):
    """Arrays without ids come in whichever framework the table has on its device."""
    if hasattr(array, "cpu"):
        return array.cpu().numpy()
    return array.get() if hasattr(array, "get") else np.asarray(array)


def ids_of(table):
    return host(table.ids()).tolist()


def put_ids(target, ids):
    return target.put(np.array(ids, np.int64))


def look_up(target, table, ids):
    """A plain training lookup: its rows and its transpose."""
    return cuembed.forward(table, put_ids(target, ids), mode="concat", return_transpose=True)


def train(target, table, optimizer, ids):
    """One step with a gradient of ones. Returns the rows before it."""
    out, t = look_up(target, table, ids)
    optimizer.step(target.put(np.ones(out.shape), "float32"), t)
    return target.get(out)


def initial_rows(table, ids):
    rows = np.empty((len(ids), table.width), numpy_type(table.dtype))
    for row, own in zip(rows, ids, strict=True):
        table.init.fill(row[None], seed=table.seed, name=table.name or "", first_row=int(own))
    return rows.astype(np.float64)


def contents(table):
    """All that a checkpoint would hold."""
    return {name: host(array).tolist() for name, array in table._state().items()}
