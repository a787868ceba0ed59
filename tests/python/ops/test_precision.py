"""Result types, and sums that are rounded once."""

import ml_dtypes
import numpy as np
import pytest
from support.ops.batches import counting_table, make_table, random_batch, seeded, small_integers
from support.ops.checks import assert_matches, assert_rounded, assert_rows, check_step
from support.ops.reference import Reference
from support.targets import FLOATS, numpy_type, type_name

import cuembed

HALVES = ["float16", "bfloat16"]


def normal(rng, shape, dtype):
    return rng.normal(size=shape).astype(numpy_type(dtype)).astype(np.float64)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "variant", ["fixed-sum-weighted", "csr-mean-weighted", "coo-max", "fixed-concat-weighted"]
)
def test_numbers_that_use_every_bit(backend, variant, dtype):
    rng = seeded(variant, dtype)
    batch = random_batch(rng, variant, 200, bags=300)
    if batch.weights is not None:
        weight_type = "float64" if dtype == "float64" else "float32"
        batch.weights = rng.uniform(0.5, 2, batch.weights.shape).astype(weight_type)
    check_step(backend, normal(rng, (200, 40), dtype), batch, dtype, sums_are_exact=False)


@pytest.mark.parametrize("dtype", HALVES)
def test_16_bit_gradients_are_as_good_as_one_rounding(backend, dtype):
    rng = seeded(dtype)
    batch = random_batch(rng, "fixed-sum", 3_000, bags=4_000, hotness=32)
    gradient = normal(rng, (4_000, 32), dtype)
    _, exact = Reference(batch).compressed_backward(gradient)
    t = cuembed.transpose(**batch.on(backend), num_rows=3_000)
    got = backend.get(cuembed.backward(backend.put(gradient, dtype), t, compressed=True).values)
    rounded = exact.values.astype(numpy_type(dtype)).astype(np.float64)
    for size in (np.linalg.norm, lambda error: np.abs(error).max()):
        assert size(got - exact.values) <= 1.1 * size(rounded - exact.values)


@pytest.mark.parametrize("out_type", FLOATS)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("variant", ["fixed-sum", "csr-sum-weighted", "csr-max", "fixed-concat"])
def test_out_dtype(backend, variant, dtype, out_type):
    rng = seeded(variant)
    table, batch = make_table(rng, 50, 24), random_batch(rng, variant, 50, hotness=30)
    reference = Reference(batch, table)
    gradient = small_integers(rng, (*batch.leading_shape, 24))
    out, t = cuembed.forward(
        backend.put(table, dtype), **batch.on(backend), out_dtype=out_type, return_transpose=True
    )
    assert_rounded(backend, out, reference.forward(), out_type, sums_are_exact=True)
    expected = reference.backward(gradient, 50)
    for compressed in (False, True):
        grad = cuembed.backward(
            backend.put(gradient, dtype), t, compressed=compressed, out_dtype=out_type
        )
        dense = grad.to_dense() if compressed else grad
        assert_rounded(backend, dense, expected, out_type, sums_are_exact=True)


def test_out_decides_the_type_before_out_dtype(mutable):
    out = mutable.nans((1, 4), "float16")
    table = mutable.put(counting_table())
    assert cuembed.forward(table, [[1, 4]], mode="sum", out=out, out_dtype="float64") is out
    assert_rows(mutable, out, [7])


def test_a_type_in_any_spelling(framework):
    table = framework.put(counting_table())
    spellings = {
        "float16": ["float16", "half", np.float16, np.dtype("f2"), framework.xp.float16],
        "bfloat16": ["bfloat16", ml_dtypes.bfloat16, framework.put([0], "bfloat16").dtype],
    }
    for name, dtypes in spellings.items():
        for dtype in dtypes:
            assert type_name(cuembed.forward(table, [[1]], mode="sum", out_dtype=dtype)) == name


@pytest.mark.parametrize("width", [1, 6, 64])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("variant", ["fixed-sum", "csr-sum-weighted", "coo-mean-weighted"])
def test_sums_in_the_tables_own_type(backend, variant, dtype, width):
    rng = seeded(variant, width)
    table, batch = normal(rng, (50, width), dtype), random_batch(rng, variant, 50, 200, hotness=3)
    exact = Reference(batch, table).forward()
    options = {**batch.on(backend), "out_dtype": "float32"}
    narrow = backend.get(cuembed.forward(backend.put(table, dtype), **options, sum_dtype=dtype))
    wide = backend.get(cuembed.forward(backend.put(table, dtype), **options, sum_dtype="float32"))
    assert_matches(narrow, exact.values, 4 * float(ml_dtypes.finfo(dtype).eps) * exact.scale)
    assert_matches(wide, exact.values, 2.0**-20 * exact.scale)
    assert np.abs(narrow - exact.values).max() > 10 * np.abs(wide - exact.values).max()


def test_a_mean_whose_sum_is_beyond_float16(backend):
    table = np.full((2, 8), 60_000.0)
    out = cuembed.forward(backend.put(table, "float16"), [[0, 1] * 50], mode="mean")
    assert_rows(backend, out, [60_000], 8)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_16_bit_number_survives_a_sum(backend, dtype):
    table = np.arange(2**16, dtype=np.uint16).view(numpy_type(dtype)).reshape(-1, 16)
    bags = {"indices": np.arange(4096).tolist(), "offsets": np.arange(4097).tolist()}
    with np.errstate(invalid="ignore"):
        out = cuembed.forward(backend.put(table), **bags, mode="sum")
        assert_matches(backend.get(out), table.astype(np.float64))
