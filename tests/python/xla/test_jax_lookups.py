"""Values and gradients of `cuembed.jax.embedding_bag`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.ops.batches import (
    Batch,
    counting_table,
    make_table,
    random_batch,
    seeded,
    small_integers,
)
from support.ops.checks import assert_matches, assert_rounded, assert_rows
from support.ops.reference import Reference
from support.targets import type_name
from support.xla.jax_calls import JAX_VARIANTS, arrays_of, custom_calls, lookup_for, with_gradients

from cuembed.jax import embedding_bag


def check(target, table, batch, dtype="float32", transform=jax.jit):
    reference = Reference(batch, table)
    gradient = small_integers(seeded(table.shape), (*batch.leading_shape, table.shape[1]), 4)
    arguments = target.put(table, dtype), *arrays_of(target, batch), target.put(gradient, dtype)
    out, table_grad, weights_grad = transform(with_gradients(lookup_for(batch)))(*arguments)
    exact = {"sums_are_exact": batch.mode != "mean"}
    assert_rounded(target, out, reference.forward(), dtype, **exact)
    assert_rounded(target, table_grad, reference.backward(gradient, len(table)), dtype, **exact)
    if batch.weights is not None:
        expected = reference.weights_grad(gradient)
        assert_rounded(target, weights_grad, expected, type_name(arguments[3]), **exact)
    plain = transform(lookup_for(batch))(*arguments[:4])
    assert_rounded(target, plain, reference.forward(), dtype, **exact)


@pytest.mark.parametrize("variant", JAX_VARIANTS)
@pytest.mark.parametrize(
    ("dtype", "width", "padding_idx"),
    [("float32", 32, None), ("float16", 50, -1), ("bfloat16", 7, 3)],
)
def test_against_the_reference(jax_target, variant, dtype, width, padding_idx):
    rng = seeded(variant, dtype)
    batch = random_batch(rng, variant, 60, padding_idx=padding_idx)
    check(jax_target, make_table(rng, 60, width, variant), batch, dtype)


@pytest.mark.parametrize("variant", ["fixed-sum", "csr-mean-weighted", "csr-max"])
def test_batches_of_many_chunks(jax_target, variant):
    rng = seeded(variant)
    batch = random_batch(rng, variant, 5000, bags=3000, hotness=20)
    check(jax_target, make_table(rng, 5000, 24, variant), batch)


def test_without_jit(jax_target):
    rng = seeded()
    batch = random_batch(rng, "csr-mean-weighted", 60)
    check(jax_target, make_table(rng, 60, 8), batch, transform=lambda function: function)
    with jax.disable_jit():
        check(jax_target, make_table(rng, 60, 8), batch)


@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_64_bit_types(jax_target, x64, index_type):
    rng = seeded()
    batch = random_batch(rng, "csr-mean-weighted", 60)
    batch.indices, batch.weights = batch.indices.astype(index_type), batch.weights.astype(float)
    check(jax_target, make_table(rng, 60, 8), batch, "float64")


@pytest.mark.parametrize(
    "batch",
    [
        Batch(np.array([1, 3]), "mean", np.array([0, 0, 2, 2])),
        Batch(np.zeros(0, int), "sum", np.array([0, 0, 0]), weights=np.zeros(0, np.float32)),
        Batch(np.zeros(0, int), "max", np.array([0])),
        Batch(np.zeros((3, 0), int), "mean"),
        Batch(np.zeros((0, 3), int), "sum"),
        Batch(np.array([[2, 4]]), "mean", weights=np.zeros((1, 2), np.float32)),
        Batch(np.array([99, 1, 2, 5, -7]), "sum", np.array([1, 2, 3]), partial=True),
        Batch(np.arange(24).reshape(2, 3, 4) % 6, "max"),
        Batch(np.array(4), "concat"),
    ],
    ids=lambda batch: f"{batch.mode}-{batch.indices.shape}",
)
def test_edge_cases(jax_target, batch):
    check(jax_target, counting_table(), batch)


@pytest.mark.parametrize("width", [3, 16])
def test_subnormal_float16_survives_the_flushing_of_xla(jax_target, width):
    check(jax_target, counting_table(width) * 2.0**-24, Batch(np.array([[1, 4]])), "float16")


def test_a_table_that_xla_transposes(jax_target):
    columns = jax_target.put(counting_table().T)
    out = jax.jit(lambda columns: embedding_bag(columns.T, [[1, 4]], mode="sum"))(columns)
    assert_rows(jax_target, out, [7])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16, np.uint32])
def test_other_integer_types(jax_target, dtype):
    largest = int(np.iinfo(dtype).max)
    indices, offsets = (jax_target.put(np.array(a, dtype)) for a in ([1, largest, 4], [0, 3]))
    table = jax_target.put(counting_table())
    assert_rows(
        jax_target, embedding_bag(table, indices, offsets, mode="sum", padding_idx=largest), [7]
    )


def test_lists_and_numpy_arrays(jax_target):
    table = jax_target.put(counting_table())
    out = embedding_bag(table, [1, 4], np.array([0, 2], np.uint64), mode="sum", weights=[2, 1])
    assert_rows(jax_target, out, [9])
    assert_rows(jax_target, embedding_bag(table, [], [0, 0], mode="sum"), [0])
    traced = jax.jit(lambda table, row: embedding_bag(table, [[row, 4]], mode="sum"))
    assert_rows(jax_target, traced(table, 1), [7])


def test_a_table_used_twice(jax_target):
    def loss(table):
        pooled = embedding_bag(table, [[1, 4]], mode="sum")
        return (pooled * embedding_bag(table, [4], mode="concat")).sum()

    grad = jax.jit(jax.grad(loss))(jax_target.put(counting_table()))
    assert_rows(jax_target, grad, [0, 5, 0, 0, 12, 0])


def test_only_the_wanted_gradients_are_computed(jax_target):
    def loss(table, weights):
        return jnp.sum(embedding_bag(table, [[1, 4]], mode="sum", weights=weights) ** 2)

    arguments = jax_target.put(counting_table()), jax_target.put([[1, 2]], "float32")
    assert custom_calls(loss, *arguments) == ["forward"]
    assert custom_calls(jax.grad(loss, 0), *arguments) == ["backward", "forward_and_transpose"]
    assert custom_calls(jax.grad(loss, 1), *arguments) == ["forward", "weights_grad"]
    assert_matches(jax_target.get(jax.grad(loss, 1)(*arguments)), [[192, 480]])


def test_there_is_no_host_callback(jax_target):
    batch = random_batch(seeded(), "csr-sum-weighted", 6)
    arguments = jax_target.put(counting_table()), *arrays_of(jax_target, batch)
    run = jax.jit(with_gradients(lookup_for(batch)))
    lowered = run.lower(*arguments, jax_target.put(np.ones((45, 4)), "float32"))
    assert lowered.as_text().count("custom_call") == lowered.as_text().count("call @cuembed_")
    compiled = lowered.compile().as_text()
    assert compiled.count('custom_call_target="cuembed_') == 3 and "conditional(" not in compiled
