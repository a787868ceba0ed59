"""Adds a lookup's gradient to its tables' `.grad`, table by table."""

import os
import threading
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._lookup.gradients import Gradients
from .queue import EMPTY, Queue, Ranks, read, shrink, write
from .tensor import QueuedGrad, is_queued
from .values import Dense, Layout, Sum, Term, Value, added, from_sparse

# Several threads may run backward passes that end in one table.
LOCK: Any = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=LOCK._at_fork_reinit)


def new_gradient(
    table: Tensor, gradients: Gradients, index: int, ranks: Ranks | None = None
) -> QueuedGrad:
    """A lookup's gradient for autograd to accumulate, which lets the table's hooks see it."""
    queue = Queue(Layout.of(table))
    queue.table_set, queue.table_index, queue.ranks = gradients.transposed.table_set, index, ranks
    queue.write(Sum((Term(gradients, index),)))
    return QueuedGrad(queue)


def enqueue(
    tables: Sequence[tuple[int, Tensor]], gradients: Gradients | None, ranks: Ranks | None = None
) -> None:
    """Adds a lookup's gradient to the `.grad` of each table, given with its index in the lookup.

    Without `gradients`, a table that has no queued gradient gets an empty one.
    """
    with LOCK:
        grads = [table.grad for _, table in tables]
        known = [grad._queue for grad in grads if is_queued(grad)]
        # A table may come twice, if it stands under two names.
        values = dict(zip(known, read(known, to_add=True), strict=True))
        for index, table in tables:
            if is_queued(grad := table.grad):
                queue = grad._queue
            else:
                queue = Queue(Layout.of(table))
                values[queue] = EMPTY if grad is None else _adopted(grad, queue.layout)
                table.grad = QueuedGrad(queue)
            queue.ranks = ranks
            if gradients is not None:
                if values[queue] is EMPTY:
                    queue.table_set, queue.table_index = gradients.transposed.table_set, index
                values[queue] = added(values[queue], Term(gradients, index), queue.layout)
        write(list(values), list(values.values()))
        if known and gradients is not None:
            shrink(list(values))


def _adopted(grad: Tensor, layout: Layout) -> Value:
    if layout.dynamic is not None:
        return EMPTY
    if grad.is_sparse:
        return Sum((from_sparse(grad, layout),))
    return Dense(grad.detach().to_dense().to(layout.stored_type()).contiguous())
