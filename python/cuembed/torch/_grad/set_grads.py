"""The `.grad` of all the trained tables of a table set, with no loop over them in Python.

Making a tensor for each table would take longer than the GPU's whole step. So the same tensors
serve every step, and all read one `SharedValue`. They are replaced only if the user has kept one.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from typing import Any

from torch import Tensor

from ... import _core
from .._lookup.accumulation import shrunk
from .._lookup.gradients import Gradients, is_capturing
from .._tables.sets import BoundSet
from .adding import enqueue, lock
from .queue import Queue, SharedValue, scale
from .tensor import QueuedGrad
from .values import Layout

_GRAD: Any = Tensor.grad


class SetGrads:
    """`tables` has each trained table with its index in the set."""

    def __init__(self, table_set: BoundSet, tables: Sequence[tuple[int, Tensor]]) -> None:
        self._table_set, self._tables = table_set, tables
        self.parameters = tuple(table for _, table in tables)
        self._nothing = (None,) * len(tables)
        self._let_go()

    def _let_go(self) -> None:
        """Leaves the present gradients to whoever holds them."""
        self.shared = SharedValue([index for index, _ in self._tables], weakref.ref(self))
        # The last table's gradient is not among these. It is new in each step and held only weakly,
        # so that its end tells when `model.zero_grad()` has gone through the tables.
        self._kept: tuple[QueuedGrad, ...] = ()
        self._kept_queues: tuple[Queue, ...] = ()
        self._last: Callable[[], QueuedGrad | None] = lambda: None
        self._last_queue: Callable[[], Queue | None] = lambda: None

    def enqueue(self, gradients: Gradients) -> None:
        with lock():
            if _core.attributes_are(self.parameters, _GRAD, self._nothing):
                self._begin(gradients)
            elif self.is_in_place():
                self.shared.lookups += (gradients,)
                if (total := shrunk(self.shared.lookups)) is not None:
                    self.shared.lookups = (total,)
            else:
                enqueue(self._tables, gradients)

    def is_in_place(self) -> bool:
        """Whether each table's `.grad` is its part of `shared`."""
        last = self._last()
        if last is None or not self.shared.is_whole or is_capturing(last):
            return False
        return _core.attributes_are(self.parameters, _GRAD, (*self._kept, last))

    def release(self) -> None:
        """Frees the lookups if nothing else holds one of the gradients."""
        with lock():
            if not self.shared.is_whole:
                self._let_go()
            # A queue is held by its tensor too, and by any view of that.
            elif (
                self.shared.lookups
                and self._last_queue() is None
                and _core.most_references(self._kept) <= 1
                and _core.most_references(self._kept_queues) <= 2
            ):
                self.shared.lookups = ()

    def _begin(self, gradients: Gradients) -> None:
        self.release()
        if self.shared.lookups:
            self._let_go()
        if not self._kept:
            self._kept = tuple(map(self._new_grad, self._tables[:-1]))
            self._kept_queues = tuple(grad._queue for grad in self._kept)
        last = self._new_grad(self._tables[-1])
        self._last = weakref.ref(last)
        self._last_queue = weakref.ref(last._queue, partial(_release, self.shared.owner))
        self.shared.lookups = (gradients,)
        _core.set_attributes(self.parameters, _GRAD, (*self._kept, last))

    def _new_grad(self, indexed: tuple[int, Tensor]) -> QueuedGrad:
        index, table = indexed
        queue = Queue(Layout(table.shape, table.dtype, table.device))
        queue.table_set, queue.table_index, queue.shared = self._table_set, index, self.shared
        grad = QueuedGrad(queue)
        grad._shared = self.shared
        return grad


def _release(owner: Callable[[], SetGrads | None], _: object) -> None:
    if (grads := owner()) is not None:
        grads.release()


def clear_grads(parameters: tuple[Tensor, ...]) -> None:
    _core.set_attributes(parameters, _GRAD, (None,) * len(parameters))


def have_no_grads(parameters: tuple[Tensor, ...]) -> bool:
    return _core.attributes_are(parameters, _GRAD, (None,) * len(parameters))


def split_shared(grads: Sequence[Any]) -> tuple[list[SharedValue], list[Any]]:
    """The whole shared values all of whose gradients are among `grads`, and the other gradients."""
    shares = list(map(getattr, grads, repeat("_shared"), repeat(None)))
    counts = Counter(shares)
    whole = [
        own for own, count in counts.items() if own and own.is_whole and len(own.indices) == count
    ]
    if not whole or is_capturing(whole[0].lookups[0].grad_output):
        return [], list(grads)
    others = [grad for grad, own in zip(grads, shares, strict=True) if own not in whole]
    has_repeats = len(set(map(id, grads))) - len(set(map(id, others))) != len(grads) - len(others)
    return ([], list(grads)) if has_repeats else (whole, others)


def scale_grads(
    whole: Sequence[SharedValue], others: Sequence[QueuedGrad], operation: Any, factor: Any
) -> None:
    """Multiplies or divides what `split_shared` has returned."""
    for shared in whole:
        shared.lookups = tuple(each.scaled(operation, factor) for each in shared.lookups)
    if others:
        scale([grad._queue for grad in others], operation, factor)
