"""What a collection keeps from one eager call to the next.

Reading every submodule's settings and table in Python would take longer than the lookup. So that is
done once, and later calls only make sure, in C++, that nothing has changed.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _core
from ._autograd.dispatch import is_inference, is_plain, run, run_directly
from ._autograd.fused_set import FusedSet
from ._lookup.calls import Admitting, Lookup, cut, look_up, new_lookup
from ._lookup.features import key_order, repeated, select
from ._lookup.gradients import is_capturing
from ._tables.attached import Attachment, Changes, when_table_leaves
from ._tables.fused import fused_of
from ._tables.sets import BoundSet, bind, in_order
from ._tables.wrapped import admitting

_hook_dicts = attrgetter(
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
)

_MOST_KEY_ORDERS = 16

# The indices, the offsets and the weights.
Bags = tuple[Tensor, Tensor, Tensor | None]


class DeclaredSet(NamedTuple):
    """Some of a collection's tables and features as a table set, by their present settings."""

    caller: str
    tables: list[Tensor]
    # For each feature: its index in `tables`, its key in a batch, and the name of its result.
    features: tuple[int, ...]
    keys: list[str]
    names: list[str]
    # From `describe_set`.
    description: str
    sparse: bool
    training: bool

    def bind(self) -> BoundSet:
        return bind(self.tables, self.features, self.description)

    def look_up(
        self,
        keys: list[str] | None,
        bags: Bags,
        sizes: Sequence[int] | None = None,
        batch: Any = None,
    ) -> Any:
        """Looks up a batch of these keys or, without them, one of exactly the set's features.

        With `sizes`, it returns an unpooled output's rows for each key. `batch` is what the
        bags came from, which may know their lengths.
        """
        description = self.description
        if keys is not None:
            order = key_order(self.caller, self.keys, keys)
            if len(order) > len(keys):
                bags = repeated(len(order) // len(keys), *bags)
            if order != list(range(len(order))):
                description = in_order(description, order)
        options = self.sparse, self.features, False, is_inference(self.training)
        admitted = admitting(self.tables) if self.training else None
        out = run(self.tables, Lookup(*bags, description, None, False, *options, admitted))
        return out if sizes is None else cut(out, sizes)

    def widths(self) -> list[int]:
        return [self.tables[table].shape[1] for table in self.features]


class PlannedSet:
    """Stands for a `DeclaredSet` while that holds, in eager calls on plain tensors."""

    _fused: FusedSet | None = None

    def __init__(self, declared: DeclaredSet, earlier: Sequence["PlannedSet"]) -> None:
        self.keys, self.names = declared.keys, declared.names
        # Those of a batch that the table set takes as it is.
        self._own_keys = self.keys if len(set(self.keys)) == len(self.keys) else None
        self._declared, self._widths = declared, declared.widths()
        self._tables, self._table_set = tuple(declared.tables), declared.bind()
        self._by_keys: dict[tuple[str, ...], BoundSet] = {}
        self._requires_grad: tuple[bool, ...] = ()
        self._may_admit = declared.training and bool(self._table_set.dynamic)
        # Which tables required grad when this was last found out, and which then admitted ids.
        self._admitted: tuple[tuple[bool, ...], Any] = (), None
        # Switching between train() and eval() makes a new plan, but can keep these.
        for own in earlier:
            ids = list(map(id, own._tables))
            if own._table_set is self._table_set and ids == list(map(id, self._tables)):
                self._by_keys, self._fused, own._fused = own._by_keys, own._fused, None

    def __del__(self) -> None:
        # The tables may be about to move, and an old graph can keep the `FusedSet` alive.
        self._replace_fused(None)

    def _replace_fused(self, fused: FusedSet | None) -> None:
        if self._fused is not None:
            self._fused.grads.withdraw()
        self._fused = fused

    def holds(self) -> bool:
        return self._table_set.still_are(self._tables)

    def widths(self) -> list[int]:
        return self._widths

    def look_up(
        self,
        keys: list[str] | None,
        bags: Bags,
        sizes: Sequence[int] | None = None,
        batch: Any = None,
    ) -> Any:
        table_set, declared, is_partial = self._table_set, self._declared, False
        if not is_plain(bags[0]):
            return declared.look_up(keys, bags, sizes)
        if keys is not None and keys != self._own_keys:
            known = self._by_keys.get(tuple(keys))
            # Making a set waits for the GPU, so under capture the batch is copied instead.
            if known is None and sizes is None and is_capturing(bags[0]):
                bags, is_partial = select(declared.caller, self.keys, keys, *bags), True
            else:
                table_set = known or self._set_for(keys)
                if (copies := len(table_set.order) // len(keys)) > 1:
                    bags = repeated(copies, *bags)
        options = declared.sparse, table_set, is_partial, is_inference(declared.training)
        admitted: Any = self._admitting() if self._may_admit else None
        if admitted and bags[0].is_cuda and (lengths := sizes or _known_lengths(batch)):
            admitted = Admitting(admitted, lengths)
        lookup = new_lookup((*bags, declared.description, None, False, *options, admitted))
        if not torch.is_grad_enabled():
            out = look_up(self._tables, lookup)[0]
        elif (fused := self._fused_set(bags[0])) is not None:
            return fused.run(lookup, sizes)
        else:
            out = run_directly(self._tables, lookup)
        return out if sizes is None else cut(out, sizes)

    def _admitting(self) -> tuple[int, ...] | None:
        if not _core.attributes_are(self._tables, Tensor.requires_grad, self._admitted[0]):
            flags = tuple(table.requires_grad for table in self._tables)
            self._admitted = flags, admitting(self._tables)
        return self._admitted[1]

    def _set_for(self, keys: list[str]) -> BoundSet:
        """The set that reads a batch of these keys where it lies."""
        order = key_order(self._declared.caller, self.keys, keys)
        if len(self._by_keys) == _MOST_KEY_ORDERS:
            self._by_keys.clear()
        return self._by_keys.setdefault(tuple(keys), self._table_set.reordered(order))

    def _fused_set(self, indices: Tensor) -> FusedSet | None:
        if not _core.attributes_are(self._tables, Tensor.requires_grad, self._requires_grad):
            self._find_trained_tables()
        if self._fused is None or not self._fused.can_queue():
            return None
        # A CUDA graph's gradients must each know their capture, and its replays cost the host
        # nothing.
        if is_capturing(indices):
            self._fused.grads.withdraw()
            return None
        return self._fused

    def _find_trained_tables(self) -> None:
        needed = [table.requires_grad for table in self._tables]
        self._requires_grad = tuple(needed)
        trained = [table for table in self._tables if table.requires_grad]
        # A table that stands under two names gets two gradients, which autograd adds up.
        if not trained or not all(map(fused_of, trained)) or len(set(trained)) != len(trained):
            self._replace_fused(None)
        elif self._fused is None or self._fused.needed != needed:
            self._replace_fused(FusedSet(self._table_set, self._tables, needed))


class SetPlan(Attachment):
    def __init__(
        self,
        collection: Any,
        modules: Mapping[str, Any],
        sets: Sequence[DeclaredSet],
        earlier: object,
    ) -> None:
        """`earlier` is the plan that this one replaces, if there was one."""
        # A plan holds the tables' memory, so it must not outlive their place in the model.
        forget = partial(_forget_plan, weakref.ref(collection))
        self._watches = [when_table_leaves(own, forget) for own in modules.values()]
        self._changes, self._training = Changes.count, collection.training
        self._parameter_dicts = tuple(own._parameters for own in modules.values())
        self._modules = _core.contents_of((modules,))
        self._parameters = _core.contents_of(self._parameter_dicts)
        self._hook_dicts = tuple(chain.from_iterable(map(_hook_dicts, modules.values())))
        known = earlier.sets if isinstance(earlier, SetPlan) else ()
        self.sets: list[PlannedSet] = [PlannedSet(declared, known) for declared in sets]

    def holds(self, modules: Mapping[str, Any], training: bool) -> bool:
        return (
            self._changes == Changes.count
            and self._training == training
            and self._modules == _core.contents_of((modules,))
            and self._parameters == _core.contents_of(self._parameter_dicts)
            and _core.are_empty(self._hook_dicts)
            and all(map(PlannedSet.holds, self.sets))
        )


def _known_lengths(batch: Any) -> list[int] | None:
    return batch.length_per_key_or_none() if hasattr(batch, "length_per_key_or_none") else None


def _forget_plan(collection: Callable[[], object], _: object) -> None:
    if (own := collection()) is not None:
        vars(own).pop("_plan", None)
