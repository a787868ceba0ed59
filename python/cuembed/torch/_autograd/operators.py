"""The operators that torch.compile and torch.export record. Stored programs name them.

A model calls `lookup` or `set_lookup`. Their autograd is `CuembedLookup`, each of whose steps is
one of the other operators, so that a compiler can trace forward and backward.

A graph carries only tensors, so forward gives backward a *ticket* for its transpose: a CPU tensor
whose storage object holds it. Backward makes the transpose itself if it has no ticket, has only a
copy of one, or runs a second time. A wrapped table is a plain tensor there too: see
`_tables/wrapped/traced.py`.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, library

from .. import _private
from .._grad import enqueue
from .._grad.set_grads import SetGrads
from .._lookup.awaited import Awaited
from .._lookup.calls import Lookup, TransposedLookup, look_up, transpose_lookup, weights_gradient
from .._lookup.gradients import Gradients, is_capturing
from .._onnx import is_exporting_to_onnx
from .._onnx.lookups import look_up_in_onnx
from .._tables.fused import fused_of, fused_parameters, has_hooks, is_accumulating, refuse_replicas
from .._tables.sets import BoundSet, read_description
from .._tables.wrapped import DynamicWeight, has_raw_ids
from .._tables.wrapped.traced import rewrapped, tables_position
from . import requests
from .node import CuembedLookup, Fused, Steps
from .sparse_sums import SparseSum

_LOOKUP = (
    "Tensor indices, Tensor? offsets, Tensor? weights, str mode, SymInt? padding_idx, "
    "bool scale_grad_by_freq, bool sparse, SymInt[]? features, bool partial, "
    "bool nan_if_bad=False, int[]? admitting=None"
)
# `claims` has the `FusedParameter.key` of each table, or 0.
_FUSED = "Tensor? anchor, SymInt[]? claims"
_FORWARD = f"Tensor[] tables, {_FUSED}, {_LOOKUP}"
# `tables` is empty unless the transpose or the weights' gradient needs them.
_BACKWARD = (
    f"Tensor grad_output, Tensor[] tables, SymInt[] num_rows, {_LOOKUP}, Tensor? ticket=None"
)


def define_with_tables(
    name: str, schema: str, run: Any, shapes: Any, can_be_replayed: bool = False
) -> Any:
    """The compiler's CUDA graphs must leave out what waits, or keeps something after the call."""
    tags = [] if can_be_replayed else [torch.Tag.cudagraph_unsafe]
    schema = schema.replace(") ->", ', *, str kinds="") ->')
    library.define(f"cuembed::{name}", schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    operator = getattr(torch.ops.cuembed, name).default
    _implement(operator, "CompositeExplicitAutograd", run)
    library.register_fake(operator, _with_weights(operator, shapes))
    return operator


def _implement(operator: Any, dispatch_key: str, run: Any) -> None:
    run = _private.disable_dynamo(_with_weights(operator, run))
    library.impl(operator.name(), dispatch_key, run)


def _with_weights(operator: Any, run: Any) -> Any:
    """Lets `run` take wrapped tables as an eager call does, and not as tensors and `kinds`."""
    at = tables_position(operator) or 0

    def with_weights(*arguments: Any, kinds: str = "") -> Any:
        if not kinds:
            return run(*arguments)
        return run(*arguments[:at], rewrapped(arguments[at], kinds), *arguments[at + 1 :])

    return with_weights


def _define_lookup(name: str, has_ticket: bool, can_be_replayed: bool = False) -> Any:
    def run(tables: list[Tensor], anchor: Any, keys: Any, *fields: Any) -> Any:
        if keys:
            refuse_replicas(fused_parameters(keys))
            requests.install()
        out, transposed = look_up(tables, Lookup(*fields), has_ticket)
        return (out, _new_ticket(transposed)) if has_ticket else out

    def shapes(tables: list[Tensor], anchor: Any, keys: Any, *fields: Any) -> Any:
        out = _empty_output(tables, Lookup(*fields))
        return (out, _new_ticket()) if has_ticket else out

    def autograd(tables: list[Tensor], anchor: Any, keys: Any, *fields: Any) -> Any:
        lookup = Lookup(*fields)
        # The ONNX exporter runs a program again, and so reaches those that were exported earlier.
        if not has_ticket and is_exporting_to_onnx():
            return look_up_in_onnx(tables, lookup)
        inputs = lookup.weights, *tables
        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs):
            out = CuembedLookup.apply(_RecordedSteps(anchor, keys), lookup, anchor, *inputs)
            return (out, _new_ticket()) if has_ticket else out
        with _private.below_autograd():
            return operator(tables, anchor, keys, *fields)

    results = "(Tensor, Tensor)" if has_ticket else "Tensor"
    operator = define_with_tables(name, f"({_FORWARD}) -> {results}", run, shapes, can_be_replayed)
    _implement(operator, "Autograd", autograd)
    return operator


def _empty_output(tables: list[Tensor], lookup: Lookup) -> Tensor:
    indices, offsets, features = lookup.indices, lookup.offsets, lookup.features or [0]
    modes, _, order = read_description(lookup.mode)
    if modes[0] == "concat":
        leading, features = indices.shape, features[:1]
    elif offsets is None:
        leading = indices.shape[:-1]
    else:
        leading = ((offsets.shape[0] - 1) // len(order or features),)
    dtype = reduce(torch.promote_types, {table.dtype for table in tables})
    return tables[0].new_empty((*leading, sum(tables[i].shape[1] for i in features)), dtype=dtype)


def _new_ticket(transposed: TransposedLookup | None = None) -> Tensor:
    ticket = torch.zeros(1, dtype=torch.uint8, device="cpu")
    if transposed is not None:
        storage = ticket.untyped_storage()
        storage.transposed = transposed
        if transposed.dynamic:
            storage.awaited = Awaited(transposed)
    return ticket


def _gradients(grad: Tensor, tables: list[Tensor], num_rows: list[int], *rest: Any) -> Gradients:
    """From the arguments in `_BACKWARD`. PyTorch leaves out the last ones if they are defaults."""
    fields, tickets = rest[: len(Lookup._fields)], rest[len(Lookup._fields) :]
    held = vars(tickets[0].untyped_storage()) if tickets else {}
    known, held["awaited"] = held.pop("transposed", None), None
    return Gradients(grad, known or transpose_lookup(tables, num_rows[0], Lookup(*fields)))


def _widths(grad_output: Tensor, tables: list[Tensor]) -> list[int]:
    return [table.shape[1] for table in tables] or [grad_output.shape[-1]]


def _dense(needed: list[bool], *arguments: Any) -> list[Tensor]:
    return [grad for grad in _gradients(*arguments).dense(needed) if grad is not None]


def _dense_shapes(needed: list[bool], grad: Tensor, tables: Any, num_rows: Any, *_: Any) -> Any:
    shapes = zip(needed, num_rows, _widths(grad, tables), strict=True)
    return [grad.new_empty((rows, width)) for is_needed, rows, width in shapes if is_needed]


def _sparse(*arguments: Any) -> list[Tensor]:
    """Returns each table's rows and then its values."""
    return [tensor for pair in _gradients(*arguments).compressed() for tensor in pair]


def _sparse_shapes(grad: Tensor, tables: Any, *_: Any) -> list[Tensor]:
    results = []
    for width in _widths(grad, tables):
        count = library.get_ctx().new_dynamic_size() if _private.is_fake(grad) else 0
        results += [grad.new_empty(count, dtype=torch.int64), grad.new_empty((count, width))]
    return results


def _queue(anchor: Tensor, keys: list[int], grad: Tensor, *arguments: Any) -> Tensor:
    running, parameters = _private.current_node(), fused_parameters(keys)
    tables = [(index, own) for index, own in enumerate(parameters) if own is not None]
    if any(has_hooks(own) for _, own in tables):
        raise RuntimeError(
            "under torch.compile, a table that an optimizer from cuembed.torch.optim updates "
            "has no gradient to give to its hooks"
        )
    if (request := getattr(running, "cuembed_request", None)) is not None:
        _answer(request, parameters, grad, *arguments)
        return torch.zeros_like(anchor)
    edges = running.next_functions if running is not None else ()
    nodes = {id(getattr(node, "variable", None)): node for node, _ in edges}
    queued = [
        (index, own)
        for index, own in tables
        if own.requires_grad and (id(own) not in nodes or is_accumulating(nodes[id(own)]))
    ]
    # The gradient is kept until the step, but a compiled graph reuses its buffers.
    gradients = _gradients(grad.clone(), *arguments)
    table_set = gradients.transposed.table_set
    # A CUDA graph's gradients must each know their capture.
    if (
        table_set is None
        or is_capturing(grad)
        or len({id(p) for _, p in queued}) < max(len(queued), 2)
    ):
        enqueue(queued, gradients)
    else:
        _set_grads(table_set.original(), queued).enqueue(gradients)
    return torch.zeros_like(anchor)


def _answer(request: requests.Request, tables: list[Any], *arguments: Any) -> None:
    """Gives `torch.autograd.grad` the gradients of those of the fused tables that it names."""
    if request.creates_graph:
        raise NotImplementedError(
            "under torch.compile, a lookup has no second derivative, so create_graph must be False"
        )
    needed = [table is not None and id(table) in request.gradients for table in tables]
    if True not in needed:
        return
    gradients, lookup = _gradients(*arguments), Lookup(*arguments[3:][: len(Lookup._fields)])
    grads = gradients.sparse(needed) if lookup.sparse else gradients.dense(needed)
    for table, grad in zip(tables, grads, strict=True):
        if grad is not None:
            request.gradients[id(table)].append(grad.to(table.dtype))


def _set_grads(table_set: BoundSet, tables: list[tuple[int, Tensor]]) -> SetGrads:
    """The same gradients serve every step, so that the optimizer takes the tables together."""
    first: Any = fused_of(tables[0][1])
    if first.set_grads is None or not first.set_grads.is_for(table_set, tables):
        first.set_grads = SetGrads(table_set, tables, may_hide=False)
    return first.set_grads


_DENSE_SCHEMA = f"(bool[] needed, {_BACKWARD}) -> Tensor[]"
# A table set has operators of its own, which cannot be replayed: its first call allocates memory
# that later calls use. They also serve a lone table with raw ids, which may grow.
_TABLE_LOOKUP = _define_lookup("lookup", has_ticket=False, can_be_replayed=True)
_TABLE_DENSE = define_with_tables(
    "dense_grad", _DENSE_SCHEMA, _dense, _dense_shapes, can_be_replayed=True
)
_SET_LOOKUP = _define_lookup("set_lookup", has_ticket=False)
_SET_DENSE = define_with_tables("set_dense_grad", _DENSE_SCHEMA, _dense, _dense_shapes)
_LOOKUP_AND_TRANSPOSE = _define_lookup("lookup_and_transpose", has_ticket=True)
_SPARSE = define_with_tables("sparse_grad", f"({_BACKWARD}) -> Tensor[]", _sparse, _sparse_shapes)
_QUEUE = define_with_tables(
    "queue_grad",
    f"({_FUSED}, {_BACKWARD}) -> Tensor",
    _queue,
    lambda anchor, *_: torch.empty_like(anchor),
)
_WEIGHTS_DEFINITION = (
    f"(Tensor grad_output, Tensor[] tables, {_LOOKUP}) -> Tensor",
    lambda grad, tables, *fields: weights_gradient(grad, tables, Lookup(*fields)),
    lambda grad, tables, indices, offsets, weights, *_: weights.new_empty(indices.shape),
)
_WEIGHTS = define_with_tables("weights_grad", *_WEIGHTS_DEFINITION, can_be_replayed=True)
_RAW_IDS_WEIGHTS = define_with_tables("raw_ids_weights_grad", *_WEIGHTS_DEFINITION)


def record_lookup(tables: Sequence[Tensor], anchor: Any, keys: Any, lookup: Lookup) -> Tensor:
    is_plain = lookup.features is None and not has_raw_ids(tables[0])
    operator = _TABLE_LOOKUP if is_plain else _SET_LOOKUP
    return operator(list(tables), anchor, keys, *lookup)


class _RecordedSteps(Steps):
    """The steps of one lookup as operators."""

    def __init__(self, anchor: Tensor | None, keys: list[int] | None) -> None:
        self._anchor, self._keys, self._ticket = anchor, keys, None

    def look_up(self, ctx: Any, tables: Any, lookup: Lookup, needed: list[bool]) -> Any:
        self._num_rows = [table.shape[0] for table in tables]
        has_ids = any(map(has_raw_ids, tables))
        self._dense = _TABLE_DENSE if lookup.features is None and not has_ids else _SET_DENSE
        ctx.sums = [SparseSum.join(table, ctx) for table in tables] if lookup.sparse else []
        # An exported program keeps its plain lookup, and a training lookup never gives NaN.
        is_plain = True not in needed or _private.is_exporting() or lookup.nan_if_bad
        # A CUDA graph's replay runs no Python code, so it could not hand a transpose over.
        if is_plain or (_private.compiles_cuda_graphs() and not has_ids):
            return record_lookup(tables, self._anchor, self._keys, lookup), None
        out, self._ticket = _LOOKUP_AND_TRANSPOSE(list(tables), self._anchor, self._keys, *lookup)
        return out, None

    def transpose(self, tables: Any, num_rows: int, lookup: Lookup) -> Any:
        """Returns the arguments from which an operator gets the transpose."""
        return list(tables), self._num_rows, *lookup, self._ticket

    def weights_gradient(self, grad: Tensor, tables: Any, lookup: Lookup) -> Tensor:
        operator = _RAW_IDS_WEIGHTS if any(map(has_raw_ids, tables)) else _WEIGHTS
        return operator(grad, list(tables), *lookup)

    def fused_tables(self, ctx: Any, count: int) -> Fused:
        return [(index, key) for index, key in enumerate(self._keys or ()) if key != 0]

    def gradients(self, ctx: Any, grad_output: Tensor, transposed: Any, is_queued: bool) -> Any:
        return _RecordedGradients(ctx, self._dense, (grad_output, *transposed))

    def queue(self, gradients: Any, fused: Fused) -> list[tuple[int, Tensor]]:
        self.anchor_grad = _QUEUE(self._anchor, self._keys, *gradients.arguments)
        return []


class _RecordedGradients(NamedTuple):
    """Stands for `Gradients`, and holds the arguments in `_BACKWARD`."""

    ctx: Any
    dense_operator: Any
    arguments: tuple[Any, ...]

    def dense(self, needed: list[bool]) -> list[Tensor | None]:
        grads = iter(self.dense_operator(needed, *self.arguments))
        return [next(grads) if is_needed else None for is_needed in needed]

    def sparse(self, needed: list[bool]) -> list[Tensor | None]:
        # That operator refuses a dynamic table when backward runs, which it may never do.
        if any(isinstance(own, DynamicWeight) for own in compress(self.arguments[1], needed)):
            return self.dense(needed)
        results = _SPARSE(*self.arguments)
        return [
            total.add(self.ctx, *results[2 * i : 2 * i + 2]) if needed[i] else None
            for i, total in enumerate(self.ctx.sums)
        ]
