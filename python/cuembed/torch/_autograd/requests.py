"""Lets `torch.autograd.grad` and `backward(inputs=...)` name the tables of a `FusedSet`.

Those tables are not inputs of their lookup's node, so autograd cannot find a way to them. A pass
that names one is therefore also asked for the node's anchor, and the node is told which tables are
meant. Every other pass runs as it is.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _private

_live: "weakref.WeakSet[Any]" = weakref.WeakSet()


class Request(NamedTuple):
    # Whether the gradients go to `.grad`, and not to the caller.
    accumulates: bool
    # By the `id` of each input of the pass, what the nodes have computed for it.
    gradients: dict[int, list[Tensor]]


def watch(fused_set: Any) -> None:
    _live.add(fused_set)
    _install()


@cache
def _install() -> None:
    _private.wrap_backward_passes(_run_pass)


def _run_pass(run: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """The engine takes outputs, their gradients, two flags, inputs and `allow_unused`."""
    if len(arguments) < 5 or not arguments[4] or not _live:
        return run(*arguments, **options)
    outputs, inputs = arguments[0], arguments[4]
    request = Request(options["accumulate_grad"], {id(_tensor_of(own)): [] for own in inputs})
    named = [
        own for own in list(_live) if not request.gradients.keys().isdisjoint(map(id, own.tables))
    ]
    nodes = _nodes_of(named, outputs) if named else []
    if not nodes:
        return run(*arguments, **options)
    anchors = {node.steps.anchor: None for node in nodes}
    allows_unused = options.pop("allow_unreachable", arguments[5:] == (True,))
    for node in nodes:
        node.request = request
    try:
        found = run(*arguments[:4], (*inputs, *anchors), True, **options)
    finally:
        for node in nodes:
            node.request = None
    if request.accumulates:
        return found
    with torch.set_grad_enabled(arguments[3]):
        results = tuple(
            _total([grad, *request.gradients[id(_tensor_of(own))]])
            for own, grad in zip(inputs, found, strict=False)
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


def _nodes_of(fused_sets: Sequence[Any], outputs: Iterable[Any]) -> list[Any]:
    """The lookups of these sets in the graph behind `outputs`."""
    waiting = [own.grad_fn if isinstance(own, Tensor) else own.node for own in outputs]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    ours = set(map(id, fused_sets))
    return [node for node in seen if id(getattr(node, "steps", None)) in ours]


def _total(grads: list[Tensor | None]) -> Tensor | None:
    # PyTorch adds a sparse tensor to a dense one, but not the other way round.
    given = sorted((grad for grad in grads if grad is not None), key=lambda grad: grad.is_sparse)
    return reduce(torch.add, given) if given else None
