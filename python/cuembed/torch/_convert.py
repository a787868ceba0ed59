"""Moves a model that is already built to cuembed and back, by changing its modules' classes."""

import dis
import inspect
import logging
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.utils import parametrize

from . import _torchrec
from ._collection import Collection
from ._functional import is_distributed, is_readable
from ._modules import Embedding, EmbeddingBag
from ._tables.wrapped import wrapped_among

_Model = TypeVar("_Model", bound=nn.Module)
_OURS: dict[type, type] = {nn.Embedding: Embedding, nn.EmbeddingBag: EmbeddingBag}
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()}

_log = logging.getLogger("cuembed")


def convert(model: _Model) -> _Model:
    """Makes a model's embedding modules run on cuembed, in place.

    It takes `nn.Embedding`, `nn.EmbeddingBag`, TorchRec's two collections, and subclasses whose
    `forward` calls `super().forward`. Each module stays the same object and an instance of its
    class, so its parameters, tied weights and hooks stay too, as do the optimizers that hold them.
    Each one that is left as it is gets a warning from the logger `"cuembed"`, with the reason.

    Returns:
        `model`.
    """
    # A collection comes after its tables, since it is converted only if they all are.
    for name, module in reversed(named_modules("convert", model)):
        if _torchrec.has_own_kernels(module):
            warn_left("convert", name, module, "TorchRec has sharded, fused or quantized it")
        elif (theirs := _base_of(type(module))) and not isinstance(module, _replacements()[theirs]):
            reason = _why_not(module, theirs) or _convert_one(module, theirs)
            if reason:
                warn_left("convert", name, module, reason)
    return model


def revert(model: _Model) -> _Model:
    """Undoes `convert`, in place, so that the model runs and is pickled without cuembed.

    Any `Embedding` or `EmbeddingBag` of cuembed's becomes PyTorch's. What has no counterpart there
    is left with a warning, as in `convert`: cuembed's collections, tables that are not plain
    tensors, and subclasses of cuembed's modules.

    Returns:
        `model`.
    """
    ours = [pair for pair in named_modules("revert", model) if _is_ours(pair[1])]
    # A table's module may also stand elsewhere in the model, and come before its collection.
    kept: set[nn.Module] = set()
    for name, module in ours:
        if module not in kept and (reason := _why_kept(module)):
            warn_left("revert", name, module, reason)
            kept.update(module.modules())
    for module in (module for _, module in ours if module not in kept):
        _change_class(module, _original)
        for attribute in [own for own in vars(module) if own.startswith("_cuembed_")]:
            del vars(module)[attribute]
        # A table set that stayed would hold the table's memory after a move.
        for parameter in module.parameters():
            vars(parameter).pop("_cuembed_sets", None)
    return model


def _is_ours(module: nn.Module) -> bool:
    return issubclass(type(module), (Collection, *_replacements().values()))


def _why_kept(module: nn.Module) -> str | None:
    if isinstance(module, Collection):
        return "it is one of cuembed's own collections"
    if wrapped := wrapped_among(module.parameters()):
        return f"it has {wrapped[0]._noun}, which only cuembed can read"
    if _original(parametrize.type_before_parametrizations(module)) is None:
        return "its class derives from cuembed's"
    return None


def named_modules(caller: str, model: object) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model has type {type(model).__name__}, expected a module")
    return list(model.named_modules())


def warn_left(caller: str, name: str, module: nn.Module, reason: str) -> None:
    label = f"{name or 'the model'} ({type(module).__name__})"
    _log.warning("cuembed.torch.%s leaves %s as it is: %s", caller, label, reason)


def _replacements() -> dict[type, type]:
    """For each class that can be converted, the one of ours that has its new `forward`."""
    return _OURS | _torchrec.mixins()


def _base_of(kind: type) -> Any:
    return next((theirs for theirs in _replacements() if issubclass(kind, theirs)), None)


def why_not_converted(module: nn.Module) -> str | None:
    """The reason for which `convert` would leave an `nn.Embedding` or an `nn.EmbeddingBag`."""
    theirs = _base_of(type(module))
    weight = module._parameters.get("weight")
    if not isinstance(module, _OURS[theirs]):
        return _why_not(module, theirs)
    return None if wrapped_among([weight]) else _why_unreadable(weight)


def _why_not(module: nn.Module, theirs: type) -> str | None:
    if "forward" in vars(module):
        return "the instance has a forward of its own, as a hook of Accelerate gives it"
    kind = parametrize.type_before_parametrizations(module)
    for base in kind.__mro__[: kind.__mro__.index(theirs)]:
        if "forward" in vars(base) and not _calls_super(vars(base)["forward"]):
            return f"{base.__name__}.forward does not call super().forward"
    if theirs not in _OURS:
        tables = _torchrec.tables_of(module)
        left = [name for name, own in tables.items() if not isinstance(own, tuple(_THEIRS))]
        return f"its table {left[0]!r} is left" if left else None
    # FSDP2 keeps a table as a DTensor only between calls.
    weight = module._parameters.get("weight")
    return None if is_distributed(weight) else _why_unreadable(weight)


def _why_unreadable(weight: Tensor | None) -> str | None:
    if weight is not None and type(weight) not in (nn.Parameter, Tensor):
        return f"its table is a {type(weight).__name__}, not a plain tensor"
    if weight is not None and not (weight.dim() == 2 and is_readable(weight)):
        return "its table is not a matrix of floats with contiguous rows"
    return None


def _convert_one(module: nn.Module, theirs: type) -> str | None:
    """Returns the reason if that fails. The module is then as it was."""
    try:
        twin = None if theirs in _OURS else _torchrec.new_twin(module)
        _change_class(module, _converted)
    except (TypeError, ValueError) as error:
        return str(error)
    if twin is not None:
        vars(module)["_cuembed_twin"] = twin
    return None


def _calls_super(forward: Any) -> bool:
    """Whether it has `super().forward` or `super(Class, self).forward`, which then reach ours.

    `super(type(self), self)` would never end in a derived class. It takes one name more.
    """
    if not hasattr(forward := inspect.unwrap(forward), "__code__"):
        return False
    names = [step.argval for step in dis.get_instructions(forward) if isinstance(step.argval, str)]
    return any("forward" in names[i + 1 : i + 4] for i, own in enumerate(names) if own == "super")


def _change_class(module: nn.Module, change: Callable[[Any], Any]) -> None:
    kind: Any = type(module)
    if parametrize.is_parametrized(module):
        # `remove_parametrizations` resets the class to its first base, so that one is changed.
        module.__class__ = type(kind.__name__, (change(kind.__bases__[0]),), dict(vars(kind)))
    else:
        module.__class__ = change(kind)


@cache
def _converted(kind: type) -> type:
    """The class that replaces `kind`. Our `forward` comes after a subclass's, and before theirs."""
    if kind in _OURS:
        return _OURS[kind]
    theirs = _base_of(kind)
    bases = (_replacements()[kind], kind) if kind is theirs else (kind, _converted(theirs))

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (kind,), self.__getstate__()

    members = {"__reduce_ex__": reduce, "__module__": kind.__module__, "_cuembed_original": kind}
    return type(kind.__name__, bases, members)


def _original(kind: type) -> type | None:
    return _THEIRS.get(kind) or vars(kind).get("_cuembed_original")


def _blank(kind: type) -> object:
    """Pickles name this function, as they cannot name a class made at run time."""
    return object.__new__(_converted(kind))
