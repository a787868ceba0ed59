"""Packed rows, made and read in NumPy from the description of the formats."""

import ml_dtypes
import numpy as np

import cuembed

FLOAT8 = {"fp8_e4m3": ml_dtypes.float8_e4m3fn, "fp8_e5m2": ml_dtypes.float8_e5m2}
FORMATS = ["int8", "int4", *FLOAT8]


def split(packed, format, width):
    """The numbers of the codes, and a column each of scales and biases."""
    factor = np.dtype("<f2" if format == "int4" else "<f4")
    codes, tail = np.split(packed, [-2 * factor.itemsize], axis=1)
    scale, bias = np.split(tail.copy().view(factor).astype(np.float64), 2, axis=1)
    if format == "int4":
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1)[:, :width]
    if format in FLOAT8:
        codes, bias = codes.view(FLOAT8[format]), np.zeros_like(bias)
    with np.errstate(invalid="ignore"):
        return codes.astype(np.float64), scale, bias


def unpack(packed, format, width):
    codes, scale, bias = split(packed, format, width)
    return codes * scale + bias


def random_packed(rng, format, rows, width):
    """Rows of small multiples of 1/2, whose sums are exact. Unused bits are random."""
    factor = "<f2" if format == "int4" else "<f4"
    tail = np.stack([rng.choice([0.5, 1, -2], rows), rng.integers(-9, 10, rows)], axis=1)
    if format in FLOAT8:
        codes = rng.integers(-8, 9, (rows, width)).astype(FLOAT8[format]).view(np.uint8)
    else:
        codes = rng.integers(0, 256, (rows, (width + 1) // 2 if format == "int4" else width))
    return np.hstack([codes.astype(np.uint8), tail.astype(factor).view(np.uint8)])


def random_table(target, rng, format, rows, width, place=None):
    """A quantized table, and its numbers."""
    packed = random_packed(rng, format, rows, width)
    ours = cuembed.QuantizedTable((place or target.put)(packed, "uint8"), format, width=width)
    return ours, unpack(packed, format, width)
