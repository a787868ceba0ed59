"""What a dynamic table refuses, and that it is unchanged afterwards."""

import numpy as np
import pytest
from support.ops.checks import assert_matches, reported
from support.tables.dynamic import contents, ids_of, look_up, new_table, train

import cuembed


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"width": 0}, ValueError, "width is 0"),
        ({"width": 2.0}, TypeError, "width has type float"),
        ({"dtype": "int32"}, TypeError, "dtype is int32"),
        ({"device": "tpu"}, ValueError, "device is 'tpu'"),
        ({"init": 0.1}, TypeError, "init has type float"),
        ({"init": cuembed.init.Constant(1e6), "dtype": "float16"}, ValueError, "too large"),
        ({"seed": 2**64}, ValueError, "seed"),
        ({"name": 3}, TypeError, "name has type int"),
        ({"admit_after": 0}, ValueError, "admit_after is 0"),
        ({"admit_after": 256}, ValueError, "admit_after is 256, expected 1 to 255"),
        ({"admit_after": 2, "admission_counters": 0}, ValueError, "admission_counters is 0"),
        ({"max_rows": 0}, ValueError, "max_rows is 0"),
        ({"max_rows": 2**31}, ValueError, "max_rows"),
        ({"evict": "fifo"}, ValueError, "evict is 'fifo'"),
        ({"width": 2**30, "max_rows": 2**30}, MemoryError, "not enough memory"),
    ],
)
def test_bad_settings_are_named(options, error, message):
    with pytest.raises(error, match=message):
        cuembed.DynamicTable(**{"width": 4, **options})


def test_calls_that_need_row_numbers_say_so(backend):
    table = new_table(backend)
    out, t = look_up(backend, table, [5])
    alone = cuembed.TableSet([table], mode="concat")
    of_set = alone.forward([[5]], return_transpose=True)[1]
    for call in (
        lambda: cuembed.backward(out, t),
        lambda: cuembed.backward(out, t, compressed=True),
        lambda: alone.backward(out, of_set),
        lambda: cuembed.transpose([5], num_rows=table, mode="concat"),
        lambda: cuembed.optim.SGD(table, 1).apply(out),
        lambda: cuembed.gemv(table, out[0]),
        lambda: cuembed.gemv(cuembed.quantize(table, "int8"), out[0]),
        t.to_coo,
    ):
        with pytest.raises((TypeError, ValueError), match="number"):
            call()
    with pytest.raises(ValueError, match="listed twice"):
        cuembed.TableSet([table, table], mode="sum")


def test_a_transpose_serves_only_its_own_table(backend):
    table, other = new_table(backend), new_table(backend)
    plain = backend.put(np.ones((table.capacity, 4)), "float32")
    for looked_up, updated in (table, other), (table, plain), (plain, table):
        out, t = look_up(backend, looked_up, [5])
        with pytest.raises(ValueError, match="another table"):
            cuembed.optim.SGD(updated, 1).step(out, t)
    out, t = cuembed.TableSet([table], mode="sum").forward([[5]], return_transpose=True)
    with pytest.raises(ValueError, match="other shapes or features"):
        cuembed.optim.SGD(cuembed.TableSet([other], mode="sum"), 1).step(out, t)


def test_the_rows_of_an_unknown_id_are_a_key_error(backend):
    table = new_table(backend)
    look_up(backend, table, [5])
    with reported(KeyError, "id -7 at position 1 has no row"):
        table.rows([5, -7])


@pytest.mark.parametrize("loss", ["remove", "evict", "load"])
def test_an_update_of_a_row_that_is_gone_changes_nothing(backend, loss):
    table, beside = new_table(backend, max_rows=3), backend.put(np.ones((2, 4)), "float32")
    both = cuembed.TableSet([beside, table], mode="sum")
    optimizer = cuembed.optim.Adam(both, 1)
    out, t = both.forward([[[0, 1]], [[5, 6]]], return_transpose=True)
    if loss == "remove":
        table.remove([6])
    elif loss == "load":
        table._load(table._state())
    else:
        table.unpin()
    # Id 6 may even be back, but it has started afresh.
    look_up(backend, table, [7, 8] if loss == "evict" else [6])
    rows = backend.get(table.rows(table.ids()))
    for _ in range(2):
        with reported(ValueError, "row of table 1 that has since been evicted, removed or loaded"):
            optimizer.step(out, t)
    assert_matches(backend.get(table.rows(table.ids())), rows)
    assert (backend.get(beside) == 1).all()
    assert int(optimizer.state_dict()["step"]) == 0


def test_a_refused_update_neither_counts_nor_pins_its_other_rows(backend):
    table = new_table(backend, max_rows=3, evict="lfu")
    optimizer = cuembed.optim.SGD(table, 1)
    out, t = look_up(backend, table, [5, 6])
    train(backend, table, optimizer, [7])
    table.remove([6])
    before = contents(table)
    with reported(ValueError, "has since been evicted, removed or loaded"):
        optimizer.step(out, t)
    assert contents(table) == before


def test_an_update_outlives_the_loss_of_other_rows(backend):
    table = new_table(backend, init=cuembed.init.Constant(0))
    optimizer = cuembed.optim.SGD(table, 1)
    train(backend, table, optimizer, [1, 2])
    out, t = look_up(backend, table, [2, 3])
    table.remove([1])
    look_up(backend, table, [4])
    optimizer.step(out * 0 + 1, t)
    assert_matches(backend.get(table.rows([2, 3, 4]))[:, 0], [-2, -1, 0])


def test_an_assign_that_does_not_fit_changes_nothing(backend):
    table, rows = new_table(backend, max_rows=3), backend.put(np.arange(12.0).reshape(3, 4))
    table.assign([1, 2], rows[1:])
    look_up(backend, table, [3])
    before = contents(table)
    with reported(ValueError, "do not fit in max_rows, which is 3"):
        table.assign([1, 8, 9], rows)
    assert contents(table) == before
    with pytest.raises(ValueError, match=r"rows has shape \(3, 4\), expected \(1, 4\)"):
        table.assign([1], rows)
    with pytest.raises(ValueError, match="max_rows is 3"):
        table.reserve(4)
    table.assign([1, 8], rows[:2])
    assert ids_of(table) == [1, 3, 8]


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("ids", [4, 4], "holds 4 more than once"),
        ("ids", [0.5, 1.5], "has type float64"),
        ("rows", np.ones((2, 5), np.float32), r"expected float32 of shape \(2, 4\)"),
        ("row_numbers", [0, 0], "do not name each row once"),
        ("row_numbers", [0, -1], "do not name each row once"),
        ("free_rows", [7], "do not name each row once"),
        ("usage", [0, 0], "'usage' is damaged"),
        ("counters", [-1] * 11, "'counters' is damaged"),
        ("admission", np.zeros(5, np.int32), "admission_counters=5"),
        ("weights", [1], "no array 'weights'"),
    ],
)
def test_damaged_contents_are_not_loaded(name, values, message):
    table = cuembed.DynamicTable(4, max_rows=8, admit_after=2, admission_counters=16)
    table.assign([1, 2], np.ones((2, 4)))
    before = contents(table)
    with pytest.raises(ValueError, match=message):
        table._load({**table._state(), name: np.asarray(values)})
    assert contents(table) == before
