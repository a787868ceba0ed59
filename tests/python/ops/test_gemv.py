"""The matrix-vector product."""

import numpy as np
import pytest
from support.ops.batches import counting_table, seeded, small_integers
from support.ops.checks import assert_matches, assert_rounded, dirty_memory
from support.ops.layouts import put_with_gaps
from support.ops.reference import Exact
from support.targets import FLOATS, numpy_type, type_name

import cuembed

LAYOUTS = ["rows", "columns"]
# Each number of lanes for a result, every load width, several rounds, and splits with a short end.
SHAPES = [
    *[(1, 1), (1, 128), (7, 3), (33, 8), (65, 16), (100, 32), (70, 50), (257, 64), (130, 128)],
    *[(37, 129), (19, 264), (24, 1000), (9, 2048), (6, 4104), (5, 4097), (4, 9002)],
    *[(1, 70_000), (3, 100_001), (8, 40_968), (40_968, 8), (7_000, 128), (4_100, 264)],
]


def put_matrix(target, values, dtype, layout):
    return target.put(values, dtype) if layout == "rows" else target.put(values.T, dtype).T


def operands(rows, length):
    rng = seeded(rows, length)
    return small_integers(rng, (rows, length), 4), small_integers(rng, (length,), 4)


def assert_product(target, out, matrix, vector, dtype):
    assert type_name(out) == dtype
    assert_matches(target.get(out), (matrix @ vector).astype(numpy_type(dtype)).astype(np.float64))


def test_each_framework(framework):
    out = cuembed.gemv(framework.put(counting_table(), "float16"), [1, 2, 3, 4])
    assert framework.get(out).tolist() == [10, 20, 30, 40, 50, 60]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_each_shape(backend, dtype, layout):
    for shape in SHAPES:
        matrix, vector = operands(*shape)
        ours = put_matrix(backend, matrix, dtype, layout)
        with dirty_memory(ours):
            out = cuembed.gemv(ours, backend.put(vector, dtype))
            # A lost term must show, even where the result's rounding would hide it.
            wide = cuembed.gemv(ours, backend.put(vector, dtype), out_dtype="float64")
        assert_product(backend, out, matrix, vector, dtype)
        assert_product(backend, wide, matrix, vector, "float64")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_vectors_of_any_type_and_alignment(backend, dtype, layout):
    for shape in [
        (40, 128),
        (7_000, 128),
        (10, 50),
        (600, 4_104),
        (17_000, 264),
        (2, 50_000),
        (3, 9_001),
    ]:
        matrix, vector = operands(*shape)
        ours = put_matrix(backend, matrix, dtype, layout)
        for vector_type in FLOATS:
            shifted = backend.put(np.pad(vector, (1, 0)), vector_type)[1:]
            for given in (backend.put(vector, vector_type), shifted):
                out = cuembed.gemv(ours, given, out_dtype="float32")
                assert_product(backend, out, matrix, vector, "float32")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("gap", "shift"), [(3, 1), (8, 0), (2, 2)])
def test_misaligned_and_strided_matrices(backend, dtype, gap, shift):
    for shape in [(48, 64), (8, 40_000), (1, 16), (16, 1)]:
        matrix, vector = operands(*shape)
        by_rows = put_with_gaps(backend, matrix, dtype, gap, shift)[0]
        by_columns = put_with_gaps(backend, matrix.T, dtype, gap, shift)[0].T
        strided = backend.put(np.repeat(vector, 2), dtype)[::2]
        for ours in (by_rows, by_columns):
            out = cuembed.gemv(ours, strided, out_dtype="float32")
            assert_product(backend, out, matrix, vector, "float32")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_sums_are_wide_and_rounded_once(backend, dtype, layout):
    rng = seeded(dtype)
    ours = put_matrix(backend, rng.normal(size=(64, 520)), dtype, layout)
    # The vector has more bits than a 16-bit matrix, and must keep them.
    given = backend.put(rng.normal(size=520), "float32")
    matrix, vector = backend.get(ours), backend.get(given)
    exact = Exact(matrix @ vector, np.abs(matrix) @ np.abs(vector), np.full(64, 520))
    assert_rounded(backend, cuembed.gemv(ours, given), exact, dtype, sums_are_exact=False)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("length", [8, 50, 136, 5_000])
def test_an_infinity_stays_in_its_own_result(backend, layout, length):
    matrix = np.ones((16, length))
    matrix[3, 0], matrix[15, -1] = np.inf, np.nan
    out = cuembed.gemv(put_matrix(backend, matrix, "float32", layout), [1.0] * length)
    assert_matches(backend.get(out), matrix.sum(axis=1))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_same_bits_every_time(backend, layout, set_threads):
    rng = seeded("bits")
    matrix = put_matrix(backend, rng.normal(size=(8, 200_000)), "float32", layout)
    vector = backend.put(rng.normal(size=200_000), "float32")
    first = backend.get(cuembed.gemv(matrix, vector))
    for threads in (1, 2, 5):
        set_threads(threads)
        assert_matches(backend.get(cuembed.gemv(matrix, vector)), first)


def test_empty_shapes(backend):
    out = backend.nans((3,))
    assert cuembed.gemv(backend.zeros((3, 0), "float32"), [], out=out) is out
    assert backend.get(out).tolist() == [0, 0, 0]
    assert tuple(cuembed.gemv(backend.zeros((0, 3), "float32"), [1, 2, 3]).shape) == (0,)


def test_out_sets_the_type_and_nothing_else_is_written(mutable):
    whole = mutable.put(np.full(8, 99), "float64")
    cuembed.gemv(mutable.put(counting_table(), "float16"), [1] * 4, out=whole[1:7])
    assert mutable.get(whole).tolist() == [99, 4, 8, 12, 16, 20, 24, 99]


def test_bad_arguments_are_named(backend):
    matrix, ones, gemv = backend.put(counting_table(), "float32"), [1.0] * 4, cuembed.gemv
    out = backend.nans((12,))
    for error, message, call in [
        (ValueError, r"vector has shape \(3,\), expected \(4,\)", lambda: gemv(matrix, ones[:3])),
        (ValueError, r"vector has shape \(1, 4\)", lambda: gemv(matrix, matrix[:1])),
        (TypeError, "vector has type int64", lambda: gemv(matrix, backend.put([1] * 4))),
        (TypeError, "matrix has type list", lambda: gemv([ones], ones)),
        (TypeError, "matrix has type int64", lambda: gemv(backend.put([[1] * 4]), ones)),
        (ValueError, r"matrix has shape \(4,\)", lambda: gemv(matrix[0], ones)),
        (ValueError, "contiguous rows or columns", lambda: gemv(matrix[:, ::2], ones[:2])),
        (ValueError, r"out has shape \(12,\)", lambda: gemv(matrix, ones, out=out)),
        (ValueError, "out has shape .* never copied", lambda: gemv(matrix, ones, out=out[::2])),
        (ValueError, "out overlaps vector", lambda: gemv(matrix, out[:4], out=out[:6])),
        (ValueError, "out overlaps matrix", lambda: gemv(matrix[:4], ones, out=matrix[0])),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_read_only_out_is_refused():
    out = np.zeros(6)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        cuembed.gemv(counting_table(), [1] * 4, out=out)


def test_more_than_2_to_the_31_elements(backend):
    rows, width = 17_000_000, 128
    table = backend.zeros((rows, width), "float16")
    table[-1] = 3
    scores = cuembed.gemv(table, [1] * width, out_dtype="float32")
    assert float(scores[-1]) == 3 * width and not scores[:-1].any()
    assert backend.get(cuembed.gemv(table.T, scores)).tolist() == [9 * width] * width


def test_a_chain_of_products_in_a_graph(gpu):
    """Each launch may start early, but must still see the result of the one before."""
    shift = np.roll(np.eye(128), 1, axis=0)
    matrices = [put_matrix(gpu, shift, "float16", layout) for layout in LAYOUTS]
    vectors = [gpu.put(np.zeros(128), "float16") for _ in range(2)]

    def work():
        for step in range(100):
            cuembed.gemv(matrices[step % 3 // 2], vectors[step % 2], out=vectors[1 - step % 2])

    stream = gpu.new_stream()
    _, replay = gpu.capture(stream, work)
    vectors[0][...] = gpu.put(np.arange(128), "float16")
    gpu.wait()
    replay()
    cuembed.synchronize(stream)
    assert_matches(gpu.get(vectors[0]), np.roll(np.arange(128), 100))
