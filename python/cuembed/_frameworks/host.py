"""Converts lists, and NumPy arrays of any type or layout, to arrays that the kernels can read."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

FLOAT_TYPES = ("float32", "float16", "bfloat16", "float64")


def numpy_type(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise TypeError("NumPy has no bfloat16 without the ml_dtypes package") from None
    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


def to_host(items: Any, integers: bool) -> NDArray[Any]:
    """A contiguous, aligned copy, as int64 or in one of the four float types."""
    try:
        array = np.asarray(items)
    except ValueError as error:
        raise ValueError(
            "expected lists of equal length; for ragged bags give flat indices and offsets"
        ) from error
    is_list = not isinstance(items, np.ndarray)
    if integers:
        return _to_integers(array, items, is_list)
    if array.dtype.name in FLOAT_TYPES:
        return array.astype(numpy_type(array.dtype.name), order="C")
    if "float" in array.dtype.name or (is_list and array.dtype.kind in "iub"):
        return array.astype(np.float64, order="C")
    raise TypeError(f"got {_describe(array, items)}, expected floats")


def _to_integers(array: NDArray[Any], items: Any, is_list: bool) -> NDArray[Any]:
    if is_list and array.dtype.kind in "fO":
        # NumPy reads an empty list, and integers that share no 64-bit type, as one of these.
        exact = np.asarray(items, dtype=object)
        is_valid = all(isinstance(item, int | np.integer) for item in exact.flat)
    else:
        exact, is_valid = array, array.dtype.kind in "iu"
    if not is_valid:
        raise TypeError(f"got {_describe(array, items)}, expected integers")
    return narrow(exact, np.int64)


def narrow(array: NDArray[Any], dtype: type[np.signedinteger[Any]]) -> NDArray[Any]:
    """A contiguous copy in an integer type, which must hold every entry."""
    if array.size > 0 and not np.can_cast(array.dtype, dtype):
        limits = np.iinfo(dtype)
        for position in (int(array.argmax()), int(array.argmin())):
            if not limits.min <= (value := int(array.flat[position])) <= limits.max:
                raise OverflowError(
                    f"{value} at position {position} is out of range for {limits.dtype}"
                )
    return array.astype(dtype, order="C")


def _describe(array: NDArray[Any], items: object) -> str:
    if array.ndim == 0 and not isinstance(items, np.ndarray):
        return type(items).__name__
    return f"entries of type {array.dtype}"
