"""Makes the gradient of a lookup's output ours alone, since it is kept until the step.

Autograd hands one tensor to several nodes, and may leave it in another parameter's `.grad`. So it
is copied, unless nothing else holds its memory.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _private

# A smaller gradient is copied in less time than it takes to find out whether it has to be.
_LEAST_KEPT_BYTES = 1 << 20


def watch(node: Any, out: Tensor, may_be_queued: bool) -> None:
    """In forward. It lets `owned` tell whether the gradient of `out` is shared."""
    node.is_watched = may_be_queued and out.nbytes >= _LEAST_KEPT_BYTES
    if node.is_watched:
        node.register_prehook(_new_alias)


def _new_alias(grads: tuple[Tensor | None]) -> tuple[Tensor] | None:
    """Autograd then drops the tensor itself, so whoever else has it counts among the memory's."""
    if grads[0] is None or torch.is_grad_enabled() or not is_plain(grads[0]):
        return None
    return (grads[0].detach(),)


def is_plain(grad: Tensor) -> bool:
    """False for the batch of gradients that a vectorized Jacobian passes back."""
    return not (_private.is_batched(grad) or _private.is_in_functorch())


def owned(node: Any, grad: Tensor) -> Tensor:
    if node.is_watched and type(grad) is Tensor and grad.is_contiguous():
        users = _private.storage_users(grad)
        # Memory that cannot be resized belongs to something else, such as a NumPy array.
        is_alone = users is not None and users == _private.storage_users(grad.new_empty(0))
        if is_alone and grad.untyped_storage().resizable():
            return grad
    return grad.clone(memory_format=torch.contiguous_format)
