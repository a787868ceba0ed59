"""Tells backward which parameters a fused optimizer updates, so that it queues their gradients."""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _private
from .attached import Attachment, Changes

_keys = itertools.count(1)
_keys_in_use: set[int] = set()
_by_key: "weakref.WeakValueDictionary[int, FusedParameter]" = weakref.WeakValueDictionary()


class FusedParameter(Attachment):
    """The record that a parameter's fused optimizers share. It goes when the last of them does."""

    # torch.compile removes operations whose result is unused. The queuing operator returns a
    # gradient for this dummy tensor, which keeps it in the graph.
    anchor: Tensor

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        # A compiled backward has no reference to the parameter, and finds it by this number.
        self.key = next(_keys)
        # The `SetGrads` of a compiled lookup in which this is the first trained table.
        self.set_grads: Any = None
        self._optimizers: list[weakref.ref[Any]] = []

    def optimizers(self) -> list[Any]:
        """Those that are alive, from the oldest to the newest."""
        return [own for known in self._optimizers if (own := known()) is not None]

    def _add(self, optimizer: object) -> None:
        self._optimizers = list(map(weakref.ref, dict.fromkeys([*self.optimizers(), optimizer])))
        device = "cpu" if self.parameter.is_meta else self.parameter.device
        self.anchor = torch.zeros((), device=device, requires_grad=True)
        # This is done for each optimizer, since the collector may just have freed the last one.
        _by_key[self.key] = vars(self.parameter)["_cuembed_fused"] = self
        weakref.finalize(optimizer, self._release).atexit = False
        _keys_in_use.add(self.key)
        Changes.count += 1

    def _release(self) -> None:
        Changes.count += 1
        if self.optimizers():
            return
        _keys_in_use.discard(self.key)
        self.set_grads = None
        if fused_of(self.parameter) is self:
            del vars(self.parameter)["_cuembed_fused"]


def fuse(parameter: Tensor, optimizer: object) -> None:
    """Makes backward queue the parameter's gradient for as long as the optimizer is alive."""
    fused = fused_of(parameter)
    # A tensor that has taken over another one's attributes has that one's record.
    if fused is None or fused.parameter is not parameter:
        fused = FusedParameter(parameter)
    fused._add(optimizer)


def has_fused_tables() -> bool:
    """Whether any fused optimizer exists, in any model."""
    return bool(_keys_in_use)


def fused_of(table: Tensor | None) -> FusedParameter | None:
    fused = getattr(table, "_cuembed_fused", None)
    return fused if isinstance(fused, FusedParameter) else None


def fused_parameters(keys: Sequence[int]) -> list[Tensor | None]:
    """The parameter of each `FusedParameter.key`, and None for a key of 0."""
    try:
        return [_by_key[key].parameter if key else None for key in keys]
    except KeyError:
        raise RuntimeError(
            "a table's fused optimizer was deleted between a compiled forward and its backward"
        ) from None


def fused_tables(nodes: Iterable[Any]) -> list[tuple[int, Any]]:
    """The index and parameter of each autograd node that would now add to a fused table's grad."""
    fused = []
    for index, node in enumerate(nodes):
        if fused_of(table := getattr(node, "variable", None)) and is_accumulating(node):
            fused.append((index, table))
    return fused


def refuse_replicas(tables: Iterable[Tensor | None]) -> None:
    """Must be called in forward, since only then can DistributedDataParallel be detected."""
    if not (replicated := _private.replicated_by_running_ddp()):
        return
    fused = {id(p) for p in replicated if p.requires_grad and fused_of(p)}
    if fused and not fused.isdisjoint(map(id, tables)):
        raise RuntimeError(
            "an optimizer from cuembed.torch.optim cannot update this table under "
            "DistributedDataParallel, so the replicas would drift apart. It must be a plain "
            "parameter, and not cached or dynamic. The wrapper must be made after cuembed.torch is "
            "imported, and be called as a module"
        )


def has_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def is_accumulating(node: Any) -> bool:
    """Whether the running backward pass adds to `.grad` through this node of a parameter."""
    try:
        return bool(_private.will_execute_node(node))
    except RuntimeError:
        # PyTorch raises if torch.autograd.grad() is to return this gradient instead.
        return False
