"""Top-k on tensors, as an operator that compiles and exports."""

from operator import index
from typing import Any

import torch
from torch import Tensor

from .._ops import top_k as _plain
from .._ops.top_k import Metric, names_cosine, split_exclusions
from .._tables.base import WrappedTable
from .._tables.quantized import QuantizedTable
from . import _private
from ._autograd.differentiable import check_tensors
from ._autograd.dispatch import is_direct, refuse_to_store
from ._autograd.operators import define_with_tables
from ._sharding.shard import refuse_shard
from ._tables.wrapped import QuantizedWeight, has_raw_ids, table_of


def top_k(
    table: Tensor | WrappedTable,
    queries: Tensor,
    k: int,
    *,
    metric: Metric = "dot",
    allow: Tensor | None = None,
    exclude: tuple[Tensor, Tensor] | None = None,
    return_count: bool = False,
) -> tuple[Tensor, ...]:
    """`cuembed.top_k`, for `torch.compile` and `torch.export` too.

    `table` may be a module's weight, of any kind but a cached one or a shard. The results have no
    gradient: for one, look the rows up and score them again.
    """
    refuse_shard("top_k", table)
    names_cosine(metric)
    indices, offsets = split_exclusions(exclude)
    filters = {"allow": allow, "indices": indices, "offsets": offsets}
    given = {name: value for name, value in filters.items() if value is not None}
    check_tensors("top_k", queries=queries, **given)
    results = _dispatch(table, queries.detach(), k, metric, allow, indices, offsets)
    return tuple(results[: 3 if return_count else 2])


def _dispatch(table: Any, queries: Tensor, *rest: Any) -> Any:
    if isinstance(table, QuantizedTable):
        check_tensors("top_k", table=table.data)
        if not is_direct(table.data, queries):
            # A compiler cannot trace the making of a weight, so the operator gets a weight's parts.
            has_ids = table.ids is not None
            width = index(table.shape[1])  # a constant, even under dynamic shapes
            kind = QuantizedWeight.kind_of(table.format, width, "float32", has_ids)
            parts = [table.data, table.ids] if has_ids else [table.data]
            return _OPERATORS[has_ids](parts, queries, *rest, kinds=kind)
    if isinstance(table, WrappedTable):
        return _uncompiled([table], queries, *rest)
    check_tensors("top_k", table=table)
    if is_direct(table, queries):
        return _search([table], queries, *rest)
    refuse_to_store([table])
    return _OPERATORS[has_raw_ids(table)]([table.detach()], queries, *rest)


def _search(tables: list[Any], queries: Tensor, k: int, metric: Any, allow: Any, *bags: Any) -> Any:
    table, exclude = table_of(tables[0]), None if bags[0] is None else bags
    with torch.no_grad():
        return _plain.top_k(
            table, queries, k, metric=metric, allow=allow, exclude=exclude, return_count=True
        )


_uncompiled = _private.disable_dynamo(_search)


def _shapes(tables: list[Tensor], queries: Tensor, k: int, *_: Any) -> tuple[Tensor, ...]:
    batch = queries.shape[:-1]
    return (
        queries.new_empty((*batch, k), dtype=torch.float32),
        queries.new_empty((*batch, k), dtype=torch.int64),
        queries.new_empty(batch, dtype=torch.int64),
    )


# Stored programs rely on this schema. `tables` holds one table.
_SCHEMA = (
    "(Tensor[] tables, Tensor queries, SymInt k, str metric, Tensor? allow, Tensor? indices, "
    "Tensor? offsets) -> (Tensor, Tensor, Tensor)"
)
# By whether the table has raw ids. To list those may wait for the GPU, which a replay cannot.
_OPERATORS = {
    False: define_with_tables("top_k", _SCHEMA, _search, _shapes, can_be_replayed=True),
    True: define_with_tables("raw_ids_top_k", _SCHEMA, _search, _shapes),
}
