"""The autograd node of a collection whose trained tables all belong to fused optimizers.

Autograd takes a few microseconds for each input of a node, even for one that gets no gradient. So
this node's input is one dummy tensor, the anchor, and it fills the tables' `.grad` itself. Whatever
is unusual goes the way of any other lookup, and the results are then handed to autograd.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ... import _core
from .. import _private
from .._grad.set_grads import SetGrads
from .._lookup.calls import Lookup, cut
from .._lookup.gradients import Gradients, ScatteredGradients
from .._tables.attached import Changes
from .._tables.fused import fused_of, has_hooks, is_accumulating
from .._tables.hooks import watch_for_hooks
from .._tables.sets import BoundSet
from . import requests
from .node import Fused, Steps, backward, forward, gradients_of_inputs
from .ownership import owned, owned_pieces


class FusedSet(Steps):
    """`needed` says which of the tables are trained."""

    def __init__(self, table_set: BoundSet, tables: tuple[Tensor, ...], needed: list[bool]) -> None:
        self.table_set, self.tables, self.needed = table_set, tables, needed
        self.flags = tuple(needed)
        self.grads = SetGrads(table_set, [pair for pair in enumerate(tables) if needed[pair[0]]])
        self.anchor = torch.zeros((), device=tables[0].device, requires_grad=True)
        # The value of `Changes.count` at which `can_queue` last held.
        self._checked_at = -1
        requests.watch(self)

    def __del__(self) -> None:
        self.grads.withdraw()

    def can_queue(self) -> bool:
        """Whether every trained table has a fused optimizer, and none has a hook."""
        if self._checked_at != (count := Changes.count):
            trained = self.grads.parameters
            if not all(map(fused_of, trained)) or not watch_for_hooks(trained):
                self.grads.withdraw()
                return False
            self._checked_at = count
        return True

    def run(self, lookup: Lookup, sizes: Sequence[int] | None) -> Any:
        """With `sizes` the node itself cuts the output, so that autograd joins no gradients."""
        return _apply(self, lookup, self.anchor, lookup.weights, sizes)

    def fused_tables(self, ctx: Any, count: int) -> Fused:
        if ctx.cuembed_request is not None and not ctx.cuembed_request.accumulates:
            return ()
        wanted = zip(enumerate(self.tables), wanted_tables(ctx), strict=True)
        fused = [pair for pair, is_wanted in wanted if is_wanted and fused_of(pair[1])]
        return [pair for pair in fused if not has_hooks(pair[1])] if ctx.sparse else fused


class CuembedFusedLookup(Function):
    @staticmethod
    def forward(
        ctx: Any, steps: FusedSet, lookup: Lookup, anchor: Tensor, weights: Any, sizes: Any
    ) -> Any:
        ctx.cuembed_request = None
        out = forward(ctx, steps, steps.tables, lookup, ctx.needs_input_grad[3], steps.needed)
        return out if sizes is None else cut(out, sizes)

    # A compiled function that calls `backward()` would otherwise trace this too.
    @staticmethod
    @_private.never_compiled
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        steps, needs_weights = ctx.steps, ctx.needs_input_grad[3]
        # A batch of gradients comes only from `autograd.grad`, which does not reach the tables.
        is_usual = ctx.cuembed_request is None and not torch.is_grad_enabled()
        is_usual = is_usual and _core.attributes_are(
            steps.tables, Tensor.requires_grad, steps.flags
        )
        if is_usual and reaches_tables(ctx) and steps.can_queue():
            # Only a pooled lookup has weights, and it has one output.
            of_weights, transposed = backward(ctx, grads[0], needs_weights, True)
            steps.grads.enqueue(_queued(ctx, grads, transposed))
        else:
            whole = grads[0] if len(grads) == 1 else torch.cat(grads)
            of_weights, *of_tables = gradients_of_inputs(
                ctx, whole, needs_weights, wanted_tables(ctx)
            )
            hand_over(ctx, of_tables)
        return None, None, None, of_weights, None


def _queued(ctx: Any, grads: tuple[Tensor, ...], transposed: Any) -> Gradients:
    if len(grads) == 1:
        return Gradients(owned(ctx, grads[0]), transposed)
    kept = owned_pieces(ctx, grads)
    return (
        Gradients(kept[0], transposed) if len(kept) == 1 else ScatteredGradients(kept, transposed)
    )


# This skips `Function.apply`, which only adds support for torch.func. That never comes here.
_apply = super(Function, CuembedFusedLookup).apply


def reaches_tables(ctx: Any) -> bool:
    """Whether the running pass is to fill every `.grad`, unlike one that was given `inputs`."""
    return is_accumulating(ctx.next_functions[0][0])


def wanted_tables(ctx: Any) -> list[bool]:
    """Which tables get a gradient in the running pass. One that was frozen since gets none."""
    steps, request = ctx.steps, ctx.cuembed_request
    if request is None and not reaches_tables(ctx):
        return [False] * len(steps.tables)
    return [
        is_needed and table.requires_grad and (request is None or id(table) in request.gradients)
        for table, is_needed in zip(steps.tables, steps.needed, strict=True)
    ]


def hand_over(ctx: Any, grads: Sequence[Any]) -> None:
    given = [pair for pair in zip(ctx.steps.tables, grads, strict=True) if pair[1] is not None]
    if (request := ctx.cuembed_request) is not None and not request.accumulates:
        for table, grad in given:
            request.gradients[id(table)].append(grad.to(table.dtype))
    elif given:
        # A backward pass that starts at the tables runs their hooks, and adds to their `.grad`.
        tables, own = zip(*given, strict=True)
        torch.autograd.backward(tables, own, create_graph=torch.is_grad_enabled())
