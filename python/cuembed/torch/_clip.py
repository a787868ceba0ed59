"""Clipping that takes a collection's tables together, by a norm that is the same on every rank."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ._grad import QueuedGrad
from ._grad.operations import reduced
from ._grad.set_grads import SetGrads, live_set_grads, scale_grads
from ._lookup.gradients import wide_type
from ._sharding.shard import shard_of

# What PyTorch adds to the norm before it divides by it.
_PYTORCH_EPSILON = 1e-6


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, with no work for each table of a collection.

    It also takes the tables of a sharded collection. Their norm is taken over all their ranks, so
    each of those must make this call. The gradients of the other parameters must be the same on
    every rank, as after `DistributedDataParallel`.

    Returns:
        The norm of all the gradients before clipping.

    Raises:
        RuntimeError: With `error_if_nonfinite`, the norm is not finite. Nothing is changed.
    """
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    order = float(norm_type)
    with torch.no_grad():
        sets, norms = _norms_of_sets(given) if order == 2 and not is_compiling() else ([], [])
    # For each sharded collection, its tables that are in no set, and the norms of its sets.
    shards: dict[Any, list[Tensor]] = {}
    partial: dict[Any, list[Tensor]] = {}
    for own_set, norm in zip(sets, norms, strict=True):
        partial.setdefault(own_set.shared.ranks, []).append(norm[0])
    norms = [norm.view(1) for norm in partial.pop(None, [])]
    others: list[Tensor] = []
    for parameter in _without(given, sets):
        shard = shard_of(parameter)
        ranks = shard.ranks() if shard else None
        (others if ranks is None else shards.setdefault(ranks, [])).append(parameter)
    if not shards and not sets:
        return nn.utils.clip_grad_norm_(given, max_norm, norm_type, error_if_nonfinite, foreach)
    if not order > 0:
        raise ValueError(f"clip_grad_norm_: norm_type is {order}, but shards need one above 0")
    with torch.no_grad():
        for peers in sorted(shards.keys() | partial.keys(), key=lambda peers: peers.collection):
            norms.append(
                peers.norms(_own_norm(shards.get(peers, []), partial.get(peers, []), order))
            )
        if grads := [parameter.grad for parameter in others if parameter.grad is not None]:
            norm = nn.utils.get_total_norm(grads, order, foreach=foreach)
            norms.append((norm.full_tensor() if hasattr(norm, "full_tensor") else norm).view(1))
        total = _joint_norm(norms, order)
        if error_if_nonfinite and not total.isfinite():
            raise RuntimeError(
                f"clip_grad_norm_: the total norm of order {order} is non-finite, so the gradients "
                "cannot be clipped"
            )
        if sets:
            factor = torch.div(float(max_norm), total + _PYTORCH_EPSILON).clamp_(max=1.0)
        for grads_of_set in sets:
            device = grads_of_set.parameters[0].device
            scale_grads([grads_of_set.shared], [], torch.mul, factor.to(device))
    for own in filter(None, (others, *shards.values())):
        nn.utils.clip_grads_with_norm_(own, max_norm, total, foreach)
    return total


def _norms_of_sets(parameters: list[Tensor]) -> tuple[list[SetGrads], list[Tensor]]:
    """The collections whose gradients can be taken as a whole, and the 2-norm of each."""
    sets: list[SetGrads] = []
    norms: list[Tensor] = []
    candidates = live_set_grads()
    if not candidates or len(ids := set(map(id, parameters))) != len(parameters):
        return sets, norms
    for own in candidates:
        shared = own.shared
        if own.ids <= ids and own.is_in_place() and (squares := shared.squared_norms()) is not None:
            if len(shared.indices) != len(squares):
                squares = squares[
                    torch.tensor(shared.indices).to(squares.device, non_blocking=True)
                ]
            dtype = wide_type(shared.lookups[0].grad_output.dtype)
            sets.append(own)
            norms.append(squares.sum(0, keepdim=True).sqrt_().to(dtype))
    return sets, norms


def _joint_norm(norms: list[Tensor], order: float) -> Tensor:
    """A clipped step waits for the host, so a lone norm is spared two launches."""
    if len(norms) == 1 and norms[0].numel() == 1:
        return norms[0][0]
    return torch.linalg.vector_norm(torch.cat([own.to(norms[0].device) for own in norms]), order)


def _without(parameters: list[Tensor], sets: list[SetGrads]) -> list[Tensor]:
    if sum(len(own.ids) for own in sets) == len(parameters):
        return []
    for own in sets:
        parameters = [parameter for parameter in parameters if id(parameter) not in own.ids]
    return parameters


def _own_norm(tables: list[Tensor], known: list[Tensor], order: float) -> Tensor:
    """The norm of this rank's shards' gradients: these tables', and those with `known` norms."""
    norm = torch.ops.aten.linalg_vector_norm.default
    wide = wide_type((tables or known)[0].dtype)
    norms = [(tables or known)[0].new_zeros((), dtype=wide), *known]
    # A dynamic table's weight is always empty, so only its gradient tells it from an empty shard.
    for grad in (table.grad for table in tables if table.grad is not None and table.grad.numel()):
        is_queued = isinstance(grad, QueuedGrad)
        norms.append(reduced(norm, grad, order) if is_queued else norm(grad, order, dtype=wide))
    return norm(torch.stack(norms), order)
