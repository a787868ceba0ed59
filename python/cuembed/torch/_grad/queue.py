"""The present value of a table's gradient, which its `.grad` and all views of that share.

The functions take many queues, so that a table set checks only once for a CUDA graph capture.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from .._lookup.accumulation import combined, shrunk
from .._lookup.gradients import Gradients, capture_of
from .._tables.sets import BoundSet
from .._tables.wrapped.dynamic import numbering_of
from .replays import Replays, next_number
from .values import Dense, Layout, Rows, Sum, Term, Value, rows_of

EMPTY = Sum()


class Ranks(Protocol):
    """The ranks that share a sharded table. The sharding layer implements it."""

    # Its number among the process's sharded collections, which is the same on all ranks.
    collection: int

    def any_overflow(self, found: Tensor) -> None: ...


class _Captured(NamedTuple):
    """A change that a CUDA graph has captured, and the value that it leaves."""

    number: int
    capture: int
    value: Value


class SharedValue:
    """The value of several tables' queues, while that is each table's part of the same lookups.

    Changing `lookups` changes all of them at once, which is allowed only while it `is_whole`. A
    queue that is written by itself takes a value of its own, and ends that.
    """

    __slots__ = ("indices", "is_hidden", "is_whole", "lookups", "owner", "ranks", "was_read")

    def __init__(
        self, indices: Sequence[int], owner: Callable[[], Any], ranks: Ranks | None
    ) -> None:
        # The tables' indices in their set, and a weak reference to their `SetGrads`.
        self.indices, self.owner, self.ranks = indices, owner, ranks
        self.is_whole = True
        # Whether `.grad` is None for the tables that still share it. See hiding.py.
        self.is_hidden = False
        # False only if no one has been given one of the gradients since they were last hidden.
        self.was_read = True
        self.lookups: tuple[Gradients, ...] = ()

    def as_one_lookup(self) -> Gradients | None:
        if not self.is_whole or not self.lookups or (one := combined(self.lookups)) is None:
            return None
        self.lookups = (one,)
        return one

    def squared_norms(self) -> Tensor | None:
        """See `Gradients.squared_norms`. It has the set's frozen tables too."""
        one = None if self.lookups[0].transposed.has_winners else self.as_one_lookup()
        return None if one is None else one.squared_norms()


class Queue:
    __slots__ = (
        *("__weakref__", "_captured", "_numbering", "_own", "_replays"),
        *("layout", "ranks", "shared", "table_index", "table_set"),
    )

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        # The table set whose lookup began the gradient, and the table's index in it.
        self.table_set: BoundSet | None = None
        self.table_index = 0
        self.ranks: Ranks | None = None
        self.shared: SharedValue | None = None
        self._own: Value = EMPTY
        # The `numbering_of` a dynamic table when the value first held some of its row numbers.
        self._numbering: int | None = None
        self._replays: Replays | None = None
        self._captured: tuple[_Captured, ...] = ()

    @property
    def _value(self) -> Value:
        if self.shared is None:
            return self._own
        return Sum(tuple(Term(each, self.table_index) for each in self.shared.lookups))

    @_value.setter
    def _value(self, value: Value) -> None:
        if self.shared is not None:
            self.shared.is_whole = False
        self.shared, self._own = None, value
        if self.layout.dynamic is not None:
            if isinstance(value, Sum) and len(terms_of(value)) == len(value.addends):
                self._numbering = None
            elif self._numbering is None:
                self._numbering = numbering_of(self.layout.dynamic)

    def check_rows(self) -> None:
        """A transpose notices by itself that one of its rows has gone, but stored rows cannot."""
        if self._numbering is not None and self._numbering != numbering_of(self.layout.dynamic):
            raise RuntimeError(
                "ids may have been removed or evicted from a dynamic table since its gradient was "
                "edited, so the table cannot be updated by that; call zero_grad()"
            )

    def read(self) -> Value:
        return read([self])[0]

    def write(self, value: Value) -> None:
        write([self], [value])

    def is_replayed(self) -> bool:
        """Whether a CUDA graph writes it, and this is outside any capture."""
        return self._replays is not None and not capture_of(self.layout.device)

    def _restore(self, number: int) -> None:
        """Resets the gradient to what a replay has left, whose last change had this number."""
        self._numbering = None
        for change in self._captured:
            if change.number <= number:
                self._value = change.value
            for term in terms_of(change.value):
                term.gradients.forget_sums()


def terms_of(value: Value) -> list[Term]:
    return (
        [addend for addend in value.addends if type(addend) is Term] if type(value) is Sum else []
    )


def common_lookups(queues: Sequence[Queue], values: Sequence[Value]) -> list[Gradients]:
    """The lookups that make up all the values, each with its queue's part of them, or else none."""
    lookups = [term.gradients for term in terms_of(values[0])]
    for queue, value in zip(queues, values, strict=True):
        if type(value) is not Sum or len(value.addends) != len(lookups):
            return []
        for term, lookup in zip(value.addends, lookups, strict=True):
            if type(term) is not Term or term != (lookup, queue.table_index):
                return []
    return lookups


def shrink(queues: Sequence[Queue]) -> None:
    """Replaces the lookups that the queues have accumulated by their sum, if that is smaller."""
    if any(queue._replays is not None for queue in queues):
        return
    lookups = common_lookups(queues, [queue._value for queue in queues])
    if len(lookups) > 1 and (total := shrunk(lookups)) is not None:
        write(queues, [Sum((Term(total, queue.table_index),)) for queue in queues])


def read(queues: Sequence[Queue], to_add: bool = False) -> list[Value]:
    """Their present values. It waits for the GPU only if a CUDA graph writes one of them."""
    capture = capture_of(queues[0].layout.device) if queues else 0
    if capture:
        return [_under_capture(queue, capture, to_add) for queue in queues]
    for replays in {queue._replays for queue in queues}:
        if replays is not None:
            replays.catch_up()
    return [queue._value for queue in queues]


def read_without_sums(queues: Sequence[Queue]) -> list[Value]:
    """`read` for a caller that never calls `Gradients.sums`, whose result a replay makes stale.

    So it need not wait for a replay, unless something else has changed the gradient since.
    """
    is_plain = all(q._replays is None or not q._replays.may_have_changed for q in queues)
    if is_plain and not capture_of(queues[0].layout.device):
        return [queue._value for queue in queues]
    return read(queues)


def _under_capture(queue: Queue, capture: int, to_add: bool) -> Value:
    last = queue._captured[-1] if queue._captured else None
    if last is None or (to_add and last.capture != capture):
        raise RuntimeError(
            "a CUDA graph cannot add to or use a table's queued gradient from outside the capture, "
            "as that has no fixed memory; call zero_grad() before the capture or at its start, "
            "and capture all of a step's backward passes in one graph"
        )
    if last.capture != capture and queue._replays is not None:
        queue._replays.is_read_by_graph = queue._replays.may_have_changed = True
    return last.value


def write(queues: Sequence[Queue], values: Sequence[Value]) -> None:
    """Unless the queues are new, `read` them first, so that any earlier replay is noticed."""
    capture = capture_of(queues[0].layout.device) if queues else 0
    if capture:
        _record(queues, values, capture)
    for queue, value in zip(queues, values, strict=True):
        if not capture and queue._replays is not None:
            _note_change(queue._replays, value)
        queue._value = value


def _note_change(replays: Replays, value: Value) -> None:
    if replays.is_read_by_graph and value is not EMPTY:
        raise RuntimeError(
            "a table's queued gradient goes from one CUDA graph to another, which would not see "
            "this change; make the change in one of the graphs"
        )
    replays.may_have_changed = True


def _record(queues: Sequence[Queue], values: Sequence[Value], capture: int) -> None:
    number, begun = next_number(), None
    for queue, value in zip(queues, values, strict=True):
        if queue._replays is None:
            queue._replays = begun = begun or Replays(queue.layout.device)
            begun.watch(weakref.WeakMethod(queue._restore))
        elif queue._captured[-1].capture != capture:
            queue._replays.may_have_changed = True
        queue._captured += (_Captured(number, capture, value),)
    for replays in {queue._replays for queue in queues}:
        assert replays is not None
        replays.record(number)


def clear(queue: Queue) -> None:
    """Makes the gradient zero, with no named rows."""
    # Without the read, an earlier replay would be noticed later and bring the gradient back.
    if queue.is_replayed() and isinstance(value := queue.read(), Dense):
        value.values.zero_()
    queue.write(EMPTY)


def scale(queues: Sequence[Queue], operation: Callable[[Tensor, Any], Tensor], factor: Any) -> None:
    """Multiplies or divides the named rows by a scalar.

    If all of a lookup's tables are scaled, the lookup is scaled instead, so that the step stays
    fused.
    """
    values = read(queues)
    uses = Counter(term.gradients for value in values for term in terms_of(value))
    complete = [g for g, count in uses.items() if count >= len(g.transposed.num_rows())]
    whole = {g: g.scaled(operation, factor) for g in complete}

    def scaled(addend: Term | Rows) -> Term | Rows:
        if isinstance(addend, Term) and addend.gradients in whole:
            return Term(whole[addend.gradients], addend.table_index)
        own = rows_of(addend)
        return own._replace(values=operation(own.values, factor))

    def scaled_value(value: Value) -> Value:
        if isinstance(value, Dense):
            return value._replace(values=operation(value.values, factor))
        rest = value.rest if value.rest == 0 else float(operation(value.rest, factor))
        return Sum(tuple(map(scaled, value.addends)), rest)

    write(queues, list(map(scaled_value, values)))
