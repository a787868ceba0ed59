"""A `cuembed.DynamicTable` as a parameter."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...._arguments import dtype_name
from ...._tables.dynamic import DynamicTable
from ..._private import is_fake
from ..._sharding.hashed import HashRange, arrays_for
from .base import as_tensor, float_type
from .traced import TracedWeight, restored

# More than any row number of a dynamic table, which stands for its row count where one is needed.
MOST_ROWS = 2**32 - 2


class DynamicWeight(TracedWeight):
    """Its shape is `(0, width)`, however many ids the table has.

    `_inner` is a row that is never read. Its storage object holds the table, which is how the
    table passes through a compiled graph.
    """

    _label, _noun, _has_raw_ids = "dynamic", "a dynamic table", True
    _entries = ("ids", "rows", "row_numbers", "free_rows", "counters", "usage", "admission")
    _advice = (
        "its rows have no fixed numbers, so look it up with cuembed.torch, update it with an "
        "optimizer from cuembed.torch.optim, and use weight.table.rows() and assign() for the rest"
    )

    @staticmethod
    def __new__(cls: Any, inner: Tensor, kind: str, ids: None = None) -> "DynamicWeight":
        weight: DynamicWeight = cls._of((0, inner.shape[1]), dtype=inner.dtype, device=inner.device)
        weight._inner, weight._kind, weight._made = inner, kind, []
        return weight

    @classmethod
    def of(cls, table: DynamicTable) -> "DynamicWeight":
        inner = torch.empty(1, table.width, dtype=float_type(table.dtype), device=table.device)
        inner.untyped_storage().table = table
        return cls(inner, cls._label)

    def _make_table(self) -> DynamicTable:
        if (table := vars(self._inner.untyped_storage()).get("table")) is None:
            raise RuntimeError(
                "a dynamic table cannot be copied into a compiled graph, or offloaded with its "
                "saved tensors"
            )
        return table

    def _table_version(self) -> int:
        return 0 if is_fake(self) else self.table._bound.version

    def _state(self) -> dict[str, Tensor]:
        state = self.table._state(like=self._inner)
        return {f".{name}": as_tensor(array) for name, array in state.items()}

    def _load(self, state: Mapping[str, Tensor], assign: bool) -> None:
        given = {key[1:]: array.detach() for key, array in state.items()}
        # They may be those of a sharded table's shards.
        given = arrays_for(HashRange(), given, self.table)
        if lacking := [name for name in ("ids", "rows") if name not in given]:
            raise ValueError(f"the table is dynamic, but the state dict lacks its {lacking[0]}")
        load = self.table._loader(given | {"rows": given["rows"].to(self.dtype)})
        with self.table._keeping_state():
            load()

    def _converted(self, device: torch.device, dtype: torch.dtype) -> "DynamicWeight":
        if device.type == "meta":
            raise TypeError("a dynamic table cannot be on the meta device; an empty one is small")
        where = {"device": str(device), "dtype": dtype_name(dtype)}
        other = self.of(DynamicTable(**self.table._arguments() | where))
        other._load(self._state(), False)
        other.table.reserve(self.table.capacity)
        return other

    def _applied(self, fn: Callable[[Tensor], Tensor]) -> TracedWeight:
        """The `DynamicTable` that the user holds moves with the module."""
        table, like = self.table, fn(self._inner.clone())
        if like.is_cpu and like.is_shared():
            self.share_memory_()
        if (like.device, like.dtype) == (self.device, self.dtype):
            return self
        # Another weight of the same table may have moved it already.
        if (like.device, like.dtype) != (torch.device(table.device), float_type(table.dtype)):
            table._move_to(self._converted(like.device, like.dtype).table)
        # A queued gradient refers to the rows that were left behind.
        self.data, self.grad = self.of(table), None
        return self

    @classmethod
    def _run(cls, func: Any, args: Any, options: dict[str, Any]) -> Any:
        if func is torch.ops.aten.copy_.default and type(args[0]) is type(args[1]) is cls:
            args[0]._load(args[1]._state(), False)
            return args[0]
        return super()._run(func, args, options)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        rebuild, (table, *flags) = self.__reduce_ex__(None)
        return rebuild(copy.deepcopy(table, memo), *flags)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _unpickled, (self.table, isinstance(self, nn.Parameter), self.requires_grad)


def _unpickled(table: DynamicTable, is_parameter: bool, requires_grad: bool) -> Tensor:
    """Pickles name this function."""
    return restored(DynamicWeight.of(table), is_parameter, requires_grad)


def numbering_of(table: DynamicTable) -> int:
    """A number that changes whenever one of the table's rows may have passed to another id."""
    return table._bound.turnover if table.max_rows is None else table._bound.version


def no_stored_gradient() -> RuntimeError:
    return RuntimeError(
        "a dynamic table has no dense or sparse gradient, since its rows have no fixed numbers; "
        "give its weight to an optimizer from cuembed.torch.optim before backward, or freeze it. "
        "Its queued gradient can then be scaled, clamped and reduced, as clipping does, but "
        "torch.autograd.grad cannot return it"
    )
