"""The forms of a queued gradient. Each means the summed gradient of the named rows, in float32.

A row is *named* once a lookup or an edit has reached it, and a step updates only the named rows.
A float64 table's gradient is in float64. Only a `Dense` is ever changed in place, so the other
forms can be shared.
"""

from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..._ops.backward import backward
from ..._ops.sparse_grad import SparseGrad
from .._lookup.calls import transpose_rows
from .._lookup.gradients import Gradients, is_capturing, wide_type
from .._tables.wrapped.dynamic import MOST_ROWS, DynamicWeight, no_stored_gradient


class Layout(NamedTuple):
    """The shape, type and device of the dense gradient."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    # For a dynamic table, the table. Its gradient is never dense, and shows a shape of no rows.
    dynamic: Any = None

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        if type(tensor) is not DynamicWeight:
            return cls(tensor.shape, tensor.dtype, tensor.device)
        shape = torch.Size([MOST_ROWS, tensor.shape[1]])
        return cls(shape, tensor.dtype, tensor.device, tensor.table)

    def refuse_dynamic(self) -> None:
        if self.dynamic is not None:
            raise no_stored_gradient()

    def stored_type(self) -> torch.dtype:
        return wide_type(self.dtype) if self.dtype.is_floating_point else self.dtype


class Rows(NamedTuple):
    """A row of `values` for each number in `rows`. One whose number is -1 is unused."""

    rows: Tensor
    values: Tensor
    # Not 0 if they were made from a bad batch, so that an update by them changes nothing.
    faulty: Tensor | None
    # Whether no row comes twice, and unused rows of `values` hold the `Sum.rest`.
    is_summed: bool = True

    def stored(self, num_rows: int) -> SparseGrad:
        """As an optimizer's `apply` takes it, which adds up repeated rows and needs no count."""
        flag = self.rows.new_zeros((), dtype=torch.int32) if self.faulty is None else self.faulty
        return SparseGrad(self.rows, self.values, None, flag, num_rows, True)


class Term(NamedTuple):
    """The gradient that one lookup gives to one of its tables."""

    gradients: Gradients
    table_index: int


class Sum(NamedTuple):
    addends: tuple[Term | Rows, ...] = ()
    # The value of every element in the rows that are not named. If it is not 0, there is only one
    # addend, a summed `Rows`.
    rest: Any = 0


class Dense(NamedTuple):
    """The whole gradient. Its named rows are those in `named`, and those that are not all zeros."""

    values: Tensor
    named: Tensor | None = None
    faulty: Tensor | None = None


Value: TypeAlias = Sum | Dense


def rows_of(addend: Term | Rows) -> Rows:
    if isinstance(addend, Rows):
        return addend
    grad = addend.gradients.sum_of(addend.table_index)
    return Rows(grad.rows, grad.values, grad._faulty)


def from_sparse(grad: Tensor, layout: Layout) -> Rows:
    if grad.sparse_dim() != 1:
        raise ValueError("a table's sparse gradient must be sparse in its rows only")
    values = grad._values().to(layout.stored_type(), copy=True)
    return Rows(grad._indices()[0].clone(), values, None, is_summed=False)


def any_faulty(flags: list[Tensor | None]) -> Tensor | None:
    given = [flag for flag in flags if flag is not None]
    return torch.stack(given).amax() if len(given) > 1 else next(iter(given), None)


def joined(value: Sum, layout: Layout) -> Rows:
    addends = list(map(rows_of, value.addends))
    if len(addends) == 1:
        return addends[0]
    if not addends:
        values = torch.empty(0, layout.shape[1], dtype=layout.stored_type(), device=layout.device)
        return Rows(values.new_empty(0, dtype=torch.int64), values, None)
    rows, values, flags, _ = zip(*addends, strict=True)
    return Rows(torch.cat(rows), torch.cat(values), any_faulty(list(flags)), is_summed=False)


def summed(value: Sum, layout: Layout) -> Rows:
    rows, values, faulty, is_summed = own = joined(value, layout)
    if is_summed:
        return own
    capacity = min(len(rows), layout.shape[0]) if is_capturing(values) else None
    grad = backward(
        values, transpose_rows(rows, layout.shape[0]), compressed=True, capacity=capacity
    )
    return Rows(grad.rows, grad.values, any_faulty([faulty, grad._faulty]))


def stored(value: Value, layout: Layout) -> SparseGrad:
    """The gradient as an optimizer's `apply` takes it."""
    if isinstance(value, Sum) and value.rest == 0:
        return joined(value, layout).stored(layout.shape[0])
    values, named, faulty = as_dense(value, layout)
    is_named = values.any(1) if named is None else values.any(1) | named
    rows = torch.arange(len(values), device=values.device).where(is_named, -1)
    return Rows(rows, values, faulty).stored(len(values))


def as_dense(value: Value, layout: Layout) -> Dense:
    if isinstance(value, Dense):
        return value
    layout.refuse_dynamic()
    own = summed(value, layout)
    count = layout.shape[0]
    return Dense(
        spread(own.rows, own.values, count, value.rest), _mask(own.rows, count), own.faulty
    )


def added(value: Value, addend: Term | Rows, layout: Layout) -> Value:
    if isinstance(value, Sum) and value.rest == 0:
        return Sum((*value.addends, addend))
    values, named, faulty = as_dense(value, layout)
    own = rows_of(addend)
    backward(own.values, transpose_rows(own.rows, len(values)), out=values, accumulate=True)
    mask = _mask(own.rows, len(values))
    return Dense(values, mask if named is None else mask | named, any_faulty([faulty, own.faulty]))


def take(value: Value, layout: Layout, selected: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The `selected` rows, which must ascend, or all. For a `Dense` it may not be a copy."""
    if isinstance(value, Dense):
        return (value.values if selected is None else value.values[selected]).to(dtype)
    own = summed(value, layout)
    if selected is None:
        layout.refuse_dynamic()
        return spread(own.rows, own.values.to(dtype), layout.shape[0], value.rest)
    return spread(_positions(own.rows, selected), own.values, len(selected), value.rest).to(dtype)


def replaced(value: Value, layout: Layout, selected: Tensor, block: Tensor) -> Value:
    """The value with `block` in the `selected` rows. Writing zeros does not name a row."""
    if isinstance(value, Dense) or value.rest != 0 or not layout.dtype.is_floating_point:
        dense = as_dense(value, layout)
        dense.values[selected] = block
        return dense
    own = summed(value, layout)
    positions = _positions(own.rows, selected)
    is_named = _mask(positions, len(selected)) | block.any(1)
    outside = own._replace(rows=own.rows.where(positions < 0, -1), is_summed=False)
    return Sum((outside, Rows(selected.where(is_named, -1), block, None, is_summed=False)))


def spread(positions: Tensor, values: Tensor, count: int, rest: Any) -> Tensor:
    """`count` rows of `rest`, with `values` at `positions`."""
    # A position of -1 writes to a spare last row. Filtering such positions would wait for the GPU.
    result = values.new_full((count + 1, *values.shape[1:]), rest)
    result[positions] = values
    return result[:count]


def _mask(positions: Tensor, count: int) -> Tensor:
    return spread(positions, torch.ones_like(positions, dtype=torch.bool), count, False)


def _positions(rows: Tensor, selected: Tensor) -> Tensor:
    """The position of each row in `selected`, or -1."""
    found = torch.searchsorted(selected, rows)
    return found.where(torch.nn.functional.pad(selected, (0, 1), value=-2)[found] == rows, -1)
