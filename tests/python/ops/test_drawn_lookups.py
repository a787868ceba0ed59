"""Lookups and their gradients on drawn tables and bags, against float64."""

from dataclasses import replace

import numpy as np
from support.drawn.drawing import Output, drawn
from support.drawn.drawn_batches import LINEAR_MODES, bags_on, draw_batch, draw_case
from support.ops.bounds import assert_rounded_once, roundoff, sum_error, sum_type
from support.ops.checks import assert_matches, check_coo
from support.ops.reference import Reference
from support.tables.packing import FORMATS, random_table
from support.targets import numpy_type, type_name

import cuembed


def transpose_of(draw, case):
    bags = bags_on(draw, case.batch)
    if case.batch.mode == "max" or draw.maybe("t comes from forward"):
        table = draw.put("table", case.table, case.dtype)
        return cuembed.forward(table, **bags, return_transpose=True)[1]
    return cuembed.transpose(**bags, num_rows=len(case.table))


@drawn(12)
def test_forward(backend, draw):
    case = draw_case(draw)
    exact = case.reference().forward()
    values = case.table
    if draw.maybe("a table that the CPU prefetches", 16):
        rows = (1 << 20) // numpy_type(case.dtype).itemsize // values.shape[1] + 1
        values = np.pad(values, ((0, rows), (0, 0)), constant_values=np.nan)
    table, bags = draw.put("table", values, case.dtype), bags_on(draw, case.batch)
    output, error = Output(draw, case.out_shape, case.dtype), case.forward_error(exact)
    # Longer sums of 16 bits have no useful bound.
    is_short = case.is_exact and exact.terms.max(initial=0) <= 32
    if "16" in case.dtype and is_short and draw.maybe("sums of 16 bits", 3):
        bags["sum_dtype"], error = case.dtype, sum_error(exact, case.dtype)
    with_transpose = draw.maybe("return_transpose")
    with draw.memory(table):
        out = cuembed.forward(table, **bags, **output.options, return_transpose=with_transpose)
    got = output.read(out[0] if with_transpose else out)
    assert_rounded_once(got, exact.values, error, output.dtype)


@drawn(6)
def test_quantized_forward(backend, draw):
    case, format = draw_case(draw, is_exact=True), draw.pick("format", FORMATS)
    table, values = random_table(backend, draw.rng, format, *case.table.shape, draw.place("table"))
    case = replace(case, table=values, dtype="float32")
    exact, output = case.reference().forward(), Output(draw, case.out_shape, "float32")
    out = cuembed.forward(table, **bags_on(draw, case.batch), **output.options)
    assert_rounded_once(output.read(out), exact.values, case.error(exact), output.dtype)


@drawn(6)
def test_transpose(backend, draw):
    # Each few bits of the row count add a pass to the sort.
    bits = draw.integer("bits of num_rows", 0, 32)
    num_rows = int(np.clip(2**bits + draw.pick("more rows", [0, -1, 1]), 1, 2**32 - 2))
    mode = draw.pick("mode", LINEAR_MODES)
    batch = draw_batch(draw, [num_rows], [mode], draw.work(), edges=(2048, 16_384, 40_960))
    bags = bags_on(draw, batch)
    with draw.memory(bags["indices"]):
        check_coo(backend, cuembed.transpose(**bags, num_rows=num_rows), Reference(batch))


@drawn(8)
def test_full_backward(backend, draw):
    case = draw_case(draw)
    gradient = draw.numbers(case.out_shape, case.dtype, case.is_exact, 4)
    exact = case.reference().backward(gradient, len(case.table))
    forms = ["new", "out_dtype", "out", "accumulate"]
    output = Output(draw, case.table.shape, case.dtype, forms)
    if output.start is not None:
        start = output.start
        exact = exact._make((exact.values + start, exact.scale + np.abs(start), exact.terms + 1))
    t, ours = transpose_of(draw, case), draw.put("grad_output", gradient, case.dtype)
    with draw.memory(ours):
        grad = cuembed.backward(ours, t, **output.options)
    assert_rounded_once(output.read(grad), exact.values, case.error(exact), output.dtype)


@drawn(6)
def test_compressed_backward(backend, draw):
    case = draw_case(draw)
    gradient = draw.numbers(case.out_shape, case.dtype, case.is_exact, 4)
    rows, exact = case.reference().compressed_backward(gradient)
    output = Output(draw, exact.values.shape, case.dtype, ["new", "out_dtype"])
    spare = draw.pick("spare capacity", [None, None, 0, 1, 33, 130])
    capacity = None if spare is None else len(rows) + spare
    t, ours = transpose_of(draw, case), draw.put("grad_output", gradient, case.dtype)
    with draw.memory(ours):
        grad = cuembed.backward(ours, t, compressed=True, capacity=capacity, **output.options)
    assert int(grad.count) == len(rows)
    assert_matches(backend.get(grad.rows), np.pad(rows, (0, spare or 0), constant_values=-1))
    used, unused = np.split(output.read(grad.values), [len(rows)])
    assert_rounded_once(used, exact.values, case.error(exact), output.dtype)
    assert_matches(unused, np.zeros((spare or 0, case.table.shape[1])))
    if draw.maybe("to_dense", 4):
        dense = np.zeros(case.table.shape)
        dense[rows] = used
        assert_matches(backend.get(grad.to_dense()), dense)


@drawn(5)
def test_weights_grad(backend, draw):
    case = draw_case(draw, LINEAR_MODES)
    gradient = draw.numbers(case.out_shape, case.dtype, case.is_exact, 4)
    exact = case.reference().weights_grad(gradient)
    table, bags = draw.put("table", case.table, case.dtype), bags_on(draw, case.batch)
    with draw.memory(table):
        grad = cuembed.weights_grad(draw.put("grad_output", gradient, case.dtype), table, **bags)
    dtype = case.dtype if case.batch.weights is None else case.batch.weights.dtype.name
    assert type_name(grad) == dtype
    assert_rounded_once(backend.get(grad), exact.values, case.error(exact), dtype)


@drawn(3)
def test_backward_is_the_adjoint_of_forward(backend, draw):
    case = draw_case(draw)
    gradient = draw.numbers(case.out_shape, case.dtype, case.is_exact, 4)
    wide = {"out_dtype": sum_type(case.dtype)}
    table, bags = draw.put("table", case.table, case.dtype), bags_on(draw, case.batch)
    out, t = cuembed.forward(table, **bags, **wide, return_transpose=True)
    grad = cuembed.backward(draw.put("grad_output", gradient, case.dtype), t, **wide)
    reference = case.reference()
    sides = [
        (backend.get(out), gradient, reference.forward()),
        (backend.get(grad), case.table, reference.backward(gradient, len(case.table))),
    ]
    # The reference gives only the bounds: of each result, and of its dot product in float64.
    allowed = sum(
        np.vdot(case.error(exact) + got.size * roundoff("float64") * np.abs(got), np.abs(other))
        for got, other, exact in sides
    )
    left, right = (np.vdot(got, other) for got, other, _ in sides)
    assert abs(left - right) <= allowed


def poisoned(draw, values, row):
    """A copy with NaN or infinity in some columns of one row, and which those are."""
    columns = draw.rng.random(values.shape[1]) < draw.pick("share of columns", [1, 0.3])
    values = values.copy()
    values[row, columns] = float(draw.pick("poison", ["nan", "inf", "-inf"]))
    return values, columns


@drawn(4)
def test_a_row_that_is_not_finite_reaches_only_the_bags_that_name_it(backend, draw):
    case = draw_case(draw)
    reference, (num_rows, width) = case.reference(), case.table.shape
    # Absent entries are apt to read row 0, or the last.
    row = draw.pick("row", [0, num_rows - 1, int(draw.rng.integers(num_rows))])
    values, columns = poisoned(draw, case.table, row)
    place, bags = draw.place("table"), bags_on(draw, case.batch)
    tables, mode = [place(each, case.dtype) for each in (case.table, values)], case.batch.mode
    if mode != "concat" and case.batch.indices.ndim < 3 and draw.maybe("as a set", 3):
        del bags["mode"]
        outs = [cuembed.TableSet([table], mode=mode).forward(**bags) for table in tables]
    else:
        outs = [cuembed.forward(table, **bags) for table in tables]
    clean, got = (backend.get(out).reshape(-1, width) for out in outs)
    naming = np.isin(np.arange(len(got)), reference.bags[reference.rows == row])
    reached = np.outer(naming & (reference.inverse_totals != 0), columns)
    assert_matches(got[~reached], clean[~reached])
    if mode == "max":
        assert_matches(got, Reference(case.batch, values).forward().values.reshape(got.shape))
    else:
        assert not np.isfinite(got[reached]).any()


@drawn(3)
def test_a_gradient_that_is_not_finite_reaches_only_the_rows_of_its_bag(backend, draw):
    case = draw_case(draw)
    reference, width = case.reference(), case.table.shape[1]
    count = reference.bag_count
    # With a spare row, for a batch of no bags.
    gradient = draw.numbers((count + 1, width), case.dtype, case.is_exact, 4)
    bag = draw.pick("bag", [0, max(count - 1, 0), int(draw.rng.integers(max(count, 1)))])
    values, columns = poisoned(draw, gradient, bag)
    t, place = transpose_of(draw, case), draw.place("grad_output")
    clean, got = (
        backend.get(cuembed.backward(place(each[:count].reshape(case.out_shape), case.dtype), t))
        for each in (gradient, values)
    )
    passes = (reference.bags == bag) & (reference.inverse_totals[reference.bags] != 0)
    shares = np.broadcast_to(reference.shares[passes] != 0, (passes.sum(), width))
    may, must = np.zeros((2, *got.shape), bool)
    # A weight of zero may or may not be multiplied out. A maximum's losers get nothing.
    np.logical_or.at(may, reference.rows[passes], columns & (shares | (case.batch.mode != "max")))
    np.logical_or.at(must, reference.rows[passes], columns & shares)
    assert_matches(got[~may], clean[~may])
    assert not np.isfinite(got[must]).any()
