"""`cuembed.jax.TableSet`. Its reference is `cuembed.TableSet` on NumPy arrays."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.ops.batches import seeded, small_integers
from support.optim.rules import RULES
from support.targets import numpy_type
from support.xla.jax_calls import copies, custom_calls, reported

import cuembed
from cuembed.jax import TableSet, embedding_bag, optim

# The names are out of order, since JAX sorts the keys of a dict.
SHAPES = {"user": (31, 7), "item": (20, 4), "idle": (5, 3)}
FEATURES = ["item", "user", "item"]
BATCH = 6
SETS = {
    "sum": {"mode": "sum"},
    "modes": {"mode": ["mean", "max", "sum"]},
    "padded": {"mode": "mean", "padding_idx": {"item": 2, "user": -1}},
    "concat": {"mode": "concat", "features": ["item", "item", "item"]},
}


def both_sets(target, types=("float32",) * 3, **options):
    host = {
        name: small_integers(seeded(name), shape).astype(numpy_type(dtype))
        for (name, shape), dtype in zip(SHAPES.items(), types, strict=True)
    }
    options = {"features": FEATURES, **options}
    own = {name: target.put(table.copy()) for name, table in host.items()}
    # The noise of stochastic rounding depends on a table's position, which in JAX is by name.
    host = dict(sorted(host.items()))
    return TableSet(own, **options), cuembed.TableSet(host, **options)


def batch_of(layout, seed=0):
    rng = seeded(layout, seed)
    if layout == "fixed":
        return rng.integers(0, 20, (3, BATCH, 2), np.int32), None
    offsets = np.concatenate([[0], np.cumsum(rng.integers(0, 4, 3 * BATCH))]).astype(np.int32)
    return rng.integers(0, 20, offsets[-1], np.int32), offsets


def assert_close(target, found, expected):
    """A GPU adds in another order. The CPU runs the very code of the reference."""
    assert found.dtype == expected.dtype
    allowed = 32 * float(jnp.finfo(found.dtype).eps) if target.on_gpu else 0
    np.testing.assert_allclose(target.get(found), expected.astype(float), allowed, allowed)


@pytest.mark.parametrize("layout", ["fixed", "csr"])
@pytest.mark.parametrize("kind", SETS)
def test_the_output_and_the_dense_gradients(jax_target, kind, layout):
    tables, reference = both_sets(jax_target, **SETS[kind])
    bags = batch_of(layout)
    expected, t = reference.forward(*bags, return_transpose=True)
    gradient = small_integers(seeded(kind), expected.shape).astype(np.float32)

    @jax.jit
    def run(tables, bags):
        out, pull_back = jax.vjp(lambda own: own.forward(*bags), tables)
        return tables.forward(*bags), out, *pull_back(gradient)

    served, out, grads = run(tables, bags)
    assert_close(jax_target, served, expected)
    assert_close(jax_target, out, expected)
    assert list(grads.tables) == list(SHAPES)
    for name, grad in reference.backward(gradient, t).items():
        assert_close(jax_target, grads.tables[name], grad)


def test_the_weights_gradient_is_that_of_separate_lookups(jax_target):
    tables, _ = both_sets(jax_target, mode=["sum", "mean", "sum"])
    indices = batch_of("fixed")[0]
    weights = jax_target.put(seeded(1).random(indices.shape) + 1, "float32")

    def apart(weights):
        outs = [
            embedding_bag(tables.tables[name], indices[f], mode=mode, weights=weights[f])
            for f, (name, mode) in enumerate(zip(FEATURES, ["sum", "mean", "sum"], strict=True))
        ]
        return jnp.sum(jnp.hstack(outs) ** 2)

    found = jax.grad(lambda own: jnp.sum(tables.forward(indices, weights=own) ** 2))(weights)
    np.testing.assert_allclose(found, jax.grad(apart)(weights), rtol=1e-4, atol=1e-3)


def train(optimizer, tables, state, bags, gradient):
    _, t = tables.forward(*bags, return_transpose=True)
    return optimizer.step(tables, state, gradient, t)


@pytest.mark.parametrize(
    ("rule", "kind", "types"),
    [
        *((rule, "sum", ["float32"] * 3) for rule in RULES),
        *(("adam", kind, ["float32"] * 3) for kind in list(SETS)[1:]),
        ("adam", "sum", ["bfloat16"] * 3),
        ("adam", "sum", ["float16", "float32", "bfloat16"]),
    ],
)
def test_a_shared_table_gets_one_update_in_place(jax_target, rule, kind, types):
    tables, host = both_sets(jax_target, types, **SETS[kind])
    name, options = RULES[rule]
    reference = getattr(cuembed.optim, name)(host, 0.25, seed=5, **options)
    optimizer = getattr(optim, name)(0.25, seed=5, **options)
    state, (indices, offsets) = optimizer.init(tables), batch_of("csr")
    step = jax.jit(partial(train, optimizer), donate_argnums=(0, 1))
    addresses = [table.unsafe_buffer_pointer() for table in jax.tree.leaves(tables)]
    for number in range(3):
        bags = seeded(number).permutation(indices), offsets
        out, t = host.forward(*bags, return_transpose=True)
        gradient = small_integers(seeded(number), out.shape).astype(out.dtype)
        reference.step(gradient, t)
        tables, state = step(tables, state, bags, gradient)
    for name, table in host.tables.items():
        assert_close(jax_target, tables.tables[name], table)
    assert state.step == 3
    assert copies(step.lower(tables, state, bags, gradient).compile(), *SHAPES.values()) == []
    if jax_target.on_gpu:
        assert [table.unsafe_buffer_pointer() for table in jax.tree.leaves(tables)] == addresses


def test_the_tables_of_a_list_round_by_their_positions(jax_target):
    host = [np.ones((1, 16), np.float16) for _ in range(11)]
    tables = TableSet([jax_target.put(own.copy()) for own in host], mode="sum")
    reference, optimizer = cuembed.TableSet(host, mode="sum"), optim.SGD(1e-4)
    indices = np.zeros((11, 1, 1), np.int32)
    out, t = reference.forward(indices, return_transpose=True)
    cuembed.optim.SGD(reference, 1e-4).step(out, t)
    tables, _ = train(optimizer, tables, optimizer.init(tables), (indices,), out)
    assert_close(jax_target, jnp.vstack(jax.tree.leaves(tables)), np.vstack(host))


def test_a_step_is_two_calls_for_any_number_of_tables(jax_target):
    tables = TableSet([jax_target.put(np.ones((9, 2)), "float32")] * 40, mode="sum")
    optimizer, bags = optim.Adam(1), (np.zeros((40, 3, 1), np.int32),)
    arguments = tables, optimizer.init(tables), bags, np.ones((3, 80), np.float32)
    assert custom_calls(partial(train, optimizer), *arguments) == ["forward_and_transpose", "step"]


@pytest.mark.parametrize(
    ("kind", "layout"), [("modes", "fixed"), ("sum", "csr"), ("concat", "fixed")]
)
def test_vmap_and_its_gradient(jax_target, kind, layout):
    tables, _ = both_sets(jax_target, **SETS[kind])
    indices, offsets = batch_of(layout)
    examples = np.stack([indices, (indices + 1) % 20])

    def mapped(tables):
        return jax.vmap(lambda own: tables.forward(own, offsets))(examples)

    def looped(tables):
        return jnp.stack([tables.forward(own, offsets) for own in examples])

    np.testing.assert_array_equal(mapped(tables), looped(tables))
    grads = [jax.grad(lambda own, f=f: f(own).sum())(tables) for f in (mapped, looped)]
    jax.tree.map(np.testing.assert_array_equal, *grads)


def test_offsets_may_leave_indices_out(jax_target):
    tables, reference = both_sets(jax_target, mode="sum")
    indices, offsets = batch_of("csr")
    out = tables.forward(np.append(indices, [999, 999]), offsets, partial=True)
    assert_close(jax_target, out, reference.forward(indices, offsets))


@pytest.mark.parametrize("layout", ["fixed", "csr"])
@pytest.mark.parametrize("kind", ["sum", "padded", "concat"])
def test_a_bad_index_is_absent_and_updates_nothing(jax_target, kind, layout):
    tables, reference = both_sets(jax_target, **SETS[kind])
    indices, offsets = batch_of(layout)
    optimizer = optim.SGD(1)

    @partial(jax.jit, donate_argnums=0)
    def step(tables, indices):
        out, t = tables.forward(indices, offsets, return_transpose=True)
        return out, *optimizer.step(tables, optimizer.init(tables), jnp.ones_like(out), t)

    # The table of feature 1 has this row, but not that of feature 2.
    indices.flat[-1] = 25
    with reported(f"index 25 at position {indices.size - 1}, of feature 2,"):
        out, tables, state = jax.block_until_ready(step(tables, indices))
    indices.flat[-1] = 2 if kind == "padded" else -1
    padding = {} if kind == "padded" else {"padding_idx": -1}
    assert_close(jax_target, out, reference.forward(indices, offsets, **padding))
    for name, table in reference.tables.items():
        np.testing.assert_array_equal(tables.tables[name], table)
    assert state.step == 0


def test_bad_offsets_update_nothing(jax_target):
    tables, reference = both_sets(jax_target, mode="sum")
    (indices, offsets), optimizer = batch_of("csr"), optim.SGD(1)
    offsets[BATCH] = 10**6
    with reported("offset"):
        arguments = optimizer.init(tables), (indices, offsets), np.ones((BATCH, 15), np.float32)
        tables, _ = jax.block_until_ready(train(optimizer, tables, *arguments))
    np.testing.assert_array_equal(tables.tables["item"], reference.tables["item"])


def test_a_set_is_a_pytree_that_can_be_pickled():
    tables = TableSet({"b": np.ones((2, 1), np.float32), "a": np.zeros((2, 2))}, mode="sum")
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tables)]
    assert paths == ["['b']", "['a']"]
    again = pickle.loads(pickle.dumps(jax.tree.map(lambda table: table + 1, tables)))
    assert again.forward([[0], [1]]).tolist() == [[2, 1, 1]]


def test_bad_arguments_are_named():
    a, b = jnp.ones((4, 2)), jnp.ones((3, 1))
    tables, optimizer = TableSet({"a": a, "b": b}, mode="sum"), optim.Adam(1)
    padded = TableSet([a], mode="sum", padding_idx=[0])
    out, t = tables.forward([[0], [1]], return_transpose=True)
    for error, message, call in [
        (TypeError, "TableSet: 'a': table has type list", lambda: TableSet({"a": []}, mode="sum")),
        (ValueError, "mode is 'avg'", lambda: TableSet([a], mode="avg")),
        (ValueError, "names table 'c'", lambda: TableSet([a], mode="sum", features=["c"])),
        (ValueError, "features is empty", lambda: TableSet([a], mode="sum", features=[])),
        (ValueError, "have one width", lambda: TableSet([a, b], mode="concat")),
        (ValueError, "3 bags, which is no multiple", lambda: tables.forward([[0], [0], [0]])),
        (ValueError, r"expected \(2, batch, hotness\)", lambda: tables.forward([[[0], [0]]])),
        (ValueError, "their own padding_idx", lambda: padded.forward([[0]], padding_idx=1)),
        (ValueError, "state holds", lambda: optimizer.step(tables, optimizer.init(a), out, t)),
        (ValueError, "made for a set of", lambda: optimizer.step(a, optimizer.init(a), out, t)),
    ]:
        with pytest.raises(error, match=message):
            call()
