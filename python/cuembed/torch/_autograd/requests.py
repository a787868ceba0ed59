"""Lets `torch.autograd.grad` and `backward(inputs=...)` name the tables of fused optimizers.

The tables of a `FusedSet` are not inputs of their lookup's node, so autograd cannot find a way to
them. A pass that names one is therefore also asked for the node's anchor. A compiled backward does
have its tables for inputs, but returns no gradient for them. Both kinds of node are told which
tables are meant by their `cuembed_request`, and leave their gradients in it. Every other pass runs
as it is.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import cache, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from .. import _private
from .._tables.fused import fused_of

_live: "weakref.WeakSet[Any]" = weakref.WeakSet()


class Request(NamedTuple):
    # Whether the gradients go to `.grad`, and not to the caller.
    accumulates: bool
    creates_graph: bool
    # By the `id` of each input of the pass, what the nodes have computed for it.
    gradients: dict[int, list[Tensor]]


def watch(fused_set: Any) -> None:
    _live.add(fused_set)
    install()


def anchors_of(tables: Iterable[Tensor]) -> list[Tensor]:
    """The leaves that stand for any of these tables in autograd's graph."""
    return [own.anchor for own in _sets_with(tables)]


def _sets_with(tensors: Iterable[Any]) -> list[Any]:
    """The watched sets that have any of these for a table."""
    ids = set(map(id, tensors))
    return [own for own in list(_live) if not ids.isdisjoint(map(id, own.tables))]


@cache
def install() -> None:
    _private.wrap_backward_passes(_run_pass)


def _run_pass(run: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """The engine takes outputs, their gradients, two flags, inputs and `allow_unused`."""
    if len(arguments) < 5 or not arguments[4]:
        return run(*arguments, **options)
    outputs, inputs = arguments[0], arguments[4]
    tensors = list(map(_tensor_of, inputs))
    request = Request(options["accumulate_grad"], arguments[3], {id(own): [] for own in tensors})
    named = set(map(id, _sets_with(tensors)))
    # A compiled backward adds to `.grad` without being told.
    fused = set() if request.accumulates else {id(own) for own in tensors if fused_of(own)}
    graph = _python_nodes_behind(outputs) if named or fused else ()
    nodes = [node for node in graph if id(getattr(node, "steps", None)) in named]
    anchors = {node.steps.anchor: None for node in nodes}
    if fused:
        nodes += [node for node in graph if not fused.isdisjoint(map(id, _leaves_of(node)))]
    if not nodes:
        return run(*arguments, **options)
    allows_unused = options.pop("allow_unreachable", arguments[5:] == (True,))
    for node in nodes:
        node.cuembed_request = request
    try:
        found = run(*arguments[:4], (*inputs, *anchors), True, **options)
    finally:
        for node in nodes:
            node.cuembed_request = None
    if request.accumulates:
        return found
    with torch.set_grad_enabled(request.creates_graph):
        results = tuple(
            _total([grad, _after_hooks(own, _total(request.gradients[id(own)]))])
            for own, grad in zip(tensors, found, strict=False)
        )
    if not allows_unused and any(result is None for result in results):
        raise RuntimeError(
            "One of the differentiated Tensors appears to not have been used in the graph. Set "
            "allow_unused=True if this is the desired behavior."
        )
    return results


def _tensor_of(given: Any) -> Any:
    """An input may also be a `GradientEdge`, which for a parameter leads to its accumulator."""
    return given if isinstance(given, Tensor) else getattr(given.node, "variable", given)


def _python_nodes_behind(outputs: Iterable[Any]) -> list[Any]:
    waiting = [own.grad_fn if isinstance(own, Tensor) else own.node for own in outputs]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node for node in seen if isinstance(node, FunctionCtx)]


def _leaves_of(node: Any) -> list[Tensor | None]:
    return [getattr(earlier, "variable", None) for earlier, _ in node.next_functions]


def _after_hooks(table: Tensor, grad: Tensor | None) -> Tensor | None:
    """Autograd has not seen this gradient. A pass that starts at the table runs its hooks."""
    if grad is None or not table._backward_hooks:
        return grad
    return torch.autograd.grad(table, table, grad, create_graph=torch.is_grad_enabled())[0]


def _total(grads: Iterable[Tensor | None]) -> Tensor | None:
    # PyTorch adds a sparse tensor to a dense one, but not the other way round.
    given = sorted((grad for grad in grads if grad is not None), key=lambda grad: grad.is_sparse)
    return reduce(torch.add, given) if given else None
