"""Top-k on tensors, as an operator that compiles and exports."""

from typing import Any

import torch
from torch import Tensor

from .._ops import top_k as _plain
from .._ops.top_k import Metric, names_cosine, split_exclusions
from .._tables.base import WrappedTable
from ._autograd.differentiable import check_tensors
from ._autograd.dispatch import is_direct
from ._autograd.operators import _define
from ._tables.wrapped import as_weight, table_of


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

    `table` may be a module's weight, of any kind but a cached one. The results have no gradient:
    for one, look the rows up and score them again.
    """
    names_cosine(metric)
    indices, offsets = split_exclusions(exclude)
    weight = as_weight(table)
    filters = {"allow": allow, "indices": indices, "offsets": offsets}
    given = {name: value for name, value in filters.items() if value is not None}
    check_tensors("top_k", table=weight, queries=queries, **given)
    run = _search if is_direct(weight, queries) else _OPERATOR
    with torch.no_grad():
        results = run([weight], queries, k, metric, allow, indices, offsets)
    return tuple(results[: 3 if return_count else 2])


def _search(
    tables: list[Tensor], queries: Tensor, k: int, metric: Any, allow: Any, *exclude: Any
) -> tuple[Tensor, ...]:
    filters = {"allow": allow, "exclude": None if exclude[0] is None else exclude}
    with torch.no_grad():
        return _plain.top_k(
            table_of(tables[0]), queries, k, metric=metric, **filters, return_count=True
        )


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
_OPERATOR = _define("top_k", _SCHEMA, _search, _shapes, can_be_replayed=True)
