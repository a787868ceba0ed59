"""Chooses between a direct call and an operator, which costs the host far more."""

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import Parameter

from .. import _private
from .._lookup.calls import Lookup, look_up
from .._onnx import is_exporting_to_onnx
from .._onnx.lookups import look_up_in_onnx
from .._tables.fused import fused_of
from .._tables.memoryless import has_no_memory
from .._tables.wrapped import CachedWeight, DynamicWeight, WrappedWeight
from .node import CuembedLookup, Steps
from .operators import record_lookup

PLAIN_TYPES = (Parameter, Tensor)
_requires_grad = attrgetter("requires_grad")
_DIRECT_STEPS = Steps()
# This skips `Function.apply`, which only adds support for torch.func. That never comes here.
_apply = super(Function, CuembedLookup).apply


def is_recorded() -> bool:
    return bool(torch.compiler.is_compiling() or _private.dispatch_modes() or _private.is_tracing())


def is_plain(tensor: object) -> bool:
    return type(tensor) in PLAIN_TYPES


def is_direct(table: Tensor, indices: Tensor) -> bool:
    """False if the tensors may have no memory, or something records the call."""
    is_ours = type(table) in PLAIN_TYPES or isinstance(table, WrappedWeight)
    return is_ours and type(indices) in PLAIN_TYPES and not is_recorded() and not table.is_meta


def is_inference(training: bool) -> bool:
    """Whether a bad entry is to give NaN. An exported program is run later, in any grad mode."""
    return not training and (not torch.is_grad_enabled() or _private.is_exporting())


def run(tables: Sequence[Tensor], lookup: Lookup) -> Tensor:
    if not is_direct(tables[0], lookup.indices):
        refuse_to_store(tables)
        if is_exporting_to_onnx():
            return look_up_in_onnx(tables, lookup)
        is_cached = any(isinstance(table, CachedWeight) for table in tables)
        return (_uncompiled if is_cached else _through_operator)(tables, lookup)
    return run_directly(tables, lookup)


def _is_stored() -> bool:
    return _private.is_exporting() or torch.jit.is_tracing()


def refuse_to_store(tables: Sequence[Tensor]) -> None:
    if _is_stored() and any(isinstance(table, DynamicWeight) for table in tables):
        raise TypeError(
            "a dynamic table cannot be exported or traced, since a program holds only tensors of "
            "fixed shapes; export the model after cuembed.torch.quantize_tables"
        )


def run_directly(tables: Sequence[Tensor], lookup: Lookup) -> Tensor:
    if torch.is_grad_enabled():
        weights = lookup.weights
        if any(map(_requires_grad, tables)) or (weights is not None and weights.requires_grad):
            return _apply(_DIRECT_STEPS, lookup, None, weights, *tables)
    return look_up(tables, lookup)[0]


# Every lookup changes a cache, so a compiler must neither drop nor repeat one: the graph breaks.
_uncompiled = _private.disable_dynamo(run_directly)


def _through_operator(tables: Sequence[Tensor], lookup: Lookup) -> Tensor:
    anchor, keys = None, []
    # An exported or traced program outlives the optimizer, so it must not name fused parameters.
    is_stored = _is_stored()
    if is_stored and any(not isinstance(t, WrappedWeight) and has_no_memory(t) for t in tables):
        raise TypeError(
            "an exported program does not take a cached table; load the state dict into a plain "
            "module, and export that"
        )
    if torch.is_grad_enabled() and not is_stored:
        for table in tables:
            # PyTorch 2.11 recompiles when a parameter gains a `FusedParameter` only if the trace
            # has read another of its attributes.
            _ = table.__module__
            fused = fused_of(table) if table.requires_grad and not table.is_meta else None
            keys.append(0 if fused is None else fused.key)
            anchor = anchor if fused is None else fused.anchor
    return record_lookup(tables, anchor, None if anchor is None else keys, lookup)
