"""A `cuembed.CachedTable` as a parameter."""

from collections.abc import Mapping
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ...._tables.cached import CachedTable
from ..._private import tree_leaves, tree_map_only
from ..host_view import HostView
from .base import WrappedWeight, as_tensor, float_type
from .quantized import QuantizedWeight, Untrainable

aten = torch.ops.aten


class CachedWeight(WrappedWeight):
    """It has the cache's device. PyTorch's operations run on the flushed table."""

    table: CachedTable
    _noun = "a cached table"
    _inner = torch.empty(0, 0, device="cpu")
    # What its `data` and `detach` have returned, by `id`.
    _aliases: "WeakValueDictionary[int, CachedWeight]"

    @staticmethod
    def __new__(cls: Any, table: CachedTable, dtype: torch.dtype | None = None) -> "CachedWeight":
        dtype = dtype or float_type(table.dtype)
        weight: CachedWeight = cls._of(table.shape, dtype=dtype, device=table.device)
        weight.table, weight._kind = table, f"cached:{id(table)}"
        weight._aliases = WeakValueDictionary()
        return weight

    def _alias(self) -> "CachedWeight":
        alias = type(self)(self.table, self.dtype)
        self._aliases[id(alias)] = alias
        return alias

    def _state(self) -> dict[str, Tensor]:
        return {"": self._on_host()}

    def _table_version(self) -> int:
        return self.table._bound.version

    def _on_host(self) -> Tensor:
        """A view of the table in host memory."""
        return HostView.of(_host_tensor(self), self.table)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, rows: Tensor) -> None:
        """The table cannot leave its cache, so new rows are copied into it."""
        if isinstance(rows, CachedWeight) and rows.table is self.table:
            return
        if not isinstance(rows, Tensor) or (rows.shape, rows.dtype) != (self.shape, self.dtype):
            raise TypeError(
                f"a cached table takes only new rows of its own shape {tuple(self.shape)} and type "
                f"{self.dtype}; for others, make a new CachedTable"
            )
        # PyTorch leaves the old rows to those, and code that swaps weights puts them back later.
        if self._aliases:
            raise RuntimeError(
                "a cached table's new data would overwrite its earlier data or detach(), which is "
                "still held; keep a clone() of the old rows instead"
            )
        self.detach().copy_(rows.detach())

    def tolist(self) -> Any:
        return self._on_host().tolist()

    def __deepcopy__(self, memo: dict[int, object]) -> NoReturn:
        self.table.__reduce__()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        self.table.__reduce__()

    @classmethod
    def _run(cls, func: Any, args: Any, options: dict[str, Any]) -> Any:
        _check_runs_on_host(func, args, options)
        caches, writes = _caches_in((args, options)), func._schema.is_mutable
        for cache in caches:
            # A view counts as a write, since `weight[3] = 7` writes through one with no call here.
            cache._bound.sync_host(writes or func.is_view)
        for cache in _caches_in(options.get("out", args[0])) if writes else ():
            cache._bound.count_write()
        host_args, host_options = tree_map_only(cls, _host_tensor, (args, options))
        result = func(*host_args, **host_options)
        if func.is_view:
            return tree_map_only(Tensor, lambda view: HostView.of(view, caches[0]), result)
        return result


class CachedQuantizedWeight(Untrainable, CachedWeight):
    """A quantized table behind a cache. State dicts hold it as they hold one without a cache."""

    @staticmethod
    def __new__(cls: Any, table: CachedTable, dtype: torch.dtype | None = None) -> Any:
        weight = CachedWeight.__new__(cls, table, dtype)
        weight._format = table.host_table.format
        return weight

    def _host_weight(self) -> QuantizedWeight:
        return QuantizedWeight.of(self.table.host_table, self.dtype)

    def dequantize(self) -> Tensor:
        """The numbers that the table stands for, on the host."""
        return self._host_weight().dequantize()

    def _state(self) -> dict[str, Tensor]:
        state = self._host_weight()._state()
        return {key: HostView.of(rows, self.table) for key, rows in state.items()}

    def _load(self, state: Mapping[str, Tensor], assign: bool) -> None:
        self.table._bound.sync_host(True)
        self._host_weight()._load(state, False)


def _caches_in(arguments: Any) -> list[CachedTable]:
    return [own.table for own in tree_leaves(arguments) if isinstance(own, CachedWeight)]


def _host_tensor(weight: CachedWeight) -> Tensor:
    if isinstance(weight, CachedQuantizedWeight):
        return weight._host_weight()
    return as_tensor(weight.table.host_table)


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
        isinstance(other, Tensor) and not isinstance(other, CachedWeight) and other.is_cuda
        for other in tree_leaves((args, options))
    ):
        raise TypeError(
            f"{func} cannot run on the GPU with a cached table, whose rows are on the host; look "
            "it up with cuembed.torch, and update it with an optimizer from cuembed.torch.optim"
        )
