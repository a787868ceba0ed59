"""The updates of `cuembed.jax.optim`. Their reference is `cuembed.optim` on NumPy arrays."""

import pickle
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import targets
from support.ops.batches import counting_table, make_table, random_batch, seeded, small_integers
from support.ops.checks import assert_matches, assert_rows
from support.optim.rules import RULES
from support.xla.jax_calls import arrays_of, lookup_for

import cuembed
from cuembed.jax import embedding_bag, optim
from cuembed.jax._optimizer import _float64_words


def trainer(optimizer, look_up):
    def train(table, state, bags, gradient):
        return optimizer.step(table, state, gradient, look_up(table, *bags)[1])

    return jax.jit(train, donate_argnums=(0, 1))


def step_on_ones(optimizer, table, state, indices):
    out, t = embedding_bag(table, indices, mode="sum", return_transpose=True)
    return optimizer.step(table, state, jnp.ones_like(out), t)


def check_steps(target, rule, variant, dtype="float32", gradient_type=None, roundings=16):
    rng, (name, options) = seeded(rule, variant), RULES[rule]
    host = targets.load("numpy")
    expected = host.put(make_table(rng, 301, 7, variant), dtype)  # no multiple of 4 elements
    reference = getattr(cuembed.optim, name)(expected, 0.25, seed=-3, **options)
    optimizer = getattr(optim, name)(0.25, seed=-3, **options)
    table = target.put(expected.copy())
    state = optimizer.init(table)
    batch = random_batch(rng, variant, len(table), padding_idx=-1)
    train = trainer(optimizer, lookup_for(batch, return_transpose=True))
    for _ in range(3):
        gradient = host.put(small_integers(rng, (*batch.leading_shape, 7)), gradient_type or dtype)
        before = host.get(expected)
        _, t = cuembed.forward(expected, **batch.on(host), return_transpose=True)
        reference.step(gradient, t)
        table, state = train(table, state, arrays_of(target, batch), target.put(gradient))
        # A GPU adds in another order. The CPU runs the very code of the reference.
        size = np.abs(before).max() + np.abs(host.get(expected)).max()
        allowed = roundings * size * np.finfo(np.float32).eps if target.on_gpu else 0
        assert_matches(target.get(table), host.get(expected), allowed)
        batch.indices = rng.permutation(batch.indices)
    assert state.step == 3


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("variant", ["fixed-sum", "csr-mean-weighted"])
def test_each_rule(jax_target, rule, variant):
    check_steps(jax_target, rule, variant)


@pytest.mark.parametrize(
    ("variant", "dtype", "gradient_type"),
    [
        ("csr-max", "float32", "bfloat16"),
        ("fixed-concat", "float16", None),
        ("csr-sum", "bfloat16", "float32"),
        ("fixed-sum", "bfloat16", "float16"),
    ],
)
def test_other_modes_and_types(jax_target, variant, dtype, gradient_type):
    check_steps(jax_target, "sgd", variant, dtype, gradient_type, roundings=0)


def test_a_float64_table(jax_target, x64):
    check_steps(jax_target, "adam", "csr-sum", "float64")
    table = jax_target.put(np.zeros((2, 4)))
    train = jax.jit(lambda table, lr: step_on_ones(optim.SGD(lr), table, state, [[1]])[0])
    state = optim.SGD(0).init(table)
    assert_rows(jax_target, train(table, 0.1), [0, -0.1])


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "RowwiseAdagrad", "Adam"])
def test_a_pickle_from_the_first_release_goes_on(jax_target, name):
    """It holds each optimizer, with its table and state after one step on rows 1 and 4."""
    path = Path(__file__).parents[1] / "data" / "jax_pickles_1.pkl"
    stored, *arrays = pickle.loads(path.read_bytes())[name]
    optimizer = getattr(optim, name)(0.5, **({"momentum": 0.5} if name == "SGD" else {"eps": 0.5}))
    table = jax_target.put(counting_table()[:, :3])
    expected = table, optimizer.init(table)
    for _ in range(2):
        expected = step_on_ones(optimizer, *expected, [[1, 4]])
    stored = pickle.loads(pickle.dumps(stored))
    found = step_on_ones(stored, *jax.device_put(arrays, jax_target.device), [[1, 4]])
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-6), found, expected)


@pytest.mark.parametrize("transform", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_the_first_state(jax_target, transform):
    table = jax_target.put(np.ones((3, 2)), "bfloat16")
    state = transform(optim.Ftrl(1, initial_accumulator_value=2).init)(table)
    assert state.moments.tolist() == [[2] * 8, [0] * 8] and state.moments.dtype == np.float32
    assert state.moments.devices() == state.counter.devices() == table.devices()


@pytest.mark.parametrize("rule", ["sgd", "adam", "rowwise_adam"])
def test_a_donated_table_is_updated_in_place(jax_target, rule):
    optimizer = getattr(optim, RULES[rule][0])(0.5)
    table = jnp.ones((1 << 18, 32), device=jax_target.device)
    state = optimizer.init(table)
    train = jax.jit(partial(step_on_ones, optimizer, indices=[[1, 4]]), donate_argnums=(0, 1))
    memory = train.lower(table, state).compile().memory_analysis()
    assert memory.temp_size_in_bytes < table.nbytes / 8
    addresses = [array.unsafe_buffer_pointer() for array in jax.tree.leaves((table, state))]
    stepped = train(table, state)
    assert [array.unsafe_buffer_pointer() for array in jax.tree.leaves(stepped)] == addresses
    np.testing.assert_allclose(np.asarray(stepped[0])[:6, 0], [1, 0.5, 1, 1, 0.5, 1], rtol=1e-5)


@pytest.mark.parametrize("transform", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_a_table_that_is_not_donated_stays_as_it_was(jax_target, transform):
    optimizer, table = optim.SGD(1, momentum=0.5), jax_target.put(counting_table())
    state = optimizer.init(table)
    stepped, _ = transform(partial(step_on_ones, optimizer, indices=[[1, 1]]))(table, state)
    assert_rows(jax_target, stepped, [1, 0, 3, 4, 5, 6])
    assert_rows(jax_target, table, [1, 2, 3, 4, 5, 6])
    assert state.step == 0 and not state.moments.any()


def test_steps_under_scan_with_a_schedule(jax_target):
    optimizer = optim.SGD(lambda step: 1 / 2**step)
    table = jnp.zeros((1 << 18, 32), device=jax_target.device)

    @partial(jax.jit, donate_argnums=0)
    def train(carry, batches):
        return jax.lax.scan(lambda c, b: (step_on_ones(optimizer, *c, b), None), carry, batches)[0]

    arguments = (table, optimizer.init(table)), jax_target.put([[[0, 1]], [[1, 2]], [[1, 3]]])
    assert train.lower(*arguments).compile().memory_analysis().temp_size_in_bytes < table.nbytes / 8
    table, state = train(*arguments)
    assert_rows(jax_target, table[:5], [-1, -1.75, -0.5, -0.25, 0], 32)
    assert state.step == 3


def test_an_ensemble_under_vmap(jax_target):
    tables = jax_target.put([counting_table()] * 2)
    states = jax.vmap(optim.SGD(0).init)(tables)
    train = jax.vmap(lambda lr, *rest: step_on_ones(optim.SGD(lr), *rest))
    rates, indices = jax_target.put([1, 2], "float32"), jax_target.put([[[0, 0]], [[2, 5]]])
    tables, states = jax.jit(train)(rates, tables, states, indices)
    assert_rows(jax_target, tables, [[-1, 2, 3, 4, 5, 6], [1, 2, 1, 4, 5, 4]])
    assert states.step.tolist() == [1, 1]


@pytest.mark.parametrize("shift", [0, 64])
def test_a_transpose_may_move_to_the_cpu_at_any_alignment(jax_target, shift):
    cpu, optimizer = targets.load("jax-cpu"), optim.SGD(1)
    _, t = embedding_bag(
        jax_target.put(counting_table()), [[1, 4]], mode="max", return_transpose=True
    )

    def move(array):
        memory = np.zeros(array.size + 128, np.uint8)
        place = memory[(shift - memory.ctypes.data) % 128 :][: array.size]
        place[...] = array
        moved = jnp.from_dlpack(place)
        assert moved.unsafe_buffer_pointer() % 128 == shift
        return moved

    table = cpu.put(counting_table())
    stepped, _ = optimizer.step(table, optimizer.init(table), [[5] * 4], jax.tree.map(move, t))
    assert_rows(cpu, stepped, [1, 2, 3, 4, 0, 6])


@pytest.mark.parametrize("stochastic", [True, False])
def test_small_updates_add_up_only_with_stochastic_rounding(jax_target, stochastic):
    optimizer = optim.SGD(2**-12, stochastic_rounding=stochastic)
    table = jax_target.put(np.ones((1, 4096)), "bfloat16")
    stepped, _ = step_on_ones(optimizer, table, optimizer.init(table), [[0]])
    change = 1 - jax_target.get(stepped).mean()
    assert change == pytest.approx(2**-12 * stochastic, rel=0.25)


def test_a_traced_rate_is_widened_exactly(jax_target):
    rates = np.array([0, 1, 0.1, -3e-7, 1.2e-38, 3e38, np.inf], np.float32)
    words = jax.jit(jax.vmap(_float64_words))(jax_target.put(rates))
    assert_matches(np.array(words).view(np.float64)[:, 0], rates.astype(np.float64))
