"""A fused optimizer's `zero_grad`, with no loop over the tables in Python."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from ... import _core
from .._grad.set_grads import SetGrads, clear_grads, live_set_grads

_parameters = itemgetter("params")


class Clearer:
    """Remembers which collections an optimizer has all the tables of, and what else it has."""

    def __init__(self) -> None:
        self._contents = b""
        self._all: tuple[Tensor, ...] = ()
        self._ids: frozenset[int] = frozenset()
        # By the ids of some collections' tables, the parameters that are not among those.
        self._others: dict[tuple[frozenset[int], ...], tuple[Tensor, ...]] = {}
        self._has: WeakKeyDictionary[SetGrads, bool] = WeakKeyDictionary()

    def clear(self, groups: Sequence[dict[str, Any]]) -> None:
        lists = tuple(map(_parameters, groups))
        if (contents := _core.contents_of(lists)) != self._contents:
            self._contents, self._all = contents, tuple(p for own in lists for p in own)
            self._ids, self._others = frozenset(map(id, self._all)), {}
            self._has.clear()
        sets = live_set_grads()
        hidden = tuple(own.ids for own in sets if self._has_all_of(own) and own.hide())
        if hidden not in self._others:
            taken = frozenset().union(*hidden)
            self._others = {hidden: tuple(p for p in self._all if id(p) not in taken)}
        clear_grads(self._others[hidden])
        for own in sets:
            own.release()

    def _has_all_of(self, grads: SetGrads) -> bool:
        if (known := self._has.get(grads)) is None:
            known = self._has[grads] = grads.ids <= self._ids
        return known
