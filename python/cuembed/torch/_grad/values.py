"""The forms of a queued gradient. Each means the summed gradient of the named rows, in float32.

A float64 table's is in float64. Only the numbers of a `Dense` are ever changed in place, so the
other forms can be shared and remembered.
"""

from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..._ops.backward import backward
from ..._ops.sparse_grad import SparseGrad
from .._lookup.calls import transpose_rows
from .._lookup.gradients import Gradients, is_capturing, wide_type


class Layout(NamedTuple):
    """That of the dense gradient."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def stored_type(self) -> torch.dtype:
        return wide_type(self.dtype) if self.dtype.is_floating_point else self.dtype


class Rows(NamedTuple):
    """Values by row. A slot whose row is -1 is unused."""

    rows: Tensor
    values: Tensor
    # Not 0 if they were made from a bad batch, so that an update by them changes nothing.
    faulty: Tensor | None
    # Whether no row comes twice, and unused slots hold what the rows that are not named do.
    is_summed: bool = True

    def stored(self, num_rows: int) -> SparseGrad:
        """For `apply`, which adds up rows that repeat and needs no count."""
        mark = self.rows.new_zeros((), dtype=torch.int32) if self.faulty is None else self.faulty
        return SparseGrad(self.rows, self.values, None, mark, num_rows, True)


class Term(NamedTuple):
    """What one lookup adds to the table at this place of its set."""

    gradients: Gradients
    table_index: int


class Sum(NamedTuple):
    addends: tuple[Term | Rows, ...] = ()
    # What every element of the other rows holds. Unless it is 0, there is one summed part.
    rest: Any = 0


class Dense(NamedTuple):
    """Its named rows are those in `named`, and those that are not all zeros."""

    values: Tensor
    named: Tensor | None = None
    faulty: Tensor | None = None


Value: TypeAlias = Sum | Dense


def rows_of(part: Term | Rows) -> Rows:
    if isinstance(part, Rows):
        return part
    grad = part.gradients.sums()[part.table_index]
    return Rows(grad.rows, grad.values, grad._faulty)


def from_sparse(grad: Tensor, layout: Layout) -> Rows:
    if grad.sparse_dim() != 1:
        raise ValueError("a table's sparse gradient must be sparse in its rows only")
    values = grad._values().to(layout.stored_type(), copy=True)
    return Rows(grad._indices()[0].clone(), values, None, is_summed=False)


def any_faulty(marks: list[Tensor | None]) -> Tensor | None:
    given = [mark for mark in marks if mark is not None]
    return torch.stack(given).amax() if len(given) > 1 else next(iter(given), None)


def joined(value: Sum, layout: Layout) -> Rows:
    parts = list(map(rows_of, value.addends))
    if len(parts) == 1:
        return parts[0]
    if not parts:
        values = torch.empty(0, layout.shape[1], dtype=layout.stored_type(), device=layout.device)
        return Rows(values.new_empty(0, dtype=torch.int64), values, None)
    rows, values, marks, _ = zip(*parts, strict=True)
    return Rows(torch.cat(rows), torch.cat(values), any_faulty(list(marks)), is_summed=False)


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
    """What `apply` takes."""
    if isinstance(value, Sum) and value.rest == 0:
        return joined(value, layout).stored(layout.shape[0])
    values, named, faulty = as_dense(value, layout)
    is_named = values.any(1) if named is None else values.any(1) | named
    rows = torch.arange(len(values), device=values.device).where(is_named, -1)
    return Rows(rows, values, faulty).stored(len(values))


def as_dense(value: Value, layout: Layout) -> Dense:
    if isinstance(value, Dense):
        return value
    own = summed(value, layout)
    count = layout.shape[0]
    return Dense(
        spread(own.rows, own.values, count, value.rest), _mask(own.rows, count), own.faulty
    )


def added(value: Value, part: Term | Rows, layout: Layout) -> Value:
    if isinstance(value, Sum) and value.rest == 0:
        return Sum((*value.addends, part))
    values, named, faulty = as_dense(value, layout)
    own = rows_of(part)
    backward(own.values, transpose_rows(own.rows, len(values)), out=values, accumulate=True)
    mask = _mask(own.rows, len(values))
    return Dense(values, mask if named is None else mask | named, any_faulty([faulty, own.faulty]))


def take(value: Value, layout: Layout, window: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The rows in `window`, which ascend, or all. Those of a `Dense` may be its own memory."""
    if isinstance(value, Dense):
        return (value.values if window is None else value.values[window]).to(dtype)
    own = summed(value, layout)
    if window is None:
        return spread(own.rows, own.values.to(dtype), layout.shape[0], value.rest)
    return spread(_slots(own.rows, window), own.values, len(window), value.rest).to(dtype)


def replaced(value: Value, layout: Layout, window: Tensor, block: Tensor) -> Value:
    """With `block` in the rows of `window`. A row of zeros stays named or not, as it was."""
    if isinstance(value, Dense) or value.rest != 0 or not layout.dtype.is_floating_point:
        dense = as_dense(value, layout)
        dense.values[window] = block
        return dense
    own = summed(value, layout)
    slots = _slots(own.rows, window)
    is_named = _mask(slots, len(window)) | block.any(1)
    outside = own._replace(rows=own.rows.where(slots < 0, -1), is_summed=False)
    return Sum((outside, Rows(window.where(is_named, -1), block, None, is_summed=False)))


def spread(slots: Tensor, values: Tensor, count: int, rest: Any) -> Tensor:
    """`count` rows of `rest`, with `values` at `slots`."""
    # A slot of -1 lands in one more row, which needs no wait for the GPU to leave it out.
    result = values.new_full((count + 1, *values.shape[1:]), rest)
    result[slots] = values
    return result[:count]


def _mask(slots: Tensor, count: int) -> Tensor:
    return spread(slots, torch.ones_like(slots, dtype=torch.bool), count, False)


def _slots(rows: Tensor, window: Tensor) -> Tensor:
    """The place of each row in the window, or -1."""
    places = torch.searchsorted(window, rows)
    return places.where(torch.nn.functional.pad(window, (0, 1), value=-2)[places] == rows, -1)
