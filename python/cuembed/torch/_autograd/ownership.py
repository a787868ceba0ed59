"""Keeps others from changing the gradient of a lookup's output, which is queued until the step.

Autograd hands one tensor to several nodes, and may leave it in another parameter's `.grad`. So it
is copied, unless nothing else holds its memory.
"""

from collections import Counter
from functools import cache
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from .. import _private
from .._tables.fused import fused_of

# A smaller gradient is copied in less time than it takes to find out whether it has to be.
_LEAST_KEPT_BYTES = 1 << 20


def watch(node: Any, out: Tensor, table: Tensor) -> None:
    """Called in forward, so that `owned` can later tell whether the gradient of `out` is shared."""
    node.is_watched = out.nbytes >= _LEAST_KEPT_BYTES and fused_of(table) is not None
    if node.is_watched:
        node.register_prehook(_new_aliases)


def _new_aliases(grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...] | None:
    """Autograd then drops the originals, so any other holder shows in the storage's use count."""
    if torch.is_grad_enabled() or _private.is_in_functorch():
        return None
    try:
        return tuple([None if grad is None else grad.detach() for grad in grads])
    except RuntimeError:
        # A batch of gradients has no alias. It is never queued, so it needs none.
        return None


def owned(node: Any, grad: Tensor) -> Tensor:
    """`grad` itself if nothing else holds its memory, and otherwise a copy."""
    if node.is_watched and _is_plain(grad) and _is_held_only_by(grad.untyped_storage(), 1):
        return grad
    return grad.clone(memory_format=torch.contiguous_format)


def owned_pieces(node: Any, grads: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """`owned` for the gradients of several outputs. It joins them if most must be copied anyway."""
    if node.is_watched:
        storages = [grad.untyped_storage() if _is_plain(grad) else None for grad in grads]
        # The gradients of outputs that were concatenated are views of one tensor.
        counts = Counter(storages)
        alone = {
            own for own, count in counts.items() if own is not None and _is_held_only_by(own, count)
        }
        are_kept = [own in alone for own in storages]
        if all(are_kept):
            return grads
        if 2 * sum(map(len, compress(grads, are_kept))) > sum(map(len, grads)):
            return tuple(
                grad if is_kept else grad.clone(memory_format=torch.contiguous_format)
                for grad, is_kept in zip(grads, are_kept, strict=True)
            )
    return (torch.cat(grads),)


def _is_plain(grad: Tensor) -> bool:
    return type(grad) is Tensor and grad.is_contiguous()


def _is_held_only_by(storage: Any, tensors: int) -> bool:
    users = _private.storage_users(storage)
    # Memory that cannot be resized belongs to something else, such as a NumPy array.
    return users is not None and users == _other_users() + tensors and storage.resizable()


@cache
def _other_users() -> int:
    """What the use count of a storage shows beside its tensors."""
    tensor = torch.empty(0, device="cpu")
    return (_private.storage_users(tensor.untyped_storage()) or 0) - 1
