"""What an `EmbeddingBagCollection` keeps from one eager call to the next.

Reading every submodule's settings and table in Python would take longer than the lookup. So that is
done once, and later calls only make sure, in C++, that nothing has changed.
"""

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _core
from ._autograd.dispatch import is_inference, is_plain, run, run_directly
from ._autograd.fused_set import FusedSet
from ._lookup.calls import Lookup, look_up
from ._lookup.features import key_numbers, read_batch, unpack
from ._lookup.gradients import is_capturing
from ._tables.attached import Attachment, Changes, when_table_leaves
from ._tables.fused import fused_of
from ._tables.sets import BoundSet

NAME = "EmbeddingBagCollection"
_HOOK_DICTS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"

_MOST_KEY_ORDERS = 16


class SetPlan(Attachment):
    _fused: FusedSet | None = None

    def __init__(
        self, collection: Any, bags: Mapping[str, Any], table_set: BoundSet, earlier: object
    ) -> None:
        """`earlier` is the plan that this one replaces, if there was one."""
        # A plan holds the tables' memory, so it must not outlive their place in the model.
        forget = partial(_forget_plan, weakref.ref(collection))
        self._watches = [when_table_leaves(bag, forget) for bag in bags.values()]
        first = next(iter(bags.values()))
        self._changes, self._training, self._sparse = Changes.count, first.training, first.sparse
        self._parameter_dicts = tuple(bag._parameters for bag in bags.values())
        self._hook_dicts = [getattr(bag, name) for bag in bags.values() for name in _HOOK_DICTS]
        self._contents = _core.contents_of((bags, *self._parameter_dicts))
        self._tables = tuple(bag.weight for bag in bags.values())
        self._features, self._table_set = collection._features, table_set
        self.widths = [self._tables[table].shape[1] for table in table_set.features]
        self._by_keys: dict[tuple[str, ...], BoundSet] = {}
        self._requires_grad: tuple[bool, ...] = ()
        # Switching between train() and eval() makes a new plan, but can keep these.
        if isinstance(earlier, SetPlan) and earlier._is_for(table_set, self._tables):
            self._by_keys, self._fused, earlier._fused = earlier._by_keys, earlier._fused, None

    def __del__(self) -> None:
        # The tables may be about to move, and an old graph can keep the `FusedSet` alive.
        self._replace_fused(None)

    def _replace_fused(self, fused: FusedSet | None) -> None:
        if self._fused is not None:
            self._fused.grads.withdraw()
        self._fused = fused

    def holds(self, bags: Mapping[str, Any], training: bool) -> bool:
        return (
            self._changes == Changes.count
            and self._training == training
            and self._contents == _core.contents_of((bags, *self._parameter_dicts))
            and not any(self._hook_dicts)
            and self._table_set.still_are(self._tables)
        )

    def look_up(self, features: Any) -> Tensor:
        keys, indices, offsets, weights = unpack(NAME, features)
        own, is_partial = self._table_set, False
        table_set = own if keys == self._features else self._set_for(keys, indices)
        if table_set is None:
            table_set = own
            indices, offsets, weights, is_partial = read_batch(NAME, self._features, features)
        options = self._sparse, table_set, is_partial, is_inference(self._training)
        lookup = Lookup(indices, offsets, weights, own.modes, None, False, *options)
        if not is_plain(indices):
            return run(self._tables, lookup._replace(features=own.features))
        if not torch.is_grad_enabled():
            return look_up(self._tables, lookup)[0]
        if not _core.attributes_are(self._tables, Tensor.requires_grad, self._requires_grad):
            self._find_trained_tables()
        # A CUDA graph's gradients must each know their capture, and its replays cost the host
        # nothing.
        if self._fused is not None and self._fused.can_queue():
            if not is_capturing(indices):
                return self._fused.run(lookup)
            self._fused.grads.withdraw()
        return run_directly(self._tables, lookup)

    def _is_for(self, table_set: BoundSet, tables: tuple[Tensor, ...]) -> bool:
        return self._table_set is table_set and list(map(id, self._tables)) == list(map(id, tables))

    def _set_for(self, keys: list[str], indices: object) -> BoundSet | None:
        """The set that reads a batch of these keys where it lies, or None if it must be copied."""
        if not is_plain(indices):
            return None
        if (known := self._by_keys.get(tuple(keys))) is not None:
            return known
        # Making a set waits for the GPU.
        if is_capturing(indices):
            return None
        numbers, order = key_numbers(NAME, self._features, keys), [-1] * len(keys)
        for feature, key in enumerate(self._features):
            order[numbers[key]] = feature
        if len(self._by_keys) == _MOST_KEY_ORDERS:
            self._by_keys.clear()
        return self._by_keys.setdefault(tuple(keys), self._table_set.reordered(order))

    def _find_trained_tables(self) -> None:
        needed = [table.requires_grad for table in self._tables]
        self._requires_grad = tuple(needed)
        trained = [table for table in self._tables if table.requires_grad]
        # A table that stands under two names gets two gradients, which autograd adds up.
        if not trained or not all(map(fused_of, trained)) or len(set(trained)) != len(trained):
            self._replace_fused(None)
        elif self._fused is None or self._fused.needed != needed:
            self._replace_fused(FusedSet(self._table_set, self._tables, needed))


def _forget_plan(collection: Callable[[], object], _: object) -> None:
    if (own := collection()) is not None:
        vars(own).pop("_plan", None)
