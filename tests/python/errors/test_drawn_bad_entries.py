"""Wild indices, offsets and bag ids among drawn bags are named, and harm nothing."""

import copy
import re

import hypothesis
import numpy as np
from support.drawn.drawing import drawn
from support.drawn.drawn_batches import (
    bags_on,
    covered,
    draw_case,
    draw_lengths,
    draw_model,
    draw_rows,
    draw_set_batch,
)
from support.ops.bounds import assert_rounded_once
from support.ops.checks import assert_matches, reported
from support.optim.rules import RULES
from support.optim.updates import Training, lone_table, prepare_step
from support.tables.caches import cache_on
from support.tables.packing import FORMATS, random_table
from support.targets import drain_errors, numpy_type

import cuembed


def spoiled(draw, values, positions, bound, allowed=None):
    """A copy in which some of `positions` lie outside [0, bound)."""
    hypothesis.assume(len(positions) > 0)
    # Those near 2^32 would be good ones if they were cut to 32 bits.
    wild = [bound, -1, -2, bound + 1, 2**31 - 1, -(2**31), 2**32, -(2**32), 2**63 - 1, -(2**63)]
    wild = [value for value in wild if value != allowed]
    count = draw.pick("bad entries", [1, 1, 1, 2, 1000])
    first = positions[draw.size("bad position", 0, len(positions) - 1)]
    result = values.astype(np.int64)
    result.flat[draw.rng.choice(positions, count - 1)] = draw.rng.choice(wild, count - 1)
    result.flat[first] = draw.pick("bad value", wild)
    fits = (result.astype(np.int32) == result).all()
    return result.astype(np.int32) if fits and draw.maybe("32 bits") else result


def bad_offsets(offsets, total, partial):
    """For each, whether an error may name it."""
    bad = (offsets < 0) | (offsets > total) | np.r_[False, offsets[1:] < offsets[:-1]]
    if not partial:
        bad[0] |= offsets[0] != 0
        bad[-1] |= offsets[-1] != total
    return bad


def spoiled_offsets(draw, offsets, total, partial=False):
    kind = draw.pick("offsets are", ["wild", "one off", "falling", "shuffled", "lengths"])
    result = offsets.astype(np.int64)
    if kind == "wild":
        result = spoiled(draw, offsets, np.arange(len(offsets)), total + 1)
    elif kind == "one off":
        result[draw.pick("end", [-1, 0])] += draw.pick("by", [1, -1])
    elif kind == "falling":
        at = draw.size("bad position", 0, len(offsets) - 1)
        result[at] = result[max(at - 1, 0)] - 1
    else:
        result = draw.rng.permutation(result) if kind == "shuffled" else np.diff(result, prepend=0)
    hypothesis.assume(bad_offsets(result, total, partial).any())
    return result


class Fault:
    """An array with bad entries, any of which the error may name."""

    def __init__(self, word, values, is_bad):
        self.word, self.values, self.is_bad = word, values.ravel(), is_bad.ravel()

    def expect(self, operation, call):
        """What `call` returns, which on the CPU is nothing."""
        result, pattern = None, rf"^{operation}: {self.word} (-?\d+) at position (\d+)"
        with reported(IndexError if self.word == "index" else ValueError, pattern) as caught:
            result = call()
        value, position = map(int, re.match(pattern, str(caught.value)).groups())
        assert self.is_bad[position] and self.values[position] == value, caught.value
        assert drain_errors() == []
        return result


def spoiled_batch(draw, batch, most_rows):
    bad = copy.copy(batch)
    if batch.offsets is not None and draw.maybe("in the offsets"):
        total = batch.indices.size
        # Other offsets may cover any index, and give it to any table.
        bad.indices = np.zeros_like(batch.indices)
        bad.offsets = spoiled_offsets(draw, batch.offsets, total, batch.partial)
        return bad, Fault("offset", bad.offsets, bad_offsets(bad.offsets, total, batch.partial))
    if batch.bag_ids is not None and draw.maybe("in the bag ids"):
        bad.bag_ids = spoiled(draw, batch.bag_ids, covered(batch), batch.batch_size)
        return bad, Fault("bag id", bad.bag_ids, bad.bag_ids != batch.bag_ids)
    bad.indices = spoiled(draw, batch.indices, covered(batch), most_rows, batch.padding_idx)
    return bad, Fault("index", bad.indices, bad.indices != batch.indices)


@drawn(4)
def test_a_lookup(backend, draw):
    kind = draw.pick("table", ["plain"] * 10 + ["cached", *FORMATS])
    case = draw_case(draw, is_exact=True, work=min(draw.work(), 2**16))
    bad, fault = spoiled_batch(draw, case.batch, len(case.table))
    calls = ["forward"] + ["forward with t"] * (kind not in FORMATS)
    if kind not in FORMATS and case.batch.mode != "max":
        calls += ["transpose", "weights_grad"]
    call, bags, good = draw.pick("call", calls), bags_on(draw, bad), case.batch.on(backend)
    if kind in FORMATS:
        table, case.table = random_table(backend, draw.rng, kind, *case.table.shape)
        case.dtype = "float32"
    elif kind == "cached":
        host = case.table.astype(numpy_type(case.dtype))
        table = cache_on(backend, host, draw.size("cache_rows", 1, len(host)))
    else:
        table = draw.put("table", case.table, case.dtype)

    def run():
        if call == "transpose":
            return cuembed.transpose(**bags, num_rows=len(case.table))
        if call == "weights_grad":
            return cuembed.weights_grad(backend.zeros(case.out_shape, case.dtype), table, **bags)
        return cuembed.forward(table, **bags, return_transpose=call != "forward")

    fault.expect(call.split()[0], run)
    exact, got = case.reference().forward(), backend.get(cuembed.forward(table, **good))
    assert_rounded_once(got, exact.values, case.error(exact), case.dtype)
    if kind == "plain":
        assert_matches(backend.get(table), case.table)


@drawn(1)
def test_an_update(backend, draw):
    work, is_set = min(draw.work(), 2**12), draw.maybe("a set")
    if is_set:
        model = draw_model(draw, work, "float32")
        batch, tables = draw_set_batch(draw, model, work), model.on(backend)
    else:
        case = draw_case(draw, is_exact=True, work=work)
        batch, tables = case.batch, backend.put(case.table, case.dtype)
        model = lone_table(case.table, batch)
    bad, fault = spoiled_batch(draw, batch, max(map(len, model.tables)))
    bags, rule = bags_on(draw, bad, model if is_set else None), draw.pick("rule", RULES)
    is_stored = draw.maybe("apply")
    training = Training(backend, rule, tables)
    gradient, t, grads = prepare_step(backend, model, tables, batch)
    gradient, before = backend.put(gradient, "float32"), training.read()

    def look_up():
        if is_set:
            return tables.forward(**bags, return_transpose=True)[1]
        return cuembed.forward(tables, **bags, return_transpose=True)[1]

    # Only a GPU gets as far as a transpose of bad input.
    marked = fault.expect("forward", look_up)
    if marked is not None and is_stored:
        backward = tables.backward if is_set else cuembed.backward
        training.opt.apply(backward(gradient, marked, compressed=True))
    elif marked is not None:
        training.opt.step(gradient, marked)
    training.assert_holds(before)
    with training.expecting("the next step", grads):
        training.opt.step(gradient, t)
    training.stage.finish()


@drawn(1)
def test_a_group(backend, draw):
    count, width = draw.pick("members", [1, 2, 3]), draw.width(256)
    tables = [draw.numbers((draw.size("rows", 1, 70), width), None, True) for _ in range(count)]
    good = [draw_rows(draw, len(each), draw.size("indices", 1, 600)) for each in tables]
    member, bad = draw.pick("bad member", range(count)), list(good)
    bad[member] = spoiled(draw, good[member], np.arange(len(good[member])), len(tables[member]))
    fault = Fault("index", bad[member], bad[member] != good[member])
    ours = [draw.put("table", each, "float32") for each in tables]
    indices = [backend.put(each) for each in bad]
    if draw.maybe("add"):
        ones = [backend.put(np.ones((len(each), width)), "float32") for each in bad]
        fault.expect("group_index_add", lambda: cuembed.group_index_add(ours, indices, ones))
    else:
        fault.expect("group_index_select", lambda: cuembed.group_index_select(ours, indices))
    everything = [backend.put(np.arange(len(each))) for each in tables]
    for out, table in zip(cuembed.group_index_select(ours, everything), tables, strict=True):
        assert_matches(backend.get(out), table)


@drawn(1)
def test_a_jagged_conversion(backend, draw):
    lengths = draw_lengths(draw, draw.size("sequences", 0, 600), 2100)
    good, total = np.r_[0, np.cumsum(lengths)], int(lengths.sum())
    bad = spoiled_offsets(draw, good, total)
    offsets, shape = backend.put(bad), (len(lengths), draw.size("length", 0, 9), draw.width(64))
    dense, values = (backend.zeros(each, "float16") for each in (shape, (total, shape[2])))
    calls = {
        "jagged_to_dense": lambda: cuembed.jagged_to_dense(values, offsets, shape[1]),
        "dense_to_jagged": lambda: cuembed.dense_to_jagged(dense, offsets, total=total),
        "bag_ids": lambda: cuembed.bag_ids(offsets, total=total),
    }
    name = draw.pick("call", calls)
    Fault("offset", bad, bad_offsets(bad, total, False)).expect(name, calls[name])
    ids = cuembed.bag_ids(backend.put(good), total=total)
    assert_matches(backend.get(ids), np.repeat(np.arange(len(lengths)), lengths))
