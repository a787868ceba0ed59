"""`save` and `load` with JAX's table sets and optimizers."""

from collections import OrderedDict
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from support.ops.batches import seeded

import cuembed
from cuembed._checkpoint import arrays
from cuembed.jax import TableSet, embedding_bag, optim

SHAPES = {"user": (21, 7), "item": (9, 5)}
INDICES = np.array([[[1, 2]], [[8, 2]]])
assert_same = partial(jax.tree.map, np.testing.assert_array_equal)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def start(target, optimizer, shapes=SHAPES, seed=0, dtype="bfloat16"):
    named = {n: target.put(seeded(n, seed).normal(size=s), dtype) for n, s in shapes.items()}
    tables = TableSet(named, mode="sum", features=list(SHAPES))
    return tables, optimizer.init(tables)


@partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
def step(optimizer, tables, state):
    out, t = tables.forward(INDICES, return_transpose=True)
    return optimizer.step(tables, state, out, t)


@pytest.mark.parametrize("rule", [optim.SGD, optim.Adam, optim.RowwiseAdam])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(jax_target, path, rule, monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK_BYTES", 64)
    optimizer = rule(lambda count: 0.1 / (count + 1), seed=3)
    tables, state = step(optimizer, *step(optimizer, *start(jax_target, optimizer)))
    cuembed.save(path, tables, optimizer, state=state)
    like, like_state = start(jax_target, optimizer, seed=1)
    resumed = cuembed.load(path, like, optimizer, state=like_state)
    assert all(map(jax_target.owns, jax.tree.leaves(resumed)))
    assert_same(step(optimizer, *resumed), step(optimizer, tables, state))


def test_the_bits_do_not_depend_on_the_order_of_the_tables(jax_target, path):
    optimizer = optim.RowwiseAdam(0.1)
    saved = step(optimizer, *start(jax_target, optimizer))
    cuembed.save(path, saved[0], optimizer, state=saved[1])
    like, state = start(jax_target, optimizer, dict(reversed(SHAPES.items())), seed=1)
    resumed = cuembed.load(path, like, optimizer, state=state)
    assert list(resumed[0].tables) == ["item", "user"]
    (found, state), (expected, its) = (step(optimizer, *run) for run in (resumed, saved))
    assert_same((found.tables, state), (expected.tables, its))


@pytest.mark.parametrize(
    ("dtype", "seed", "warns"),
    [("bfloat16", 0, True), ("bfloat16", 3, False), ("float32", 0, False)],
)
def test_a_seed_that_would_round_otherwise_is_named(jax_target, path, caplog, dtype, seed, warns):
    tables, state = start(jax_target, earlier := optim.SGD(0.1, seed=3), dtype=dtype)
    cuembed.save(path, tables, earlier, state=state)
    cuembed.load(path, tables, optim.SGD(0.1, seed=seed), state=state)
    assert ("seed=3" in caplog.text) == warns


def test_the_file_is_that_of_the_other_optimizers(jax_target, path):
    optimizer = optim.RowwiseAdam(0.1, seed=3)
    tables, state = step(optimizer, *start(jax_target, optimizer, dtype="float32"))
    cuembed.save(path, tables, optimizer, state=state)
    host = cuembed.TableSet({n: np.empty(SHAPES[n], "f4") for n in ("item", "user")}, mode="sum")
    cuembed.load(path, host, core := cuembed.optim.RowwiseAdam(host, 0.1))
    found = core.state_dict()
    assert (found["step"], found["seed"]) == (1, 3)
    assert np.flatnonzero(found["item.row_exp_avg_sq"]).tolist() == [2, 8]
    assert np.flatnonzero(found["user.exp_avg"].any(axis=1)).tolist() == [1, 2]
    cuembed.save(path, host, core)
    shapes = jax.eval_shape(lambda: (tables, state))
    assert_same(cuembed.load(path, shapes[0], optimizer, state=shapes[1]), (tables, state))


def test_a_changed_model_starts_warm(jax_target, path):
    optimizer = optim.Ftrl(0.1)
    old = step(optimizer, *start(jax_target, optimizer, dtype="float32"))
    cuembed.save(path, old[0], optimizer, state=old[1])
    grown = {"user": (30, 7), "new": (2, 2), "item": (9, 5)}
    fresh, state = start(jax_target, optimizer, grown, seed=1, dtype="float32")
    *new, report = cuembed.load(path, fresh, optimizer, state=state, partial=True)
    assert (report.loaded, report.left) == ({"user": 21, "item": 9}, ["new"])
    found, expected = (step(optimizer, *run)[0].tables for run in (new, old))
    assert_same(found["user"], jnp.vstack([expected["user"], fresh.tables["user"][21:]]))
    assert_same((found["new"], found["item"]), (fresh.tables["new"], expected["item"]))


def test_a_lone_table(jax_target, path):
    optimizer, table = optim.Adagrad(0.5), jax_target.put(np.ones((3, 3)), "float32")
    out, t = embedding_bag(table, [[1]], mode="sum", return_transpose=True)
    trained = optimizer.step(table, optimizer.init(table), out, t)
    cuembed.save(path, trained[0], optimizer, state=trained[1])
    assert_same(cuembed.load(path, table, optimizer, state=optimizer.init(table)), trained)
    with pytest.raises(TypeError, match="with state= from its init or step"):
        cuembed.save(path, table, optimizer)
    with pytest.raises(ValueError, match="state holds"):
        cuembed.save(path, table, optim.Adam(1), state=trained[1])


def test_a_models_sets_are_named_by_their_paths(jax_target, path):
    optax = pytest.importorskip("optax")
    optimizer = optim.Combined(adam := optim.Adam(0.1), optax.adam(0.1))
    (a, _), (b, stepped) = start(jax_target, adam), step(adam, *start(jax_target, adam, seed=1))
    params = {"left": {"bags": a}, "right": b, "bias": jnp.ones(2)}
    state = optimizer.init(params)
    state = state._replace(tables=(state.tables[0], stepped))
    cuembed.save(path, params, optimizer, state=state)
    with safetensors.safe_open(path, "numpy") as file:
        assert {"left.bags.user", "right.item"} < set(file.keys())
    blank = jax.tree.map(jnp.zeros_like, params) | {"bias": params["bias"]}
    assert_same(cuembed.load(path, blank, optimizer, state=optimizer.init(blank)), (params, state))
    assert_same(cuembed.load(path, blank), (params, None))
    blank = OrderedDict(reversed(blank.items()))
    loaded, its = cuembed.load(path, blank, optimizer, state=optimizer.init(blank))
    assert_same((dict(loaded), its.tables), (params, state.tables))
