"""Chooses between a direct call and the operators."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from .. import _private
from .._lookup.calls import Lookup, look_up
from .._tables.cached import caches_of
from .._tables.fused import fused_of
from . import operators
from .eager import apply_lookup

_PLAIN = (Parameter, Tensor)


def is_direct(table: Tensor, indices: Tensor) -> bool:
    """False if the tensors may have no memory, or something records the call."""
    return not (
        torch.compiler.is_compiling()
        or type(table) not in _PLAIN
        or type(indices) not in _PLAIN
        or table.is_meta
        or _private.dispatch_modes()
        or _private.is_tracing()
    )


def is_transformed() -> bool:
    """Whether this runs under `torch.func` or forward-mode autograd."""
    return bool(_private.is_in_functorch() or _private.is_in_forward_mode())


def is_inference(training: bool) -> bool:
    """Whether a bad entry is to give NaN. An exported program is run later, in any grad mode."""
    return not training and (not torch.is_grad_enabled() or _private.is_exporting())


def run(tables: Sequence[Tensor], lookup: Lookup) -> Tensor:
    if not is_direct(tables[0], lookup.indices):
        return (_uncompiled if caches_of(tables) else _through_operator)(tables, lookup)
    return _directly(tables, lookup)


def _directly(tables: Sequence[Tensor], lookup: Lookup) -> Tensor:
    weights = lookup.weights
    if torch.is_grad_enabled() and (
        tables[0].requires_grad
        or (weights is not None and weights.requires_grad)
        or any(table.requires_grad for table in tables)
    ):
        return apply_lookup(lookup, weights, *tables)
    return look_up(tables, lookup)


# A cache changes with every lookup, which a compiler must neither drop nor repeat.
_uncompiled = _private.disable_dynamo(_directly)


def _through_operator(tables: Sequence[Tensor], lookup: Lookup) -> Tensor:
    anchor, keys = None, []
    # Such a program outlives the optimizer.
    is_kept = _private.is_exporting() or torch.jit.is_tracing()
    if torch.is_grad_enabled() and not is_kept:
        for table in tables:
            # PyTorch 2.11 rechecks a parameter for a new claim only if another attribute was read.
            _ = table.__module__
            claim = fused_of(table) if table.requires_grad and not table.is_meta else None
            keys.append(0 if claim is None else claim.key)
            anchor = anchor if claim is None else claim.anchor
    operator = operators.LOOKUP[lookup.features is not None]
    return operator(list(tables), anchor, None if anchor is None else keys, *lookup)
