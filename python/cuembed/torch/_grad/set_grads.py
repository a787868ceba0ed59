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
from .. import _private
from .._lookup.accumulation import shrunk
from .._lookup.gradients import Gradients, is_capturing
from .._tables.sets import BoundSet
from .adding import LOCK, enqueue
from .hiding import GRAD, allow_hiding
from .queue import Queue, Ranks, SharedValue, scale
from .tensor import QueuedGrad
from .values import Layout

# An ordered set. A `WeakValueDictionary` would run Python code in every `zero_grad`.
_live: "dict[weakref.ref[SetGrads], None]" = {}


class SetGrads:
    """`tables` has each trained table with its index in the set.

    With `may_hide`, the owner must call `withdraw` before anything else may add to a `.grad`.
    """

    def __init__(
        self,
        table_set: BoundSet,
        tables: Sequence[tuple[int, Tensor]],
        may_hide: bool = True,
        ranks: Ranks | None = None,
    ) -> None:
        self._table_set, self._tables, self._ranks = table_set, tables, ranks
        self._may_hide = may_hide
        self.parameters = tuple(table for _, table in tables)
        self.ids = frozenset(map(id, self.parameters))
        self._let_go()
        _live[weakref.ref(self, _live.pop)] = None

    def enqueue(self, gradients: Gradients) -> None:
        with LOCK:
            shared = self.shared
            if self._is_all_hidden():
                shared.lookups, shared.is_hidden = (gradients,), False
                return
            self.withdraw()
            if have_no_grads(self.parameters):
                self._begin(gradients)
            elif self.is_in_place():
                shared.lookups += (gradients,)
                if (total := shrunk(shared.lookups)) is not None:
                    shared.lookups = (total,)
            else:
                enqueue(self._tables, gradients, self._ranks)

    def is_for(self, table_set: BoundSet, tables: Sequence[tuple[int, Tensor]]) -> bool:
        if table_set is not self._table_set or len(tables) != len(self._tables):
            return False
        pairs = zip(tables, self._tables, strict=True)
        return all(one[0] == other[0] and one[1] is other[1] for one, other in pairs)

    def is_in_place(self) -> bool:
        """Whether each table's `.grad` is its part of `shared`."""
        last, shared = self._last(), self.shared
        if last is None or shared.is_hidden or not shared.is_whole or is_capturing(last):
            return False
        return self._is_untouched() or _core.attributes_are(
            self.parameters, GRAD, (*self._kept, last)
        )

    def hide(self) -> bool:
        """Makes each `.grad` read as None, and returns whether that was possible."""
        with LOCK:
            if self._is_all_hidden():
                return True
            if not self._may_hide or not self.is_in_place():
                return False
            if self.shared.was_read and not self._are_held_only_by_tables():
                return False
            allow_hiding()
            self.shared.lookups, self.shared.is_hidden, self.shared.was_read = (), True, False
            return True

    def withdraw(self) -> None:
        """Really clears the hidden gradients, before something else may add to them."""
        with LOCK:
            if self.shared.is_hidden:
                clear_grads(tuple(table for table in self.parameters if table.grad is None))
                self.shared.is_hidden, self.shared.was_read = False, True
                if not self.shared.is_whole:
                    self._let_go()

    def release(self) -> None:
        """Frees the lookups if nothing holds one of the gradients any longer."""
        with LOCK:
            if self.shared.is_hidden:
                return
            if not self.shared.is_whole:
                self._let_go()
            elif self.shared.lookups and self._last_queue() is None and self._are_held(by_tables=0):
                self.shared.lookups = ()

    def _is_all_hidden(self) -> bool:
        return self.shared.is_hidden and self.shared.is_whole and self._is_untouched()

    def _is_untouched(self) -> bool:
        """If no one was given a gradient, one that was replaced has lost one of two holders."""
        is_unread = not self.shared.was_read and self._last() is not None
        return is_unread and _core.references_are(self._kept, 2)

    def _are_held(self, by_tables: int) -> bool:
        """Whether Python holds the kept gradients only here. A view would hold a queue."""
        return _core.references_are(self._kept, 1 + by_tables) and _core.references_are(
            self._kept_queues, 2
        )

    def _are_held_only_by_tables(self) -> bool:
        """A second tensor that has one for its `.grad` shows only in PyTorch's own count."""
        if not self._are_held(1) or not _core.references_are((self._last(), self._last_queue()), 2):
            return False
        return max(map(_private.use_count, (*self._kept, self._last()))) == 2

    def _let_go(self) -> None:
        """Leaves the present gradients to whoever holds them."""
        self.shared = SharedValue(
            [index for index, _ in self._tables], weakref.ref(self), self._ranks
        )
        # The last table's gradient is not among these. It is held only weakly, so that its end
        # tells when `model.zero_grad()` has gone through the tables.
        self._kept: tuple[QueuedGrad, ...] = ()
        self._kept_queues: tuple[Queue, ...] = ()
        self._last: Callable[[], QueuedGrad | None] = lambda: None
        self._last_queue: Callable[[], Queue | None] = lambda: None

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
        self.shared.lookups, self.shared.was_read = (gradients,), True
        _core.set_attributes(self.parameters, GRAD, (*self._kept, last))

    def _new_grad(self, indexed: tuple[int, Tensor]) -> QueuedGrad:
        index, table = indexed
        queue = Queue(Layout.of(table))
        queue.table_set, queue.table_index, queue.shared = self._table_set, index, self.shared
        queue.ranks = self._ranks
        grad = QueuedGrad(queue)
        grad._shared = self.shared
        return grad


def _release(owner: Callable[[], SetGrads | None], _: object) -> None:
    if (grads := owner()) is not None:
        grads.release()


def live_set_grads() -> list[SetGrads]:
    return list(filter(None, map(weakref.ref.__call__, list(_live))))


def withdraw_all() -> None:
    for own in live_set_grads():
        own.withdraw()


def clear_grads(parameters: tuple[Tensor, ...]) -> None:
    _core.set_attributes(parameters, GRAD, (None,) * len(parameters))


def have_no_grads(parameters: tuple[Tensor, ...]) -> bool:
    return _core.attributes_are(parameters, GRAD, (None,) * len(parameters))


def split_shared(grads: Sequence[Any]) -> tuple[list[SharedValue], list[Any]]:
    """The whole shared values all of whose gradients are among `grads`, and the other gradients."""
    shares = list(map(getattr, grads, repeat("_shared"), repeat(None)))
    counts = Counter(shares)
    whole = [
        own
        for own, count in counts.items()
        if own and own.is_whole and own.lookups and len(own.indices) == count
    ]
    if not whole or is_capturing(grads[shares.index(whole[0])]):
        return [], list(grads)
    others = []
    if sum(map(counts.__getitem__, whole)) < len(grads):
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
