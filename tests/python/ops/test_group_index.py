"""Group index select and add."""

import numpy as np
import pytest
from support.ops.batches import counting_table, seeded, skewed_rows, small_integers
from support.ops.checks import assert_matches, assert_rows, dirty_memory, reported
from support.ops.layouts import assert_gaps_untouched, put_with_gaps
from support.targets import FLOATS, numpy_type, type_name

import cuembed

WIDTHS = [1, 2, 3, 4, 6, 8, 16, 24, 50, 128, 129, 1028, 4100]


def make_group(shapes, seed=0):
    """Tables, indices and values on the host, for a list of (rows, width, indices)."""
    rng = seeded(seed)
    tables = [small_integers(rng, (rows, width), 4) for rows, width, _ in shapes]
    indices = [skewed_rows(rng, rows, count) for rows, _, count in shapes]
    values = [small_integers(rng, (count, width), 4) for _, width, count in shapes]
    return tables, indices, values


def added(table, indices, values, dtype="float64"):
    result = table.astype(np.float64)
    np.add.at(result, indices, values)
    return result.astype(numpy_type(dtype)).astype(np.float64)


def check_group(target, shapes, dtypes):
    tables, indices, values = make_group(shapes)
    dtypes = [dtypes[i % len(dtypes)] for i in range(len(shapes))]
    ours = [target.put(table, dtype) for table, dtype in zip(tables, dtypes, strict=True)]
    rows = [target.put(some, ["int32", "int64"][i % 2]) for i, some in enumerate(indices)]
    with dirty_memory(ours[0]):
        outs = cuembed.group_index_select(ours, rows)
    assert [type_name(out) for out in outs] == dtypes
    for out, table, some in zip(outs, tables, indices, strict=True):
        assert_matches(target.get(out), table[some])

    addends = [target.put(some, dtype) for some, dtype in zip(values, dtypes, strict=True)]
    assert cuembed.group_index_add(ours, rows, addends) is None
    for got, *member in zip(ours, tables, indices, values, dtypes, strict=True):
        assert_matches(target.get(got), added(*member))


def test_select_in_each_framework(framework):
    inputs = [framework.put(counting_table(width), "float32") for width in (4, 1)]
    first, second = cuembed.group_index_select(inputs, [framework.put([5, 0, 5], "int32"), [2]])
    assert_rows(framework, first, [6, 1, 6])
    assert_rows(framework, second, [3], 1)


def test_duplicates_add_up(mutable):
    targets = [mutable.put(counting_table(width), "float32") for width in (4, 1)]
    values = [mutable.put(np.ones((3, 4)), "float32"), [[10]]]
    cuembed.group_index_add(targets, [[5, 0, 5], [2]], values)
    assert_rows(mutable, targets[0], [2, 2, 3, 4, 5, 8])
    assert_rows(mutable, targets[1], [1, 2, 13, 4, 5, 6], 1)


@pytest.mark.parametrize("dtype", FLOATS)
def test_widths_and_lengths_differ(backend, dtype):
    check_group(backend, [(40 + w % 7, w, 20_000 // (w + 20)) for w in WIDTHS], [dtype])


@pytest.mark.parametrize("dtype", FLOATS)
def test_aligned_members(backend, dtype):
    check_group(backend, [(3_000, width, 5_003) for width in (8, 16, 24, 136)], [dtype])


@pytest.mark.parametrize("dtypes", [FLOATS, ["float16", "bfloat16"], ["float32", "float16"]])
def test_types_differ(backend, dtypes):
    check_group(backend, [(30, 8, 200)] * 4, dtypes)


@pytest.mark.parametrize("members", [34, 35, 600])
def test_many_members(backend, members):
    shapes = [(5 + i % 11, WIDTHS[i % 10], i * 7 % 90) for i in range(members)]
    check_group(backend, shapes, ["float32"])


def test_empty_members_and_groups(backend):
    assert cuembed.group_index_select([], []) == []
    cuembed.group_index_add([], [], [])
    tables = [
        backend.put(t, "float32") for t in (np.ones((0, 3)), counting_table(), np.ones((2, 2)))
    ]
    outs = cuembed.group_index_select(tables, [[], [1], []])
    assert [tuple(out.shape) for out in outs] == [(0, 3), (1, 4), (0, 2)]
    cuembed.group_index_add(tables, [[], [], []], [[], [], []])
    cuembed.group_index_add(tables, [[], [1], []], [[], outs[1], outs[2]])
    assert_rows(backend, tables[1], [1, 4, 3, 4, 5, 6])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("gap", "shift"), [(3, 1), (8, 0), (2, 2)])
def test_misaligned_and_strided_rows(backend, dtype, gap, shift):
    tables, indices, values = make_group([(30, 16, 300), (9, 5, 40)])
    views, wholes = zip(
        *(put_with_gaps(backend, t, dtype, gap, shift) for t in tables), strict=True
    )
    outs = cuembed.group_index_select(views, indices=[backend.put(some) for some in indices])
    addends = [put_with_gaps(backend, some, dtype, gap + 8, shift)[0] for some in values]
    cuembed.group_index_add(views, [backend.put(some) for some in indices], addends)
    for i, table in enumerate(tables):
        assert_matches(backend.get(outs[i]), table[indices[i]])
        assert_matches(backend.get(views[i]), added(table, indices[i], values[i], dtype))
        assert_gaps_untouched(backend, wholes[i], table, shift)


def test_rows_in_falling_order():
    table = counting_table()
    assert cuembed.group_index_select([table[::-1]], [[0, 5]])[0][:, 0].tolist() == [6, 1]
    cuembed.group_index_add([table[::-1]], [[0, 1]], [counting_table()[1::-1]])
    assert table[:, 0].tolist() == [1, 2, 3, 4, 6, 8]


def test_columns_of_one_array_are_separate_targets(backend):
    table = backend.put(np.zeros((3, 8)), "float32")
    cuembed.group_index_add([table[:, :4], table[:, 4:]], [[0], [2]], [[[1] * 4], [[2] * 4]])
    assert_rows(backend, table[:, :4], [1, 0, 0])
    assert_rows(backend, table[:, 4:], [0, 0, 2])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_sums_do_not_stall(backend, dtype):
    table = backend.put(np.zeros((6, 4)), dtype)
    cuembed.group_index_add([table], [[2] * 4096], [backend.put(np.ones((4096, 4)), dtype)])
    assert_rows(backend, table, [0, 0, 4096, 0, 0, 0])


def test_broadcast_values(backend):
    table = backend.put(np.zeros((6, 4)), "float32")
    ones = backend.xp.broadcast_to(backend.put([[1]], "float32"), (3, 4))
    cuembed.group_index_add([table], [[1, 1, 4]], [ones])
    assert_rows(backend, table, [0, 2, 0, 0, 1, 0])


def test_the_add_gives_the_same_bits_every_time(backend, set_threads):
    rng = seeded("bits")
    indices = [backend.put(skewed_rows(rng, 50, 100_000)) for _ in range(2)]
    values = [backend.put(rng.normal(size=(100_000, width)), "float32") for width in (8, 3)]
    results = []
    for threads in (1, 2, 5):
        set_threads(threads)
        targets = [backend.zeros((50, width), "float32") for width in (8, 3)]
        cuembed.group_index_add(targets, indices, values)
        results.append(np.hstack([backend.get(target) for target in targets]))
    assert (
        results[0].any() and (results[0] == results[1]).all() and (results[0] == results[2]).all()
    )


@pytest.mark.parametrize("bad", [6, -2, 2**32 + 1])
def test_a_bad_index_is_reported_and_never_becomes_another_row(backend, bad):
    tables = [backend.put(counting_table(), "float32") for _ in range(3)]
    indices = [backend.put(some, "int64") for some in ([0], [1, bad], [])]
    message = f"index {bad} at position 1, of member 1, is out of range for a table of 6 rows"
    with reported(IndexError, "group_index_select: " + message):
        outs = cuembed.group_index_select(tables, indices)
    if backend.on_gpu:
        assert_rows(backend, outs[1], [2, 0])
    values = [backend.put(np.ones((len(some), 4)), "float32") for some in indices]
    with reported(IndexError, "group_index_add: " + message):
        cuembed.group_index_add(tables, indices, values)
    for table in tables:
        assert_rows(backend, table, [1, 2, 3, 4, 5, 6])


def test_a_bad_index_of_a_late_member_names_it(backend):
    table, good = backend.put(counting_table(), "float32"), backend.put([1])
    with reported(IndexError, "index 9 at position 0, of member 400,"):
        cuembed.group_index_select([table] * 401, [good] * 400 + [[9]])


def test_bad_arguments_are_named(backend):
    table, other = (backend.put(counting_table(), "float32") for _ in range(2))
    row = [[1.0] * 4]
    select, add = cuembed.group_index_select, cuembed.group_index_add
    for error, message, call, *arguments in [
        (TypeError, "inputs has type .* expected a list", select, table, [[0]]),
        (ValueError, "indices has 1 entries, but inputs has 2", select, [table, other], [[0]]),
        (ValueError, "indices has 1 entries, but inputs has 0", select, [], [[0]]),
        (TypeError, r"inputs\[1\] has type list", select, [table, row], [[0], [0]]),
        (ValueError, r"inputs\[0\] has shape \(4,\)", select, [table[0]], [[0]]),
        (ValueError, r"inputs\[0\] .* never copied", select, [table.T], [[0]]),
        (ValueError, r"indices\[0\] has shape \(1, 1\)", select, [table], [[[0]]]),
        (TypeError, r"indices\[0\] has type float32", select, [table], [table[0]]),
        (ValueError, "values has 0 entries", add, [table], [[0]], []),
        (
            ValueError,
            r"values\[0\] has shape \(1, 4\), expected \(2, 4\)",
            add,
            [table],
            [[0, 1]],
            [row],
        ),
        (ValueError, r"targets\[0\] .* never copied", add, [table.T], [[0]], [[[1.0] * 6]]),
        (
            ValueError,
            "target overlaps another's target",
            add,
            [table, table[2:]],
            [[0], [0]],
            [row] * 2,
        ),
        (
            ValueError,
            "target overlaps .* values",
            add,
            [table, other],
            [[0], [0]],
            [other[:1], table[:1]],
        ),
    ]:
        with pytest.raises(error, match=message):
            call(*arguments)
    assert_rows(backend, table, [1, 2, 3, 4, 5, 6])


def test_read_only_arrays():
    table, indices = counting_table(), np.array([1])
    table.flags.writeable = indices.flags.writeable = False
    (out,) = cuembed.group_index_select([table], [indices])
    assert out.tolist() == [[2] * 4]
    with pytest.raises(ValueError, match=r"targets\[0\] is read-only"):
        cuembed.group_index_add([table], [indices], [out])


def test_jax_targets_are_refused(jax_target):
    with pytest.raises(ValueError, match="immutable"):
        cuembed.group_index_add([jax_target.put(counting_table(), "float32")], [[0]], [[[1] * 4]])


def test_the_add_bumps_the_version(pytorch):
    table = pytorch.put(counting_table())
    before = table._version
    cuembed.group_index_add([table], [[0]], [[[1] * 4]])
    assert table._version > before


def test_addresses_beyond_32_bits(backend):
    rows, width = 17_000_000, 128
    tables = [backend.zeros((rows, width), "float16"), backend.zeros((2, 4), "float16")]
    indices = [backend.put([rows - 1, rows - 1], "int32"), [1]]
    cuembed.group_index_add(tables, indices, [[[1.5] * width] * 2, [[1] * 4]])
    big, small = cuembed.group_index_select(tables, [[rows - 1, rows - 1 - 2**31 // width], [1]])
    assert_rows(backend, big, [3, 0], width)
    assert_rows(backend, small, [1])


def test_more_than_2_to_the_31_elements(torch_gpu):
    torch = torch_gpu.xp
    count, width = 2_100_000, 1024
    table = torch_gpu.put(counting_table(width), "float16")
    indices = torch.zeros(count, dtype=torch.int32, device="cuda")
    indices[-1] = 4
    (out,) = cuembed.group_index_select([table], [indices])
    assert out[:-1].amin() == out[:-1].amax() == 1
    sums = torch_gpu.zeros((6, width), "float32")
    cuembed.group_index_add([sums], [indices], [out])
    assert_rows(torch_gpu, sums, [count - 1, 0, 0, 0, 5, 0], width)
    del out
    torch.cuda.empty_cache()


@pytest.mark.parametrize("members", [3, 300])
def test_a_graph_replays_with_new_indices(gpu, members):
    shapes = [(50, WIDTHS[i % 9], 30 + i % 5) for i in range(members)]
    tables, indices, _ = make_group(shapes)
    inputs = [gpu.put(table, "float32") for table in tables]
    targets = [gpu.put(np.zeros(table.shape), "float32") for table in tables]
    rows = [gpu.put(some) for some in indices]

    def work():
        outs = cuembed.group_index_select(inputs, rows)
        cuembed.group_index_add(targets, rows, outs)
        return outs

    stream = gpu.new_stream()
    outs, replay = gpu.capture(stream, work)
    _, indices, _ = make_group(shapes, seed=1)
    for ours, fresh in zip(rows, indices, strict=True):
        ours[...] = gpu.put(fresh)
    gpu.wait()
    replay()
    cuembed.synchronize(stream)
    for out, target, table, some in zip(outs, targets, tables, indices, strict=True):
        assert_matches(gpu.get(out), table[some])
        assert_matches(gpu.get(target), added(table * 0, some, table[some]))
