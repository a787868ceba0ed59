"""Optimizers and sets refuse wrong arguments by name, before anything runs."""

import inspect

import numpy as np
import pytest
from support.ops.batches import counting_table
from support.optim.updates import Training
from support.targets import require_module

import cuembed
from cuembed._optim.rules import Rule

BAD_OPTIONS = [
    ("SGD", {"lr": -0.1}, ValueError),
    ("SGD", {"lr": np.nan}, ValueError),
    ("SGD", {"lr": "0.1"}, TypeError),
    ("SGD", {"momentum": -1}, ValueError),
    ("SGD", {"weight_decay": np.inf}, ValueError),
    ("SGD", {"seed": 0.5}, TypeError),
    ("SGD", {"seed": 2**64}, ValueError),
    ("Adagrad", {"eps": -1}, ValueError),
    ("RowwiseAdagrad", {"eps": np.nan}, ValueError),
    ("Adam", {"betas": (1, 0.9)}, ValueError),
    ("Adam", {"betas": (0.9, -0.1)}, ValueError),
    ("Adam", {"betas": 0.9}, (TypeError, ValueError)),
    ("Adam", {"decoupled_decay": -1}, ValueError),
    ("Adagrad", {"initial_accumulator_value": -1.0}, ValueError),
    ("RowwiseAdagrad", {"weight_decay": None}, TypeError),
    ("RowwiseAdam", {"betas": (0.9, 1.0)}, ValueError),
    ("Ftrl", {"l1": -1.0}, ValueError),
    ("Ftrl", {"beta": float("nan")}, ValueError),
]


@pytest.mark.parametrize(("name", "options", "error"), BAD_OPTIONS, ids=str)
def test_bad_hyperparameters(name, options, error):
    with pytest.raises(error, match=next(iter(options)).removesuffix("s")):
        getattr(cuembed.optim, name)(counting_table(), **{"lr": 0.1, **options})


@pytest.mark.parametrize("framework", [None, "torch", "jax"])
def test_each_class_has_the_options_and_defaults_of_its_rule(framework):
    if framework:
        require_module(framework)
    optim = require_module(f"cuembed.{framework}.optim") if framework else cuembed.optim
    for name in set(cuembed.optim.__all__) - {"Optimizer"}:
        parameters = inspect.signature(getattr(optim, name)).parameters.values()
        found = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
        found.pop("stream", None)
        assert found == Rule(name).options() | {"seed": 0, "stochastic_rounding": True}


def test_an_unknown_rule():
    with pytest.raises(ValueError, match="no rule named Lion"):
        Rule("Lion").state_arrays()


def test_a_bad_new_rate_leaves_the_old_one(backend):
    opt = cuembed.optim.SGD(backend.put(counting_table()), 0.5)
    with pytest.raises(ValueError, match="lr"):
        opt.lr = -1
    assert opt.lr == 0.5


@pytest.mark.parametrize(
    ("table", "error"),
    [
        ([[1.0]], TypeError),
        (np.ones((6, 4), np.int32), TypeError),
        (np.ones(6), ValueError),
        (np.frombuffer(bytes(96), np.float32).reshape(6, 4), ValueError),
    ],
    ids=["list", "integers", "one_axis", "read_only"],
)
def test_a_table_that_cannot_be_updated(table, error):
    with pytest.raises(error, match="table"):
        cuembed.optim.SGD(table, 0.1)


def test_jax_tables_cannot_be_updated(jax_target):
    table = jax_target.put(counting_table())
    for tables in (table, cuembed.TableSet([table], mode="sum")):
        with pytest.raises((TypeError, ValueError), match=r"JAX|immutable|read-only"):
            cuembed.optim.SGD(tables, 0.1)


def test_tables_that_share_memory_cannot_be_updated(backend):
    table = backend.put(counting_table())
    tables = cuembed.TableSet([table, table[2:]], mode="sum")
    out, t = tables.forward([[1], [1]], return_transpose=True)
    with pytest.raises(ValueError, match="overlaps"):
        cuembed.optim.SGD(tables, 0.1).step(out, t)


@pytest.mark.parametrize("is_set", [False, True])
def test_a_tensor_that_was_given_other_memory(pytorch, is_set):
    table = pytorch.put(counting_table())
    opt = cuembed.optim.SGD(cuembed.TableSet([table], mode="sum") if is_set else table, 0.1)
    table.data = table.clone()
    with pytest.raises(ValueError, match="no longer has the memory"):
        opt.apply([table.clone()] if is_set else table.clone())


def test_bad_steps_and_gradients(backend):
    table = backend.put(counting_table())
    training = Training(backend, "adam", table)
    opt, before = training.opt, training.read()

    def ones(*shape):
        return backend.put(np.ones(shape), "float32")

    t, long_t = (cuembed.transpose(backend.put([[1]]), num_rows=n, mode="sum") for n in (6, 7))
    set_t = cuembed.TableSet([table], mode="sum").transpose([[1]])
    long_grad = cuembed.backward(ones(1, 4), long_t, compressed=True)
    narrow_grad = cuembed.backward(ones(1, 3), t, compressed=True)
    for call, arguments, error, message in [
        (opt.step, (ones(1, 4), None), TypeError, "t has type NoneType"),
        (opt.step, (ones(2, 4), t), ValueError, "grad_output"),
        (opt.step, (ones(1, 3), t), ValueError, "grad_output"),
        (opt.step, (ones(1, 4), long_t), ValueError, "7 rows"),
        (opt.step, (ones(1, 4), set_t), ValueError, "set"),
        (opt.step, (table[:1], t), ValueError, "overlaps"),
        (opt.apply, (None,), TypeError, "grad"),
        (opt.apply, (ones(5, 4),), ValueError, "grad"),
        (opt.apply, (ones(0, 4),), ValueError, "grad"),
        (opt.apply, (long_grad,), ValueError, "grad"),
        (opt.apply, (narrow_grad,), ValueError, "grad"),
    ]:
        with pytest.raises(error, match=message):
            call(*arguments)
    training.assert_holds(before)


BAD_SETS = [
    ({"tables": []}, ValueError, "tables"),
    ({"tables": [np.ones((6, 4)), None]}, TypeError, "table"),
    ({"tables": [np.ones((6, 4)), np.ones(6)]}, ValueError, r"\(6,\)"),
    ({"tables": [np.ones((6, 4)), np.ones((6, 4), np.int32)]}, TypeError, "table 1 has type int32"),
    ({"tables": [np.ones((6, 4)), np.ones((4, 6)).T]}, ValueError, "table"),
    ({"features": []}, ValueError, "features"),
    ({"features": [0, 2]}, ValueError, "feature"),
    ({"features": [-1]}, ValueError, "feature"),
    ({"features": [2**32]}, ValueError, "feature"),
    ({"features": [0.0]}, TypeError, "feature"),
    ({"mode": "median"}, ValueError, "median"),
    ({"mode": ["sum"]}, ValueError, "mode"),
    ({"mode": ["concat", "sum"]}, ValueError, "concat"),
    ({"mode": "concat"}, ValueError, "one width"),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD_SETS)
def test_bad_sets(changes, error, message):
    arguments = {"tables": [np.ones((6, 4)), np.ones((3, 2))], "mode": "sum", **changes}
    with pytest.raises(error, match=message):
        cuembed.TableSet(arguments.pop("tables"), **arguments)


def test_tables_on_two_devices(torch_gpu):
    table = torch_gpu.put(counting_table())
    with pytest.raises(ValueError, match=r"(?i)cpu"):
        cuembed.TableSet([table, table.cpu()], mode="sum")


def test_bad_calls_of_a_set(backend):
    arrays = [backend.put(counting_table()) for _ in range(2)]
    tables, maxima, concat = (cuembed.TableSet(arrays, mode=m) for m in ("sum", "max", "concat"))
    swapped = cuembed.TableSet(arrays, mode="sum", features=[1, 0])
    bags, coo = backend.put([[1], [2]]), {"bag_ids": [0, 1], "batch_size": 1}
    out, t = tables.forward(bags, return_transpose=True)
    grads, opt = tables.backward(out, t), cuembed.optim.SGD(tables, 0.1)
    lone_t = cuembed.transpose(bags[:1], num_rows=12, mode="sum")
    for call, message in [
        (lambda: tables.forward([1, 2, 3], [0, 1, 2, 3]), "2 features"),
        (lambda: tables.forward([1, 2], [0, 1, 2], batch_size=2), "batch_size"),
        (lambda: tables.forward(bags, out=out[:, :4]), "out"),
        (lambda: maxima.forward(bags, weights=[[1], [1]]), "max takes no weights"),
        (lambda: maxima.transpose(bags), "max"),
        (lambda: concat.forward([1, 2], **coo), "bag_ids"),
        (lambda: tables.backward(out[:, :4], t), "grad_output"),
        (lambda: tables.backward(out, lone_t), "single table"),
        (lambda: swapped.backward(out, t), "other shapes or features"),
        (lambda: cuembed.backward(out, t), "set"),
        (t.to_coo, "(?i)set"),
        (lambda: opt.apply({"0": grads[0], "2": grads[1]}), "other names"),
        (lambda: tables.backward(out, t, out=grads[:1]), "2 tables"),
        (lambda: tables.backward(out, t, out=grads[:1] * 2), "overlaps"),
        (lambda: tables.backward(out, t, accumulate=True), "out"),
        (lambda: tables.backward(out, t, capacity=3), "compressed"),
        (lambda: opt.step(out, lone_t), "single table"),
        (lambda: opt.apply(grads[:1]), "2 tables"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
