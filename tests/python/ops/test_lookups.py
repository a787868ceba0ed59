"""Every operation against the reference, for each layout, mode, weighting, type and width."""

import numpy as np
import pytest
from support.ops.batches import VARIANTS, Batch, make_table, random_batch, seeded
from support.ops.checks import check_step
from support.targets import FLOATS, numpy_type

ROWS = 61


@pytest.mark.parametrize("padded", ["plain", "padded"])
@pytest.mark.parametrize("width", [1, 2, 3, 8, 50, 128, 1028])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_combination(backend, variant, dtype, width, padded):
    rng = seeded(variant, dtype, width, padded)
    padding_idx = int(rng.choice([-1, 0, 5, ROWS])) if padded == "padded" else None
    batch = random_batch(rng, variant, ROWS, 45 if width < 1000 else 9, padding_idx=padding_idx)
    check_step(backend, make_table(rng, ROWS, width, variant), batch, dtype)


@pytest.mark.parametrize("width", [4, 6, 12, 16, 24, 31, 32, 33, 64, 66, 96, 129, 256, 264, 4096])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("variant", ["fixed-sum", "csr-mean-weighted", "coo-max", "fixed-concat"])
def test_other_widths(backend, variant, dtype, width):
    rng = seeded(variant, dtype, width)
    batch = random_batch(rng, variant, ROWS, 45 if width < 1000 else 5)
    check_step(backend, make_table(rng, ROWS, width, variant), batch, dtype)


@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize(
    "variant", ["fixed-sum", "csr-mean-weighted", "coo-max", "fixed-concat-weighted"]
)
def test_every_framework(framework, variant, dtype):
    rng = seeded(variant)
    batch = random_batch(rng, variant, ROWS, padding_idx=-1)
    check_step(framework, make_table(rng, ROWS, 20, variant), batch, dtype)


@pytest.mark.parametrize("weight_type", FLOATS)
@pytest.mark.parametrize("variant", ["fixed-sum-weighted", "csr-sum-weighted", "coo-sum-weighted"])
def test_weights_of_another_type(backend, variant, weight_type):
    rng = seeded(variant, weight_type)
    batch = random_batch(rng, variant, ROWS)
    batch.weights = (batch.weights - 1).astype(numpy_type(weight_type))
    check_step(backend, make_table(rng, ROWS, 16), batch, "float16")


@pytest.mark.parametrize("variant", ["csr-mean-weighted", "coo-mean-weighted"])
def test_mean_with_weights_that_cancel(backend, variant):
    rng = seeded(variant)
    batch = random_batch(rng, variant, ROWS, bags=300, hotness=2)
    batch.weights = np.sign(batch.weights - 0.9)
    check_step(backend, make_table(rng, ROWS, 8), batch)


@pytest.mark.parametrize("index_type", ["int32", "int64"])
@pytest.mark.parametrize("cut_type", ["int32", "int64"])
@pytest.mark.parametrize(("variant", "cuts"), [("csr-mean", "offsets"), ("coo-mean", "bag_ids")])
def test_each_integer_type_on_its_own(backend, variant, cuts, cut_type, index_type):
    rng = seeded(variant)
    batch = random_batch(rng, variant, ROWS)
    batch.indices = batch.indices.astype(index_type)
    setattr(batch, cuts, getattr(batch, cuts).astype(cut_type))
    check_step(backend, make_table(rng, ROWS, 8), batch)


@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 1, 3, 1), (0, 3), (3, 0), (2, 0, 3)], ids=str)
@pytest.mark.parametrize("mode", ["sum", "mean", "max", "concat"])
def test_shapes_of_fixed_bags(backend, mode, shape):
    rng = seeded(shape)
    check_step(backend, make_table(rng, ROWS, 5), Batch(rng.integers(0, ROWS, shape), mode))


@pytest.mark.parametrize("shape", [(), (0,), (7,)], ids=str)
def test_concat_takes_fewer_than_two_axes(framework, shape):
    rng = seeded(shape)
    indices = np.asarray(rng.integers(0, ROWS, shape))
    check_step(framework, make_table(rng, ROWS, 5), Batch(indices, "concat"))


@pytest.mark.parametrize("covered", [(0, 20), (10, 45), (10, 20), (7, 7)], ids=str)
@pytest.mark.parametrize("variant", ["csr-sum-weighted", "csr-mean", "csr-max"])
def test_partial_offsets_ignore_the_rest(backend, variant, covered):
    rng = seeded(variant)
    batch = random_batch(rng, variant, ROWS, hotness=40)
    batch.offsets, batch.partial = batch.offsets[covered[0] : covered[1] + 1], True
    batch.indices[: batch.offsets[0]] = -7
    batch.indices[batch.offsets[-1] :] = 1 << 30
    check_step(backend, make_table(rng, ROWS, 8, variant), batch)
