"""Wrong shapes, types and devices, shared memory and damaged files are refused without harm."""

import json
import math
from dataclasses import dataclass
from typing import Any

import hypothesis
import numpy as np
import pytest
from support.drawn.drawing import drawn
from support.drawn.drawn_batches import draw_batch
from support.ops.batches import small_integers
from support.ops.checks import assert_matches
from support.optim.rules import RULES
from support.optim.updates import Training
from support.targets import numpy_type

import cuembed

INTEGERS = ("indices", "offsets", "bag_ids")
NEVER_COPIED = ("table", "out", "matrix", "inputs", "targets")


@dataclass
class Call:
    """A good call on small integers. Arrays have the names that errors give them."""

    name: str
    run: Any  # takes the arrays by name, and returns one or None
    arrays: dict
    written: str | None
    # Pairs of an array and an axis, whose length another argument fixes.
    fixed: list

    def on(self, target):
        return {name: target.put(values) for name, values in self.arrays.items()}

    def outcome(self, target, arrays):
        result = self.run(**arrays)
        return target.get(arrays[self.written] if self.written else result)


def draw_call(draw, names):
    name, dtype = draw.pick("call", names), draw.dtype()
    rows, width, count = (draw.size(label, 2, 40) for label in ("rows", "width", "count"))

    def floats(*shape):
        return small_integers(draw.rng, shape, 4).astype(numpy_type(dtype))

    table, ids = floats(rows, width), draw.rng.integers(0, rows, count)
    if name == "gemv":
        arrays = {"matrix": table, "vector": floats(width), "out": floats(rows)}
        return Call(name, cuembed.gemv, arrays, "out", [("vector", 0), ("out", 0), ("matrix", 1)])
    if name == "group_index_select":
        arrays = {"inputs": table, "indices": ids}

        def select(inputs, indices):
            return cuembed.group_index_select([inputs], [indices])[0]

        return Call(name, select, arrays, None, [])
    if name == "group_index_add":
        arrays = {"targets": table, "indices": ids, "values": floats(count, width)}

        def add(targets, indices, values):
            cuembed.group_index_add([targets], [indices], [values])

        return Call(name, add, arrays, "targets", [("values", 0), ("values", 1), ("indices", 0)])
    if name == "jagged_to_dense":
        arrays = {"values": table, "offsets": np.array([0, 1, rows])}
        return Call(name, lambda **a: cuembed.jagged_to_dense(**a, max_length=3), arrays, None, [])

    batch = draw_batch(draw, [rows], ["sum"], 2 * count, is_set=True)
    hypothesis.assume(batch.indices.size > 0 and batch.leading_shape[0] > 1)
    bags = {k: v for k, v in vars(batch).items() if isinstance(v, np.ndarray)}
    options = {k: v for k, v in vars(batch).items() if k not in bags}
    out = floats(*batch.leading_shape, width)
    fixed = [(k, 0) for k in ("weights", "bag_ids") if k in bags]
    if name in ("forward", "forward of a set"):

        def forward(table, **arrays):
            if name == "forward":
                return cuembed.forward(table, **arrays, **options)
            tables = cuembed.TableSet({"table": table}, mode="sum")
            return tables.forward(**arrays, **{k: v for k, v in options.items() if k != "mode"})

        fixed += [("out", 0), ("out", 1), ("table", 1)]
        return Call(name, forward, {"table": table, "out": out, **bags}, "out", fixed)
    fixed_gradient = [("grad_output", 0), ("grad_output", 1)]
    if name == "weights_grad":
        arrays = {"grad_output": out, "table": table, **bags}
        fixed += fixed_gradient
        return Call(name, lambda **a: cuembed.weights_grad(**a, **options), arrays, None, fixed)
    t = cuembed.transpose(**batch.on(draw.target), num_rows=rows)
    if name == "backward":
        arrays, fixed = {"grad_output": out, "out": table}, [*fixed_gradient, ("out", 0)]
        return Call(name, lambda **a: cuembed.backward(**a, t=t), arrays, "out", fixed)

    def update(table, grad_output=None, grad=None):
        optimizer = cuembed.optim.SGD(table, 0.5, stochastic_rounding=False)
        return optimizer.step(grad_output, t) if name == "step" else optimizer.apply(grad)

    if name == "step":
        fixed = [*fixed_gradient, ("table", 0)]
        return Call(name, update, {"table": table, "grad_output": out}, "table", fixed)
    arrays = {"table": table, "grad": floats(rows, width)}
    return Call(name, update, arrays, "table", [("grad", 0), ("grad", 1)])


WRITERS = ["forward", "forward of a set", "backward", "step", "apply", "gemv", "group_index_add"]
CALLS = [*WRITERS, "weights_grad", "group_index_select", "jagged_to_dense"]


def expect_refusal(target, call, name, wrong, message):
    expected, arrays = call.outcome(target, call.on(target)), call.on(target)
    with pytest.raises((TypeError, ValueError), match=rf"^\w+: .*({message})"):
        call.run(**arrays | {name: wrong})
    if call.written:
        assert_matches(target.get(arrays[call.written]), call.arrays[call.written].astype(float))
    assert_matches(call.outcome(target, arrays), expected)


@drawn(2)
def test_a_wrong_shape_type_or_layout(backend, draw):
    call = draw_call(draw, CALLS)
    fault = draw.pick(
        "fault", ["type", "axes", "layout", "object"] + ["length"] * 3 * bool(call.fixed)
    )
    if fault == "length":
        name, axis = draw.pick("argument and axis", call.fixed)
        shape = list(call.arrays[name].shape)
        shape[axis] = draw.pick("length", [shape[axis] + 1, shape[axis] - 1, 2 * shape[axis], 0])
        wrong = backend.put(np.zeros(shape, call.arrays[name].dtype))
        # Either of the two that disagree may be named.
        return expect_refusal(backend, call, name, wrong, "expected|but")
    names = [name for name in call.arrays if fault != "layout" or name in NEVER_COPIED]
    # Jagged values may have any number of axes.
    names = [n for n in names if (fault, call.name, n) != ("axes", "jagged_to_dense", "values")]
    hypothesis.assume(names)
    name = draw.pick("argument", names)
    values, message = call.arrays[name], name
    if fault == "type":
        others = ["float32", "float16", "bool"] if name in INTEGERS else ["complex64"]
        others += ["int32", "uint8", "bool"] * (name in NEVER_COPIED)
        wrong = backend.put(np.zeros(values.shape, draw.pick("wrong dtype", others)))
    elif fault == "axes":
        wrong, message = backend.put(values[None, None]), f"{name}|expected"
    elif fault == "layout":
        wrong = backend.put(np.repeat(values, 2, axis=-1))[..., ::2]
    else:
        wrong = draw.pick("object", ["text", object, print])
    return expect_refusal(backend, call, name, wrong, message)


class Elsewhere:
    """Stands for an array on another device where there is only the CPU."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return 10, 0


@drawn(1)
def test_an_array_on_another_device(backend, draw):
    call = draw_call(draw, CALLS)
    name = draw.pick("argument", call.arrays)
    host = call.arrays[name].copy()
    if not backend.on_gpu:
        host = Elsewhere(host.astype(np.float32) if "float" in host.dtype.name else host)
    expect_refusal(backend, call, name, host, " is on ")


@drawn(2)
def test_an_output_and_an_input_in_one_buffer(backend, draw):
    call = draw_call(draw, WRITERS)
    written = call.arrays[call.written]
    partners = [k for k, v in call.arrays.items() if k != call.written and v.dtype == written.dtype]
    names = [draw.pick("input", partners), call.written]
    shapes = [call.arrays[name].shape for name in names]
    # Rows of one pitch can lie side by side. Weights with gaps would be copied.
    pitch = shapes[0][-1] + shapes[1][-1] + draw.pick("spare columns", [0, 1])
    has_gaps = [
        name != "weights" and written.ndim == len(shape) == 2
        for name, shape in zip(names, shapes, strict=True)
    ]
    padded = [
        (shape[0], pitch) if may and draw.maybe("side by side") else shape
        for shape, may in zip(shapes, has_gaps, strict=True)
    ]
    sizes = [math.prod(shape) for shape in padded]
    ends = [sizes[0], -sizes[1], shapes[0][-1], -shapes[1][-1], 0, pitch]
    distance = draw.pick("distance", [*ends, int(draw.rng.integers(-sizes[1], sizes[0]))])
    distance += draw.pick("and", [0, -1, 1])
    starts = max(-distance, 0), max(distance, 0)

    def views(buffer):
        return [
            buffer[start : start + size].reshape(outer)[..., : shape[-1]]
            for start, size, outer, shape in zip(starts, sizes, padded, shapes, strict=True)
        ]

    before = np.full(sum(sizes) + abs(distance), 3, written.dtype)
    read, write = views(np.arange(len(before)))
    for view, name in zip(views(before), names, strict=True):
        view[...] = call.arrays[name]
    buffer = backend.put(before)
    arrays = call.on(backend) | dict(zip(names, views(buffer), strict=True))
    expected, after = call.outcome(backend, call.on(backend)), before.astype(np.float64)
    try:
        call.run(**arrays)
    except ValueError as error:
        assert "overlaps" in str(error)
        # Rows that interleave at different pitches may be refused, though they do not touch.
        assert read.min() <= write.max() and write.min() <= read.max()
    else:
        assert not np.isin(read, write).any(), "the overlap went unnoticed"
        after[write] = expected
    assert_matches(backend.get(buffer), after)


JUNK = (None, -1, 2**64, 0.5, "", "F64", "9" * 5000, True, (), (1,), (0, 2**63), ((1,), (2,)))


def with_junk_in_header(draw, whole):
    end = 8 + int.from_bytes(whole[:8], "little")
    parent, key = {"header": json.loads(whole[8:end])}, "header"
    root = parent
    for _ in range(draw.pick("depth", [2, 2, 3, 3, 1, 0])):
        if isinstance(node := parent[key], dict | list) and node:
            parent, key = (
                node,
                draw.pick("key", node if isinstance(node, dict) else range(len(node))),
            )
    if parent is not root and draw.maybe("dropped", 4):
        del parent[key]
    else:
        parent[key] = JUNK[draw.pick("junk", range(len(JUNK)))]
    text = json.dumps(root["header"]).encode()
    return len(text).to_bytes(8, "little") + text + whole[end:]


def damaged(draw, whole, kind):
    if kind == "junk in the header":
        return with_junk_in_header(draw, whole)
    anywhere = int(draw.rng.integers(len(whole)))
    at = draw.pick("at", [anywhere] * 6 + [anywhere % 8, len(whole) - 1])
    span = draw.rng.bytes(min(draw.size("bytes", 1, 600), len(whole) - at))
    return {
        "a flipped bit": whole[:at] + bytes([whole[at] ^ 1 << span[0] % 8]) + whole[at + 1 :],
        "noise": whole[:at] + span + whole[at + len(span) :],
        "zeros": whole[:at] + bytes(len(span)) + whole[at + len(span) :],
        "cut short": whole[:at],
        "bytes lost": whole[:at] + whole[at + len(span) :],
        "bytes added": whole[:at] + span + whole[at:],
    }[kind]


DAMAGE = ["a flipped bit", "noise", "zeros", "cut short", "bytes lost", "bytes added"]


@drawn(2)
def test_a_damaged_checkpoint(backend, draw, tmp_path):
    path, dtype, rule = tmp_path / "model.safetensors", draw.dtype(), draw.pick("rule", RULES)
    shapes = [(draw.size("rows", 1, 20), draw.size("width", 1, 20)) for _ in "ab"]
    named = {
        name: draw.put("table", draw.numbers(shape, dtype, is_exact=False), dtype)
        for name, shape in zip("ab"[: draw.pick("tables", [1, 2])], shapes, strict=False)
    }
    tables = cuembed.TableSet(named, mode="sum")
    training = Training(backend, rule, tables)
    cuembed.save(path, tables, training.opt)
    whole, saved = path.read_bytes(), training.read()
    for name, array in (named | training.opt.state_dict()).items():
        if name != "lr":
            array[...] = 7
    before = {name: value if name == "lr" else value * 0 + 7 for name, value in saved.items()}
    kind = draw.pick("damage", DAMAGE + ["junk in the header"] * 3)
    path.write_bytes(damaged(draw, whole, kind))
    try:
        cuembed.load(path, tables, training.opt)
    except ValueError as error:
        assert str(error).startswith(f"load: {path}: ")
        training.assert_holds(before)
        path.write_bytes(whole)
        cuembed.load(path, tables, training.opt)
    else:
        # Some damage is harmless, such as that to optional metadata or to the stored rate.
        assert kind != "cut short"
    training.assert_holds(saved)
