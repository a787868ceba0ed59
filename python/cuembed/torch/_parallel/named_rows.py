"""Averages the gradients of fused tables over their replicas, by sending only the named rows.

Every rank gets all ranks' rows in the same order, and sums them in the same way. So the replicas
take the same update, to the bit.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._grad.tensor import holding, is_queued
from .._grad.values import Layout, Rows, Sum, from_sparse, stored, summed


def average_gradients(tables: Sequence[Tensor], group: Any) -> None:
    """A table that has no gradient on any rank is left without one."""
    size = dist.get_world_size(group)
    if size == 1 or not tables:
        return
    layouts = list(map(Layout.of, tables))
    own = [_named_rows(table.grad, layout) for table, layout in zip(tables, layouts, strict=True)]
    zero = torch.zeros((), dtype=torch.int64, device=tables[0].device)
    counts = zero.new_tensor([-1 if each is None else len(each.rows) for each in own])
    faults = torch.stack([zero if e is None or e.faulty is None else e.faulty.long() for e in own])
    facts = torch.stack(_gather(torch.cat([counts, faults]), [2 * len(own)] * size, group)).cpu()
    counts, faults = facts.split(len(own), 1)
    is_used, counts = (counts >= 0).any(0).tolist(), counts.clamp(min=0)
    sizes = counts * counts.new_tensor([table.shape[1] for table in tables])

    dtype = reduce(torch.promote_types, (layout.stored_type() for layout in layouts))
    given = [each for each in own if each is not None]
    rows = torch.cat([zero.new_empty(0), *(each.rows.long() for each in given)])
    values = torch.cat([zero.new_empty(0, dtype=dtype), *(e.values.reshape(-1) for e in given)])
    all_rows = _by_table(rows, counts, group)
    all_values = _by_table(values.div_(size), sizes, group)
    for number, (table, layout) in enumerate(zip(tables, layouts, strict=True)):
        if is_used[number]:
            # A bad batch on one rank stops the update on all.
            faulty = zero.int().add_(1) if faults[:, number].any() else None
            mean = all_values[number].view(-1, table.shape[1]).to(layout.stored_type())
            table.grad = holding(layout, Sum((Rows(all_rows[number], mean, faulty, False),)))


def _named_rows(grad: Tensor | None, layout: Layout) -> Rows | None:
    if grad is None:
        return None
    if grad.is_sparse:
        return from_sparse(grad, layout)
    if not is_queued(grad):
        values = grad.detach().to_dense().to(layout.stored_type())
        return Rows(torch.arange(len(values), device=values.device), values, None)
    value = grad._queue.read()
    if isinstance(value, Sum) and value.rest == 0:
        return summed(value, layout)
    whole = stored(value, layout)
    is_named = whole.rows >= 0
    return Rows(whole.rows[is_named], whole.values[is_named], whole._faulty)


def _by_table(own: Tensor, sizes: Tensor, group: Any) -> list[Tensor]:
    """Each table's numbers from all ranks. `sizes` is `[ranks, tables]`."""
    by_rank = _gather(own, sizes.sum(1).tolist(), group)
    pieces = [each.split(n) for each, n in zip(by_rank, sizes.tolist(), strict=True)]
    return [torch.cat(of_table) for of_table in zip(*pieces, strict=True)]


def _gather(own: Tensor, sizes: list[int], group: Any) -> list[Tensor]:
    # gloo gathers only tensors of one size.
    padded = nn.functional.pad(own, (0, max(*sizes, 1) - len(own)))
    everyone = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(everyone, padded, group)
    return [each[:size] for each, size in zip(everyone, sizes, strict=True)]
