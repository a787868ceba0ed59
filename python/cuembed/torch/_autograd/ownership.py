"""Keeps others from changing the gradient of a lookup's output, which is queued until the step.

Autograd hands one tensor to several nodes, and may leave it in another parameter's `.grad`. So it
is copied, unless nothing else holds its memory.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from .. import _private
from .._tables.fused import fused_of
from .batched import is_batched

# A smaller gradient is copied in less time than it takes to find out whether it has to be.
_LEAST_KEPT_BYTES = 1 << 20


def watch(node: Any, out: Tensor, table: Tensor) -> None:
    """Called in forward, so that `owned` can later tell whether the gradient of `out` is shared."""
    node.is_watched = out.nbytes >= _LEAST_KEPT_BYTES and fused_of(table) is not None
    if node.is_watched:
        node.register_prehook(_new_aliases)


def _new_aliases(grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...] | None:
    """Autograd then drops the originals, so any other holder shows in the storage's use count."""
    if torch.is_grad_enabled() or any(grad is not None and is_batched(grad) for grad in grads):
        return None
    return tuple([None if grad is None else grad.detach() for grad in grads])


def owned(node: Any, grad: Tensor) -> Tensor:
    """`grad` itself if nothing else holds its memory, and otherwise a copy."""
    if node.is_watched and _is_held_only_by(grad, 1):
        return grad
    return grad.clone(memory_format=torch.contiguous_format)


def owned_pieces(node: Any, grads: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """`owned` for the gradients of several outputs. It joins them if most must be copied anyway."""
    if node.is_watched and all(type(grad) is Tensor for grad in grads):
        # The gradients of outputs that were concatenated are views of one tensor.
        addresses = [grad.untyped_storage().data_ptr() for grad in grads]
        counts = Counter(addresses)
        are_kept = list(map(_is_held_only_by, grads, map(counts.get, addresses)))
        if 2 * sum(map(len, compress(grads, are_kept))) > sum(map(len, grads)):
            return tuple(
                grad if is_kept else grad.clone(memory_format=torch.contiguous_format)
                for grad, is_kept in zip(grads, are_kept, strict=True)
            )
    return (torch.cat(grads),)


def _is_held_only_by(grad: Tensor, count: Any) -> bool:
    """Whether `count` tensors, of which `grad` is one, are all that hold its memory."""
    if type(grad) is not Tensor or not grad.is_contiguous():
        return False
    users = _private.storage_users(grad)
    is_alone = users is not None and users - count + 1 == _users_of_new_tensor()
    # Memory that cannot be resized belongs to something else, such as a NumPy array.
    return is_alone and grad.untyped_storage().resizable()


@cache
def _users_of_new_tensor() -> int | None:
    return _private.storage_users(torch.empty(0, device="cpu"))
