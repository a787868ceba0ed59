"""top_k on tables whose rows have raw ids."""

import numpy as np
import pytest
from support.ops.batches import seeded
from support.ops.checks import assert_matches
from support.ops.ranking import all_scores, assert_same_results, bags_of, best_rows

import cuembed


def new_table(target, width, **options):
    return cuembed.DynamicTable(width, device="cuda" if target.on_gpu else "cpu", **options)


def churned_table(target, rng):
    """Its rows lie in no order, with free ones between. Returns it, its ids and their rows."""
    ids = np.concatenate([rng.integers(-(2**63), 2**63, 30_000), [-1, -2, 2**63 - 1, -(2**63)]])
    # Each row's extremes are 0 and 15, so int4 holds it exactly.
    rows = np.hstack([rng.integers(0, 3, (len(ids), 6)), np.tile([0, 15], (len(ids), 1))])
    table = new_table(target, 8)
    table.assign(target.put(ids), target.put(rows, "float32"))
    table.remove(target.put(ids[:20_000:3]))
    left = np.setdiff1d(np.arange(len(ids)), np.arange(0, 20_000, 3))
    order = left[np.argsort(ids[left])]
    return table, ids[order], rows[order]


@pytest.mark.parametrize("format", [None, "int4"])
def test_ties_and_filters_follow_the_ids(backend, format):
    rng = seeded(format)
    table, ids, rows = churned_table(backend, rng)
    table = cuembed.quantize(table, format) if format else table
    queries = rng.integers(-2, 3, (9, 8))
    scores, allow = all_scores(rows, queries), rng.random(len(ids)) < 0.8
    seen = best_rows(scores, 6)[1]
    indices, offsets = bags_of([[*ids[own], 12345] for own in seen])
    filters = {"allow": backend.put(allow), "exclude": (backend.put(indices), backend.put(offsets))}
    results = cuembed.top_k(
        table, backend.put(queries, "float32"), 20, **filters, return_count=True
    )
    best, positions, counts = best_rows(scores, 20, allow, bags_of(seen))
    assert_same_results(backend, results[::2], (best, counts))
    assert np.array_equal(backend.get(results[1]), ids[positions])


def test_the_count_tells_an_id_of_minus_one_from_the_filler(backend):
    table, query = new_table(backend, 1), backend.put([1], "float32")
    search = {"k": 3, "exclude": ([2**64 - 5, 7], [0, 2]), "return_count": True}
    assert_same_results(
        backend, cuembed.top_k(table, query, **search), ([-np.inf] * 3, [-1] * 3, 0)
    )
    table.assign(backend.put([-5, -1, 9]), backend.put([[3], [1], [2]], "float32"))
    assert_same_results(
        backend, cuembed.top_k(table, query, **search), ([2, 1, -np.inf], [9, -1, -1], 2)
    )


def test_it_sees_what_training_has_admitted_and_evicted(backend):
    table = new_table(backend, 1, init=cuembed.init.Constant(0), max_rows=2)
    optimizer, query = cuembed.optim.SGD(table, 1.0), backend.put([1], "float32")
    for step, (new, expected) in enumerate([(50, [50, -1]), (40, [40, 50]), (60, [60, 40])]):
        _, t = cuembed.forward(table, backend.put([[new]]), mode="sum", return_transpose=True)
        optimizer.step(backend.put([[-1 - step]], "float32"), t)
        assert_matches(backend.get(cuembed.top_k(table, query, 2)[1]), expected)


def test_allow_has_one_bool_for_each_id(backend):
    table = new_table(backend, 1)
    table.assign(backend.put([8, 3]), backend.put([[2], [1]], "float32"))
    query = backend.put([1], "float32")
    assert_matches(backend.get(cuembed.top_k(table, query, 1, allow=[True, False])[1]), [3])
    with pytest.raises(ValueError, match=r"allow has shape \(3,\), expected \(2,\)"):
        cuembed.top_k(table, query, 1, allow=[True] * 3)


def test_a_graph_captures_only_a_table_whose_ids_cannot_change(torch_gpu):
    table, query = new_table(torch_gpu, 2), torch_gpu.put([1, 0], "float32")
    table.assign(torch_gpu.put([8, 3]), torch_gpu.put([[2, 0], [1, 0]], "float32"))
    frozen, stream = cuembed.quantize(table, "int8"), torch_gpu.new_stream()

    def search():
        with pytest.raises((RuntimeError, ValueError), match="top_k"):
            cuembed.top_k(table, query, 2)
        return cuembed.top_k(frozen, query, 2)[1]

    found, replay = torch_gpu.capture(stream, search)
    replay()
    cuembed.synchronize(stream)
    assert_matches(torch_gpu.get(found), [8, 3])
