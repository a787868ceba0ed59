"""Whole models: `value_and_grad`, `Combined`, and the Flax module beside Optax."""

from collections import namedtuple
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.ops.batches import seeded
from support.xla.jax_calls import copies, custom_calls

import cuembed.jax
from cuembed.jax import TableSet, optim

flax = pytest.importorskip("flax")
optax = pytest.importorskip("optax")

from flax import linen, nnx  # noqa: E402

from cuembed.jax.flax import EmbeddingBagCollection  # noqa: E402

SHAPES = {"user": (53, 4), "item": (41, 6)}
FEATURES = {"user": "user", "item": "item", "history": "item"}
MODES = {"user": "sum", "item": "sum", "history": "mean"}
RATE = 0.1


class Model(linen.Module):
    @linen.compact
    def __call__(self, ids):
        bags = EmbeddingBagCollection(SHAPES, MODES, FEATURES, padding_idx=-1, name="bags")
        importance = self.param("importance", linen.initializers.ones, 3)
        weights = {"history": jnp.broadcast_to(importance, ids["history"].shape)}
        return linen.Dense(1, name="head")(jnp.hstack(list(bags(ids, weights).values())))


def loss(params, ids):
    return jnp.mean((Model().apply({"params": params}, ids) - 1) ** 2)


def plain_loss(params, ids):
    user, item = params["bags"]["table_set"].tables.values()
    weights = (params["importance"] * (ids["history"] >= 0))[..., None]
    history = (item[ids["history"]] * weights).sum(1) / weights.sum(1)
    rows = jnp.hstack([user[ids["user"]], item[ids["item"]], history])
    return jnp.mean((rows @ params["head"]["kernel"] + params["head"]["bias"] - 1) ** 2)


def batch(seed):
    rng = seeded(seed)
    history = rng.integers(0, 9, (8, 3), np.int32)
    history[::2, -1] = -1
    user, item = rng.integers(0, 9, (2, 8), np.int32)
    return {"user": user, "item": item, "history": history}


# A compiled program is kept with its function, so the tests share this one.
init = jax.jit(Model().init)


@pytest.fixture
def params(jax_target):
    with jax.default_device(jax_target.device), jax.default_matmul_precision("highest"):
        yield init(jax.random.key(0), batch(0))["params"]


def trainer(optimizer, loss=loss):
    def train(params, state, ids):
        value, grads = cuembed.jax.value_and_grad(loss)(params, ids)
        return value, *optimizer.step(params, state, grads)

    return train


def assert_trees_close(found, expected):
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6), found, expected)


def test_it_trains_as_plain_jax_does_with_optax_alone(params):
    """Adagrad leaves rows without a gradient alone, so there the two ways agree."""
    plain = optax.adagrad(RATE, initial_accumulator_value=0.1, eps=0)
    optimizer = optim.Combined(optim.Adagrad(RATE, eps=0, initial_accumulator_value=0.1), plain)
    expected = jax.tree.map(jnp.copy, params)
    state, plain_state = optimizer.init(params), plain.init(expected)
    train = jax.jit(trainer(optimizer), donate_argnums=(0, 1))
    plain_grads = jax.jit(jax.value_and_grad(plain_loss))
    for ids in map(batch, range(4)):
        value, params, state = train(params, state, ids)
        plain_value, grads = plain_grads(expected, ids)
        updates, plain_state = plain.update(grads, plain_state)
        expected = optax.apply_updates(expected, updates)
        assert_trees_close((value, params), (plain_value, expected))
    assert state.tables[0].step == 4


def test_a_step_has_no_copy_and_no_dense_gradient_of_a_table(params):
    optimizer = optim.Combined(optim.Adam(RATE), optax.adam(RATE))
    arguments = params, optimizer.init(params), batch(0)
    calls = custom_calls(trainer(optimizer), *arguments)
    assert calls == ["forward_and_transpose", "step", "weights_grad"]
    compiled = jax.jit(trainer(optimizer), donate_argnums=(0, 1)).lower(*arguments).compile()
    assert copies(compiled, *SHAPES.values(), arguments[1].tables[0].moments.shape) == []


def test_it_runs_without_jit_and_inside_scan(params):
    optimizer = optim.Combined(optim.SGD(RATE), optax.sgd(RATE))
    train, carry = trainer(optimizer), (params, optimizer.init(params))
    batches = jax.tree.map(lambda *each: np.stack(each), batch(0), batch(1))
    scanned, _ = jax.lax.scan(lambda own, ids: (train(*own, ids)[1:], None), carry, batches)
    assert_trees_close(train(*train(*carry, batch(0))[1:], batch(1))[1:], scanned)


def test_a_module_with_other_features_takes_the_same_parameters(params):
    bags, ids = params["bags"], batch(0)
    user, item = bags["table_set"].tables.values()
    other = EmbeddingBagCollection(SHAPES, "max", {"history": "item", "user": "user"})
    ids["history"] = ids["item"]
    expected = {"history": item[ids["item"]], "user": user[ids["user"]]}
    assert_trees_close(other.apply({"params": bags}, ids), expected)

    optimizer = optim.Combined(optim.SGD(1), optax.sgd(1))
    train = trainer(optimizer, lambda own, ids: other.apply({"params": own}, ids)["history"].sum())
    trained = jax.jit(train)(bags, optimizer.init(bags), ids)[1]["table_set"].tables
    assert_trees_close(trained, {"user": user, "item": item.at[ids["item"]].add(-1)})
    renamed = EmbeddingBagCollection({"who": SHAPES["user"], "item": SHAPES["item"]}, "sum")
    with pytest.raises(ValueError, match="other tables"):
        renamed.apply({"params": bags}, ids)


@pytest.mark.parametrize("rows", [4, 6])
def test_parameters_fit_tables_by_name_in_any_order(rows):
    shapes, ids = {"u": (4, 2), "i": (rows, 2)}, {"u": np.array([1, 2]), "i": np.array([1, 2])}
    module = partial(EmbeddingBagCollection, mode="sum", padding_idx={"u": 1})
    expected, variables = module(shapes).init_with_output(jax.random.key(0), ids)
    assert_trees_close(module(dict(reversed(shapes.items()))).apply(variables, ids), expected)


def test_parameters_whose_shapes_fit_only_by_position_are_refused(params):
    swapped = EmbeddingBagCollection({"item": SHAPES["user"], "user": SHAPES["item"]}, "sum")
    with pytest.raises(flax.errors.ScopeParamShapeError):
        swapped.apply({"params": params["bags"]}, batch(0))


def test_flax_tabulates_the_model():
    assert "float32[53,4]" in Model().tabulate(
        jax.random.key(0), batch(0), console_kwargs={"width": 200, "color_system": None}
    )


def test_jax_grad_gives_dense_gradients(params):
    assert_trees_close(*(jax.jit(jax.grad(own))(params, batch(0)) for own in (loss, plain_loss)))


IDS = np.array([[0, 1]])
LOST_GRADIENTS = {
    "two lookups": lambda own: own.forward(IDS) * own.forward(IDS),
    "a direct use": lambda own: own.forward(IDS) @ own.tables["a"].T,
    "a penalty": lambda own: own.forward(IDS) + optax.tree.norm(own),
    "changed tables": lambda own: jax.tree.map(lambda table: 2 * table, own).forward(IDS),
    "inner jit": lambda own: jax.jit(lambda: own.forward(IDS))(),
    "inner vmap": lambda own: jax.vmap(own.forward)(IDS[None]),
    "checkpoint": lambda own: jax.checkpoint(lambda its: its.forward(IDS))(own),
}


@pytest.mark.parametrize("use", LOST_GRADIENTS)
def test_a_gradient_that_the_update_would_lose_is_refused(use):
    tables = TableSet({"a": jnp.ones((3, 2))}, mode="sum")
    differentiate = cuembed.jax.value_and_grad(lambda own: LOST_GRADIENTS[use](own).sum())
    for call in (differentiate, jax.jit(lambda own: differentiate(own)[0])):
        with pytest.raises(ValueError, match="table 'a' has a gradient that one update"):
            call(tables)


def test_a_set_may_be_read_without_a_gradient_or_not_at_all():
    params = {name: TableSet([jnp.ones((3, 1))], mode="sum") for name in ("used", "idle")}

    def loss(own):
        teacher = jax.lax.stop_gradient(own["used"]).forward(IDS)
        return (own["used"].forward(IDS) * teacher).sum(), 3

    (value, aux), grads = cuembed.jax.value_and_grad(loss, has_aux=True)(params)
    optimizer = optim.Combined(optim.SGD(1), optax.sgd(1))
    params, _ = optimizer.step(params, optimizer.init(params), grads)
    assert (value, aux) == (4, 3)
    assert [own.tables["0"][:, 0].tolist() for own in params.values()] == [[1, 1, 1], [-1, -1, 1]]
    with pytest.raises(TypeError, match="LookupGrad"):
        jax.tree.map(lambda grad: grad / 2, grads)
    with pytest.raises(TypeError, match="dense gradients of the tables"):
        optimizer.step(params, optimizer.init(params), params)


@pytest.mark.parametrize("order", [1, -1])
def test_only_the_lookup_with_a_gradient_trains_and_is_sorted(jax_target, order):
    tables = TableSet([jax_target.put([[2], [3], [5]], "float32")], mode="sum")

    def loss(own, ids):
        rows = {name: own.forward(ids[name]) for name in list(ids)[::order]}
        return (rows["real"] * jax.lax.stop_gradient(rows["target"])).sum(), rows["logged"]

    def train(tables, ids):
        (value, logged), grad = cuembed.jax.value_and_grad(loss, has_aux=True)(tables, ids)
        optimizer = optim.SGD(1)
        tables, _ = optimizer.step(tables, optimizer.init(tables), grad.grad_output, grad.t)
        return value, logged[0, 0], tables.tables["0"][:, 0]

    ids = {"logged": np.array([[0]]), "real": np.array([[1]]), "target": np.array([[2]])}
    for call in (train, jax.jit(train)):
        assert [own.tolist() for own in call(tables, ids)] == [15, 2, [2, -2, 5]]
    calls = custom_calls(train, tables, ids)
    assert calls == ["forward", "forward", "forward_and_transpose", "step"]


def test_a_set_whose_only_lookup_has_no_gradient_is_not_updated():
    tables = TableSet([jnp.ones((3, 1))], mode="sum")
    differentiate = cuembed.jax.value_and_grad(
        lambda own: jax.lax.stop_gradient(own.forward(IDS)).sum()
    )
    assert differentiate(tables)[1].t is None


def test_a_table_set_is_a_parameter_of_nnx_too():
    class Summed(nnx.Module):
        def __init__(self):
            self.bags = nnx.Param(TableSet([jnp.ones((3, 1))], mode="sum"))
            self.scale = nnx.Param(jnp.array(3.0))

        def __call__(self, ids):
            return (self.bags.forward(ids) * self.scale[...]).sum()

    graph, params = nnx.split(Summed())
    optimizer = optim.Combined(optim.SGD(1), optax.sgd(1))
    train = jax.jit(trainer(optimizer, lambda own, ids: nnx.merge(graph, own)(ids)))
    _, params, _ = train(params, optimizer.init(params), IDS)
    assert [leaf.ravel().tolist() for leaf in jax.tree.leaves(params)] == [[-2, -2, 1], [1]]


def test_concat_gives_a_row_for_each_id():
    module = EmbeddingBagCollection({"item": (9, 2)}, "concat", {"past": "item", "next": "item"})
    ids = {"past": batch(0)["user"].reshape(2, 4), "next": np.array([3, 4])}
    out, variables = module.init_with_output(jax.random.key(0), ids)
    table = variables["params"]["table_set"].tables["item"]
    assert 0.2 < jnp.abs(table).max() <= 1 / 3
    for name, own in ids.items():
        np.testing.assert_array_equal(out[name], table[own])


def test_flax_serializes_the_parameters_and_the_state(params):
    state = optim.Combined(optim.Adam(RATE), optax.adam(RATE)).init(params)
    stored = flax.serialization.to_bytes((params, state))
    restored, _ = flax.serialization.from_bytes(
        jax.tree.map(np.zeros_like, (params, state)), stored
    )
    assert loss(restored, batch(0)) == loss(params, batch(0))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_run_resumes_with_its_tables_and_sets_declared_in_another_order(jax_target, dtype):
    optimizer = optim.Combined(optim.RowwiseAdam(RATE), optax.sgd(RATE))
    ids = np.array([[[1]], [[2]]])

    def start(order):
        def new_set():
            tables = {n: jax_target.put(np.ones(SHAPES[n]), dtype) for n in list(SHAPES)[::order]}
            return TableSet(tables, mode="sum", features=list(SHAPES))

        params = namedtuple("Params", ["left", "right"][::order])(new_set(), new_set())
        return params, optimizer.init(params)

    def loss(own, ids):
        return (own.left.forward(ids) ** 2 + 9 * own.right.forward(ids) ** 2).sum()

    train = jax.jit(trainer(optimizer, loss))
    first = train(*start(1), ids)[1:]
    resumed = flax.serialization.from_bytes(start(-1), flax.serialization.to_bytes(first))
    found = [flax.serialization.to_state_dict(train(*run, ids)) for run in (resumed, first)]
    jax.tree.map(np.testing.assert_array_equal, *found)


def test_a_bad_batch_names_its_feature(params):
    for error, message, change in [
        (ValueError, r"feature 'item' has shape \(7,\)", {"item": np.zeros(7, int)}),
        (TypeError, "feature 'user' has type float32", {"user": jnp.zeros(8)}),
    ]:
        with pytest.raises(error, match=message):
            loss(params, batch(0) | change)
    with pytest.raises(ValueError, match="ids lacks the feature 'user'"):
        loss(params, {"history": batch(0)["history"]})
