"""Bad arguments, indices and offsets in `cuembed.jax`."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.ops.batches import counting_table
from support.ops.checks import assert_rows
from support.targets import drain_errors
from support.xla.jax_calls import reported

import cuembed
from cuembed.jax import embedding_bag, optim

BAD_LOOKUPS = [
    ({"table": [[1.0]]}, TypeError, "table has type list, expected a JAX or NumPy array"),
    ({"table": lambda: jnp.ones((6, 4), int)}, TypeError, "table has type int32"),
    ({"table": lambda: jnp.ones(6)}, ValueError, r"table has shape \(6,\)"),
    ({"table": lambda: jnp.ones((6, 0))}, ValueError, "a width of 1 or more"),
    ({"mode": "avg"}, ValueError, "mode is 'avg'"),
    ({"indices": [1, 2]}, ValueError, "nothing cuts it into bags"),
    ({"indices": [[1], [2, 3]]}, ValueError, "indices: expected lists of equal length"),
    ({"indices": [[1.0]]}, TypeError, "indices: got entries of type float64"),
    ({"indices": lambda: jnp.ones((1, 2), bool)}, TypeError, "indices has type bool"),
    ({"indices": np.array([[2**32 + 5]])}, OverflowError, "indices: 4294967301 at position 0"),
    ({"offsets": [0, 2]}, ValueError, "expected one axis with offsets"),
    ({"indices": [1], "offsets": []}, ValueError, r"offsets has shape \(0,\)"),
    ({"indices": [1], "offsets": [0, 1], "mode": "concat"}, ValueError, "takes no offsets"),
    ({"partial": True}, ValueError, "partial applies only to bags with offsets"),
    ({"weights": [1, 2]}, ValueError, r"weights has shape \(2,\), expected .* \(1, 2\)"),
    ({"weights": lambda: jnp.ones((1, 2), int)}, TypeError, "weights has type int32"),
    ({"weights": [[1, 2]], "mode": "max"}, ValueError, "mode max takes no weights"),
    ({"padding_idx": 0.0}, TypeError, "padding_idx has type float"),
]


@pytest.mark.parametrize(("changes", "error", "match"), BAD_LOOKUPS)
def test_bad_lookups(changes, error, match):
    given = {"table": jnp.ones((6, 4)), "indices": [[1, 2]], "mode": "sum"}
    given |= {name: value() if callable(value) else value for name, value in changes.items()}
    with pytest.raises(error, match=f"embedding_bag: .*{match}"):
        embedding_bag(**given)


def test_a_traced_padding_idx():
    with pytest.raises(TypeError, match="make it a static argument"):
        jax.jit(lambda p: embedding_bag(jnp.ones((6, 4)), [[1]], mode="sum", padding_idx=p))(0)


def test_too_many_indices():
    types = jax.ShapeDtypeStruct((6, 4), "float32"), jax.ShapeDtypeStruct((2**16, 2**15), "int32")
    with pytest.raises(ValueError, match=r"fewer than 2\^31 indices"):
        jax.eval_shape(partial(embedding_bag, mode="sum"), *types)


def test_bad_steps():
    table, optimizer = jnp.ones((6, 4)), optim.Adam(0.1)
    look_up = partial(embedding_bag, table, mode="sum", return_transpose=True)
    out, t = look_up([[1, 2]])
    good = {"table": table, "state": optimizer.init(table), "grad_output": out, "t": t}
    for changes, error, match in [
        ({"state": None}, TypeError, "state has type NoneType"),
        ({"state": optim.SGD(1).init(table)}, ValueError, r"Adam keeps .*float32\[2, 24\]"),
        ({"t": out}, TypeError, "return_transpose=True"),
        ({"t": jax.vmap(look_up)(jnp.ones((3, 1, 2), int))[1]}, ValueError, "several batches"),
        ({"table": table.T}, ValueError, r"made for a table of shape \(6, 4\), not \(4, 6\)"),
        ({"grad_output": out[0]}, ValueError, r"grad_output has shape \(4,\)"),
    ]:
        with pytest.raises(error, match=f"step: .*{match}"):
            optimizer.step(**good | changes)


def test_bad_settings():
    for make, error, match in [
        (partial(optim.SGD, -1), ValueError, "SGD: lr is -1"),
        (partial(optim.SGD, "fast"), TypeError, "lr has type str"),
        (partial(optim.SGD, jnp.ones(2)), ValueError, r"lr has shape \(2,\)"),
        (partial(optim.SGD, 1, seed=0.5), TypeError, "seed has type float"),
        (partial(optim.Adagrad, 1, eps=-1), ValueError, "Adagrad: eps is -1"),
        (partial(optim.Adam, 1, betas=(0.9, 1)), ValueError, r"betas\[1\] is 1"),
        (partial(optim.Adam, 1, betas=(0.9,)), ValueError, "expected two numbers"),
    ]:
        with pytest.raises(error, match=match):
            make()


BAD_ENTRIES = [
    ([1, 6], [0, 2], "index 6 at position 1 is out of range for a table of 6 rows"),
    ([1, -2], [0, 2], "index -2 at position 1"),
    (np.array([1, 2**32 - 2], np.uint32), [0, 2], "index -2 at position 1"),
    ([0, 1, 2], [0, 40, 1, 3], "offset 40 at position 1 is out of range"),
    ([0, 1, 2], [0, 2, 1, 3], "offset 1 at position 2 is below the 2 before it"),
    ([0, 1, 2], [1, 2, 3], "offset 1 at position 0 is not 0"),
    ([0, 1, 2, 5, 5], [0, 2, 3], "offsets need their closing entry"),
]


@pytest.mark.parametrize(("indices", "offsets", "match"), BAD_ENTRIES)
def test_bad_entries(jax_target, indices, offsets, match):
    table, indices, offsets = map(jax_target.put, (counting_table(), indices, offsets))
    padding_idx = -2 if indices.dtype == np.uint32 else None  # which no unsigned index equals
    look_up = partial(embedding_bag, mode="sum", padding_idx=padding_idx)
    for function in (look_up, jax.grad(lambda *arrays: look_up(*arrays).sum())):
        with reported(match):
            jax.block_until_ready(jax.jit(function)(table, indices, offsets))
    assert_rows(jax_target, look_up(table, [[1]]), [2])


@pytest.mark.parametrize(("indices", "offsets", "match"), BAD_ENTRIES[3:])
def test_bad_offsets_of_an_example_under_vmap(jax_target, indices, offsets, match):
    good = [0] + [len(indices)] * (len(offsets) - 1)
    look_up = partial(embedding_bag, jax_target.put(counting_table()), indices, mode="sum")
    with reported(match):
        jax.block_until_ready(jax.jit(jax.vmap(look_up))(jax_target.put([good, offsets, good])))


@pytest.mark.parametrize("donates", [False, True])
def test_in_training_a_bad_entry_is_absent_and_updates_nothing(jax_target, donates, capfd):
    table, optimizer = jax_target.put(counting_table()), optim.SGD(1, momentum=0.5)

    @partial(jax.jit, donate_argnums=(0, 1) if donates else ())
    def train(table, state, indices):
        out, t = embedding_bag(table, indices, mode="sum", return_transpose=True)
        return out, *optimizer.step(table, state, out, t)

    out, table, state = train(table, optimizer.init(table), jax_target.put([[1], [6]]))
    assert_rows(jax_target, out, [2, 0])
    assert_rows(jax_target, table, [1, 2, 3, 4, 5, 6])
    assert state.step == 0 and not state.moments.any()
    table = train(table, state, jax_target.put([[1], [5]]))[1]
    assert_rows(jax_target, table, [1, 0, 3, 4, 5, 0])
    assert capfd.readouterr().err.count("index 6 at position 1") == 1
    with pytest.raises(IndexError, match="index 6 at position 1"):
        cuembed.synchronize()
    cuembed.synchronize()


@pytest.mark.parametrize(("indices", "offsets", "match"), BAD_ENTRIES)
def test_no_lookup_costs_a_program_its_donated_table(jax_target, indices, offsets, match):
    table, other = (jax_target.put(counting_table()) for _ in range(2))
    indices, offsets = jax_target.put(indices), jax_target.put(offsets)

    @partial(jax.jit, donate_argnums=0)
    def train(table, indices, offsets):
        def loss(other, weights):
            return embedding_bag(other, indices, offsets, mode="mean", weights=weights).sum()

        weights = jnp.ones(indices.shape)
        return table + 1, loss(other, weights), jax.grad(loss, (0, 1))(other, weights)

    for _ in range(3):
        table = jax.block_until_ready(train(table, indices, offsets))[0]
    assert_rows(jax_target, table, [4, 5, 6, 7, 8, 9])
    assert re.search(match, str(drain_errors()[0]))


def test_synchronize_waits_for_a_program_on_the_cpu():
    @partial(jax.jit, donate_argnums=0)
    def train(table):
        slow = jax.lax.fori_loop(0, 300, lambda _, x: jnp.tanh(x @ x), table)
        return table + embedding_bag(slow, [[256]], mode="sum")

    with jax.default_device(jax.devices("cpu")[0]):
        _table = train(jnp.ones((256, 256)))
    with pytest.raises(IndexError, match="index 256"):
        cuembed.synchronize()


def test_a_callback_can_save(tmp_path):
    @jax.jit
    def run(table):
        slow = jax.lax.fori_loop(0, 100, lambda _, x: jnp.tanh(x @ x), table)
        jax.debug.callback(lambda own: cuembed.save(tmp_path / "table", np.asarray(own)), slow)
        return embedding_bag(slow, [[1]], mode="sum")

    with jax.default_device(jax.devices("cpu")[0]):
        jax.block_until_ready(run(jnp.ones((256, 256))))
    jax.effects_barrier()
    assert (tmp_path / "table").is_file()


def test_any_other_program_fails_on_the_cpu():
    look_up = partial(embedding_bag, mode="sum")
    with jax.default_device(jax.devices("cpu")[0]):
        table, indices = jnp.ones((6, 4)), jnp.array([[6]])
        for function in (look_up, jax.jit(look_up)):
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="index 6"):
                jax.block_until_ready(function(table, indices))


def test_that_choice_leaves_no_branch_in_the_program(jax_target):
    look_up = jax.jit(lambda table, indices: embedding_bag(table, indices, mode="sum"))
    lowered = look_up.lower(jax_target.put(counting_table()), jax_target.put([[1]]))
    assert " conditional(" not in lowered.compile().as_text()


def test_a_numpy_table_is_taken_as_by_any_jax_function(jax_target):
    table, optimizer = counting_table(), optim.Adagrad(1, eps=0)
    with jax.default_device(jax_target.device):
        out, t = embedding_bag(table, [[1, 2]], mode="sum", return_transpose=True)
        state = jax.device_get(optimizer.init(table))
        assert_rows(jax_target, out, [5])
        assert_rows(jax_target, optimizer.step(table, state, out, t)[0], [1, 1, 2, 4, 5, 6])
    np.testing.assert_array_equal(table, counting_table())


def test_on_the_gpu_the_next_lookup_raises(jax_gpu):
    look_up = jax.jit(partial(embedding_bag, mode="sum"))
    table, good, bad = map(jax_gpu.put, (counting_table(), [[1, 2]], [[1, 7]]))
    for _ in range(3):  # also once XLA has warmed up
        jax.block_until_ready(look_up(table, bad))
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"index 7 .*earlier"):
            jax.block_until_ready(look_up(table, good))
        assert_rows(jax_gpu, look_up(table, good), [5])


def test_a_blocking_lookup_raises_its_own_error(jax_gpu, monkeypatch):
    monkeypatch.setenv("CUEMBED_BLOCKING", "1")
    table = jax_gpu.put(counting_table(rows=13))  # a shape that has not been traced
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"of 13 rows(?! .this)"):
        jax.block_until_ready(embedding_bag(table, [[13]], mode="sum"))
