"""Results that may still be on their way. They wait for their rows when these are first used."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .. import _private
from .._keyed import KeyedEmbeddings
from .._unpooled.results import JaggedEmbeddings


class Pending:
    """The tensors of one call, which all its results share."""

    def __init__(self, finish: Callable[[], Sequence[Tensor]]) -> None:
        self._finish: Any = finish
        self._tensors: Sequence[Tensor] = ()

    @_private.disable_dynamo
    def get(self, number: int) -> Tensor:
        if self._finish is not None:
            self._tensors, self._finish = self._finish(), None
        return self._tensors[number]


class PendingPooled(KeyedEmbeddings):
    def __init__(self, keys: list[str], widths: list[int], pending: Pending) -> None:
        self._keys, self._widths, self._pending = keys, widths, pending

    @property
    def _values(self) -> Tensor:
        return self._pending.get(0)

    def __reduce__(self) -> tuple[Any, ...]:
        return KeyedEmbeddings, (self._keys, self._widths, self._values)


class PendingJagged(JaggedEmbeddings):
    def __init__(self, pending: Pending, number: int, weights: Tensor | None, bags: Any) -> None:
        """`bags` is as for `JaggedEmbeddings._within`."""
        self._pending, self._number = pending, number
        self._weights, self._offsets, self._bags = weights, None, bags

    @property
    def _values(self) -> Tensor:
        return self._pending.get(self._number)

    def __reduce__(self) -> tuple[Any, ...]:
        return JaggedEmbeddings, (self._values, self.offsets(), self._weights)


_private.register_pytree_subclass(PendingPooled, KeyedEmbeddings)
_private.register_pytree_subclass(PendingJagged, JaggedEmbeddings)
