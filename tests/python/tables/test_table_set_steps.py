"""An update of a set equals those of its tables one by one."""

import numpy as np
import pytest
from support.ops.batches import LAYOUTS, seeded
from support.ops.checks import assert_matches
from support.optim.rules import RULES
from support.optim.updates import check_steps, make_optimizer
from support.tables.sets import WIDTHS, make_model, make_set_batch, random_set_batch
from support.targets import FLOATS

import cuembed

MAIN_RULES = ["sgd", "rowwise", "adam"]


@pytest.mark.parametrize("rule", RULES)
def test_twenty_steps_together_equal_the_tables_alone(backend, rule):
    rng, samples, steps = seeded(rule), 8, 20
    model = make_model(rng, [(40, 3), (7, 132), (90, 16), (25, 50)], "sum+mean")
    together, alone = model.on(backend), [backend.put(t, "float32") for t in model.tables]
    opt, opts = make_optimizer(rule, together), [make_optimizer(rule, table) for table in alone]
    ends = np.cumsum([table.shape[1] for table in alone])
    for _ in range(steps):
        indices = random_set_batch(rng, model, "fixed", samples).indices
        gradient = rng.uniform(0.1, 1, (samples, ends[-1])).astype(np.float32)
        opt.step(backend.put(gradient), together.transpose(backend.put(indices)))
        parts = zip(np.split(indices, 4), np.split(gradient, ends[:-1], axis=1), strict=True)
        for i, (bags, columns) in enumerate(parts):
            t = cuembed.transpose(backend.put(bags), num_rows=len(alone[i]), mode=model.modes[i])
            opts[i].step(backend.put(columns), t)
    for got, table in zip(together.tables.values(), alone, strict=True):
        expected = backend.get(table)
        assert_matches(backend.get(got), expected, steps * 2.0**-23 * np.abs(expected).max())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "widths",
    [WIDTHS, [8, 128, 16], [8, 264, 256], [132, 4, 128], [2, 50, 66], [1, 3, 31], [128, 128]],
    ids=str,
)
def test_mixed_widths(backend, widths, dtype):
    rng = seeded(widths)
    model = make_model(rng, [(9 if width > 1000 else 33, width) for width in widths])
    batch = random_set_batch(rng, model, "csr", samples=9)
    check_steps(backend, [*RULES, "rowwise"], model, model.on(backend, dtype), batch)


@pytest.mark.parametrize("width", [8, 132])
@pytest.mark.parametrize(
    ("layout", "modes", "weighted"),
    [
        *((layout, "sum+mean", True) for layout in LAYOUTS),
        *((layout, "max+sum+mean", False) for layout in LAYOUTS),
        ("csr", "concat", True),
        ("fixed", "concat", False),
    ],
)
def test_modes_over_shared_and_unused_tables(backend, layout, modes, weighted, width):
    rng = seeded(layout, modes)
    shapes = [(rows, width) for rows in (5, 31, 7, 80, 3)]
    model = make_model(rng, shapes, modes, features=[3, 1, 3, 3, 1])
    batch = random_set_batch(rng, model, layout, weighted=weighted, padding_idx=-1)
    check_steps(backend, MAIN_RULES, model, model.on(backend), batch)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("widths", [[8, 128], [132, 8], [3, 50]], ids=str)
def test_float32_gradients_for_16_bit_tables(backend, widths, dtype):
    rng = seeded(widths)
    model = make_model(rng, [(33, width) for width in widths])
    tables, batch = model.on(backend, dtype), random_set_batch(rng, model, "csr")
    check_steps(backend, MAIN_RULES, model, tables, batch, grad_dtype="float32")


@pytest.mark.parametrize("giant", [0, 1, 3])
@pytest.mark.parametrize(
    ("widths", "hotness"), [([4, 4, 8, 4], 400), ([128, 64, 8, 32], 20), ([132, 257, 1, 50], 10)]
)
def test_a_giant_feature_beside_tiny_ones(backend, widths, hotness, giant):
    rng = seeded(widths, giant)
    model = make_model(rng, list(zip([300, 2, 40, 900], widths, strict=True)))
    lengths = rng.integers(0, 2, (4, 500))
    lengths[giant], lengths[2] = hotness, 0
    batch = make_set_batch(rng, model, "csr", lengths)
    check_steps(backend, MAIN_RULES, model, model.on(backend), batch)


@pytest.mark.parametrize(("rule", "widest"), [("rowwise", 128), ("rowwise", 132), ("adam", 36)])
def test_hundreds_of_tables(backend, rule, widest):
    rng, count = seeded(rule), 300
    shapes = list(zip(rng.integers(1, 20, count), rng.choice([4, 8, widest], count), strict=True))
    model = make_model(rng, shapes, "sum+mean", features=rng.integers(0, count, count).tolist())
    batch = random_set_batch(rng, model, "csr", samples=6, hotness=2)
    check_steps(backend, [rule], model, model.on(backend), batch)


def test_an_empty_batch(backend):
    rng = seeded(0)
    model = make_model(rng, [(5, 4), (3, 132)])
    batch = make_set_batch(rng, model, "csr", np.zeros((2, 3), int))
    check_steps(backend, MAIN_RULES, model, model.on(backend), batch)
