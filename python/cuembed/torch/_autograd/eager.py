"""Autograd outside a compiler: a direct call, at a fraction of an operator's cost."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._grad import enqueue, new_gradient, ownership
from .._grad.queue import Ranks
from .._lookup.calls import (
    Gradients,
    Lookup,
    look_up,
    look_up_and_sort,
    sort,
    to_sparse_tensor,
    weights_gradient,
)
from .._tables.cached import caches_of
from .._tables.fused import fused_of, has_hooks, is_accumulating, refuse_replicas
from .batched import for_each_gradient


class CuembedLookup(Function):
    """The weights are passed beside `lookup`, where autograd sees them."""

    @staticmethod
    def forward(ctx: Any, lookup: Lookup, weights: Tensor | None, *tables: Tensor) -> Tensor:
        _, needs_weights, *needs_tables = ctx.needs_input_grad
        if True in needs_tables:
            refuse_replicas(tables)
            out, ctx.sorted = look_up_and_sort(tables, lookup)
            ownership.watch(ctx, out, fused_of(tables[needs_tables.index(True)]) is not None)
        else:
            out, ctx.sorted = look_up(tables, lookup), None
        ctx.options, ctx.sparse = lookup[3:], lookup.sparse
        ctx.num_rows = tables[0].shape[0]
        kept = tables if needs_weights or lookup.rereads_tables() else ()
        ctx.save_for_backward(*lookup[:3], *kept)
        # Autograd's own count of writes misses those to a cached table.
        reads_rows = needs_weights or "max" in lookup.mode
        ctx.caches = [(own, own._bound.version) for own in caches_of(kept)] if reads_rows else ()
        return out

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return None, *_gradients(ctx, grad_output, may_queue=True)
        lookup, tables = _saved(ctx)
        if lookup.mode == "concat":
            padding_idx = -1 if lookup.padding_idx is None else lookup.padding_idx
            options = ctx.num_rows, padding_idx, lookup.scale_grad_by_freq, lookup.sparse
            grad = torch.ops.aten.embedding_backward(grad_output, lookup.indices, *options)
            return None, None, grad
        sources = grad_output, lookup.weights, *tables
        return None, *_Last.apply(lambda: _gradients(ctx, grad_output, may_queue=False), *sources)


# Function.apply only adds what torch.func needs, and that never comes here.
apply_lookup = super(Function, CuembedLookup).apply


class _Last(Function):
    """Gradients that depend on `sources`, and cannot be differentiated again."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Sequence[Any]], *sources: Any) -> tuple[Any, ...]:
        return tuple(compute())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise NotImplementedError("embedding_bag has no second derivative, as in PyTorch")


def _saved(ctx: Any) -> tuple[Lookup, Sequence[Tensor]]:
    saved = ctx.saved_tensors
    if any(cache._bound.version != version for cache, version in ctx.caches):
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            "operation: a cached table was updated between a lookup and its backward pass"
        )
    return Lookup(*saved[:3], *ctx.options), saved[3:]


def _gradients(ctx: Any, grad_output: Tensor, may_queue: bool) -> list[Tensor | None]:
    """Those of the weights and of each table."""
    if not ownership.is_plain(grad_output):
        return _batched_gradients(ctx, grad_output)
    _, needs_weights, *needed = ctx.needs_input_grad
    # Like saved tensors, it must not outlive the pass. A retained graph sorts again.
    sorted_lookup, ctx.sorted = ctx.sorted, None
    of_weights = None
    if needs_weights or sorted_lookup is None:
        lookup, tables = _saved(ctx)
        if needs_weights:
            of_weights = weights_gradient(grad_output, tables, lookup)
        if True not in needed:
            return [of_weights] + [None] * len(needed)
        sorted_lookup = sorted_lookup or sort(tables, ctx.num_rows, lookup)
    nodes = [node for node, _ in ctx.next_functions[-len(needed) :]]
    fused = fused_tables(nodes) if may_queue else []
    if ctx.sparse:
        fused = [(place, table) for place, table in fused if not has_hooks(table)]
    if not fused:
        return [of_weights, *_stored(Gradients(grad_output, sorted_lookup), needed, ctx)]
    gradients = Gradients(ownership.owned(ctx, grad_output), sorted_lookup)
    for place, _ in fused:
        needed[place] = False
    grads = _stored(gradients, needed, ctx)
    for place, grad in hand_over(fused, gradients):
        grads[place] = grad
    return [of_weights, *grads]


def _batched_gradients(ctx: Any, grad_outputs: Tensor) -> list[Tensor | None]:
    _, needs_weights, *needed = ctx.needs_input_grad
    lookup, tables = _saved(ctx)
    sorted_lookup = ctx.sorted or sort(tables, ctx.num_rows, lookup)

    def of_table(place: int, grad_output: Tensor) -> Any:
        only = [other == place for other in range(len(needed))]
        return Gradients(grad_output, sorted_lookup).dense(only)[place]

    tasks = [partial(weights_gradient, tables=tables, lookup=lookup)]
    tasks += [partial(of_table, place) for place in range(len(needed))]
    return [
        for_each_gradient(task, grad_outputs) if is_needed else None
        for task, is_needed in zip(tasks, [needs_weights, *needed], strict=True)
    ]


def fused_tables(nodes: Sequence[Any]) -> list[tuple[int, Tensor]]:
    """The tables behind these autograd nodes whose gradient goes to a fused optimizer, by place."""
    return [
        (place, node.variable)
        for place, node in enumerate(nodes)
        if fused_of(getattr(node, "variable", None)) and is_accumulating(node)
    ]


def hand_over(
    tables: Sequence[tuple[int, Tensor]], gradients: Gradients, ranks: Ranks | None = None
) -> list[tuple[int, Tensor]]:
    """Queues their gradients, but returns those that autograd must show to a table's hooks."""
    hooked = {place: table for place, table in tables if has_hooks(table)}
    enqueue(
        [pair for pair in tables if pair[0] not in hooked] if hooked else tables, gradients, ranks
    )
    return [
        (place, new_gradient(table, gradients, place, ranks)) for place, table in hooked.items()
    ]


def _stored(gradients: Gradients, needed: list[bool], ctx: Any) -> list[Tensor | None]:
    if True not in needed:
        return [None] * len(needed)
    if not ctx.sparse:
        return gradients.dense(needed)
    owner = gradients.sorted.owner
    sizes = map(len, owner.tables) if owner else [ctx.num_rows]
    return [
        to_sparse_tensor(rows, values, num_rows) if is_needed else None
        for (rows, values), num_rows, is_needed in zip(
            gradients.trimmed(), sizes, needed, strict=True
        )
    ]
