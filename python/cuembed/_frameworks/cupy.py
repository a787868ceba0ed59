import warnings
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

import cupy
import numpy as np

from .. import _core
from .._types import Array
from .base import Adapter
from .numpy import dtype_for


@lru_cache(maxsize=64)
def _stream_for(handle: int, device: int) -> Any:
    # CuPy 14 deprecates ExternalStream for a function that CuPy 13 does not have.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return cupy.cuda.ExternalStream(0 if handle == 1 else handle, device)


class CuPyAdapter(Adapter):
    has_current_stream = True

    def namespace(self, like: Array) -> Any:
        return cupy

    def empty(self, like: Array, shape: tuple[int, ...], dtype: str) -> Array:
        return cupy.ndarray(shape, dtype_for(dtype))

    def astype(self, array: Array, dtype: str) -> Array:
        return array.astype(dtype_for(dtype), copy=False)

    def convert(self, array: Array, integers: bool, on_gpu: bool) -> Array:
        copy = array.astype(np.int64 if integers else array.dtype, order="C")
        if array.dtype == np.uint64:
            # A uint64 that wrapped must stay out of range, and not become a padding_idx of -1.
            return cupy.where(copy < 0, np.iinfo(np.int64).max, copy)
        return copy

    def example_on_gpu(self, device: int | None) -> Array | None:
        with cupy.cuda.Device(device):
            return cupy.empty(1)

    def release_cached_memory(self) -> None:
        cupy.get_default_memory_pool().free_all_blocks()

    def fill(self, array: Array, value: float) -> None:
        array.fill(value)

    def to_numpy(self, array: Array) -> Array:
        return array.get()

    def assign(self, target: Array, source: Array) -> None:
        if isinstance(source, np.ndarray):
            target.set(np.asarray(source, order="C"))
        else:
            cupy.copyto(target, source)

    def current_stream(self, device: int) -> int:
        return int(cupy.cuda.get_current_stream(device).ptr)

    def on_stream(self, stream: int, device: int) -> AbstractContextManager[object]:
        manager: AbstractContextManager[object] = _stream_for(stream, device)
        return manager

    def is_capturing(self) -> bool:
        return _core.is_capturing(cupy.cuda.get_current_stream().ptr)


ADAPTER = CuPyAdapter()
