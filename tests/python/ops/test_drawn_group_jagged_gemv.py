"""Group select and add, the jagged conversions and GEMV on drawn arrays, against float64."""

import numpy as np
from support.drawn.drawing import Output, drawn
from support.drawn.drawn_batches import cpu_edges, draw_lengths, draw_rows, narrowed
from support.ops.bounds import assert_rounded_once, rounded, sum_error, sum_type
from support.ops.checks import assert_matches
from support.ops.reference import Exact, sum_by
from support.tables.packing import FORMATS, random_table
from support.targets import type_name

import cuembed


def draw_members(draw, is_exact):
    """The values, the type and the indices of each."""
    count = draw.pick("members", [1, 2, 2, 3, 4])
    work, members = draw.work() // count, []
    for _ in range(count):
        dtype, width = draw.dtype(), draw.width(work)
        rows = draw.size("num_rows", 1, min(work // 2 // width, 4100))
        lookups = draw.size("indices", 0, min(work // width, 20_000), *cpu_edges(width, dtype))
        indices = narrowed(draw, "indices", draw_rows(draw, rows, lookups))
        members.append((draw.numbers((rows, width), dtype, is_exact), dtype, indices))
    return members


@drawn(3)
def test_group_index_select(backend, draw):
    members = draw_members(draw, is_exact=False)
    inputs = [draw.put("input", values, dtype) for values, dtype, _ in members]
    indices = [draw.place("indices", has_gaps=False)(rows) for _, _, rows in members]
    # Copies of the first member push the others to the end of a launch, and into the next.
    is_small = members[0][2].size * members[0][0].shape[1] < 1000
    copies = draw.pick("copies", [0] * 6 + [33, 279, 280]) if is_small else 0
    with draw.memory(inputs[0]):
        outs = cuembed.group_index_select(
            inputs[:1] * copies + inputs, indices[:1] * copies + indices
        )
    for out, (values, dtype, rows) in zip(outs[copies:], members, strict=True):
        assert type_name(out) == dtype
        assert_matches(backend.get(out), values[rows])


@drawn(3)
def test_group_index_add(backend, draw):
    is_exact = not draw.maybe("numbers that round", 3)
    members, values_dtype = draw_members(draw, is_exact), draw.dtype("values dtype")
    places = [draw.place("target") for _ in members]
    targets = [
        place.with_buffer(*member[:2]) for place, member in zip(places, members, strict=True)
    ]
    values = [
        draw.numbers((len(rows), start.shape[1]), values_dtype, is_exact)
        for start, _, rows in members
    ]
    cuembed.group_index_add(
        [view for view, _ in targets],
        [draw.place("indices", has_gaps=False)(rows) for _, _, rows in members],
        [draw.put("values", each, values_dtype) for each in values],
    )
    for number, (start, dtype, rows) in enumerate(members):
        added = sum_by(rows, values[number], len(start))
        exact = Exact(added.values + start, added.scale + np.abs(start), added.terms + 1)
        error = sum_error(exact, sum_type(values_dtype), is_exact) * (added.terms > 0)
        got = places[number].read(targets[number][1], start.shape)
        assert_rounded_once(got, exact.values, error, dtype)


@drawn(4)
def test_jagged_and_dense(backend, draw):
    work, dtype = draw.work(), draw.dtype()
    width = draw.width(work)
    most = min(work // width, 20_000)
    batch = draw.size("sequences", 0, min(most, draw.pick("most sequences", [5, 70, 4100])))
    lengths = draw_lengths(draw, batch, most)
    max_length = draw.size("max_length", 0, most // max(batch, 1))
    offsets, total = np.r_[0, np.cumsum(lengths)], int(lengths.sum())
    ids = np.repeat(np.arange(batch), lengths)
    steps = np.arange(total) - offsets[ids]
    kept = steps < max_length
    ours = draw.place("offsets", has_gaps=False)(narrowed(draw, "offsets", offsets))
    way = draw.pick("way", ["to dense", "to dense", "to jagged", "with total", "with bag_ids"])

    if way == "to dense":
        values = draw.numbers((total, width), dtype, is_exact=False)
        pad = draw.pick("pad", [0, -1, 0.1, -np.inf])
        expected = np.full((batch, max_length, width), rounded(np.array(pad), dtype))
        expected[ids[kept], steps[kept]] = values[kept]
        with draw.memory(ours):
            out = cuembed.jagged_to_dense(
                draw.put("values", values, dtype), ours, max_length, pad=pad
            )
    else:
        values = draw.numbers((batch, max_length, width), dtype, is_exact=False)
        expected = np.zeros((total, width))
        expected[kept] = values[ids[kept], steps[kept]]
        if draw.maybe("length comes first in memory", 4):
            dense = draw.put("dense", values.swapaxes(0, 1), dtype).swapaxes(0, 1)
        else:
            dense = draw.put("dense", values, dtype)
        options = {"total": total} if way == "with total" else {}
        with draw.memory(ours):
            if way == "with bag_ids":
                options["bag_ids"] = cuembed.bag_ids(ours)
                assert_matches(backend.get(options["bag_ids"]), ids)
            out = cuembed.dense_to_jagged(dense, ours, **options)
    assert type_name(out) == dtype
    assert_matches(backend.get(out), expected)


@drawn(4)
def test_gemv(backend, draw):
    work, kind = 2 * draw.work(), draw.pick("matrix", ["rows", "columns"] * 4 + FORMATS)
    # A GPU splits a very long sum over blocks.
    is_long = draw.maybe("long rows", 3)
    width = draw.size("width", 1, min(work // 2, 70_000)) if is_long else draw.width(work)
    shape = (draw.size("rows", 1, work // width), width)
    dtype = "float32" if kind in FORMATS else draw.dtype()
    is_exact = kind in FORMATS or not draw.maybe("numbers that round", 3)
    if kind in FORMATS:
        matrix, values = random_table(backend, draw.rng, kind, *shape, draw.place("matrix"))
    else:
        values = draw.numbers(shape, dtype, is_exact)
        matrix = draw.put("matrix", values, dtype)
    if kind == "columns":
        matrix, values = matrix.T, values.T
    vector_dtype = draw.pick("vector dtype", [dtype, dtype, "float32", "float16", "float64"])
    vector = draw.numbers(values.shape[1], vector_dtype, is_exact, 2)
    ours = draw.place("vector", has_gaps=False)(vector, vector_dtype)
    output = Output(draw, values.shape[:1], dtype)
    with draw.memory(ours):
        out = cuembed.gemv(matrix, ours, **output.options)
    exact = Exact(values @ vector, np.abs(values) @ np.abs(vector), len(vector))
    error = sum_error(exact, sum_type(dtype), is_exact)
    assert_rounded_once(output.read(out), exact.values, error, output.dtype)
