"""Dense to jagged and back, and bag ids."""

import numpy as np
import pytest
from support.ops.batches import counting_table, seeded
from support.ops.checks import assert_matches, assert_rows, dirty_memory, reported
from support.ops.layouts import put_with_gaps
from support.targets import FLOATS, type_name

import cuembed


def offsets_of(lengths):
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def mixed_lengths(batch, longest):
    """With runs of empty sequences, at both ends too."""
    rng = seeded(batch, longest)
    lengths = rng.integers(0, longest + 1, batch) * (rng.random(batch) < 0.7)
    lengths[:2] = lengths[-2:] = lengths[batch // 2 : batch * 2 // 3] = 0
    return lengths


def numbers(*shape):
    """Never 0, and exact in every type."""
    return seeded(shape).integers(1, 250, shape).astype(np.float64)


def places(lengths, length):
    """The jagged rows that have a place in the dense array, and those places."""
    sequences = np.repeat(np.arange(len(lengths)), lengths)
    steps = np.arange(len(sequences)) - offsets_of(lengths)[sequences]
    fits = steps < length
    return fits, (sequences[fits], steps[fits])


def check_conversions(target, lengths, length, row, dtype="float32", place=None, cuts="int64"):
    place = place or target.put
    total, offsets = int(np.sum(lengths)), target.put(offsets_of(lengths), cuts)
    fits, where = places(lengths, length)
    dense, values = numbers(len(lengths), length, *row), numbers(total, *row)
    unpadded, padded = np.zeros(values.shape), np.full(dense.shape, -1.5)
    unpadded[fits], padded[where] = dense[where], values[fits]

    with dirty_memory(offsets):
        ids = cuembed.bag_ids(offsets)
        assert_matches(target.get(ids), np.repeat(np.arange(len(lengths)), lengths))
        assert type_name(ids) == type_name(offsets)
        for options in ({}, {"total": total}, {"bag_ids": ids}):
            out = cuembed.dense_to_jagged(place(dense, dtype), offsets, **options)
            assert type_name(out) == dtype
            assert_matches(target.get(out), unpadded)
        out = cuembed.jagged_to_dense(place(values, dtype), offsets, length, pad=-1.5)
        assert type_name(out) == dtype
        assert_matches(target.get(out), padded)


def test_each_framework(framework):
    check_conversions(framework, [2, 0, 5, 1], 3, [4], cuts="int32")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 8, 24, 97, 1028])
def test_each_type_and_width(backend, dtype, width):
    check_conversions(backend, mixed_lengths(12 + 600 // width, 13), 9, [width], dtype)


@pytest.mark.parametrize(("batch", "longest"), [(20_000, 3), (40, 3_000)])
@pytest.mark.parametrize("cuts", ["int32", "int64"])
def test_many_short_and_few_long_sequences(backend, batch, longest, cuts):
    check_conversions(backend, mixed_lengths(batch, longest), longest - 1, [4], cuts=cuts)


@pytest.mark.parametrize("row", [[], [2, 3]])
def test_rows_of_any_shape(backend, row):
    check_conversions(backend, [3, 0, 1], 2, row)


@pytest.mark.parametrize(("lengths", "length"), [([], 3), ([0, 0], 3), ([2, 1], 0), ([], 0)])
def test_nothing_to_convert(backend, lengths, length):
    check_conversions(backend, np.array(lengths, int), length, [4])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("gap", "shift"), [(3, 1), (8, 0), (2, 2)])
@pytest.mark.parametrize("row", [[16], [2, 4]])
def test_misaligned_and_strided_rows(backend, dtype, gap, shift, row):
    def place(values, dtype):
        return put_with_gaps(backend, values, dtype, gap, shift)[0]

    check_conversions(backend, mixed_lengths(30, 9), 7, row, dtype, place)


def test_other_orders_of_the_axes(backend):
    def reversed_axes(count):
        def place(values, dtype):
            other = min(count, values.ndim) - 1
            return backend.put(values.swapaxes(0, other), dtype).swapaxes(0, other)

        return place

    for count in (2, 3):
        check_conversions(backend, mixed_lengths(30, 9), 7, [4], place=reversed_axes(count))


def test_the_gradient_of_a_cut_sequence_is_all_written(backend):
    values = backend.put(counting_table()[:5], "float32")
    assert_rows(backend, cuembed.jagged_to_dense(values, [0, 4, 5], 2), [[1, 2], [5, 0]])
    ones = backend.xp.broadcast_to(backend.put([1], "float32"), (2, 2, 4))
    with dirty_memory(values):
        assert_rows(backend, cuembed.dense_to_jagged(ones, [0, 4, 5]), [1, 1, 0, 0, 1])


def test_all_sequences_empty(backend):
    out = cuembed.jagged_to_dense(backend.put(np.ones((0, 4)), "float32"), [0, 0, 0], 3, pad=-1)
    assert_rows(backend, out, [[-1] * 3] * 2)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("pad", [float("nan"), float("-inf"), -0.0, 0.1])
def test_the_pad_is_rounded_to_the_type(backend, dtype, pad):
    out = cuembed.jagged_to_dense(backend.put(np.ones((0, 3)), dtype), [0, 0], 1, pad=pad)
    expected = backend.get(backend.put(np.full((1, 1, 3), pad), dtype))
    assert_matches(backend.get(out), expected)
    assert (np.signbit(backend.get(out)) == np.signbit(expected)).all()


def test_lists_alone():
    assert cuembed.bag_ids([0, 2, 2, 3]).tolist() == [0, 0, 2]
    assert cuembed.jagged_to_dense([1.0, 2, 3], [0, 1, 3], 2).tolist() == [[1, 0], [2, 3]]
    assert cuembed.dense_to_jagged([[1.0, 0], [2, 3]], [0, 1, 3]).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 40, 1, 3], "offset 40 at position 1 is out of range: .* the 3 rows"),
        ([0, -(2**63), 1, 3], "at position 1 is out of range"),
        ([0, 2**63 - 1, 1, 3], "at position 1 is out of range"),
        ([0, 2, 1, 3], "offset 1 at position 2 is below the 2"),
        ([1, 2, 2, 3], "offset 1 at position 0 is not 0"),
        ([0, 1, 1, 2], "offset 2 at position 3 is the last, but there are 3 rows"),
    ],
)
def test_bad_offsets_are_reported(backend, offsets, message):
    offsets, dense = backend.put(offsets), backend.put(np.ones((3, 3, 4)), "float32")
    with reported(ValueError, "dense_to_jagged: .*" + message):
        cuembed.dense_to_jagged(dense, offsets, total=3)
    with reported(ValueError, "dense_to_jagged: .*(offset|bag id)"):
        cuembed.dense_to_jagged(dense, offsets, bag_ids=[0, 0, 2])
    with reported(ValueError, "jagged_to_dense: .*" + message):
        cuembed.jagged_to_dense(dense[0], offsets, 2)
    with reported(ValueError, "bag_ids: .*" + message):
        cuembed.bag_ids(offsets, total=3)


def test_offsets_are_checked_when_there_is_nothing_to_write(backend):
    offsets = np.zeros(5_000, np.int32)
    offsets[4_321] = 1
    offsets, values = backend.put(offsets), backend.put(np.ones((0, 4)), "float32")
    for call in (
        lambda: cuembed.bag_ids(offsets),
        lambda: cuembed.jagged_to_dense(values, offsets, 0),
        lambda: cuembed.dense_to_jagged(backend.zeros((4_999, 1, 4), "float32"), offsets),
    ):
        with reported(ValueError, "offset 1 at position 4321"):
            call()


def test_rows_without_a_sequence(backend):
    with reported(ValueError, "offset 0 at position 0 is the last, but there are 2 rows"):
        cuembed.dense_to_jagged(backend.zeros((0, 3, 4), "float32"), [0], total=2)


@pytest.mark.parametrize(
    ("bad", "message"),
    [(3, "out of range for a batch of 3"), (-1, "out of range"), (1, "offsets, which give 0")],
)
def test_bad_bag_ids_are_reported(backend, bad, message):
    dense = backend.put(np.ones((3, 3, 4)), "float32")
    with reported(ValueError, f"bag id {bad} at position 1 of bag_ids .*{message}"):
        out = cuembed.dense_to_jagged(dense, [0, 2, 2, 3], bag_ids=[0, bad, 2])
    if backend.on_gpu:
        assert_rows(backend, out, [1, 0, 1])


def test_bad_arguments_are_named(backend):
    dense = backend.put(np.ones((2, 3, 4)), "float32")
    values, unpad, pad = dense[0], cuembed.dense_to_jagged, cuembed.jagged_to_dense
    for error, message, call in [
        (ValueError, "offsets has 2 entries, but the 2 sequences", lambda: unpad(dense, [0, 1])),
        (ValueError, r"dense has shape \(4,\)", lambda: unpad(values[0], [0, 1])),
        (ValueError, "width of 1 or more", lambda: unpad(dense[:, :, :0], [0, 1, 2])),
        (TypeError, "dense has type bool", lambda: unpad(backend.put([[True]]), [0, 1])),
        (ValueError, "total is -1", lambda: unpad(dense, [0, 1, 2], total=-1)),
        (TypeError, "total has type float", lambda: unpad(dense, [0, 1, 2], total=2.0)),
        (ValueError, "bag_ids has shape", lambda: unpad(dense, [0, 1, 2], total=2, bag_ids=[0])),
        (ValueError, "offset -4 at position 2 is negative", lambda: unpad(dense, [0, 1, -4])),
        (ValueError, r"offsets has shape \(0,\)", lambda: pad(values, [], 2)),
        (TypeError, "offsets has type float32", lambda: pad(values, values[0], 2)),
        (ValueError, "max_length is -1", lambda: pad(values, [0, 3], -1)),
        (TypeError, "max_length is None", lambda: pad(values, [0, 3], None)),
        (TypeError, "pad is 'a'", lambda: pad(values, [0, 3], 2, pad="a")),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_addresses_beyond_32_bits(backend):
    big = backend.zeros((17_000_000, 128), "float16")
    big[-1] = 3
    out = cuembed.dense_to_jagged(big.reshape(2, -1, 128)[:, -1:], [0, 1, 3])
    assert_rows(backend, out, [0, 3, 0], 128)
    out = cuembed.jagged_to_dense(big, backend.put([0, 16_999_999, 17_000_000], "int32"), 2, pad=1)
    assert_rows(backend, out, [[0, 0], [3, 1]], 128)


def test_more_than_2_to_the_31_rows(torch_gpu):
    torch = torch_gpu.xp
    length = 2**30 + 5
    values = torch.ones(2 * length - 1, dtype=torch.float16, device="cuda")
    values[-1] = 3
    offsets = torch_gpu.put([0, length, 2 * length - 1])
    dense = cuembed.jagged_to_dense(values, offsets, length, pad=7)
    assert dense[1, -3:].tolist() == [1, 3, 7]
    assert dense.view(-1)[:-2].amin() == dense.view(-1)[:-2].amax() == 1
    del values
    back = cuembed.dense_to_jagged(dense, offsets)
    assert back[-1] == 3 and back[:-1].amin() == back[:-1].amax() == 1
    del dense, back
    ids = cuembed.bag_ids(offsets)
    assert ids[:length].amax() == 0 and ids[length:].amin() == ids[length:].amax() == 1
    del ids
    torch.cuda.empty_cache()


def test_a_graph_replays_with_new_offsets(gpu):
    values, offsets = gpu.put(counting_table(), "float32"), gpu.put([0, 3, 6])

    def work():
        dense = cuembed.jagged_to_dense(values, offsets, 3, pad=9)
        ids = cuembed.bag_ids(offsets, total=6)
        searched = cuembed.dense_to_jagged(dense, offsets, total=6)
        return dense, searched, cuembed.dense_to_jagged(dense, offsets, bag_ids=ids)

    stream = gpu.new_stream()
    (dense, *backs), replay = gpu.capture(stream, work)
    offsets[...] = gpu.put([0, 4, 6])
    gpu.wait()
    replay()
    cuembed.synchronize(stream)
    assert_rows(gpu, dense, [[1, 2, 3], [5, 6, 9]])
    for back in backs:
        assert_rows(gpu, back, [1, 2, 3, 0, 5, 6])


def test_a_capture_refuses_the_wait_for_the_total(gpu):
    offsets = gpu.put([0, 3, 6])

    def work():
        with pytest.raises(RuntimeError, match="without total waits"):
            cuembed.bag_ids(offsets)
        return cuembed.bag_ids(offsets, total=6)

    gpu.capture(gpu.new_stream(), work)
