"""GEMV, with autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._ops import gemv as _gemv
from ._autograd.differentiable import check_tensors, differentiable
from ._sharding.shard import refuse_shard


def gemv(matrix: Tensor, vector: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
    """`cuembed.gemv`, with gradients for the matrix and the vector."""
    check_tensors("gemv", matrix=matrix, vector=vector)
    refuse_shard("gemv", matrix)
    return _GEMV(matrix, vector, out_dtype)


def _save_operands(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    matrix, vector, _ = inputs
    ctx.dtypes = matrix.dtype, vector.dtype
    # Each is needed only for the other's gradient.
    ctx.save_for_backward(
        matrix if vector.requires_grad else None, vector if matrix.requires_grad else None
    )


def _gemv_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    matrix, vector = ctx.saved_tensors
    needs_matrix, needs_vector, *_ = ctx.needs_input_grad
    of_matrix = of_vector = None
    if needs_matrix:
        of_matrix = torch.outer(grad.to(torch.promote_types(grad.dtype, ctx.dtypes[0])), vector)
    if needs_vector:
        of_vector = _GEMV(matrix.t(), grad, ctx.dtypes[1])
    return of_matrix, of_vector, None


_GEMV = differentiable(
    "gemv",
    "(Tensor matrix, Tensor vector, ScalarType? out_dtype) -> Tensor",
    lambda matrix, vector, dtype: _gemv.gemv(matrix, vector, out_dtype=dtype),
    lambda matrix, vector, dtype: matrix.new_empty(matrix.shape[0], dtype=dtype),
    _save_operands,
    _gemv_backward,
)
