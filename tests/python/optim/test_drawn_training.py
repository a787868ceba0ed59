"""Sets of tables, optimizers and caches on drawn tables and bags."""

from dataclasses import replace

import numpy as np
from support.drawn.drawing import Output, drawn
from support.drawn.drawn_batches import (
    MODES,
    bags_on,
    covered,
    draw_batch,
    draw_case,
    draw_model,
    draw_set_batch,
)
from support.ops.bounds import assert_rounded_once, sum_error, sum_type
from support.ops.checks import assert_matches
from support.ops.reference import Exact
from support.optim.rules import RULES
from support.optim.updates import Training, lone_table, prepare_step
from support.tables.caches import assert_same, assert_same_state, cache_on, optimizer_for
from support.tables.sets import SetReference
from support.targets import load

import cuembed

# A row's gradient then stays within float16.
MOST_UPDATED = 4_200


class SetCase:
    def __init__(self, draw):
        work, self.dtype = draw.work(), draw.dtype()
        self.is_exact = not draw.maybe("numbers that round", 3)
        self.model = draw_model(draw, work, self.dtype, self.is_exact)
        batch = draw_set_batch(draw, self.model, work, is_exact=self.is_exact)
        self.reference = SetReference(self.model, batch)
        self.tables = self.model.on(draw.target, self.dtype, lambda *a: draw.put("table", *a))
        self.bags = bags_on(draw, batch, self.model)


@drawn(5)
def test_forward_of_a_set(backend, draw):
    case = SetCase(draw)
    exact, error = case.reference.forward(), np.zeros(case.reference.shape)
    for reference, place in case.reference.parts:
        is_exact = case.is_exact and reference.batch.mode != "mean"
        error[place] = sum_error(reference.forward(), sum_type(case.dtype), is_exact)
    output = Output(draw, case.reference.shape, case.dtype)
    with_transpose = draw.maybe("return_transpose")
    with draw.memory(case.bags["indices"]):
        out = case.tables.forward(**case.bags, **output.options, return_transpose=with_transpose)
    got = output.read(out[0] if with_transpose else out)
    assert_rounded_once(got, exact.values, error, output.dtype)


@drawn(4)
def test_backward_of_a_set(backend, draw):
    case = SetCase(draw)
    gradient = draw.numbers(case.reference.shape, case.dtype, case.is_exact, 4)
    expected = case.reference.compressed_backward(gradient)
    if "max" in case.model.modes or draw.maybe("t comes from forward"):
        _, t = case.tables.forward(**case.bags, return_transpose=True)
    else:
        t = case.tables.transpose(**case.bags)
    form = draw.pick("form", ["full", "compressed", "capacity", "accumulate"])
    options = {"compressed": form in ("compressed", "capacity")}
    if form == "capacity":
        options["capacity"] = [len(rows) + number for number, (rows, _) in enumerate(expected)]
    if form == "accumulate":
        outs = [draw.put("out", np.full(each.shape, 3), case.dtype) for each in case.model.tables]
        options |= {"out": outs, "accumulate": True}
    ours, start = draw.put("grad_output", gradient, case.dtype), 3 * (form == "accumulate")
    with draw.memory(ours):
        grads = case.tables.backward(ours, t, **options)
    for number, (grad, (rows, exact)) in enumerate(zip(grads, expected, strict=True)):
        if options["compressed"]:
            spare = number * (form == "capacity")
            assert_matches(backend.get(grad.rows), np.pad(rows, (0, spare), constant_values=-1))
            grad, rows = grad.values, np.arange(len(rows))
        got = backend.get(grad)
        exact = Exact(exact.values + start, exact.scale + start, exact.terms + 1)
        is_exact = case.is_exact and case.model.has_exact_sums(number)
        error = sum_error(exact, sum_type(case.dtype), is_exact)
        assert_rounded_once(got[rows], exact.values, error, case.dtype)
        assert (np.delete(got, rows, axis=0) == start).all()


def as_stored(target, grad):
    """The rows that a stored gradient names, and their values, which carry no error."""
    if isinstance(grad, cuembed.SparseGrad):
        rows, values = target.get(grad.rows), target.get(grad.values)
        named = rows >= 0
    else:
        values = target.get(grad)
        rows, named = np.arange(len(values)), values.any(axis=1)
    return rows[named], Exact(values[named], 0, 0)


def check_update(draw, model, tables, batch, dtype):
    target, is_set = draw.target, isinstance(tables, cuembed.TableSet)
    rule, is_stochastic = draw.pick("rule", RULES), draw.maybe("stochastic_rounding")
    training = Training(target, rule, tables, is_stochastic)
    gradient, t, grads = prepare_step(target, model, tables, batch, draw.rng.integers(2**32))
    grad_dtype = draw.pick("grad_output dtype", [dtype, dtype, "float32", "float64", "bfloat16"])
    ours = draw.put("grad_output", gradient, grad_dtype)
    form = draw.pick("form", ["step", "step", "step", "compressed", "capacity", "full"])
    if form == "step":
        with training.expecting(rule, grads):
            training.opt.step(ours, t)
    else:
        options = {"compressed": form != "full"}
        if form == "capacity":
            options["capacity"] = max(len(rows) for rows, _ in grads) + 5
        # These two types are used as they are.
        options["out_dtype"] = draw.pick("stored as", [dtype, sum_type(dtype)])
        stored = (tables.backward if is_set else cuembed.backward)(ours, t, **options)
        grads = [as_stored(target, grad) for grad in (stored if is_set else [stored])]
        with training.expecting(rule, grads):
            training.opt.apply(stored)
    training.stage.finish()


@drawn(6)
def test_an_update(backend, draw):
    case = draw_case(draw, work=min(draw.work(), 2**16), is_exact=True, most=MOST_UPDATED)
    values = draw.numbers(case.table.shape, case.dtype, is_exact=False)
    place = draw.place("table")
    table, buffer = place.with_buffer(values, case.dtype)
    check_update(draw, lone_table(values, case.batch), table, case.batch, case.dtype)
    assert np.isfinite(place.read(buffer, values.shape)).all()


@drawn(2)
def test_an_update_of_a_set(backend, draw):
    work, dtype = min(draw.work(), 2**15), draw.dtype()
    model = draw_model(draw, work, dtype, is_exact=False)
    widest = max(model.tables[table].shape[1] for table in model.features)
    batch = draw_set_batch(draw, model, min(work, MOST_UPDATED * widest))
    tables = model.on(backend, dtype, lambda *given: draw.put("table", *given))
    check_update(draw, model, tables, batch, dtype)


ACTIONS = ["forward", "step", "prefetch", "apply", "weights_grad", "flush", "invalidate"]


@drawn(2)
def test_a_cached_table_has_the_bits_of_a_plain_one(backend, draw):
    work, dtype = min(draw.work(), 2**14), draw.dtype()
    width = draw.width(work)
    rows = draw.size("num_rows", 1, min(4 * work // width, 1030))
    values, place = draw.numbers((rows, width), dtype, is_exact=False), draw.place("table")
    # The order of an update's sums goes by the alignment, so both get the same.
    host_place = replace(place, target=load("numpy"))
    host, buffer = host_place.with_buffer(values, dtype)
    plain, cached = place(values, dtype), cache_on(backend, host, draw.size("cache_rows", 1, rows))
    rule, is_stochastic = draw.pick("rule", RULES), draw.maybe("stochastic_rounding")
    twins = [plain, cached]
    optimizers = [optimizer_for(rule, each, stochastic_rounding=is_stochastic) for each in twins]
    batches = [
        draw_batch(draw, [rows], [draw.pick("mode", MODES)], work // width, is_exact=False)
        for _ in range(3)
    ]
    all_bags, transposes = [bags_on(draw, batch) for batch in batches], {}

    for _ in range(draw.pick("actions", [2, 5, 8, 12])):
        action, number = draw.pick("action", ACTIONS[:3] + ACTIONS), draw.pick("batch", range(3))
        batch, bags = batches[number], all_bags[number]
        # An update may come late, when its rows have been evicted.
        if action == "forward" or (action in ("step", "apply") and number not in transposes):
            results = [cuembed.forward(each, **bags, return_transpose=True) for each in twins]
            outs, transposes[number] = zip(*results, strict=True)
            assert_same(outs[1], outs[0])
        if action in ("step", "apply", "weights_grad"):
            gradient = draw.rng.standard_normal((*batch.leading_shape, width)) / 64
            gradient = backend.put(gradient, draw.pick("grad dtype", [dtype, "float32"]))
        if action in ("step", "apply"):
            for optimizer, t in zip(optimizers, transposes[number], strict=True):
                if action == "step":
                    optimizer.step(gradient, t)
                else:
                    optimizer.apply(cuembed.backward(gradient, t, compressed=number > 0))
        elif action == "weights_grad" and batch.mode != "max":
            assert_same(*(cuembed.weights_grad(gradient, each, **bags) for each in (cached, plain)))
        elif action == "prefetch":
            indices = backend.put(batch.indices.ravel()[covered(batch)])
            cached.prefetch(indices, padding_idx=batch.padding_idx)
        elif action in ("flush", "invalidate"):
            assert_same(cached, plain)
            if action == "invalidate":
                cached.invalidate()
    assert_same_state(optimizers[1], optimizers[0])
    assert_matches(host_place.read(buffer, values.shape), backend.get(plain))
