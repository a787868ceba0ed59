"""Tables of mixed widths and alignment.

For a large batch, a GPU splits its launches by alignment, and goes through a padded copy of the
output or of its gradient. These tests tune it to do so for their small ones.
"""

import numpy as np
import pytest
from support.ops.batches import seeded
from support.ops.checks import assert_matches
from support.optim.updates import check_steps
from support.tables.mixed_sets import check_cached_like_plain, mixed_set, set_type
from support.tables.sets import SetReference, check_set, make_model, make_set_batch, set_bags

from cuembed import _core

# Odd widths stand before and between aligned ones, and the wide rows take several warps each.
WIDTHS = [3, 128, 5, 264, 50, 1032]
SHAPES = list(zip([40, 300, 7, 90, 200, 60], WIDTHS, strict=True))
KINDS = {
    "float32": ["float32"] * 6,
    "float16": ["float16"] * 6,
    "misaligned": ["float32", "misaligned float32", *["float32"] * 4],
    "mixed": ["float16", "float32", "float32", "bfloat16", "misaligned float16", "float16"],
    "wide": ["float32", "float16", "float64", "float64", "float32", "bfloat16"],
    "cached": [
        "cached float32",
        "cached float16",
        "float32",
        "float32",
        "float16",
        "cached float32",
    ],
    "quantized": ["int4", "int8", "float16", "cached float32", "fp8_e4m3", "float16"],
}


@pytest.fixture(autouse=True)
def split_and_pad_always():
    knobs = _core.tuning_for(90)
    _core.use_tuning(knobs | {"alignment.split_cost": 0, "alignment.padding_cost": 0})
    yield
    _core.use_tuning(knobs)


def mixed_batch(rng, model, layout, samples=83, hotness=12):
    """Its number of samples is no multiple of the rows that the padded copy moves at a time."""
    lengths = np.full((len(model.features), samples), hotness)
    if layout != "fixed":
        # The widest table gets few entries, which spares a CPU and the reference most of the work.
        lengths[0] += lengths[-1] - 2
        lengths[-1] = 2
        lengths[:, 0] += lengths[:, 1]
        lengths[:, 1] = 0
    return make_set_batch(rng, model, layout, lengths)


@pytest.mark.parametrize(
    ("kinds", "layout", "modes"),
    [
        ("float32", "fixed", "sum"),
        ("float32", "csr", "max+sum+mean"),
        ("float16", "coo", "sum+max"),
        ("misaligned", "csr", "sum+max"),
        ("mixed", "csr", "mean+max+sum"),
        ("wide", "csr", "sum+max"),
        ("cached", "csr", "sum+sum+max"),
    ],
)
def test_forward_and_backward(backend, kinds, layout, modes):
    rng = seeded(kinds, modes)
    model, tables = mixed_set(backend, rng, KINDS[kinds], SHAPES, modes)
    check_set(backend, model, mixed_batch(rng, model, layout), set_type(KINDS[kinds]), None, tables)


@pytest.mark.parametrize(("kinds", "dtype"), [("quantized", "float32"), ("float16", "float64")])
def test_forward_into_part_of_a_wider_array(backend, kinds, dtype):
    rng = seeded(kinds)
    model, tables = mixed_set(backend, rng, KINDS[kinds], SHAPES, "sum+max")
    batch = mixed_batch(rng, model, "csr")
    expected = SetReference(model, batch).forward().values
    whole = backend.nans((len(expected), sum(WIDTHS) + 3), dtype)
    tables.forward(**set_bags(backend, model, batch), out=whole[:, 1:-2])
    assert_matches(backend.get(whole), np.pad(expected, [(0, 0), (1, 2)], constant_values=np.nan))


@pytest.mark.parametrize(
    ("kinds", "modes", "rules"),
    [
        ("float32", "sum", ["sgd", "rowwise", "adam", "rowwise_adam"]),
        ("float16", "sum+max", ["rowwise"]),
        ("misaligned", "mean+sum", ["momentum", "rowwise"]),
        ("mixed", "max+sum", ["rowwise", "ftrl"]),
        ("wide", "sum", ["adagrad", "rowwise"]),
    ],
    ids=str,
)
def test_steps(backend, kinds, modes, rules):
    rng = seeded(kinds, modes)
    model, tables = mixed_set(backend, rng, KINDS[kinds], SHAPES, modes)
    batch = mixed_batch(rng, model, "csr")
    check_steps(backend, rules, model, tables, batch, grad_dtype=set_type(KINDS[kinds]))


@pytest.mark.parametrize("rule", ["rowwise", "adam"])
def test_cached_tables_train_like_plain_ones(backend, rule):
    rng = seeded(rule)
    model = make_model(rng, SHAPES, "sum+max")
    batch = mixed_batch(rng, model, "csr")
    check_cached_like_plain(backend, rng, model, KINDS["cached"], batch, rule)
