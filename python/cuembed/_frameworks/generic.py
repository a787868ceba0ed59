"""Any other DLPack producer.

One that follows the array API standard gets results of its own kind. The others cannot allocate, so
theirs come from NumPy, or on a GPU from PyTorch or CuPy, whichever the program has imported.
"""

import sys
from contextlib import suppress
from typing import Any

import numpy as np

from .. import _core
from .._types import Array
from . import load_adapter
from .base import TYPE_ALIASES, Adapter

_DLPACK_HOST_DEVICES = (1, 3)


def _stand_in(array: Array) -> tuple[Adapter, Array]:
    """The adapter of a framework that can work on the device of `array`, and an array there."""
    kind, device = array.__dlpack_device__()
    if kind in _DLPACK_HOST_DEVICES:
        return load_adapter("numpy"), np.empty(0)
    if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        return load_adapter("torch"), torch.empty(0, device=f"cuda:{device}")
    if cupy := sys.modules.get("cupy"):
        return load_adapter("cupy"), cupy.empty(0)
    raise TypeError(
        f"{type(array).__name__} has no __array_namespace__ to allocate GPU memory with; "
        "import PyTorch or CuPy first"
    )


class _InOrder:
    """A GPU array for another framework to take, even if its producer refuses every stream."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        # Each producer refuses with an error of its own choice, and older ones know no options.
        for accepted in (options, {}):
            with suppress(Exception):
                return self._array.__dlpack__(stream=stream, **accepted)
        capsule = self._array.__dlpack__()
        _core.wait_for_device(self.__dlpack_device__()[1])
        return capsule


def shared_view(array: Array) -> tuple[Adapter, Array]:
    """The adapter of the stand-in framework, and that framework's view of `array`."""
    adapter, example = _stand_in(array)
    source = array if isinstance(example, np.ndarray) else _InOrder(array)
    return adapter, adapter.namespace(example).from_dlpack(source)


class GenericAdapter(Adapter):
    def namespace(self, like: Array) -> Any:
        return like.__array_namespace__()

    def empty(self, like: Array, shape: tuple[int, ...], dtype: str) -> Array:
        if hasattr(like, "__array_namespace__"):
            element = self._dtype_for(like, dtype)
            return self.namespace(like).empty(shape, dtype=element, device=like.device)
        adapter, example = _stand_in(like)
        return adapter.empty(example, shape, dtype)

    def astype(self, array: Array, dtype: str) -> Array:
        if hasattr(array, "__array_namespace__"):
            return self.namespace(array).astype(array, self._dtype_for(array, dtype))
        adapter, view = shared_view(array)
        return adapter.astype(view, dtype)

    def convert(self, array: Array, integers: bool, on_gpu: bool) -> Array:
        adapter, view = shared_view(array)
        return adapter.convert(view, integers, on_gpu)

    def contiguous(self, array: Array, dtype: str) -> Array:
        adapter, view = shared_view(array)
        return adapter.contiguous(view, dtype)

    def upload(self, like: Array, host: Array) -> Array:
        if hasattr(like, "__array_namespace__"):
            return self.namespace(like).asarray(host, device=like.device)
        adapter, example = _stand_in(like)
        return adapter.upload(example, host)

    def to_numpy(self, array: Array) -> Array:
        adapter, view = shared_view(array)
        return adapter.to_numpy(view)

    def concatenate(self, first: Array, second: Array) -> Array:
        return self.namespace(first).concat([first, second])

    def _dtype_for(self, like: Array, name: str) -> Any:
        dtype = getattr(self.namespace(like), TYPE_ALIASES.get(name, name), None)
        if dtype is None:
            raise TypeError(f"the framework of {type(like).__name__} has no type {name}")
        return dtype


ADAPTER = GenericAdapter()
