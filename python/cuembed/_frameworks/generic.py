"""Any other DLPack producer.

One that follows the array API standard gets results of its own kind. The others cannot allocate, so
theirs come from NumPy, or on a GPU from PyTorch or CuPy, whichever the program has imported.
"""

import sys
from typing import Any

import numpy as np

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
        adapter, example = _stand_in(array)
        return adapter.astype(adapter.namespace(example).from_dlpack(array), dtype)

    def convert(self, array: Array, integers: bool, on_gpu: bool) -> Array:
        adapter, example = _stand_in(array)
        return adapter.convert(adapter.namespace(example).from_dlpack(array), integers, on_gpu)

    def upload(self, like: Array, host: Array) -> Array:
        if hasattr(like, "__array_namespace__"):
            return self.namespace(like).asarray(host, device=like.device)
        adapter, example = _stand_in(like)
        return adapter.upload(example, host)

    def to_numpy(self, array: Array) -> Array:
        adapter, example = _stand_in(array)
        return adapter.to_numpy(adapter.namespace(example).from_dlpack(array))

    def concatenate(self, first: Array, second: Array) -> Array:
        return self.namespace(first).concat([first, second])

    def _dtype_for(self, like: Array, name: str) -> Any:
        dtype = getattr(self.namespace(like), TYPE_ALIASES.get(name, name), None)
        if dtype is None:
            raise TypeError(f"the framework of {type(like).__name__} has no type {name}")
        return dtype


ADAPTER = GenericAdapter()
