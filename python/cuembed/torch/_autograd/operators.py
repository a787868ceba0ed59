"""The operators that torch.compile and torch.export record. Exported programs name them.

No transpose passes between them, so a compiled backward sorts for itself.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from .._grad import enqueue
from .._lookup.calls import Gradients, Lookup, look_up, sort, weights_gradient
from .._private import current_node, is_fake
from .._tables.fused import fused_parameters, has_hooks, is_accumulating, refuse_replicas
from .sparse_sums import SparseSum

_LOOKUP = (
    "Tensor indices, Tensor? offsets, Tensor? weights, str mode, SymInt? padding_idx, "
    "bool scale_grad_by_freq, bool sparse, SymInt[]? features, bool partial, "
    "bool nan_if_bad=False"
)
# `tables` is empty unless the lookup rereads them.
_BACKWARD = f"Tensor grad_output, Tensor[] tables, SymInt[] num_rows, {_LOOKUP}"
_CLAIMS = "Tensor? anchor, SymInt[]? claims"


def _operator(name: str, schema: str, can_be_replayed: bool = True) -> Any:
    """The compiler keeps what waits, or leaves something behind, out of its CUDA graphs."""
    tags = () if can_be_replayed else (torch.Tag.cudagraph_unsafe,)
    return custom_op(f"cuembed::{name}", mutates_args=(), schema=schema, tags=tags)


def _forward(tables: list[Tensor], anchor: Any, claims: list[int] | None, *fields: Any) -> Tensor:
    refuse_replicas(fused_parameters(claims or ()))
    return look_up(tables, Lookup(*fields))


def _forward_shape(tables: list[Tensor], anchor: Any, claims: Any, *fields: Any) -> Tensor:
    indices, offsets, _, mode, _, _, _, features, *_ = fields
    if offsets is None:
        leading = indices.shape if mode == "concat" else indices.shape[:-1]
    else:
        leading = ((offsets.shape[0] - 1) // len(features or [0]),)
    return tables[0].new_empty((*leading, sum(tables[i].shape[1] for i in features or [0])))


def _sorted(grad: Tensor, tables: list[Tensor], num_rows: list[int], fields: Any) -> Gradients:
    return Gradients(grad, sort(tables, num_rows[0], Lookup(*fields)))


def _widths(grad_output: Tensor, tables: list[Tensor]) -> list[int]:
    return [table.shape[1] for table in tables] or [grad_output.shape[-1]]


def _dense(needed: list[bool], grad: Tensor, tables: Any, num_rows: Any, *fields: Any) -> Any:
    grads = _sorted(grad, tables, num_rows, fields).dense(needed)
    return [grad for grad in grads if grad is not None]


def _dense_shapes(needed: list[bool], grad: Tensor, tables: Any, num_rows: Any, *_: Any) -> Any:
    shapes = zip(needed, num_rows, _widths(grad, tables), strict=True)
    return [grad.new_empty((rows, width)) for is_needed, rows, width in shapes if is_needed]


def _for_table_and_set(name: str, schema: str, run: Any, shapes: Any) -> dict[bool, Any]:
    """By whether it is for a set, whose first call allocates what later ones use."""
    both = {False: _operator(name, schema)(run), True: _operator(f"set_{name}", schema, False)(run)}
    for operator in both.values():
        operator.register_fake(shapes)
    return both


LOOKUP = _for_table_and_set(
    "lookup", f"(Tensor[] tables, {_CLAIMS}, {_LOOKUP}) -> Tensor", _forward, _forward_shape
)
_DENSE = _for_table_and_set(
    "dense_grad", f"(bool[] needed, {_BACKWARD}) -> Tensor[]", _dense, _dense_shapes
)


@_operator("sparse_grad", f"({_BACKWARD}) -> Tensor[]", can_be_replayed=False)
def _sparse(grad: Tensor, tables: Any, num_rows: Any, *fields: Any) -> list[Tensor]:
    """Each table's rows and then its values."""
    return [part for pair in _sorted(grad, tables, num_rows, fields).trimmed() for part in pair]


@_sparse.register_fake
def _sparse_shapes(grad: Tensor, tables: Any, *_: Any) -> list[Tensor]:
    parts = []
    for width in _widths(grad, tables):
        count = torch.library.get_ctx().new_dynamic_size() if is_fake(grad) else 0
        parts += [grad.new_empty(count, dtype=torch.int64), grad.new_empty((count, width))]
    return parts


@_operator("queue_grad", f"({_CLAIMS}, {_BACKWARD}) -> Tensor", can_be_replayed=False)
def _queue(
    anchor: Tensor, claims: list[int], grad: Tensor, tables: Any, num_rows: Any, *fields: Any
) -> Tensor:
    running = current_node()
    edges = running.next_functions if running is not None else ()
    nodes = {id(getattr(node, "variable", None)): node for node, _ in edges}
    # A compiled graph reuses its buffers.
    gradients = _sorted(grad.clone(), tables, num_rows, fields)
    queued = []
    for place, parameter in enumerate(fused_parameters(claims)):
        if parameter is None:
            continue
        if has_hooks(parameter):
            raise RuntimeError(
                "under torch.compile, a table that an optimizer from cuembed.torch.optim updates "
                "has no gradient to give to its hooks"
            )
        if id(parameter) not in nodes or is_accumulating(nodes[id(parameter)]):
            queued.append((place, parameter))
    enqueue(queued, gradients)
    return torch.zeros_like(anchor)


@_queue.register_fake
def _queue_shape(anchor: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(anchor)


@_operator("weights_grad", f"(Tensor grad_output, Tensor[] tables, {_LOOKUP}) -> Tensor")
def _of_weights(grad: Tensor, tables: list[Tensor], *fields: Any) -> Tensor:
    return weights_gradient(grad, tables, Lookup(*fields))


@_of_weights.register_fake
def _weights_shape(
    grad: Tensor, tables: Any, indices: Tensor, _: Any, weights: Any, *__: Any
) -> Any:
    return weights.new_empty(indices.shape)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    tables, anchor, ctx.claims, *fields = inputs
    lookup = Lookup(*fields)
    ctx.options = lookup[3:]
    ctx.num_rows = [table.shape[0] for table in tables]
    if lookup.sparse:
        ctx.sums = [SparseSum.join(table, ctx) for table in tables]
    needs_weights = lookup.weights is not None and lookup.weights.requires_grad
    kept = tables if needs_weights or lookup.rereads_tables() else ()
    ctx.save_for_backward(anchor, *lookup[:3], *kept)


def _backward(ctx: Any, grad_output: Tensor) -> tuple[Any, ...]:
    anchor, indices, offsets, weights, *tables = ctx.saved_tensors
    lookup = Lookup(indices, offsets, weights, *ctx.options)
    needed, _, _, _, _, needs_weights, *_ = ctx.needs_input_grad
    arguments = grad_output, tables, ctx.num_rows, *lookup
    of_anchor = None
    if ctx.claims is not None:
        of_anchor = _queue(anchor, ctx.claims, *arguments)
        needed = [bool(wanted and key == 0) for wanted, key in zip(needed, ctx.claims, strict=True)]
    of_tables: list[Tensor | None] = [None] * len(needed)
    if any(needed) and lookup.sparse:
        parts = _sparse(*arguments)
        of_tables = [
            total.add(ctx, *parts[2 * i : 2 * i + 2]) if needed[i] else None
            for i, total in enumerate(ctx.sums)
        ]
    elif any(needed):
        dense = iter(_DENSE[lookup.features is not None](needed, *arguments))
        of_tables = [next(dense) if is_needed else None for is_needed in needed]
    of_weights = _of_weights(grad_output, tables, *lookup) if needs_weights else None
    grads = of_tables, of_anchor, None, None, None, of_weights
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


for _lookup in LOOKUP.values():
    _lookup.register_autograd(_backward, setup_context=_save)
