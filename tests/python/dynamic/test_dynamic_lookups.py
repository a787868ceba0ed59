"""A dynamic table looks up and trains as a plain table of its rows does."""

import numpy as np
import pytest
from support.ops.batches import make_batch, seeded, skewed_rows
from support.ops.checks import assert_matches, reported
from support.tables.dynamic import (
    EXTREMES,
    contents,
    host,
    ids_of,
    initial_rows,
    look_up,
    new_table,
    put_ids,
    train,
)

import cuembed

RULES = ["SGD", "Adagrad", "RowwiseAdagrad", "Adam", "RowwiseAdam", "Ftrl"]
HARD_IDS = {
    "extremes": np.array(EXTREMES),
    "consecutive": np.arange(-40_000, 40_000),
    "multiples of 2^32": np.arange(-40_000, 40_000) << 32,
    "one id a million times": np.full(1_000_000, -1),
    "repeats in every order": seeded(1).integers(-3000, 3000, 100_000) * 2**51,
}


def raw(numbers):
    return (np.asarray(numbers).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)).view(np.int64)


def twin_of(target, rows, **options):
    """A dynamic table with row r under the id `raw(r)`."""
    table = new_table(target, rows.shape[1], dtype=rows.dtype, **options)
    table.assign(target.put(raw(np.arange(len(rows)))), rows)
    return table


@pytest.mark.parametrize("name", HARD_IDS)
def test_each_distinct_id_gets_its_own_row_in_the_order_of_arrival(backend, name):
    ids, table = HARD_IDS[name], new_table(backend, seed=-5, name="items")
    out = backend.get(look_up(backend, table, ids)[0])
    distinct, first, where = np.unique(ids, return_index=True, return_inverse=True)
    assert ids_of(table) == distinct.tolist()
    assert host(table._listing()[1]).tolist() == np.argsort(np.argsort(first)).tolist()
    assert_matches(out[first[:50]], initial_rows(table, distinct[:50]))
    assert_matches(out, backend.get(table.rows(backend.put(distinct)))[where])


def test_an_id_is_the_same_in_every_integer_type(mutable):
    table = new_table(mutable)
    expected = mutable.get(look_up(mutable, table, [-1, 5, -(2**63)])[0])
    unsigned = mutable.put(np.array([2**64 - 1, 0, 5, 0, 2**63], np.uint64))
    assert_matches(mutable.get(table.rows(unsigned[::2])), expected)
    assert_matches(mutable.get(table.rows(unsigned[:1])), expected[:1])
    assert_matches(mutable.get(table.rows(mutable.put([-1, 5], "int32"))), expected[:2])
    assert_matches(host(table.rows([2**64 - 1, 5, -(2**63)])), expected)
    padded = cuembed.forward(table, unsigned[:1], mode="concat", padding_idx=2**64 - 1)
    assert not mutable.get(padded).any()
    assert len(table) == 3


def test_results_come_in_the_framework_of_the_ids(framework, x64):
    table, ids = new_table(framework), framework.put([[3, -4]], "int32")
    out, t = cuembed.forward(table, ids, mode="sum", return_transpose=True)
    cuembed.optim.SGD(table, 1).step(out, t)
    small = cuembed.quantize(table, "int8")
    for own in (table, small):
        assert framework.owns(cuembed.forward(own, ids, mode="sum"))
        assert framework.owns(cuembed.TableSet([own], mode="sum").forward(ids))
        assert sorted(framework.get(cuembed.top_k(own, out[0], 2)[1])) == [-4, 3]
    assert_matches(framework.get(table.rows(ids)).sum(1), -framework.get(out), 1e-7)


def test_only_a_training_lookup_changes_the_table(backend):
    table = new_table(backend, admit_after=2, max_rows=10, admission_counters=64)
    table.assign([7, 8], [[1, 2, 3, 4], [3, 4, 5, 6]])
    before = contents(table)
    ids = put_ids(backend, [[7, 9, 8], [9, 10, 11]])
    out = cuembed.forward(table, ids, mode="mean")
    assert_matches(backend.get(out), [[2, 3, 4, 5], [0, 0, 0, 0]])
    assert_matches(
        backend.get(cuembed.weights_grad(out, table, ids, mode="sum")), [[40, 0, 68], [0, 0, 0]]
    )
    cuembed.forward(table._frozen(), ids, mode="sum", return_transpose=True)
    assert contents(table) == before


@pytest.mark.parametrize(
    "variant", ["fixed-sum", "csr-mean-weighted", "coo-max", "coo-sum-weighted", "fixed-concat"]
)
@pytest.mark.parametrize(
    ("rule", "dtype", "width"),
    list(zip(RULES, ["float32", "float16", "bfloat16"] * 2, [8, 3, 200, 50, 16, 1], strict=True)),
)
def test_it_trains_to_the_bits_of_a_plain_table(backend, variant, rule, dtype, width):
    rng = seeded(variant, rule)
    plain = backend.put(rng.normal(size=(300, width)), dtype)
    dynamic = twin_of(backend, plain)
    optimizers = [getattr(cuembed.optim, rule)(table, 0.1) for table in (plain, dynamic)]
    for _ in range(3):
        batch = make_batch(rng, variant, np.full(60, 10), skewed_rows(rng, 300, 600))
        bags, results = batch.on(backend), []
        for table, optimizer in zip((plain, dynamic), optimizers, strict=True):
            out, t = cuembed.forward(table, **bags, return_transpose=True)
            results.append([out])
            if "weighted" in variant:
                results[-1].append(cuembed.weights_grad(out, table, **bags))
            optimizer.step(out, t)
            bags = {**bags, "indices": backend.put(raw(batch.indices))}
        for own, expected in zip(*results, strict=True):
            assert_matches(backend.get(own), backend.get(expected))
    assert_matches(backend.get(dynamic.rows(backend.put(raw(np.arange(300))))), backend.get(plain))
    order = np.argsort(raw(np.arange(300)))
    expected = optimizers[0].state_dict()
    assert optimizers[1].state_dict().keys() == expected.keys()
    for key, state in optimizers[1].state_dict().items():
        assert_matches(
            host(state), host(expected[key])[order] if state.ndim else host(expected[key])
        )


@pytest.mark.parametrize("layout", ["offsets", "bag_ids"])
@pytest.mark.parametrize("batch", [7, 30_000])
def test_a_set_mixes_dynamic_plain_and_cached_tables(backend, layout, batch):
    rng, device = seeded(layout, batch), "cuda" if backend.on_gpu else "cpu"
    rows = [rng.normal(size=(50, width)).astype(np.float32) for width in (4, 6, 8, 2)]
    options = {"mode": ["sum", "mean", "sum", "sum", "mean"], "features": [2, 0, 1, 3, 2]}
    plain = cuembed.TableSet(
        list(map(backend.put, rows)), padding_idx=[None, 1, 3, None], **options
    )
    tables = [
        twin_of(backend, backend.put(rows[0])),
        backend.put(rows[1]),
        twin_of(backend, backend.put(rows[2])),
        cuembed.CachedTable(rows[3].copy(), 32, device),
    ]
    mixed = cuembed.TableSet(tables, padding_idx=[None, 1, int(raw([3])[0]), None], **options)
    optimizers = [cuembed.optim.Adagrad(own, 0.1) for own in (plain, mixed)]
    for _ in range(2):
        bag_ids = np.repeat(np.arange(5 * batch), rng.integers(4, size=5 * batch))
        cuts = {"offsets": backend.put(np.searchsorted(bag_ids, np.arange(5 * batch + 1)))}
        if layout == "bag_ids":
            rng.shuffle(bag_ids)
            cuts = {"bag_ids": backend.put(bag_ids), "batch_size": batch}
        numbers = rng.integers(50, size=len(bag_ids))
        ids = np.where(np.isin(bag_ids // batch, [0, 1, 4]), raw(numbers), numbers)
        outs = []
        for own, optimizer, given in zip((plain, mixed), optimizers, (numbers, ids), strict=True):
            out, t = own.forward(backend.put(given), **cuts, return_transpose=True)
            optimizer.step(out, t)
            optimizer.step(out, own.transpose(backend.put(given), **cuts))
            outs.append(backend.get(out))
        assert_matches(*outs)
    assert len(tables[0]) == len(tables[2]) == 50


def test_a_set_names_its_tables_and_each_takes_the_ids_of_its_own_features(backend):
    tables = {
        "users": new_table(backend),
        "items": new_table(backend),
        "kept": new_table(backend, name="own"),
    }
    features = ["items", "users", "items", "kept"]
    both = cuembed.TableSet(tables, mode="concat", features=features, padding_idx={"users": 9})
    ids, offsets = put_ids(backend, [99, 5, 6, 9, 5, 7, 6, 5, 99]), backend.put([1, 3, 5, 7, 8])
    out = backend.get(both.forward(ids, offsets, partial=True, return_transpose=True)[0])
    assert [table.name for table in tables.values()] == ["users", "items", "own"]
    assert list(map(ids_of, tables.values())) == [[5], [5, 6, 7], [5]]
    assert_matches(out[[1, 2, 5, 6]], initial_rows(tables["items"], [5, 6, 7, 6]))
    assert_matches(out[[4]], initial_rows(tables["users"], [5]))
    assert not out[[0, 3, 8]].any()
    assert len({tuple(row) for row in out[[1, 4, 7]]}) == 3


@pytest.mark.parametrize(
    "cuts", [{"offsets": [0, 3, 2, 4, 4]}, {"offsets": [0, 1, 2, 3, 9]}, {"bag_ids": [0, 1, 7, 2]}]
)
@pytest.mark.parametrize("is_set", [False, True])
def test_a_batch_with_bad_offsets_admits_and_counts_nothing(backend, cuts, is_set):
    table = new_table(backend, max_rows=2)
    table.assign([1, 2], [[1] * 4] * 2)
    before = contents(table)
    given = {name: backend.put(values) for name, values in cuts.items()}
    ids = put_ids(backend, [1, 5, 6, 7])
    with reported(ValueError, "offset|bag id"):
        if is_set:
            own = cuembed.TableSet([table], mode="sum", features=[0, 0])
            before = contents(table)
            own.forward(ids, **given, batch_size=2, return_transpose=True)
        else:
            cuembed.forward(table, ids, **given, batch_size=4, mode="sum", return_transpose=True)
    assert contents(table) == before


def test_a_bad_index_of_a_plain_table_admits_nothing_beside_it(backend):
    table = new_table(backend)
    both = cuembed.TableSet([table, backend.put(np.ones((3, 4)), "float32")], mode="sum")
    with reported(IndexError, "index 3 at position 1, of feature 1"):
        both.forward(put_ids(backend, [[[8]], [[3]]]), return_transpose=True)
    assert len(table) == 0


def test_an_empty_batch_is_a_step_like_any_other(backend):
    table = new_table(backend)
    assert train(backend, table, cuembed.optim.Adam(table, 0.1), []).shape == (0, 4)
    table.assign([], [])
    table.remove([])
    assert (len(table), ids_of(table), bool(table)) == (0, [], True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_quantized_table_keeps_the_raw_ids(backend, dtype):
    table = new_table(backend, 16, dtype=dtype)
    rows = look_up(backend, table, EXTREMES)[0]
    table.remove([1])
    small, expected = (
        cuembed.quantize(table, "int8"),
        backend.get(cuembed.quantize(rows, "int8").dequantize()),
    )
    expected[EXTREMES.index(1)] = 0
    assert host(small.ids).tolist() == ids_of(table)
    ids = put_ids(backend, EXTREMES)
    rebuilt = cuembed.QuantizedTable(small.data, "int8", ids=host(small.ids))
    assert_matches(host(cuembed.forward(rebuilt, ids, mode="concat")), expected)
    both = cuembed.TableSet([table, small], mode="concat")
    out = both.forward(put_ids(backend, [0, *EXTREMES]), backend.put([0, 1, 1 + len(EXTREMES)]))
    assert_matches(backend.get(out)[1:], expected)
    table.assign([2**40], backend.nans((1, 16)))
    with pytest.raises(ValueError, match=f"the row of id {2**40} of the table holds NaN"):
        cuembed.quantize(table, "int8")
    assert cuembed.quantize(new_table(backend), "int4").shape == (0, 4)
