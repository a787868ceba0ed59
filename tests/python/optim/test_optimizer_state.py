"""The rate, the step count and the state, and whose memory an update changes."""

import numpy as np
import pytest
from support.ops.batches import counting_table
from support.ops.checks import assert_matches, assert_rows
from support.optim.rules import RULES, STATE
from support.optim.updates import Training, make_optimizer
from support.tables.caches import cache_on, to_host
from support.targets import type_name

import cuembed


def step_on_row_1(target, opt, dtype="float32", **options):
    t = cuembed.transpose(target.put([[1]]), num_rows=6, mode="sum")
    opt.step(target.put([[1] * 4], dtype), t, **options)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("rule", RULES)
def test_the_first_state(mutable, rule, dtype):
    arrays = {
        "user": mutable.put(np.ones((5, 3)), dtype),
        "ad": mutable.put(np.ones((2, 7)), dtype),
    }
    state = make_optimizer(rule, cuembed.TableSet(arrays, mode="sum"), 0.1, seed=9).state_dict()
    expected = {"step": np.array(0), "seed": np.array(9), "lr": np.array(0.1)}
    for name, table in arrays.items():
        for array, value in STATE[rule].items():
            shape = table.shape[:1] if array.startswith("row_") else table.shape
            expected[f"{name}.{array}"] = np.full(shape, value, np.float32)
    assert {name: type_name(array) for name, array in state.items()} == {
        name: type_name(array) for name, array in expected.items()
    }
    for name, array in state.items():
        assert_matches(mutable.get(array), expected[name])


@pytest.mark.parametrize("rule", ["ftrl", "rowwise_decay", "rowwise_adam"])
def test_the_first_state_of_a_cached_table_between_plain_ones(backend, rule):
    tables = {name: backend.put(np.ones((5, 3)), "float32") for name in "abc"}
    tables["b"] = cache_on(backend, np.ones((7, 3), np.float32), 2)
    state = make_optimizer(rule, cuembed.TableSet(tables, mode="sum")).state_dict()
    for name, table in tables.items():
        for array, value in STATE[rule].items():
            shape = table.shape[:1] if array.startswith("row_") else table.shape
            assert_matches(to_host(state[f"{name}.{array}"]), np.full(shape, value, np.float32))


def test_the_state_is_a_view(mutable):
    opt = cuembed.optim.Adagrad(mutable.put(counting_table()), 1.0)
    state = opt.state_dict()
    step_on_row_1(mutable, opt)
    assert_rows(mutable, state["table.sum"], [0, 1, 0, 0, 0, 0])
    assert mutable.get(state["step"]) == 1


def test_a_new_rate(mutable):
    table = mutable.put(counting_table())
    opt = cuembed.optim.SGD(table, 1.0)
    step_on_row_1(mutable, opt)
    opt.lr = 0.25
    step_on_row_1(mutable, opt)
    assert opt.lr == 0.25 == mutable.get(opt.state_dict()["lr"])
    assert_rows(mutable, table, [1, 0.75, 3, 4, 5, 6])


@pytest.mark.parametrize("rule", RULES)
def test_state_is_loaded_in_place(mutable, rule):
    source = Training(mutable, rule, mutable.put(counting_table()))
    step_on_row_1(mutable, source.opt)
    opt = make_optimizer(rule, mutable.put(counting_table()), seed=5)
    views = opt.state_dict()
    opt.load_state_dict(source.opt.state_dict())
    expected = source.read()
    step_on_row_1(mutable, source.opt)
    for name, view in views.items():
        assert_matches(mutable.get(view), expected[name])


@pytest.mark.parametrize("fault", ["missing", "shape", "other_rule"])
def test_state_that_does_not_fit_is_refused_whole(backend, fault):
    training = Training(backend, "adam", backend.put(counting_table()))
    other = make_optimizer("adagrad" if fault == "other_rule" else "adam", training.tables["table"])
    state, before = other.state_dict(), training.read()
    if fault == "missing":
        del state["table.exp_avg_sq"]
    if fault == "shape":
        state["table.exp_avg_sq"] = state["table.exp_avg_sq"][:1]
    with pytest.raises(ValueError, match=r"table\.exp_avg"):
        training.opt.load_state_dict(state)
    training.assert_holds(before)


def test_a_float64_table_is_the_one_that_changes(mutable):
    table = mutable.put(counting_table(), "float64")
    step_on_row_1(mutable, cuembed.optim.SGD(table, 2.0**-40))
    assert_rows(mutable, table, [1, 2 - 2.0**-40, 3, 4, 5, 6])


def test_a_column_major_table_is_refused(mutable):
    with pytest.raises(ValueError, match="table"):
        step_on_row_1(mutable, cuembed.optim.SGD(mutable.put(counting_table().T).T, 1.0))


def test_the_gaps_between_rows_are_left_alone(mutable):
    whole = mutable.put(np.full((6, 7), 99), "float32")
    step_on_row_1(mutable, cuembed.optim.SGD(whole[:, :4], 1.0))
    assert np.argwhere(mutable.get(whole) != 99).tolist() == [[1, c] for c in range(4)]


def test_a_broadcast_gradient(pytorch):
    table = pytorch.put(counting_table())
    t = cuembed.transpose(pytorch.put([1, 1, 4]), [0, 2, 3], num_rows=6, mode="sum")
    cuembed.optim.SGD(table, 1.0).step(pytorch.put(1, "float32").expand(2, 4), t)
    assert_rows(pytorch, table, [1, 0, 3, 4, 4, 6])


@pytest.mark.parametrize("call", ["step", "apply"])
def test_an_update_bumps_pytorchs_version_counter(pytorch, call):
    table = pytorch.put(counting_table())
    opt, version = cuembed.optim.SGD(table, 1.0), table._version
    step_on_row_1(pytorch, opt) if call == "step" else opt.apply(table.clone())
    assert table._version > version


def test_an_update_on_a_given_stream_follows_the_current_one(gpu):
    table, stream = gpu.put(counting_table()), gpu.new_stream()
    opt = cuembed.optim.SGD(table, 1.0)
    t = cuembed.transpose(gpu.put([[1]]), num_rows=6, mode="sum")
    gradient = gpu.put([[1] * 4], "float32")
    gpu.spin()
    opt.lr = 0.5
    opt.step(gradient, t, stream=stream)
    cuembed.synchronize(stream)
    assert_rows(gpu, table, [1, 1.5, 3, 4, 5, 6])
