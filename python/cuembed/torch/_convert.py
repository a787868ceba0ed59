from functools import cache
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.utils import parametrize

from ._functional import is_readable
from ._modules import Embedding, EmbeddingBag

_Model = TypeVar("_Model", bound=nn.Module)
_OURS = {nn.Embedding: Embedding, nn.EmbeddingBag: EmbeddingBag}


def convert(model: _Model) -> _Model:
    """Makes every `nn.Embedding` and `nn.EmbeddingBag` of a model run on cuembed, in place.

    Each module stays the same object, so its parameters, tied weights and hooks stay too, and so do
    the optimizers that hold them. One with a `forward` of its own is left alone, as is one whose
    table cuembed cannot read: a tensor subclass, or one of integers or with scattered rows.

    Returns:
        `model`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert: model has type {type(model).__name__}, expected a module")
    for module in model.modules():
        if _can_convert(module):
            _change_class(module)
    return model


def _change_class(module: nn.Module) -> None:
    kind: Any = type(module)
    if parametrize.is_parametrized(module):
        # `remove_parametrizations` resets the class to its first base, so that one is converted.
        module.__class__ = type(kind.__name__, (_converted(kind.__bases__[0]),), dict(vars(kind)))
    else:
        module.__class__ = _converted(kind)


def _can_convert(module: nn.Module) -> bool:
    if not any(type(module).forward is theirs.forward for theirs in _OURS):
        return False
    weight = module._parameters.get("weight")
    return "forward" not in vars(module) and (weight is None or _is_readable(weight))


def _is_readable(weight: Tensor) -> bool:
    return type(weight) in (nn.Parameter, Tensor) and weight.dim() == 2 and is_readable(weight)


@cache
def _converted(kind: type) -> type:
    """The class that replaces `kind`. A subclass keeps its methods, and gets our `forward`."""
    if kind in _OURS:
        return _OURS[kind]
    ours = next(ours for theirs, ours in _OURS.items() if issubclass(kind, theirs))

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (kind,), self.__getstate__()

    members = {"__reduce_ex__": reduce, "__module__": kind.__module__}
    return type(kind.__name__, (kind, ours), members)


def _blank(kind: type) -> object:
    """Pickles name this function, as they cannot name a class made at run time."""
    return object.__new__(_converted(kind))
