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
        # The ids of the tables of each collection that was last hidden, and the other parameters.
        self._hidden: list[frozenset[int]] = []
        self._others: tuple[Tensor, ...] = ()
        self._has: WeakKeyDictionary[SetGrads, bool] = WeakKeyDictionary()

    def clear(self, groups: Sequence[dict[str, Any]]) -> None:
        lists = tuple(map(_parameters, groups))
        if (contents := _core.contents_of(lists)) != self._contents:
            self._contents, self._all = contents, tuple(p for own in lists for p in own)
            self._ids, self._hidden, self._others = frozenset(map(id, self._all)), [], self._all
            self._has.clear()
        sets = live_set_grads()
        hidden = [own.ids for own in sets if self._has_all_of(own) and own.hide()]
        if hidden != self._hidden:
            taken = frozenset().union(*hidden)
            self._others = tuple(p for p in self._all if id(p) not in taken)
        self._hidden = hidden
        clear_grads(self._others)
        for own in sets:
            own.release()

    def _has_all_of(self, grads: SetGrads) -> bool:
        if (known := self._has.get(grads)) is None:
            known = self._has[grads] = grads.ids <= self._ids
        return known
