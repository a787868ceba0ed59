"""A `cuembed.CachedTable` as a parameter."""

from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..._arguments import dtype_name
from ..._tables.cached import CachedTable
from .._private import tree_leaves, tree_map_only
from .host_view import HostView
from .memoryless import Memoryless

aten = torch.ops.aten
_ALIASES = (aten.detach, aten.alias)
_FACTORIES = (aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full)


class CachedWeight(Memoryless):
    """It has the cache's device and no memory. PyTorch's operations run on the flushed table."""

    _cached: CachedTable

    @staticmethod
    def __new__(cls: Any, cached: CachedTable) -> "CachedWeight":
        dtype = getattr(torch, str(dtype_name(cached.dtype)))
        weight: CachedWeight = cls._of(cached.shape, dtype=dtype, device=cached.device)
        weight._cached = cached
        return weight

    def _on_host(self) -> Tensor:
        """A view of the table in host memory."""
        return HostView.of(_host_tensor(self), self._cached)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, rows: Tensor) -> None:
        """The table cannot leave its cache, so new rows are copied into it."""
        if type(rows) is CachedWeight and rows._cached is self._cached:
            return
        if not isinstance(rows, Tensor) or (rows.shape, rows.dtype) != (self.shape, self.dtype):
            raise TypeError(
                f"a cached table takes only new rows of its own shape {tuple(self.shape)} and type "
                f"{self.dtype}; for others, make a new CachedTable"
            )
        self.detach().copy_(rows.detach())

    def share_memory_(self) -> NoReturn:
        raise TypeError(
            "a cached table cannot be shared between processes, as each would have its own cache "
            "and miss the others' updates"
        )

    def __dlpack__(self, **_: Any) -> NoReturn:
        raise BufferError(
            "the weight of a cached table has no memory of its own; its rows are in "
            'module.state_dict()["weight"]'
        )

    def tolist(self) -> Any:
        return self._on_host().tolist()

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
            # An alias shares its base's version counter, so both must have one, or neither.
            with torch.inference_mode(args[0].is_inference()):
                return cls(args[0]._cached)
        if func.overloadpacket in _FACTORIES:
            like = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
            return func(like, *args[1:], **options)
        _check_runs_on_host(func, args, options)
        caches, writes = caches_of(tree_leaves((args, options))), func._schema.is_mutable
        for cache in caches:
            # A view counts as a write, since `weight[3] = 7` writes through one with no call here.
            cache._bound.sync_host(writes or func.is_view)
        for cache in caches_of(tree_leaves(options.get("out", args[0]))) if writes else ():
            cache._bound.count_write()
        host_args, host_options = tree_map_only(cls, _host_tensor, (args, options))
        result = func(*host_args, **host_options)
        if func.is_view:
            return tree_map_only(Tensor, lambda view: HostView.of(view, caches[0]), result)
        return result


def _host_tensor(weight: CachedWeight) -> Tensor:
    table = weight._cached.host_table
    if isinstance(table, Tensor):
        return table.detach()
    if isinstance(table, np.ndarray):
        # PyTorch does not know NumPy's bfloat16.
        return torch.from_numpy(table.view(f"int{8 * table.itemsize}")).view(weight.dtype)
    return torch.from_dlpack(table)


def _check_runs_on_host(func: Any, args: Any, options: dict[str, Any]) -> None:
    if func.namespace == "cuembed":
        raise TypeError(
            f"{func} does not take a cached table, and neither does an exported program; load the "
            "state dict into a plain module"
        )
    if torch.Tag.inplace_view in func.tags:
        raise TypeError(f"{func} cannot change the shape or the memory of a cached table")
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
    """The weight as cuembed's calls take it: its `CachedTable`, or the tensor itself."""
    return weight._cached if type(weight) is CachedWeight else weight


def bound_table(weight: Tensor) -> Any:
    """The weight as the bindings take it."""
    return weight._cached._bound if type(weight) is CachedWeight else weight


def caches_of(weights: Iterable[object]) -> list[CachedTable]:
    return [weight._cached for weight in weights if type(weight) is CachedWeight]
