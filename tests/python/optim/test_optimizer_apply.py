"""`apply` makes the update of `step` from a stored gradient."""

import numpy as np
import pytest
from support.ops.batches import counting_table, make_table, random_batch, seeded
from support.ops.checks import assert_rows
from support.optim.rules import RULES
from support.optim.updates import Training, lone_table, prepare_step
from support.tables.sets import make_model, random_set_batch
from support.targets import FLOATS, numpy_type

import cuembed

FORMS = ["sparse", "padded", "summed", "dense"]


def stored(backward, gradient, t, form):
    """A list of gradients, one for each table."""
    if form == "summed":
        parts = [backward(gradient * share, t, compressed=True) for share in (1, -0.5)]
        return [a * 1.5 + b for a, b in zip(*parts, strict=True)]
    options = {"sparse": {"compressed": True}, "padded": {"compressed": True, "capacity": 3_000}}
    return backward(gradient, t, **options.get(form, {}))


def as_stored(grads, form, dtype):
    """Rounded to their type. A dense gradient names only its rows that are not all zeros."""
    results = []
    for rows, exact in grads:
        values = exact.values.astype(numpy_type(dtype)).astype(np.float64)
        kept = values.any(axis=1) | (form != "dense")
        results.append((rows[kept], exact._make(p[kept] for p in exact._replace(values=values))))
    return results


def backward_of_one(*arguments, **options):
    return [cuembed.backward(*arguments, **options)]


def check_apply(target, rules, model, tables, batch, form, dtype):
    is_set = isinstance(tables, cuembed.TableSet)
    gradient, t, grads = prepare_step(target, model, tables, batch)
    backward = tables.backward if is_set else backward_of_one
    ours = stored(backward, target.put(gradient, dtype), t, form)
    for rule in rules:
        training = Training(target, rule, tables)
        for number in range(2):
            with training.expecting(f"{rule}, update {number}", as_stored(grads, form, dtype)):
                training.opt.apply(ours if is_set else ours[0])
        training.stage.finish()


def check_table_apply(target, rules, width, form, dtype, grad_dtype, rows=50, bags=20):
    rng = seeded(width)
    table, batch = make_table(rng, rows, width), random_batch(rng, "csr-sum-weighted", rows, bags)
    model = lone_table(table, batch)
    check_apply(target, rules, model, target.put(table, dtype), batch, form, grad_dtype)


@pytest.mark.parametrize("width", [1, 8, 50, 132, 257])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_and_rule(backend, form, width):
    check_table_apply(backend, RULES, width, form, "float32", "float32")


@pytest.mark.parametrize("form", ["padded", "dense"])
@pytest.mark.parametrize(
    ("dtype", "grad_dtype"),
    [*((dtype, dtype) for dtype in FLOATS[1:]), ("float16", "float32"), ("bfloat16", "float32")],
)
def test_the_other_types(backend, dtype, grad_dtype, form):
    check_table_apply(backend, ["sgd", "rowwise", "adam"], 24, form, dtype, grad_dtype)


@pytest.mark.parametrize("form", ["sparse", "dense"])
def test_many_rows(backend, form):
    check_table_apply(backend, ["rowwise"], 4, form, "float32", "float32", 50_000, 15_000)


@pytest.mark.parametrize("form", FORMS)
def test_a_set_takes_one_gradient_for_each_table_and_counts_one_step(backend, form):
    rng = seeded(form)
    model = make_model(rng, [(31, 3), (9, 8), (40, 132), (7, 2)], features=[2, 0, 2])
    batch = random_set_batch(rng, model, "csr")
    check_apply(backend, RULES, model, model.on(backend), batch, form, "float32")


@pytest.mark.parametrize("rule", ["sgd", "momentum", "adagrad", "adam"])
@pytest.mark.parametrize("form", FORMS[:3])
def test_apply_and_step_round_alike(backend, form, rule):
    rng = seeded(form)
    table, batch = make_table(rng, 50, 16), random_batch(rng, "csr-sum", 50)
    stepped, applied = (Training(backend, rule, backend.put(table, "bfloat16")) for _ in range(2))
    t = cuembed.transpose(**batch.on(backend), num_rows=50)
    gradient = backend.put(rng.integers(-500, 500, (45, 16)) / 256, "float32")
    for _ in range(3):
        stepped.opt.step(gradient, t)
        applied.opt.apply(*stored(backward_of_one, gradient, t, form))
    applied.assert_holds(stepped.read())


def test_a_row_of_zeros_is_named_by_a_sparse_gradient_but_not_by_a_dense_one(backend):
    t = cuembed.transpose(backend.put([[1], [3]]), num_rows=6, mode="sum")
    gradient = backend.put([[0] * 4, [1] * 4], "float32")
    for compressed, second_row in ((True, 1), (False, 2)):
        table = backend.put(counting_table())
        opt = cuembed.optim.SGD(table, 1.0, weight_decay=0.5)
        opt.apply(cuembed.backward(gradient, t, compressed=compressed))
        assert_rows(backend, table, [1, second_row, 3, 1, 5, 6])


@pytest.mark.parametrize("value", [1.0, np.nan])
@pytest.mark.parametrize("column", [0, 299])
def test_one_number_names_a_dense_row(backend, column, value):
    table, gradient = backend.put(counting_table(300)), np.full((6, 300), -0.0, np.float32)
    gradient[3, column] = value
    cuembed.optim.SGD(table, 1.0, weight_decay=0.5).apply(backend.put(gradient))
    assert backend.get(table)[:, 150].tolist() == [1, 2, 3, 2, 5, 6]


def test_gradients_of_different_batches_add_up(mutable):
    table, gradient = mutable.put(counting_table()), mutable.put([[1] * 4], "float32")
    first, second = (
        cuembed.backward(
            gradient, cuembed.transpose(mutable.put([bag]), num_rows=6, mode="sum"), compressed=True
        )
        for bag in ([1, 4], [4, 5])
    )
    cuembed.optim.SGD(table, 1.0).apply(first + second)
    assert_rows(mutable, table, [1, 1, 3, 4, 3, 5])


@pytest.mark.parametrize("capacity", [None, 4])
def test_an_empty_gradient(backend, capacity):
    training = Training(backend, "adam", backend.put(counting_table()))
    t = cuembed.transpose(backend.put([[-1]]), num_rows=6, mode="sum", padding_idx=-1)
    grad = cuembed.backward(backend.nans((1, 4)), t, compressed=True, capacity=capacity)
    before = training.read()
    training.opt.apply(grad)
    training.assert_holds({**before, "step": 1})
