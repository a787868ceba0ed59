"""Finds the adapter for an array's type, and imports no framework that is not in use."""

import sys
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from .base import Adapter

# Each framework's module and its class of arrays. The adapter's module here has the same name.
_ARRAY_CLASSES = {
    "numpy": "ndarray",
    "torch": "Tensor",
    "cupy": "ndarray",
    "jax": "Array",
    "tensorflow": "Tensor",
}


@cache
def load_adapter(name: str) -> Adapter:
    adapter: Adapter = import_module(f"{__name__}.{name}").ADAPTER
    return adapter


def _is_subclass(kind: type, module: str, name: str) -> bool:
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


def _adapter_name(kind: type) -> str | None:
    if _is_subclass(kind, "jax.core", "Tracer"):
        raise TypeError("got a JAX tracer, but these calls are eager: not for jit, grad or vmap")
    if _is_subclass(kind, "numpy.ma", "MaskedArray"):
        raise TypeError("got a masked array, whose mask would be lost; pass array.filled(...)")
    if _is_subclass(kind, "cuembed._tables.quantized", "QuantizedTable"):
        raise TypeError(
            "got a QuantizedTable, which serves only as the table of forward, TableSet, gemv "
            "and top_k; pass its dequantize()"
        )
    if _is_subclass(kind, "cuembed._tables.cached", "CachedTable"):
        raise TypeError(
            "got a CachedTable, which serves only as the table of forward, weights_grad, TableSet, "
            "the optimizers, save and load; flush() it and pass its host_table"
        )
    if _is_subclass(kind, "cuembed._tables.dynamic", "DynamicTable"):
        raise TypeError(
            "got a DynamicTable, but this call needs numbered rows, and such a table has only raw "
            "ids; pass table.rows(table.ids())"
        )
    for name, array_class in _ARRAY_CLASSES.items():
        if _is_subclass(kind, name, array_class):
            return name
    return "generic" if hasattr(kind, "__dlpack__") and not issubclass(kind, np.generic) else None


def signed_id(raw: Any) -> Any:
    """An integer from 2**63 on becomes the int64 of the same bits."""
    return int(raw) - 2**64 if 2**63 <= int(raw) < 2**64 else raw


class Frameworks(dict[type, tuple[Adapter | None, object]]):
    """Maps a type to its adapter and its DLPack exchange capsule. Lists have neither."""

    # A call that was given only lists takes its framework and device from this array.
    default_array = np.empty(0)

    def __missing__(self, kind: type) -> tuple[Adapter | None, object]:
        name = _adapter_name(kind)
        adapter = load_adapter(name) if name else None
        self[kind] = adapter, getattr(kind, "__dlpack_c_exchange_api__", None)
        return self[kind]

    def adapter_of(self, array: Any) -> Adapter:
        adapter = self[type(array)][0]
        assert adapter is not None
        return adapter

    def as_signed(self, ids: Any) -> Any:
        """Raw ids, with each from 2**63 on as the int64 of the same bits."""
        if isinstance(ids, np.ndarray):
            is_unsigned = ids.dtype.kind == "u" and ids.dtype.itemsize == 8
            return ids.astype(np.uint64, copy=False).view(np.int64) if is_unsigned else ids
        if (adapter := self[type(ids)][0]) is not None:
            is_unsigned = str(getattr(ids, "dtype", "")).endswith("uint64")
            return ids.view(adapter.namespace(ids).int64) if is_unsigned else ids
        if isinstance(ids, list | tuple):
            return list(map(self.as_signed, ids))
        return signed_id(ids) if isinstance(ids, int | np.integer) else ids

    def adapters(self) -> set[Adapter]:
        """The adapters of the frameworks whose arrays have been seen."""
        return {adapter for adapter, _ in list(self.values()) if adapter is not None}


FRAMEWORKS = Frameworks()
