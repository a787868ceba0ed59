"""The jagged conversions, with autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from .._ops import jagged as _jagged
from . import _private
from ._autograd.differentiable import check_tensors, differentiable
from ._autograd.dispatch import is_direct


def dense_to_jagged(
    dense: Tensor, offsets: Tensor, *, total: int | None = None, bag_ids: Tensor | None = None
) -> Tensor:
    """`cuembed.dense_to_jagged`. The padding of `dense` gets a gradient of zeros."""
    check_tensors("dense_to_jagged", dense=dense, offsets=offsets)
    if bag_ids is not None:
        check_tensors("dense_to_jagged", bag_ids=bag_ids)
    if total is None and not is_direct(dense, offsets):
        total = _last_offset(offsets) if bag_ids is None else bag_ids.shape[0]
    return _UNPAD(dense, offsets, total, bag_ids)


def jagged_to_dense(values: Tensor, offsets: Tensor, max_length: int, *, pad: float = 0) -> Tensor:
    """`cuembed.jagged_to_dense`. The rows that it cuts off get a gradient of zeros."""
    check_tensors("jagged_to_dense", values=values, offsets=offsets)
    if isinstance(pad, Tensor):
        raise TypeError(
            "jagged_to_dense: pad is a tensor, expected a number, which has no gradient"
        )
    return _PAD(values, offsets, max_length, pad)


def bag_ids(offsets: Tensor, *, total: int | None = None) -> Tensor:
    """`cuembed.bag_ids`, which torch.compile and torch.export can record."""
    check_tensors("bag_ids", offsets=offsets)
    if is_direct(offsets, offsets):
        return _bag_ids(offsets, total)
    ids: Tensor = _BAG_IDS(offsets, _last_offset(offsets) if total is None else total)
    return ids


def _last_offset(offsets: Tensor) -> Any:
    total = offsets[-1].item()
    _private.check(total >= 0)
    return total


def _bag_ids(offsets: Tensor, total: int | None) -> Tensor:
    ids: Tensor = _jagged.bag_ids(offsets, total=total)
    return ids


def _save_offsets(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.shape = inputs[0].shape
    ctx.save_for_backward(inputs[1])


_BAG_IDS = custom_op(
    "cuembed::bag_ids", mutates_args=(), schema="(Tensor offsets, SymInt total) -> Tensor"
)(_bag_ids)
_BAG_IDS.register_fake(
    lambda offsets, total: offsets.new_empty(
        total, dtype=torch.int32 if offsets.dtype == torch.int32 else torch.int64
    )
)
_UNPAD = differentiable(
    "dense_to_jagged",
    "(Tensor dense, Tensor offsets, SymInt total, Tensor? bag_ids) -> Tensor",
    lambda dense, cuts, total, ids: _jagged.dense_to_jagged(dense, cuts, total=total, bag_ids=ids),
    lambda dense, cuts, total, ids: dense.new_empty((total, *dense.shape[2:])),
    _save_offsets,
    lambda ctx, grad: (_PAD(grad, *ctx.saved_tensors, ctx.shape[1], 0.0), None, None, None),
)
_PAD: Callable[..., Tensor] = differentiable(
    "jagged_to_dense",
    "(Tensor values, Tensor offsets, SymInt max_length, float pad) -> Tensor",
    lambda values, cuts, length, pad: _jagged.jagged_to_dense(values, cuts, length, pad=pad),
    lambda values, cuts, length, _: values.new_empty(
        (cuts.shape[0] - 1, length, *values.shape[1:])
    ),
    _save_offsets,
    lambda ctx, grad: (_UNPAD(grad, *ctx.saved_tensors, ctx.shape[0], None), None, None, None),
)
