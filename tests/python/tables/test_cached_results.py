"""A cached table gives the bits of the plain one, whatever the cache holds."""

import numpy as np
import pytest
from support.ops.batches import VARIANTS, counting_table, random_batch, seeded, skewed_rows
from support.optim.rules import RULES
from support.tables.caches import (
    assert_same,
    assert_same_state,
    cache_on,
    look_up,
    optimizer_for,
    twins,
)
from support.targets import FLOATS

import cuembed

ROWS = 700
# One row, fewer than a batch names, about as many, and all.
CACHE_ROWS = [1, 40, 300, ROWS]


def train(target, rng, tables, optimizers, variant="csr-sum-weighted", steps=4, **sizes):
    for step in range(steps):
        batch = random_batch(rng, variant, tables[0].shape[0], **sizes).on(target)
        results = [cuembed.forward(table, **batch, return_transpose=True) for table in tables]
        assert_same(results[1][0], results[0][0])
        gradient = target.put(rng.standard_normal(results[0][0].shape), "float32")
        for optimizer, (_, t) in zip(optimizers, results, strict=True):
            if step % 3 == 2:
                optimizer.apply(cuembed.backward(gradient, t, compressed=True))
            else:
                optimizer.step(gradient, t)
    assert_same_state(optimizers[1], optimizers[0])
    assert_same(tables[1], tables[0])


@pytest.mark.parametrize("cache_rows", CACHE_ROWS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_lookups_and_the_weights_gradient(backend, variant, cache_rows):
    rng = seeded(variant, cache_rows)
    plain, cached = twins(backend, rng, (ROWS, 24), cache_rows)
    for padding_idx in (None, -1, 0):
        batch = random_batch(rng, variant, ROWS, padding_idx=padding_idx).on(backend)
        out = cuembed.forward(cached, **batch)
        assert backend.owns(out)
        assert_same(out, cuembed.forward(plain, **batch))
        if "max" not in variant:
            other = random_batch(rng, variant, ROWS, padding_idx=padding_idx).on(backend)
            gradient = cuembed.forward(plain, **other)
            assert_same(*(cuembed.weights_grad(gradient, t, **other) for t in (cached, plain)))


@pytest.mark.parametrize("cache_rows", CACHE_ROWS)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rule", RULES)
def test_training(backend, rule, dtype, cache_rows):
    rng = seeded(rule, dtype, cache_rows)
    for width in (1, 7, 16, 520):
        tables = twins(backend, rng, (ROWS, width), cache_rows, dtype)
        train(backend, rng, tables, [optimizer_for(rule, table, seed=5) for table in tables])


@pytest.mark.parametrize(
    ("rule", "stochastic", "cache_rows"),
    [
        ("sgd", False, 3000),
        ("sgd", True, 200_000),
        ("decay", False, 200_000),
        ("decay", True, 3000),
        ("rowwise", False, 3000),
        ("rowwise", True, 200_000),
        ("adam", False, 200_000),
        ("adam", True, 3000),
    ],
)
def test_large_batches_with_gradients_of_the_tables_type(backend, rule, stochastic, cache_rows):
    rng = seeded(rule, cache_rows)
    tables = twins(backend, rng, (200_000, 32), cache_rows, "float16")
    optimizers = [optimizer_for(rule, t, stochastic_rounding=stochastic) for t in tables]
    for _ in range(3):
        indices = backend.put(skewed_rows(rng, 200_000, 160_000).reshape(-1, 20))
        gradient = backend.put(rng.standard_normal((8000, 32)) / 64, "float16")
        results = [cuembed.forward(t, indices, mode="mean", return_transpose=True) for t in tables]
        assert_same(results[1][0], results[0][0])
        for optimizer, (_, t) in zip(optimizers, results, strict=True):
            optimizer.step(gradient, t)
    assert_same(tables[1], tables[0])
    assert_same_state(optimizers[1], optimizers[0])


@pytest.mark.parametrize("variant", ["fixed-max", "coo-mean", "fixed-concat"])
def test_training_in_other_modes(mutable, variant):
    rng = seeded(variant)
    tables = twins(mutable, rng, (ROWS, 12), 100)
    train(mutable, rng, tables, [optimizer_for("adam", table) for table in tables], variant)


@pytest.mark.parametrize("view", [np.s_[:, 3:11], np.s_[::-2, :8], np.s_[5:, 8:]])
def test_a_view_is_updated_in_place_and_nothing_beside_it(backend, view):
    rng = seeded("view")
    whole = rng.standard_normal((ROWS, 16)).astype(np.float32)
    expected = whole.copy()
    cached = cache_on(backend, whole[view], 64)
    # The order of an update's sums goes by the alignment.
    padded = backend.put(whole)
    plain = padded[view] if view[0].step is None else backend.put(whole[view])
    train(backend, rng, [plain, cached], [optimizer_for("adagrad", t) for t in (plain, cached)])
    expected[view] = backend.get(plain)
    np.testing.assert_array_equal(whole, expected)


def test_two_caches_over_the_columns_of_one_array(backend):
    whole = counting_table(8, 500)
    left, right = (cache_on(backend, whole[:, part], 9) for part in (np.s_[:4], np.s_[4:]))
    assert look_up(backend, left, [0, 499])[:, 0].tolist() == [1, 500]
    del left
    assert look_up(backend, right, [0, 250, 499])[:, 0].tolist() == [1, 251, 500]


@pytest.mark.parametrize("rule", ["sgd", "rowwise", "adam"])
@pytest.mark.parametrize("mode", ["sum", ["max", "mean", "sum", "mean", "sum"], "concat"])
def test_a_set_of_cached_and_plain_tables(backend, mode, rule):
    rng = seeded(mode, rule)
    widths = [8] * 4 if mode == "concat" else [8, 24, 16, 300]
    rows = [90, 400, 5, 300]
    pairs = [twins(backend, rng, shape, 50, "float16") for shape in zip(rows, widths, strict=True)]
    features = [1, 0, 3, 1, 2]
    plain = [pair[0] for pair in pairs]
    mixed = [pairs[0][1], pairs[1][1], backend.put(pairs[2][1].host_table), pairs[3][1]]
    sets = [cuembed.TableSet(each, mode=mode, features=features) for each in (plain, mixed)]
    optimizers = [optimizer_for(rule, each) for each in sets]
    for step in range(6):
        lengths = rng.integers(0, 6, (len(features), 20))
        drawn = [skewed_rows(rng, rows[i], n.sum()) for i, n in zip(features, lengths, strict=True)]
        batch = backend.put(np.concatenate(drawn)), backend.put(np.r_[0, lengths.cumsum()])
        results = [each.forward(*batch, return_transpose=True) for each in sets]
        assert_same(results[1][0], results[0][0])
        gradient = backend.put(rng.standard_normal(results[0][0].shape), "float16")
        for each, optimizer, (_, t) in zip(sets, optimizers, results, strict=True):
            if step % 3 == 0:
                optimizer.step(gradient, t)
            else:
                optimizer.apply(each.backward(gradient, t, compressed=step % 3 == 1))
    for found, expected in zip(mixed, plain, strict=True):
        assert_same(found, expected)
    assert_same_state(optimizers[1], optimizers[0])


@pytest.mark.parametrize("cache_rows", [20, 150, 400])
def test_prefetches_before_and_between_forward_and_update(mutable, cache_rows):
    rng = seeded(cache_rows)
    plain, cached = twins(mutable, rng, (ROWS, 40), cache_rows, "float16")
    optimizers = [optimizer_for("adam", table) for table in (plain, cached)]
    batches = [mutable.put(skewed_rows(rng, ROWS, 240).reshape(-1, 4)) for _ in range(13)]
    waiting = []
    for step in range(12):
        if step % 2:
            cached.prefetch(batches[step + 1])
        options = {"mode": "sum", "return_transpose": True}
        results = [cuembed.forward(table, batches[step], **options) for table in (plain, cached)]
        cached.prefetch(batches[step + 1])
        # The updates come late, when their rows may have been evicted.
        waiting.append(results)
        while step % 3 == 2 and waiting:
            for optimizer, (out, t) in zip(optimizers, waiting.pop(0), strict=True):
                optimizer.step(out, t)
    assert_same(cached, plain)
    assert_same_state(optimizers[1], optimizers[0])


def test_optimizers_take_turns_and_keep_their_own_state(backend):
    rng = seeded("turns")
    tables = twins(backend, rng, (ROWS, 8), 100)
    rules = ["adam", "rowwise", "sgd", "adam"]
    pairs = [[optimizer_for(rule, table) for table in tables] for rule in rules]
    for optimizers in pairs + pairs:
        train(backend, rng, tables, optimizers, steps=2)


def test_load_state_dict_replaces_the_state_of_cached_rows(backend):
    rng = seeded("state")
    tables = twins(backend, rng, (ROWS, 8), ROWS)
    optimizers = [optimizer_for("adam", table) for table in tables]
    fresh = optimizer_for("adam", backend.put(np.zeros((ROWS, 8), np.float32))).state_dict()
    train(backend, rng, tables, optimizers)
    for optimizer in optimizers:
        optimizer.load_state_dict(fresh)
    train(backend, rng, tables, optimizers)


def test_results_come_in_the_framework_of_the_indices(framework):
    cached = cache_on(framework, counting_table(), 2)
    indices = framework.put([[1, 4], [0, 5]], "int32")
    cached.prefetch(indices)
    assert framework.get(cuembed.forward(cached, indices, mode="sum"))[:, 0].tolist() == [7, 7]
    out = cuembed.TableSet([cached], mode="sum").forward(indices)
    assert framework.get(out)[:, 0].tolist() == [7, 7]
    assert cuembed.forward(cached, [[1, 4]], mode="sum").tolist() == [[7] * 4]


def test_nothing_to_look_up(backend):
    for rows in (0, 6):
        cached = cache_on(backend, counting_table(rows=rows), 2)
        optimizer = optimizer_for("adam", cached)
        cached.prefetch([])
        out, t = cuembed.forward(cached, [], [0, 0, 0], mode="mean", return_transpose=True)
        optimizer.step(out, t)
        assert out.tolist() == [[0] * 4] * 2
        assert_same(cached, counting_table(rows=rows))


def test_partial_offsets_leave_the_other_indices_unread(backend):
    cached = cache_on(backend, counting_table(), 4)
    indices, offsets = backend.put([99, 1, 2, -7]), backend.put([1, 3])
    out = cuembed.forward(cached, indices, offsets, mode="sum", partial=True)
    assert backend.get(out).tolist() == [[5] * 4]
    assert cached.stats()["misses"] == 2
