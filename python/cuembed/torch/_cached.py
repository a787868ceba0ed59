"""A `cuembed.CachedTable` as a parameter."""

from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._arguments import dtype_name
from .._cached import CachedTable

aten = torch.ops.aten
_ALIASES = (aten.detach, aten.alias)
_FACTORIES = (aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full)


class CachedWeight(Tensor):
    """Has the cache's device and no memory. PyTorch's own operations run on the flushed table."""

    _cached: CachedTable

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, cached: CachedTable) -> "CachedWeight":
        dtype = getattr(torch, str(dtype_name(cached.dtype)))
        weight: CachedWeight = Tensor._make_wrapper_subclass(
            cls, cached.shape, dtype=dtype, device=cached.device
        )
        weight._cached = cached
        return weight

    def _flushed(self) -> Tensor:
        """The table on the host, without a copy."""
        self._cached.flush()
        table = self._cached.host_table
        if isinstance(table, Tensor):
            return table.detach()
        if isinstance(table, np.ndarray):
            # PyTorch does not know NumPy's bfloat16.
            return torch.from_numpy(table.view(f"int{8 * table.itemsize}")).view(self.dtype)
        return torch.from_dlpack(table)

    def __repr__(self) -> str:
        return f"<weight in {self._cached!r}>"

    def __deepcopy__(self, memo: dict[int, object]) -> NoReturn:
        self._cached.__reduce__()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        self._cached.__reduce__()

    @classmethod
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        if func.overloadpacket in _ALIASES:
            return cls(args[0]._cached)
        if func.overloadpacket in _FACTORIES:
            like = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
            return func(like, *args[1:], **options)
        _check_runs_on_host(func, args, options)
        host_args, host_options = tree_map_only(cls, cls._flushed, (args, options))
        # What is written through a view comes later, when nothing tells us.
        if func._schema.is_mutable or func.is_view:
            for cache in caches_of(tree_leaves((args, options))):
                cache.invalidate()
        return func(*host_args, **host_options)


def _check_runs_on_host(func: Any, args: Any, options: dict[str, Any]) -> None:
    if func.namespace == "cuembed":
        raise TypeError(
            f"{func} does not take a cached table, and neither does an exported program; load the "
            "state dict into a plain module"
        )
    if func is aten._to_copy.default:
        is_on_host = torch.device(options.get("device") or args[0].device).type == "cpu"
        if not is_on_host or options.get("dtype") not in (None, args[0].dtype):
            raise TypeError(
                "a cached table cannot be moved or converted, as that would copy it; make the "
                "CachedTable with the type and the device that you want"
            )
    elif func is not aten.copy_.default and any(
        isinstance(other, Tensor) and type(other) is not CachedWeight and other.is_cuda
        for other in tree_leaves((args, options))
    ):
        raise TypeError(
            f"{func} cannot run on the GPU with a cached table, whose rows are on the host; look "
            "it up with cuembed.torch, and update it with an optimizer from cuembed.torch.optim"
        )


def as_weight(table: Any) -> Any:
    return CachedWeight(table) if isinstance(table, CachedTable) else table


def table_of(weight: Tensor) -> Any:
    """What cuembed's own calls take."""
    return weight._cached if type(weight) is CachedWeight else weight


def caches_of(weights: Iterable[object]) -> list[CachedTable]:
    return [weight._cached for weight in weights if type(weight) is CachedWeight]
