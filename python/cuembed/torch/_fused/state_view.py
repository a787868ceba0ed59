"""An array of an `Updater`, as the tensor that stands in the optimizer's `state`."""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor

from .. import _private
from .._tables.host_view import alone


class StateView(Tensor):
    """The updates write to the array, and would not follow a tensor that was given other memory.

    Looking for that would slow every step, so the tensor reports it. Its results, copies and
    pickles are plain tensors.
    """

    __torch_function__ = _private.no_torch_function
    _updater: "weakref.ref[Any]"

    @staticmethod
    def of(array: Tensor, updater: object) -> Tensor:
        view: StateView = _private.make_subclass(StateView, alone(array))
        view._updater = weakref.ref(updater)
        return view

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        self._move(Tensor.data.__set__, values)

    def set_(self, *arguments: Any, **options: Any) -> Tensor:
        self._move(Tensor.set_, *arguments, **options)
        return self

    def _move(self, how: Callable[..., object], *arguments: Any, **options: Any) -> None:
        before = self.detach()
        how(self, *arguments, **options)
        is_same = (self.device, self.dtype) == (before.device, before.dtype)
        if not (is_same and self.is_set_to(before)) and (updater := self._updater()) is not None:
            updater.state_has_moved = True

    def share_memory_(self) -> NoReturn:
        raise TypeError(
            "a fused optimizer's state cannot be shared between processes; share the model, and "
            "give each process an optimizer of its own"
        )

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Sending a tensor to another process moves its storage, so that must not be this one's.
        return alone(self).__reduce_ex__(protocol)

    def __format__(self, spec: str) -> str:
        # PyTorch formats a tensor of one number as that number only if it is of no subclass.
        return format(self.detach(), spec)

    def __repr__(self) -> str:
        return repr(self.detach())
