"""Takes sharded and fused tables out of the hands of `DistributedDataParallel`.

Its constructor would overwrite every rank's shards with those of rank 0, and it would wait for a
dense gradient that a fused table never has. A submodule cannot opt out. But the wrapper first
registers the model as its submodule, and PyTorch has a hook for that.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .. import _private
from .._autograd.requests import anchors_of
from .._sharding.shard import shard_of
from .._tables.attached import Attachment, Changes
from .._tables.fused import fused_of
from .._tables.hooks import steps_in_backward
from .._tables.wrapped import QuantizedWeight
from .named_rows import average_gradients

_wrappers: "weakref.WeakSet[Any]" = weakref.WeakSet()


def adopt(tables: Iterable[Tensor]) -> None:
    """Is told of a fused optimizer's tables, whose wrappers may have been made before it."""
    wanted = set(map(id, tables)) if _wrappers else set()
    for wrapper in list(_wrappers):
        if not wanted.isdisjoint(id(own) for _, own in _named_parameters(wrapper)):
            _watch(wrapper)


def _on_registration(wrapper: nn.Module, name: str, model: nn.Module | None) -> None:
    if not isinstance(wrapper, DistributedDataParallel) or name != "module" or model is None:
        return
    _wrappers.add(wrapper)
    named = list(_named_parameters(model))
    shards = {key: parameter for key, parameter in named if shard_of(parameter)}
    _refuse_copies(wrapper, shards)
    if shards and not _private.exclude_from_ddp(wrapper, shards):
        raise RuntimeError(
            "DistributedDataParallel has nothing to do for a sharded collection, which averages "
            "its own gradients; wrap only the dense layers"
        )
    if shards:
        wrapper.register_forward_pre_hook(_refuse_join)
    _replicate_quantized(wrapper, named)
    if fused := _fused_tables(wrapper, model):
        _watch(wrapper)
        # Left out now, a table never gets a dense bucket. But the wrapper needs one parameter.
        if _private.ddp_trains_others(wrapper, fused):
            _private.exclude_from_ddp(wrapper, fused)
            wrapper._cuembed_taken = set(fused)
            for table in dict.fromkeys(fused.values()):
                dist.broadcast(table.detach(), group=wrapper.process_group, group_src=0)


def _named_parameters(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each parameter under all its names.

    Every wrapper in the process comes here, so this calls no method that another library may have
    overridden. TorchRec's `named_parameters`, for one, refuses to list duplicates.
    """
    yield from ((prefix + name, own) for name, own in module._parameters.items() if own is not None)
    for name, child in module._modules.items():
        if child is not None:
            yield from _named_parameters(child, f"{prefix}{name}.")


def _refuse_copies(wrapper: Any, shards: dict[str, Tensor]) -> None:
    """A rank outside a collection's group has another copy of it, which nothing averages."""
    for name, own in shards.items():
        if (shard := shard_of(own)) and own.requires_grad:
            ranks = dist.get_process_group_ranks(shard.peers.group)
            others = set(dist.get_process_group_ranks(wrapper.process_group)).difference(ranks)
            if others and name not in wrapper.parameters_to_ignore:
                raise ValueError(
                    f"DistributedDataParallel: {name!r} is sharded over ranks {ranks}, but the "
                    f"wrapper also has rank {min(others)}, whose copy would drift apart from it; "
                    "give the collection the wrapper's process_group, or freeze the table"
                )


@_private.disable_dynamo
def _refuse_join(wrapper: Any, _: object = None) -> None:
    """A rank that has run out of batches joins only the wrapper's own collectives."""
    if _private.is_joined(wrapper):
        raise NotImplementedError(
            "a table that is sharded, or has an optimizer from cuembed.torch.optim, cannot be used "
            "under DistributedDataParallel's join(); give every rank the same number of batches, "
            "if need be empty ones"
        )


def _replicate_quantized(wrapper: Any, named: list[tuple[str, Tensor]]) -> None:
    """The wrapper cannot copy packed rows. Those with raw ids may differ in size, and it raises."""
    tables = {
        name: own
        for name, own in named
        if isinstance(own, QuantizedWeight)
        and not own._has_raw_ids
        and name not in wrapper.parameters_to_ignore
    }
    if tables and _private.exclude_from_ddp(wrapper, tables):
        for table in dict.fromkeys(tables.values()):
            dist.broadcast(table._inner, group=wrapper.process_group, group_src=0)


def _fused_tables(wrapper: Any, model: nn.Module) -> dict[str, Tensor]:
    """The plain ones that the wrapper is not told to ignore. `refuse_replicas` meets the rest."""
    ignored = wrapper.parameters_to_ignore - getattr(wrapper, "_cuembed_taken", set())
    return {
        name: own
        for name, own in _named_parameters(model)
        if type(own) is nn.Parameter and fused_of(own) and not shard_of(own) and name not in ignored
    }


def _watch(wrapper: Any) -> None:
    if not hasattr(wrapper, "_cuembed_taken"):
        # The names of the tables that the wrapper ignores because they are fused.
        wrapper._cuembed_taken = set()
        wrapper.register_forward_pre_hook(_before_forward)
        wrapper.register_forward_hook(_after_forward)


class _Hooks:
    """While it is kept, backward calls `hook` before it adds to the gradient of one of `leaves`."""

    def __init__(self, leaves: Iterable[Tensor], hook: Callable[[Any], None]) -> None:
        nodes = [get_gradient_edge(own).node for own in leaves if own.requires_grad]
        handles = [node.register_prehook(hook) for node in nodes]
        weakref.finalize(self, _remove, handles).atexit = False


def _remove(handles: list[Any]) -> None:
    for handle in handles:
        handle.remove()


class _Replicas(Attachment):
    """A wrapper's fused tables, for as long as no optimizer comes or goes."""

    def __init__(self, wrapper: Any) -> None:
        fused = _fused_tables(wrapper, wrapper.module)
        if early := [name for name, own in fused.items() if steps_in_backward(own)]:
            raise NotImplementedError(
                f"DistributedDataParallel: {early[0]!r} would be updated in backward, before its "
                "gradient is averaged; call its optimizer's step() after backward instead"
            )
        if fused.keys() != wrapper._cuembed_taken:
            _private.rebuild_ddp(wrapper, fused, wrapper._cuembed_taken)
            wrapper._cuembed_taken = set(fused)
        self.changes, self.tables = Changes.count, list(dict.fromkeys(fused.values()))
        self._group, self._last_pass = wrapper.process_group, -1
        # Whether backward is to average, and has not come through the model's results.
        self.is_due = False
        self._of_dense: _Hooks | None = None
        self._of_tables: _Hooks | None = None

    def expect_backward(self, results: Iterable[Tensor], dense: Iterable[Tensor]) -> None:
        """Makes each backward pass through the model average the gradients when it ends.

        The results come first in that pass, and so outside any that a reentrant checkpoint nests
        in it. But a loss may bypass them, or a change in place may take a view's node out of the
        graph, so the parameters are watched too.
        """
        for tensor in results:
            if tensor.grad_fn is not None:
                tensor.register_hook(self._at_result)
        hook = partial(_Replicas._at_parameter, weakref.proxy(self))
        # The wrapper keeps the dense parameters' nodes, but a table's goes with its graph.
        self._of_dense = self._of_dense or _Hooks(dense, hook)
        self._of_tables = _Hooks([*self.tables, *anchors_of(self.tables)], hook)
        self.is_due = True

    def _at_result(self, _: Tensor) -> None:
        self.is_due = False
        self._average_later()

    def _at_parameter(self, _: object) -> None:
        if self.is_due:
            self._average_later()

    def _average_later(self) -> None:
        if (running := _private.backward_pass_id()) != self._last_pass:
            self._last_pass = running
            _private.after_backward(self._average)

    @_private.disable_dynamo
    def _average(self) -> None:
        average_gradients([table for table in self.tables if table.requires_grad], self._group)


@_private.disable_dynamo
def _before_forward(wrapper: Any, _: object) -> None:
    known = vars(wrapper).get("_cuembed_replicas")
    if isinstance(known, _Replicas) and torch.is_grad_enabled():
        known.is_due = False
    if not isinstance(known, _Replicas) or known.changes != Changes.count:
        vars(wrapper)["_cuembed_replicas"] = known = _Replicas(wrapper)
    if known.tables:
        _refuse_join(wrapper)


@_private.disable_dynamo
def _after_forward(wrapper: Any, _: object, output: object) -> None:
    replicas = vars(wrapper)["_cuembed_replicas"]
    is_training = torch.is_grad_enabled() and any(own.requires_grad for own in replicas.tables)
    if not is_training or not wrapper.require_backward_grad_sync:
        return
    replicas.expect_backward(_private.ddp_outputs(output), _private.ddp_parameters(wrapper))


register_module_module_registration_hook(_on_registration)
