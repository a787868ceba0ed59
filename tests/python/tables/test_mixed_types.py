"""A table set may mix float types, cached tables and quantized formats."""

import numpy as np
import pytest
from support.ops.batches import LAYOUTS, seeded, small_integers
from support.ops.checks import assert_matches, assert_rounded, dirty_memory
from support.ops.reference import Exact
from support.optim.rules import RULES
from support.optim.updates import Training, check_steps, make_optimizer, prepare_step
from support.tables.caches import assert_same, assert_same_state
from support.tables.mixed_sets import (
    assert_same_tables,
    check_cached_like_plain,
    mixed_set,
    put_set,
    set_type,
)
from support.tables.sets import SetReference, check_set, make_model, random_set_batch, set_bags
from support.targets import type_name

import cuembed

PLAIN = [
    ["float16", "float32", "bfloat16", "float16"],
    ["float16", "bfloat16", "bfloat16", "float16"],
    ["bfloat16", "float64", "float32", "float16"],
]
CACHED = [
    ["cached float16", "float32", "cached bfloat16", "cached float32"],
    ["float16", "cached float64", "cached float32", "bfloat16"],
]
QUANTIZED = [
    ["int8", "int4", "fp8_e4m3", "fp8_e5m2"],
    ["float16", "int4", "cached float32", "int8"],
    ["int8", "float64", "bfloat16", "int8"],
]
SHAPES = [(31, 8), (9, 5), (70, 132), (12, 16)]
FEATURES = [2, 0, 1, 3, 2, 0]


def each(kinds):
    return pytest.mark.parametrize("kinds", kinds, ids="-".join)


def shapes_for(modes):
    return [(rows, 12) for rows, _ in SHAPES] if modes == "concat" else SHAPES


def test_a_known_answer(framework):
    half, full = framework.put([[2048], [1]], "float16"), framework.put([[0.1, 3]], "float32")
    tables = cuembed.TableSet([half, full, cuembed.quantize(full, "int8")], mode="sum")
    out = tables.forward(framework.put([0, 1, 0, 0]), framework.put([0, 2, 3, 4]))
    assert type_name(out) == "float32"
    expected = np.array([[2049, 0.1, 3, 0.1, 3]], np.float32)
    assert_matches(framework.get(out), expected, [0, 0, 0, 1e-6, 1e-6])


@each(PLAIN + CACHED + QUANTIZED)
@pytest.mark.parametrize(
    ("layout", "modes", "weighted"),
    [
        *((layout, "sum+max+mean", False) for layout in LAYOUTS),
        ("csr", "mean+sum", True),
        ("fixed", "max", False),
        ("csr", "concat", True),
    ],
)
def test_forward_against_float64(backend, kinds, layout, modes, weighted):
    rng = seeded(kinds, layout, modes)
    model, tables = mixed_set(backend, rng, kinds, shapes_for(modes), modes, FEATURES)
    batch = random_set_batch(rng, model, layout, weighted=weighted, padding_idx=-1)
    bags, reference = set_bags(backend, model, batch), SetReference(model, batch)
    with dirty_memory(bags["indices"]):
        out = tables.forward(**bags)
    assert type_name(out) == set_type(kinds)
    assert tuple(out.shape) == reference.shape
    for (own, where), number in zip(reference.parts, FEATURES, strict=True):
        exact = own.forward()
        # The sums are exact. A mean rounds a reciprocal and a product, in its own table's sums.
        eps = 2.0**-52 if kinds[number].endswith("float64") else 2.0**-23
        allowed = 2 * eps * exact.scale if own.batch.mode == "mean" else 0
        assert_matches(backend.get(out)[where], exact.values, allowed)


@each(PLAIN + CACHED + QUANTIZED)
@pytest.mark.parametrize("out_dtype", [None, "float16"])
@pytest.mark.parametrize("mode", ["sum", "max"])
def test_forward_equals_the_tables_alone(backend, kinds, mode, out_dtype):
    rng = seeded(kinds, mode)
    model, tables = mixed_set(backend, rng, kinds, SHAPES, mode)
    indices = random_set_batch(rng, model, "fixed").indices
    out = tables.forward(backend.put(indices), out_dtype=out_dtype)
    alone = [
        cuembed.forward(table, backend.put(own), mode=mode, out_dtype=type_name(out))
        for table, own in zip(tables.tables.values(), np.split(indices, 4), strict=True)
    ]
    assert_matches(backend.get(out), np.hstack([backend.get(each) for each in alone]))


@each(PLAIN + CACHED)
@pytest.mark.parametrize(
    ("layout", "modes"), [("fixed", "sum+max"), ("coo", "sum"), ("csr", "concat")]
)
def test_every_form_of_backward(backend, kinds, layout, modes):
    rng = seeded(kinds, layout)
    model, tables = mixed_set(backend, rng, kinds, shapes_for(modes), modes, FEATURES)
    batch = random_set_batch(rng, model, layout, padding_idx=-1)
    check_set(backend, model, batch, set_type(kinds), tables=tables)


@each(PLAIN)
@pytest.mark.parametrize("accumulate", [False, True])
def test_each_out_of_backward_has_its_own_type(backend, kinds, accumulate):
    rng = seeded(kinds)
    model, tables = mixed_set(backend, rng, kinds, SHAPES, "sum", FEATURES)
    gradient, t, grads = prepare_step(backend, model, tables, random_set_batch(rng, model, "csr"))
    outs = [backend.put(np.full(s, 3), kind) for s, kind in zip(SHAPES, kinds, strict=True)]
    tables.backward(backend.put(gradient, set_type(kinds)), t, out=outs, accumulate=accumulate)
    for out, kind, (rows, exact) in zip(outs, kinds, grads, strict=True):
        expected = np.full(out.shape, 3.0 * accumulate)
        expected[rows] += exact.values
        assert_rounded(backend, out, Exact(expected, 0, 0), kind, sums_are_exact=True)


@each(PLAIN)
@pytest.mark.parametrize("stochastic", [False, True])
def test_steps_against_float64(backend, kinds, stochastic):
    rng = seeded(kinds)
    model, tables = mixed_set(backend, rng, kinds, SHAPES, "sum+max", FEATURES)
    batch = random_set_batch(rng, model, "csr")
    options = {"grad_dtype": set_type(kinds), "stochastic_rounding": stochastic}
    check_steps(backend, RULES, model, tables, batch, **options)


@each(PLAIN)
@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("rule", ["decay", "rowwise", "adam"])
def test_apply_against_float64(backend, kinds, rule, compressed):
    rng = seeded(kinds, rule)
    model, tables = mixed_set(backend, rng, kinds, SHAPES, "sum", FEATURES)
    training = Training(backend, rule, tables)
    gradient, t, grads = prepare_step(backend, model, tables, random_set_batch(rng, model, "csr"))
    stored = tables.backward(backend.put(gradient, set_type(kinds)), t, compressed=compressed)
    if not compressed:  # a row of zeros then counts as not named
        named = [exact.values.any(axis=1) for _, exact in grads]
        grads = [
            (rows[keep], Exact(*(field[keep] for field in exact)))
            for (rows, exact), keep in zip(grads, named, strict=True)
        ]
    with training.expecting("apply", grads):
        training.opt.apply(stored)
    training.stage.finish()


@pytest.mark.parametrize("rule", ["momentum", "adam"])
@pytest.mark.parametrize("grad_dtype", ["float32", "float16"])
def test_stochastic_rounding_does_not_depend_on_the_other_tables_types(backend, rule, grad_dtype):
    rng, kinds = seeded(rule), PLAIN[0]
    model = make_model(rng, SHAPES)
    bags = set_bags(backend, model, random_set_batch(rng, model, "fixed"))
    values = small_integers(rng, (13, sum(width for _, width in SHAPES)), 40) / 16

    def trained(kinds, grad_dtype, **options):
        tables = put_set(backend, model, kinds)
        opt = make_optimizer(rule, tables, lr=0.013, seed=3, **options)
        opt.step(backend.put(values, grad_dtype), tables.transpose(**bags))
        return [backend.get(table) for table in tables.tables.values()]

    mixed, nearest = (trained(kinds, grad_dtype, stochastic_rounding=s) for s in (True, False))
    for number, kind in enumerate(kinds):
        assert_matches(mixed[number], trained([kind] * 4, "float32")[number])
        assert np.array_equal(mixed[number], nearest[number]) == (kind == "float32")


@each(CACHED)
@pytest.mark.parametrize("rule", ["sgd", "rowwise", "adam"])
def test_cached_tables_train_like_plain_ones(backend, kinds, rule):
    rng = seeded(kinds, rule)
    model = make_model(rng, SHAPES, "sum+mean+max", FEATURES)
    check_cached_like_plain(backend, rng, model, kinds, random_set_batch(rng, model, "csr"), rule)


@each(PLAIN + CACHED)
def test_training_goes_on_from_a_checkpoint(backend, kinds, tmp_path):
    rng = seeded(kinds)
    model, first = mixed_set(backend, rng, kinds, SHAPES, "sum")
    _, second = mixed_set(backend, rng, kinds, SHAPES, "sum")
    opts = make_optimizer("adam", first, seed=9), make_optimizer("adam", second)
    bags = set_bags(backend, model, random_set_batch(rng, model, "csr"))
    opts[0].step(*first.forward(**bags, return_transpose=True))
    cuembed.save(tmp_path / "mixed", first, opts[0])
    cuembed.load(tmp_path / "mixed", second, opts[1])
    for tables, opt in zip((first, second), opts, strict=True):
        opt.step(*tables.forward(**bags, return_transpose=True))
    assert_same_tables(second, first)
    assert_same_state(*opts)


@each(QUANTIZED)
def test_a_set_with_a_quantized_table_is_saved_and_loaded(backend, kinds, tmp_path):
    rng = seeded(kinds)
    (model, first), (_, second) = (mixed_set(backend, rng, kinds, SHAPES, "sum") for _ in range(2))
    cuembed.save(tmp_path / "mixed", first)
    cuembed.load(tmp_path / "mixed", second)
    bags = set_bags(backend, model, random_set_batch(rng, model, "csr"))
    assert_same(second.forward(**bags), first.forward(**bags))


@each(QUANTIZED)
def test_a_set_with_a_quantized_table_refuses_training(backend, kinds):
    model, tables = mixed_set(backend, seeded(), kinds, SHAPES, "sum")
    indices = backend.put([[0]] * 4)
    out, t = model.on(backend).forward(indices, return_transpose=True)
    for call in [
        lambda: tables.forward(indices, return_transpose=True),
        lambda: tables.transpose(indices),
        lambda: tables.backward(out, t),
        lambda: tables.backward(out, t, compressed=True),
        lambda: cuembed.optim.SGD(tables, 0.1),
    ]:
        with pytest.raises(TypeError, match="a set with a quantized table is only for forward"):
            call()


@pytest.mark.parametrize(
    ("kinds", "sum_dtype", "message"),
    [
        (PLAIN[0], "float16", "a float32 table sums in float32"),
        (PLAIN[1], "float16", "a bfloat16 table sums in float32 or in its own type"),
        (PLAIN[2], "float32", "a float64 table sums in float64"),
        (PLAIN[2], "float64", "a bfloat16 table sums in float32"),
        (QUANTIZED[1], "float16", "a quantized table sums in float32"),
    ],
)
def test_sum_dtype_must_suit_every_table(backend, kinds, sum_dtype, message):
    _, tables = mixed_set(backend, seeded(), kinds, SHAPES, "sum")
    with pytest.raises(ValueError, match=message):
        tables.forward(backend.put([[0]] * 4), sum_dtype=sum_dtype)


def test_a_quantized_table_beside_a_cached_tables_host_array(backend):
    """The host array is read only after its cache has written its changes back."""
    host = np.ones((4, 4), np.float32)
    cached = cuembed.CachedTable(host, 4, "cuda" if backend.on_gpu else "cpu")
    tables = cuembed.TableSet([cuembed.quantize(host.copy(), "int8"), host], mode="sum")
    out, t = cuembed.forward(cached, backend.put([[2]]), mode="sum", return_transpose=True)
    cuembed.optim.SGD(cached, 4).step(out, t)
    assert tables.forward([[2], [2]]).tolist() == [[1] * 4 + [-3] * 4]
