"""top_k against a plain sort. Whole numbers make sums exact and ties common."""

import numpy as np
import pytest
from support.ops.batches import seeded
from support.ops.checks import assert_matches, dirty_memory, reported
from support.ops.layouts import put_with_gaps
from support.ops.ranking import (
    all_scores,
    assert_close_results,
    assert_same_results,
    bags_of,
    best_rows,
)
from support.targets import FLOATS, type_name

import cuembed

FORMATS = ["int8", "int4", "fp8_e4m3", "fp8_e5m2"]


def whole(*shape):
    return seeded(shape).integers(-7, 8, shape).astype(float)


def check(target, table, queries, k, dtype="float32", *, allow=None, exclude=None, place=None):
    place = place or target.put
    ours = place(table, dtype)
    with dirty_memory(ours):
        results = cuembed.top_k(
            ours,
            place(queries, dtype),
            k,
            allow=None if allow is None else target.put(allow),
            exclude=exclude and tuple(target.put(part, "int32") for part in exclude),
            return_count=True,
        )
    assert_same_results(target, results, best_rows(all_scores(table, queries), k, allow, exclude))


def test_a_known_answer_in_each_framework(framework):
    table = framework.put([[1, 0], [3, 0], [0, 1], [3, 9], [2, 0]], "float16")
    scores, rows = cuembed.top_k(table, framework.put([1, 0], "float16"), 3)
    assert type_name(scores) == "float32"
    assert_same_results(framework, (scores, rows), ([3, 3, 2], [1, 3, 4]))
    filters = {"allow": [True, False, True, True, False], "exclude": ([3], [0, 1])}
    results = cuembed.top_k(table, [1, 0], 3, **filters, return_count=True)
    assert_same_results(framework, results, ([1, 0, -np.inf], [0, 2, -1], 2))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("width", "batch"), [(1, 3), (7, 1), (32, 17), (50, 70), (136, 130), (1030, 5)]
)
def test_any_shape_and_layout(backend, dtype, width, batch):
    table, queries = whole(30 + 400_000 // (width + 20) // (batch + 2), width), whole(batch, width)
    check(backend, table, queries, 10, dtype)
    check(backend, table, queries, 3, dtype, place=lambda *given: put_with_gaps(backend, *given)[0])


@pytest.mark.parametrize("k", [0, 1, 129, 1000, 4096, 4097, 30_001])
def test_any_k(backend, k):
    check(backend, whole(30_000, 8), whole(2, 8), k, "float16")


def test_no_rows_and_no_queries(backend):
    check(backend, whole(0, 8), whole(2, 8), 3)
    check(backend, whole(5, 8), whole(0, 8), 3)


def test_rows_that_run_backwards_or_are_one_row():
    table, queries = whole(300, 8).astype(np.float32), whole(6, 8)
    for view in (table[::-2], np.broadcast_to(table[0], table.shape)):
        assert_matches(
            cuembed.top_k(view, queries, 5)[1], best_rows(all_scores(view, queries), 5)[1]
        )


def hostile_column(kind, rows):
    at = np.arange(rows)
    columns = {
        "rising": at * 250 // rows,
        "falling": -(at * 250 // rows),
        "equal": np.ones(rows),
        "zeros of both signs": np.where(at % 3 == 0, 0.0, -0.0),
        "infinite": np.array([np.inf, 1, -np.inf, np.nan, 2])[at**2 // 7 % 5],
        "nearly all NaN": np.where(at % 9000 == 8999, -np.inf, np.nan),
    }
    return columns[kind]


@pytest.mark.parametrize(
    "kind", ["rising", "falling", "equal", "zeros of both signs", "infinite", "nearly all NaN"]
)
@pytest.mark.parametrize(("dtype", "batch"), [("float32", 1), ("float16", 3), ("bfloat16", 20)])
def test_hostile_scores(backend, kind, dtype, batch):
    rows = 150_000 // (batch + 1) ** 0.5
    table = np.zeros((int(rows), 4))
    table[:, 0] = hostile_column(kind, len(table))
    queries = np.resize([[1, 0, 0, 0], [-2, 1, 0, 0], [0, 1, 1, 0], [np.inf, 0, 0, 0]], (batch, 4))
    check(backend, table, queries, 50, dtype)


def test_a_filtered_row_never_takes_the_place_of_a_nan(backend):
    table = np.full((100_000, 4), np.nan)
    allow = np.arange(len(table)) % 9973 == 9000
    check(backend, table, whole(2, 4), 12, "float16", allow=allow, exclude=bags_of([[9000], []]))


@pytest.mark.parametrize(
    ("dtype", "batch"), [("float32", 1), ("float32", 9), ("float32", 30), ("float16", 70)]
)
def test_allow_and_exclude(backend, dtype, batch):
    table, queries = whole(200_000 // (batch + 1), 8), whole(batch, 8)
    allow = seeded(batch).random(len(table)) < 0.7
    best = best_rows(all_scores(table, queries), 30)[1]
    bags = [np.tile(rows[::-2], 2) if query % 4 < 3 else [] for query, rows in enumerate(best)]
    check(backend, table, queries, 20, dtype, allow=allow)
    check(backend, table, queries, 20, dtype, allow=allow, exclude=bags_of(bags))


def test_everything_filtered_out(backend):
    table, queries, everything = whole(20_000, 4), whole(3, 4), np.arange(20_000)
    check(backend, table, queries, 5, allow=everything < 0)
    check(backend, table, queries, 5, exclude=bags_of([everything, everything[2:], []]))


def test_allow_may_be_a_strided_view(mutable):
    allow = mutable.put([[False, True], [True, True], [False, False]])[:, 0]
    rows = cuembed.top_k(mutable.put([[1], [2], [3]], "float32"), [1], 2, allow=allow)[1]
    assert_matches(mutable.get(rows), [1, -1])


@pytest.mark.parametrize("metric", ["dot", "cosine"])
@pytest.mark.parametrize("batch", [1, 7, 40])
@pytest.mark.parametrize("kind", [*FLOATS, *FORMATS, "float16 table"])
def test_scores_have_the_accuracy_of_float32(backend, kind, batch, metric):
    rng, width = seeded(kind, batch), 51 if batch == 7 else 72
    dtype = kind if kind in FLOATS else "float32"
    table = backend.put(rng.normal(size=(600, width)), "float16" if "table" in kind else dtype)
    queries = backend.put(rng.normal(size=(batch, width)), dtype)
    numbers = backend.get(table)
    if kind in FORMATS:
        table = cuembed.quantize(table, kind)
        numbers = backend.get(table.dequantize())
    scores = all_scores(numbers, backend.get(queries), metric)
    results = cuembed.top_k(table, queries, 8, metric=metric)
    # Rounding a factor to 16 bits, or to TF32, would give a hundred times this.
    assert_close_results(
        backend, results, scores, 2.0**-20 * (width**0.5 * 4 if metric == "dot" else 1)
    )


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_zero_vector_has_a_cosine_of_zero(backend, dtype):
    table = backend.put([[-4, 0], [0, 0], [np.nan, 1], [0.25, 0], [0, 2], [8, 0]], dtype)
    results = cuembed.top_k(table, backend.put([[2, 0], [0, 0]], dtype), 6, metric="cosine")
    scores = [[1, 1, 0, 0, -1, np.nan], [0] * 6]
    assert_same_results(backend, results, (scores, [[3, 5, 1, 4, 0, 2], range(6)]))


@pytest.mark.parametrize("metric", ["dot", "cosine"])
@pytest.mark.parametrize("kind", ["float32", "float16", "int8"])
def test_equal_rows_tie_and_a_smaller_k_is_a_prefix(backend, kind, metric):
    """A GPU scores the best groups twice for a small k, and must get the same bits."""
    dtype = "float32" if kind == "int8" else kind
    table = backend.put(np.tile(seeded(1).normal(size=(15_001, 16)), (3, 1)), dtype)
    table = cuembed.quantize(table, kind) if kind == "int8" else table
    queries = backend.put(seeded(2).normal(size=(6, 16)), dtype)
    scores, rows = map(backend.get, cuembed.top_k(table, queries, 4200, metric=metric))
    assert_matches(rows[:, 1:9:3], rows[:, 0:9:3] + 15_001)
    assert_same_results(
        backend, cuembed.top_k(table, queries, 7, metric=metric), (scores[:, :7], rows[:, :7])
    )


@pytest.mark.parametrize("batch", [2, 300])
def test_the_thread_count_changes_no_bit(set_threads, batch):
    table = seeded(1).normal(size=(600_000 // (batch + 10), 12)).astype(np.float32)
    queries = seeded(2).normal(size=(batch, 12))
    results = []
    for threads in (1, 3, 8):
        set_threads(threads)
        results.append(np.stack(cuembed.top_k(table, queries, 40, metric="cosine")))
    assert all(np.array_equal(results[0], other) for other in results[1:])


@pytest.mark.parametrize(
    ("change", "error", "match"),
    [
        ({"k": -1}, ValueError, "top_k: k is -1"),
        ({"k": 2.0}, TypeError, "k has type float"),
        ({"k": None}, TypeError, "k has type NoneType"),
        ({"k": 2**62}, ValueError, "do not fit in memory"),
        ({"queries": [1.0, 2.0, 3.0]}, ValueError, r"queries has shape \(3,\), expected \(2,\) or"),
        ({"queries": [[[1.0, 2.0]]]}, ValueError, "queries has shape"),
        ({"metric": "l2"}, ValueError, "metric is 'l2'"),
        ({"allow": [True] * 5}, ValueError, r"allow has shape \(5,\), expected \(4,\)"),
        ({"allow": [1, 0, 1, 1]}, TypeError, "allow has type int64, expected an array of bools"),
        ({"allow": "all"}, TypeError, "allow has type str"),
        ({"exclude": [[0], [0, 1]]}, TypeError, "expected a tuple"),
        ({"exclude": ([0], [0])}, ValueError, r"offsets has shape \(1,\), expected \(2,\)"),
        ({"exclude": ([0.5], [0, 1])}, TypeError, "expected integers"),
        ({"exclude": ([0, 4], [0, 2])}, IndexError, "top_k: index 4 at position 1 is out of range"),
        ({"exclude": ([-1], [0, 1]), "k": 0}, IndexError, "index -1 at position 0"),
        ({"exclude": ([0, 1], [0, 1])}, ValueError, "offset 1 at position 1 is the last"),
    ],
)
def test_bad_arguments(backend, change, error, match):
    arguments = {"table": backend.put(whole(4, 2), "float32"), "queries": [1.0, 2.0], "k": 2}
    with reported(error, match):
        cuembed.top_k(**arguments | change)


def test_tables_that_are_refused():
    table = whole(64, 4).astype(np.float32)
    with pytest.raises(TypeError, match="got a CachedTable"):
        cuembed.top_k(cuembed.CachedTable(table, 32, device="cpu"), table[0], 1)
    with pytest.raises(ValueError, match="never copied"):
        cuembed.top_k(table.T, table[:, 0], 1)
    with pytest.raises(ValueError, match="expected 0 to 4000000000"):
        cuembed.top_k(np.broadcast_to(table[0], (2**32, 4)), table[0], 1)


def test_a_graph_replays_with_new_queries_and_exclusions(gpu):
    table, queries = whole(50_000, 16), whole(40, 16)
    ours, batch = gpu.put(table, "float16"), gpu.put(queries[:20], "float16")
    indices, offsets = gpu.put(np.zeros(60, int)), gpu.put(np.arange(0, 61, 3))
    stream = gpu.new_stream()
    results, replay = gpu.capture(
        stream, lambda: cuembed.top_k(ours, batch, 9, exclude=(indices, offsets), return_count=True)
    )
    for own in (queries[:20], queries[20:]):
        scores = all_scores(table, own)
        exclude = bags_of(best_rows(scores, 3)[1])
        batch[...], indices[...] = gpu.put(own, "float16"), gpu.put(exclude[0])
        gpu.wait()
        replay()
        cuembed.synchronize(stream)
        assert_same_results(gpu, results, best_rows(scores, 9, exclude=exclude))


def test_it_follows_the_work_before_it_on_a_stream(gpu):
    table, queries = whole(5000, 16), whole(3, 16)
    late, ours, batch = (
        gpu.put(table, "float32"),
        gpu.nans(table.shape),
        gpu.put(queries, "float32"),
    )
    gpu.wait()
    stream = gpu.new_stream()
    with gpu.use(stream):
        gpu.spin()
        ours[...] = late
    results = cuembed.top_k(ours, batch, 5, return_count=True, stream=stream)
    cuembed.synchronize(stream)
    assert_same_results(gpu, results, best_rows(all_scores(table, queries), 5))


def test_rows_past_31_bits(torch_gpu):
    table = torch_gpu.zeros((2**31 + 1000, 1), "float16")
    best = [2**31 + 999, 5, 2**31]
    table[best] = torch_gpu.put([[3], [2], [2]], "float16")
    results = cuembed.top_k(table, torch_gpu.put([1], "float16"), 4, exclude=([0], [0, 1]))
    assert_same_results(torch_gpu, results, ([3, 2, 2, 0], [*best, 1]))
