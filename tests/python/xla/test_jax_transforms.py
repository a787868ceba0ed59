"""`cuembed.jax.embedding_bag` under JAX's transformations, against the same in plain JAX."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.ops.batches import counting_table, seeded, small_integers
from support.ops.checks import assert_rows
from support.xla.jax_calls import custom_calls

from cuembed.jax import embedding_bag

EXAMPLES, ROWS, WIDTH, BAGS, HOTNESS = 3, 11, 6, 4, 5


def ours(table, indices, weights, offsets=None):
    is_ragged = offsets is not None
    return embedding_bag(table, indices, offsets, mode="sum", weights=weights, partial=is_ragged)


def plain(table, indices, weights, offsets=None):
    terms = table[indices] * weights[..., None]
    if offsets is None:
        return terms.sum(axis=-2)
    positions = jnp.arange(len(indices))
    members = (offsets[:-1, None] <= positions) & (positions < offsets[1:, None])
    return jnp.where(members[..., None], terms, 0).sum(axis=1)


def examples(target, is_ragged=False):
    """Tables, indices, weights and maybe offsets, each with a leading axis. Sums are exact."""
    rng = seeded(is_ragged)
    shape = (EXAMPLES, BAGS * HOTNESS) if is_ragged else (EXAMPLES, BAGS, HOTNESS)
    arrays = [
        small_integers(rng, (EXAMPLES, ROWS, WIDTH), 3).astype(np.float32),
        rng.integers(0, ROWS, shape),
        small_integers(rng, shape, 2).astype(np.float32),
    ]
    if is_ragged:
        arrays.append(np.sort(rng.integers(0, shape[1] + 1, (EXAMPLES, BAGS + 1))))
    return [target.put(array) for array in arrays]


def gradients(function):
    """Of the table and the weights, for a loss whose gradient differs everywhere."""
    return jax.value_and_grad(lambda *arrays: jnp.sum(function(*arrays) ** 2), argnums=(0, 2))


def assert_same(program, *arrays):
    """`program(lookup)` gives the same with both lookups."""
    got, expected = (jax.jit(program(lookup))(*arrays) for lookup in (ours, plain))
    jax.tree.map(partial(np.testing.assert_array_equal, strict=True), got, expected)


def only_mapped(arrays, axes):
    return [
        a[0] if axis is None else jnp.moveaxis(a, 0, axis)
        for a, axis in zip(arrays, axes, strict=True)
    ]


FIXED_AXES = [axes for axes in itertools.product([None, 0], repeat=3) if 0 in axes]
RAGGED_AXES = [(None, 0, 0, 0), (None, 1, None, None), (None, None, None, 1), (0, 0, 0, 0)]


@pytest.mark.parametrize("axes", [*FIXED_AXES, (2, 1, 2), (None, 2, 1), *RAGGED_AXES], ids=str)
def test_vmap_inside_and_outside_grad(jax_target, axes):
    def program(lookup):
        mapped = partial(jax.vmap, in_axes=axes)
        orders = mapped(lookup), gradients(mapped(lookup)), mapped(gradients(lookup))
        return lambda *arrays: [run(*arrays) for run in orders]

    assert_same(program, *only_mapped(examples(jax_target, len(axes) == 4), axes))


@pytest.mark.parametrize("is_ragged", [False, True])
def test_nested_vmap(jax_target, is_ragged):
    table, *bags = examples(jax_target, is_ragged)
    mapped = partial(jax.vmap, in_axes=(None, *[0] * len(bags)))
    pairs = [jnp.stack([array, array[::-1]]) for array in bags]
    assert_same(lambda lookup: gradients(mapped(jax.jit(mapped(lookup)))), table[0], *pairs)


@pytest.mark.parametrize("is_ragged", [False, True])
def test_vmap_over_no_examples(jax_target, is_ragged):
    table, *bags = examples(jax_target, is_ragged)
    mapped = partial(jax.vmap, in_axes=(None, *[0] * len(bags)))
    assert_same(lambda lookup: gradients(mapped(lookup)), table[0], *(a[:0] for a in bags))


@pytest.mark.parametrize("is_ragged", [False, True])
def test_examples_of_one_table_share_one_backward(jax_target, is_ragged):
    table, *bags = examples(jax_target, is_ragged)
    run = gradients(jax.vmap(ours, (None, *[0] * len(bags))))
    assert "while" not in jax.jit(run).lower(table[0], *bags).as_text()
    assert custom_calls(run, table[0], *bags).count("backward") == 1


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_what_lies_between_the_examples_bags_is_never_read(jax_target, mode):
    def loss(table, indices, offsets):
        look_up = partial(embedding_bag, table, mode=mode, partial=True)
        out = jax.vmap(look_up)(indices, offsets)
        return out.sum(), out

    table = counting_table()
    table[0] = np.nan
    indices, offsets = jax_target.put([[1, 3, 99], [-5, 5, 99]]), jax_target.put([[0, 2], [1, 2]])
    grad, out = jax.grad(loss, has_aux=True)(jax_target.put(table), indices, offsets)
    assert_rows(jax_target, out, [[3], [6]] if mode == "mean" else [[4], [6]])
    assert_rows(jax_target, grad, [0, 0.5, 0, 0.5, 0, 1] if mode == "mean" else [0, 0, 0, 1, 0, 1])


@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize("wrap", [lambda body: body, jax.checkpoint], ids=["saved", "checkpoint"])
def test_grad_of_scan(jax_target, is_ragged, wrap):
    def program(lookup):
        def run(table, *bags):
            def body(total, batch):
                total = total + lookup(table, *batch)
                return total, total

            return jax.lax.scan(wrap(body), jnp.zeros((BAGS, WIDTH)), bags)[1]

        return gradients(run)

    table, *bags = examples(jax_target, is_ragged)
    assert_same(program, table[0], *bags)


def test_grad_of_cond(jax_target):
    def program(lookup):
        def run(table, indices, weights, takes_first):
            branches = (lambda: lookup(table, indices, weights)), (lambda: table[:BAGS])
            return jax.lax.cond(takes_first, *branches)

        return lambda *arrays: [gradients(run)(*arrays, arrays[1].sum() > n) for n in (0, 999)]

    assert_same(program, *(array[0] for array in examples(jax_target)))


def test_jacrev(jax_target):
    assert_same(partial(jax.jacrev, argnums=(0, 2)), *(a[0] for a in examples(jax_target)))


def test_forward_mode_is_refused(jax_target):
    table = jax_target.put(counting_table())
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(partial(embedding_bag, indices=[[1]], mode="sum"), [table], [table])


def test_a_transpose_beside_the_gradient(jax_target):
    def loss(table):
        out, t = embedding_bag(table, [[1, 4]], mode="mean", return_transpose=True)
        return out.sum(), t

    grad, t = jax.grad(loss, has_aux=True)(jax_target.put(counting_table()))
    assert_rows(jax_target, grad, [0, 0.5, 0, 0, 0.5, 0])
    assert repr(t) == "<cuembed.jax.Transposed of 2 indices>"
