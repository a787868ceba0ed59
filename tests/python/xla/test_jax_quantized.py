"""Quantized tables in `cuembed.jax`. The reference is `cuembed.forward` on NumPy arrays."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.ops.batches import random_batch, seeded
from support.tables.packing import random_packed
from support.targets import NumPy
from support.xla.jax_calls import arrays_of, custom_calls, lookup_for, reported

import cuembed
from cuembed.jax import TableSet, embedding_bag, optim

pool = partial(embedding_bag, mode="sum")


def twins(target, format="int8", width=4, seed=0):
    """Their sums are exact."""
    packed = random_packed(seeded(format, seed), format, 20, width)
    return [
        cuembed.QuantizedTable(own, format, width=width) for own in (target.put(packed), packed)
    ]


@pytest.mark.parametrize(
    ("format", "width", "variant"),
    [
        ("int8", 16, "csr-sum-weighted"),
        ("int4", 7, "fixed-max"),
        ("fp8_e4m3", 3, "csr-mean"),
        ("fp8_e5m2", 8, "fixed-concat"),
    ],
)
def test_a_lookup_under_jit(jax_target, format, width, variant):
    table, host = twins(jax_target, format, width)
    batch = random_batch(seeded(variant), variant, 20, padding_idx=-1)
    found = jax.jit(lookup_for(batch))(table, *arrays_of(jax_target, batch))
    assert found.dtype == np.float32
    expected = cuembed.forward(host, **batch.on(NumPy()))
    np.testing.assert_allclose(jax_target.get(found), expected, rtol=1e-6)


def test_a_set_mixes_formats_and_floats_in_one_call(jax_target):
    pairs = [twins(jax_target, "int4", 5), twins(jax_target, "int8", 8)]
    floats = np.arange(60, dtype=np.float16).reshape(20, 3)
    pairs.append([jax_target.put(floats), floats])
    options = {"mode": ["sum", "max", "sum", "sum"], "features": [0, 1, 2, 0]}
    ours, reference = zip(*pairs, strict=True)
    tables, indices = TableSet(ours, **options), seeded().integers(0, 20, (4, 6, 2), np.int32)
    found = jax.jit(TableSet.forward)(tables, jax_target.put(indices))
    assert found.dtype == np.float32
    expected = cuembed.TableSet(reference, **options).forward(indices)
    np.testing.assert_array_equal(jax_target.get(found), expected)
    assert custom_calls(TableSet.forward, tables, indices) == ["forward"]


def test_vmap_over_examples_and_over_tables(jax_target):
    (first, first_host), (second, second_host) = twins(jax_target), twins(jax_target, seed=1)
    indices, offsets = np.array([[1, 2, 3], [4, 4, 0]], np.int32), np.array([0, 1, 3], np.int32)
    found = jax.vmap(pool, (None, 0, None))(first, jax_target.put(indices), offsets)
    expected = [cuembed.forward(first_host, own, offsets, mode="sum") for own in indices]
    np.testing.assert_array_equal(found, expected)
    both = jax.tree.map(lambda *rows: jnp.stack(rows), first, second)
    expected = [cuembed.forward(own, indices, mode="sum") for own in (first_host, second_host)]
    np.testing.assert_array_equal(jax.vmap(pool, (0, None))(both, indices), expected)


def test_a_layer_above_the_lookup_trains(jax_target):
    table, host = twins(jax_target)
    gradient = jax.grad(lambda layer, own: (pool(own, [[1, 2]]) @ layer).sum())(jnp.ones(4), table)
    np.testing.assert_array_equal(gradient, cuembed.forward(host, [[1, 2]], mode="sum")[0])


def test_every_way_to_a_gradient_is_refused(jax_target):
    table, bags = twins(jax_target)[0], [[1, 2]]

    def through_set(floats):
        return TableSet([table, floats], mode="sum").forward([[1], [2]]).sum()

    tables = TableSet([table], mode="sum")
    for call in (
        lambda: pool(table, bags, return_transpose=True),
        lambda: jax.grad(lambda weights: pool(table, bags, weights=weights).sum())(
            jnp.ones((1, 2))
        ),
        lambda: jax.grad(through_set)(jnp.ones((3, 2))),
        lambda: cuembed.jax.value_and_grad(lambda own: own.forward(bags).sum())(tables),
        lambda: optim.Adam(0.1).init(table),
        lambda: optim.SGD(0.1).init(tables),
    ):
        with pytest.raises(TypeError, match="quantized table is only for lookups"):
            call()
    with pytest.raises(TypeError, match=r"grad requires real.*uint8"):
        jax.grad(lambda own: pool(own, bags).sum())(table)


def test_bad_input(jax_target):
    table = twins(jax_target)[0]
    with reported("index 20 at position 1"):
        pool(table, [[1, 20]]).block_until_ready()
    with pytest.raises(ValueError, match=r"data is float32\[20, 12\], expected uint8\[rows, 12\]"):
        pool(jax.tree.map(lambda rows: rows.astype(np.float32), table), [[1]])
    with pytest.raises(TypeError, match="does not take a CachedTable"):
        pool(cuembed.CachedTable(np.ones((2, 2)), 1, "cpu"), [[1]])


def test_a_set_is_saved_and_loaded(jax_target, tmp_path):
    saved, other = (
        TableSet({"b": twins(jax_target, "int4", 5, seed)[0], "a": jnp.ones((2, 2))}, mode="sum")
        for seed in (0, 1)
    )
    cuembed.save(tmp_path / "file", saved)
    table = cuembed.load(tmp_path / "file", other)[0].tables["b"]
    assert (table.format, table.shape) == ("int4", (20, 5))
    assert jax_target.owns(table.data)
    np.testing.assert_array_equal(table.data, saved.tables["b"].data)


def test_tables_of_raw_ids_are_refused():
    dynamic = cuembed.DynamicTable(4)
    small = cuembed.quantize(dynamic, "int8")
    for call in (
        lambda: pool(dynamic, [[1]]),
        lambda: TableSet([dynamic], mode="sum"),
        lambda: optim.SGD(0.1).init(dynamic),
        lambda: pool(small, [[1]]),
        lambda: jax.jit(pool)(small, jnp.array([[1]])),
    ):
        with pytest.raises(TypeError, match="DynamicTable"):
            call()
