"""The jagged conversions, with autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from .._ops import jagged as _jagged
from .._ops.jagged import Keep, PaddingSide, read_window
from . import _private
from ._autograd.differentiable import check_tensors, differentiable
from ._autograd.dispatch import is_direct
from ._onnx import bags as _onnx
from ._onnx import is_exporting_to_onnx


def dense_to_jagged(
    dense: Tensor,
    offsets: Tensor,
    *,
    total: int | None = None,
    bag_ids: Tensor | None = None,
    keep: Keep = "first",
    padding_side: PaddingSide = "right",
) -> Tensor:
    """`cuembed.dense_to_jagged`. The padding of `dense` gets a gradient of zeros."""
    check_tensors("dense_to_jagged", dense=dense, offsets=offsets)
    if bag_ids is not None:
        check_tensors("dense_to_jagged", bag_ids=bag_ids)
    read_window("dense_to_jagged", keep, padding_side)
    if total is None and not is_direct(dense, offsets):
        total = _last_offset(offsets) if bag_ids is None else bag_ids.shape[0]
    return _UNPAD(dense, offsets, total, bag_ids, keep, padding_side)


def jagged_to_dense(
    values: Tensor,
    offsets: Tensor,
    max_length: int,
    *,
    pad: float = 0,
    keep: Keep = "first",
    padding_side: PaddingSide = "right",
) -> Tensor:
    """`cuembed.jagged_to_dense`. The rows that it cuts off get a gradient of zeros."""
    check_tensors("jagged_to_dense", values=values, offsets=offsets)
    if isinstance(pad, Tensor):
        raise TypeError(
            "jagged_to_dense: pad is a tensor, expected a number, which has no gradient"
        )
    read_window("jagged_to_dense", keep, padding_side)
    if is_exporting_to_onnx():
        return _onnx.jagged_to_dense(values, offsets, max_length, pad, keep, padding_side)
    if values.is_floating_point() or isinstance(pad, float) or is_direct(values, offsets):
        return _PAD(values, offsets, max_length, pad, keep, padding_side, None)
    # A float would round a large integer, and an operator's integers are signed.
    whole = int(pad)
    if whole >= 2**63 and values.dtype == torch.uint64:
        bits = values.view(torch.int64)
        dense = _PAD(bits, offsets, max_length, 0.0, keep, padding_side, whole - 2**64)
        return dense.view(torch.uint64)
    return _PAD(values, offsets, max_length, 0.0, keep, padding_side, whole)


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


# PyTorch leaves out the last arguments of an operator if they have their defaults.
def _unpad(
    dense: Tensor,
    offsets: Tensor,
    total: int | None,
    ids: Tensor | None,
    keep: Keep = "first",
    side: PaddingSide = "right",
) -> Any:
    return _jagged.dense_to_jagged(
        dense, offsets, total=total, bag_ids=ids, keep=keep, padding_side=side
    )


def _pad(
    values: Tensor,
    offsets: Tensor,
    length: int,
    pad: float,
    keep: Keep = "first",
    side: PaddingSide = "right",
    integer_pad: int | None = None,
) -> Any:
    pad = pad if integer_pad is None else integer_pad
    return _jagged.jagged_to_dense(values, offsets, length, pad=pad, keep=keep, padding_side=side)


def _save_offsets(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.shape, ctx.window = inputs[0].shape, tuple(inputs[4:6])
    ctx.save_for_backward(inputs[1])


def _unpad_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _PAD(grad, *ctx.saved_tensors, ctx.shape[1], 0.0, *ctx.window, None), *[None] * 5


def _pad_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _UNPAD(grad, *ctx.saved_tensors, ctx.shape[0], None, *ctx.window), *[None] * 6


_WINDOW = 'str keep="first", str padding_side="right"'
_BAG_IDS = custom_op(
    "cuembed::bag_ids", mutates_args=(), schema="(Tensor offsets, SymInt total) -> Tensor"
)(_bag_ids)
_BAG_IDS.register_fake(
    lambda offsets, total: offsets.new_empty(
        total, dtype=torch.int32 if offsets.dtype == torch.int32 else torch.int64
    )
)
_UNPAD: Callable[..., Tensor] = differentiable(
    "dense_to_jagged",
    f"(Tensor dense, Tensor offsets, SymInt total, Tensor? bag_ids, {_WINDOW}) -> Tensor",
    _unpad,
    lambda dense, cuts, total, *_: dense.new_empty((total, *dense.shape[2:])),
    _save_offsets,
    _unpad_backward,
)
_PAD: Callable[..., Tensor] = differentiable(
    "jagged_to_dense",
    f"(Tensor values, Tensor offsets, SymInt max_length, float pad, {_WINDOW}, "
    "SymInt? integer_pad=None) -> Tensor",
    _pad,
    lambda values, cuts, length, *_: values.new_empty(
        (cuts.shape[0] - 1, length, *values.shape[1:])
    ),
    _save_offsets,
    _pad_backward,
)
