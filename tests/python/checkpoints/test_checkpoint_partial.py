"""Warm starts: `load` and `load_state_dict` with `partial=True`."""

import numpy as np
import pytest
from support.ops.batches import seeded

import cuembed
from cuembed import LoadReport, optim

OLD = {"user": (6, 4), "item": (5, 3), "gone": (2, 2)}
NEW = {"fresh": (3, 2), "item": (9, 3), "user": (6, 4)}


def start(target, shapes, rule=optim.RowwiseAdam, seed=0, steps=0):
    named = {n: target.put(seeded(n, seed).normal(size=s), "float32") for n, s in shapes.items()}
    tables = cuembed.TableSet(named, mode="sum")
    optimizer = rule(tables, 0.1, seed=seed)
    for _ in range(steps):
        optimizer.apply({name: table * table + 1 for name, table in named.items()})
    return tables, optimizer


def values(target, tables, optimizer):
    return {key: target.get(own) for key, own in (tables.tables | optimizer.state_dict()).items()}


def expected_after(old, new):
    """`new`, with each array that `old` has too at its top."""
    expected = {key: array.copy() for key, array in new.items()}
    for key in old.keys() & new.keys():
        expected[key][tuple(map(slice, old[key].shape))] = old[key]
    return expected


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("rule", [optim.SGD, optim.RowwiseAdam, optim.Ftrl])
def test_rows_and_their_state_go_to_the_top(mutable, path, rule):
    old, new = start(mutable, OLD, rule, seed=7, steps=3), start(mutable, NEW, rule, steps=1)
    expected = expected_after(values(mutable, *old), values(mutable, *new))
    cuembed.save(path, *old)
    report = cuembed.load(path, *new, partial=True)
    assert report == LoadReport({"item": 5, "user": 6}, ["fresh"], [], ["gone"])
    np.testing.assert_equal(values(mutable, *new), expected)


def test_a_resized_table_keeps_its_state_without_a_file(mutable):
    old, new = start(mutable, OLD, seed=7, steps=3), start(mutable, NEW, steps=1)
    before = values(mutable, *new)
    new[1].load_state_dict(old[1].state_dict(), partial=True)
    expected = expected_after(values(mutable, *old), before) | {name: before[name] for name in NEW}
    np.testing.assert_equal(values(mutable, *new), expected)
    for other, message in [
        (start(mutable, {"item": (4, 3)}), r"shape \(5, 3\), expected float32 of shape \(4, 3\)"),
        (start(mutable, NEW, optim.Adagrad), "a different optimizer's"),
    ]:
        with pytest.raises(ValueError, match=message):
            other[1].load_state_dict(old[1].state_dict(), partial=True)


def test_state_that_the_file_lacks_is_left_and_reported(backend, path):
    (old, _), new = start(backend, OLD), start(backend, NEW, seed=1, steps=1)
    before = values(backend, *new)
    cuembed.save(path, old)
    assert cuembed.load(path, *new, partial=True).without_state == ["item", "user"]
    rows = {name: backend.get(table) for name, table in old.tables.items()}
    np.testing.assert_equal(values(backend, *new), expected_after(rows, before))
    cuembed.save(path, old, optim.RowwiseAdam(old.tables["user"], 1))
    assert cuembed.load(path, *new, partial=True).without_state == ["item"]


def test_a_file_with_none_of_the_tables_changes_nothing(backend, path):
    cuembed.save(path, *start(backend, OLD, seed=4, steps=2))
    new = start(backend, {"other": (2, 2)})
    before = values(backend, *new)
    assert cuembed.load(path, *new, partial=True) == LoadReport({}, ["other"], [], list(OLD))
    np.testing.assert_equal(values(backend, *new), before)


@pytest.mark.parametrize(
    ("shape", "rule", "partial", "message"),
    [
        ((4, 3), optim.RowwiseAdam, True, r"'item' is float32 of shape \(5, 3\) .* \(4, 3\)$"),
        ((9, 4), optim.RowwiseAdam, True, r"of shape \(9, 4\)$"),
        ((9, 3), optim.Adagrad, True, "different optimizer"),
        ((9, 3), optim.SGD, True, "different optimizer"),
        ((9, 3), optim.RowwiseAdam, False, "partial=True loads the stored rows"),
    ],
)
def test_any_other_change_is_refused_whole(backend, path, shape, rule, partial, message):
    cuembed.save(path, *start(backend, OLD, seed=4, steps=2))
    new = start(backend, {"user": (6, 4), "item": shape}, rule)
    before = values(backend, *new)
    with pytest.raises(ValueError, match=message):
        cuembed.load(path, *new, partial=partial)
    np.testing.assert_equal(values(backend, *new), before)


def test_a_longer_cached_table_keeps_its_other_rows_changes(path):
    cuembed.save(path, np.full((2, 4), 9, np.float32))
    cached = cuembed.CachedTable(np.zeros((64, 4), np.float32), 32, "cpu")
    out, t = cuembed.forward(cached, [1, 3], mode="concat", return_transpose=True)
    optim.SGD(cached, 1.0).step(out + 1, t)
    cuembed.load(path, cached, partial=True)
    assert cuembed.forward(cached, [1, 2, 3], mode="concat")[:, 0].tolist() == [9, 0, -1]
