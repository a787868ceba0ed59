"""A `cuembed.QuantizedTable` as a parameter."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, get_args
from weakref import WeakSet

import torch
from torch import Tensor, nn

from ...._arguments import dtype_name
from ...._tables.quantized import Quantization, QuantizedTable
from .base import WrappedWeight, as_tensor, float_type
from .traced import WITH_IDS, TracedWeight, restored, with_rewrapped

aten = torch.ops.aten
# A load of other ids must reach every weight that shares the rows. These are modules and not their
# weights, since PyTorch cannot swap a tensor that has a weak reference.
_holders: "WeakSet[nn.Module]" = WeakSet()


class Untrainable(WrappedWeight):
    """A quantized table's weight, which refuses to require a gradient."""

    _entries = ("ids", "int4_odd", *get_args(Quantization))

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        # `nn.Parameter` and PyTorch's modules ask this of every new weight, even a frozen one.
        if requires_grad and isinstance(self, nn.Parameter):
            raise RuntimeError(
                "a quantized table has no gradient, so its weight cannot require one; train a "
                "module made from weight.dequantize(), and quantize that again"
            )
        return self


class QuantizedWeight(Untrainable, TracedWeight):
    """`_inner` has the packed rows. Lookups sum in float32, and give the weight's type."""

    _label, _noun = "quantized", "a quantized table"
    _advice = (
        "look it up with cuembed.torch, use weight.dequantize(), or leave the table out of "
        "quantize_tables"
    )

    @staticmethod
    def __new__(cls: Any, inner: Tensor, kind: str, ids: Tensor | None = None) -> "QuantizedWeight":
        _, format, width, dtype, *_ = kind.split(":")
        shape = inner.shape[0], int(width)
        weight: QuantizedWeight = cls._of(shape, dtype=float_type(dtype), device=inner.device)
        weight._inner, weight._kind, weight._format = inner, kind, format
        weight._ids, weight._has_raw_ids, weight._made = ids, ids is not None, []
        return weight

    @classmethod
    def of(cls, table: QuantizedTable, dtype: torch.dtype = torch.float32) -> "QuantizedWeight":
        ids = None if table.ids is None else as_tensor(table.ids)
        weight = cls.of_rows(as_tensor(table.data), table.format, table.shape[1], dtype, ids)
        # Results come in the framework of the rows, so the weight's table must have tensors.
        weight._made.append(view := table._viewed_as(weight._inner, ids))
        table._is_in_weight = view._is_in_weight = True
        return weight

    @classmethod
    def of_rows(
        cls, rows: Tensor, format: str, width: int, dtype: torch.dtype, ids: Tensor | None = None
    ) -> "QuantizedWeight":
        return cls(rows, cls.kind_of(format, width, str(dtype_name(dtype)), ids is not None), ids)

    @classmethod
    def kind_of(cls, format: str, width: int, dtype: str, has_ids: bool) -> str:
        return f"{cls._label}:{format}:{width}:{dtype}{WITH_IDS if has_ids else ''}"

    def _make_table(self) -> QuantizedTable:
        table = QuantizedTable(self._inner, self._format, width=self.shape[1], ids=self._ids)
        table._is_in_weight = True
        return table

    def _check_replaceable(self) -> None:
        """Other ids need other memory, which only parameters would get."""
        if not isinstance(self, nn.Parameter):
            raise ValueError(
                "a quantized table cannot take other ids through weight.data or weight.detach(), "
                "since its module would keep the old ones; use the module, or the weight itself"
            )
        for parameter in self._sharing_rows():
            for weight in with_rewrapped(parameter):
                for table in weight._made:
                    table._check_not_in_graph()

    def _sharing_rows(self) -> list["QuantizedWeight"]:
        """This weight, and those of other modules that a write to its rows would change."""
        # Only a table with no memory has the address 0.
        address = self._inner.data_ptr() or None
        weights = [module._parameters.get("weight") for module in list(_holders)]
        others = [own for own in weights if type(own) is QuantizedWeight and own is not self]
        return [self, *(own for own in others if own._inner.data_ptr() == address)]

    def dequantize(self) -> Tensor:
        """The numbers that the table stands for, in the weight's type."""
        return self.table.dequantize(out_dtype=self.dtype)

    def _mapped(self, f: Callable[[Tensor], Tensor], dtype: Any = None) -> "QuantizedWeight":
        ids = None if self._ids is None else f(self._ids)
        return self.of_rows(f(self._inner), self._format, self.shape[1], dtype or self.dtype, ids)

    def _converted(self, device: torch.device, dtype: torch.dtype) -> "QuantizedWeight":
        return self._mapped(lambda own: own.to(device, copy=True), dtype)

    def _rows_key(self) -> str:
        """Packed rows tell neither their format nor if a last byte is half used, so this does."""
        is_odd = self._format == "int4" and self.shape[1] % 2
        return ".int4_odd" if is_odd else f".{self._format}"

    def _state(self) -> dict[str, Tensor]:
        state = {self._rows_key(): self._inner, ".ids": self._ids}
        return {key: own.detach() for key, own in state.items() if own is not None}

    def _load(self, state: Mapping[str, Tensor], assign: bool) -> None:
        own, keys = self._inner, self._state().keys()
        if state.keys() != keys:
            found, expected = (" with ".join(key[1:] for key in each) for each in (state, keys))
            raise ValueError(
                f"the table is {expected}, but the state dict has {found}; quantize the model to "
                "the same formats and widths"
            )
        rows, ids = state[self._rows_key()].detach(), state.get(".ids")
        shape = own.shape if ids is None else (len(ids), own.shape[1])
        if (rows.shape, rows.dtype) != (shape, own.dtype):
            raise ValueError(
                f"the packed rows are {rows.dtype} of shape {tuple(rows.shape)}, expected "
                f"{own.dtype} of shape {tuple(shape)}"
            )
        if not assign and own.is_meta and not rows.is_meta:
            raise ValueError("the table is on the meta device; load with assign=True")
        if not assign and self._has_ids(ids):
            # Only inference mode may write both to ordinary tensors and to those made in it.
            with torch.inference_mode():
                own.copy_(rows)
            return
        if not assign:
            self._check_replaceable()
        new = self.of_rows(rows.contiguous(), self._format, self.shape[1], self.dtype, ids)
        new = new if assign else new._converted(self.device, self.dtype)
        if ids is not None and not new.is_meta:
            # Making the table checks the ids.
            _ = new.table
        if new.is_meta != self.is_meta:
            torch.utils.swap_tensors(self, nn.Parameter(new, False))
            return
        for weight in [self] if assign else self._sharing_rows():
            replacement = new._mapped(lambda own: own, weight.dtype)
            replacement._made = new._made
            weight.data = replacement

    def _has_ids(self, ids: Tensor | None) -> bool:
        if ids is None or self._ids is None:
            return True
        is_comparable = ids.dtype == torch.int64 and not (ids.is_meta or self.is_meta)
        return is_comparable and self._ids.equal(ids.to(self.device))

    @classmethod
    def _run(cls, func: Any, args: Any, options: dict[str, Any]) -> Any:
        own = args[0]
        if func is aten.empty_like.default:
            empty = partial(torch.empty_like, device=options.get("device"))
            return own._mapped(empty, options.get("dtype"))
        if func is aten.copy_.default and type(own) is type(args[1]) is cls:
            own._load(args[1]._state(), False)
            return own
        return super()._run(func, args, options)

    def share_memory_(self) -> "QuantizedWeight":
        for own in self._state().values():
            own.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self._inner.is_shared()

    def __reduce_ex__(self, protocol: Any) -> Any:
        flag = isinstance(self, nn.Parameter)
        return _unpickled, (self._inner.detach(), self._kind, flag, self._ids)


def note_holder(module: nn.Module, weight: object) -> None:
    """A module calls this when it gets a weight."""
    if type(weight) is QuantizedWeight and weight._has_raw_ids:
        _holders.add(module)


def _unpickled(rows: Tensor, kind: str, is_parameter: bool, ids: Tensor | None) -> Tensor:
    """Pickles name this function."""
    return restored(QuantizedWeight(rows, kind, ids), is_parameter, False)
