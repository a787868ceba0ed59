"""The one autograd implementation of a lookup: `forward`, `backward` and `deliver`.

They decide what is saved, what is computed and where each table's gradient goes, and leave the
calls to a `Steps`. `CuembedLookup` runs them for eager lookups and for the operators. The node in
`fused_set.py` runs them without the tables for inputs, and those of a sharded collection between
their collectives.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._grad import enqueue, new_gradient
from .._grad.queue import Ranks
from .._lookup.awaited import Awaited
from .._lookup.calls import Lookup, look_up, transpose_lookup, weights_gradient
from .._lookup.gradients import Gradients
from .._tables.fused import fused_of, fused_tables, has_fused_tables, has_hooks, refuse_replicas
from .._tables.sets import BoundSet
from .._tables.wrapped import DynamicWeight, WrappedWeight
from .._tables.wrapped.dynamic import no_stored_gradient
from . import ownership
from .batched import for_each_gradient, is_batched

# Tables that a fused optimizer updates, each with its index among the lookup's tables.
Fused = Sequence[tuple[int, Any]]


class Steps:
    """Makes a node's calls directly. A subclass in `operators.py` lets a compiler record them."""

    # A sharded lookup sets the first, and a compiled one the second.
    ranks: Ranks | None = None
    anchor_grad: Tensor | None = None

    transpose: Any = staticmethod(transpose_lookup)
    weights_gradient: Any = staticmethod(weights_gradient)

    def look_up(self, ctx: Any, tables: Any, lookup: Lookup, needed: list[bool]) -> Any:
        """Returns the output, and the transpose if it has made one."""
        if True not in needed:
            return look_up(tables, lookup)
        # A lone table that has no fused optimizer is the commonest, and has the least time to
        # spare.
        if len(tables) == 1 and fused_of(tables[0]) is None:
            ctx.is_watched = False
            return look_up(tables, lookup, True)
        refuse_replicas(tables)
        result = look_up(tables, lookup, True)
        ownership.watch(ctx, result[0], tables[needed.index(True)])
        return result

    def fused_tables(self, ctx: Any, count: int) -> Fused:
        """The tables, which are the node's last `count` inputs, whose gradient is to be queued."""
        if not has_fused_tables():
            return ()
        fused = fused_tables(map(itemgetter(0), ctx.next_functions[-count:]))
        # With `sparse=True`, a table's hooks expect a sparse gradient.
        return [pair for pair in fused if not has_hooks(pair[1])] if ctx.sparse else fused

    def gradients(self, ctx: Any, grad_output: Tensor, transposed: Any, is_queued: bool) -> Any:
        kept = ownership.owned(ctx, grad_output) if is_queued else grad_output
        return Gradients(kept, transposed)

    def queue(self, gradients: Any, fused: Fused) -> list[tuple[int, Tensor]]:
        """A table with hooks has its gradient returned instead, since autograd must call them."""
        queued, returned = [], []
        for index, table in fused:
            # As in PyTorch, a table that was frozen after its lookup gets no gradient.
            if not table.requires_grad:
                continue
            if has_hooks(table):
                returned.append((index, new_gradient(table, gradients, index, self.ranks)))
            else:
                queued.append((index, table))
        enqueue(queued, gradients, self.ranks)
        return returned


def forward(
    ctx: Any, steps: Steps, tables: Any, lookup: Lookup, needs_weights: bool, needed: list[bool]
) -> Tensor:
    """Looks the tables up, and saves what backward needs. `needed` says which get a gradient."""
    out, ctx.transposed = steps.look_up(ctx, tables, lookup, needed)
    if lookup.admitting:
        ctx.awaited = Awaited(ctx.transposed)
    ctx.steps, ctx.options, ctx.sparse = steps, lookup[3:], lookup.sparse
    ctx.num_rows = tables[0].shape[0]
    reads_rows = needs_weights or "max" in lookup.mode
    # Only a dynamic table itself knows the rows of its ids.
    is_dynamic = lookup.features is None and type(tables[0]) is DynamicWeight
    kept = tables if reads_rows or is_dynamic or isinstance(lookup.features, (list, tuple)) else ()
    # A wrapped table is not among the saved tensors. Their hooks might copy it, and autograd's
    # version counter misses some writes to it.
    ctx.wrapped = kept and [
        (index, own, own._table_version() if reads_rows else None)
        for index, own in enumerate(kept)
        if isinstance(own, WrappedWeight)
    ]
    if ctx.wrapped:
        kept = [None if isinstance(own, WrappedWeight) else own for own in kept]
    ctx.save_for_backward(*lookup[:3], *kept)
    return out


def backward(
    ctx: Any, grad_output: Tensor, needs_weights: bool, needs_tables: bool
) -> tuple[Tensor | None, Any]:
    """Returns the weights' gradient, and the transpose that the tables' gradients are made from."""
    # The transpose is freed here, as saved tensors are. A retained graph has to make it again.
    transposed, ctx.transposed, ctx.awaited = ctx.transposed, None, None
    if transposed is not None and not needs_weights:
        return None, transposed
    tables, lookup = _saved(ctx)
    of_weights = ctx.steps.weights_gradient(grad_output, tables, lookup) if needs_weights else None
    if transposed is None and needs_tables:
        transposed = ctx.steps.transpose(tables, ctx.num_rows, lookup)
    return of_weights, transposed


def deliver(ctx: Any, gradients: Any, needed: list[bool], fused: Fused) -> list[Tensor | None]:
    """Queues the gradients of the fused tables, and returns those of the others for autograd."""
    for index, _ in fused:
        needed[index] = False
    grads: list[Tensor | None] = [None] * len(needed)
    if True in needed:
        grads = gradients.sparse(needed) if ctx.sparse else gradients.dense(needed)
    for index, grad in ctx.steps.queue(gradients, fused) if fused else ():
        grads[index] = grad
    return grads


def _saved(ctx: Any) -> tuple[Sequence[Tensor], Lookup]:
    saved = ctx.saved_tensors
    tables, lookup = list(saved[3:]), Lookup(*saved[:3], *ctx.options)
    for index, weight, version in ctx.wrapped:
        tables[index] = weight
        if version is not None and weight._table_version() != version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: {weight._noun} was updated between a lookup and its backward "
                "pass"
            )
    if tables and isinstance(lookup.features, BoundSet):
        lookup = lookup._replace(features=lookup.features.following(tables))
    return tables, lookup


class CuembedLookup(Function):
    """Autograd sees only tensors that are arguments, so the lookup's weights are passed again.

    `anchor` is None, or under torch.compile that of a `FusedParameter`.
    """

    @staticmethod
    def forward(
        ctx: Any, steps: Steps, lookup: Lookup, anchor: Any, weights: Any, *tables: Tensor
    ) -> Tensor:
        needs_weights, *needed = ctx.needs_input_grad[3:]
        return forward(ctx, steps, tables, lookup, needs_weights, needed)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        needs_weights, *needed = ctx.needs_input_grad[3:]
        grads = gradients_of_inputs(ctx, grad_output, needs_weights, needed)
        return None, None, ctx.steps.anchor_grad, *grads


def gradients_of_inputs(
    ctx: Any, grad_output: Tensor, needs_weights: bool, needed: list[bool]
) -> Sequence[Tensor | None]:
    """The gradient of the weights, and then that of each table which has not had it queued."""
    if not torch.is_grad_enabled():
        return _gradients(ctx, grad_output, needs_weights, needed, True)
    # This is `create_graph=True`. PyTorch's backward of a plain lookup is differentiable.
    tables, lookup = _saved(ctx)
    if lookup.mode == "concat":
        if tables and type(tables[0]) is DynamicWeight:
            raise no_stored_gradient()
        padding_idx = -1 if lookup.padding_idx is None else lookup.padding_idx
        options = ctx.num_rows, padding_idx, lookup.scale_grad_by_freq, lookup.sparse
        return None, torch.ops.aten.embedding_backward(grad_output, lookup.indices, *options)
    compute = partial(_gradients, ctx, grad_output, needs_weights, needed, may_queue=False)
    return _NoSecondDerivative.apply(compute, grad_output, lookup.weights, *tables)


class _NoSecondDerivative(Function):
    """Ties gradients to their `sources`, so that differentiating them raises and is not zero."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Sequence[Any]], *sources: Any) -> tuple[Any, ...]:
        return tuple(compute())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise NotImplementedError("embedding_bag has no second derivative, as in PyTorch")


def _gradients(
    ctx: Any, grad_output: Tensor, needs_weights: bool, needed: list[bool], may_queue: bool
) -> list[Tensor | None]:
    if is_batched(grad_output):
        return _batched_gradients(ctx, grad_output, needs_weights, needed)
    of_weights, transposed = backward(ctx, grad_output, needs_weights, True in needed)
    if transposed is None:
        return [of_weights] + [None] * len(needed)
    fused = ctx.steps.fused_tables(ctx, len(needed)) if may_queue else ()
    gradients = ctx.steps.gradients(ctx, grad_output, transposed, bool(fused))
    return [of_weights, *deliver(ctx, gradients, needed, fused)]


def _batched_gradients(
    ctx: Any, grad_outputs: Tensor, needs_weights: bool, needed: list[bool]
) -> list[Tensor | None]:
    tables, lookup = _saved(ctx)
    transposed = ctx.transposed or transpose_lookup(tables, ctx.num_rows, lookup)

    def of_table(index: int, grad_output: Tensor) -> Any:
        only = [other == index for other in range(len(needed))]
        return Gradients(grad_output, transposed).dense(only)[index]

    tasks = [partial(weights_gradient, tables=tables, lookup=lookup)]
    tasks += [partial(of_table, index) for index in range(len(needed))]
    return [
        for_each_gradient(task, grad_outputs) if is_needed else None
        for task, is_needed in zip(tasks, [needs_weights, *needed], strict=True)
    ]
