"""Pools the rows of a lone table or a table set."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from .._lookup.calls import Lookup
from .._tables.sets import read_description
from .bags import bag_of_each, checked_offsets
from .rows import check_exportable, read_rows


def look_up_in_onnx(tables: Sequence[Tensor], lookup: Lookup) -> Tensor:
    for table in tables:
        check_exportable(table)
    dtype = reduce(torch.promote_types, [table.dtype for table in tables])
    indices, offsets, weights = lookup.indices, lookup.offsets, lookup.weights
    if indices.is_floating_point() or indices.dtype == torch.bool:
        raise TypeError(f"indices has type {indices.dtype}, expected integers")
    indices = indices.long()
    if offsets is not None:
        offsets = checked_offsets(offsets, indices.shape[0], lookup.partial)
    if lookup.features is not None:
        return _look_up_set(tables, lookup._replace(indices=indices, offsets=offsets), dtype)
    if lookup.mode == "concat":
        return read_rows(tables[0], indices).to(dtype)
    bags = (
        _FixedBags() if offsets is None else _RaggedBags(offsets, indices.shape[0], lookup.partial)
    )
    return _pool(tables[0], indices, weights, bags, lookup.mode, lookup.padding_idx).to(dtype)


def _look_up_set(tables: Sequence[Tensor], lookup: Lookup, dtype: torch.dtype) -> Tensor:
    modes, padding, order = read_description(lookup.mode)
    order = order or list(range(len(modes)))
    offsets: Any = lookup.offsets
    batch = (offsets.shape[0] - 1) // len(order)
    steps, results = torch.arange(batch + 1, device=offsets.device), {}
    for key, feature in enumerate(order):
        if feature < 0:
            continue
        number, mode = lookup.features[feature], modes[feature]
        cuts = offsets.index_select(0, steps + key * batch)
        # A slice would cost the exporter far more, in reasoning about its unknown bounds.
        own = torch.arange((cuts[-1] - cuts[0]).item(), device=offsets.device) + cuts[0]
        indices = lookup.indices.index_select(0, own)
        if mode == "concat":
            results[key] = read_rows(tables[number], indices)
            continue
        weights = None if lookup.weights is None else lookup.weights.index_select(0, own)
        bags = _RaggedBags(cuts - cuts[:1], indices.shape[0])
        skipped = padding[number] if padding else None
        results[feature] = _pool(tables[number], indices, weights, bags, mode, skipped)
    pieces = [results[place].to(dtype) for place in sorted(results)]
    return torch.cat(pieces, 0 if modes[0] == "concat" else 1)


class _FixedBags:
    """Reduces `[batch, hotness, columns]`."""

    is_outside = None

    def sum(self, values: Tensor) -> Tensor:
        return values.sum(1)

    def max(self, values: Tensor) -> Tensor:
        return values.amax(1)


class _RaggedBags:
    """Reduces `[nnz, columns]`. What follows the last bag goes to one more, which is dropped."""

    def __init__(self, offsets: Tensor, nnz: Any, may_end_early: bool = False) -> None:
        self._rows, self._bags = offsets.shape[0], bag_of_each(offsets, nnz)
        self.is_outside = self._bags == self._rows - 1 if may_end_early else None

    # These become ScatterElements. ScatterND is leaner, but a runtime may share its updates out
    # among threads, and then lose some of those that name the same row.

    def sum(self, values: Tensor) -> Tensor:
        start = values.new_zeros((self._rows, values.shape[1]))
        return start.scatter_add(0, self._targets(values), values)[:-1]

    def max(self, values: Tensor) -> Tensor:
        start = values.new_full((self._rows, values.shape[1]), -math.inf)
        return start.scatter_reduce(0, self._targets(values), values, "amax")[:-1]

    def _targets(self, values: Tensor) -> Tensor:
        return self._bags.unsqueeze(1).expand(-1, values.shape[1])


def _pool(
    table: Tensor,
    indices: Tensor,
    weights: Tensor | None,
    bags: _FixedBags | _RaggedBags,
    mode: str,
    padding_idx: int | None,
) -> Tensor:
    is_absent = bags.is_outside
    if padding_idx is not None:
        is_padding = indices == padding_idx
        is_absent = is_padding if is_absent is None else is_absent | is_padding

    # An absent entry's row or weight may be NaN, which a factor of zero would not remove.
    def without_absent(values: Tensor, neutral: float = 0) -> Tensor:
        return values if is_absent is None else values.masked_fill(is_absent.unsqueeze(-1), neutral)

    rows = read_rows(table, indices if is_absent is None else indices.masked_fill(is_absent, 0))
    if rows.element_size() < 4:
        rows = rows.float()
    if weights is not None:
        weights = weights.to(rows.dtype)
        rows = rows * weights.unsqueeze(-1)
    if mode == "sum":
        return bags.sum(without_absent(rows))
    factors = torch.ones_like(indices, dtype=rows.dtype) if weights is None else weights
    totals = bags.sum(without_absent(factors.unsqueeze(-1)))
    if mode == "mean":
        return (bags.sum(without_absent(rows)) / totals).masked_fill(totals == 0, 0)
    return bags.max(without_absent(rows, -math.inf)).masked_fill(totals == 0, 0)
