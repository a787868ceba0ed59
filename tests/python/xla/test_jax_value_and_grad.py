"""`cuembed.jax.value_and_grad` beside JAX's own. These tests need neither Flax nor Optax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.xla.jax_calls import copies, custom_calls

import cuembed
from cuembed.jax import TableSet, optim, value_and_grad

IDS = np.array([[1, 2, 5], [0, 2, 2]])


def new_set(width=2, mode="sum"):
    return TableSet([jnp.arange(1.0, 1 + 7 * width).reshape(7, width) / 8], mode=mode)


def descend(tables, grad):
    optimizer = optim.SGD(1)
    return optimizer.step(tables, optimizer.init(tables), grad.grad_output, grad.t)[0]


def assert_trains_as_jax_does(loss, params):
    def train(params):
        value, grads = value_and_grad(loss)(params)
        return value, {
            name: descend(own, grads[name]) if isinstance(own, TableSet) else own - grads[name]
            for name, own in params.items()
        }

    value, grads = jax.jit(jax.value_and_grad(loss))(params)
    expected = jax.tree.leaves((value, jax.tree.map(jnp.subtract, params, grads)))
    for call in (train, jax.jit(train)):
        for found, right in zip(jax.tree.leaves(call(params)), expected, strict=True):
            np.testing.assert_allclose(found, right, rtol=1e-5, atol=1e-5)
    return train


def test_a_gradient_passes_through_the_weights_of_other_lookups():
    def loss(own):
        first = own["first"].forward(IDS).reshape(IDS.shape)
        second = own["second"].forward(IDS, weights=first) @ own["dense"]
        return own["third"].forward(IDS, weights=jnp.tanh(second / 9)).sum()

    params = {"first": new_set(1, "concat"), "second": new_set(2), "third": new_set(4)}
    params["dense"] = jnp.arange(6.0).reshape(2, 3) / 4
    train = assert_trains_as_jax_does(loss, params)
    assert copies(jax.jit(train, donate_argnums=0).lower(params).compile(), (7, 2), (7, 4)) == []


def test_a_lookup_that_weights_another_in_its_own_set_is_refused():
    with pytest.raises(ValueError, match="Only one lookup of a set"):
        value_and_grad(lambda own: own.forward(IDS, weights=own.forward(IDS)).sum())(new_set(3))


def test_the_loss_may_ask_for_the_transpose():
    def loss(own):
        out, t = own["set"].forward(IDS, return_transpose=True)
        assert "6 indices" in repr(t)
        return (out**2).sum()

    assert_trains_as_jax_does(loss, {"set": new_set()})


def test_the_loss_is_called_once_and_sees_values():
    batches = iter([IDS, IDS[:1]])

    def loss(own):
        out = own.forward(next(batches))
        return out[out > 2].sum() if out.max() > 2 else 0.0

    value, grad = value_and_grad(loss)(new_set())
    assert (value, grad.grad_output.tolist()) == (5.125, [[1, 1], [0, 0]])
    assert next(batches).shape == (1, 3)


def test_only_the_lookup_that_trains_is_sorted_in_a_loop_too():
    def loss(own, ids):
        target = jax.lax.stop_gradient(own.forward(ids + 1))
        return (own.forward(ids) * target).sum()

    def train(tables, batches):
        def step(own, ids):
            return descend(own, value_and_grad(loss)(own, ids)[1]), None

        return jax.lax.scan(step, tables, batches)[0]

    calls = custom_calls(train, new_set(), np.stack([IDS, IDS]))
    assert calls == ["forward", "forward_and_transpose", "step"]


def test_it_runs_under_vmap():
    def train(ids):
        grad = value_and_grad(lambda own: (own.forward(ids) ** 2).sum())(new_set())[1]
        return descend(new_set(), grad).tables["0"]

    batches = np.stack([IDS, IDS + 1])
    np.testing.assert_allclose(jax.vmap(train)(batches), [train(ids) for ids in batches])


@pytest.mark.parametrize(
    ("use", "blamed"),
    [
        (lambda own: own.forward(IDS) + own.forward(IDS), "b"),
        (lambda own: jax.jit(lambda its: its.forward(IDS))(own), "b"),
        (lambda own: own.forward(IDS) + own.tables["a"][0], "a"),
    ],
)
def test_an_error_names_a_table_that_was_used(use, blamed):
    tables = TableSet({name: jnp.ones((7, 2)) for name in "cab"}, mode="sum", features=["b"])
    with pytest.raises(ValueError, match=f"table '{blamed}' has a gradient"):
        value_and_grad(lambda own: use(own).sum())(tables)


@pytest.mark.parametrize("axis", [None, 1])
def test_a_missing_auxiliary_result_is_a_type_error(axis):
    with pytest.raises(TypeError, match="aux"):
        value_and_grad(lambda own: own.forward(IDS).sum(axis), has_aux=True)(new_set())


def test_a_quantized_set_may_be_read_without_a_gradient():
    frozen = TableSet([cuembed.quantize(jnp.ones((7, 2)), "int8")], mode="sum")

    def loss(own):
        return (jax.lax.stop_gradient(own[0].forward(IDS)) * own[1].forward(IDS)).sum()

    def output_grads(params):
        return [grad.grad_output for grad in value_and_grad(loss)(params)[1]]

    for call in (output_grads, jax.jit(output_grads)):
        unused, trained = call([frozen, new_set()])
        assert (unused, trained.tolist()) == (None, [[3, 3], [3, 3]])


def test_a_bad_index_without_jit_skips_the_update():
    grad = value_and_grad(lambda own: own.forward(IDS + 2).sum())(new_set())[1]
    np.testing.assert_array_equal(descend(new_set(), grad).tables["0"], new_set().tables["0"])
    with pytest.raises(IndexError, match="index 7 at position 2"):
        cuembed.synchronize()
    cuembed.synchronize()
