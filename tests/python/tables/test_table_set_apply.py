"""`apply` gives each table of a set the bits that it would get alone, or changes none."""

import numpy as np
import pytest
from support.ops.batches import seeded
from support.ops.checks import reported
from support.optim.rules import RULES
from support.optim.updates import Training, make_optimizer
from support.tables.caches import assert_same
from support.tables.mixed_sets import put_set, put_table
from support.tables.sets import make_model

import cuembed

SHAPES = [(40, 3), (300, 128), (7, 5), (90, 264), (50, 50)]
KINDS = {
    "float32": ["float32"] * 5,
    "bfloat16": ["bfloat16"] * 5,
    "mixed": ["float16", "misaligned float32", "bfloat16", "cached float32", "cached float16"],
}


def sparse_grad(target, rng, shape, count, repeats):
    """A gradient of `count` rows. With `repeats` they come in any order, some of them unused."""
    rows = rng.integers(-1, shape[0], count) if repeats else rng.permutation(shape[0])[:count]
    t = cuembed.transpose(target.put(rows), num_rows=shape[0], mode="concat", padding_idx=-1)
    values = target.put(rng.standard_normal((len(rows), shape[1])), "float32")
    grad = cuembed.backward(values, t, compressed=True, capacity=len(rows))
    if repeats:
        grad.rows[...], grad.values[...] = target.put(rows), values
    return grad


def check_like_alone(target, rule, kinds, model, grads):
    # The noise of stochastic rounding depends on a table's index in its set.
    together = put_set(target, model, kinds)
    opt = make_optimizer(rule, together, stochastic_rounding=False)
    opt.apply(grads)
    opt.apply(grads)
    state = opt.state_dict()
    for name, values, kind, grad in zip(together.tables, model.tables, kinds, grads, strict=True):
        alone = put_table(target, values, kind)
        own = make_optimizer(rule, alone, stochastic_rounding=False)
        own.apply(grad)
        own.apply(grad)
        assert_same(together.tables[name], alone)
        for key, array in own.state_dict().items():
            assert_same(state[key.replace("table.", f"{name}.")], array)


@pytest.mark.parametrize("kinds", KINDS)
@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_each_table_gets_its_own_bits(backend, rule, repeats, kinds):
    rng = seeded(rule, kinds)
    counts = [30, 200, 0, 60, 700 if repeats else 50]
    grads = [sparse_grad(backend, rng, *pair, repeats) for pair in zip(SHAPES, counts, strict=True)]
    grads[0] = grads[0].to_dense()
    check_like_alone(backend, rule, KINDS[kinds], make_model(rng, SHAPES), grads)


@pytest.mark.parametrize(("rule", "kinds"), [("rowwise", "float32"), ("adam", "mixed")])
def test_gradients_so_large_that_a_gpu_splits_them_by_alignment(backend, rule, kinds):
    rng, counts = seeded(rule), [40_000, 1_000, 5_000, 500, 1_000]
    assert sum(counts) * np.mean([width for _, width in SHAPES]) > 2**22
    grads = [sparse_grad(backend, rng, *pair, True) for pair in zip(SHAPES, counts, strict=True)]
    check_like_alone(backend, rule, KINDS[kinds], make_model(rng, SHAPES), grads)


@pytest.mark.parametrize("bad", [0, 2, 4])
@pytest.mark.parametrize("is_negative", [False, True])
def test_a_bad_row_in_one_gradient_changes_no_table(backend, bad, is_negative):
    """The first row past a table would be the next table's first."""
    rng = seeded(bad)
    kinds = ["float16", "float32", "bfloat16", "float32", "float64"]
    training = Training(backend, "adam", put_set(backend, make_model(rng, SHAPES), kinds))
    grads = [sparse_grad(backend, rng, shape, 6, False) for shape in SHAPES]
    grads[bad].rows[3] = row = -2 if is_negative else SHAPES[bad][0]
    before = training.read()
    with reported(IndexError, f"apply: index {row} "):
        training.opt.apply(grads)
    training.assert_holds(before)
