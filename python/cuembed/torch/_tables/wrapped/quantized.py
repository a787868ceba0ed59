"""A `cuembed.QuantizedTable` as a parameter."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...._arguments import dtype_name
from ...._tables.quantized import QuantizedTable
from .base import WrappedWeight, as_tensor, float_type
from .traced import TracedWeight, restored

aten = torch.ops.aten


class Untrainable(WrappedWeight):
    """A quantized table's weight, which refuses to require a gradient."""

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

    def __getattr__(self, name: str) -> Any:
        # torch.distributed.checkpoint follows each part of a state dict's key by `getattr`.
        if name == vars(self).get("_format"):
            return self._state()[f".{name}"]
        raise AttributeError(f"the weight of {self._noun} has no attribute {name!r}")


class QuantizedWeight(Untrainable, TracedWeight):
    """`_inner` has the packed rows. Lookups sum in float32, and give the weight's type."""

    _label, _noun = "quantized", "a quantized table"
    _advice = (
        "look it up with cuembed.torch, use weight.dequantize(), or leave the table out of "
        "quantize_tables"
    )

    @staticmethod
    def __new__(cls: Any, inner: Tensor, kind: str) -> "QuantizedWeight":
        _, format, width, dtype = kind.split(":")
        shape = inner.shape[0], int(width)
        weight: QuantizedWeight = cls._of(shape, dtype=float_type(dtype), device=inner.device)
        weight._inner, weight._kind, weight._format = inner, kind, format
        return weight

    @classmethod
    def of(cls, table: QuantizedTable, dtype: torch.dtype = torch.float32) -> "QuantizedWeight":
        return cls.of_rows(as_tensor(table.data), table.format, table.shape[1], dtype)

    @classmethod
    def of_rows(
        cls, rows: Tensor, format: str, width: int, dtype: torch.dtype
    ) -> "QuantizedWeight":
        return cls(rows, f"{cls._label}:{format}:{width}:{dtype_name(dtype)}")

    @property
    def table(self) -> QuantizedTable:
        if "table" not in vars(self):
            vars(self)["table"] = QuantizedTable(self._inner, self._format, width=self.shape[1])
        return vars(self)["table"]

    def dequantize(self) -> Tensor:
        """The numbers that the table stands for, in the weight's type."""
        return self.table.dequantize(out_dtype=self.dtype)

    def _with_rows(self, rows: Tensor, dtype: torch.dtype | None = None) -> "QuantizedWeight":
        return self.of_rows(rows, self._format, self.shape[1], dtype or self.dtype)

    def _converted(self, device: torch.device, dtype: torch.dtype) -> "QuantizedWeight":
        return self._with_rows(self._inner.to(device, copy=True), dtype)

    def _take_table_of(self, other: Any) -> None:
        super()._take_table_of(other)
        self._format = other._format

    def _state(self) -> dict[str, Tensor]:
        # Packed rows do not tell their format, so their key does.
        return {f".{self._format}": self._inner.detach()}

    def _load(self, state: Mapping[str, Tensor], assign: bool) -> None:
        rows, own = state.get(f".{self._format}"), self._inner
        if rows is None or len(state) != 1:
            raise ValueError(
                f"the table is {self._format}, but the state dict has "
                f"{', '.join(key[1:] for key in state)}; quantize the model to the same formats"
            )
        if (rows.shape, rows.dtype) != (own.shape, own.dtype):
            raise ValueError(
                f"the packed rows are {rows.dtype} of shape {tuple(rows.shape)}, expected "
                f"{own.dtype} of shape {tuple(own.shape)}"
            )
        if not assign and own.is_meta and not rows.is_meta:
            raise ValueError("the table is on the meta device; load with assign=True")
        if not assign:
            own.copy_(rows)
        elif own.is_meta == rows.is_meta:
            self.data = self._with_rows(rows.detach().contiguous())
        else:
            new = nn.Parameter(self._with_rows(rows.detach().contiguous()), False)
            torch.utils.swap_tensors(self, new)

    @classmethod
    def _run(cls, func: Any, args: Any, options: dict[str, Any]) -> Any:
        own = args[0]
        if func is aten.empty_like.default:
            rows = torch.empty_like(own._inner, device=options.get("device"))
            return own._with_rows(rows, options.get("dtype"))
        if func is aten.copy_.default and type(own) is type(args[1]) is cls:
            own._load(args[1]._state(), False)
            return own
        return super()._run(func, args, options)

    def share_memory_(self) -> "QuantizedWeight":
        self._inner.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self._inner.is_shared()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _unpickled, (self._inner.detach(), self._kind, isinstance(self, nn.Parameter))


def _unpickled(rows: Tensor, kind: str, is_parameter: bool) -> Tensor:
    """Pickles name this function."""
    return restored(QuantizedWeight(rows, kind), is_parameter, False)
