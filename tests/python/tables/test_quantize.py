"""Packing and unpacking tables."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
from support.ops.batches import seeded
from support.ops.checks import assert_matches, dirty_memory
from support.ops.layouts import assert_gaps_untouched, put_with_gaps
from support.tables.packing import FLOAT8, FORMATS, random_table, split, unpack
from support.targets import FLOATS, load, numpy_type, type_name

import cuembed
from cuembed import QuantizedTable

WIDTHS = [1, 2, 3, 7, 8, 9, 50, 64, 129, 1000]
each_format = pytest.mark.parametrize("format", FORMATS)


def varied_rows(width, rows=70):
    """Of many sizes, and some far from zero."""
    rng = seeded(width)
    sizes = 10 ** rng.uniform(-4, 3, (rows, 1))
    return sizes * (rng.normal(size=(rows, width)) + rng.choice([0, 0, 9, -9], (rows, 1)))


def packed_bytes(target, table):
    assert target.owns(table.data) and type_name(table.data) == "uint8"
    return target.download(table.data)


def assert_nearest_levels(packed, format, values):
    codes, scale, bias = split(packed, format, values.shape[1])
    low, high = values.min(1, keepdims=True), values.max(1, keepdims=True)
    if format in FLOAT8:
        largest = float(ml_dtypes.finfo(FLOAT8[format]).max)
        ideal = np.maximum(high, -low) / largest
        quotients = values.astype(np.float32) / scale.astype(np.float32)
        assert_matches(codes, quotients.astype(FLOAT8[format]).astype(np.float64))
    else:
        ideal = (high - bias) / (15 if format == "int4" else 255)
        assert_matches(bias, low, 0 if format == "int8" else np.abs(low) * 2.0**-10 + 2.0**-24)
        assert_matches(codes * scale + bias, values, scale * (0.5 + 2.0**-14))
    precision, least = (2.0**-10, 2.0**-24) if format == "int4" else (2.0**-22, 2.0**-126)
    assert_matches(scale, ideal, ideal * precision + least)


@each_format
def test_each_framework(framework, format):
    values = varied_rows(12).astype(np.float32)
    small = cuembed.quantize(framework.put(values), format)
    assert (small.shape, small.format) == (values.shape, format)
    packed = packed_bytes(framework, small)
    assert packed.nbytes == small.nbytes == 70 * {"int4": 10}.get(format, 20)
    assert_nearest_levels(packed, format, values.astype(np.float64))
    exact = unpack(packed, format, 12)
    allowed = np.abs(exact).max(1, keepdims=True) * 2.0**-22
    assert_matches(framework.get(small.dequantize()), exact, allowed)


@each_format
@pytest.mark.parametrize("dtype", FLOATS)
def test_each_number_becomes_the_nearest_level(backend, format, dtype):
    for width in WIDTHS:
        values = varied_rows(width).astype(np.float32).astype(numpy_type(dtype)).astype(np.float64)
        table, _ = put_with_gaps(backend, values, dtype)
        with dirty_memory(table):
            packed = packed_bytes(backend, cuembed.quantize(table, format))
        assert_nearest_levels(packed, format, values)
        on_cpu = cuembed.quantize(load("numpy").put(values, dtype), format)
        assert_matches(packed, on_cpu.data)


@each_format
def test_rows_that_are_constant_tiny_or_far_from_zero(backend, format):
    rows = [[0, 0, -0.0], [5, 5, 5], [-0.1] * 3, [1e-30, 0, -1e-30], [1e-44, 0, 0]]
    values = np.array([*rows, [1000.3, 1000.4, 1000.35], [-6e4, 6e4, 1]], np.float32)
    small = cuembed.quantize(backend.put(values), format)
    assert_nearest_levels(packed_bytes(backend, small), format, values.astype(np.float64))
    assert_matches(backend.get(small.dequantize())[:2], values[:2], values[:2] * 2.0**-22)


def test_known_bytes(backend):
    def packed(values, format):
        small = cuembed.quantize(backend.put([values], "float32"), format)
        return packed_bytes(backend, small).tobytes().hex(" ")

    assert packed([-1, 509, 2, 4], "int8") == "00 ff 02 02 00 00 00 40 00 00 80 bf"
    assert packed([1, 31, 5], "int4") == "f0 02 00 40 00 3c"
    assert packed([-896, 2], "fp8_e4m3") == "fe 38 00 00 00 40 00 00 00 00"
    assert packed([57344, -1], "fp8_e5m2") == "7b bc 00 00 80 3f 00 00 00 00"


@each_format
@pytest.mark.parametrize("width", [256, 250, 251])
def test_every_code(backend, format, width):
    codes = (np.arange(width) + np.arange(0, 256, 32)[:, None]).astype(np.uint8)
    tail = np.full((8, 2), [2, -3], "<f2" if format == "int4" else "<f4").view(np.uint8)
    packed = np.hstack([codes, tail])
    small = QuantizedTable(backend.put(packed), format)
    expected = unpack(packed, format, small.shape[1])
    assert_matches(backend.get(small.dequantize()), expected)
    assert_matches(backend.get(cuembed.forward(small, list(range(8)), mode="concat")), expected)


@each_format
def test_dequantize_into_any_array(backend, format):
    for width, dtype in zip(WIDTHS, FLOATS * 3, strict=False):
        small, values = random_table(backend, seeded(width), format, 33, width)
        out, whole = put_with_gaps(backend, values * np.nan, dtype)
        assert small.dequantize(out=out) is out
        assert_matches(backend.get(out), values.astype(numpy_type(dtype)).astype(np.float64))
        assert_gaps_untouched(backend, whole, values)
        assert type_name(small.dequantize(out_dtype=dtype)) == dtype


@each_format
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_is_refused_by_number(backend, format, bad):
    for dtype, width, column in zip(FLOATS, [1, 7, 64, 301], [0, 6, 37, 300], strict=True):
        values = np.ones((5000, width))
        values[4321, column] = bad
        with pytest.raises(ValueError, match=r"quantize: row 4321 .* NaN or infinity"):
            cuembed.quantize(backend.put(values, dtype), format)


def test_the_cpu_names_the_first_bad_row():
    values = np.ones((200_000, 8), np.float32)
    values[77_777::1000] = np.nan
    with pytest.raises(ValueError, match="row 77777 "):
        cuembed.quantize(values, "int8")


@pytest.mark.parametrize(
    ("format", "row"),
    [("int4", [-7e4, 0]), ("int4", [0, 1e6]), ("int8", [-3e38, 3e38]), ("fp8_e4m3", [1, 1e300])],
)
def test_a_row_too_large_for_its_format_is_refused_by_number(backend, format, row):
    with pytest.raises(ValueError, match="row 1 of the table is too large for its scale"):
        cuembed.quantize(backend.put([[1, 2], row], "float64"), format)


@each_format
def test_no_rows(backend, format):
    small = cuembed.quantize(backend.zeros((0, 5), "float32"), format)
    assert small.shape == tuple(small.dequantize().shape) == (0, 5)
    assert backend.get(cuembed.forward(small, [], [0, 0], mode="sum")).tolist() == [[0] * 5]


def test_packed_rows_are_not_copied(mutable):
    packed = cuembed.quantize(mutable.put([[0, 255]], "float32"), "int8").data
    small = QuantizedTable(packed, "int8")
    packed[0, 0] = 7
    assert small.data is packed and mutable.get(small.dequantize()).tolist() == [[7, 255]]


def test_pickles_and_copies():
    small, values = random_table(load("numpy"), seeded(), "int4", 4, 7)
    for other in (pickle.loads(pickle.dumps(small)), copy.deepcopy(small)):
        assert repr(other) == "<cuembed.QuantizedTable of 4 x 7 int4>"
        assert_matches(other.dequantize(), values)


def test_bad_arguments(backend):
    packed, table = backend.put(np.zeros((3, 12), np.uint8)), backend.zeros((3, 4), "float32")
    small = QuantizedTable(packed, "int8")
    for error, message, call in [
        (ValueError, "'int2', expected 'int8', 'int4'", lambda: cuembed.quantize(table, "int2")),
        (TypeError, "format is 8", lambda: QuantizedTable(packed, 8)),
        (TypeError, "table has type uint8", lambda: cuembed.quantize(packed, "int8")),
        (TypeError, "got a QuantizedTable", lambda: cuembed.quantize(small, "int4")),
        (TypeError, "float32, expected uint8", lambda: QuantizedTable(table, "int8")),
        (TypeError, "list, expected an array", lambda: QuantizedTable([[0] * 12], "int8")),
        (ValueError, r"\(12,\), expected \(rows", lambda: QuantizedTable(packed[0], "int8")),
        (ValueError, "9 bytes or more", lambda: QuantizedTable(packed[:, :8], "int8")),
        (ValueError, "never copied", lambda: QuantizedTable(packed[:, ::2], "int4")),
        (ValueError, "width is 5.* hold 4 ", lambda: QuantizedTable(packed, "int8", width=5)),
        (ValueError, "width is 14.* hold 16 ", lambda: QuantizedTable(packed, "int4", width=14)),
        (ValueError, "width is 0", lambda: QuantizedTable.row_bytes(0, "int4")),
        (ValueError, r"expected \(3, 4\)", lambda: small.dequantize(out=table[:2])),
    ]:
        with pytest.raises(error, match=message):
            call()
