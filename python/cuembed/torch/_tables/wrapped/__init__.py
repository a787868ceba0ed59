"""A table that is not a plain tensor, as a parameter. `base.py` says what each kind provides."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ...._tables.cached import CachedTable, behind_cache
from ...._tables.quantized import QuantizedTable
from .base import WrappedWeight
from .cached import CachedQuantizedWeight, CachedWeight
from .quantized import QuantizedWeight
from .traced import TracedWeight

__all__ = ["CachedWeight", "QuantizedWeight", "TracedWeight", "WrappedWeight"]


def as_weight(table: Any) -> Any:
    """One of cuembed's tables as a tensor. Anything else is returned as it is."""
    if isinstance(table, QuantizedTable):
        return QuantizedWeight.of(table)
    if isinstance(table, CachedTable):
        is_quantized = isinstance(behind_cache(table), QuantizedTable)
        return (CachedQuantizedWeight if is_quantized else CachedWeight)(table)
    return table


def table_of(weight: Tensor) -> Any:
    """The weight as cuembed's calls take it: the table that it stands for, or the tensor itself."""
    return weight.table if isinstance(weight, WrappedWeight) else weight


def bound_table(weight: Tensor) -> Any:
    """The weight as the bindings take it."""
    return weight.table._bound if isinstance(weight, WrappedWeight) else weight


def is_table_type(weight: object) -> bool:
    """False for a tensor of another library's subclass, and for a compiler's stand-in."""
    return type(weight) in (nn.Parameter, Tensor) or isinstance(weight, WrappedWeight)


def wrapped_among(weights: Iterable[object]) -> list[WrappedWeight]:
    return [weight for weight in weights if isinstance(weight, WrappedWeight)]


def is_quantized(weight: object) -> bool:
    return isinstance(weight, WrappedWeight) and weight._format is not None
