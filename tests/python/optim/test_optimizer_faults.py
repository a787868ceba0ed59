"""An update from bad input changes no row, state or step count."""

import pytest
from support.ops.batches import counting_table, make_table, random_batch, seeded
from support.ops.checks import reported
from support.optim.rules import RULES
from support.optim.updates import Training, lone_table, prepare_step
from support.tables.sets import make_model, random_set_batch, set_bags
from support.targets import drain_errors

import cuembed


def test_a_bad_index(mutable):
    training = Training(mutable, "sgd", mutable.put(counting_table()))
    before, gradient = training.read(), mutable.put([[1] * 4] * 2, "float32")
    with reported(IndexError, "index 6 at position 1"):
        t = cuembed.transpose(mutable.put([[1], [6]]), num_rows=6, mode="sum")
        training.opt.step(gradient, t)
    training.assert_holds(before)


def test_a_bad_row_in_the_last_gradient_of_a_set(backend):
    rng = seeded(0)
    model = make_model(rng, [(20, 4), (9, 8)])
    tables = model.on(backend)
    training = Training(backend, "adam", tables)
    gradient, t, _ = prepare_step(backend, model, tables, random_set_batch(rng, model, "csr"))
    grads = tables.backward(backend.put(gradient, "float32"), t, compressed=True)
    grads[1].rows[-1] = 9
    before = training.read()
    with reported(IndexError, "apply: index 9 "):
        training.opt.apply(grads)
    training.assert_holds(before)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("width", [8, 132])
@pytest.mark.parametrize("fault", ["indices", "offsets", "bag_ids"])
def test_a_marked_transpose_and_its_gradients(torch_gpu, fault, width, rule):
    rng = seeded(fault)
    table = make_table(rng, 30, width)
    batch = random_batch(rng, "coo-sum" if fault == "bag_ids" else "csr-sum", 30, bags=500)
    ours = torch_gpu.put(table, "float32")
    training = Training(torch_gpu, rule, ours)
    gradient, good_t, grads = prepare_step(torch_gpu, lone_table(table, batch), ours, batch)
    gradient = torch_gpu.put(gradient, "float32")
    getattr(batch, fault)[300] = 10**6
    t = cuembed.transpose(**batch.on(torch_gpu), num_rows=30)
    assert len(drain_errors()) == 1

    before = training.read()
    training.opt.step(gradient, t)
    training.assert_holds(before)
    marked, good = (cuembed.backward(gradient, u, compressed=True) for u in (t, good_t))
    for grad in (marked, marked * 2, good + marked):
        training.opt.apply(grad)
        training.assert_holds(before)
    with training.expecting("the next step", grads):
        training.opt.step(gradient, good_t)
    training.stage.finish()


def test_a_gradient_beyond_its_capacity(gpu):
    training = Training(gpu, "adam", gpu.put(counting_table()))
    t = cuembed.transpose(gpu.put([[1, 2, 3]]), num_rows=6, mode="sum")
    grad = cuembed.backward(gpu.put([[1] * 4], "float32"), t, compressed=True, capacity=2)
    assert len(drain_errors()) == 1
    before = training.read()
    training.opt.apply(grad)
    training.assert_holds(before)


@pytest.mark.parametrize("rule", ["sgd", "rowwise", "adam"])
@pytest.mark.parametrize("position", [0, -1])
def test_one_bad_index_holds_back_every_table_of_a_set(torch_gpu, position, rule):
    rng = seeded(rule)
    model = make_model(rng, [(20, 4), (9, 132), (50, 3)], "sum+mean")
    tables, batch = model.on(torch_gpu), random_set_batch(rng, model, "fixed")
    training = Training(torch_gpu, rule, tables)
    batch.indices.flat[position] = 50
    out, t = tables.forward(**set_bags(torch_gpu, model, batch), return_transpose=True)
    assert len(drain_errors()) == 1
    before = training.read()
    training.opt.step(out, t)
    training.assert_holds(before)
    training.opt.apply(tables.backward(out, t, compressed=True))
    training.assert_holds(before)
