"""What `GradScaler` does to queued gradients: it finds infinities and NaN, and unscales."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from .._lookup.gradients import Gradients, is_capturing
from .queue import SharedValue, read
from .set_grads import scale_grads, split_shared
from .tensor import QueuedGrad
from .values import Dense, Sum, Term, Value, summed

# A bound this far below the largest float32 leaves room for any rounding error.
_SAFE_SUM = 1e37


def check_and_unscale(func: Any, grads: list[Tensor], found: Tensor, factor: Tensor) -> None:
    """As in PyTorch, it is the summed gradient that must be finite."""
    whole, others = split_shared(grads)
    if not all(map(_is_surely_finite, whole)):
        whole, others = [], grads
    queued = [grad for grad in others if isinstance(grad, QueuedGrad)]
    if plain := [grad for grad in others if not isinstance(grad, QueuedGrad)]:
        func(plain, found, factor)
    queues = [grad._queue for grad in queued]
    values, may_wait = read(queues), not is_capturing(found)
    if not (may_wait and _are_surely_finite(values)):
        sums = [
            value.values if isinstance(value, Dense) else summed(value, queue.layout).values
            for queue, value in zip(queues, values, strict=True)
        ]
        func(sums, found, torch.ones_like(factor))
    # Before a step that unscales for itself, GradScaler only checks, with a factor of 1.
    if not may_wait or float(factor) != 1:
        scale_grads(whole, queued, torch.mul, factor)
    sharded = {own.ranks for own in whole} | {queue.ranks for queue in queues}
    for ranks in sorted(filter(None, sharded), key=lambda ranks: ranks.collection):
        ranks.any_overflow(found)


def _is_surely_finite(shared: SharedValue) -> bool:
    if _cannot_overflow(shared.lookups):
        return True
    return (squares := shared.squared_norms()) is not None and bool(squares.isfinite().all())


def _are_surely_finite(values: Sequence[Value]) -> bool:
    lookups: set[Gradients] = set()
    for value in values:
        if not isinstance(value, Sum):
            return False
        for addend in value.addends:
            if not isinstance(addend, Term):
                return False
            lookups.add(addend.gradients)
    return _cannot_overflow(lookups)


def _cannot_overflow(lookups: Collection[Gradients]) -> bool:
    """Whether no sum can overflow even if a row is named by every entry. It sums no rows."""
    if any(each.transposed.is_weighted for each in lookups):
        return False
    bounds = [
        _bound(each, rows)
        for each in lookups
        for rows in each.pieces or [each.grad_output]
        if rows.numel()
    ]
    return not bounds or bool(torch.stack(bounds).sum() < _SAFE_SUM)


def _bound(lookup: Gradients, rows: Tensor) -> Tensor:
    nnz, factor = lookup.transposed.nnz, lookup.transposed.factor
    bound = torch.stack(rows.aminmax()).double().abs().sum() * nnz
    return bound if factor is None else bound * factor.float().abs()
