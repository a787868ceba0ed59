"""What `GradScaler` does to queued gradients: it finds infinities and NaN, and unscales."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._lookup.gradients import Gradients, is_capturing
from .queue import read, scale
from .tensor import QueuedGrad
from .values import Dense, Sum, Term, Value, summed

# A bound this far below the largest float32 leaves room for any rounding error.
_SAFE_SUM = 1e37


def check_and_unscale(func: Any, grads: list[Tensor], found: Tensor, factor: Tensor) -> None:
    """As in PyTorch, it is the summed gradient that must be finite."""
    queues = [grad._queue for grad in grads if isinstance(grad, QueuedGrad)]
    if plain := [grad for grad in grads if not isinstance(grad, QueuedGrad)]:
        func(plain, found, factor)
    values, may_wait = read(queues), not is_capturing(found)
    if not (may_wait and _are_surely_finite(values)):
        sums = [
            value.values if isinstance(value, Dense) else summed(value, queue.layout).values
            for queue, value in zip(queues, values, strict=True)
        ]
        func(sums, found, torch.ones_like(factor))
    # Before a step that unscales for itself, GradScaler only checks, with a factor of 1.
    if not may_wait or float(factor) != 1:
        scale(queues, torch.mul, factor)
    for ranks in dict.fromkeys(queue.ranks for queue in queues):
        if ranks is not None:
            ranks.any_overflow(found)


def _are_surely_finite(values: Sequence[Value]) -> bool:
    """Whether no sum can overflow even if a row is named by every entry. It sums no rows."""
    lookups: set[Gradients] = set()
    for value in values:
        if not isinstance(value, Sum):
            return False
        for addend in value.addends:
            if not isinstance(addend, Term) or addend.gradients.transposed.is_weighted:
                return False
            lookups.add(addend.gradients)
    bounds = [
        torch.stack(each.grad_output.aminmax()).double().abs().sum() * each.transposed.nnz
        for each in lookups
        if each.grad_output.numel()
    ]
    return not bounds or bool(torch.stack(bounds).sum() < _SAFE_SUM)
