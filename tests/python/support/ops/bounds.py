"""How far a sum may lie from the reference. Every number here is derived, and none is fitted."""

import ml_dtypes
import numpy as np

from ..targets import numpy_type
from .checks import assert_matches


def roundoff(dtype):
    return float(ml_dtypes.finfo(numpy_type(dtype)).eps) / 2


def sum_type(dtype):
    return "float64" if dtype == "float64" else "float32"


def rounded(values, dtype):
    with np.errstate(over="ignore"):
        return values.astype(numpy_type(dtype)).astype(np.float64)


def sum_error(exact, sums, is_exact=False):
    """For a sum in any order in the type `sums`.

    A term meets at most `terms` roundings in its product and the additions, and 3 in its factor:
    a conversion or a reciprocal, and two products. So does the reference, in float64. With
    `is_exact` the terms are multiples of 1/8, whose sums float32 holds up to 2^21.
    """
    error = np.expm1((exact.terms + 3) * (roundoff(sums) + roundoff("float64"))) * exact.scale
    return np.where(exact.scale < 2**21, 0, error) if is_exact else error


def assert_rounded_once(got, values, error, dtype):
    """`got` is some number within `error` of `values`, rounded to `dtype`. Rounding keeps order."""
    if dtype == "bfloat16":
        # ml_dtypes rounds by way of float32, so an end that float32 lacks may round twice.
        error = error + np.abs(values) * 2.0**-23 * ((error > 0) | (values != np.float32(values)))
    low, high = rounded(values - error, dtype), rounded(values + error, dtype)
    assert got.shape == values.shape
    if not ((low <= got) & (got <= high)).all():
        assert_matches(got, np.where(np.isnan(got), values, np.clip(got, low, high)))
