"""The mark on a parameter that a fused optimizer updates, and what backward does about it."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _private
from .attached import Attachment

_keys = itertools.count(1)
_by_key: "weakref.WeakValueDictionary[int, FusedParameter]" = weakref.WeakValueDictionary()


class FusedParameter(Attachment):
    """Lasts as long as its optimizer."""

    def __init__(self, parameter: Tensor, optimizer: object) -> None:
        self.parameter = parameter
        self.optimizer: Callable[[], Any] = weakref.ref(optimizer)
        # How a compiled graph names the parameter.
        self.key = next(_keys)
        # A compiled backward drops what leads to no gradient, so queuing leads to this one's.
        device = "cpu" if parameter.is_meta else parameter.device
        self.anchor = torch.zeros((), device=device, requires_grad=True)
        _by_key[self.key] = vars(parameter)["_cuembed_fused"] = self
        weakref.finalize(optimizer, self._release).atexit = False

    def _release(self) -> None:
        if fused_of(self.parameter) is self:
            del vars(self.parameter)["_cuembed_fused"]


def fused_of(table: Tensor | None) -> FusedParameter | None:
    claim = getattr(table, "_cuembed_fused", None)
    return claim if isinstance(claim, FusedParameter) else None


def fused_parameters(keys: Sequence[int]) -> list[Tensor | None]:
    """A key of 0 stands for a table without a claim."""
    try:
        return [_by_key[key].parameter if key else None for key in keys]
    except KeyError:
        raise RuntimeError(
            "a table's fused optimizer was deleted between a compiled forward and its backward"
        ) from None


def refuse_replicas(tables: Iterable[Tensor | None]) -> None:
    """Called in the forward pass, which is when DistributedDataParallel makes itself known."""
    if not (replicated := _private.replicated_by_running_ddp()):
        return
    claimed = {id(table) for table in tables if fused_of(table)}
    if claimed and any(id(p) in claimed and p.requires_grad for p in replicated):
        raise RuntimeError(
            "an optimizer from cuembed.torch.optim cannot update a table under "
            "DistributedDataParallel: it stores no gradient to average, so the replicas would "
            "drift apart; use an optimizer from torch.optim, with sparse=True for a sparse gradient"
        )


def has_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def is_accumulating(node: Any) -> bool:
    """Whether the running backward pass adds to `.grad` through this node of a parameter."""
    try:
        return bool(_private.will_execute_node(node))
    except RuntimeError:
        # Its way of saying that torch.autograd.grad() returns this gradient.
        return False
