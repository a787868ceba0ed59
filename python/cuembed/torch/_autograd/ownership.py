"""Keeps others from changing the gradient of a lookup's output, which is queued until the step.

Autograd hands one tensor to several nodes, and may leave it in another parameter's `.grad`. So it
is copied, unless nothing else holds its memory.
"""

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
        node.register_prehook(_new_alias)


def _new_alias(grads: tuple[Tensor | None]) -> tuple[Tensor] | None:
    """Autograd then drops the original, so any other holder shows in the storage's use count."""
    if grads[0] is None or torch.is_grad_enabled() or is_batched(grads[0]):
        return None
    return (grads[0].detach(),)


def owned(node: Any, grad: Tensor) -> Tensor:
    """`grad` itself if nothing else holds its memory, and otherwise a copy."""
    if node.is_watched and type(grad) is Tensor and grad.is_contiguous():
        users = _private.storage_users(grad)
        # Memory that cannot be resized belongs to something else, such as a NumPy array.
        is_alone = users is not None and users == _private.storage_users(grad.new_empty(0))
        if is_alone and grad.untyped_storage().resizable():
            return grad
    return grad.clone(memory_format=torch.contiguous_format)
