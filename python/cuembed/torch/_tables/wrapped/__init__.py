"""A table that is not a plain tensor, as a parameter. `base.py` says what each kind provides."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from ...._tables.cached import CachedTable, behind_cache
from ...._tables.dynamic import DynamicTable
from ...._tables.quantized import QuantizedTable
from .base import WrappedWeight
from .cached import CachedQuantizedWeight, CachedWeight
from .dynamic import DynamicWeight
from .quantized import QuantizedWeight
from .traced import TracedWeight

__all__ = ["CachedWeight", "DynamicWeight", "QuantizedWeight", "TracedWeight", "WrappedWeight"]


def as_weight(table: Any, name: str | None = None) -> Any:
    """One of cuembed's tables as a tensor. Anything else is returned as it is.

    `name` goes to a dynamic table that has none, whose new rows depend on it.
    """
    if isinstance(table, DynamicTable):
        if name is not None:
            table._name_if_unnamed(name)
        return DynamicWeight.of(table)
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


def has_raw_ids(weight: object) -> bool:
    return isinstance(weight, WrappedWeight) and weight._has_raw_ids


def admitting(weights: Sequence[Tensor]) -> tuple[int, ...] | None:
    """The indices of the tables to which a training lookup adds new ids, if there are any."""
    found = [
        i for i, own in enumerate(weights) if isinstance(own, DynamicWeight) and own.requires_grad
    ]
    return tuple(found) if found else None


def is_quantized(weight: object) -> bool:
    return isinstance(weight, WrappedWeight) and weight._format is not None
