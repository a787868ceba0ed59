from functools import cache
from typing import Any

import numpy as np

from .._types import Array
from .base import TYPE_ALIASES, Adapter
from .host import numpy_type, to_host


@cache
def dtype_for(name: str) -> np.dtype[Any]:
    return numpy_type(TYPE_ALIASES.get(name, name))


class NumPyAdapter(Adapter):
    def namespace(self, like: Array) -> Any:
        return np

    def empty(self, like: Array, shape: tuple[int, ...], dtype: str) -> Array:
        return np.empty(shape, dtype_for(dtype))

    def astype(self, array: Array, dtype: str) -> Array:
        return np.asarray(array, dtype_for(dtype))

    def convert(self, array: Array, integers: bool, on_gpu: bool) -> Array:
        return to_host(array, integers)

    def prepare(self, array: Array) -> Array:
        # NumPy cannot export the types of ml_dtypes.
        dtype = array.dtype
        if dtype.type.__name__ == "bfloat16" and dtype.isnative:
            return (array.view(np.uint16),)
        return array


ADAPTER = NumPyAdapter()
